"""Scripts stand in for the commands of releases that can't be run here, and for broken ones."""

import asyncio
import json

import msgspec
import pytest

from collectors.publishing.spool import Spool
from collectors.settings import SlurmSettings
from collectors.slurm import controller
from collectors.slurm.controller import SlurmError, read_controller
from collectors.slurm.watcher import SlurmWatcher
from schemas.cluster import ClusterState
from tests.support.slurm_answers import job, node, running


@pytest.fixture
def read(tmp_path, monkeypatch):
    def with_commands(ask=read_controller, **scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        return asyncio.run(ask())

    return with_commands


def prints(**answer):
    return f"echo '{json.dumps(answer)}'"


@pytest.mark.parametrize("meta", [{"Slurm": {"release": "23.02.7"}}, {"slurm": {"release": "25.05.1"}}])
def test_later_releases_are_asked_with_scontrol_and_without_the_users_filters(read, monkeypatch, meta):
    monkeypatch.setenv("SQUEUE_USERS", "ada")
    squeue = f'[ -z "$SQUEUE_USERS" ] && {prints(meta=meta, jobs=[job(1)], errors=[], warnings=[{}])}'
    jobs, nodes = read(squeue=squeue, scontrol=prints(nodes=[node("a")]))
    assert (jobs[0].job_id, nodes[0].name) == (1, "a")


@pytest.mark.parametrize(
    ("squeue", "cause"),
    [
        (prints(jobs=[], errors=[{"error": "Unspecified error"}]), "squeue says: Unspecified error"),
        ("echo Unable to contact slurm controller >&2; exit 1", "exited with 1: Unable to contact"),
        ("echo JOBID PARTITION", "no shape that is known"),
        ("true", "no shape that is known"),
        (prints(jobs=[job(1, nodes=7)]), r"\$.jobs\[0\].nodes"),
        (prints(), "no list of jobs"),
        (prints(jobs=[]), "scontrol lists no nodes"),
    ],
)
def test_a_bad_answer_is_not_an_empty_cluster(read, squeue, cause):
    with pytest.raises(SlurmError, match=cause):
        read(squeue=squeue, scontrol=prints(nodes=[]))


def test_jobs_that_are_hidden_from_this_user_are_not_an_idle_cluster(read, tmp_path):
    idle, busy = (prints(nodes=[node("a", gres_used=f"gpu:h100:{n}(IDX:N/A)")]) for n in (0, 1))
    assert read(squeue=prints(jobs=[]), scontrol=idle)[0] == []
    with pytest.raises(SlurmError, match="PrivateData"):
        read(squeue=prints(jobs=[]), scontrol=busy)
    mark = tmp_path / "asked"
    just_started = f"[ -e {mark} ] && {prints(jobs=[job(1)])} || {prints(jobs=[])}; : > {mark}"
    assert len(read(squeue=just_started, scontrol=busy)[0]) == 1


def test_a_user_who_sees_only_their_own_jobs_does_not_take_them_for_the_queue(read, monkeypatch):
    monkeypatch.setattr(controller.os, "getuid", lambda: 1000)
    busy = prints(nodes=[node(name, gres_used="gpu:h100:1(IDX:0)") for name in "ab"])
    own = running(1, "a", [0], user_id=1000)
    with pytest.raises(SlurmError, match="PrivateData"):
        read(squeue=prints(jobs=[own]), scontrol=busy)
    for other in (running(2, "b", [0], user_id=1000), job(2, user_id=1001)):
        assert len(read(squeue=prints(jobs=[own, other]), scontrol=busy)[0]) == 2


def test_a_command_that_hangs_is_ended(read, monkeypatch):
    monkeypatch.setattr(controller, "_TIMEOUT_S", 0.1)
    with pytest.raises(SlurmError, match="no answer"):
        read(squeue="exec /bin/sleep 600")


def test_a_job_that_ends_and_is_forgotten_while_kafka_is_away_keeps_its_exit(read):
    spool = Spool(None, 1 << 20, "boot")
    watcher = SlurmWatcher(SlurmSettings(), spool)
    started = running(1, "a", [0])

    def poll(*jobs):
        read(watcher.poll, squeue=prints(jobs=jobs), scontrol=prints(nodes=[node("a")]))

    def sent():
        spool.acknowledge(batch := spool.peek())
        states = [msgspec.convert(json.loads(each)["event"], ClusterState) for each in batch.messages]
        return [[(o.state, o.exit_code) for o in each.objects if o.KIND == "pod"] for each in states]

    poll(started)
    poll(started | {"job_state": "FAILED", "exit_code": 3 << 8})
    poll()
    assert sent() == [[("running", None)]]
    poll()
    assert sent() == [[("finished", 3)]]
    poll()
    assert sent() == [[]]
