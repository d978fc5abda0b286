"""Steps in a memory floor: those that are the leak, and those that only lie on top of a slope."""

from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints

# One or two steps are phases, and several close together are a start-up.
_MIN_STEPS, _MIN_SPAN_CELLS = 3, 38
# A few steps must be alike to be a pattern. More of them need only keep coming.
_MANY_STEPS, _ALIKE_STEPS, _LARGEST_STEP_SHARE = 5, 1.6, 0.45
# A warm-up has most of its growth early.
_LATE_SHARE = 0.4
_ALIKE_GAPS, _FREED_MIB = 1.05, 2048
# With room for only this many more steps, the next warning might come too late.
_LAST_STEPS = 1.2
_JUMP_OVER_SLOPE, _LEAST_STEP_SHARE = 4, 0.005


def _never_again_below(cells: Floats) -> Floats:
    """A cell that is missing takes the next one's."""
    return np.fmin.accumulate(cells[:, ::-1], axis=1)[:, ::-1]


def lasting_rises(cells: Floats) -> Floats:
    """From each cell to the next, the rise that was never given back."""
    floors = _never_again_below(cells)
    return floors[:, 1:] - floors[:, :-1]


def without_jumps(cells: Floats) -> Floats:
    """A slope without the phases that took memory on top of it, ending where it really does."""
    floors = _never_again_below(cells)
    rises = np.fmax(floors[:, 1:] - floors[:, :-1], 0)
    ordered, last = np.sort(rises, axis=1), rises.shape[1] - 1
    median = (ordered[:, last // 2, None] + ordered[:, (last + 1) // 2, None]) / 2
    jumps = np.where((rises > _JUMP_OVER_SLOPE * median) & (median > 0), rises - median, 0)
    floors[:, :-1] += jumps[:, ::-1].cumsum(axis=1)[:, ::-1]
    return floors + 0 * cells


def without_largest_step(cells: Floats) -> Floats:
    """The floor from zero, with its largest step cut down to the size of the next."""
    rises = np.nan_to_num(lasting_rises(cells))
    second = np.partition(rises, -2, axis=1)[:, -2:-1]
    return np.pad(np.cumsum(np.minimum(rises, second), axis=1), ((0, 0), (1, 0)))


class _Steps(NamedTuple):
    number: Ints
    # From the first step to the last.
    span_cells: Ints
    evenly_spaced: Bools
    largest_mib: Floats


def _find_steps(cells: Floats, age_cells: Floats, start_up_cells: float) -> _Steps:
    """The times that each floor has risen for good since start-up."""
    rises = lasting_rises(cells)
    rises[np.arange(rises.shape[1], 0, -1) > age_cells[:, None] - start_up_cells] = 0
    largest_mib = np.fmax.reduce(rises, axis=1)
    rose = rises > _LEAST_STEP_SHARE * largest_mib[:, None]
    position = np.where(rose, np.arange(rises.shape[1]), np.nan)
    gaps = position[:, 1:] - np.fmax.accumulate(position, axis=1)[:, :-1]
    shortest, longest = np.fmin.reduce(gaps, axis=1), np.fmax.reduce(gaps, axis=1)
    # A step falls in one cell or the next by chance.
    evenly_spaced = longest <= _ALIKE_GAPS * shortest + 1
    span_cells = np.nansum(gaps, axis=1).astype(np.intp)
    return _Steps(np.add.reduce(rose, axis=1), span_cells, evenly_spaced, largest_mib)


def _freed_mib(cells: Floats) -> Floats:
    """The most memory that each GPU held for three cells in a row and then gave back."""
    held = np.minimum(np.minimum(cells[:, :-2], cells[:, 1:-1]), cells[:, 2:])
    freed: Floats = np.fmax.reduce(held - _never_again_below(cells)[:, 2:], axis=1)
    return freed


def quick_steps_may_stop(cells: Floats, age_cells: Floats, is_nearly_full: Bools) -> Bools:
    """For cells of a minute. A caching allocator takes a few steps and then has enough, and so do phases.

    A leak in steps comes from a loop, so its steps are evenly spaced. A program that frees memory, or
    a GPU that programs come to and leave, makes a few steps up by chance.
    """
    steps = _find_steps(cells, age_cells, start_up_cells=8)
    is_brief = (3 * steps.number <= steps.span_cells + 1) & (steps.span_cells < _MIN_SPAN_CELLS)
    is_chance = ~steps.evenly_spaced | (_freed_mib(cells) >= _FREED_MIB)
    return np.where(steps.number < _MANY_STEPS, is_brief | is_chance, is_brief & ~is_nearly_full)


def slow_steps_may_stop(cells: Floats, age_cells: Floats, rested_cells: Floats, free_mib: Floats) -> Bools:
    """For cells of 15 minutes. Waits for a fifth step, unless the card would be full before it.

    `rested_cells` is the time since the last new high.
    """
    steps = _find_steps(cells, age_cells, start_up_cells=1)
    is_urgent = steps.evenly_spaced & (free_mib <= _LAST_STEPS * steps.largest_mib)
    # Long cells show a step some time after it. Evenly spaced steps count until the next is due.
    apart_cells = steps.evenly_spaced * steps.span_cells / np.maximum(steps.number - 1, 1)
    is_overdue = rested_cells > np.maximum(apart_cells, 2)
    may_stop: Bools = ((steps.number < _MANY_STEPS) & ~is_urgent) | is_overdue
    return may_stop


def may_rise_in_steps(rises: Floats, min_growth_mib: Floats) -> Bools:
    """A quick test that every step trend passes, on the `lasting_rises`."""
    steps = rises >= min_growth_mib[:, None] / 2
    enough: Bools = np.add.reduce(steps, axis=1) >= _MIN_STEPS
    if np.count_nonzero(enough):
        enough &= steps.argmax(axis=1) + steps[:, ::-1].argmax(axis=1) + _MIN_SPAN_CELLS < steps.shape[1]
    return enough


def step_trend_mib_per_cell(cells: Floats, min_growth_mib: Floats) -> Floats:
    """For steps too wide or uneven for blocks: each row's rate of growth, or NaN with no step trend."""
    rises = lasting_rises(cells)
    steps = np.where(rises >= min_growth_mib[:, None] / 2, rises, 0)
    count, total = np.count_nonzero(steps, axis=1), steps.sum(axis=1)
    position = np.arange(steps.shape[1])
    first, last = np.argmax(steps > 0, axis=1), position[-1] - np.argmax(steps[:, ::-1] > 0, axis=1)
    span, largest = np.maximum(last - first, 1), steps.max(axis=1)
    smallest = np.where(steps > 0, steps, np.inf).min(axis=1)
    middle = (first + last)[:, None] / 2
    late = (steps * (np.sign(position - middle) + 1) / 2).sum(axis=1)
    apart = span / np.maximum(count - 1, 1)
    climbing = (
        (count >= _MIN_STEPS)
        & (span >= _MIN_SPAN_CELLS)
        & np.where(
            count >= _MANY_STEPS, largest <= _LARGEST_STEP_SHARE * total, largest <= _ALIKE_STEPS * smallest
        )
        & (late >= np.where(count == _MIN_STEPS, 0, _LATE_SHARE) * total)
        & (steps * (np.abs(position - middle) <= span[:, None] / 3)).any(axis=1)
        # A rise in most cells is a slope or a sawtooth, which the blocks evaluate better.
        & (3 * np.count_nonzero(np.diff(cells, axis=1) >= min_growth_mib[:, None] / 2, axis=1) <= span + 1)
        & (position[-1] - last <= 1.5 * apart)
    )
    return np.where(climbing, total / np.maximum(count, 1) / apart, np.nan)
