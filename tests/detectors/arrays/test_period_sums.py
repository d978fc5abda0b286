"""Each GPU keeps its own sums while others come into trouble and leave it."""

import numpy as np

from detectors.arrays.period_sums import PeriodSums


def test_sums_stay_with_their_gpus_and_only_gpus_in_trouble_are_saved():
    sums, seconds = PeriodSums(), np.full(1000, 30.0)
    sums.grow(1000)
    sums.add(np.array([5, 9]), {"power_w": np.arange(1000.0)}, seconds)
    sums.add(np.array([2, 9]), {"power_w": np.arange(1000.0) + 100}, seconds)
    sums.recall([7], {"power_w": 300, "unknown": np.nan}, 60)
    restored = PeriodSums()
    restored.grow(1000)
    restored.restore(sums.save())
    assert {len(each) for each in restored.save().values()} == {3}
    np.testing.assert_array_equal(restored.means("power_w")[[2, 5, 7, 9]], [102, np.nan, 300, 59])
    restored.reset(slice(8, 10))
    assert np.isnan(restored.means("power_w")[9])
    assert restored.mean("power_w", np.array([2, 5, 7, 9])) == (102 + 2 * 300) / 3
