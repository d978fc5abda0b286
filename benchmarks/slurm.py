"""What a long Slurm queue costs the watcher and the worker. The queue is made up, and squeue is not run."""

import argparse
import time
from contextlib import contextmanager

import msgspec

from collectors.cluster.buckets import into_buckets
from collectors.slurm.records import Answer
from collectors.slurm.watcher import read_objects
from schemas.events import Timed, as_recording
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import at_minute
from tests.support.slurm_answers import job, node, running, watcher
from warpvane.reports.waiting import explain_queue

_USERS, _MINUTES = 200, 40
# A real job has about 3 kB of fields that are passed over.
_UNREAD = {f"unread_field_{number}": "some words" for number in range(90)}


def answer(waiting: int, nodes: int) -> bytes:
    """Each node is full, with two jobs of four GPUs."""
    names = [f"gpu-{number}" for number in range(nodes)]
    jobs = [running(n + 1, names[n // 2], range(n % 2 * 4, n % 2 * 4 + 4)) for n in range(2 * nodes)]
    for number in range(waiting):
        user = number % _USERS
        owner = {"user_id": user, "user_name": f"user{user}", "account": f"account{user % 20}"}
        jobs.append(job(len(jobs) + 1, gpus=1 << number // _USERS % 4, priority=number, **owner))
    listed = [node(name, gres="gpu:h100:8") for name in names]
    return msgspec.json.encode({"jobs": [each | _UNREAD for each in jobs], "nodes": listed})


@contextmanager
def timed(what: str, times: int = 1):
    began_s = time.process_time()
    yield
    print(f"{what}: {(time.process_time() - began_s) / times:.3f} s of CPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=50_000)
    parser.add_argument("--nodes", type=int, default=1_000)
    options = parser.parse_args()
    text = answer(options.jobs, options.nodes)
    with timed(f"The watcher reads {len(text) / 1e6:.0f} MB"):
        decoded = msgspec.json.decode(text, type=Answer)
        objects = read_objects(decoded.jobs, decoded.nodes)
        buckets = into_buckets([*objects, watcher(0)])
    print(f"It sends {len(objects):,} objects, in {len(msgspec.json.encode(buckets)) / 1e6:.1f} MB")
    events = [
        Timed(at_minute(minute), bucket)
        for minute in range(_MINUTES)
        for bucket in into_buckets([*objects, watcher(minute)])
    ]
    records = list(as_recording(events, "test"))
    with timed("The worker, each minute, if all of it is sent again", _MINUTES):
        run = MemoryRun("test", DetectionSettings()).run(records)
    with timed("The queue's causes, for `status` or the pool board"):
        explain_queue(objects, None)
    print(*(each.summary for each in run.incidents()), sep="\n")


if __name__ == "__main__":
    main()
