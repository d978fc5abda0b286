"""The commands for work outside Kubernetes, pasted into a shell beside a real Slurm and real processes."""

import shlex
import subprocess
from pathlib import Path

import pytest

from collectors.bindings.processes import ProcessOwners
from tests.support.services import wait_for
from tests.support.slurm import slurm_cluster
from warpvane.control.actions.errors import UnsupportedError
from warpvane.control.actions.runs import for_run


@pytest.fixture(scope="module")
def slurm():
    with slurm_cluster() as cluster:
        yield cluster


def running(slurm, leader):
    return {
        id: number for id, number in slurm.running().items() if id.replace("+", "_").split("_")[0] == leader
    }


def started(slurm, options, count):
    leader = slurm.submit(options)
    wait_for(lambda: len(running(slurm, leader)) == count, f"job {leader} to start")
    return leader


def run_of(slurm, number, monkeypatch, may_ask):
    with monkeypatch.context() as patch:
        patch.setenv("PATH", slurm.path if may_ask else "")
        return ProcessOwners("gpu-1", Path("/proc")).slurm_job(number).run


def paste(slurm, run, action):
    done = slurm.paste(for_run(run, action)[1].replace("PRIORITY", "55"))
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("may_ask", [True, False])
@pytest.mark.parametrize("action", ["cancel", "hold", "rerun"])
def test_the_task_that_has_its_arrays_number_goes_alone(slurm, monkeypatch, action, may_ask):
    array = started(slurm, "--array=0-2", 3)
    assert running(slurm, array)[f"{array}_2"] == array
    run = run_of(slurm, array, monkeypatch, may_ask)
    assert run == (f"slurm/{array}_2" if may_ask else f"slurm/{array}")

    assert paste(slurm, run, "events").count("ArrayTaskId=") == 1
    assert wait_for(lambda: slurm.paste(for_run(run, "logs")[1]).stdout, "its output") == f"job {array}\n"
    paste(slurm, run, "priority")
    assert slurm.paste(f"squeue -h -j {array} -o %Q").stdout.split().count("55") == 1
    paste(slurm, run, action)
    assert running(slurm, array).keys() == {f"{array}_0", f"{array}_1"}
    if action == "hold":
        paste(slurm, run, "release")
        assert slurm.paste(f"squeue -h -j {array}_2 -o %Q").stdout.strip() not in ("0", "")


@pytest.mark.parametrize("may_ask", [True, False])
def test_a_heterogeneous_job_is_held_whole_from_any_component(slurm, monkeypatch, may_ask):
    leader, other = started(slurm, "-n1 : -n1", 2), started(slurm, "", 1)
    run = run_of(slurm, running(slurm, leader)[f"{leader}+1"], monkeypatch, may_ask)
    assert ("the whole of heterogeneous" in for_run(run, "hold")[0]) == may_ask
    assert wait_for(lambda: slurm.paste(for_run(run, "logs")[1]).stdout, "its output") == f"job {leader}\n"
    paste(slurm, run, "hold")
    assert (running(slurm, leader), running(slurm, other)) == ({}, {other: other})
    paste(slurm, run_of(slurm, other, monkeypatch, may_ask), "cancel")
    assert not running(slurm, other)


def test_a_process_is_ended_only_if_it_is_the_one_that_was_seen():
    with subprocess.Popen(["sleep", "600"]) as process:
        try:
            run = ProcessOwners("box-1", Path("/proc")).binding_of(process.pid).run
            if not run.startswith("box-1/"):
                pytest.skip("needs to run outside a pod or a Slurm job")
            earlier = f"box-1/{process.pid}@{int(run.partition('@')[2]) - 2}"

            def on_the_node(run):
                program, node, script = shlex.split(for_run(run, "cancel")[1])
                assert (program, node) == ("ssh", "box-1")
                return subprocess.run(["sh", "-c", script], capture_output=True, text=True).stdout

            assert (on_the_node(earlier), process.poll()) == ("That process has ended.\n", None)
            assert (on_the_node(run), process.wait(60)) == ("", -15)
            assert on_the_node(run) == "That process has ended.\n"
        finally:
            process.kill()


def test_the_number_of_a_gpu_that_nobody_known_holds_is_no_process():
    with pytest.raises(UnsupportedError):
        for_run("box-1/3@1790000000", "cancel")
