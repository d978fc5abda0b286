"""Only 22.05 is ever run. The other releases' answers are made up, after their source."""

import msgspec
import pytest

from collectors.slurm.jobs import MAX_ALIKE, MAX_WAITING
from collectors.slurm.waiting import wait_of
from schemas.cluster import SLURM_GPU
from tests.support.slurm_answers import START_S, job, node, objects, running

BOXED_IN_23_02 = "array_job_id array_task_id het_job_id het_job_offset priority node_count max_nodes tasks"
BOXED_IN_23_11 = "submit_time eligible_time start_time end_time"
CLUSTER = [
    running(7, "a", [0, 2], array_job_id=5, array_task_id=0),
    job(5, array_job_id=5, array_task_id=None, array_task_string="1-99:2%4", max_nodes=0),
    running(9, "a", [3], het_job_id=8, het_job_offset=1),
    job(10, "FAILED", nodes="a", exit_code=3 << 8, end_time=START_S + 9),
    job(11, "FAILED", nodes="a", exit_code=11, end_time=START_S + 9),
    node("a", "DRAIN", reason="fan", features="ib,hopper"),
]


def boxed(value):
    return {"set": value is not None, "infinite": False, "number": value or 0}


def as_in(release, record):
    if "job_id" not in record:
        states = [record["state"].upper(), *record["state_flags"]]
        return record | {"state": states, "state_flags": [], "features": record["features"].split(",")}
    names = BOXED_IN_23_02.split() + BOXED_IN_23_11.split() * (release >= "23.11")
    status = record.get("exit_code", 0)
    record = record | {name: boxed(record.get(name)) for name in names} | {"exit_code": boxed(status)}
    if release >= "23.11":
        code, signal = (None, status) if status & 0x7F else (status >> 8, None)
        record["exit_code"] = {
            "status": ["ERROR"],
            "return_code": boxed(code),
            "signal": {"id": boxed(signal)},
        }
        record["job_state"] = [record["job_state"]]
        record["tres_per_node"] = record["tres_per_node"].replace("gres:", "gres/")
        record["job_resources"] = {"nodes": "a" if release == "23.11" else {"list": "a", "allocation": []}}
    return record | {"step_id": {"sluid": None, "job_id": boxed(1)}} if release >= "25.11" else record


def test_jobs_and_nodes():
    task, part, failed, crashed, array, drained = objects(*CLUSTER)
    assert (task.run, task.namespace, task.workload, task.user) == ("slurm/5_0", "vision", "ada/train", "ada")
    assert (task.node, task.slurm.gpus, task.slurm.ids) == ("a", (0, 2), ("7",))
    assert (part.run, failed.exit_code, crashed.exit_code) == ("slurm/8+1", 3, 139)
    assert (array.name, array.slurm.jobs, array.slurm.tasks_left, array.slurm.ids) == ("slurm/5_*", 4, 50, ())
    assert (drained.state, drained.pool, drained.advertised) == ("cordoned", "main", {SLURM_GPU: 4})
    assert drained.slurm.in_words == 'MIXED+DRAIN ("fan")'
    assert b"hunter2" not in msgspec.json.encode(objects(*CLUSTER))


@pytest.mark.parametrize("release", ["23.02", "23.11", "24.05", "25.11"])
def test_later_releases_say_the_same(release):
    assert objects(*(as_in(release, each) for each in CLUSTER)) == objects(*CLUSTER)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"tres_per_node": "gres:gpu"}, (1, 1, True)),
        ({"tres_per_node": "gres/gpu:2080:4", "node_count": 3}, (4, 3, True)),
        ({"tres_per_node": "gres/nic:1,gres/gpu=2"}, (2, 1, True)),
        ({"tres_per_job": "gres/gpu:6"}, (1, 6, False)),
        ({"tres_per_job": "gres/gpu:6", "node_count": 2, "max_nodes": 2}, (3, 2, True)),
        ({"tres_per_task": "cpu=4,gres/gpu:h100=2", "tasks": 4}, (2, 4, False)),
        ({"tres_per_socket": "gres:gpu:2", "sockets_per_node": 2}, (4, 1, True)),
        ({"tres_per_node": "gres/gpumem:10,gres/shard:2"}, None),
    ],
)
def test_each_way_to_ask_for_gpus(fields, expected):
    found = [
        (o.requests[SLURM_GPU], o.slurm.parts, o.slurm.spread) for o in objects(job(1, gpus=0, **fields))
    ]
    assert found == ([expected] if expected else [])


@pytest.mark.parametrize(
    ("wait", "reasons"),
    [
        ("demand", "Resources Priority None Licenses SomethingNew"),
        ("quota", "QOSGrpGRES QOSMaxGRESPerUser AssocGrpGRES AssocMaxJobsLimit MaxGRESPerAccount"),
        ("nodes", "ReqNodeNotAvail PartitionDown"),
        ("held", "Dependency BeginTime JobHeldUser JobHeldAdmin JobArrayTaskLimit Reservation"),
        (
            "stuck",
            "DependencyNeverSatisfied BadConstraints QOSMaxGRESPerJob QOSNotAllowed PartitionTimeLimit",
        ),
    ],
)
def test_reasons(wait, reasons):
    assert set(map(wait_of, reasons.split())) == {wait}


def test_amd_gpus_are_gpus_like_any_other():
    held = job(1, "RUNNING", nodes="a", gres_detail=["gpu:mi300x:2(IDX:6-7)"])
    waiting = job(2, tres_per_node="gres/gpu:mi300x:8")
    held, waiting, own = objects(held, waiting, node("a", gres="gpu:mi300x:8(S:0-1)"))
    assert (held.slurm.gpus, waiting.requests) == ((6, 7), {SLURM_GPU: 8})
    assert (own.gpu_model, own.sharing, own.advertised) == ("mi300x", "none", {SLURM_GPU: 8})


def test_a_hold_after_a_failed_launch_needs_a_person():
    (held,) = objects(job(1, state_reason="JobHeldUser", state_description="launch failed requeued held"))
    assert held.slurm.wait == "stuck"


def test_a_job_with_whole_nodes_holds_gpus_that_it_never_asked_for():
    details = ["gpu:4(IDX:0-3)", "gpu:a:1(IDX:0),gpu:b:1(IDX:3)"]
    parts = objects(
        job(1, "RUNNING", 0, nodes="n[09-10]", gres_detail=details), job(2, "RUNNING", 0, nodes="c")
    )
    assert [(o.name, o.node, o.slurm.gpus) for o in parts] == [
        ("slurm/1", "n09", (0, 1, 2, 3)),
        ("slurm/1@n10", "n10", (0, 3)),
    ]


@pytest.mark.parametrize(
    ("record", "state"),
    [
        (node("a", "PLANNED"), "ready"),
        (node("a", "MAINTENANCE", "RESERVED"), "cordoned"),
        (node("a", "DRAIN", "NOT_RESPONDING", state="down", reason="RMA"), "cordoned"),
        (node("a", "NOT_RESPONDING", state="down"), "not_ready"),
        (node("a", "DRAIN", reason="gres/gpu count reported lower than configured (3 < 4)"), "not_ready"),
        (node("a", "DRAIN", reason="Kill task failed"), "not_ready"),
        (node("a", "POWERED_DOWN", "CLOUD"), None),
        (node("a", gres=""), None),
    ],
)
def test_node_states(record, state):
    assert [each.state for each in objects(record)] == [state] * bool(state)


@pytest.mark.parametrize(("users", "listed"), [(1, MAX_ALIKE), (200, MAX_WAITING)])
def test_a_long_queue_is_listed_from_its_head_and_counted_in_full(users, listed):
    found = objects(*(job(n, user_id=n % users, priority=n, name=f"sweep-{n}") for n in range(10_000)))
    assert (len(found), sum(each.slurm.jobs for each in found)) == (listed, 10_000)
    assert min(each.priority for each in found) == 10_000 - listed
