"""ECC errors and row remapping."""

import pytest

from tests.support.hardware_faults import assert_one_alert, healthy_node, rising
from tests.support.scenarios import minute_of


def test_an_uncorrectable_error_outlasts_the_job_and_ends_with_the_reset():
    (incident,) = healthy_node().set(5, 20, [1], ecc_uncorrected=2).held_by("next-1", 10).incidents()
    assert (incident.resolution, minute_of(incident.resolved_at)) == ("recovered", 20.5)


FAULTS = {
    "uncorrectable ECC": ("critical", 1, {"ecc_uncorrected": 1}),
    "row remap failed": ("critical", 1, {"remap_failed": 1}),
    "row remap pending": ("warning", 1, {"remap_pending": 1}),
    "corrected ECC storm": ("warning", 5, {"ecc_corrected": rising(300)}),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_fault_is_one_alert_on_its_gpu(cause):
    assert_one_alert("memory_errors", cause, *FAULTS[cause])


LOOK_ALIKES = {
    "errors from before we came": lambda s: s.set(ecc_aggregate_uncorrected=3, ecc_corrected=90_000),
    "one burst of corrected errors": lambda s: s.set(10, ecc_corrected=50_000),
    "a sentinel for a count": lambda s: s.set(10, 12, ecc_uncorrected=4294967295),
    "counters that a reset clears": lambda s: s.set(0, 10, ecc_corrected=9_000),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_page_nobody(name):
    assert LOOK_ALIKES[name](healthy_node()).alerts() == []
