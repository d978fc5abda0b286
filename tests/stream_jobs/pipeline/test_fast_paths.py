"""Each short cut gives what the long way does."""

import io

import numpy as np
import pytest

from collectors.recordings.tables import reader as table
from detectors.arrays.groups import GroupStats
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.windows.aggregation import aggregate
from stream_jobs.pipeline.windows.buffer import Rows
from tests.support.commands import analyze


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


def test_gpus_with_any_number_of_samples_are_each_reduced_by_their_own():
    rng = np.random.default_rng(1)
    slots = rng.permutation(np.repeat(np.arange(1500), rng.choice([0, 1, 3, 3, 3, 3, 30], 1500)))
    time_ms, power_w = rng.integers(0, 30_000, len(slots)), rng.choice([np.nan, -1, 90, 300, 700], len(slots))
    since_ms = rng.choice([0, 20_000], 1500)
    readings = aggregate(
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


def test_a_table_reads_the_same_in_blocks_as_line_by_line(write, monkeypatch):
    lines = [
        f"2026/03/02 10:{second // 60:02}:{second % 60:02}.00{gpu}, {gpu}, {(second + gpu) % 101} %, 300 W\n"
        for second in range(600)
        for gpu in range(2)
    ]
    lines[300], lines[601] = lines[300].replace("03/02", "13/45"), lines[601].replace(" W", " MHz")
    lost = ["Unable to determine the device handle for GPU1: Unknown Error\n"] * 200
    path = write("".join(["timestamp, index, utilization.gpu, power.draw\n", *lines[:-176], *lost]))
    in_blocks = analyze(path)
    monkeypatch.setattr(table.TableReader, "_read_plain", lambda *_: False)
    assert analyze(path) == in_blocks
    assert (in_blocks["skipped_lines"], [each["kind"] for each in in_blocks["incidents"]]) == (
        2,
        ["gpu_lost"],
    )


def test_a_snapshot_in_the_earlier_form_starts_cold():
    np.savez_compressed(earlier := io.BytesIO(), **{"core/json": np.frombuffer(b"{}", np.uint8)})
    assert Pipeline("lab", DetectionSettings()).restore(earlier.getvalue()) == ["all"]
