"""Statistics over all groups at once match those of each group taken alone."""

import numpy as np
import pytest

from detectors.arrays.groups import GroupStats


def test_the_median_of_the_others_matches_leaving_each_gpu_out():
    rng = np.random.default_rng(1)
    groups, values = rng.integers(-1, 60, 200), rng.choice([np.nan, *range(-3, 6)], 200)
    others = (
        values[(groups == own) & (own >= 0) & (np.arange(200) != gpu)] for gpu, own in enumerate(groups)
    )
    expected = [np.nanmedian(each) if np.isfinite(each).any() else np.nan for each in others]
    np.testing.assert_array_equal(GroupStats(values, groups).median_of_others(values), expected)


@pytest.mark.parametrize("gpus", [30, 900], ids=["one sort", "two sorts"])
def test_group_statistics_match_each_group_taken_alone(gpus):
    rng = np.random.default_rng(1)
    groups, values = rng.integers(-1, gpus // 3, gpus), rng.choice([np.nan, *range(-3, 6)], gpus)
    stats = GroupStats(values, groups)
    found = np.array([stats.size, stats.median, stats.highest]).T
    for gpu, group in enumerate(groups):
        own = values[(groups == group) & (group >= 0) & ~np.isnan(values)]
        wanted = [len(own), np.median(own), own.max()] if len(own) else [0, np.nan, np.nan]
        np.testing.assert_array_equal(found[gpu], wanted)
