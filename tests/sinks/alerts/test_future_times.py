"""Times that were stored while a clock was ahead hold up no alert."""

import pytest

from tests.support.alerting import DOWN, story
from tests.support.watchdog import received_events, report_lag


@pytest.mark.parametrize("ahead_s", [1_200, 5 * 3_600])
@pytest.mark.parametrize("restarts", [False, True], ids=["running", "restarted"])
def test_a_channel_that_was_paused_on_a_wrong_clock_is_tried_again(fleet, webhook, ahead_s, restarts):
    fleet.configure(webhook_url=webhook.url)
    fleet.tick()
    webhook.outage = DOWN
    fleet.skip(ahead_s)
    fleet.open("during")
    fleet.tick()
    webhook.outage = None
    fleet.skip(-ahead_s)
    if restarts:
        fleet.configure(webhook_url=webhook.url)
    fleet.open("after")
    fleet.tick()
    assert sorted(story(webhook)) == [("opened", "after"), ("opened", "during")]


def test_a_lease_that_was_taken_on_a_wrong_clock_ends(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    fleet.tick(5 * 3_600)
    fleet.open("a")
    fleet.notifier.decide()
    assert fleet.notifier.senders[0].queue.take(lease_s=20)
    fleet.skip(-5 * 3_600)
    fleet.configure(webhook_url=webhook.url)
    fleet.tick()
    assert story(webhook) == []
    fleet.tick(31)
    assert story(webhook) == [("opened", "a")]


def test_a_last_record_from_the_future_does_not_hide_a_dead_worker(fleet, webhook):
    fleet.configure(webhook_url=webhook.url)
    report_lag(fleet, -5 * 3_600, 0)
    for seconds in (0, 301, 61, 0):
        fleet.tick(seconds)
    assert received_events(webhook) == [("opened", "worker_behind", "east")]
