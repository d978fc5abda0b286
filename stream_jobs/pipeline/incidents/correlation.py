"""Which open incident explains another, and which are one fault in several places."""

from collections.abc import Callable, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple

from detectors.hardware.repeat_offender import is_fault
from schemas.incidents import GpuRef, Incident, Severity
from stream_jobs.pipeline.fleet import Fleet

_NEAR = timedelta(minutes=10)
# Replicas meet one bug at different times, as their traffic and their age differ.
_SAME_BUG = timedelta(hours=2)
_SHADOWS = {"imbalance", "baseline_shift", "underutilized", "outlier_run", "memory_spike", "hotspot"}
_NVLINK_XIDS = {f"Xid {code}" for code in (74, *range(144, 151))}


class _Pair(NamedTuple):
    symptom: Incident
    cause: Incident
    fleet: Fleet

    def same_node(self) -> bool:
        return not set(self.symptom.nodes).isdisjoint(self.cause.nodes)

    def same_gpu(self) -> bool:
        return any(_may_be_same(one, other) for one in self.symptom.gpus for other in self.cause.gpus)

    def same_workload(self) -> bool:
        return bool(self.symptom.job) and self.symptom.job == self.cause.job

    def same_run(self) -> bool:
        """The cause is in the symptom's run, or on hardware that the run holds."""
        run, cause = self.symptom.run, self.cause
        if run is None or run == cause.run:
            return run is not None
        nodes = filter(None, map(self.fleet.nodes.get, cause.nodes))
        return cause.blame != "application" and any(
            gpu.holder and gpu.holder.run == run and (not cause.gpus or any(map(gpu.ref.is_same, cause.gpus)))
            for node in nodes
            for gpu in node.gpus.values()
        )

    def covers(self) -> bool:
        return self.same_run() and set(self.symptom.gpus) <= set(self.cause.gpus)

    def near(self) -> bool:
        """They began together."""
        return self.cause.started_at - _NEAR <= self.symptom.started_at <= _last_sign(self.cause) + _NEAR

    def fatal(self) -> bool:
        return self.cause.severity is Severity.CRITICAL


def _may_be_same(one: GpuRef, other: GpuRef) -> bool:
    """A kernel log names a GPU by its address, which a table of samples often lacks."""
    unmatched = (one.index is None) != (other.index is None) and not (one.pci and other.pci)
    return one.is_same(other) or (one.node == other.node and unmatched and not (one.uuid and other.uuid))


def _last_sign(incident: Incident) -> datetime:
    return max((line.last_at for line in incident.xids), default=incident.opened_at)


_Test = Callable[[_Pair], bool]


def _set_off(pair: _Pair) -> bool:
    """A run that has gone on working beside an old fault has new troubles for new reasons."""
    return pair.same_run() and pair.near()


def _set_off_or_on_it(pair: _Pair) -> bool:
    return pair.same_run() and (pair.near() or pair.same_gpu())


def _stalls(cause: str) -> _Test:
    return lambda pair: pair.symptom.cause == cause and pair.same_node()


# What stops or slows a whole run.
_BROKEN_RUN: dict[str, _Test] = {
    "xid": lambda pair: _set_off_or_on_it(pair) if pair.fatal() else _set_off(pair),
    "gpu_lost": _set_off,
    "node_silent": lambda pair: _set_off(pair) and pair.fatal(),
    "memory_errors": lambda pair: _set_off(pair) and pair.fatal(),
}
_STALLED_RUN = _BROKEN_RUN | {"link_errors": _set_off}
_SLOWED_RUN = (
    _BROKEN_RUN | dict.fromkeys(("link_errors", "throttling"), _set_off_or_on_it) | {"hang": _Pair.same_run}
)
_TROUBLED_RUN = (
    _BROKEN_RUN
    | dict.fromkeys(("link_errors", "throttling", "hang", "imbalance", "idle_holding"), _Pair.same_run)
    | {"crash_loop": _Pair.same_workload}
)
_BROKEN_NODE: dict[str, _Test] = dict.fromkeys(
    ("xid", "gpu_lost", "memory_errors"), lambda pair: pair.same_node() and pair.fatal() and pair.near()
)

# For each kind, what could explain it. Causes come first, so that both can open at once and be linked.
# Some pairs go both ways: whichever was noticed first is the alert, and the other joins it.
_CAUSES: dict[str, dict[str, _Test]] = {
    "repeat_offender": {},
    "xid": {
        "gpu_lost": lambda pair: pair.same_gpu() and pair.near(),
        "memory_errors": lambda pair: pair.same_gpu() and pair.near(),
        "link_errors": lambda pair: pair.same_node() and pair.near() and pair.symptom.cause in _NVLINK_XIDS,
        # When one rank dies, those on other nodes log the errors of losing it.
        "xid": lambda pair: (
            pair.fatal()
            and pair.same_run()
            and pair.near()
            and (pair.symptom.severity is not Severity.CRITICAL or pair.symptom.cause in _NVLINK_XIDS)
        ),
        "crash_loop": lambda pair: pair.same_workload() and pair.symptom.blame == "application",
    },
    "memory_errors": {"xid": lambda pair: pair.same_gpu() and (pair.near() or pair.fatal())},
    "gpu_lost": {
        "xid": lambda pair: pair.fatal() and (pair.same_gpu() or (pair.same_node() and pair.near())),
        "memory_errors": lambda pair: pair.same_gpu() and pair.fatal(),
    },
    "node_silent": _BROKEN_NODE,
    "link_errors": dict.fromkeys(("xid", "gpu_lost"), lambda pair: pair.same_node() and pair.near()),
    "gpus_unadvertised": dict.fromkeys(("xid", "gpu_lost", "memory_errors"), _Pair.same_node),
    "throttling": {
        "overheating": lambda pair: pair.same_node() and pair.symptom.cause in ("thermal", "unknown"),
        "xid": lambda pair: pair.same_gpu() and pair.fatal(),
    },
    "overheating": {
        "throttling": lambda pair: pair.same_gpu() or (pair.same_node() and pair.cause.cause == "thermal")
    },
    "hang": _STALLED_RUN,
    "memory_leak": {},
    "crash_loop": {
        "xid": lambda pair: pair.same_workload() or (pair.same_gpu() and pair.fatal()),
        "memory_leak": _Pair.same_workload,
        **dict.fromkeys(("gpu_lost", "memory_errors"), lambda pair: pair.same_gpu() and pair.fatal()),
    },
    "imbalance": _SLOWED_RUN | {"crash_loop": _Pair.same_workload},
    "idle_holding": _BROKEN_RUN
    | {"hang": _Pair.same_run, "imbalance": _Pair.covers, "crash_loop": _Pair.same_workload},
    "memory_left_behind": dict.fromkeys(("xid", "gpu_lost"), lambda pair: pair.same_gpu() and pair.fatal()),
    "memory_spike": dict.fromkeys(("memory_leak", "outlier_run"), _Pair.same_run),
    "baseline_shift": _TROUBLED_RUN,
    "outlier_run": _TROUBLED_RUN
    | dict.fromkeys(("memory_leak", "memory_spike", "baseline_shift"), _Pair.same_run),
    "underutilized": _TROUBLED_RUN | {"baseline_shift": _Pair.same_run},
    "hotspot": dict.fromkeys(("overheating", "throttling"), _Pair.same_gpu),
    "queue_stalled": {
        **dict.fromkeys(("idle_holding", "imbalance"), _stalls("idle_gpus")),
        **dict.fromkeys(("node_silent", "gpus_unadvertised"), _stalls("no_fitting_node")),
    },
}
_ORDER = {kind: position for position, kind in enumerate(_CAUSES)}


def causes_first(incident: Incident) -> tuple[object, ...]:
    return (
        _ORDER.get(incident.kind, len(_ORDER)),
        -incident.severity.rank,
        incident.started_at,
        incident.subject,
    )


def explains(cause: Incident, symptom: Incident, fleet: Fleet) -> bool:
    pair = _Pair(symptom, cause, fleet)
    if cause.kind == "repeat_offender":
        return is_fault(symptom) and (pair.same_gpu() if cause.gpus else pair.same_node())
    test = _CAUSES.get(symptom.kind, {}).get(cause.kind)
    return test is not None and test(pair)


def kinds_that_explain(symptom: Incident) -> list[str]:
    return ["repeat_offender", *_CAUSES.get(symptom.kind, ())]


def may_speak_for(root: Incident, other: Incident) -> bool:
    """Nobody hears of a muted incident, so it may hide only what is muted too, or is just its shadow."""
    if root.muted:
        return (
            bool(other.muted)
            or other.kind in _SHADOWS
            or (other.set_severity or other.severity) is Severity.INFO
        )
    breakdown = other.severity is Severity.CRITICAL and other.opened_at > root.opened_at + _NEAR
    return not (root.kind == "repeat_offender" and breakdown)


def is_same_bug(one: Incident, other: Incident) -> bool:
    """For two runs or replicas with one `trouble_key`. Each hang is urgent, so those must be together."""
    return abs(one.started_at - other.started_at) <= (_NEAR if one.kind == "hang" else _SAME_BUG)


def trouble_key(incident: Incident) -> tuple[str, str | None] | None:
    """Equal for incidents that could be one workload's bug, or one hardware or driver fault."""
    if incident.blame == "application":
        return (f"{incident.kind} in", incident.job) if incident.job else None
    if incident.kind in ("hotspot", "repeat_offender", "queue_stalled"):
        return None
    if incident.kind == "overheating" or (incident.kind, incident.cause) == ("throttling", "thermal"):
        return "heat", None
    # Without the driver's reasons, the cause of a low clock is a guess that can differ from node to node.
    return incident.kind, None if incident.kind == "throttling" else incident.cause


def nodes_of(incidents: Iterable[Incident]) -> tuple[str, ...]:
    return tuple(sorted({node for incident in incidents for node in incident.nodes}))
