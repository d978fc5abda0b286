"""Checks what a user's detector declares and answers, so that its mistakes never reach the pipeline."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from detectors.rules.expression import unknown_metric
from detectors.rules.interface import CustomDetector, Gpus, Result
from schemas.metrics import METRICS


def check_declarations(detector: CustomDetector) -> None:
    """Raises ValueError."""
    if not isinstance(detector.reads, tuple | list):
        raise ValueError('`reads` is not a tuple of names, such as ("power_w",)')
    for name in detector.reads:
        if name not in METRICS:
            raise ValueError(unknown_metric(str(name)))
    figures = detector.figures
    if not (isinstance(figures, Mapping) and all(isinstance(x, str) for x in (*figures, *figures.values()))):
        raise ValueError('`figures` is not a dict of names and units, such as {"rise_c": "°C"}')
    for name, column in detector.declared.items():
        try:
            cell = np.zeros(1, column.dtype)
            cell[:] = column.fill
        except (TypeError, ValueError, OverflowError) as error:
            raise ValueError(f"the column {name} can't be filled: {error}") from None
        if cell.dtype.kind not in "biuf":
            raise ValueError(f"the column {name} holds neither numbers nor booleans")


def checked_result(detector: CustomDetector, gpus: Gpus, columns: Mapping[str, NDArray[Any]]) -> Result:
    """Evaluates one window, with `columns` as the detector's state. It may raise anything."""
    vars(detector).update(columns)
    with np.errstate(all="ignore"):
        result = detector.evaluate(gpus)
    for name, column in columns.items():
        # After `self.last = values`, the attribute is some other array, which may even be read-only.
        if (assigned := vars(detector)[name]) is not column:
            column[:] = assigned
    if not isinstance(result, Result):
        raise TypeError(f"evaluate returned {type(result).__name__} in place of a Result")
    if missing := [name for name in detector.figures if name not in result.figures]:
        raise ValueError(f"the Result lacks the figure {missing[0]}")
    shape = gpus.allocated.shape
    return Result(
        _for_each_gpu("met", result.met, bool, shape),
        _for_each_gpu("known", result.known, bool, shape),
        {name: _for_each_gpu(name, result.figures[name], float, shape) for name in detector.figures},
    )


def _for_each_gpu(name: str, values: ArrayLike, dtype: type, shape: tuple[int, ...]) -> NDArray[Any]:
    try:
        cells: NDArray[Any] = np.asarray(values).astype(dtype, casting="safe", copy=False)
        return cells if cells.shape == shape else np.broadcast_to(cells, shape)
    except (TypeError, ValueError):
        raise TypeError(f"the Result's {name} must be a {dtype.__name__} for each GPU") from None
