"""A snapshot gives back its arrays, and one that can't be read is only a cold start."""

import io
import zipfile

import numpy as np
import pytest

from stream_jobs.pipeline import snapshot
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings

WIDE = np.array([[1.5, np.nan, 3], [0, -2, 4]], np.float32)


@pytest.mark.parametrize(
    "array", [WIDE, np.asfortranarray(WIDE), WIDE[:, 1], WIDE[:0], WIDE > 0, np.array(7)]
)
def test_arrays_come_back_as_they_were_and_a_missing_section_is_empty(array):
    sections = snapshot.unpack(snapshot.pack([("usage", {"gpus/sums": array})]))
    np.testing.assert_array_equal(sections["usage"]["gpus/sums"], array, strict=True)
    assert sections["hang"] == {}


def cut_short(saved):
    return saved[: len(saved) // 2]


def with_a_damaged_array(saved):
    with zipfile.ZipFile(buffer := io.BytesIO(saved), "a") as archive:
        archive.writestr("usage/damaged", b"not zstd")
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("damage", "cold"), [(bytes, []), (cut_short, ["all"]), (with_a_damaged_array, ["all"])]
)
def test_only_a_damaged_snapshot_starts_cold(damage, cold):
    saved = Pipeline("lab", DetectionSettings()).save()
    assert Pipeline("lab", DetectionSettings()).restore(damage(saved)) == cold
