"""Maps Prometheus's targets to nodes. Two jobs may scrape one exporter, and an address may be reused."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cache, partial
from pathlib import Path

import numpy as np

from collectors.gpus.dcgm_labels import host_names, scrape_target
from collectors.prometheus.queries import Stored
from collectors.recordings.exporter.histories import History, all_times_ms, span_ms
from collectors.recordings.identity import GpuPlacement, HostIndex, is_placeholder
from collectors.recordings.tables.joining import nearest
from schemas.clock import MINUTE_MS

# A target that has been unlisted for this long may be another node's when it is back.
_UNLISTED_MS = 10 * MINUTE_MS
_YET_TO_SCRAPE_MS = 90_000

Target = tuple[str, str]
ByNode = dict[str, list[History]]


def target_of(labels: dict[str, str]) -> Target:
    return labels.get("job", ""), labels.get("instance", "")


def by_host(by_name: ByNode, index: HostIndex, files: Mapping[tuple[str, str], Path]) -> ByNode:
    """The same series by their hosts' nodes. `files` has where each name's GPUs were first read."""
    by_gpu: dict[tuple[str, str | Path, str, str], list[History]] = defaultdict(list)
    for name, histories in by_name.items():
        for each in histories:
            gpu, _, _, labels = each.series
            origin = scrape_target(labels) or files.get((name, gpu), "")
            by_gpu[name, origin, gpu, labels.get("gpu", "")].append(each)
    placements = [
        GpuPlacement(
            name,
            origin,
            gpu if gpu.startswith("GPU-") else None,
            int(slot) if slot.isdecimal() else slot or None,
            *span_ms(own),
            cache(partial(all_times_ms, own)),
            is_placeholder(name) or _says_only_localhost(own[0].series.labels),
        )
        for (name, origin, gpu, slot), own in by_gpu.items()
    ]
    by_node: ByNode = defaultdict(list)
    for node, own in zip(index.place(placements), by_gpu.values(), strict=True):
        by_node[node] += own
    return by_node


def _says_only_localhost(labels: dict[str, str]) -> bool:
    return "Hostname" in labels and not host_names(labels)


class OneJob:
    """Keeps one job's series of each GPU, since two may differ in its node's name and in their metrics."""

    def __init__(self) -> None:
        # Each GPU's job, with the time of that job's last sample.
        self._chosen: dict[str, tuple[str, int]] = {}

    def forget(self, before_ms: int) -> None:
        self._chosen = {gpu: last for gpu, last in self._chosen.items() if last[1] >= before_ms}

    def __call__(self, by_node: ByNode) -> ByNode:
        by_gpu: dict[str, dict[str, list[tuple[str, History]]]] = defaultdict(lambda: defaultdict(list))
        for node, histories in by_node.items():
            for each in histories:
                gpu = each.series.gpu if each.series.gpu.startswith("GPU-") else f"{node} {each.series.gpu}"
                by_gpu[gpu][each.series.labels.get("job", "")].append((node, each))
        kept: ByNode = defaultdict(list)
        for gpu, by_job in by_gpu.items():
            for node, history in self._choose(gpu, by_job):
                kept[node].append(history)
        return kept

    def _choose(
        self, gpu: str, by_job: dict[str, list[tuple[str, History]]]
    ) -> Iterator[tuple[str, History]]:
        """Other jobs fill in where the job with the most metrics has nothing, as when it has been renamed."""
        chosen, chosen_ms = self._chosen.get(gpu, (None, 0))
        last_ms = {job: span_ms(each for _, each in own)[1] for job, own in by_job.items()}
        # A short stretch may lie between two of the chosen job's scrapes.
        if chosen and chosen not in by_job and max(last_ms.values()) - chosen_ms <= _YET_TO_SCRAPE_MS:
            return
        metrics = {job: {each.series.metric for _, each in own} for job, own in by_job.items()}

        def rank(job: str) -> tuple[int, bool, int, str]:
            ends_ms = np.concatenate([each.times_ms[[0, -1]] for _, each in by_job[job]])
            return -len(metrics[job]), job != chosen, -int(np.ptp(ends_ms)), job

        best, *others = sorted(by_job, key=rank) if len(by_job) > 1 else by_job
        self._chosen[gpu] = best, last_ms[best]
        yield from by_job[best]
        known_ms = [each.times_ms for _, each in by_job[best]]
        for job in others:
            taken_ms = np.unique(np.concatenate(known_ms))
            for _, (series, times_ms, values) in by_job[job]:
                free = nearest(times_ms, taken_ms)[1] > _YET_TO_SCRAPE_MS
                # In a gap, a job with fewer metrics would make the Xid gauge vanish, and return as a new Xid.
                if metrics[job] != metrics[best]:
                    free &= (times_ms < taken_ms[0]) | (times_ms > taken_ms[-1])
                if free.any():
                    known_ms.append(times_ms[free])
                    yield by_job[best][0][0], History(series, times_ms[free], values[free])


class Failures:
    """Ties each failed scrape to the node that last answered at that target, from one stretch to the next."""

    def __init__(self) -> None:
        # Instances that failed with no answer before to tell whose they are.
        self.unplaced: dict[str, None] = {}
        self._last: dict[frozenset[tuple[str, str]], tuple[int, str | None]] = {}

    def forget(self, before_ms: int) -> None:
        self._last = {target: last for target, last in self._last.items() if last[0] >= before_ms}
        self.unplaced.clear()

    def by_node(self, targets: Iterable[Stored], answered: ByNode) -> dict[str, set[int]]:
        spans: dict[Target, set[tuple[int, int, str]]] = defaultdict(set)
        for node, histories in answered.items():
            for labels, times_ms in {
                (id(series.labels), id(times_ms)): (series.labels, times_ms)
                for series, times_ms, _ in histories
            }.values():
                spans[target_of(labels)].add((times_ms.item(0), times_ms.item(-1), node))
        failed_ms: dict[str, set[int]] = defaultdict(set)
        for target in targets:
            for node, time_ms in self._place(target, sorted(spans[target_of(target.labels)])):
                failed_ms[node].add(time_ms)
        return failed_ms

    def _place(self, target: Stored, spans: list[tuple[int, int, str]]) -> Iterator[tuple[str, int]]:
        key = frozenset(target.labels.items())
        # The node is None for an unknown target, and empty for one that has no GPU that we keep.
        listed_ms, node = self._last.get(key, (0, None))
        # Only the last of a run of answers matters.
        times_ms, is_up = target.times_ms, target.values > 0
        unlisted = np.diff(times_ms, prepend=listed_ms) > _UNLISTED_MS
        for at in np.flatnonzero(unlisted | ~is_up | ~np.append(is_up[1:], False)).tolist():
            time_ms, node = int(times_ms[at]), None if unlisted[at] else node
            if is_up[at]:
                answering = (own for first_ms, last_ms, own in spans if first_ms <= time_ms <= last_ms)
                node = next(answering, node or "")
            elif node:
                yield node, time_ms
        if node is None:
            self.unplaced[target.labels.get("instance", "")] = None
        self._last[key] = int(times_ms[-1]), node
