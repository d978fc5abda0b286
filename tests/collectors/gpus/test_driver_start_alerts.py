"""What people are told of a node whose collector has no driver."""

import pytest

from schemas.cluster import Problem
from schemas.events import Boot, Samples, Status
from tests.support.scenarios import Scenario, judge, minute_of


def resending(scenario, node, *stages):
    """Each stage is a problem's kind and the minutes through which the collector states it."""
    for kind, minutes in stages:
        for minute in minutes:
            scenario.event(minute, Samples(node, 30_000, (), (), []))
            scenario.event(minute, Status(node, (Problem(kind, "so it says"),) if kind else ()))
    return scenario


def reported(*scenarios):
    return [(each.kind, each.severity, each.cause) for each in judge(*scenarios).incidents()]


def rebooted(back_at, *stages):
    scenario = Scenario(50, 2, 30).held_by(None).without_row(10, back_at, None)
    scenario.event(0, Boot("n1", "first")).event(10, Boot("n1", "second"))
    return resending(scenario, "n1", *stages)


def test_a_driver_that_takes_a_quarter_of_an_hour_and_a_new_container_opens_nothing():
    stages = ("driver_starting", range(10, 25)), ("library_missing", range(25, 28)), (None, [28])
    assert reported(rebooted(28, *stages)) == []


@pytest.mark.parametrize(
    ("kind", "alert"),
    [
        ("driver_not_loaded", ("gpu_lost", "critical", "driver not loaded")),
        ("library_missing", ("node_silent", "warning", "collector has no driver library")),
    ],
)
def test_what_lasts_is_reported_as_what_it_is_on_a_known_node_and_on_a_new_one(kind, alert):
    stages = ("driver_starting", range(10, 30)), (kind, range(30, 50))
    assert reported(rebooted(51, *stages)) == [alert]
    assert reported(resending(Scenario(50, 2, 30), "new", *stages)) == [alert]


def test_a_new_nodes_blindness_ends_when_its_gpus_are_read():
    late = Scenario(30, 2, 30, node="new").held_by(None).silent(0, 20)
    stages = ("library_missing", range(20)), (None, range(20, 30))
    (incident,) = judge(resending(late, "new", *stages)).incidents()
    assert (minute_of(incident.alerted_at), incident.resolution) == (10, "recovered")
