"""How long a cluster goes unserved when its worker is killed just before a snapshot."""

import asyncio
import time
from contextlib import ExitStack
from itertools import groupby

from aiokafka.admin import AIOKafkaAdminClient

from benchmarks.speed.fleet import simulate
from benchmarks.speed.meters import cpu_s, memory_mib, show
from benchmarks.speed.requests import Collectors
from benchmarks.speed.services import Services
from stream_jobs.settings import WorkerSettings
from warpvane.simulator.spec import DEFAULT_START_MS

_BEFORE_SNAPSHOT_S = 120
# What the collectors send while nobody reads, which is one batch.
_MISSED_S = 30
# The log is fed faster than its time passes, and no snapshot may shorten the replay.
_SETTINGS = {"worker_snapshot_every_s": 86_400}


def run(gpus: int) -> None:
    replayed_s, snapshot_ms = WorkerSettings().snapshot_every_s, DEFAULT_START_MS + 1000 * _BEFORE_SNAPSHOT_S
    requests = Collectors().requests(simulate(gpus, (_BEFORE_SNAPSHOT_S + replayed_s + _MISSED_S) / 60))
    steps = groupby(requests, lambda each: (each.time_ms - snapshot_ms) // (1000 * replayed_s))
    with ExitStack() as stack:
        services = Services(stack)
        topics = services.make_topics(["fleet"])
        records, _ = services.fill(topics, next(steps)[1])
        with services.warpvane("process", "--drain") as first:
            first.wait()
        snapshot = "select sum(next_offset) from snapshots"
        saved_offset = services.ask(snapshot)
        dying = stack.enter_context(services.warpvane("process", **_SETTINGS))
        records += services.fill(topics, next(steps)[1])[0]
        services.wait_until_stored(records, dying)
        heir = stack.enter_context(services.warpvane("process", **_SETTINGS))
        missed = list(next(steps)[1])
        services.wait(lambda: _members(services) == 2, heir)
        epoch = "select epoch from clusters"
        if (first_epoch := services.ask(epoch)) != 2 or services.ask(snapshot) != saved_offset:
            raise RuntimeError(
                "the cluster changed hands, or got a new snapshot, before its worker was killed"
            )

        dying.kill()
        killed_s, used_s = time.monotonic(), cpu_s(heir.pid)
        records += services.fill(topics, missed)[0]
        services.wait(lambda: services.ask(epoch) > first_epoch, heir)
        claimed_s = time.monotonic()
        services.wait_until_stored(records, heir)
        seconds = claimed_s - killed_s, time.monotonic() - killed_s, cpu_s(heir.pid) - used_s
        show(
            f"The worker of {gpus:,} GPUs is killed, and a spare one replays {replayed_s} s",
            ["Claimed after, s", "All stored after, s", "CPU-seconds", "Peak MiB"],
            [[*(f"{each:.1f}" for each in seconds), f"{memory_mib(heir.pid):,.0f}"]],
        )


def _members(services: Services) -> int:
    """Of the workers' group, and none during a rebalance."""

    async def ask() -> int:
        admin = AIOKafkaAdminClient(bootstrap_servers=services.broker.address)
        try:
            await admin.start()
            (answer,) = await admin.describe_consumer_groups([WorkerSettings().group_id])
        finally:
            await admin.close()
        ((_, _, state, _, _, members, *_),) = answer.groups
        return len(members) if state == "Stable" else 0

    return asyncio.run(ask())
