"""The pipeline alone, in a process of its own: by size of cluster, and over a week."""

import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import groupby, islice
from multiprocessing import get_context
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

from benchmarks.speed.fleet import DEFAULT_SHAPE, ONE_GPU_SHAPE, SHAPES, simulate
from benchmarks.speed.meters import memory_mib, show
from benchmarks.speed.requests import Collectors, count_samples, read_requests, write_requests
from schemas.clock import DAY_MS, MINUTE_MS
from schemas.wire import decode_record
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.simulator.spec import DEFAULT_START_MS

_RECORDS_AT_ONCE = 50
# In the first of two periods the pipeline is still discovering the fleet.
_PERIOD_MINUTES = 2


class _Period(NamedTuple):
    samples: int
    decoding_s: float
    judging_s: float
    peak_mib: float
    snapshot_bytes: int

    @property
    def ratio(self) -> float:
        """A busy machine slows both alike, so this holds still where the times don't."""
        return (self.decoding_s + self.judging_s) / self.decoding_s

    def cells(self) -> list[str]:
        rate = self.samples / (self.decoding_s + self.judging_s)
        return [
            f"{rate:,.0f}",
            f"{self.ratio:.2f}",
            f"{self.peak_mib:,.0f}",
            f"{self.snapshot_bytes / 1e6:.2f}",
        ]


_HEADER = ["Samples per CPU-second", "Times decoding alone", "Peak MiB", "Snapshot, MB"]


def _periods(log: Path, period_ms: int) -> Iterator[_Period]:
    pipeline = Pipeline("fleet", DetectionSettings())
    with log.open("rb") as file:
        values = ((each.time_ms, value) for each in read_requests(file) for value in each.values())
        for _, own in groupby(values, lambda each: (each[0] - DEFAULT_START_MS) // period_ms):
            samples, decoding_s, judging_s = 0, 0.0, 0.0
            while some := list(islice(own, _RECORDS_AT_ONCE)):
                started_s = time.process_time()
                records = [decode_record(*each) for each in some]
                decoded_s = time.process_time()
                for record in records:
                    pipeline.feed(record)
                pipeline.take_output()
                judging_s += time.process_time() - decoded_s
                decoding_s += decoded_s - started_s
                samples += sum(map(count_samples, records))
            snapshot_bytes = len(pipeline.save())
            yield _Period(samples, decoding_s, judging_s, memory_mib(os.getpid()), snapshot_bytes)


def _evaluate(log: Path, period_ms: int) -> list[_Period]:
    return list(_periods(log, period_ms))


def _measure(gpus: int, shape: str, periods: int, period_ms: int, interval_s: int = 10) -> list[_Period]:
    with NamedTemporaryFile() as log, ProcessPoolExecutor(1, get_context("spawn")) as fresh:
        records = simulate(gpus, periods * period_ms / MINUTE_MS, shape, interval_s)
        write_requests(Collectors(interval_s=interval_s).requests(records), log)
        return fresh.submit(_evaluate, Path(log.name), period_ms).result()


def by_size(sizes: Sequence[int]) -> None:
    def rows() -> Iterator[list[str]]:
        """Each is shown as it comes, since the largest take minutes."""
        for shape in SHAPES:
            for gpus in sizes if shape in (DEFAULT_SHAPE, ONE_GPU_SHAPE) else [sizes[len(sizes) // 2]]:
                period = _measure(gpus, shape, 2, _PERIOD_MINUTES * MINUTE_MS)[-1]
                yield [shape, f"{gpus:,}", *period.cells()]

    show("One cluster, decoded and judged with no Kafka or Postgres", ["Fleet", "GPUs", *_HEADER], rows())


def by_day(gpus: int, days: int) -> None:
    """Sampled once a minute, since it is the jobs' coming and going that could pile something up."""
    found = _measure(gpus, DEFAULT_SHAPE, days, DAY_MS, interval_s=60)
    rows = [[str(day), *period.cells()] for day, period in enumerate(found, 1)]
    show(f"{gpus:,} GPUs, day by day", ["Day", *_HEADER], rows)
