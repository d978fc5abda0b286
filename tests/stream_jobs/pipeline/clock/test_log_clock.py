"""One wrong clock harms no other node, and a cluster's time follows the clocks that are right."""

import random
from functools import cache

import pytest
from msgspec.structs import replace

from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.events import Boot, Message, Record, Samples, Status, Xid
from schemas.wire import encode_message
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.clock.event_time import AGE_ERROR_MS, event_time_ms
from stream_jobs.pipeline.clock.log_clock import LogClock
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner, MemoryRun
from tests.support.clocks import MINUTES, booked_minutes, live_log, slow_node, wrong
from tests.support.database_check import stored_history, stored_incidents, stored_ledger
from tests.support.scenarios import START_MS, Scenario, at_minute, minute_of, pci, records

# Each record is the broker's time, the reported age, and the node's monotonic clock, in seconds.
REQUESTS = {
    "on time": ([(1000, 0, 10), (1010, 0, 20)], [1000, 1010]),
    "from the spool": ([(1000, 0, 10), (1100, 90, 20), (1100, 80, 30)], [1000, 1010, 1020]),
    "taken late by a frozen broker": (
        [(1000, 0, 10), (1070, 1, 19), (1070, 0, 20), (1071, 51, 30)],
        [1000, 1009, 1010, 1020],
    ),
    "frozen twice": ([(1000, 0, 10), (1070, 0, 20), (1071, 51, 30), (1200, 0, 40)], [1000, 1010, 1020, 1030]),
    "the broker's clock jumps and comes back": (
        [(1000, 0, 10), (4610, 0, 20), (4620, 0, 30), (1030, 0, 40)],
        [1000, 1010, 1020, 1030],
    ),
    "the broker's clock jumps for good": (
        [(1000, 0, 10), (4620, 0, 30), (4640, 0, 50), (4660, 0, 70), (4680, 0, 90)],
        [1000, 1020, 1040, 1060, 4680],
    ),
    "no monotonic clock": ([(1000, 0, None), (1070, 5, None)], [1000, 1065]),
    "older than time": ([(10, 50, None)], [0]),
}


@pytest.mark.parametrize("case", REQUESTS)
def test_an_event_gets_its_true_time(case):
    clock, (requests, expected_s) = LogClock(), REQUESTS[case]
    for seq, ((time_s, age_s, mono_s), true_s) in enumerate(zip(requests, expected_s, strict=True)):
        message = Message(1, "run", seq, age_s * 1000, Boot("n", "b"), mono_s and mono_s * 1000)
        assert event_time_ms(clock.correct(Record(time_s * 1000, message), by_broker=True)) == true_s * 1000


@pytest.mark.parametrize("interval_s", [1, 10, 300])
@pytest.mark.parametrize("by_broker", [False, True])
def test_the_late_requests_of_a_frozen_broker_are_no_wrong_clocks(by_broker, interval_s):
    frozen_s, woken_s, requests = 3 * interval_s + 100, 3 * interval_s + 700, []
    for node in range(5):
        ticks_s = range(node * interval_s // 5, 1_000 + 8 * interval_s, interval_s)
        stale_s = next(each for each in ticks_s if each >= frozen_s)
        for seq, at_s in enumerate(ticks_s):
            sent_s = woken_s + 1 + node if stale_s <= at_s <= woken_s + 1 + node else at_s
            # The first try of that request arrives when the broker wakes, and then its retry.
            requests += [(woken_s, node, seq, at_s, at_s)] * (at_s == stale_s) + [
                (sent_s, node, seq, at_s, sent_s)
            ]
    clock, skewed, seen = LogClock(), not by_broker, set()
    for arrived_s, node, seq, at_s, sent_s in sorted(requests):
        event = Samples(str(node), 1000 * interval_s, (), (), [])
        message = Message(1, str(node), seq, 1000 * (sent_s - at_s), event, 1000 * at_s)
        stamp_s = arrived_s if by_broker else sent_s + 300 * (skewed and node == 3)
        corrected = clock.correct(Record(START_MS + 1000 * stamp_s, message), by_broker)
        if (node, seq) not in seen and not (skewed and node == 3):
            assert abs(event_time_ms(corrected) - (START_MS + 1000 * at_s)) <= AGE_ERROR_MS
        seen.add((node, seq))


def finished(log, by_broker=False):
    run = MemoryRun("test", DetectionSettings())
    for record in log:
        run.pipeline.feed(record, by_broker)
    run.pipeline.save()
    return run.run([])


def alerts(run):
    return sorted((each.kind, *each.nodes) for each in run.incidents() if each.alerted_at)


def fleet(names):
    return [slow_node(name).xid(15, 13 + 66 * (name == "b"), 3) for name in names]


@cache
def calm(names):
    return finished(live_log(fleet(names)))


def own_part(run, node):
    return (
        [each for each in run.incidents() if each.nodes == (node,)],
        [delta for delta in run.ledger() if delta.account.workload == node],
    )


WRONG_CLOCKS = {
    "five minutes ahead": wrong(5),
    "five minutes behind": wrong(-5),
    "a year ahead": wrong(365 * 24 * 60),
    "one request 59 minutes ahead": wrong(59, 4, 4.1),
    "jumps ahead": wrong(300, 4),
    "jumps back": wrong(-300, 4),
    "is corrected": wrong(5, 0, 6),
    "never the same": lambda minute: random.Random(minute).choice([-90, -7, 3, 59]),
}


@pytest.mark.parametrize(("names", "monotonic"), [("ab", True), ("abc", True), ("abc", False)])
@pytest.mark.parametrize("case", WRONG_CLOCKS)
def test_one_wrong_clock_changes_nothing_for_the_others_and_little_for_its_node(case, names, monotonic):
    run = finished(live_log(fleet(names), {"b": WRONG_CLOCKS[case]}, monotonic))
    assert own_part(run, "a") == own_part(calm(names), "a")
    assert alerts(run) == alerts(calm(names))
    assert {("throttling", "a"), ("throttling", "b"), ("xid", "b")} <= set(alerts(run))
    assert booked_minutes(run.ledger())["b"] == pytest.approx(MINUTES, abs=0.1)
    assert not run.pipeline.dropped


@pytest.mark.parametrize("minutes", [0.75, -0.75, 5, -5, 300])
@pytest.mark.parametrize("node", "ab", ids=["speaks first", "speaks second"])
def test_the_majority_sets_the_time_whoever_sends_first(node, minutes):
    run = finished(live_log(fleet("abc"), {node: wrong(minutes)}))
    assert alerts(run) == alerts(calm("abc"))
    (lost,) = [each for each in run.incidents() if each.cause == "Xid 79"]
    assert minute_of(lost.opened_at) == pytest.approx(15, abs=0.25)
    # An error of under two minutes is made up by slowing the time, which the ledger counts by.
    assert booked_minutes(run.ledger()).total() == pytest.approx(
        3 * MINUTES, abs=3 if abs(minutes) < 2 else 0.5
    )
    assert not run.pipeline.dropped


def test_a_clock_that_drifts_ahead_leaves_no_sample_late():
    run = finished(live_log(fleet("abc"), {"b": lambda minute: minute / 10}))
    assert (alerts(run), run.pipeline.dropped) == (alerts(calm("abc")), {})
    assert abs(run.pipeline.clock.now_ms - at_minute(MINUTES)) < 15_000


def test_a_stray_message_from_the_future_is_taken_at_once_and_moves_no_time():
    log = live_log(fleet("a"))
    log.insert(40, Record(at_minute(59), Message(1, "stray", 0, 0, Xid("z", "xid", 79, pci(0)))))
    run = finished(log)
    assert own_part(run, "a") == own_part(calm("a"), "a")
    assert ("xid", "z") in alerts(run)


def test_what_a_node_spooled_before_it_booted_on_a_wrong_clock_moves_no_time():
    log = live_log(fleet("ab"))
    cut = next(n for n, each in enumerate(log) if each.time_ms >= at_minute(4))
    last = next(each for each in reversed(log[:cut]) if each.message.event.node == "b")
    left = replace(last.message, seq=last.message.seq + 1, age_ms=5 * HOUR_MS, event=Status("b", ()))
    others = [each for each in log[cut:] if each.message.event.node == "a"]
    run = finished([*log[:cut], Record(last.time_ms + 5 * HOUR_MS, left), *others])
    assert own_part(run, "a") == own_part(calm("ab"), "a")


def test_the_wrong_clock_of_a_pair_does_not_win_while_the_other_node_is_down():
    run = finished(live_log([slow_node("a").silent(3, 9), slow_node("b")], {"b": wrong(300)}))
    assert abs(run.pipeline.clock.now_ms - at_minute(MINUTES)) < 5_000


@pytest.mark.parametrize("reboots", [(), (65,)], ids=["network", "power"])
@pytest.mark.parametrize("names", ["a", "ab", "abc"])
def test_an_outage_of_the_whole_cluster_is_a_real_gap(names, reboots):
    scenarios = [Scenario(75, node=name).held_by(f"{name}-1").silent(5, 65) for name in names]
    run = finished(live_log([scenarios[0].xid(66, 79), *scenarios[1:]], reboots=reboots))
    (lost,) = [each for each in run.incidents() if each.alerted_at]
    assert minute_of(lost.opened_at) == 66
    minutes = booked_minutes(run.ledger(), lambda delta: delta.state)
    assert minutes.total() == pytest.approx(75 * len(names))
    assert minutes["unmeasured"] == pytest.approx(60 * len(names), abs=0.5)


def test_the_only_node_that_is_back_from_a_power_cut_sets_the_time():
    scenarios = [slow_node("a", 75).silent(5, 65), slow_node("b", 5)]
    run = finished(live_log(scenarios, reboots=[65]))
    assert run.pipeline.clock.now_ms == at_minute(75)
    assert booked_minutes(run.ledger())["a"] == pytest.approx(75)


def test_a_recording_keeps_every_time_that_it_has():
    lines = Scenario(1, node="b").xid(300, 79).xid(3000, 48)
    clock, log = LogClock(), records(Scenario(600, every_s=600).silent(100, 200), lines)
    assert [clock.correct(record, by_broker=False) for record in log] == log


@pytest.mark.parametrize("reboots", [(), (3,)], ids=["while running", "at boot"])
@pytest.mark.parametrize(("names", "by_broker"), [("a", False), ("a", True), ("abc", True)])
def test_time_follows_a_clock_that_was_five_hours_ahead_and_is_booked_once(names, by_broker, reboots):
    scenarios = [slow_node(name).xid(5, 31, 2) for name in names]
    log = live_log(scenarios, dict.fromkeys(names, wrong(300, 3, 6)), reboots=reboots)
    run = finished(log, by_broker)
    assert {("throttling", name) for name in names} <= set(alerts(run))
    assert max(minute_of(each.updated_at) for each in run.incidents()) <= MINUTES + 1
    assert booked_minutes(run.ledger()).total() == pytest.approx(MINUTES * len(names), abs=0.2 * len(names))
    assert min(delta.gpu_ms for delta in run.ledger()) >= 0
    assert not run.pipeline.dropped


@pytest.mark.parametrize("seed", range(3))
def test_commits_and_restarts_change_nothing_while_clocks_step(seed, one_database):
    errors = {"a": wrong(300, 3, 9), "b": wrong(300, 3, 9), "c": wrong(-7)}
    log, chance = live_log(fleet("abc"), errors, reboots=[3]), random.Random(seed)
    store = SqlStore(one_database, Prices(PriceSettings()))
    runner, cuts = ClusterRunner("test", store, DetectionSettings()), set(chance.sample(range(len(log)), 14))
    while (offset := runner.read_from) < len(log):
        runner.feed(offset, log[offset].time_ms, encode_message(log[offset].message))
        if offset in cuts:
            cuts.remove(offset)
            runner.commit(checkpoint=chance.random() < 0.3, changes_only=chance.random() < 0.3)
            if chance.random() < 0.7:
                runner = ClusterRunner("test", store, DetectionSettings())
    runner.commit(checkpoint=True)
    undisturbed = finished(log)
    assert stored_incidents(one_database) == undisturbed.incidents()
    assert stored_ledger(one_database) == list(undisturbed.ledger())
    steps_ms = {start_ms for _, _, start_ms, _ in stored_history(one_database)}
    assert at_minute(MINUTES) - 10 * MINUTE_MS in steps_ms
