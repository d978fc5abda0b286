"""Tests of whether one incident explains another, which detectors list in their `causes`."""

from collections.abc import Callable
from datetime import datetime, timedelta
from typing import NamedTuple

from detectors.cluster import Cluster
from schemas.incidents import GpuRef, Incident, Severity

# A symptom begins within this of its cause's latest sign.
FRESH = timedelta(minutes=10)


class Pair(NamedTuple):
    """Two incidents, of which `cause` may explain `symptom`."""

    symptom: Incident
    cause: Incident
    # When the symptom began, or gained its latest fault.
    onset: datetime
    cluster: Cluster

    def same_node(self) -> bool:
        return not set(self.symptom.nodes).isdisjoint(self.cause.nodes)

    def same_gpu(self) -> bool:
        return any(may_be_same(one, other) for one in self.symptom.gpus for other in self.cause.gpus)

    def same_workload(self) -> bool:
        return bool(self.symptom.job) and self.symptom.job == self.cause.job

    def same_run(self) -> bool:
        """The cause is in the symptom's run, or on hardware that is allocated to the run."""
        run, cause = self.symptom.run, self.cause
        if run is None or run == cause.run:
            return run is not None
        nodes = filter(None, map(self.cluster.node, cause.nodes))
        return cause.blame != "application" and any(
            gpu.allocation
            and gpu.allocation.run == run
            and (not cause.gpus or any(map(gpu.ref.is_same, cause.gpus)))
            for node in nodes
            for gpu in node.gpus.values()
        )

    def covers(self) -> bool:
        """The cause is in the symptom's run, and names all the symptom's GPUs."""
        return self.same_run() and set(self.symptom.gpus) <= set(self.cause.gpus)

    def fresh(self) -> bool:
        """Every cause needs this. A GPU that is still hot or slow gives a new sign in each window."""
        return self.onset <= _last_sign(self.cause) + FRESH

    def near(self) -> bool:
        """They began together, or the symptom came with one of the cause's log lines."""
        cause = self.cause
        latest = _last_sign(cause) if cause.xids else max(cause.opened_at, cause.began_at)
        return cause.began_at - FRESH <= self.onset <= latest + FRESH

    def fatal(self) -> bool:
        return self.cause.severity is Severity.CRITICAL


def may_be_same(one: GpuRef, other: GpuRef) -> bool:
    """A kernel log names a GPU by its address, which a table of samples often lacks."""
    unmatched = (one.index is None) != (other.index is None) and not (one.pci and other.pci)
    return one.is_same(other) or (one.node == other.node and unmatched and not (one.uuid and other.uuid))


def _last_sign(incident: Incident) -> datetime:
    return incident.last_seen_at or max((line.last_at for line in incident.xids), default=incident.updated_at)


Test = Callable[[Pair], bool]


def near_on_node(pair: Pair) -> bool:
    return pair.same_node() and pair.near()


def near_on_gpu(pair: Pair) -> bool:
    return pair.same_gpu() and pair.near()


def broke_node(pair: Pair) -> bool:
    return pair.fatal() and near_on_node(pair)


def broke_gpu(pair: Pair) -> bool:
    return pair.fatal() and pair.same_gpu()


def set_off(pair: Pair) -> bool:
    """In one run and close in time. A run that has outlived an old fault has new troubles for new reasons."""
    return pair.same_run() and pair.near()


def set_off_or_on_it(pair: Pair) -> bool:
    return pair.same_run() and (pair.near() or pair.same_gpu())


# What stops a whole run.
BROKEN_RUN: dict[str, Test] = {
    "xid": lambda pair: set_off_or_on_it(pair) if pair.fatal() else set_off(pair),
    "gpu_lost": set_off,
    **dict.fromkeys(
        ("node_silent", "memory_errors", "needs_recovery", "fabric_errors"),
        lambda pair: set_off(pair) and pair.fatal(),
    ),
}
# What makes a run's load unusual.
TROUBLED_RUN: dict[str, Test] = (
    BROKEN_RUN
    | dict.fromkeys(
        ("link_errors", "fabric_errors", "throttling", "hang", "imbalance", "idle_holding"), Pair.same_run
    )
    | {"crash_loop": Pair.same_workload}
)
