"""Knows since when each node has been watched closely enough to vouch for its hardware."""

from collections.abc import Container
from functools import lru_cache

from schemas.clock import MINUTE_MS
from schemas.cluster import BLIND_PROBLEMS, DRIVER_PROBLEMS, GPU_PROBLEMS, PAUSED_PROBLEMS, Problem
from schemas.runs import BEFORE_EXIT_MS, STALLED_MS, Attempt
from schemas.text import listed
from stream_jobs.pipeline.fleet.model import ClusterModel

_READINGS, _KERNEL_LOG = "readings", "kernel log"
_NO_READINGS = {*BLIND_PROBLEMS, *DRIVER_PROBLEMS, *GPU_PROBLEMS, *PAUSED_PROBLEMS, "spool_full"}
_NO_KERNEL_LOG = {"kernel_log_unreadable", "kernel_log_overrun", "spool_full", "stopped"}


class Watch:
    def __init__(self, model: ClusterModel) -> None:
        self._fleet, self._cache = model.fleet, model.cache
        # By what is watched, and by node.
        self.since_ms: dict[str, dict[str, int]] = {_READINGS: {}, _KERNEL_LOG: {}}

    def check(self, now_ms: int, silent: Container[str]) -> None:
        found: dict[str, dict[str, int]] = {_READINGS: {}, _KERNEL_LOG: {}}
        collectors = self._cache.collectors
        # A fleet's kernel log alone names many nodes over a long time, and has no readings.
        for name, node in self._fleet.nodes.items() if self._fleet.by_slot else ():
            if not node.last_samples.arrived_ms or name in silent:
                continue
            own = collectors.get(name)
            for what in _watched(own.problems, own.limits, node.is_relayed) if own else (_READINGS,):
                found[what][name] = self.since_ms[what].get(name, now_ms)
        self.since_ms = found

    def unwatched(self, attempt: Attempt) -> str:
        """What had a gap since the earliest fault that could have led to the attempt's exit."""
        exit_ms = attempt.exit.at_ms if attempt.exit else 0
        # A node that came with the run takes a moment to be heard.
        heard_ms = max(attempt.started_ms, min(attempt.started_ms + MINUTE_MS, exit_ms - BEFORE_EXIT_MS))
        from_ms = max(heard_ms, exit_ms - STALLED_MS)
        for what, wording in ((_READINGS, "the GPUs of"), (_KERNEL_LOG, "the kernel log of")):
            since_ms = self.since_ms[what]
            if nodes := [name for name in attempt.nodes if since_ms.get(name, from_ms + 1) > from_ms]:
                return f"{wording} {listed(nodes, 3)}"
        return ""


@lru_cache(maxsize=256)
def _watched(problems: tuple[Problem, ...], limits: tuple[str, ...], is_relayed: bool) -> tuple[str, ...]:
    # One GPU's problem becomes an incident on that GPU, and the others are watched as before.
    kinds = {each.kind for each in problems if not each.gpu}
    has_log = not is_relayed and "no_kernel_log" not in limits and kinds.isdisjoint(_NO_KERNEL_LOG)
    return (_READINGS,) * kinds.isdisjoint(_NO_READINGS) + (_KERNEL_LOG,) * has_log
