"""A Slurm cluster on the pool board, in `status` and in `reclaim`."""

from unittest import mock

import pytest

from schemas.errors import UserError
from tests.support.commands import run
from tests.support.dashboard_fleet import serving
from tests.support.database_check import play
from tests.support.scenarios import IDLE, Scenario, at_minute
from tests.support.slurm_answers import job, node, running, slurm_log
from warpvane.control.reclaim.cluster_state import ClusterSnapshot

RECORDS = [
    node("n1"),
    node("n2", "DRAIN", reason="new fans"),
    running(1, "n[1-2]", [0, 1, 2, 3]) | {"gres_detail": ["gpu:4(IDX:0-3)"] * 2},
    job(2, array_job_id=2, array_task_string="0-9"),
    job(3, state_reason="Dependency"),
    job(4, "FAILED", nodes="n1", exit_code=256),
]


@pytest.fixture
def stored(database, database_url):
    nodes = [Scenario(13, every_s=30, node=name).set(**IDLE).held_by(None) for name in ("n1", "n2")]
    play(database, slurm_log(13, lambda _: RECORDS, *nodes))
    return database_url


def test_the_pool_board_and_its_commands(stored):
    with serving(stored) as served:
        served.now_ms = at_minute(13)
        work = served.api("/work")["items"]
        assert [(o["kind"], o["name"], o["state"], o["requests"]["gres/gpu"]) for o in work] == [
            ("run", "slurm/2_*", "waiting", 10),
            ("run", "slurm/3", "held", 1),
            ("run", "slurm/1", "running", 8),
            ("run", "slurm/4", "done", 1),
        ]
        assert [served.api("/work", state="waiting")[each] for each in ("total", "jobs")] == [1, 10]
        assert served.api("/overview")["waiting"] == {
            "count": 10,
            "mean_wait_s": 780,
            "causes": {"idle_gpus": 10},
        }
        (pool,) = served.api("/pools")["items"]
        assert (pool["name"], pool["running"], pool["waiting"], pool["idle_units"]) == ("main", 1, 10, 8)
        assert "1 node drained" in pool["warnings"]

        def commands(name):
            offers = served.api("/work/actions", cluster="test", kind="run", namespace="vision", name=name)
            return {each["action"]: each["command"] for each in offers["items"] if each["supported"]}

        assert commands("slurm/2_*")["cancel"] == "scancel --state=PENDING 2"
        assert commands("slurm/3")["hold"].endswith("scontrol hold ID")
        assert commands("slurm/1")["hold"].endswith("scontrol requeuehold ID")
        assert set(commands("slurm/4")) == {"events", "logs", "rerun"}
        as_pod = {"cluster": "test", "kind": "pod", "namespace": "vision", "name": "slurm/1"}
        assert served.get("/api/v1/work/actions", params=as_pod).status_code == 404


def test_status_and_reclaim(stored, database):
    said = " ".join(run("status", "--database", stored).stdout.split())
    assert "2 GPU nodes, 1 job running, 10 waiting" in said
    assert 'n2: MIXED+DRAIN ("new fans")' in said
    with pytest.raises(UserError, match="is a Slurm cluster"):
        ClusterSnapshot(database, mock.Mock(pages=lambda *_: ()), "test", 300)
