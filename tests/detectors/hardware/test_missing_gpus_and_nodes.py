"""GPUs and nodes that go missing, and what Kubernetes says about them."""

import numpy as np
import pytest
from msgspec.structs import replace

from schemas.cluster import ClusterNode, ClusterState, Problem
from schemas.events import GpuInfo, Inventory, Samples, Status
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.commands import analyze
from tests.support.scenarios import IDLE, Scenario, alerts_in, at_minute, judge, minute_of, records


def bystander(minutes=30):
    return Scenario(minutes, 1, 30, node="other").held_by("other-1")


def kubernetes(scenario, minute, **fields):
    """The bystander's node is a sound one of the same pool."""
    sound = ClusterNode(name="other", state="ready", pool="a", advertised={"nvidia.com/gpu": 1})
    own = replace(sound, name="n1", **{"advertised": {"nvidia.com/gpu": scenario.shape[1]}} | fields)
    return scenario.event(minute, ClusterState(0, 1, (sound, own)))


def says(scenario, minute, *kinds):
    return scenario.event(minute, Status("n1", tuple(Problem(kind, "so it says") for kind in kinds)))


@pytest.mark.parametrize("every_s", [1, 10, 30])
def test_a_lost_gpu_alerts_within_two_minutes_and_is_booked_as_unavailable(every_s):
    run = judge(Scenario(20, every_s=every_s).without_row(5.1, 15, [2]))
    (incident,) = run.incidents()
    assert alerts_in([incident]) == [("gpu_lost", [2])]
    assert (minute_of(incident.alerted_at) < 7.1, incident.resolution) == (True, "recovered")
    assert 7 <= sum(each.gpu_ms for each in run.ledger() if each.state == "unavailable") / 60_000 <= 10


def test_a_node_that_comes_back_with_fewer_gpus_has_lost_one():
    log = [
        record._replace(message=replace(record.message, event=replace(event, gpus=event.gpus[:3])))
        if isinstance(event := record.message.event, Inventory) and record.time_ms >= at_minute(10)
        else record
        for record in records(Scenario(20).held_by(None).without_row(10, 21, [3]))
    ]
    assert alerts_in(MemoryRun("test", DetectionSettings()).run(log).incidents()) == [("gpu_lost", [3])]


def test_when_every_gpu_goes_only_the_collector_can_say_why():
    def blank():
        return Scenario(20, every_s=30).without_row(10, 21, None)

    assert blank().incidents() == says(blank(), 10, "driver_released").incidents() == []
    (driver,) = says(blank(), 10, "driver_mismatch").incidents()
    assert (driver.kind, driver.blame, driver.cause) == ("gpu_lost", "driver", "driver mismatch")
    (exporter,) = says(blank(), 10, "exporter_unreachable").incidents()
    assert (exporter.kind, exporter.severity, exporter.losing_gpus) == ("node_silent", "warning", {})


@pytest.mark.parametrize("every_s", [30, 300])
def test_two_missed_samples_are_nothing(every_s):
    assert Scenario(30, every_s=every_s).without_row(10, 10 + every_s / 30, [1]).incidents() == []


def test_a_gpu_or_a_driver_that_was_broken_before_we_came_alerts_too():
    scenario = Scenario(10, every_s=30)
    for minute in range(10):
        says(scenario, minute, *["gpu_lost"] * (minute < 5))
    (incident,) = scenario.incidents()
    assert (incident.kind, minute_of(incident.alerted_at), incident.resolution) == (
        "gpu_lost",
        1,
        "recovered",
    )

    def with_no_gpus(kind):
        nothing = Scenario(10, 1, 30).silent(0, 11)
        for minute in range(10):
            says(nothing, minute, kind).event(minute, Samples("n1", 60_000, (), (), []))
        return nothing.alerts()

    assert (with_no_gpus("driver_mismatch"), with_no_gpus("driver_missing")) == ([("gpu_lost", [])], [])


def test_a_card_that_is_swapped_takes_its_unjudged_samples_along():
    scenario = Scenario(10, 1, 10).set(remap_failed=0).set(5, remap_failed=1).silent(5.1, 11)
    scenario.event(5.2, Inventory("n1", (GpuInfo("GPU-new", 0, "GPU-new"),)))
    assert judge(scenario, bystander(6.5)).incidents() == []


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


def test_a_fault_on_a_cordoned_node_alerts_only_if_it_is_still_there_afterwards():
    scenario = kubernetes(Scenario(30).without_row(5, 31, [1]).xid(5, 79, 1), 0, state="cordoned")
    xid, lost = scenario.incidents()
    assert (xid.severity, xid.muted, lost.alerted_at) == ("info", "the node is cordoned", None)
    assert len(kubernetes(scenario, 18).alerts()) == 1


def test_files_that_end_at_different_times_are_not_silent_nodes_or_lost_gpus(write):
    short, long = Scenario(10, 4, 30).csv(), Scenario(30, 2, 30, seed=1).csv()
    assert analyze(write(short, "a.csv"), write(long, "b.csv"))["incidents"] == []
    later = "".join(
        line for line in long.splitlines(True) if ":0" not in line[13:15] and " 09:10" not in line
    )
    assert analyze(write(short, "a.csv"), write(later, "b.csv"), "--node", "one")["incidents"] == []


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


def test_memory_that_outlives_its_job_is_named_after_it():
    scenario = Scenario(30, 2, 30).held_by(None, 10).set(10, **IDLE)
    scenario.left_mib = 1_200
    assert scenario.incidents() == []
    scenario.left_mib = np.array([0, 30_000])
    (incident,) = scenario.incidents()
    assert (alerts_in([incident]), incident.job) == ([("memory_left_behind", [1])], "ml/train")
