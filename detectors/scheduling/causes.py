"""Why each piece of waiting work hasn't started."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Literal, NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats, where_true
from detectors.scheduling.fit import HOST_RESOURCES, Room, untolerated
from detectors.scheduling.work import Shape, Work, gpu_units
from schemas.clock import MINUTE_MS
from schemas.cluster import NODE_NAME_KEY, Requirement
from schemas.text import counted, listed, qualified

Cause = Literal[
    "capacity",
    "quota",
    "priority",
    "fragmentation",
    "cpu_memory",
    "idle_gpus",
    "scale_up",
    "autoscaler_max",
    "no_fitting_node",
    "other",
    "unknown",
]
# The variants of a cause that need other advice than the cause's own.
Variant = Literal["too_few", "meant_to_idle", "too_large", "over_quota_and_too_large", "closed", "stuck"]
IDLE_AFTER_MS = 10 * MINUTE_MS
_MAX_NODES = 64
_MIXED_UNIT = "unit"
# Each different pod is tried against every node, so only the oldest work's are.
MAX_SHAPES = 500
# Kueue's words, Volcano's and the API server's.
_QUOTA = re.compile(
    r"insufficient (unused )?quota|borrowing limit|quota insufficient|overused|exceeded quota"
)
_HOST_SHORT = re.compile(r"Insufficient (cpu|memory)")
# The scheduler tries these only on a node that has the resources.
_AFTER_RESOURCES = re.compile(r"pod (anti-)?affinity|anti-affinity rules|topology spread|[Vv]olume")
# What is left of each card is known only to the scheduler that divides it.
_CARDS_FULL = re.compile(r"CardInsufficient|not enough gpu|[Ii]nsufficient \S*(vgpu-|gpumem|gpucores)")


class Why(NamedTuple):
    """The reason that one piece of work waits."""

    cause: Cause
    # A clause, with its numbers.
    detail: str
    # Work with one cause and one place is stuck for one reason.
    place: str = ""
    resource: str = ""
    # What it could use but isn't using, by node, in units of the resource. Held idle, or else free.
    unused: Floats | None = None
    # Of the resource, on the nodes that it may go to.
    free: float = 0
    offered: float = 0
    # Where to look.
    nodes: tuple[str, ...] = ()
    model: str = ""
    # Whether waiting is not the cure: it would start with what is there, or never will.
    avoidable: bool = False
    variant: Variant | None = None
    # What one of the resource is on the nodes that it may go to.
    unit: str = "GPU"


def idle_allocations(gpus: Iterable[tuple[str, Iterable[str], bool]]) -> set[tuple[str, str]]:
    """From each GPU's node, runs and idleness, the runs that are idle on all that they hold of a node."""
    found: dict[bool, set[tuple[str, str]]] = {True: set(), False: set()}
    for node, runs, is_idle in gpus:
        found[is_idle].update((node, run) for run in runs)
    return found[True] - found[False]


class Causes:
    _NOUN, _CLOSED = "pod", "cordoned or not ready"

    def __init__(
        self,
        room: Room,
        waiting: Sequence[Work],
        idle: Collection[tuple[str, str]],
        exempt: Collection[tuple[str, str]] = (),
    ) -> None:
        """`idle` and `exempt` are runs by node: those that are idle, and those that are allowed to be."""
        self._room = room
        self._idle = np.array([(pod.node, pod.run) in idle for pod in room.pods], bool)
        # Serving waits for traffic by design.
        may_idle = [pod.workload_class == "inference" or (pod.node, pod.run) in exempt for pod in room.pods]
        self._wasteful = self._idle & ~np.array(may_idle, bool)
        self._priorities = np.array([pod.priority for pod in room.pods], float)
        # Outside a cloud there are often no pools, and a model is the nearest thing to one.
        self._pools = _Names([node.pool or node.gpu_model for node in room.nodes])
        self._models = _Names([node.gpu_model for node in room.nodes])
        self._evaluate, self._candidates = cache(self._by_room), cache(self._find_candidates)
        self._could_hold = cache(room.could_hold)
        self._first_in_queue: dict[str, int] = {}
        # For each node, the highest priority that a scheduler is trying to place there.
        self._wanted_at = np.full(len(room.nodes), -np.inf)
        tried: dict[Shape, float] = defaultdict(lambda: -np.inf)
        self._weighed: set[tuple[Shape, ...]] = set()
        spare = MAX_SHAPES
        for work in waiting:
            if work.shapes not in self._weighed:
                if len(work.shapes) > spare:
                    continue
                spare -= len(work.shapes)
                self._weighed.add(work.shapes)
            if work.priority is not None and work.source == "kueue":
                queue = _queue_of(work)
                self._first_in_queue[queue] = max(
                    self._first_in_queue.get(queue, work.priority), work.priority
                )
            elif work.priority is not None and not (work.gated or work.slurm):
                tried |= {shape: max(tried[shape], work.priority) for shape in work.shapes}
        for shape, priority in tried.items():
            np.maximum(self._wanted_at, priority, out=self._wanted_at, where=room.fitting(shape))

    def of(self, work: Work) -> Why:
        if not work.shapes:
            return Why("unknown", "it doesn't say which GPUs it wants")
        if work.shapes not in self._weighed:
            return Why("unknown", f"over {MAX_SHAPES} different kinds of {self._NOUN} wait")
        return self._of_weighed(work)

    def _of_weighed(self, work: Work) -> Why:
        _, _, base = self._candidates(work.shapes)
        if work.source in ("kueue", "refused") or _QUOTA.search(work.reason):
            return self._by_queue(work)
        if work.gated:
            return base._replace(detail="a scheduling gate holds it back", place=f"gates in {work.namespace}")
        scaling = work.scaling.state if work.scaling else None
        if scaling in ("adding", "failed"):
            detail = (
                "the autoscaler is adding a node"
                if scaling == "adding"
                else "the autoscaler failed to add a node"
            )
            return base._replace(cause="scale_up", detail=detail, avoidable=True)
        short = () if _AFTER_RESOURCES.search(work.reason) else _HOST_SHORT.findall(work.reason)
        why = self._evaluate(
            work.shapes, work.priority, frozenset(short), bool(_CARDS_FULL.search(work.reason))
        )
        if scaling == "at_max" and (why.cause == "capacity" or why.variant in ("too_few", "too_large")):
            detail = f"{why.detail}, and the autoscaler is at its maximum"
            return base._replace(cause="autoscaler_max", detail=detail, free=why.free)
        # A group that states no minimum may need only some of its pods to start.
        return why._replace(avoidable=False) if why.variant == "too_large" and not work.has_minimum else why

    def _find_candidates(self, shapes: tuple[Shape, ...]) -> tuple[Bools, Floats, Why]:
        """The nodes that it may go to, what is free on them, and the fields that every cause shares."""
        room = self._room
        resource = next(iter(gpu_units(dict(shapes[0].requests))))
        fitting = np.logical_or.reduce([room.fitting(shape) for shape in shapes])
        free, offered = room.free(resource) * fitting, float(room.offered(resource)[fitting].sum())
        pools, models = self._pools.among(fitting), self._models.among(fitting)
        place = f"{resource} in {listed(pools, 8)}" if any(pools) else resource
        model = models[0] if len(models) == 1 else ""
        units = np.unique(room.unit_names(resource)[fitting]).tolist() or ["GPU"]
        why = Why("other", "", place, resource, None, float(free.sum()), offered, model=model)
        return fitting, free, why._replace(unit=units[0] if len(units) == 1 else _MIXED_UNIT)

    def _by_queue(self, work: Work) -> Why:
        """The work hasn't been admitted, so no scheduler has looked for a node."""
        _, free, base = self._candidates(work.shapes)
        queue = _queue_of(work)
        why = base._replace(place=queue)
        if "Pending the preemption" in work.reason:
            return why._replace(cause="priority", detail=f"{queue} is preempting other work for it")
        if not work.reason and work.priority is not None and self._first_in_queue[queue] > work.priority:
            return why._replace(cause="priority", detail=f"work of higher priority is ahead of it in {queue}")
        if work.reason.startswith("admission check") and "provision" in work.reason.lower():
            return why._replace(cause="scale_up", detail=f"{queue} is waiting for new nodes")
        # Kueue says nothing of work that stands behind the head of a strict queue.
        if work.reason and not _QUOTA.search(work.reason):
            return why._replace(detail=f"{queue} has not admitted it")
        room = beside_free(why)
        if why.offered and not self._could_hold(work.shapes):
            room = f"and {_too_large(why)}"
            why = why._replace(place=f"too large for {queue}", variant="over_quota_and_too_large")
        # With several models, its quota may well be for one that has nothing free.
        unused = free if why.model and self._room.fit_all(work.shapes) else None
        return why._replace(cause="quota", detail=f"{queue} has no quota left for it, {room}", unused=unused)

    def _by_room(
        self, shapes: tuple[Shape, ...], priority: int | None, short: frozenset[str], cards_full: bool
    ) -> Why:
        room, (fitting, free, why) = self._room, self._candidates(shapes)
        # Without its pods we can't be sure of where it may go.
        sure = all(shape.constraints for shape in shapes)
        for shape in shapes:
            if not (room.fitting(shape) & room.large_enough(shape)).any():
                return self._no_node(shape, why)._replace(avoidable=sure)
        if not self._could_hold(shapes):
            why = why._replace(cause="no_fitting_node", variant="too_large", place=f"gangs for {why.place}")
            return why._replace(detail=_too_large(why), avoidable=sure)
        # Shares are left to hand out, but no memory or cores to go with them.
        spent = room.virtual[fitting].any() and room.fit_all(shapes, host=(), parts=False)
        if cards_full or (spent and not room.fit_all(shapes, host=())):
            return why._replace(
                cause="capacity", detail="no fitting GPU has enough memory or cores free", free=0
            )
        if room.fit_all(shapes, host=()):
            why = why._replace(
                unused=free, nodes=self._named(free), avoidable=sure and not room.virtual[fitting].any()
            )
            return self._despite_room(shapes, priority, short, why)
        if self._wasteful.any() and room.fit_all(shapes, self._wasteful):
            return self._behind_idle(why, fitting, self._wasteful)._replace(avoidable=sure)
        wanted = sum(dict(shape.requests).get(why.resource, 0) * shape.pods for shape in shapes)
        if why.free >= wanted:
            detail = f"{say_free(why.free, why.unit)}, but at most {free.max():,.0f} on one node"
            return why._replace(
                cause="fragmentation", detail=detail, unused=free, nodes=self._named(free), avoidable=sure
            )
        if self._idle.any() and room.fit_all(shapes, self._idle):
            why = self._behind_idle(why, fitting, self._idle)
            return why._replace(variant="meant_to_idle", place=f"{why.place}, kept warm")
        if (
            priority is not None
            and (lower := self._priorities < priority).any()
            and room.fit_all(shapes, lower)
        ):
            return why._replace(
                cause="priority", detail="work of lower priority holds the GPUs and is not preempted"
            )
        if why.free:
            are_free = f"only {say_free(why.free, why.unit)} in all, of {why.offered:,.0f}"
            # A place of its own, so that this wait doesn't count towards a warning of scattered GPUs.
            why = why._replace(cause="fragmentation", variant="too_few", place=f"too few {why.place}")
            return why._replace(detail=f"{are_free}, which is too few however they are arranged")
        detail = f"no fitting {why.unit} is free, of {why.offered:,.0f}{self._elsewhere(shapes, why)}"
        return why._replace(cause="capacity", detail=detail)

    def _elsewhere(self, shapes: tuple[Shape, ...], why: Why) -> str:
        """Only units of the same kind count, and nothing on a closed node is free."""
        room, fitting = self._room, self._candidates(shapes)[0]
        names = room.unit_names(why.resource)
        vacant = room.free(why.resource) * (np.isin(names, names[fitting]) & ~fitting)
        closed = np.logical_or.reduce([room.fitting_once_open(shape) for shape in shapes]) & ~room.ready
        counts = {
            "more free on nodes that it can't use": vacant[room.ready].sum(),
            f"more on nodes that are {self._CLOSED}": vacant[closed].sum(),
        }
        said = "; ".join(f"{count:,.0f} {words}" for words, count in counts.items() if count)
        return f" ({said})" if said else ""

    def _despite_room(
        self, shapes: tuple[Shape, ...], priority: int | None, short: frozenset[str], why: Why
    ) -> Why:
        room, are_free = self._room, say_free(why.free, why.unit)
        lacking = [name for name in HOST_RESOURCES if not room.fit_all(shapes, host=[name])]
        if lacking := lacking or sorted(short) or ([] if room.fit_all(shapes) else list(HOST_RESOURCES)):
            what = " or ".join(lacking).replace("cpu", "CPU")
            return why._replace(
                cause="cpu_memory", detail=f"{are_free}, but on nodes with too little {what} left"
            )
        if priority is not None and (self._wanted_at[self._candidates(shapes)[1] > 0] > priority).all():
            detail = f"{are_free}, but work of higher priority waits for the same nodes"
            return why._replace(cause="priority", detail=detail, avoidable=False)
        return why._replace(detail=f"{are_free}, yet no scheduler has placed it")

    def _behind_idle(self, why: Why, fitting: Bools, idle_pods: Bools) -> Why:
        room = self._room
        idle = (room.free(why.resource, idle_pods) - room.free(why.resource)) * fitting
        pods = (room.pods[number] for number in where_true(idle_pods & (idle[room.node_of_pod] > 0)))
        jobs = Counter(sorted(qualified(pod.namespace, pod.workload) for pod in pods))
        allocations = listed([job for job, _ in jobs.most_common()], 3) or "idle pods"
        detail = f"{allocations} {'hold' if len(jobs) != 1 else 'holds'} {_units(idle.sum(), why.unit)} idle"
        return why._replace(cause="idle_gpus", detail=detail, unused=idle, nodes=self._named(idle))

    def _no_node(self, shape: Shape, why: Why) -> Why:
        """Names the first thing that rules out all the nodes that are left."""
        room, constraints = self._room, shape.constraints
        left = room.offering(shape)
        why = why._replace(cause="no_fitting_node")
        kinds = listed(list(gpu_units(dict(shape.requests))))
        if not left.any():
            return why._replace(detail=f"no node offers {kinds}", place=kinds)
        if constraints and not (left := left & room.selected(constraints)).any():
            asked = list(dict.fromkeys(each for term in constraints.terms for each in term))
            unmet = [each for each in asked if not (room.offering(shape) & room.meeting(each)).any()] or asked
            named = listed([_as_text(each) for each in unmet])
            detail = f"no node with {kinds} matches its selector or affinity ({named})"
            # Pods that are each tied to a node that has gone are stuck for one reason.
            pinned = any(each.key in (NODE_NAME_KEY, "kubernetes.io/hostname") for each in unmet)
            return why._replace(detail=detail, place=f"{kinds} by {'name' if pinned else named}")
        # During a drain, what rules out the other nodes is not the reason.
        if (closed := room.fitting_once_open(shape) & room.large_enough(shape)).any():
            left = closed
        if not (left & room.ready).any():
            detail = f"every node that suits it is cordoned or not ready ({listed(self._named(left), 3)})"
            return why._replace(
                detail=detail,
                place=f"{kinds} closed in {listed(self._pools.among(left))}",
                nodes=self._named(left),
                variant="closed",
            )
        left = left & room.ready
        if constraints and not (left & room.tolerating(constraints.tolerations)).any():
            taints = (
                untolerated(room.nodes[number].taints, constraints.tolerations) for number in where_true(left)
            )
            named = listed(sorted({taint.key for own in taints for taint in own}))
            return why._replace(
                detail=f"it doesn't tolerate the taint {named}", place=f"{kinds} under {named}"
            )
        return why._replace(detail="one pod asks for more GPUs, CPU or memory than any fitting node has")

    def _named(self, amounts: Floats | Bools) -> tuple[str, ...]:
        """The nodes that have the most."""
        most = np.argsort(-amounts.astype(float), kind="stable")[:_MAX_NODES]
        return tuple(self._room.nodes[number].name for number in sorted(most[amounts[most] > 0].tolist()))


class _Names:
    def __init__(self, of_nodes: list[str]) -> None:
        self._names, self._numbers = np.unique(np.array(of_nodes, str), return_inverse=True)

    def among(self, nodes: Bools) -> list[str]:
        names: list[str] = self._names[np.unique(self._numbers[nodes])].tolist()
        return names


def _queue_of(work: Work) -> str:
    if work.source == "kueue":
        return f"Kueue's queue {qualified(work.namespace, work.queue or '?')}"
    return (
        f"Volcano's queue {work.queue or 'default'}"
        if work.source == "volcano"
        else f"namespace {work.namespace}"
    )


def _as_text(requirement: Requirement) -> str:
    key = "name" if requirement.key == NODE_NAME_KEY else requirement.key
    values = "|".join(requirement.values[:3]) + "|..." * (len(requirement.values) > 3)
    return (
        f"{key}={values}"
        if requirement.operator == "In"
        else f"{key} {requirement.operator} {values}".strip()
    )


def _units(count: float, unit: str) -> str:
    return counted(round(count), f"fitting {unit}")


def beside_free(why: Why) -> str:
    return (
        f"while {say_free(why.free, why.unit)}" if why.free else f"and no fitting {why.unit} is free either"
    )


def _too_large(why: Why) -> str:
    return f"its pods would not fit together even on empty nodes, which have {_units(why.offered, why.unit)}"


def say_free(count: float, unit: str) -> str:
    return f"{_units(count, unit)} {'is' if round(count) == 1 else 'are'} free"
