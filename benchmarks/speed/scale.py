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
from benchmarks.speed.meters import memory_mib, show, show_targets
from benchmarks.speed.requests import count_samples
from schemas.clock import DAY_MS, MINUTE_MS
from schemas.events import decode_record, encode_message
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.simulator.spec import DEFAULT_START_MS

_RECORDS_AT_ONCE = 50
# In the first of two periods the pipeline is still discovering the fleet.
_PERIOD_MINUTES = 2
# How much more a sample may cost, and still be called linear or flat.
_TOLERANCE = 1.25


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
        lines = ((int(time_ms), value) for time_ms, value in (line.split(b" ", 1) for line in file))
        for _, own in groupby(lines, lambda line: (line[0] - DEFAULT_START_MS) // period_ms):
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
        for time_ms, message in simulate(gpus, periods * period_ms / MINUTE_MS, shape, interval_s):
            log.write(b"%d %s\n" % (time_ms, encode_message(message)))
        log.flush()
        return fresh.submit(_evaluate, Path(log.name), period_ms).result()


def by_size(sizes: Sequence[int]) -> None:
    found: dict[tuple[str, int], _Period] = {}

    def rows() -> Iterator[list[str]]:
        """Each is shown as it comes, since the largest take minutes."""
        for shape in SHAPES:
            for gpus in sizes if shape in (DEFAULT_SHAPE, ONE_GPU_SHAPE) else [sizes[len(sizes) // 2]]:
                found[shape, gpus] = period = _measure(gpus, shape, 2, _PERIOD_MINUTES * MINUTE_MS)[-1]
                yield [shape, f"{gpus:,}", *period.cells()]

    show("One cluster, decoded and judged with no Kafka or Postgres", ["Fleet", "GPUs", *_HEADER], rows())
    for shape in (DEFAULT_SHAPE, ONE_GPU_SHAPE):
        growth, peak_mib = (
            found[shape, sizes[-1]].ratio / found[shape, sizes[0]].ratio,
            found[shape, sizes[-1]].peak_mib,
        )
        show_targets(
            (
                f"time linear on {shape}",
                f"{growth:.2f} times the smallest's cost a sample",
                growth <= _TOLERANCE,
            ),
            (f"under 1,536 MiB on {shape}", f"{peak_mib:,.0f}", peak_mib < 1536),
        )


def by_day(gpus: int, days: int) -> None:
    """Sampled once a minute, since it is the jobs' coming and going that could pile something up."""
    found = _measure(gpus, DEFAULT_SHAPE, days, DAY_MS, interval_s=60)
    rows = [[str(day), *period.cells()] for day, period in enumerate(found, 1)]
    show(f"{gpus:,} GPUs, day by day", ["Day", *_HEADER], rows)
    growth, more_mib = found[-1].ratio / found[0].ratio, found[-1].peak_mib - found[0].peak_mib
    show_targets(
        ("time flat", f"{growth:.2f} times the first day's", growth <= _TOLERANCE),
        ("memory flat", f"{more_mib:+.1f} MiB", more_mib <= 0.05 * found[0].peak_mib),
    )
