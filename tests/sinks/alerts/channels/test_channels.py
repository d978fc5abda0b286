"""What each kind of channel is sent. Alertmanager is real; Slack and PagerDuty are stand-ins."""

import base64
import io
import json
import re
import time

import httpx
import pytest
from PIL import Image
from standardwebhooks import Webhook, WebhookVerificationError

from schemas.incidents import Severity
from sinks.database import tables
from tests.support import services
from tests.support.alerting import channel, route
from tests.support.commands import run, spawn
from tests.support.database_check import rows
from tests.support.receivers import BOT_TOKEN, ROUTING_KEY

LINKS = {"incident_url": "https://gpus.example/incidents/{id}", "detectors_url": "https://wiki.example/gpus"}
KEYS = ["whsec_" + base64.b64encode(bytes([number]) * 32).decode() for number in range(3)]


def bot(slack_api, **more):
    return channel("bot", "slack_bot", slack_api.url, **{"token": BOT_TOKEN, "channel": "#gpus"} | more)


def test_a_message_says_what_where_whose_what_it_costs_and_what_to_run(fleet, slack, slack_api, pagerduty):
    pager = channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY)
    fleet.configure(bot(slack_api), pager, slack_webhook_url=slack.url, **LINKS)
    id = fleet.open("train", team="vision")
    fleet.tick()
    for message in (*slack.received, *slack_api.judge.messages.values(), *pagerduty.received):
        for expected in (
            *("21% below its peers", "prod", "gpu-7", "3 (GPU-abc)", "ml/train", "vision", "8 GPUs"),
            *("$13.76 an hour", "nvidia-smi -i 3 --reset-gpu-clocks"),
            *(f"https://gpus.example/incidents/{id}", "https://wiki.example/gpus#throttling"),
        ):
            assert expected in json.dumps(message)
    assert len(slack.received) == len(slack_api.judge.messages) == len(pagerduty.received) == 1


@pytest.mark.parametrize(
    ("kind", "action", "first_command", "expected"),
    [
        ("xid", "Reset it (`nvidia-smi -r -i 3`).", "dmesg", "On gpu-7: dmesg"),
        ("idle_holding", "Ask its owner.", "nvidia-smi{gpus} -q {a}", "On gpu-7: nvidia-smi -i 3 -q {a}"),
        ("node_silent", "Look at it.", "warpvane status", "warpvane status"),
        ("crash_loop", "Read `kubectl logs --previous`.", "", "warpvane incidents explain "),
    ],
)
def test_the_next_command_can_be_pasted(fleet, pagerduty, kind, action, first_command, expected):
    fleet.configure(channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY))
    fleet.open("a", kind=kind, action=action, first_command=first_command)
    fleet.tick()
    assert pagerduty.received[0]["payload"]["custom_details"]["Next"].startswith(expected)


def test_a_route_can_name_its_own_runbook(fleet, webhook):
    fleet.configure(route("platform", runbook_url="https://wiki.example/{kind}"), webhook_url=webhook.url)
    fleet.open("a")
    fleet.tick()
    assert webhook.received[0]["docsurl"] == "https://wiki.example/throttling"


def test_the_standard_library_verifies_our_signature_through_a_rotation(fleet, webhook, write):
    file = write(f"\ufeff{KEYS[0]}\r\n", "secret")
    fleet.configure(channel("hook", "webhook", webhook.url, secret_file=str(file)))
    fleet.open("caf\N{LATIN SMALL LETTER E WITH ACUTE}")
    fleet.tick()
    file.write_text(f"{KEYS[0]} {KEYS[1]}\n")
    fleet.open("b")
    fleet.tick()
    for request, keys in zip(webhook.requests, (KEYS[:1], KEYS[:2]), strict=True):
        assert request.headers["content-type"] == "application/cloudevents+json"
        for key in keys:
            assert (
                Webhook(key).verify(request.raw, dict(request.headers))["id"] == request.headers["webhook-id"]
            )
        with pytest.raises(WebhookVerificationError):
            Webhook(KEYS[2]).verify(request.raw, dict(request.headers))


def test_a_bot_keeps_one_message_with_a_thread_and_a_chart(fleet, slack_api):
    fleet.configure(bot(slack_api))
    slack, id = slack_api.judge, fleet.open("a")
    fleet.tick()
    fleet.change("a", summary="It is now 25% below.")
    fleet.tick()
    ((ts, message),) = slack.messages.items()
    assert ("25% below" in message["text"], slack.replies) == (True, [])

    fleet.configure(bot(slack_api))
    fleet.change("a", severity=Severity.CRITICAL)
    fleet.command("incidents", "ack", id, "--by", "ana")
    fleet.resolve("a")
    fleet.tick()
    assert list(slack.messages) == [ts]
    assert "Recovered: throttling on gpu-7 (prod)" in slack.messages[ts]["text"]
    assert [(each["thread_ts"], each["reply_broadcast"]) for each in slack.replies] == [
        (ts, True),
        (ts, False),
        (ts, False),
    ]
    assert "Acknowledged by ana" in slack.replies[1]["text"]
    ((thread, png),) = slack.files
    assert thread == ts
    assert len(Image.open(io.BytesIO(png)).getcolors(10_000)) > 10


def test_a_bot_gets_past_ok_false_a_deleted_message_and_a_missing_scope(fleet, slack_api, caplog):
    fleet.configure(bot(slack_api))
    slack = slack_api.judge
    slack.scopes.remove("files")
    slack_api.script += [(200, {}, '{"ok": false, "error": "internal_error"}'), (200, {}, "<html>")]
    fleet.open("a")
    fleet.settle()
    assert (len(slack.messages), slack.files) == (1, [])
    assert "missing_scope" in caplog.text
    slack.messages.clear()
    fleet.change("a", severity=Severity.CRITICAL)
    fleet.tick()
    assert ["Critical" in each["text"] for each in slack.messages.values()] == [True]
    assert {row.state for row in rows(fleet.database, tables.deliveries)} == {"sent"}


def test_a_refusal_is_reported_to_the_other_channels_and_the_alert_is_offered_again(
    fleet, slack_api, webhook
):
    fleet.configure(bot(slack_api, token="xoxb-revoked"), webhook_url=webhook.url)
    fleet.open("a")
    fleet.settle()
    assert len(slack_api.attempts) == 1
    assert "Channel bot refused a message for good (invalid_auth)" in webhook.received[1]["data"]["summary"]
    assert re.search(r"Failing +bot: .*\(invalid_auth\), 1 refused", fleet.command("status"))
    fleet.configure(bot(slack_api), webhook_url=webhook.url)
    fleet.tick(14_400)
    fleet.settle()
    assert len(slack_api.judge.messages) == 1
    assert (webhook.received[-1]["data"]["kind"], webhook.received[-1]["data"]["resolution"]) == (
        "channel_failing",
        "recovered",
    )


@pytest.mark.parametrize(
    "name",
    ["<!channel>", "<https://x.example|*a*> `@here` &_~" * 150, "&" * 5_000],
    ids=["ping", "markup", "amp"],
)
def test_foreign_text_stays_text_inside_slacks_limits(fleet, slack, slack_api, name):
    fleet.configure(bot(slack_api), slack_webhook_url=slack.url, storm_alerts=3)
    foreign = {
        "team": name,
        "namespace": name,
        "nodes": (name, name),
        "action": f"Ask {name} to `kill {name}`.",
    }
    id = fleet.open(name, **foreign)
    fleet.command("incidents", "ack", id, "--by", name, "--note", name[:500])
    fleet.tick()
    fleet.open(*(f"{name}{number}" for number in range(12)), **foreign)
    fleet.settle()
    assert {row.state for row in rows(fleet.database, tables.deliveries)} == {"sent", "folded"}
    messages = [*slack.received, *slack_api.judge.messages.values(), *slack_api.judge.replies]
    assert len(messages) == 6
    for message in messages:
        assert "<" not in json.dumps(message)
        assert not re.search("&(?!amp;|lt;|gt;)", json.dumps(message))
        marked_up = [
            each["text"] for each in message["blocks"] if each.get("text", {}).get("type") == "mrkdwn"
        ]
        assert all(
            each["verbatim"] and "*a*" not in re.sub("`[^`]*`", "", each["text"]) for each in marked_up
        )


def test_pagerduty_follows_an_incident_under_one_key(fleet, pagerduty):
    fleet.configure(channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY))
    id = fleet.open("a" * 5_000)
    fleet.tick()
    fleet.tick(50_000)
    fleet.command("incidents", "ack", id)
    fleet.tick()
    assert pagerduty.judge.alerts == {id: "acknowledged"}
    fleet.command("incidents", "resolve", id)
    fleet.tick()
    assert [each["event_action"] for each in pagerduty.received] == ["trigger", "acknowledge", "resolve"]


@pytest.mark.parametrize(("after_s", "between"), [(600, []), (3_600, ["resolve"])])
def test_pagerduty_pages_for_news_long_after_its_last_page(fleet, pagerduty, after_s, between):
    fleet.configure(channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY))
    fleet.open("a")
    fleet.tick()
    fleet.tick(after_s)
    fleet.change("a", blocked_gpus=64)
    fleet.tick()
    assert [each["event_action"] for each in pagerduty.received] == ["trigger", *between, "trigger"]


def test_a_real_alertmanager_shows_it_firing_past_its_time_out_and_a_restart_and_then_resolved(fleet):
    with services.alertmanager(resolve_timeout_s=1) as server:

        def firing():
            found = httpx.get(f"{server.url}/api/v2/alerts").json()
            return [(each["labels"]["incident"], each["labels"]["severity"]) for each in found]

        fleet.configure(channel("am", "alertmanager", server.url, resend_s=1))
        id = fleet.open("a")
        fleet.tick()
        time.sleep(1.5)
        assert firing() == [(id, "warning")]
        server.stop()
        server.start()
        assert firing() == []
        fleet.tick()
        assert firing() == [(id, "warning")]
        # A change moves our clock on, and Alertmanager keeps its own.
        fleet.skip(-6)
        fleet.change("a", severity=Severity.CRITICAL)
        fleet.tick()
        assert firing() == [(id, "critical")]
        fleet.resolve("a")
        fleet.tick()
        assert firing() == []


def test_the_test_tries_each_channel_and_leaves_nothing_open(fleet, slack, slack_api, pagerduty, webhook):
    pager = channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY)
    fleet.configure(
        bot(slack_api, teams="vision"), pager, slack_webhook_url=slack.url, heartbeat_url=webhook.url
    )
    slack.script.append((404, {}, "no_service"))
    done = spawn("notify", "--test", expect=1)
    assert [line.split(maxsplit=2) for line in done.stdout.splitlines()] == [
        ["ok", "bot", "slack_bot, for team vision"],
        ["ok", "pager", "pagerduty, for the platform"],
        ["FAILED", "slack", "slack, for the platform: HTTP 404 no_service"],
        ["ok", "heartbeat", "pinged while notify works"],
    ]
    assert "s3cr3t" not in done.stdout + done.stderr
    assert (list(pagerduty.judge.alerts.values()), len(slack_api.judge.files)) == (["resolved"], 1)


def test_the_demo_alerts_only_where_its_flags_say(fleet, webhook, pagerduty, monkeypatch):
    fleet.configure(channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY))
    done = run("demo", "--seconds", 0, "--webhook", webhook.url)
    assert f"Sent {len(webhook.received)} messages to webhook." in done.stdout
    assert len({event["data"]["kind"] for event in webhook.received}) >= 4
    assert pagerduty.attempts == []
