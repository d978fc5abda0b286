"""Aggregating a whole window at once gives each GPU what its own samples would."""

import numpy as np
import pytest

from stream_jobs.pipeline.windows.aggregation import aggregate
from stream_jobs.pipeline.windows.buffer import Rows


def test_gpus_with_any_number_of_samples_are_each_aggregated_from_their_own():
    rng = np.random.default_rng(1)
    slots = rng.permutation(np.repeat(np.arange(1500), rng.choice([0, 1, 3, 3, 3, 3, 30], 1500)))
    time_ms, power_w = rng.integers(0, 30_000, len(slots)), rng.choice([np.nan, -1, 90, 300, 700], len(slots))
    since_ms = rng.choice([0, 20_000], 1500)
    readings, _ = aggregate(
        Rows(time_ms, np.full(len(slots), 1000), slots, ("power_w",), power_w[:, None]),
        since_ms,
        np.full(1500, np.nan),
    )
    assert readings.metrics == {"power_w"}
    for slot in range(1500):
        own = power_w[(slots == slot) & (time_ms >= since_ms[slot])]
        known = own[own >= 0] if (own >= 0).any() else np.array([np.nan])
        found = readings.power_w[slot], readings.lowest_power_w[slot], readings.covered_s[slot]
        assert found == pytest.approx((known.mean(), known.min(), len(own)), nan_ok=True)
