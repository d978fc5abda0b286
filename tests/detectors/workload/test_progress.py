"""What is found from workloads' own counters, beside what looks the same."""

import pytest
from msgspec.structs import replace

from schemas.events import Binding, Bindings, Progress
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.every_trouble import rewritten
from tests.support.scenarios import IDLE, TRAINING, WAITING, at_minute, judge, minute_of, records
from tests.support.servers import (
    BARE_SGLANG,
    OLD_SGLANG,
    OLD_VLLM,
    QUIET,
    SGLANG,
    STEPS,
    STUCK,
    TRITON,
    VLLM,
    Replica,
    Served,
    underscored,
)

SERVERS = {
    "vLLM": VLLM,
    "vLLM before 0.9.2": OLD_VLLM,
    "vLLM by OpenTelemetry": underscored(VLLM),
    "SGLang": SGLANG,
    "SGLang with no live counter": OLD_SGLANG,
    "SGLang with underscores": underscored(SGLANG),
    "Triton": TRITON,
}


def alerts(*nodes):
    return [each for each in judge(*nodes).incidents() if each.alerted_at]


def hangs(*nodes):
    return [each for each in judge(*nodes).incidents() if each.kind == "hang"]


def serving(served, **gpu_levels):
    return Replica(served.minute[-1], "chat-0", served).set(5, **gpu_levels)


@pytest.mark.parametrize("name", SERVERS)
def test_requests_with_no_progress_are_a_hang_within_two_minutes(name):
    (hang,) = alerts(serving(Served(10, server=SERVERS[name]).set(5, 8, **STUCK)))
    requests = 3 if name == "Triton" else 15
    assert (
        f"The {name.split()[0]} replica ml/chat-0 holds {requests} requests, and has made no" in hang.summary
    )
    assert (hang.kind, hang.severity, hang.team, hang.resolution) == (
        "hang",
        "critical",
        "research",
        "recovered",
    )
    assert (minute_of(hang.started_at), minute_of(hang.alerted_at)) == (5.5, 6.5)
    assert sum(hang.lost_gpu_hours.values()) == pytest.approx(3 / 60, abs=1e-3)


@pytest.mark.parametrize("levels", [WAITING, IDLE], ids=["spinning", "idle"])
def test_it_is_one_hang_whatever_the_gpus_read(levels):
    (hang,) = hangs(serving(Served(15).set(5, **STUCK), **levels))
    assert (minute_of(hang.alerted_at), hang.cause, hang.resolved_at) == (6.5, "no progress", None)


def test_a_stall_that_began_just_after_a_scrape_is_found_no_later():
    (hang,) = hangs(serving(Served(8).set(5, **STUCK).set(5, 5.5, output=30)))
    assert minute_of(hang.alerted_at) == 6.5


def growing(minute):
    return 0.4 + minute / 100


NO_HANG = {
    "tokens move while the GPU seems to spin": (Served(11), WAITING),
    "a quiet server polls at 100%": (Served(11).set(5, **QUIET), WAITING),
    "a long prefill only fills the cache": (Served(11).set(5, **STUCK, cache=growing), TRAINING),
    "a long SGLang request": (Served(11, server=SGLANG).set(5, ended=0), TRAINING),
    "the same in an old release": (Served(11, server=OLD_SGLANG).set(5, ended=0), TRAINING),
    "the same with no scheduler gauges": (Served(11, server=BARE_SGLANG).set(5, ended=0), TRAINING),
    "SGLang's gauge lags its last request": (
        Served(11, server=SGLANG).set(5, **STUCK).set(5.5, **QUIET),
        IDLE,
    ),
    "a request at every other scrape": (Served(11).set(5, **QUIET).set(5, running=lambda m: m * 2 % 2), IDLE),
    "a pause of half a minute": (Served(11).set(5, 5.5, **STUCK), TRAINING),
    "a sleeping engine": (Served(11).set(5, **STUCK, awake=0), IDLE),
    "a first request compiles": (Served(11).set(0, 8, **STUCK), IDLE),
    "Triton takes minutes for each video": (Served(11, server=TRITON).set(output=1 / 240), TRAINING),
    "the counters vanish": (Served(11).set(5, **STUCK).missing(5.5), TRAINING),
    "a restart interrupts a short stall": (Served(11).set(5, 6.5, **STUCK).restart(5.5), TRAINING),
}


@pytest.mark.parametrize("case", NO_HANG)
def test_look_alikes_are_no_hang(case):
    served, levels = NO_HANG[case]
    assert hangs(serving(served, **levels)) == []


def test_a_counter_of_ended_requests_is_believed_once_the_gpus_stop_too():
    (hang,) = hangs(serving(Served(9, server=BARE_SGLANG).set(5, **STUCK), **IDLE))
    assert minute_of(hang.alerted_at) == 6.5


def test_without_counters_the_gpus_decide_as_before():
    (before,) = hangs(Replica(15).set(5, **WAITING))
    (after,) = hangs(serving(Served(15).missing(4.5), **WAITING))
    assert (after.alerted_at, after.summary) == (before.alerted_at, before.summary)


@pytest.mark.parametrize(("in_hang", "resolution"), [(TRAINING, None), (IDLE, "recovered")])
def test_once_counters_vanish_only_gpus_that_go_back_to_work_end_a_hang(in_hang, resolution):
    node = serving(Served(20).set(5, **STUCK).missing(8), **in_hang).set(14, **TRAINING)
    assert [each.resolution for each in hangs(node)] == [resolution]


def test_a_stuck_engine_is_named_while_its_neighbour_moves():
    engines = Served(10, engine="0"), Served(10, engine="1").set(5, **STUCK)
    (hang,) = hangs(Replica(10, "chat-0", *engines, gpus=2))
    assert hang.summary.endswith("in model llama, engine 1, while others move.")
    engines[1].set(5, **QUIET)
    assert hangs(Replica(10, "chat-0", *engines, gpus=2)) == []


@pytest.mark.parametrize(
    ("leader", "worker", "leader_has_gpus"),
    [("chat-0", "chat-0-1", True), ("ray-head-x7k2p", "ray-gpu-worker-b4zq9", False)],
)
def test_a_leader_speaks_for_its_workers(leader, worker, leader_has_gpus):
    def group(served):
        head = Replica(15, leader, served, gpus=2).set(5, **WAITING)
        return head if leader_has_gpus else head.held_by(None).set(**IDLE), Replica(15, worker, gpus=2).set(
            5, **WAITING
        )

    assert hangs(*group(Served(15, leader))) == []
    (hang,) = hangs(*group(Served(15, leader).set(5, **STUCK)), Replica(15, "chat-1"))
    gpus = 2 + 2 * leader_has_gpus
    assert f"ml/{leader} holds" in hang.summary
    assert (len(hang.gpus), hang.blocked_gpus, sum(hang.losing_gpus.values())) == (gpus, gpus, gpus)
    assert (hang.team, minute_of(hang.alerted_at)) == ("research", 6.5)


def rebound(node, *bindings):
    def change(_, event):
        return Bindings(event.node, bindings) if isinstance(event, Bindings) else event

    return MemoryRun("test", DetectionSettings()).run(rewritten(records(node), change)).incidents()


@pytest.mark.parametrize(
    ("labels", "runs", "found"),
    [
        ({"instance": "n1.example:8000"}, ["a", "a"], ["a"]),
        ({"instance": "n1:8000"}, ["a", "b"], []),
        ({"instance": "n1:8000", "slurm_job_id": "7"}, ["slurm/7", "slurm/8"], ["slurm/7"]),
        ({"instance": "n1:8000", "pod": "has-no-gpu"}, ["a", "a"], []),
    ],
)
def test_outside_kubernetes_a_server_is_found_by_its_job_or_as_its_nodes_only_run(labels, runs, found):
    node = Replica(8, "x", Served(8, "", **labels).set(5, **STUCK), gpus=2, node="n1")
    bindings = (Binding(run, (f"GPU-n1-{gpu}",), "serve") for gpu, run in enumerate(runs))
    assert [each.run for each in rebound(node, *bindings) if each.kind == "hang"] == found


def test_a_stuck_server_on_a_shared_gpu_is_named():
    node = Replica(8, "x", Served(8, "a-0"), Served(8, "b-0").set(5, **STUCK), node="n1")
    sharers = (Binding(pod, ("GPU-n1-0",), pod, "ml", shares=(0.5,), pod=pod) for pod in ("a-0", "b-0"))
    (hang,) = [each for each in rebound(node, *sharers) if each.kind == "hang"]
    assert "ml/b-0 holds 15 requests" in hang.summary


def test_repeated_and_late_counters_change_nothing():
    log = records(serving(Served(10).set(5, **STUCK)))

    def found(log):
        return MemoryRun("test", DetectionSettings()).run(log).incidents()

    def is_counters(record):
        return isinstance(record.message.event, Progress)

    assert (
        found([each for record in log for each in [record] * (1 + is_counters(record))]) == found(log) != []
    )
    late = [each._replace(message=replace(each.message, age_ms=180_000 * is_counters(each))) for each in log]
    assert found(late) == []


def training(minutes, *pauses, levels, every_s=60):
    steps = Served(minutes, "train-0", STEPS, every_s).set(output=0.5)
    others = Served(minutes, "train-0", STEPS, every_s, instance="rank-1").set(output=0)
    node = Replica(minutes, "train-0", steps, others, gpus=2, every_s=every_s, workload_class="training")
    for start, stop in pauses:
        steps.set(start, stop, output=0)
        node.set(start, stop, **levels)
    return node


def test_a_long_checkpoint_or_evaluation_is_no_hang_and_teaches_the_cadence():
    assert hangs(training(30, (5, 22), levels=IDLE)) == []
    (hang,) = hangs(training(150, (5, 60), (70, 150), levels=TRAINING))
    # Its first evaluation took 55 minutes, and a hang must be 1.3 times as long.
    assert (hang.severity, round(minute_of(hang.alerted_at) - 70)) == ("warning", 74)
    assert "its longest time without progress so far, 55 min" in hang.reference


def test_steps_that_stop_with_idle_gpus_are_a_hang():
    (hang,) = alerts(training(40, (5, 40), levels=IDLE))
    assert hang.summary.startswith("train_steps_total of ml/train has not moved for")
    assert (hang.kind, hang.severity, round(minute_of(hang.alerted_at) - 5)) == ("hang", "critical", 20)


def test_steps_vouch_for_gpus_that_seem_to_spin_and_delay_no_real_hang():
    assert hangs(training(20, levels={}).set(5, **WAITING)) == []
    (hang,) = hangs(training(35, (5, 35), levels=WAITING))
    assert minute_of(hang.alerted_at) <= 11
    assert "stood still" in hang.summary


def test_a_quiet_server_in_a_training_job_hides_no_hang():
    node = Replica(15, "rl-0", Served(15, "rl-0").set(5, **QUIET), gpus=2, workload_class="training")
    assert len(hangs(node.set(5, **WAITING))) == 1


@pytest.mark.parametrize(
    "before", [IDLE, TRAINING], ids=["its first step after a rest", "an unlabelled trainer"]
)
def test_a_server_that_does_not_poll_hides_no_hang_by_showing_no_requests(before):
    def found(*served):
        node = Replica(17, "chat-0", *served).set(5, 8, **before).set(8, **WAITING)
        return [(each.alerted_at, each.summary) for each in hangs(node)]

    assert found(Served(17).set(5, **QUIET)) == found() != []


def test_with_idle_gpus_the_alert_says_how_to_rule_out_stale_gauges():
    for levels in (IDLE, WAITING):
        (hang,) = hangs(serving(Served(8).set(5, **STUCK), **levels))
        assert ("first send it one request" in hang.action) == (levels is IDLE)


@pytest.mark.parametrize(
    ("leader", "pod", "own", "other"),
    [("ray-head-x7k2p", "ray-b-gpu-worker-b4zq9", "ray", "ray-b"), ("run-1", "run-1-2", "run", "run-1-2")],
)
def test_a_leader_does_not_speak_for_anothers_pod_with_a_workers_name(leader, pod, own, other):
    node = Replica(12, "x", Served(12, leader), node="n1").set(5, **WAITING)
    for owner, count in ((own, 0), (other, 1)):
        worker = Binding("w", ("GPU-n1-0",), owner, "ml", pod=pod)
        assert sum(each.kind == "hang" for each in rebound(node, worker)) == count


def fleet(server=VLLM, count=3, minutes=20, stop=99, **levels):
    served = [Served(minutes, f"chat-{n}", server) for n in range(count)]
    served[0].set(5, stop, **levels)
    return [Replica(minutes, f"chat-{n}", each) for n, each in enumerate(served)]


@pytest.mark.parametrize(
    ("server", "count", "levels", "said"),
    [
        (VLLM, 3, {"output": 300}, "300 tokens a second for 14 min with 12 requests running"),
        (SGLANG, 2, {"running": 40}, "900 tokens a second for 14 min with 40 requests running"),
        (TRITON, 3, {"output": 300}, "300 inferences a second for 14 min with 3 requests waiting"),
    ],
)
def test_a_replica_that_is_much_slower_under_like_load_is_an_imbalance(server, count, levels, said):
    (slow,) = alerts(*fleet(server, count, **levels))
    assert (slow.kind, slow.cause, slow.nodes) == ("imbalance", "slow replica", ("node-chat-0",))
    assert said.split(" for ")[0] in slow.summary
    assert f"{said.split(' min ')[1]}, against its peers' 900 with" in slow.summary
    assert minute_of(slow.alerted_at) <= 13


@pytest.mark.parametrize(
    "levels",
    [
        {"output": 300, "running": 4},
        {"output": 1800, "running": 60},
        {"output": 300, "input": 12_000},
        {"waiting": 200},
        {"output": 700},
        QUIET,
    ],
    ids=["less traffic", "more traffic", "long prompts", "a longer queue", "a little slower", "no traffic"],
)
def test_a_difference_that_load_explains_is_no_imbalance(levels):
    assert alerts(*fleet(minutes=15, **levels)) == []


def test_a_slow_replica_recovers_and_a_stuck_one_is_only_a_hang():
    assert [each.resolution for each in alerts(*fleet(minutes=28, stop=15, output=300))] == ["recovered"]
    assert [each.kind for each in judge(*fleet(minutes=15, **STUCK)).incidents()] == ["hang"]


@pytest.mark.parametrize("name", [name for name in SERVERS if name != "Triton"])
def test_a_cache_that_stays_full_with_preemptions_is_reported(name):
    (full,) = alerts(serving(Served(12, server=SERVERS[name]).set(5, cache=0.98, preemptions=1)))
    assert (full.kind, full.severity) == ("kv_cache_full", "warning")
    assert "replica ml/chat-0 has been 98% full" in full.summary


@pytest.mark.parametrize(("stop", "levels"), [(15, {"cache": 0.99}), (8, {"cache": 0.99, "preemptions": 1})])
def test_a_cache_that_is_merely_full_or_briefly_short_is_not(stop, levels):
    assert alerts(serving(Served(15).set(5, stop, **levels))) == []


@pytest.mark.parametrize(
    ("server", "labelled", "expected"),
    [(VLLM, "unknown", "inference"), (VLLM, "training", "training"), (STEPS, "unknown", "unknown")],
)
def test_a_workload_with_a_servers_metrics_is_inference(server, labelled, expected):
    scraped = Replica(3, "chat-0", Served(3, server=server), workload_class=labelled)
    pipeline = Pipeline("test", DetectionSettings())
    for record in records(scraped, Replica(3, "chat-1", workload_class=labelled), Replica(3, "other-0")):
        pipeline.feed(record)
    classes = {gpu.allocation.run: gpu.allocation.workload_class for gpu in pipeline._fleet.by_slot.values()}
    assert classes == {"chat-0": expected, "chat-1": expected, "other-0": "unknown"}
    assert {gpu.since_ms for gpu in pipeline._fleet.by_slot.values()} == {at_minute(0)}
