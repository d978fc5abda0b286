"""Nodes that stop reporting, and silences that mean nothing."""

import pytest

from schemas.cluster import ClusterState
from tests.support.commands import analyze
from tests.support.node_reports import bystander, kubernetes, says
from tests.support.scenarios import Scenario, alerts_in, judge, minute_of


def test_a_silent_node_alerts_and_recovers():
    (incident,) = judge(Scenario(30).silent(10, 20), bystander()).incidents()
    assert (incident.kind, incident.severity, incident.nodes) == ("node_silent", "critical", ("n1",))
    moments = [minute_of(at) for at in (incident.started_at, incident.alerted_at, incident.resolved_at)]
    assert moments == pytest.approx([10, 14, 20], abs=0.6)
    assert incident.blocked_gpus == 4


def test_a_silent_node_that_is_ready_has_only_lost_its_collector():
    (incident,) = judge(kubernetes(Scenario(30).silent(10, 31), 0), bystander()).incidents()
    assert (incident.cause, incident.severity, incident.blocked_gpus) == ("collector silent", "warning", 0)


EXCUSED = {
    "cordoned": lambda s: kubernetes(s, 8, state="cordoned"),
    "removed": lambda s: kubernetes(s, 0).event(11, ClusterState(0, 1, ())),
    "a spot node": lambda s: kubernetes(s, 11, state="not_ready", capacity_type="spot"),
    "stopped cleanly": lambda s: says(s, 9.9, "stopped"),
}


@pytest.mark.parametrize("name", EXCUSED)
def test_a_node_that_was_meant_to_go_pages_nobody(name):
    assert alerts_in(judge(EXCUSED[name](Scenario(30).silent(10, 31)), bystander()).incidents()) == []


def test_a_gap_in_the_whole_log_is_nobodys_silence():
    assert judge(Scenario(30).silent(10, 22), bystander().silent(10, 20)).incidents() == []


def test_files_that_end_at_different_times_are_not_silent_nodes_or_lost_gpus(write):
    short, long = Scenario(10, 4, 30).csv(), Scenario(30, 2, 30, seed=1).csv()
    assert analyze(write(short, "a.csv"), write(long, "b.csv"))["incidents"] == []
    later = "".join(
        line for line in long.splitlines(True) if ":0" not in line[13:15] and " 09:10" not in line
    )
    assert analyze(write(short, "a.csv"), write(later, "b.csv"), "--node", "one")["incidents"] == []


def test_a_dead_target_that_is_then_unlisted_has_not_recovered():
    dead = says(Scenario(30, every_s=30).without_row(5, 31, None).silent(20.1, 31), 5, "exporter_unreachable")
    (incident,) = judge(says(dead, 20, "stopped"), bystander()).incidents()
    assert (incident.cause, incident.resolution) == ("exporter unreachable", "unwatched")
