import msgspec
import pytest

from schemas.cluster import Refusal, Scaling, Watcher
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.database_check import play, stored_incidents
from tests.support.queues import GPU, NO_QUOTA, entry, node, pod, selecting, stated
from tests.support.scenarios import H100, IDLE, TRAINING, Scenario, minute_of
from warpvane.simulator.faults.catalog import fault_scenario
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.spec import FleetSpec

FULL = [node("a"), pod("busy-1", 8, "a")]
HALVES = [node("a"), node("b"), pod("busy-1", 4, "a"), pod("busy-2", 4, "b")]
RANKS = [pod(f"job-{n}", 8, pod_group="job") for n in range(4)]


def judged(log, **settings):
    return MemoryRun("test", msgspec.convert(settings, DetectionSettings)).run(log).incidents()


def stalls(objects_at, *scenarios, minutes=60, **settings):
    log = stated(minutes, objects_at, *scenarios)
    return [each for each in judged(log, **settings) if each.kind == "queue_stalled"]


def ticking():
    """Keeps the log's clock going."""
    return Scenario(60, 1, 60, node="elsewhere")


def test_a_hundred_pods_are_one_alert_that_ends_when_they_go():
    waiting = [
        pod(f"sweep-{n}", 8, team="vision", reason="2 Insufficient nvidia.com/gpu.") for n in range(100)
    ]
    (found,) = stalls(lambda minute: HALVES + waiting * (minute < 45))

    assert (found.cause, found.severity, found.job, found.team) == (
        "fragmentation",
        "warning",
        "ml/sweep",
        "vision",
    )
    assert 15 <= minute_of(found.opened_at) <= 18 < 30 <= minute_of(found.alerted_at) <= 33
    assert (found.resolution, 49 <= minute_of(found.resolved_at) <= 52) == ("recovered", True)
    assert found.summary == (
        "100 pods of ml/sweep have waited 44 min on average for 800 nvidia.com/gpu: "
        "8 fitting GPUs are free, but at most 4 on one node."
    )
    assert 'says: "2 Insufficient' in found.action
    assert found.lost_gpu_hours == {H100: pytest.approx(8 * 44 / 60, abs=0.3)}
    assert [(each.name, each.values[-1]) for each in found.evidence] == [
        ("Waiting", 100),
        ("Free and fitting", 8),
    ]
    assert (found.nodes, found.revision) == (("a", "b"), 3)


@pytest.mark.parametrize(
    ("objects", "cause", "severity", "lost_gpus"),
    [
        ([*FULL, pod("job")], "capacity", "info", 0),
        ([*FULL, pod("chat", workload_class="inference")], "capacity", "warning", 0),
        ([*FULL, pod("spare", workload_class="inference", priority=-10)], "capacity", "info", 0),
        ([*FULL, pod("job", priority=5)], "priority", "info", 0),
        ([*FULL, pod("job", scaling=Scaling("at_max", "at max"))], "autoscaler_max", "info", 0),
        ([*FULL, pod("job", scaling=Scaling("adding", "soon"))], "scale_up", "warning", 0),
        ([node("a"), entry("kueue", "job", 4, reason=NO_QUOTA)], "quota", "info", 4),
        (
            [node("a"), node("b", gpu_model="L4"), entry("kueue", "job", 4, reason=NO_QUOTA)],
            "quota",
            "info",
            0,
        ),
        ([node("a"), pod("job", 2, reason="1 Insufficient cpu")], "cpu_memory", "warning", 2),
        (
            [node("a", 16), pod("busy", 15, "a"), pod("job", reason="1 Insufficient cpu")],
            "cpu_memory",
            "info",
            1,
        ),
        ([node("a"), pod("job", constraints=selecting("ssd", "Exists"))], "no_fitting_node", "warning", 0),
        ([node("a", state="cordoned"), pod("job")], "no_fitting_node", "info", 0),
        ([node("a", state="not_ready"), pod("job")], "no_fitting_node", "warning", 0),
        ([*HALVES, entry("volcano", "job", 32), *RANKS], "no_fitting_node", "warning", 0),
        ([*HALVES, entry("volcano", "job", requests={}), *RANKS], "no_fitting_node", "info", 0),
        ([node("a"), pod("job", gated=True)], "other", "info", 0),
        (
            [node("a", 7, "nvidia.com/mig-1g.10gb"), pod("job", resource="nvidia.com/mig-1g.10gb")],
            "other",
            "warning",
            1 / 7,
        ),
    ],
)
def test_only_what_someone_can_put_right_warns(objects, cause, severity, lost_gpus):
    (found,) = stalls(lambda _: objects, minutes=40)
    assert (found.cause, found.severity) == (cause, severity)
    assert sum(found.losing_gpus.values()) == pytest.approx(lost_gpus, abs=1e-5)


@pytest.mark.parametrize(
    ("model", "profile", "offered", "lost_gpus"),
    [
        ("NVIDIA-A30", "4g.24gb", 1, 1),
        ("NVIDIA-A30", "1g.6gb", 4, 1 / 4),
        ("nvidia-rtx-pro-6000", "2g.48gb", 2, 1 / 2),
        ("NVIDIA-RTX-PRO-5000-Blackwell", "1g.24gb", 2, 1 / 2),
        ("NVIDIA-A100-SXM4-40GB", "4g.20gb", 1, 4 / 7),
    ],
)
def test_a_mig_instance_is_lost_at_its_share_of_that_model(model, profile, offered, lost_gpus):
    resource = f"nvidia.com/mig-{profile}"
    objects = [node("a", offered, resource, gpu_model=model, sharing="mig"), pod("job", resource=resource)]
    (found,) = stalls(lambda _: objects, minutes=40)
    assert found.losing_gpus == {model: pytest.approx(lost_gpus, abs=1e-5)}


def test_a_replica_of_a_time_sliced_mig_instance_is_less_than_the_instance():
    resource = "nvidia.com/mig-1g.10gb.shared"
    objects = [node("a", 28, resource, sharing="mig"), pod("job", resource=resource)]
    (found,) = stalls(lambda _: objects, Scenario(40, 1, 60, node="a").held_by(None).set(**IDLE), minutes=40)
    assert found.losing_gpus == {H100: pytest.approx(1 / 28, abs=1e-5)}


def backlog(started):
    return HALVES + [pod(f"job-{n}", 8, state="finished" if n < started else "waiting") for n in range(30)]


def test_a_long_queue_that_moves_is_no_incident():
    assert stalls(lambda minute: backlog(minute // 10), minutes=180) == []


def test_tasks_that_are_deleted_as_they_end_still_move_a_queue():
    def objects(minute):
        first, started = minute // 2, minute % 2
        return FULL + [pod(f"job-{n}", on="a" * (n == first) * started) for n in range(first, 50)]

    assert stalls(objects) == []


@pytest.mark.parametrize(("minutes_apart", "causes"), [(10, []), (100, ["quota"])])
def test_a_job_that_takes_turns_within_its_quota_is_moving(minutes_apart, causes):
    refused = Refusal("ml", "job", 0, {GPU: 1}, "exceeded quota")
    always = [node("a"), Watcher(name="collect-cluster", state="ok", stated_ms=0, refusals=(refused,))]
    found = stalls(lambda minute: [*always, pod(f"job-{minute // minutes_apart}", on="a")])
    assert [each.cause for each in found] == causes


def test_one_start_is_not_yet_a_moving_queue():
    (found,) = stalls(lambda minute: backlog((minute >= 40) + max(minute - 62, 0) // 8), minutes=100)
    assert 78 <= minute_of(found.resolved_at) <= 81


def test_a_scale_up_that_arrives_is_no_incident():
    adding = [*FULL, pod("job", scaling=Scaling("adding", "pod triggered scale-up"))]
    assert stalls(lambda minute: adding if minute < 12 else [*FULL, node("b"), pod("job", on="b")]) == []


def test_free_gpus_are_lost_once_however_many_queues_want_them():
    queues = [entry("kueue", f"job-{name}", 6, queue=name, reason=NO_QUOTA) for name in "xy"]
    found = stalls(lambda _: [node("a"), *queues], minutes=20)
    assert sorted(each.losing_gpus[H100] for each in found) == [2, 6]


def test_each_wrong_selector_is_its_own_reason():
    pools = enumerate(["trian", "trian", "tarin"])
    pods = [pod(f"job{n}", constraints=selecting("pool", "In", pool)) for n, pool in pools]
    found = stalls(lambda _: [node("a", labels={"pool": "train"}), *pods], minutes=20)
    assert sorted((each.facts["waiting"], each.summary[-13:]) for each in found) == [
        (1, "(pool=tarin)."),
        (2, "(pool=trian)."),
    ]


def test_a_simulated_fleet_stalls_only_where_it_is_made_to():
    spec = FleetSpec(gpus=40, hours=2, interval_s=60)
    fleet = Simulation(spec, [fault_scenario("queue_stalled", "fragmentation")])
    found = [(each.cause, each.workload) for each in judged(fleet.records()) if each.kind == "queue_stalled"]
    assert found == [("fragmentation", fleet.truth.faults[0].workload)]


def test_a_new_cause_supersedes_the_old():
    first, second = stalls(lambda minute: (FULL if minute < 25 else HALVES) + [pod("job", 8)])
    assert (first.cause, first.resolution, second.cause) == ("capacity", "superseded", "fragmentation")


def test_too_few_gpus_are_called_so_and_bring_no_warning_of_scattered_ones_nearer():
    crowded = [*HALVES, pod("more-1", 4, "a"), pod("more-2", 2, "b")]
    (found,) = stalls(lambda minute: (crowded if minute < 36 else HALVES) + [pod("job", 8)], minutes=40)
    assert (found.cause, found.severity) == ("fragmentation", "info")
    assert "only 2 fitting GPUs are free in all, of 16, which is too few" in found.summary
    assert found.action.startswith("Too few GPUs are free, so moving jobs together won't help.")


def test_stale_state_neither_opens_nor_clears_nor_costs():
    stuck = [*HALVES, pod("job", 8)]
    assert stalls(lambda minute: stuck if minute <= 14 else None, ticking()) == []
    (found,) = stalls(lambda minute: stuck if minute <= 20 else None, ticking())
    assert (found.resolved_at, found.severity, found.losing_gpus) == (None, "info", {})
    assert found.lost_gpu_hours[H100] <= 8 * 27 / 60

    (found,) = stalls(lambda minute: None if 14 < minute < 40 else stuck, ticking())
    assert minute_of(found.opened_at) >= 55


def test_a_queue_that_cannot_be_read_has_not_emptied():
    blind = Watcher(name="collect-cluster", state="ok", stated_ms=0, unread=("kueue",))
    (found,) = stalls(lambda minute: [entry("kueue", "job", reason=NO_QUOTA) if minute < 25 else blind])
    assert found.resolved_at is None


HELD_IDLE = [node("n1", 4), pod("train-1", 4, "n1"), pod("job", 2)]


def test_the_idle_allocations_alert_speaks_for_the_work_that_it_blocks():
    idle, stall = judged(stated(60, lambda _: HELD_IDLE, Scenario(60, every_s=60).set(**IDLE)))
    assert (idle.kind, idle.symptoms) == ("idle_holding", ("queue_stalled",))
    assert (stall.cause, stall.caused_by, stall.alerted_at) == ("idle_gpus", idle.id, None)
    assert "ml/train holds 4 fitting GPUs idle" in stall.summary
    assert (stall.losing_gpus, idle.losing_gpus) == ({H100: 2}, {H100: 4})


@pytest.mark.parametrize(
    ("workload_class", "settings"),
    [
        ("inference", {}),
        ("training", {"exemptions": [{"workload": "train", "until": "2030-01-01"}]}),
        ("training", {"overrides": [{"workload": "train", "set": {"idle_holding": {"severity": "off"}}}]}),
    ],
)
def test_a_allocation_that_may_idle_pages_nobody_through_the_queue(workload_class, settings):
    objects = [node("n1", 4), pod("train-1", 4, "n1", workload_class=workload_class), pod("job", 2)]
    allocation = Scenario(45, every_s=60, workload_class=workload_class).set(**IDLE)
    (found,) = stalls(lambda _: objects, allocation, minutes=45, **settings)
    assert (found.cause, found.severity, found.alerted_at) == ("idle_gpus", "info", None)
    assert "reclaim" not in found.action


@pytest.mark.parametrize(
    ("levels", "resolution"), [(TRAINING, "superseded"), ({"utilization_pct": float("nan")}, None)]
)
def test_idle_gpus_stop_being_the_cause_only_when_seen_to_work(levels, resolution):
    allocation = Scenario(60, every_s=60).set(**IDLE).set(35, **levels)
    assert stalls(lambda _: HELD_IDLE, allocation)[0].resolution == resolution


def test_overrides_and_exemptions_apply_to_each_piece_of_work():
    def told(*objects, **settings):
        return [(each.severity, each.summary[:6]) for each in stalls(lambda _: objects, **settings)]

    def setting(**values):
        return [{"namespace": "ml", "set": {"queue_stalled": values}}]

    mine, theirs = pod("job", 8), pod("other", 8, namespace="ads")
    assert told(*HALVES, mine, theirs, overrides=setting(severity="off")) == [("warning", "ads/ot")]
    assert told(*FULL, mine, overrides=setting(severity="critical")) == [("critical", "ml/job")]
    assert told(*HALVES, mine, overrides=setting(hold_s=7200, warning_after_s=7200)) == []
    exempt = [{"namespace": "ads", "kinds": ["queue_stalled"], "until": "2030-01-01"}]
    assert told(*HALVES, theirs, exemptions=exempt) == [("info", "ads/ot")]
    assert told(*HALVES, mine, theirs, exemptions=exempt) == [("warning", "2 pods")]


def test_restarts_change_nothing(one_database):
    log = stated(60, lambda minute: HALVES + [pod("job", 8)] * (minute < 45))
    for end, checkpoint in ((10, True), (25, False), (35, True), (48, True), (None, False)):
        play(one_database, log[:end], checkpoint)
    assert stored_incidents(one_database) == judged(log) != []
