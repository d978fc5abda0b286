"""State as named arrays with one row per slot, which grow, reset and snapshot together."""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar

import numpy as np
from numpy.typing import NDArray

from detectors.arrays.state import Section
from schemas.array_types import Bools as Bools
from schemas.array_types import Floats as Floats
from schemas.array_types import Ints as Ints

_Scalar = TypeVar("_Scalar", bound=np.generic)
_NARROW_CELLS = 5


class Column(Generic[_Scalar]):
    """Declares one array of a `Columns` class. A `width` makes it a ring of that many cells per slot."""

    def __init__(self, dtype: type[_Scalar], fill: float = 0, width: int | None = None) -> None:
        self.dtype = dtype
        self.fill = fill
        self.cell_shape = () if width is None else (width,)

    def __get__(self, instance: object, owner: type) -> NDArray[_Scalar]:
        # The instance's own array shadows this, which is here to give the attribute its type.
        raise AttributeError("a column exists only after Columns.__init__")

    def __set_name__(self, owner: type["Columns"], name: str) -> None:
        owner.declared = {**owner.declared, name: self}

    def blank(self, slots: int) -> NDArray[_Scalar]:
        # numpy is slow along short rows, so a few cells for each slot are laid out as so many arrays.
        narrow = self.cell_shape and self.cell_shape[0] <= _NARROW_CELLS
        return np.full((slots, *self.cell_shape), self.fill, self.dtype, "F" if narrow else "C")


class Columns:
    declared: Mapping[str, Column[Any]] = {}

    def __init__(self) -> None:
        self.capacity = 0
        vars(self).update({name: column.blank(0) for name, column in self.declared.items()})

    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: vars(self)[name] for name in self.declared}

    def grow(self, capacity: int) -> None:
        if capacity > self.capacity:
            for name, array in self.arrays().items():
                vars(self)[name] = grown = self.declared[name].blank(capacity)
                grown[: len(array)] = array
            self.capacity = capacity

    def reset(self, slots: Ints | list[int] | slice) -> None:
        own, index = vars(self), index_of(slots) if isinstance(slots, list) else slots
        for name, column in self.declared.items():
            own[name][index] = column.fill

    def save(self) -> Section:
        return self.arrays()

    def fits(self, saved: Section) -> bool:
        return all(
            name in saved and (saved[name].shape, saved[name].dtype) == (array.shape, array.dtype)
            for name, array in self.arrays().items()
        )

    def restore(self, saved: Section) -> bool:
        if fits := self.fits(saved):
            vars(self).update({name: saved[name] for name in self.declared})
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
    for step in range(max(previous + 1, current - width + 1), current):
        ring[:, step % width] = np.nan
    ring[:, current % width] = values if previous < current else np.fmin(ring[:, current % width], values)


def read_ring(ring: Floats, step_ms: int, now_ms: int, slots: Ints) -> Floats:
    """Those slots' cells, oldest first."""
    split = ((now_ms - 1) // step_ms + 1) % ring.shape[1]
    rows = ring[slots]
    return np.concatenate([rows[:, split:], rows[:, :split]], axis=1)
