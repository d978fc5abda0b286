"""State as named arrays with one row per slot, which grow, reset and snapshot together."""

from collections.abc import Mapping
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

from detectors.arrays.state import Section
from schemas.array_types import Bools as Bools
from schemas.array_types import Floats as Floats
from schemas.array_types import Ints as Ints

_Scalar = TypeVar("_Scalar", bound=np.generic)


class Column(Generic[_Scalar]):
    """Declares one array of a `Columns` class. A `width` makes it a ring of that many cells per slot."""

    # numpy is slow along short rows, and a window writes one cell of every slot.
    _order: Literal["C", "F"] = "F"

    def __init__(self, dtype: type[_Scalar], fill: float = 0, width: int | None = None) -> None:
        self.dtype = dtype
        self.fill = fill
        self.cell_shape = () if width is None else (width,)

    def __get__(self, instance: object, owner: type) -> NDArray[_Scalar]:
        """Runs only on first use, since the instance's own array then shadows this."""
        if not isinstance(instance, Columns):
            raise AttributeError("a column exists only in a Columns object")
        return instance.column(next(name for name, each in instance.declared.items() if each is self))

    def __set_name__(self, owner: type["Columns"], name: str) -> None:
        owner.declared = {**owner.declared, name: self}

    def blank(self, slots: int) -> NDArray[_Scalar]:
        return np.full((slots, *self.cell_shape), self.fill, self.dtype, self._order)

    def laid_out(self, array: NDArray[Any]) -> NDArray[_Scalar]:
        return array.astype(self.dtype, self._order, copy=False)


class RowColumn(Column[_Scalar]):
    """For cells that are mostly read a slot at a time, or as one flat array."""

    _order = "C"


class Columns:
    """An array is made on first use, so what a cluster never needs costs it neither memory nor time."""

    declared: Mapping[str, Column[Any]] = {}

    def __init__(self) -> None:
        self.capacity = 0
        self._made: dict[str, NDArray[Any]] = {}

    def column(self, name: str) -> NDArray[Any]:
        if name not in self._made:
            self._put(name, self.declared[name].blank(self.capacity))
        return self._made[name]

    def _put(self, name: str, array: NDArray[Any]) -> None:
        self._made[name] = array
        setattr(self, name, array)

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: self.column(name) for name in self.declared}

    def grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            for name, array in self._made.items():
                self._put(name, grown := self.declared[name].blank(capacity))
                grown[: len(array)] = array
            self.capacity = capacity

    def reset(self, slots: Ints | list[int] | slice) -> None:
        index = index_of(slots) if isinstance(slots, list) else slots
        for name, array in self._made.items():
            array[index] = self.declared[name].fill

    def save(self) -> Section:
        """A column that was never used has no rows."""
        made = self._made
        return {name: made[name] if name in made else each.blank(0) for name, each in self.declared.items()}

    def fits(self, saved: Section) -> bool:
        return all(
            name in saved
            and saved[name].shape in ((self.capacity, *each.cell_shape), (0, *each.cell_shape))
            and saved[name].dtype.kind == np.dtype(each.dtype).kind
            for name, each in self.declared.items()
        )

    def restore(self, saved: Section) -> bool:
        if fits := self.fits(saved):
            for name, each in self.declared.items():
                if len(saved[name]):
                    self._put(name, each.laid_out(saved[name]))
                elif name in self._made:
                    self._made[name][:] = each.fill
        return fits


def index_of(slots: list[int]) -> Ints | slice:
    """A node's or a run's slots are mostly in a row, and a slice is several times as fast as a list."""
    if slots and slots == list(range(slots[0], slots[0] + len(slots))):
        return slice(slots[0], slots[0] + len(slots))
    return np.array(slots, np.intp)


def any_in_row(mask: Bools) -> Bools:
    found: Bools = np.logical_or.reduce(mask, axis=1)
    return found


def where_true(mask: Bools) -> Ints:
    """`np.flatnonzero` for one dimension, at a fifth of its cost on a small cluster."""
    return mask.nonzero()[0]


def write_ring(ring: Floats, step_ms: int, previous_ms: int, now_ms: int, values: Floats) -> None:
    """Keep each slot's minimum for the step that ends at or after `now_ms`. Skipped steps are missing."""
    width = ring.shape[1]
    previous, current = (previous_ms - 1) // step_ms, (now_ms - 1) // step_ms
    if previous < current - 1:
        ring[:, np.arange(max(previous + 1, current - width + 1), current) % width] = np.nan
    ring[:, current % width] = values if previous < current else np.fmin(ring[:, current % width], values)


def read_ring(
    ring: Floats, step_ms: int, now_ms: int, slots: Ints | slice, most: int | None = None
) -> Floats:
    """Those slots' cells, oldest first, or only the `most` newest."""
    width = ring.shape[1]
    end = ((now_ms - 1) // step_ms + 1) % width
    start = end - min(most or width, width)
    if start >= 0:
        return ring[slots, start:end]
    return np.concatenate([ring[slots, start:], ring[slots, :end]], axis=1)
