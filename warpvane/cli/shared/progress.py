"""Progress on standard error, for work that turns out to be long."""

import time
from collections.abc import Generator, Iterable
from contextlib import closing

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

from schemas.events import Record
from warpvane.reports.terminal import new_console

_QUIET_S = 1.0
_LINE_EVERY_S = 5.0
_RECORDS_A_STEP = 256


class Meter:
    """A bar on a terminal, and an occasional line anywhere else."""

    def __init__(self, label: str, total: int) -> None:
        self._label = label
        self._total = total
        self._done = 0
        self._console = new_console(stderr=True)
        self._due_s = time.monotonic() + _QUIET_S
        columns = TextColumn(label), BarColumn(), TaskProgressColumn(), TimeRemainingColumn()
        self._bar = Progress(*columns, console=self._console, transient=True, redirect_stdout=False)
        self._task = self._bar.add_task(label, total=total or None)

    def advance(self, amount: int) -> None:
        self._done += amount
        if (now_s := time.monotonic()) < self._due_s:
            return
        if self._console.is_terminal:
            self._bar.start()
            self._bar.update(self._task, completed=self._done)
        else:
            self._due_s = now_s + _LINE_EVERY_S
            self._console.print(
                f"{self._label}: {self._done / self._total:.0%}" if self._total else self._label
            )

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()


def with_progress(
    label: str, records: Iterable[Record], span_ms: tuple[int, int]
) -> Generator[Record, None, None]:
    reached_ms, last_ms = span_ms
    with closing(Meter(label, last_ms - reached_ms)) as meter:
        for count, record in enumerate(records):
            if count % _RECORDS_A_STEP == 0:
                meter.advance(record.time_ms - reached_ms)
                reached_ms = record.time_ms
            yield record
