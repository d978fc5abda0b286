"""`collect-cluster --slurm` beside a real controller and two real nodes, whose GPUs are /dev/null."""

import json
import signal
from contextlib import contextmanager

import msgspec
import pytest

from schemas.cluster import SLURM_GPU, ClusterState
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.commands import refusal, service
from tests.support.doctor import doctor, said, statuses
from tests.support.node_round import go_round
from tests.support.queues import stated
from tests.support.scenarios import IDLE, Scenario
from tests.support.services import wait_for
from tests.support.slurm import slurm_cluster
from tests.support.slurm_answers import watcher
from warpvane.control.actions.runs import for_run

WATCHER = "collect-cluster"


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def output(slurm):
    path = slurm.folder / "cluster.jsonl"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", slurm.path)
        patch.setenv("WARPVANE_SLURM_INTERVAL_S", "0.2")
        with service(slurm.folder / "watcher.log", WATCHER, "--slurm", "--output", path):
            patch.undo()
            wait_for(path.exists, "the watcher to start")
            yield path


@pytest.fixture
def until(slurm, output):
    def wait(condition):
        def check():
            cache = ClusterCache()
            for line in output.read_bytes().split(b"\n")[:-1]:
                cache.apply(msgspec.convert(json.loads(line)["message"]["event"], ClusterState))
            found.clear()
            found.update({each.name.removeprefix("slurm/"): each for each in cache.all()})
            try:
                return condition(found)
            except KeyError:
                return False

        found = {}
        wait_for(check, lambda: f"the cluster's state, which is {found}")
        return found

    yield wait
    slurm.cancel_all()


@contextmanager
def drained(slurm, node):
    slurm.paste(f"scontrol update NodeName={node} State=DRAIN Reason='new fans'")
    try:
        yield
    finally:
        slurm.paste(f"scontrol update NodeName={node} State=RESUME")


def test_a_job_that_never_opens_its_gpus_is_found_to_block_the_queue(slurm, until, output):
    holder = slurm.submit("--nodes=2 --gres=gpu:3 --account=vision --job-name=nap", "sleep 600 # hunter2")
    until(lambda found: found[holder].state == "running")
    blocked = slurm.submit("--gres=gpu:h100:4 --account=speech")
    found = until(lambda found: found[blocked].reason == "Resources")

    assert [(o.node, o.slurm.gpus) for o in (found[holder], found[f"{holder}@gpu-2"])] == [
        ("gpu-1", (0, 1, 2)),
        ("gpu-2", (0, 1, 2)),
    ]
    assert b"hunter2" not in output.read_bytes()
    known = [each for name, each in found.items() if name != WATCHER]
    nodes = [Scenario(35, every_s=30, node=name).set(**IDLE).held_by(None) for name in ("gpu-1", "gpu-2")]
    log = stated(35, lambda minute: [*known, watcher(minute)], *nodes)
    incidents = {each.kind: each for each in MemoryRun("test", DetectionSettings()).run(log).incidents()}
    idle, stall = incidents["idle_holding"], incidents["queue_stalled"]
    assert (idle.severity, idle.run, idle.job, len(idle.gpus)) == (
        "warning",
        f"slurm/{holder}",
        "vision/root/nap",
        6,
    )
    assert stall.summary.endswith("for 4 GPUs: vision/root/nap holds 6 fitting GPUs idle.")


def test_exit_states_and_requeues(slurm, until):
    scripts = "true", "exit 3", "kill -SEGV $$", "exit 7", "sleep 600"
    *ids, cancelled = (slurm.submit("--gres=gpu:1", script) for script in scripts)
    until(lambda found: found[cancelled].state == "running")
    slurm.paste(f"scancel {cancelled}")
    expected = [
        ("finished", "COMPLETED", 0, 0),
        ("finished", "FAILED", 3, 0),
        ("finished", "FAILED", 139, 0),
        ("waiting", "", 7, 1),
        ("finished", "CANCELLED", None, 0),
    ]
    jobs = [*ids, cancelled]
    until(
        lambda found: (
            [(o.state, o.exit_reason, o.exit_code, o.restarts) for o in map(found.__getitem__, jobs)]
            == expected
        )
    )


def test_reasons_and_a_drained_node(slurm, until):
    failed = slurm.submit("--gres=gpu:1", "false")
    with drained(slurm, "gpu-2"):
        array = slurm.submit("--gres=gpu:1 --array=0-999%2")
        expected = {
            f"{array}_*": "held",
            slurm.submit("--gres=gpu:1 --hold"): "held",
            slurm.submit(f"--gres=gpu:1 --dependency=afterok:{failed}"): "stuck",
            slurm.submit("--gres=gpu:1 --nodelist=gpu-2"): "nodes",
        }
        found = until(
            lambda found: (
                {id: found[id].slurm.wait for id in expected} == expected
                and found[f"{array}_*"].slurm.tasks_left == 998
            )
        )
    assert (found["gpu-2"].state, found["gpu-2"].slurm.reason) == ("cordoned", "new fans")
    assert (found["gpu-1"].state, found["gpu-1"].pool, found["gpu-1"].advertised) == (
        "ready",
        "train",
        {SLURM_GPU: 4},
    )


def test_the_commands_for_an_arrays_waiting_tasks_spare_those_that_run(slurm, until):
    array = slurm.submit("--gres=gpu:4 --array=0-5")
    waiting = f"{array}_*"
    until(lambda found: found[waiting].slurm.tasks_left == 4)
    for action, done in (
        ("hold", lambda found: found[waiting].is_held),
        ("release", lambda found: not found[waiting].is_held),
        ("cancel", lambda found: waiting not in found),
    ):
        assert slurm.paste(for_run(f"slurm/{waiting}", action, "waiting")[1]).returncode == 0
        until(done)
        assert sorted(slurm.running()) == [f"{array}_0", f"{array}_1"]


def test_a_name_of_any_bytes_hides_nothing(slurm, until):
    id = slurm.submit("--gres=gpu:1 --job-name=\"$(printf 'a\\377\\033b')\"")
    name = until(lambda found: found[id].state == "running")[id].workload
    assert name.startswith("root/a")
    assert name.isprintable()


def test_a_controller_that_does_not_answer_leaves_the_cluster_as_it_was(slurm, until):
    id = slurm.submit("--gres=gpu:1")
    before = until(lambda found: found[id].state == "running")
    slurm.controller.send_signal(signal.SIGSTOP)
    try:
        during = until(lambda found: found[WATCHER].unread == ("slurm",))
    finally:
        slurm.controller.send_signal(signal.SIGCONT)
    assert (during[id], during["gpu-1"].state) == (before[id], "ready")
    assert during[WATCHER].stated_ms == before[WATCHER].stated_ms
    until(lambda found: not found[WATCHER].unread)


def test_doctor_asks_the_controller_in_place_of_kubernetes(slurm, monkeypatch):
    monkeypatch.setenv("PATH", slurm.path)
    found = doctor("slurm", "--for", "collect-cluster", "--slurm")
    assert statuses(found) == {"slurm": ["ok"]}
    assert "2 GPU nodes" in said(found, "slurm")
    assert "uses kubernetes" in refusal("doctor", "kubernetes", "--for", "collect-cluster", "--slurm")
    monkeypatch.setenv("PATH", "")
    assert "squeue is not on the PATH" in said(doctor("slurm"), "slurm")


def test_without_slurms_commands_it_says_so(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "squeue is not on the PATH" in refusal(WATCHER, "--slurm", "--output", tmp_path / "out.jsonl")


def test_a_nodes_state_follows_scontrol(slurm, until, one_database):
    id = slurm.submit("--gres=gpu:1 --nodelist=gpu-2")
    until(lambda found: found[id].state == "running")
    closings = iter(["DRAIN", "DOWN"])

    def update(change, state):
        assert slurm.paste(f"scontrol update NodeName=gpu-2 State={change}").returncode == 0
        until(lambda found: found["gpu-2"].state == state)

    def end_work():
        slurm.cancel_all()
        until(lambda found: found[id].state == "finished")

    history = go_round(
        one_database,
        "gpu-2",
        # The jobs that failed in other tests amount to a crash loop.
        listed=lambda: tuple(map(until(bool).get, (WATCHER, "gpu-2", id))),
        close=lambda: update(f"{next(closings)} Reason='bad GPU'", "cordoned"),
        end_work=end_work,
        reopen=lambda: update("RESUME", "ready"),
    )
    assert [(each.by, "bad GPU" in each.reason) for each in (history[1], history[4])] == [("root", True)] * 2
