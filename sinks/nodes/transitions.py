"""The states of a node, and what moves it between them."""

from enum import Enum, auto

from schemas.nodes import NODE_STATES, NodeState, Observation, RepairStep


class Condition(Enum):
    """What an observation amounts to."""

    HEALTHY = auto()
    WARNING = auto()
    # It has a critical fault, or its scheduler has found it unfit.
    BROKEN = auto()
    CLOSED_WITH_WORK = auto()
    CLOSED = auto()
    # These two are changes to a node that was closed already.
    FAULTS_ENDED = auto()
    FAULT_BEGAN = auto()


_ANY = NODE_STATES
_NOT_YET_DRAINED: tuple[NodeState, ...] = ("in_service", "suspect", "failed", "draining")

# An input, the states that it moves a node from, and the state that it moves it to. In any other state the
# node stays. So work on a node that has been drained, which is most likely a diagnostic, moves nothing.
TRANSITIONS: dict[Condition | RepairStep, tuple[tuple[NodeState, ...], NodeState]] = {
    Condition.HEALTHY: (_ANY, "in_service"),
    Condition.WARNING: (_ANY, "suspect"),
    Condition.BROKEN: (_ANY, "failed"),
    Condition.CLOSED_WITH_WORK: (_NOT_YET_DRAINED, "draining"),
    Condition.CLOSED: (_NOT_YET_DRAINED, "in_repair"),
    Condition.FAULTS_ENDED: (("in_repair",), "checking"),
    Condition.FAULT_BEGAN: (("checking",), "in_repair"),
    "draining": (_ANY, "draining"),
    "in_repair": (_ANY, "in_repair"),
    "checking": (_ANY, "checking"),
    "kept_out": (_ANY, "failed"),
    "returning": (_ANY, "checking"),
}


def advance(state: NodeState, input: Condition | RepairStep) -> NodeState:
    sources, target = TRANSITIONS[input]
    return target if state in sources else state


def conditions(before: Observation, now: Observation) -> list[Condition]:
    """The inputs that an observation gives, in order."""
    if now.is_down or (not now.is_closed and any(each.is_critical for each in now.faults)):
        return [Condition.BROKEN]
    if not now.is_closed:
        return [Condition.WARNING if now.faults else Condition.HEALTHY]
    closed = Condition.CLOSED_WITH_WORK if now.has_work else Condition.CLOSED
    if not before.is_closed or bool(now.faults) == bool(before.faults):
        return [closed]
    return [closed, Condition.FAULT_BEGAN if now.faults else Condition.FAULTS_ENDED]
