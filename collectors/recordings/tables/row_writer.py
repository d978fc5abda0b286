"""Puts one table's rows into the store, and finds a time for those that have none."""

import re
from collections import Counter
from collections.abc import Iterable
from math import inf, nan

import numpy as np
from numpy.typing import NDArray

from collectors.recordings.tables.rows import NOT_RECORDED, RowStore, Settle
from collectors.recordings.tables.unreadable_gpus import NO_HANDLE
from schemas.events import GpuInfo

_BLOCK_ROWS = 20_000
# Rows closer than this, in a table with no GPU column, are different GPUs.
_BURST_MS = 100


class RowWriter:
    def __init__(self, store: RowStore, interval_s: float | None) -> None:
        self.rows = 0
        self._store = store
        self._interval_ms = (interval_s or 0) * 1000
        # Each row's time, GPU and allocation in turn; and its readings and its fault.
        self._keys: list[int] = []
        self._values: list[float] = []
        # The same as arrays, of the rows before those.
        self._arrays: list[tuple[NDArray[np.int64], NDArray[np.float64]]] = []
        self._width = 0
        self._settle: Settle | None = None
        # Each GPU's last two rows, as (row number, time, allocation).
        self._last: dict[int, tuple[int, int, int]] = {}
        self._before: dict[int, tuple[int, int, int]] = {}
        self._last_gpu = -1
        self._ticks: dict[int, int] = {}
        self._lost_at_row: dict[str, int] = {}
        self._named: dict[str, int] = {}
        # By GPU and fault, the lines that have stood in place of rows since the last row.
        self._lost_rounds: Counter[tuple[int, int]] = Counter()

    def start(self, width: int, settle: Settle) -> None:
        """Rows from here on have this many readings."""
        self._flush()
        self._width, self._settle = width, settle

    def add(
        self, time_ms: int | None, gpu: int, allocation: int, values: list[float], fault: int | None
    ) -> None:
        if time_ms is None:
            time_ms = round(self._tick(gpu) * self._interval_ms)
        if self._lost_rounds:
            self._add_missed_rounds(time_ms)
        self.rows += 1
        self._note_last(gpu, (self.rows, time_ms, allocation))
        self._append((time_ms, gpu, allocation), [*values, nan] if fault is None else self._blank(fault))

    def add_all(self, keys: NDArray[np.int64], columns: list[NDArray[np.float64]]) -> None:
        """For rows that have a time and no fault. `keys` is each one's time, GPU and allocation."""
        self._add_missed_rounds(keys.item(0))
        order = np.argsort(keys[:, 1], kind="stable")
        gpus = np.append(keys[order, 1], [-1, -1])
        last_two = np.sort(order[gpus[:-2] != gpus[2:]])
        for row, time_ms, gpu, allocation in zip(last_two.tolist(), *keys[last_two].T.tolist(), strict=True):
            self._note_last(gpu, (self.rows + row + 1, time_ms, allocation))
        self.rows += len(keys)
        self._make_arrays()
        self._arrays.append((keys, np.array([*columns, np.full(len(keys), nan)]).T))
        if sum(len(own) for own, _ in self._arrays) >= _BLOCK_ROWS:
            self._flush()

    def _note_last(self, gpu: int, row: tuple[int, int, int]) -> None:
        if gpu in self._last:
            self._before[gpu] = self._last[gpu]
        self._last[gpu], self._last_gpu = row, gpu

    def _tick(self, gpu: int) -> int:
        """A GPU that missed some rounds catches up with the one that is printed before it."""
        tick = self._ticks.get(gpu, -1) + 1
        if tick and self._store.gpus[gpu].host == self._store.gpus[self._last_gpu].host:
            tick = max(tick, self._ticks.get(self._last_gpu, 0))
        self._ticks[gpu] = tick
        return tick

    def add_lost(self, info: GpuInfo) -> bool:
        """For the line that stands in place of a GPU's row. False if there's no telling which GPU it is."""
        if not self.rows or (gpu := self._identify(info)) is None:
            return False
        self._count_lost_round(gpu, NO_HANDLE, 1)
        return True

    @property
    def gpus(self) -> Iterable[int]:
        return self._last.keys()

    def add_failed_round(self, fault: int, line: str) -> bool:
        """For the error that stands in place of a whole round of rows. False before the first row."""
        if not self._last:
            return False
        hosts = {gpu: self._store.gpus[gpu].host for gpu in self._last}
        named = set(re.findall(r"[\w.-]+", line)).intersection(hosts.values()) or {hosts[self._last_gpu]}
        for gpu in (gpu for gpu, host in hosts.items() if host in named):
            if gpu in self._ticks:
                self.add_fault(round(self._tick(gpu) * self._interval_ms), gpu, fault)
            else:
                self._count_lost_round(gpu, fault, max(self._gap_ms(), 1))
        return True

    def add_fault(self, time_ms: int, gpu: int, fault: int) -> None:
        """For a GPU that had no row in the file at that time."""
        allocation = self._last[gpu][2] if gpu in self._last else NOT_RECORDED
        self._append((time_ms, gpu, allocation), self._blank(fault))

    def _count_lost_round(self, gpu: int, fault: int, after_ms: int) -> None:
        if not self._lost_rounds[gpu, fault]:
            self._append_lost(gpu, fault, after_ms)
        self._lost_rounds[gpu, fault] += 1

    def _identify(self, info: GpuInfo) -> int | None:
        store, since = self._store, self._lost_at_row.get(info.id)
        self._lost_at_row[info.id] = self.rows
        if self._last_gpu in store.unnumbered:
            return self._last_gpu if self._gap_ms() > _BURST_MS and not info.index else None
        host = store.gpus[self._last_gpu].host
        own = [gpu for gpu in self._last if store.gpus[gpu].host == host]
        if (found := store.find(host, info)) is not None:
            return found
        if info.index is not None and all(store.gpus[gpu].info.index is not None for gpu in own):
            return store.gpu_number(host, info)
        # The table has no bus ids, so it is the one GPU that has had no row since the last such line.
        absent = [gpu for gpu in own if len(own) == 1 or self._last[gpu][0] <= (since or 0)]
        if len(absent) == 1 and not store.gpus[absent[0]].info.pci:
            self._named.setdefault(info.id, absent[0])
        return self._named.get(info.id)

    def _gap_ms(self) -> int:
        last = self._last[self._last_gpu]
        return last[1] - self._before.get(self._last_gpu, last)[1]

    def _append_lost(self, gpu: int, fault: int, after_ms: int) -> None:
        self.add_fault(self._last[self._last_gpu][1] + after_ms, gpu, fault)

    def _add_missed_rounds(self, until_ms: float) -> None:
        """Where only an error is printed, once a round, its count alone says how long the fault lasted."""
        for (gpu, fault), lines in self._lost_rounds.items():
            for rounds in range(2, lines + 1) if (gap_ms := self._gap_ms()) > 0 else ():
                if self._last[self._last_gpu][1] + rounds * gap_ms < until_ms:
                    self._append_lost(gpu, fault, rounds * gap_ms)
        self._lost_rounds.clear()

    def _blank(self, fault: int) -> list[float]:
        return [*[nan] * self._width, fault]

    def _append(self, keys: Iterable[int], values: Iterable[float]) -> None:
        self._keys += keys
        self._values += values
        if len(self._keys) >= 3 * _BLOCK_ROWS:
            self._flush()

    def close(self) -> None:
        self._add_missed_rounds(inf)
        self._flush()
        self._store.samples += self.rows

    def _make_arrays(self) -> None:
        if self._keys:
            keys = np.fromiter(self._keys, np.int64).reshape(-1, 3)
            self._arrays.append((keys, np.fromiter(self._values, np.float64).reshape(len(keys), -1)))
        self._keys, self._values = [], []

    def _flush(self) -> None:
        self._make_arrays()
        if self._arrays and self._settle:
            keys, values = map(np.concatenate, zip(*self._arrays, strict=True))
            self._store.add(keys, values, self._settle)
        self._arrays = []
