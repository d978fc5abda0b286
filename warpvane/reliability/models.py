"""What `warpvane lemons` and its route answer with."""

from collections.abc import Iterable
from datetime import datetime
from math import ceil
from statistics import median
from typing import Literal

from msgspec import Struct

Finding = Literal["failures", "gpu_failures", "failed_jobs"]


class Durations(Struct, frozen=True):
    """The times are None where there was nothing to time."""

    count: int
    median_s: float | None
    p90_s: float | None

    @classmethod
    def of(cls, lengths_s: Iterable[float]) -> "Durations":
        if not (ordered := sorted(lengths_s)):
            return cls(0, None, None)
        return cls(len(ordered), round(median(ordered), 1), round(ordered[ceil(0.9 * len(ordered)) - 1], 1))


class RepairTimes(Struct, frozen=True):
    """From leaving service after a failure to taking work again, for nodes that returned in the period."""

    returned: Durations
    # These are in no figure above, which is therefore too low while they wait.
    still_out: int
    longest_still_out_s: float | None


class FailingGpu(Struct, frozen=True, kw_only=True):
    label: str
    uuid: str | None
    serial: str | None
    # On any node that it has been in.
    failures: int
    expected_failures: float
    nodes: int


class NodeRank(Struct, frozen=True, kw_only=True):
    cluster: str
    node: str
    pool: str
    model: str
    is_lemon: bool
    # The tests that it failed, if it is a lemon.
    findings: tuple[Finding, ...]
    # The chance that a sound node does as badly in its worst test, before and after allowing for all tests.
    # Both are None for a node with too few peers.
    p_value: float | None
    q_value: float | None
    # The card that has most of its failures.
    gpu: FailingGpu | None
    failures: int
    expected_failures: float | None
    # Runs that ended by its failures.
    jobs_killed: int
    # Failures of runs that no fault explains. A run on n nodes counts 1/n.
    failed_jobs: float
    expected_failed_jobs: float | None
    # After failures, so without planned maintenance.
    out_of_service_hours: float
    expected_out_of_service_hours: float | None
    in_service_hours: float
    # The share of its GPUs' time in service that runs held. None where its cluster has no stored run.
    load: float | None
    incident_ids: tuple[str, ...]
    evidence: tuple[str, ...] = ()
    action: str = ""


class ModelReliability(Struct, frozen=True, kw_only=True):
    """Time between failures, in GPU-hours in service, with its 95% interval.

    With no failure there is only `low_gpu_hours`, which the true time exceeds with 95% confidence.
    """

    model: str
    nodes: int
    gpus: int
    gpu_hours: float
    failures: int
    mtbf_gpu_hours: float | None
    low_gpu_hours: float
    high_gpu_hours: float | None


class LemonReport(Struct, frozen=True, kw_only=True):
    since: datetime
    until: datetime
    nodes_seen: int
    nodes_compared: int
    lemons: list[NodeRank]
    # The next worst nodes, whose records chance explains.
    others: list[NodeRank]
    models: list[ModelReliability]
    repair: RepairTimes
    notes: list[str]
