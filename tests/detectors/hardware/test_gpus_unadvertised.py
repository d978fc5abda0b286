"""Working GPUs that Kubernetes doesn't offer."""

import pytest

from tests.support.node_reports import bystander, kubernetes
from tests.support.scenarios import Scenario, judge


@pytest.mark.parametrize(("advertised", "missing"), [({"nvidia.com/gpu": 3}, 1), ({}, 4)])
def test_unadvertised_gpus_are_counted_and_priced(advertised, missing):
    scenario = kubernetes(Scenario(30, every_s=30).held_by(None), 0, advertised=advertised)
    (incident,) = judge(scenario, bystander()).incidents()
    assert (incident.kind, sum(incident.losing_gpus.values())) == ("gpus_unadvertised", missing)


@pytest.mark.parametrize(
    "fields",
    [
        {"advertised": {"nvidia.com/mig-1g.10gb": 2}, "sharing": "mig"},
        {"advertised": {}, "pool": "dra"},
        {"advertised": {"nvidia.com/gpu": 0}, "state": "not_ready"},
    ],
)
def test_gpus_that_are_offered_in_other_ways_are_not_missing(fields):
    assert (
        judge(kubernetes(Scenario(30, every_s=30).held_by(None), 0, **fields), bystander()).incidents() == []
    )
