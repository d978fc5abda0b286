"""Scripts stand in for the commands of releases that can't be run here, and for broken ones."""

import asyncio
import json

import pytest

from collectors.slurm import controller
from collectors.slurm.controller import SlurmError, read_controller
from tests.support.slurm_answers import job, node


@pytest.fixture
def read(tmp_path, monkeypatch):
    def with_commands(**scripts):
        for name, script in scripts.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / name).chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path))
        return asyncio.run(read_controller())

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


def test_a_command_that_hangs_is_ended(read, monkeypatch):
    monkeypatch.setattr(controller, "_TIMEOUT_S", 0.1)
    with pytest.raises(SlurmError, match="no answer"):
        read(squeue="exec /bin/sleep 600")
