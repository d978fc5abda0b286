"""What a GPU says of its own health: its fabric, its recovery action and its memory."""

import numpy as np
import pytest

from schemas.events import Boot
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import IDLE, Scenario, alerts_in, at_minute, minute_of, records

SOUND = {
    **dict.fromkeys(("ecc_corrected", "ecc_uncorrected", "remap_pending", "remap_failed"), 0),
    **dict.fromkeys(("retirement_pending", "repair_pending", "recovery_action"), 0),
    **dict.fromkeys(("sram_threshold_exceeded", "memory_unrepairable"), 0),
    "fabric_state": 3,
    "fabric_health_summary": 1,
    "fabric_health_mask": 0x1AA,
}


def node(minutes=30, **options):
    return Scenario(minutes, every_s=30, **options).set(**SOUND)


def idle_node(minutes=30):
    return node(minutes).set(**IDLE).held_by(None)


# By cause: the readings, the kind, the severity, the blame, and a part of the remedy.
FAULTS = {
    "fabric not joined": ({"fabric_state": 2}, "fabric_errors", "critical", "driver", "Fabric Manager"),
    "fabric registration failed": (
        {"fabric_state": 4},
        "fabric_errors",
        "critical",
        "driver",
        "Fabric Manager",
    ),
    "fabric unhealthy": ({"fabric_health_summary": 2}, "fabric_errors", "critical", "hardware", "switches"),
    "fabric degraded": ({"fabric_health_mask": 0x1A9}, "fabric_errors", "warning", "hardware", "slower"),
    "fabric recovering": ({"fabric_health_mask": 0x16A}, "fabric_errors", "warning", "hardware", "switches"),
    "fabric route unhealthy": (
        {"fabric_health_mask": 0x19A},
        "fabric_errors",
        "critical",
        "hardware",
        "switches",
    ),
    "fabric misconfigured": (
        {"fabric_health_mask": 0x4AA},
        "fabric_errors",
        "critical",
        "unknown",
        "setting",
    ),
    "reset needed": ({"recovery_action": 1}, "needs_recovery", "critical", "driver", "-r -i 2"),
    "reboot needed": ({"recovery_action": 2}, "needs_recovery", "critical", "driver", "reboot the node"),
    "peer traffic must stop": ({"recovery_action": 3}, "needs_recovery", "warning", "driver", "peer-to-peer"),
    "drain and reset needed": ({"recovery_action": 4}, "needs_recovery", "critical", "driver", "Drain"),
    "unknown recovery action": ({"recovery_action": 9}, "needs_recovery", "warning", "driver", "-i 2 -q"),
    "page retirement pending": ({"retirement_pending": 2}, "memory_errors", "warning", "hardware", "-r -i 2"),
    "repair pending": ({"repair_pending": 1}, "memory_errors", "warning", "hardware", "-r -i 2"),
    "unrepairable memory": ({"memory_unrepairable": 1}, "memory_errors", "critical", "hardware", "vendor"),
    "SRAM errors over the limit": (
        {"sram_threshold_exceeded": 1},
        "memory_errors",
        "critical",
        "hardware",
        "vendor",
    ),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_each_state_is_one_alert_that_ends_only_when_the_gpu_says_that_it_is_over(cause):
    readings, kind, severity, blame, remedy = FAULTS[cause]
    scenario = idle_node(40).set(5, 20, [2], **readings).set(20, 30, [2], **dict.fromkeys(SOUND, np.nan))
    (incident,) = scenario.incidents()
    assert (incident.kind, incident.cause, incident.severity, incident.blame) == (
        kind,
        cause,
        severity,
        blame,
    )
    assert ([gpu.index for gpu in incident.gpus], remedy in incident.action) == ([2], True)
    assert minute_of(incident.alerted_at) <= (
        10.5 if cause in ("fabric not joined", "fabric recovering") else 5.5
    )
    assert 30 <= minute_of(incident.resolved_at) <= 33


@pytest.mark.parametrize("cause", FAULTS)
def test_a_single_sample_is_enough_to_report_it(cause):
    (incident,) = idle_node(0).set(gpus=[2], **FAULTS[cause][0]).incidents()
    assert (incident.cause, incident.is_alert) == (cause, True)
    assert " 0 s" not in incident.summary


def on_gb200(scenario):
    scenario.model = "NVIDIA GB200"
    return scenario


LOOK_ALIKES = {
    "joining for three minutes": lambda s: s.set(0, 3, fabric_state=2, fabric_health_summary=2),
    "joining again as the recording ends": lambda s: s.set(28, fabric_state=2),
    "no fabric": lambda s: s.set(fabric_state=0, fabric_health_summary=0, fabric_health_mask=0),
    "a state that DCGM can't read": lambda s: s.set(fabric_state=6),
    "no health fields": lambda s: s.set(fabric_health_summary=0, fabric_health_mask=0),
    "a partition and a manager": lambda s: s.set(fabric_health_mask=0x51AA),
    "a route that recovers": lambda s: s.set(10, 12, fabric_health_mask=0x1A6, fabric_health_summary=2),
    "no Fabric Manager on a GB200": lambda s: on_gb200(s).set(fabric_state=1),
    "work with no Fabric Manager": lambda s: s.set(fabric_state=1).set(
        0, 10, utilization_pct=90, power_w=600
    ),
    "an old aggregate count": lambda s: s.without("ecc_uncorrected").set(ecc_aggregate_uncorrected=7),
    "blanks": lambda s: s.set(10, 12, ecc_uncorrected=0x7FFFFFF2, recovery_action=0x7FFFFFF2),
    "a huge count that stands still": lambda s: s.set(ecc_corrected=2**40 + 1),
}


@pytest.mark.parametrize("name", LOOK_ALIKES)
def test_look_alikes_page_nobody(name):
    assert LOOK_ALIKES[name](idle_node()).alerts() == []


def test_a_gpu_that_works_outside_the_fabric_is_not_called_unusable():
    (incident,) = node().set(fabric_state=2).incidents()
    assert (incident.severity, "CUDA" in incident.summary, incident.lost_gpu_hours) == ("warning", False, {})


def test_a_reboot_that_changes_nothing_ends_nothing():
    scenario = idle_node(50).set(5, fabric_health_summary=2).silent(20, 22).set(22, 24, fabric_state=2)
    (incident,) = scenario.event(0, Boot("n1", "a")).event(22, Boot("n1", "b")).of_kind("fabric_errors")
    assert (incident.cause, incident.resolved_at) == ("fabric unhealthy", None)


@pytest.mark.parametrize(
    ("xid_minute", "readings"),
    [(10, {"recovery_action": 1}), (10, {"fabric_health_summary": 2}), (11, {"recovery_action": 1})],
)
def test_it_shares_one_alert_with_an_xid_of_the_same_moment(xid_minute, readings):
    scenario = idle_node().set(10, gpus=[2], **readings).xid(xid_minute, 119, 2)
    assert len(scenario.incidents()) == 2
    assert [gpus for _, gpus in scenario.alerts()] == [[2]]


def test_a_reboot_that_is_asked_of_every_gpu_belongs_to_the_one_that_failed():
    assert idle_node().xid(10, 79, 1).set(10, recovery_action=2).alerts() == [("xid", [1])]


def test_an_old_xid_explains_a_state_only_if_the_gpu_has_not_been_seen_free_of_it():
    def broken(scenario):
        return scenario.xid(1, 119, 2).set(50, gpus=[2], recovery_action=1)

    assert broken(idle_node(60)).alerts() == [("xid", [2]), ("needs_recovery", [2])]
    assert broken(idle_node(60).set(0, 50, recovery_action=np.nan)).alerts() == [("xid", [2])]


def test_a_count_from_before_the_first_sample_is_a_warning_until_the_reset():
    (incident,) = node().set(0, 20, [1], ecc_uncorrected=2).incidents()
    assert (incident.cause, incident.severity) == ("earlier uncorrectable ECC", "warning")
    assert "2 uncorrectable memory errors since the last reset" in incident.summary
    assert minute_of(incident.resolved_at) == 20.5


def test_errors_that_come_with_a_reset_are_new():
    scenario = node().set(gpus=[1], ecc_uncorrected=5).set(10, gpus=[1], ecc_uncorrected=1)
    (incident,) = scenario.incidents()
    assert (incident.severity, "had 1 new uncorrectable" in incident.summary) == ("critical", True)


def test_a_rise_in_the_aggregate_count_alone_lasts_until_a_reboot():
    scenario = node(40).without("ecc_uncorrected").set(ecc_aggregate_uncorrected=7)
    scenario.set(5, gpus=[1], ecc_aggregate_uncorrected=8).event(0, Boot("n1", "a")).event(
        25, Boot("n1", "b")
    )
    (incident,) = scenario.incidents()
    assert (incident.facts["new_uncorrected_errors"], round(minute_of(incident.resolved_at))) == (1, 25)


def contained(minutes=60):
    return node(minutes).xid(9.9, 94, 1, "Contained: SM (0x1). RST: No").set(10, gpus=[1], ecc_uncorrected=2)


def test_a_contained_error_is_the_xids_one_warning():
    late_start = contained().set(0, 50, ecc_uncorrected=np.nan)
    for scenario in (contained(), late_start):
        assert [(each.kind, each.severity) for each in scenario.incidents()] == [("xid", "warning")]


@pytest.mark.parametrize(
    "more",
    [
        lambda s: s.xid(9.95, 95, 1),
        lambda s: s.set(30, gpus=[1], ecc_uncorrected=3),
        lambda s: s.set(10, gpus=[3], ecc_uncorrected=1),
        lambda s: s.set(15, gpus=[1], ecc_uncorrected=500),
        lambda s: s.set(12, gpus=[1], ecc_uncorrected=4).set(14, gpus=[1], ecc_uncorrected=6),
    ],
    ids=["with an uncontained one", "a later one", "on another GPU", "a flood", "a trickle"],
)
def test_containment_covers_only_its_own_error(more):
    assert [each.severity for each in more(contained()).of_kind("memory_errors")] == ["critical"]


def test_a_count_may_come_a_window_before_its_xid():
    scenario = node().set(10, gpus=[1], ecc_uncorrected=1).xid(10.9, 94, 1, "Contained: SM (0x1). RST: No")
    assert [(each.kind, each.severity) for each in scenario.incidents()] == [("xid", "warning")]


@pytest.mark.parametrize("minutes", [10, 30])
def test_an_error_with_no_xid_waits_no_more_than_a_window(minutes):
    (one,), (flood,) = (node(minutes).set(10, gpus=[1], ecc_uncorrected=n).incidents() for n in (1, 500))
    assert one.severity == "critical"
    assert (one.alerted_at - flood.alerted_at).total_seconds() <= DetectionSettings().window_s


def test_a_restart_between_the_xid_and_the_count_changes_nothing():
    log = records(contained(20))
    cut = next(number for number, record in enumerate(log) if record.time_ms >= at_minute(10))
    before, after = Pipeline("test", DetectionSettings()), MemoryRun("test", DetectionSettings())
    for record in log[:cut]:
        before.feed(record)
    assert after.pipeline.restore(before.save()) == []
    assert "memory_errors" not in {each.kind for each in after.run(log[cut:]).incidents()}


def test_a_server_is_not_told_to_use_a_checkpoint():
    for workload_class, is_told in (("inference", False), ("training", True)):
        (incident,) = node(workload_class=workload_class).set(10, gpus=[1], ecc_uncorrected=1).incidents()
        assert ("checkpoint" in incident.action) is is_told


def test_only_the_gpu_whose_remap_failed_goes_to_the_vendor():
    (incident,) = node().set(5, gpus=[3], remap_failed=1).set(5, gpus=[0, 1], remap_pending=1).incidents()
    assert incident.summary.startswith("GPU 3 on n1 has failed to replace")
    assert "GPUs 0 and 1 on n1 have a faulty memory row" in incident.summary
    failed, pending = incident.action.split("GPUs 0 and 1: ")
    assert (failed.startswith("GPU 3: "), "vendor" in failed) == (True, True)
    assert ("vendor" in pending, "-i 0,1`" in pending) == (False, True)
    assert [each.gpus[0].index for each in incident.faults if "vendor" in each.action] == [3]


@pytest.mark.parametrize("first", [0, 2**31 - 500, 2**46])
def test_a_storms_rate_is_the_mean_of_the_time_that_is_named(first):
    def count(minute):
        return first + 3000 * np.clip(minute - 10, 0, 10) + 300 * np.maximum(minute - 20, 0)

    scenario = node(40).set(gpus=[1], ecc_corrected=count).silent(24, 30)
    scenario.set(gpus=[2], ecc_corrected=lambda minute: 100 * np.maximum(minute - 30, 0))
    incidents = scenario.of_kind("memory_errors")
    assert alerts_in(incidents) == [("memory_errors", [1, 2])]
    assert incidents[0].facts["corrected_errors_per_min"] == pytest.approx(1200, rel=0.02)
    assert incidents[0].summary.endswith("a minute for 30 min. GPU 2 on n1 has the same fault.")
