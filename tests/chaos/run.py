"""One seed's run, from starting the servers to the verdict.

It starts Kafka, Postgres behind PgBouncer, two collectors, three workers and `notify`, and feeds them three
simulated clusters with repeats and garbage mixed in. It kills, freezes and restarts them in an order that the
seed decides. Then one undisturbed worker reads the same log, and the tables of both must be equal.
"""

import random
import shutil
import time
from contextlib import ExitStack
from functools import partial
from typing import NamedTuple

from tests.chaos import check
from tests.chaos.faults import FAULTS, kill_the_broker
from tests.chaos.rig import LIVE, SIMULATED, Rig
from tests.support.deployment import read_topic


class Outcome(NamedTuple):
    problems: list[str]
    records: int
    incidents: int
    alerts: int
    repeats: int


def schedule(chance, rounds=1, outage_s=0, faults=FAULTS):
    """Every fault once in each round."""
    planned = [fault for _ in range(rounds) for fault in chance.sample(faults, len(faults))]
    if outage_s:
        planned.insert(chance.randrange(len(planned) + 1), partial(kill_the_broker, seconds=outage_s))
    return planned


def run(seed, gpus=32, fenced=True, say=print, keep_logs_in=None, **plan):
    chance, began_s = random.Random(seed), time.monotonic()
    planned = schedule(chance, **plan)
    with ExitStack() as stack:
        rig = Rig(stack, chance, gpus, len(planned) + 1, fenced)
        if keep_logs_in:
            stack.callback(shutil.copytree, rig.folder, keep_logs_in, dirs_exist_ok=True)
        for fault in planned:
            rig.feeder.allow_a_part()
            rig.pause(chance.uniform(0.5, 2))
            name = getattr(fault, "func", fault).__name__.replace("_", " ")
            say(f"{time.monotonic() - began_s:4.0f} s  {name}")
            fault(rig)
        _come_to_rest(rig, say)
        rig.drain("process", "calm", WARPVANE_WORKER_GROUP_ID="calm")
        found, expected = (check.contents(rig.url(name)) for name in ("chaos", "calm"))
        problems = [
            *rig.problems,
            *check.differences(found, expected),
            *check.undelivered(rig, expected),
            *check.losses(rig, found),
            *check.faults_in_logs(rig),
        ]
        heard = [event["id"] for event in rig.webhook.received]
        alerts = sum(bool(row["state"]["alerted_at"]) for row in expected["incidents"])
        return Outcome(
            problems, rig.feeder.records, len(expected["incidents"]), alerts, len(heard) - len(set(heard))
        )


def _come_to_rest(rig, say):
    """The running services must catch up by themselves, and then stop cleanly."""
    rig.feeder.finish()
    for collector in rig.those("collector"):
        rig.wait(lambda each=collector: each.get("/readyz"), f"{collector.name} to be sending")
    xids = "SELECT sum((xid ->> 'count')::int) FROM incidents, jsonb_array_elements(state -> 'xids') xid"
    rig.wait(
        lambda: (rig.sql("chaos", f"{xids} WHERE cluster = 'live'")[0][0] or 0) >= rig.xids_logged, "the Xids"
    )
    for collector in rig.those("collector"):
        rig.stop(collector)
    ends = {name: len(read_topic(rig.kafka, rig.kafka.telemetry_topic(name))) for name in (LIVE, *SIMULATED)}

    def stored():
        return dict(rig.sql("chaos", "SELECT name, next_offset FROM clusters"))

    def progress():
        workers = {each.name: (each.clusters(), each.get("/readyz")) for each in rig.those("worker")}
        return f"the workers {workers} to get from {stored()} to {ends}; {rig.feeder.records} were fed"

    if extra := sum(ends[name] for name in SIMULATED) - rig.feeder.records:
        say(f"The broker has {extra:+,} records beside those that were fed")
    rig.wait(lambda: stored() == ends, progress)
    for worker in rig.those("worker"):
        rig.stop(worker)
    # A worker that lost its cluster just before it stopped leaves the last minutes of the ledger to the next.
    rig.drain("process", "chaos")
    waiting = (
        "SELECT FROM outbox WHERE announced IS NULL UNION ALL SELECT FROM deliveries WHERE state = 'pending'"
    )
    rig.wait(lambda: not rig.sql("chaos", waiting), "notify to catch up")
    rig.stop(rig.those("notify")[0])
