"""`simulate --live`, on a clock of the test's own. tests/deploy/test_compose.py runs it on the real one."""

import asyncio

import pytest

from schemas.clock import MINUTE_MS
from schemas.errors import UserError
from schemas.wire import decode_record
from tests.support.commands import refusal
from warpvane.services import live_fleet
from warpvane.simulator.demo_fleet.plan import SERVERS

NOW_MS = 1_767_744_000_000


@pytest.fixture(autouse=True)
def _one_small_site(monkeypatch):
    monkeypatch.setattr(live_fleet, "DEMO_CLUSTERS", [SERVERS])


def play_until(deployment, minute, seed=1):
    """Starts it anew, and returns all that the topic then holds."""

    async def play():
        stop = asyncio.Event()
        fleet = live_fleet.LiveFleet(deployment.kafka, seed, lambda: NOW_MS + minute * MINUTE_MS)
        playing = asyncio.create_task(fleet.run(stop))
        while fleet.problem() and not playing.done():
            await asyncio.sleep(0.01)
        stop.set()
        await playing

    asyncio.run(play())
    log = deployment.read(deployment.kafka.telemetry_topic(SERVERS.cluster))
    return [decode_record(each.timestamp, each.value) for each in log]


def minutes(records):
    return {(each.time_ms - NOW_MS) // MINUTE_MS for each in records}


def test_a_restart_goes_on_with_the_same_log(deployment, monkeypatch):
    # The broker would delete what is this old.
    monkeypatch.setattr(live_fleet, "telemetry_config", lambda *_: {"retention.ms": "-1"})
    assert minutes(play_until(deployment, 0)) == set(range(-90, 0))
    resumed = play_until(deployment, 10)
    assert minutes(resumed) == set(range(-90, 10))
    assert [each.message.seq for each in resumed] == list(range(len(resumed)))

    after_a_break = play_until(deployment, 200)
    assert minutes(after_a_break[len(resumed) :]) == set(range(105, 200))
    assert len({each.message.collector_run for each in after_a_break}) == 1
    with pytest.raises(UserError, match="other than the simulated fleet of --seed 2"):
        play_until(deployment, 201, seed=2)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("--live", "--gpus", 128), "takes no --gpus"),
        (("--live", "--cluster", "lab"), "takes no --cluster"),
        (("--live", "--seed", -1), "negative"),
        (("--output", "a", "--listen", 9471), "needs --live"),
    ],
)
def test_options_that_it_would_ignore_are_refused(arguments, cause):
    assert cause in refusal("simulate", *arguments)
