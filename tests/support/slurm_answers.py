"""Made-up answers of Slurm's commands, and logs of a Slurm cluster that are read from them."""

import json

import msgspec

from collectors.slurm.records import Answer
from collectors.slurm.watcher import read_objects
from schemas.cluster import Watcher
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.queues import stated
from tests.support.scenarios import START_MS, at_minute

START_S = START_MS // 1000


def job(id, state="PENDING", gpus=1, **fields):
    """As 22.05 prints it."""
    return {
        "job_id": id,
        "job_state": state,
        "name": "train",
        "account": "vision",
        "user_name": "ada",
        "partition": "main",
        "qos": "normal",
        "priority": 100,
        "state_reason": "Resources" if state == "PENDING" else "None",
        "submit_time": START_S,
        "eligible_time": START_S,
        "start_time": START_S,
        "node_count": 1,
        "tres_per_node": f"gres:gpu:{gpus}" * bool(gpus),
        "command": "/home/ada/run.sh --token hunter2",
    } | fields


def running(id, node, indexes, **fields):
    detail = f"gpu:h100:{len(indexes)}(IDX:{','.join(map(str, indexes))})"
    return job(id, "RUNNING", len(indexes), nodes=node, gres_detail=[detail], **fields)


def node(name, *flags, **fields):
    base = {"name": name, "state": "mixed", "state_flags": flags, "gres": "gpu:h100:4(S:0-1)"}
    return base | {"partitions": ["main"], "features": "ib", "cpus": 64, "real_memory": 512_000} | fields


def objects(*records):
    """What the watcher makes of these jobs and nodes."""
    answer = {
        "jobs": [o for o in records if "job_id" in o],
        "nodes": [o for o in records if "job_id" not in o],
    }
    answer = msgspec.json.decode(json.dumps(answer), type=Answer)
    return read_objects(answer.jobs, answer.nodes)


def watcher(minute, **fields):
    return Watcher(
        name="collect-cluster", state="ok", stated_ms=at_minute(minute), scheduler="slurm", **fields
    )


def slurm_log(minutes, records_at, *scenarios):
    """The controller is unheard in the minutes at which `records_at` gives None."""

    def objects_at(minute):
        return None if (records := records_at(minute)) is None else [*objects(*records), watcher(minute)]

    return stated(minutes, objects_at, *scenarios)


def judged(minutes, records_at, *scenarios):
    return MemoryRun("test", DetectionSettings()).run(slurm_log(minutes, records_at, *scenarios))
