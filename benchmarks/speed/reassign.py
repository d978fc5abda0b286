"""How long a cluster goes unserved when its worker dies just before a snapshot."""

import time
from contextlib import ExitStack
from itertools import groupby

from benchmarks.speed.fleet import INTERVAL_S, simulate
from benchmarks.speed.meters import cpu_s, memory_mib, show_targets
from benchmarks.speed.requests import Collectors
from benchmarks.speed.services import Services
from stream_jobs.settings import WorkerSettings
from warpvane.simulator.spec import DEFAULT_START_MS

_BEFORE_SNAPSHOT_S = 120


def run(gpus: int) -> None:
    replayed_s, settings = WorkerSettings().snapshot_every_s, {"worker_snapshot_every_s": 86_400}
    snapshot_ms = DEFAULT_START_MS + 1000 * _BEFORE_SNAPSHOT_S
    # What arrives until the group notices the death.
    missed_s = WorkerSettings().session_timeout_s + INTERVAL_S
    requests = Collectors().requests(simulate(gpus, (_BEFORE_SNAPSHOT_S + replayed_s + missed_s) / 60))
    steps = groupby(requests, lambda each: (each.time_ms - snapshot_ms) // (1000 * replayed_s))
    with ExitStack() as stack:
        services = Services(stack)
        topics = services.make_topics(["fleet"])
        records, _ = services.fill(topics, next(steps)[1])
        with services.warpvane("process", "--drain") as first:
            first.wait()
        with services.warpvane("process", **settings) as dying:
            records += services.fill(topics, next(steps)[1])[0]
            services.wait_until_stored(records, dying)
        records += services.fill(topics, next(steps)[1])[0]
        started_s = time.monotonic()
        # A group of its own is given the cluster at once, which is where the target's clock starts.
        with services.warpvane("process", worker_group_id="heir") as heir:
            services.wait_until_stored(records, heir)
            took_s = time.monotonic() - started_s
            measured = (
                f"{took_s:.0f} s, with {cpu_s(heir.pid):.0f} CPU-seconds and {memory_mib(heir.pid):,.0f} MiB"
            )
    print(f"\n## A new worker starts, replays {replayed_s} s of {gpus:,} GPUs, and commits all that is new")
    show_targets(("served again within 60 s", measured, took_s < 60))
