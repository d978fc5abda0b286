"""The rows of every table that was read. They are kept whole, because files are not always in time order."""

import tempfile
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from collectors.recordings.tables.unreadable_gpus import FAULT
from schemas.errors import UserError
from schemas.events import MAX_GPUS_PER_NODE, Binding, GpuInfo

MAX_ROWS = 50_000_000
MAX_GPUS = 200_000
_MAX_GPUS_PER_NAME = 2048
# A row's allocation is an index into `RowStore.allocations`, or one of these.
FREE, NOT_RECORDED = -1, -2

Metrics = dict[str, NDArray[np.float64]]
Settle = Callable[[NDArray[np.float64]], Metrics]


def too_many_gpus() -> UserError:
    return UserError(f"more than the limit of {MAX_GPUS_PER_NODE} GPUs a node or {MAX_GPUS:,} in all")


def too_many_rows() -> UserError:
    return UserError(f"more than the limit of {MAX_ROWS:,} rows; split the recording by time or by node")


class GpuKey(NamedTuple):
    host: str
    info: GpuInfo


class Rows(NamedTuple):
    time_ms: NDArray[np.int64]
    gpu: NDArray[np.int32]
    allocation: NDArray[np.int32]
    values: NDArray[np.float64]
    # Of the columns of `values`: each metric that some row has, and last of all the fault.
    names: tuple[str, ...]

    def metric(self, name: str, rows: NDArray[np.intp]) -> NDArray[np.float64]:
        if name not in self.names:
            return np.full(len(rows), np.nan)
        return np.asarray(self.values[rows, self.names.index(name)])


class RowStore:
    """Metrics go to a temporary file, which leaves 16 bytes a row in memory."""

    def __init__(self) -> None:
        self.gpus: list[GpuKey] = []
        # Stand-ins for all of a host's GPUs, in a table that has no GPU column.
        self.unnumbered: set[int] = set()
        self.allocations: list[Binding] = []
        self._allocation_numbers: dict[Binding, int] = {}
        # Rows in all, and those of them that were rows in a file.
        self.count = self.samples = 0
        self._blocks: list[tuple[tuple[int, ...], Settle]] = []
        self._numbers: dict[str, dict[str, int]] = {}
        self._keys = [(np.empty(0, np.int64), np.empty(0, np.int32), np.empty(0, np.int32))]
        self._spill = tempfile.TemporaryFile()  # noqa: SIM115 - open until every table has been read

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
        self._keys.append((keys[:, 0].copy(), keys[:, 1].astype(np.int32), keys[:, 2].astype(np.int32)))
        self._blocks.append((values.shape, settle))
        spill(self._spill, values.tobytes())

    def _settled(self) -> Iterator[Metrics]:
        self._spill.seek(0)
        for (rows, width), settle in self._blocks:
            yield settle(np.frombuffer(self._spill.read(rows * width * 8)).reshape(rows, width))

    def finish(self, warn: Callable[[str], None]) -> Rows:
        time_ms, gpu, allocation = (np.concatenate(column) for column in zip(*self._keys, strict=True))
        self._keys.clear()
        for stand_in in sorted(self.unnumbered):
            if (size := self._number_by_position(time_ms, gpu, stand_in)) > 1:
                warn(
                    f"there is no GPU column, so each {size} rows that come together are taken as {size} GPUs"
                )
        present = {name for block in self._settled() for name in block if not np.isnan(block[name]).all()}
        names = (*sorted(present - {FAULT}), FAULT)
        shape = self.count, len(names)
        with self._spill, tempfile.TemporaryFile() as table:
            for block in self._settled():
                missing = np.full_like(block[FAULT], np.nan)
                spill(table, np.stack([block.get(name, missing) for name in names], axis=1).tobytes())
            values = np.memmap(table, np.float64, "r+", shape=shape) if self.count else np.empty(shape)
        return Rows(time_ms, gpu, allocation, np.asarray(values), names)

    def _number_by_position(self, time_ms: NDArray[np.int64], gpu: NDArray[np.int32], stand_in: int) -> int:
        """nvidia-smi prints a node's GPUs within milliseconds and then waits, so each burst is one sample."""
        rows = np.flatnonzero(gpu == stand_in)
        gaps_ms = np.abs(np.diff(time_ms[rows], prepend=time_ms[rows[0]]))
        starts = np.union1d([0], np.flatnonzero(gaps_ms > np.quantile(gaps_ms, 0.97, method="higher") / 2))
        sizes = np.diff(starts, append=len(rows))
        size = int(np.bincount(sizes).argmax())
        if size > MAX_GPUS_PER_NODE or (sizes == size).mean() < 0.75:
            return 1
        host, info = self.gpus[stand_in]
        numbers = [
            self.gpu_number(host, GpuInfo(str(index), index, model=info.model)) for index in range(size)
        ]
        gpu[rows] = np.array(numbers)[(np.arange(len(rows)) - np.repeat(starts, sizes)) % size]
        return size


def spill(file: IO[bytes], content: bytes) -> None:
    try:
        file.write(content)
        file.flush()
    except OSError as error:
        raise UserError(f"can't write to the temporary folder: {error.strerror}; set TMPDIR") from error
