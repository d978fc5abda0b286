"""GPUs that work at a small part of what they can do."""

import pytest

from tests.support.scenarios import Scenario


def test_low_use_is_priced_and_goes_by_sm_activity():
    assert Scenario(45, 1, 30).set(sm_activity_pct=60).incidents() == []
    (incident,) = Scenario(45, 1, 30).set(sm_activity_pct=8).incidents()
    assert (incident.kind, incident.severity, incident.facts) == (
        "underutilized",
        "info",
        {"sm_activity_pct": 8},
    )
    assert sum(incident.losing_gpus.values()) == pytest.approx(0.92)
