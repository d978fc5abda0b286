"""`notify` rests while nothing happens, and a new alert waits behind no backlog."""

import asyncio
from contextlib import closing, suppress
from datetime import timedelta

import pytest
from sqlalchemy import event, text

from schemas.incidents import Severity
from sinks.alerts import dispatch, notifier
from sinks.alerts.silences import add_silence, end_silence
from sinks.database import outbox_listener
from sinks.database.connection import Database
from sinks.incidents.matching import Matcher
from tests.support import services
from tests.support.alerting import channel, story
from tests.support.database_check import play
from tests.support.scenarios import Scenario, records

XID = records(Scenario(1, 1).xid(0.5, 79))


@pytest.fixture
def no_timed_reviews(monkeypatch):
    monkeypatch.setattr(notifier, "_BUSY_REVIEW_EVERY_S", 3600)


def test_with_nothing_to_do_a_turn_is_one_read(fleet, webhook, no_timed_reviews):
    fleet.configure(*(channel(f"hook{number}", "webhook", webhook.url) for number in range(3)))
    fleet.open("a", "b")
    fleet.tick()
    statements = []
    event.listen(fleet.database._engine, "before_cursor_execute", lambda *given: statements.append(given[2]))
    assert not fleet.notifier.turn()
    assert len(webhook.received) == 6
    assert [each.split()[0] for each in statements] == ["WITH"]


@pytest.mark.parametrize("how", ["runs out", "is ended"])
def test_a_silences_end_waits_for_no_timed_review(fleet, webhook, no_timed_reviews, how):
    fleet.configure(webhook_url=webhook.url)
    period = fleet.now, fleet.now + timedelta(hours=1)
    silence = add_silence(fleet.database, Matcher(node="gpu-7"), *period, "repair", "ana")
    fleet.tick()
    fleet.open("train")
    fleet.turn()
    assert story(webhook) == []
    if how == "is ended":
        end_silence(fleet.database, silence.id, "ana")
    else:
        fleet.skip(3600)
    fleet.turn()
    assert story(webhook) == [("changed", "train")]


def test_a_storms_summary_waits_for_no_timed_review(fleet, webhook, no_timed_reviews):
    fleet.configure(webhook_url=webhook.url, storm_alerts=2)
    fleet.tick()
    fleet.open("a", "b", "c")
    fleet.turn()
    assert story(webhook) == []
    fleet.skip(16)
    fleet.turn()
    assert story(webhook) == [("summary.opened", 3)]


def test_the_worst_alerts_are_routed_ahead_of_a_backlog(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    fleet.tick()
    fleet.open(*(f"note-{number}" for number in range(dispatch.ROUTING_BATCH + 1)), severity=Severity.INFO)
    fleet.open("slow")
    fleet.open("lost", severity=Severity.CRITICAL)
    assert fleet.turn()
    assert story(webhook) == [("opened", "lost")]
    assert fleet.turn()
    assert story(webhook) == [("opened", "lost"), ("opened", "slow")]
    assert [fleet.turn(), fleet.turn()] == [True, False]


def test_a_critical_alert_passes_a_long_queue_but_never_its_own_earlier_messages(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    fleet.open(*"abcdef")
    fleet.change("f", severity=Severity.CRITICAL)
    fleet.open("lost", severity=Severity.CRITICAL)
    fleet.tick()
    assert story(webhook) == [*(("opened", name) for name in ("lost", *"abcdef")), ("changed", "f")]


async def hears_of_an_xid(listening, writing):
    """Returns after the listener has heard of it, and not before."""
    news = asyncio.Event()
    listener = asyncio.create_task(outbox_listener.watch_outbox(listening, news.set))
    # A listener rings once as it starts, and a poller doesn't.
    with suppress(TimeoutError):
        await asyncio.wait_for(news.wait(), 0.5)
    news.clear()
    await asyncio.to_thread(play, writing, XID)
    await asyncio.wait_for(news.wait(), 60)
    listener.cancel()
    await asyncio.wait([listener])
    return listener.cancelled()


def test_the_listener_hears_of_a_new_event(database):
    assert asyncio.run(hears_of_an_xid(database, database))


def test_the_listener_hears_through_pgbouncer_and_leaves_no_session_listening(postgres, postgres_url):
    with services.pgbouncer(postgres.port) as bouncer:
        url = postgres_url.replace(f":{postgres.port}/", f":{bouncer.port}/")
        with closing(Database(url)) as pooled:
            pooled.migrate()
            assert asyncio.run(hears_of_an_xid(pooled, pooled))
            with pooled.transaction(write=False) as connection:
                assert connection.scalars(text("SELECT pg_listening_channels()")).all() == []


def test_the_listener_starts_again_after_losing_its_connection(fleet, monkeypatch):
    monkeypatch.setattr(outbox_listener, "_RETRY_S", 0)
    listeners = "FROM pg_stat_activity WHERE query LIKE 'LISTEN%' AND datname = current_database()"

    async def main():
        rings = asyncio.Queue()
        listener = asyncio.create_task(
            outbox_listener.watch_outbox(fleet.database, lambda: rings.put_nowait(None))
        )
        pids = set()
        while len(pids) < 2:
            await asyncio.wait_for(rings.get(), 60)
            with fleet.database.transaction(write=False) as connection:
                pids.update(connection.scalars(text(f"SELECT pid, pg_terminate_backend(pid) {listeners}")))
        listener.cancel()
        await asyncio.wait([listener])
        return listener.cancelled()

    assert asyncio.run(main())
