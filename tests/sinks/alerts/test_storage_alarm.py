"""When alerts can't be stored, people hear of it and the heartbeat stops."""

import psycopg

from tests.support.commands import service
from tests.support.receivers import receiver
from tests.support.services import wait_for
from tests.support.watchdog import received_events, report_lag


def test_a_database_that_reads_but_takes_no_alert_is_reported_without_it(
    fleet, postgres_url, webhook, tmp_path
):
    def administer(statement):
        with psycopg.connect(postgres_url, autocommit=True) as connection:
            connection.execute(statement)

    # As on a full disk, the watchdog's own alert about the workers is the first write to fail.
    administer("ALTER TABLE incidents ADD CONSTRAINT no_room CHECK (false)")
    report_lag(fleet, 500, 100)
    with receiver() as monitor:
        fleet.configure(
            webhook_url=webhook.url, behind_after_s=1, heartbeat_url=monitor.url, heartbeat_every_s=1
        )
        with service(log := tmp_path / "notify.log", "notify"):
            wait_for(lambda: webhook.received, log.read_text)
            pings = len(monitor.received)
            wait_for(lambda: log.read_text().count("trying again") >= 2, log.read_text)
            assert len(monitor.received) == pings
            administer("ALTER TABLE incidents DROP CONSTRAINT no_room")
            wait_for(lambda: len(webhook.received) == 3 and len(monitor.received) > pings, log.read_text)
    assert sorted(received_events(webhook)) == [
        ("opened", "evaluation_failing", "(all)"),
        ("opened", "worker_behind", "east"),
        ("resolved", "evaluation_failing", "(all)"),
    ]
    assert "no_room" in webhook.received[0]["data"]["summary"]
