"""An array in a temporary file. Unlike a mapped file's, the parts that were read don't stay resident."""

import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from schemas.errors import UserError

ROWS_AT_ONCE = 8192


class DiskArray:
    def __init__(self, dtype: DTypeLike, *row_shape: int) -> None:
        self._dtype, self._row_shape = dtype, row_shape
        self._row_bytes = np.empty(row_shape, dtype).nbytes
        self._length = 0
        # It has no name, so no other process can change it.
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - open while the array lives
        weakref.finalize(self, self._file.close)

    def append(self, rows: NDArray[Any]) -> range:
        self.write(start := self._length, rows)
        return range(start, self._length)

    def write(self, start: int, rows: NDArray[Any]) -> None:
        left = np.ascontiguousarray(rows, self._dtype).reshape(-1).data.cast("B")
        try:
            self._file.seek(start * self._row_bytes)
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            raise UserError(f"can't write to the temporary folder: {error.strerror}; set TMPDIR") from error
        self._length = max(self._length, start + len(rows))

    def read(self, span: range) -> NDArray[Any]:
        rows = np.empty((len(span), *self._row_shape), self._dtype)
        left = rows.reshape(-1).data.cast("B")
        self._file.seek(span.start * self._row_bytes)
        while left and (size := self._file.readinto(left)):
            left = left[size:]
        return rows

    def __getitem__(self, row: int) -> NDArray[Any]:
        found: NDArray[Any] = self.read(range(row, row + 1))[0]
        return found

    def chunks(self, span: range) -> Iterator[NDArray[Any]]:
        return (self.read(span[at : at + ROWS_AT_ONCE]) for at in range(0, len(span), ROWS_AT_ONCE))
