"""A column that is made on first use behaves as if it had always been there."""

import numpy as np
import pytest

from detectors.arrays.columns import Column, Columns, read_ring, write_ring


class State(Columns):
    used = Column(np.float32, np.nan, 3)
    spare = Column(np.int32, -1)


def grown(capacity):
    (state := State()).grow(capacity)
    return state


def test_an_unused_column_takes_no_room_and_is_blank_when_it_is_first_used():
    state = grown(2)
    state.used[1] = 5
    state.grow(4)
    state.reset([0])
    assert state.save()["spare"].size == 0
    restored = grown(4)
    restored.spare[:] = 7
    assert restored.restore(state.save())
    np.testing.assert_array_equal(restored.used[:, 0], [np.nan, 5, np.nan, np.nan])
    assert restored.spare.tolist() == state.spare.tolist() == [-1] * 4


@pytest.mark.parametrize(
    ("used", "fits"),
    [(np.ones((2, 3)), True), (np.ones((2, 3), int), False), (np.ones((3, 3)), False), (np.ones(0), False)],
    ids=["wider floats", "integers", "more slots", "no ring"],
)
def test_a_saved_column_must_have_the_same_shape_and_kind_of_number(used, fits):
    state = grown(2)
    assert state.restore({"used": used, "spare": np.zeros(2, np.int32)}) == fits
    assert (state.used.dtype, (state.used == 1).all()) == (np.float32, fits)


def test_a_ring_gives_its_newest_cells_wherever_it_wraps():
    ring, slots = np.zeros((1, 4)), np.array([0])
    for step in range(1, 10):
        write_ring(ring, 1, step - 1, step, np.array([step]))
        assert read_ring(ring, 1, step, slots, 2)[0].tolist() == [step - 1, step]
    write_ring(ring, 1, 9, 12, np.array([12]))
    np.testing.assert_array_equal(read_ring(ring, 1, 12, slots, 99)[0], [9, np.nan, np.nan, 12])
