"""One row in the table of metrics serves every reader."""

from collections import Counter

import pytest

from collectors.gpus.dcgm_page import read_page
from collectors.recordings.tables.cells import Cells
from collectors.recordings.tables.fields import look_up
from schemas.metrics import DCGM_SCALES, METRICS, SOURCE_FIELDS


@pytest.mark.parametrize("source", ["dcgm", "dcgmi_dmon", "smi", "smi_dmon", "smi_xml"])
def test_no_spelling_means_two_things(source):
    spellings = Counter(name for each in SOURCE_FIELDS.values() for name in getattr(each, source).split())
    assert [name for name, count in spellings.items() if count > 1] == []


@pytest.mark.parametrize(
    "metric", [each for each in METRICS.values() if each.dcgm], ids=lambda each: each.name
)
def test_an_exporters_page_and_a_table_read_a_field_alike(metric):
    value = max(metric.minimum, 1)
    field, cell = f"DCGM_FI_DEV_{metric.dcgm.split()[-1]}", f"{value / DCGM_SCALES[metric.dcgm_unit]:f}"
    (device,) = read_page(f'{field}{{gpu="0"}} {cell}')
    meaning = look_up(field)
    assert (meaning.field, Cells(meaning, ",")[cell]) == (metric.name, pytest.approx(value))
    assert device.metrics[metric.name] == value
