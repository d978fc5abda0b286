"""What a rule's condition is given, and what it answers. `warpvane.plugin` makes these names public."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, Protocol

from detectors.arrays.columns import Bools, Column, Floats


class Gpus(Protocol):
    """One window over the whole cluster. Every array has a cell for each GPU, and missing data is NaN."""

    @property
    def covered_s(self) -> Floats:
        """The seconds that each GPU's samples speak for."""

    @property
    def allocated(self) -> Bools: ...

    def metric(self, name: str) -> Floats:
        """A gauge's mean over the window, or the highest value of a counter, a state or a flag."""

    def peers(self, values: Floats) -> Floats:
        """For each GPU, the median over the other GPUs of its run and model."""

    def baseline(self, name: str) -> Floats:
        """For each GPU, the metric's mean while its workload worked and this rule was not met."""


class Result(NamedTuple):
    met: Bools
    # Where this is false, the window neither opens nor clears an incident.
    known: Bools
    # One array for each of the detector's `figures`.
    figures: Mapping[str, Floats] = {}


class CustomDetector(ABC):
    """A rule's `options` are its constructor's keyword arguments. Its `Column`s are its state.

    A `Column(dtype, fill)` is an array with a cell for each GPU, which `evaluate` may change or assign to. It
    is saved in the worker's snapshot. A cell is filled anew when its GPU is removed, and with the blame
    `application` when its GPU is reallocated. The whole column starts anew when there is no snapshot, or when
    the rule's `detector`, `options`, `blame` or `severity` change.
    """

    # The metrics that it needs.
    reads: tuple[str, ...] = ()
    # The unit of each figure that an alert gives the mean of, and charts.
    figures: Mapping[str, str] = {}
    # Each `Column` adds itself here. The rule keeps the arrays, and sets them as attributes for `evaluate`.
    declared: ClassVar[Mapping[str, Column[Any]]] = {}

    @abstractmethod
    def evaluate(self, gpus: Gpus) -> Result: ...
