"""The log that live collectors write when their clocks are wrong."""

from collections import Counter, defaultdict
from itertools import count

from schemas.events import Boot, Message, Record
from tests.support.scenarios import START_MS, Scenario, at_minute

MINUTES = 20


def slow_node(name, minutes=MINUTES):
    """GPU 1 is slow from minute 8, which only a node whose windows are evaluated can show."""
    scenario = Scenario(minutes, node=name, seed=len(name)).held_by(f"{name}-1")
    return scenario.set(8, gpus=[1], sm_clock_mhz=1500, power_w=520)


def wrong(by_minutes, start=0, stop=float("inf")):
    return lambda minute: by_minutes if start <= minute < stop else 0


def live_log(scenarios, errors=None, monotonic=True, reboots=()):
    """`errors` has, by node, how many minutes its clock is ahead at each minute. All reboot at `reboots`."""
    timed = [
        (time_ms + 1_000 * number, event)
        for number, scenario in enumerate(scenarios)
        for time_ms, event, _ in scenario.events()
    ]
    seqs, runs, log = defaultdict(count), set(), []
    for time_ms, event in sorted(timed, key=lambda each: each[0]):
        minute, node = (time_ms - START_MS) / 60_000, event.node
        booted_ms = at_minute(max([-60, *(each for each in reboots if each <= minute)]))
        run, mono_ms = f"{node}-{booted_ms}", time_ms - booted_ms if monotonic else None
        stamp_ms = time_ms + round(60_000 * (errors or {}).get(node, wrong(0))(minute))
        for each in [event] if run in runs else [Boot(node, run), event]:
            log.append(Record(stamp_ms, Message(1, run, next(seqs[run]), 0, each, mono_ms)))
        runs.add(run)
    return log


def booked_minutes(ledger, by=lambda delta: delta.account.workload):
    """Of a node with four GPUs."""
    minutes = Counter()
    for delta in ledger:
        minutes[by(delta)] += delta.gpu_ms / 4 / 60_000
    return minutes
