"""Memory that is still in use on an unallocated GPU."""

import numpy as np

from tests.support.scenarios import IDLE, Scenario, alerts_in


def test_memory_that_outlives_its_job_is_named_after_it():
    scenario = Scenario(30, 2, 30).held_by(None, 10).set(10, **IDLE)
    scenario.left_mib = 1_200
    assert scenario.incidents() == []
    scenario.left_mib = np.array([0, 30_000])
    (incident,) = scenario.incidents()
    assert (alerts_in([incident]), incident.job) == ([("memory_left_behind", [1])], "ml/train")
