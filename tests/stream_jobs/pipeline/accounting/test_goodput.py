"""What becomes of held GPU time. Figures are minutes of the whole job, of which a sample is a sixth."""

from collections import Counter, defaultdict
from random import Random

import pytest
from msgspec.structs import replace

from benchmarks.goodput import score
from benchmarks.scorecard.plan import HELD_OUT_FROM
from detectors.settings import Exemption
from schemas.cluster import ClusterState, Pod
from schemas.events import Samples
from schemas.goodput import PARTS, divide
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.goodput import random_jobs
from tests.support.scenarios import IDLE, TRAINING, WAITING, Scenario, at_minute, judge, records
from tests.support.servers import QUIET, STEPS, STUCK, Replica, Served
from warpvane.simulator.spec import FleetSpec

SLOW = {"sm_clock_mhz": 1323, "power_w": 480}


def parts(run, gpus=4, name=None):
    measured = Counter()
    for each in run.run_times():
        measured[each.measure] += each.gpu_ms * (name in (None, each.run))
    return {part: ms / gpus / 60_000 for part, ms in divide(measured).items() if ms}


def about(within=0.35, **minutes):
    return pytest.approx(minutes, abs=within)


def fails(scenario, minute, code=1, workload_class="training"):
    """Kubernetes lists the job, whose pod ends with this code."""
    pod = Pod(name="p", namespace="ml", uid="u", workload="train", run="train-1", node="n1", state="running")
    pod = replace(pod, workload_class=workload_class, requests={"nvidia.com/gpu": 4})
    ended = replace(pod, state="finished", exit_code=code)
    return scenario.event(-0.1, ClusterState(0, 1, (pod,))).event(minute, ClusterState(0, 1, (ended,)))


def test_a_hang_is_lost_from_its_onset_though_the_ledger_calls_it_busy():
    run = judge(Scenario(40).set(10.2, **WAITING))
    assert {each.state for each in run.ledger()} == {"busy"}
    assert parts(run) == about(useful=10.2, hang=29.8)


def test_an_incident_that_nobody_hears_of_loses_the_same():
    hung = Scenario(25).set(10, **WAITING)
    exempt = DetectionSettings(exemptions=(Exemption(namespace="ml", until="2030-01-01", kinds=("hang",)),))
    muted = judge(hung, settings=exempt)
    assert [(each.kind, each.is_alert) for each in muted.incidents()] == [("hang", False)]
    assert parts(muted) == parts(judge(hung)) == about(useful=10, hang=15)


def test_a_checkpoint_is_idleness_even_on_the_ranks_that_spin():
    assert parts(judge(Scenario(29).checkpoints(10.2, 2))) == about(useful=25, idle=4)


@pytest.mark.parametrize("levels", [TRAINING, WAITING, IDLE], ids=["busy", "spinning", "idle"])
def test_a_server_is_hung_from_its_stall_and_idle_without_requests_whatever_its_gpu_reads(levels):
    served = Served(15).set(3, 7, **STUCK).set(10, 13, **QUIET)
    run = judge(Replica(15, "chat-0", served).set(3.1, 7.1, **levels).set(10.1, 13.1, **levels))
    assert parts(run, 1) == about(0.6, useful=8, hang=4, idle=3)


def test_a_server_whose_requests_come_in_bursts_is_useful_in_each():
    served = Served(12).set(3, **QUIET)
    node = Replica(12, "chat-0", served).set(3.1, **IDLE)
    for minute in (4, 6, 8, 10):
        served.set(minute, minute + 0.5, output=900)
        node.set(minute + 0.1, minute + 0.6, **TRAINING)
    assert parts(judge(node), 1) == about(0.6, useful=5, idle=7)


def test_ranks_that_seem_to_spin_are_useful_while_their_steps_move():
    steps = Served(20, "train-0", server=STEPS).set(12, output=0)
    run = judge(Replica(20, "train-0", steps, gpus=4).set(4, **WAITING))
    assert parts(run) == about(0.6, useful=12, hang=8)


def test_steps_that_stand_still_on_busy_gpus_are_a_hang_from_the_last_step():
    steps = Served(70, "train-0", server=STEPS).set(5, output=0)
    assert parts(judge(Replica(70, "train-0", steps)), 1) == about(0.6, useful=5, hang=65)


def test_a_slow_replica_loses_what_it_falls_short_of_its_peers():
    served = [Served(25, f"chat-{n}").set(5, output=300 if n == 0 else 900) for n in range(3)]
    run = judge(*(Replica(25, f"chat-{n}", each) for n, each in enumerate(served)))
    # Its speed is smoothed, so the first minutes are missed.
    assert parts(run, 1, "chat-0") == about(2, useful=25 - 40 / 3, slowdown=40 / 3)
    assert parts(run, 1, "chat-1") == about(0.6, useful=25)


def test_a_slowdown_takes_its_share_of_every_rank_from_its_onset():
    run = judge(Scenario(40).set(10, 30, [2], **SLOW))
    assert parts(run) == about(0.5, useful=34, slowdown=6)


def test_a_suspicion_that_passes_loses_nothing():
    assert parts(judge(Scenario(20).set(10, 11, [2], **SLOW))) == about(useful=20)


def test_start_up_is_the_wait_before_work_and_a_run_that_never_works_is_idle():
    run = judge(Scenario(30).held_by("idle-1", 3).held_by("train-2", 13).set(3, 18, **IDLE))
    assert parts(run, name="idle-1") == about(idle=10)
    assert parts(run, name="train-2") == about(start_up=5, useful=12.1)


def test_a_hardware_fault_takes_the_stall_that_it_causes_and_the_unsaved_work():
    job = Scenario(30).xid(10, 79, 1).set(10, **WAITING).set(10, gpus=[1], **IDLE).held_by(None, 25)
    found = parts(judge(job))
    # The broken GPU's own time is the pool's, as in the ledger.
    assert found.pop("useful", 0) + found.pop("idle", 0) + found.pop("unmeasured", 0) < 0.3
    assert found == about(redone=9.8, hardware=15 * 3 / 4)


@pytest.mark.parametrize(
    ("code", "workload_class", "every_s", "redone"),
    [
        (1, "training", 3600, 8),
        (1, "training", 300, 2.5),
        (0, "training", 3600, 0),
        (1, "inference", 3600, 0),
    ],
)
def test_a_failure_loses_the_work_since_the_last_pause(code, workload_class, every_s, redone):
    job = Scenario(24, workload_class=workload_class).set(10, 12, **IDLE).held_by(None, 20)
    # The scheduler says how it ended only after its GPUs are back.
    run = judge(fails(job, 21, code, workload_class), settings=DetectionSettings(checkpoint_every_s=every_s))
    assert {"redone": 0} | parts(run) == about(0.6, useful=18 - redone, idle=2, redone=redone)


def test_time_that_no_detector_saw_is_neither_useful_nor_lost():
    def spooled(record):
        is_late = isinstance(record.message.event, Samples) and at_minute(5) < record.time_ms < at_minute(15)
        age_ms = at_minute(15) - record.time_ms
        return (
            record._replace(time_ms=at_minute(15), message=replace(record.message, age_ms=age_ms))
            if is_late
            else record
        )

    log = sorted(map(spooled, records(Scenario(30).silent(20, 25))), key=lambda each: each.time_ms)
    run = MemoryRun("test", DetectionSettings()).run(log)
    assert parts(run) == about(0.7, useful=15.5, unmeasured=14.5)


@pytest.mark.parametrize("seed", range(4))
def test_the_parts_add_up_to_the_ledgers_held_time_and_no_second_is_lost_twice(seed):
    run = judge(*random_jobs(Random(seed)))
    slices, held_ms, booked_ms = defaultdict(Counter), Counter(), Counter()
    for each in run.run_times():
        slices[each.account, each.run, each.start_ms // 3_600_000][each.measure] += each.gpu_ms
    for (account, _, hour), measured in slices.items():
        found = divide(measured)
        assert found.keys() == set(PARTS)
        assert min(found.values()) >= 0
        held_ms[account, hour] += sum(found.values())
        # `divide` would hide time that was claimed twice, by cutting the later claim short.
        for cause in ("slowdown", "redone", "hardware", "hang", "start_up"):
            assert found[cause] == pytest.approx(measured[cause], abs=60_000)
    for each in run.ledger():
        if each.account.workload:
            booked_ms[each.account, each.hour_ms // 3_600_000] += each.gpu_ms
    assert held_ms == booked_ms


def test_goodput_is_within_two_points_of_the_simulators_truth():
    true, found, _ = score(FleetSpec(seed=HELD_OUT_FROM, gpus=128, hours=2, interval_s=30, faults=12))
    assert true < 92
    assert found == pytest.approx(true, abs=2)
