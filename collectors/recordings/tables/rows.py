"""The rows of every table that was read. They are kept whole, because files are not always in time order."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from collectors.recordings.disk_array import DiskArray
from collectors.recordings.tables.gpu_rows import Rows, TableFile
from collectors.recordings.tables.unreadable_gpus import FAULT
from schemas.errors import UserError
from schemas.events import MAX_GPUS_PER_NODE, Binding, GpuInfo

MAX_ROWS = 50_000_000
MAX_GPUS = 200_000
_MAX_GPUS_PER_NAME = 2048
# A row's allocation is an index into `RowStore.allocations`, or one of these.
FREE, NOT_RECORDED = -1, -2
_TIME, _GPU, _ALLOCATION = range(3)

Metrics = dict[str, NDArray[np.float64]]
Settle = Callable[[NDArray[np.float64]], Metrics]


def too_many_gpus() -> UserError:
    return UserError(f"more than the limit of {MAX_GPUS_PER_NODE} GPUs a node or {MAX_GPUS:,} in all")


def too_many_rows() -> UserError:
    return UserError(f"more than the limit of {MAX_ROWS:,} rows; split the recording by time or by node")


class GpuKey(NamedTuple):
    host: str
    info: GpuInfo


class _Block(NamedTuple):
    """Rows of one file. `keys` are their numbers, and `values` is where their readings are."""

    keys: range
    values: range
    settle: Settle


class RowStore:
    """Rows wait in temporary files."""

    def __init__(self) -> None:
        self.gpus: list[GpuKey] = []
        # Stand-ins for all of a host's GPUs, in a table that has no GPU column.
        self.unnumbered: set[int] = set()
        self._blocks_of: dict[int, list[range]] = defaultdict(list)
        self.allocations: list[Binding] = []
        self._allocation_numbers: dict[Binding, int] = {}
        # Rows in all, and those of them that were rows in a file.
        self.count = self.samples = 0
        self._blocks: list[_Block] = []
        self._numbers: dict[str, dict[str, int]] = {}
        self._keys, self._values = DiskArray(np.int64, 3), DiskArray(np.float64)

    def find(self, host: str, info: GpuInfo) -> int | None:
        """A failing GPU still prints its index or its bus id when it can no longer give its UUID."""
        for number in reversed(self._numbers.get(host, {}).values()):
            known = self.gpus[number].info
            if known.pci == info.pci if info.pci and known.pci else known.index == info.index is not None:
                return number
        return None

    def gpu_number(self, host: str, info: GpuInfo) -> int:
        on_host = self._numbers.setdefault(host, {})
        if not info.uuid and (number := self.find(host, info)) is not None:
            return number
        if info.id not in on_host and (number := self._known_without_uuid(host, info)) is not None:
            known = self.gpus[number].info
            self.gpus[number] = GpuKey(host, replace(info, index=known.index))
            del on_host[known.id]
            on_host[info.id] = number
        if info.id not in on_host:
            # GPUs with UUIDs may yet turn out to be of several hosts with one name.
            most = _MAX_GPUS_PER_NAME if info.uuid else MAX_GPUS_PER_NODE
            if len(on_host) >= most or len(self.gpus) >= MAX_GPUS:
                raise too_many_gpus()
            on_host[info.id] = len(self.gpus)
            self.gpus.append(GpuKey(host, info))
        return on_host[info.id]

    def _known_without_uuid(self, host: str, info: GpuInfo) -> int | None:
        """nvidia-smi's screen has the bus id and the true index, and a later report adds the UUID."""
        number = self._numbers[host].get(info.pci or "")
        return None if number is None or self.gpus[number].info.index is None else number

    def rename_host(self, old: str, new: str) -> None:
        """Once every row has been added."""
        self.gpus[:] = [gpu._replace(host=new) if gpu.host == old else gpu for gpu in self.gpus]

    def allocation_number(self, allocation: Binding) -> int:
        if allocation not in self._allocation_numbers:
            self._allocation_numbers[allocation] = len(self.allocations)
            self.allocations.append(allocation)
        return self._allocation_numbers[allocation]

    def add(self, keys: NDArray[np.int64], values: NDArray[np.float64], settle: Settle) -> None:
        """`keys` is each row's time, GPU and allocation.

        `settle` is called later, as a unit may show only then.
        """
        self.count += len(keys)
        if self.count > MAX_ROWS:
            raise too_many_rows()
        self._blocks.append(_Block(self._keys.append(keys), self._values.append(values.T.ravel()), settle))
        for stand_in in self.unnumbered and self.unnumbered.intersection(np.unique(keys[:, _GPU]).tolist()):
            self._blocks_of[stand_in].append(self._blocks[-1].keys)

    def _settled(self) -> Iterator[tuple[range, NDArray[np.int64], Metrics]]:
        for numbers, values, settle in self._blocks:
            yield (
                numbers,
                self._keys.read(numbers),
                settle(self._values.read(values).reshape(-1, len(numbers)).T),
            )

    def finish(self, files: Mapping[Path, range], warn: Callable[[str], None]) -> Rows:
        """`files` has the numbers of each file's rows, in order."""
        for stand_in in sorted(self.unnumbered):
            if (size := self._number_by_position(stand_in)) > 1:
                warn(
                    f"there is no GPU column, so each {size} rows that come together are taken as {size} GPUs"
                )
        counts = np.zeros(len(self.gpus), np.int64)
        found = [TableFile(path, numbers, 0, frozenset()) for path, numbers in files.items()]
        at = 0
        for numbers, keys, metrics in self._settled():
            counts += np.bincount(keys[:, _GPU], minlength=len(counts))
            at += numbers.start not in found[at].rows
            present = {name for name, own in metrics.items() if name != FAULT and not np.isnan(own).all()}
            end_ms = max(found[at].end_ms, int(keys[:, _TIME].max()))
            found[at] = found[at]._replace(end_ms=end_ms, metrics=found[at].metrics | present)
        rows = Rows(tuple(sorted({name for each in found for name in each.metrics})), found)
        edges = [0, *np.cumsum(counts).tolist()]
        self._sort_by_gpu(rows, edges[:-1])
        rows.by_gpu = {
            gpu: rows.survey(range(*own)) for gpu, own in enumerate(pairwise(edges)) if counts[gpu]
        }
        del self._keys, self._values
        return rows

    def _sort_by_gpu(self, rows: Rows, places: list[int]) -> None:
        """`places` has where each GPU's next row goes."""
        for numbers, keys, metrics in self._settled():
            missing = np.full(len(keys), np.nan)
            known = keys[:, _TIME], np.arange(numbers.start, numbers.stop), keys[:, _ALLOCATION]
            read = [metrics.get(name, missing) for name in (*rows.metrics, FAULT)]
            order = np.argsort(keys[:, _GPU], kind="stable")
            gpus, table = keys[order, _GPU], np.array([*known, *read], np.float64).T[order]
            for start, stop in pairwise([*np.flatnonzero(np.diff(gpus, prepend=-1)).tolist(), len(gpus)]):
                rows.array.write(places[gpu := gpus.item(start)], table[start:stop])
                places[gpu] += stop - start

    def _number_by_position(self, stand_in: int) -> int:
        """nvidia-smi prints a node's GPUs within milliseconds and then waits, so each burst is one sample."""
        blocks, own_ms = self._blocks_of[stand_in], []
        for numbers in blocks:
            keys = self._keys.read(numbers)
            own_ms.append(keys[keys[:, _GPU] == stand_in, _TIME])
        if not own_ms:
            return 1
        times_ms = np.concatenate(own_ms)
        gaps_ms = np.abs(np.diff(times_ms, prepend=times_ms[0]))
        starts = np.union1d([0], np.flatnonzero(gaps_ms > np.quantile(gaps_ms, 0.97, method="higher") / 2))
        sizes = np.diff(starts, append=len(times_ms))
        size = int(np.bincount(sizes).argmax())
        if size > MAX_GPUS_PER_NODE or (sizes == size).mean() < 0.75:
            return 1
        host, info = self.gpus[stand_in]
        new = [self.gpu_number(host, GpuInfo(str(index), index, model=info.model)) for index in range(size)]
        gpus = np.array(new)[(np.arange(len(times_ms)) - np.repeat(starts, sizes)) % size]
        for numbers, own in zip(blocks, np.split(gpus, np.cumsum(list(map(len, own_ms)))), strict=False):
            keys = self._keys.read(numbers)
            keys[keys[:, _GPU] == stand_in, _GPU] = own
            self._keys.write(numbers.start, keys)
        return size
