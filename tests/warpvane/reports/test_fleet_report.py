"""`warpvane report`: its figures, its forms, and its weekly message."""

import json
from datetime import timedelta
from decimal import Decimal

import pytest

from schemas.clock import DAY_MS, HOUR_MS, to_datetime, to_ms
from schemas.goodput import RunTime
from schemas.incidents import REPAIR_ACTOR
from schemas.ledger import Account, LedgerDelta
from sinks.alerts.weekly import WeeklyReports, last_week
from sinks.database import tables
from sinks.incidents.handling import handle
from sinks.settings import WEEKDAYS, NotifySettings
from tests.support.alerting import channel
from tests.support.commands import refusal, run, run_json
from tests.support.dashboard_fleet import END_MS, SCRIPT
from tests.support.failing_fleet import FailingFleet
from warpvane.services.alerting import make_routes
from warpvane.services.demo_past import write_answered
from warpvane.settings.all import Settings

UNTIL_MS = END_MS // DAY_MS * DAY_MS
WEEK = "--until", to_datetime(UNTIL_MS).isoformat()


def book(failing, days_ago, team, until_ms=UNTIL_MS, with_goodput=True, **hours):
    hour_ms, account = until_ms - days_ago * DAY_MS, Account("H100", "ml", "train", team, pool="train")
    for measure, amount in hours.items():
        gpu_ms = int(amount * HOUR_MS)
        if measure in ("busy", "idle"):
            failing.output.ledger.append(LedgerDelta(hour_ms, account, measure, gpu_ms))
        failing.output.run_times += [RunTime(hour_ms, 60, account, "run", measure, gpu_ms)] * with_goodput


def test_a_week_in_every_form(database, database_url, tmp_path):
    failing, where = FailingFleet(database, nodes=3), (*WEEK, "--database", database_url)
    book(failing, 10, "vision", busy=50, idle=50)
    book(failing, 7, "vision", busy=60, idle=10, waiting=10, hang=10)
    book(failing, 2, SCRIPT, busy=30, slowdown=1 / 7, redone=1 / 7)
    failing.fault("n0", 26, hours=3.1, is_taken_out=True, lost_gpu_hours={"H100": 5})
    # Half of it is before the week.
    failing.fault("n1", (UNTIL_MS - END_MS) / DAY_MS + 22, hours=48, lost_gpu_hours={"H100": 8})
    failing.fault("n2", 27, resolution="false_positive", lost_gpu_hours={"H100": 99})
    for day in range(5):
        failing.fault("n0", 27 + day / 10, lost_gpu_hours={"H100": 2}, alerted_at=None, blame="application")
    answered = [(failing.fault("n2", 24 + day), minutes) for day, minutes in enumerate((4, 10))]
    for incident, _ in answered:
        del failing.output.incidents[incident.id]
    failing.store()
    write_answered(database, Settings().price_list(), answered)
    found = json.loads(run("report", *where, "--json").stdout, parse_float=Decimal)
    assert (round(found["goodput"], 3), found["previous"]["goodput"]) == (Decimal("0.797"), 0.5)
    assert sum(found["lost_usd_by_cause"].values()) == found["lost_usd"]
    assert round(found["lost_usd"], 2) == Decimal("81.14")
    assert [(each["group"]["team"], round(each["lost_usd"])) for each in found["teams"]] == [
        ("vision", 80),
        (SCRIPT, 1),
    ]
    assert [round(each["lost_usd"]) for each in found["incidents"]] == [20, 16, 8, 8, 8]
    assert (found["response"]["alerts"], found["response"]["to_acknowledge"]["median_s"]) == (4, 420)
    assert (found["repair"]["returned"]["median_s"], found["notes"]) == (3 * 3600, [])
    text = run("report", *where, "--html", tmp_path / "week.html").stdout
    page = (tmp_path / "week.html").read_text()
    for said in (
        "79.7%, up 29.7 points on the 7 days before",
        "$81.14",
        "acknowledged 2 of 4 alerts",
        "$40.00",
    ):
        assert said in text
        assert said in page
    assert page.count("<svg height") == 2
    assert not any(each in page for each in ("<script", "<img", "<link", "http://", "https://"))
    assert "would overwrite" in refusal("report", *where, "--html", __file__)


def test_currencies_stay_apart_and_an_unrecorded_start_is_said(one_database):
    failing = FailingFleet(one_database, nodes=0)
    where = *WEEK, "--database", one_database.url
    empty = run_json("report", *where)
    assert (empty["goodput"], empty["lost_usd"], empty["notes"]) == (None, 0, [])
    assert "goodput is unknown" in run("report", *where, "--html", "empty.html").stdout
    for days_ago in (9, 6):
        book(failing, days_ago, "vision", with_goodput=False, busy=1, idle=99)
    failing.store()
    assert "No goodput is stored for prod" in run_json("report", *where)["notes"][0]
    for currency, days_ago in (("EUR", 4), ("USD", 2)):
        book(failing, days_ago, "vision", busy=10, idle=days_ago)
        failing.fault("n0", 29 - days_ago, lost_gpu_hours={"H100": days_ago})
        failing.store(currency)
    found = run_json("report", *where)
    assert (found["lost_usd"], found["lost_in_other_currencies"], found["previous"]) == (8, {"EUR": 16}, None)
    assert found["other_currencies_by_cause"]["EUR"]["idle"] == 16
    assert [(each["lost_usd"], each["currency"]) for each in found["incidents"]] == [(8, "USD"), (16, "EUR")]
    assert "stored only from 2026-03-14" in found["notes"][0]
    assert run("report", *where).stdout.count("$8.00 and 16.00 EUR") == 3


def test_only_people_acknowledge_and_only_what_was_done_is_reclaimed(fleet):
    slow, repaired = fleet.open("slow", alerted_at=fleet.now), fleet.open("fixed", alerted_at=fleet.now)
    fleet.skip(300)
    handle(fleet.database, [slow], "acknowledged", "ada", "")
    handle(fleet.database, [repaired], "resolved", REPAIR_ACTOR, "")
    work = {"namespace": "ml", "workload": "w", "team": "", "priority": 0, "pods": [], "gpus": 2}
    work["since"] = fleet.now.isoformat()
    eviction = {"kind": "eviction", "waiter": work, "victims": [], "frees_gpus": 2, "currency": "USD"}
    steps = [("a", "warned"), ("a", "evicted"), ("a", "placed"), ("b", "evicted"), ("c", "withdrawn")]
    shared = {"cluster": "prod", "at": fleet.now, "account": "", "summary": ""}
    rows = [
        shared | {"action_id": id, "step": step, "action": eviction | {"id": id, "saves_per_hour": "3.5"}}
        for id, step in steps
    ]
    with fleet.database.transaction() as connection:
        connection.execute(tables.reclaim_log.insert(), rows)
    fleet.skip(1)
    found = run_json("report")
    times = found["response"]["to_acknowledge"]
    assert (times["count"], found["response"]["still_open"]) == (1, 1)
    assert 300 <= times["median_s"] < 600
    done = {"evictions": 2, "freed_gpus": 4, "placed": 1, "idle_per_hour": {"USD": 7}, "cordons": 0}
    assert found["reclaimed"] == done


def test_the_weekly_report_goes_out_once_and_its_names_stay_text(fleet, webhook, slack):
    failing = FailingFleet(fleet.database, nodes=0)
    book(failing, 1, "<!channel> *x*", to_ms(fleet.now) // HOUR_MS * HOUR_MS, busy=3, idle=1)
    failing.store()
    due = fleet.now + timedelta(hours=2)
    settings = {"report_at": f"{WEEKDAYS[due.weekday()]} {due:%H:%M}", "digest_at": f"{due:%H:%M}"}
    settings |= {"report_to": ["leads", "slack"], "slack_webhook_url": slack.url, "quiet_after_s": 0}

    def restart_and_send(seconds):
        fleet.configure(channel("leads", "webhook", webhook.url), **settings)
        fleet.tick(seconds)
        fleet.notifier.reports.send()
        fleet.tick()

    restart_and_send(0)
    assert webhook.received == []
    fleet.skip(3 * 3600)
    reports = fleet.notifier.reports
    write = reports._write

    def write_while_another_process_does(since, until):
        WeeklyReports(fleet.database, fleet.notifier._routes, write).send()
        return write(since, until)

    reports._write = write_while_another_process_does
    reports.send()
    # It is neither too late an hour on, nor dropped for the digest.
    restart_and_send(3600)
    (event,), (message,) = webhook.received, slack.received
    assert (event["type"], event["data"]["goodput"], event["data"]["wasted_usd"]) == (
        "warpvane.report",
        0.75,
        4,
    )
    assert "&lt;!channel&gt; *x*: $4.00" in json.dumps(
        [o for o in message["blocks"] if o["type"] == "section"]
    )
    assert "<!channel>" not in json.dumps(message)
    restart_and_send(15 * 86_400)
    assert len(webhook.received) == 2


def test_a_report_that_cannot_be_made_stops_no_alert(fleet, webhook, caplog):
    fleet.configure(webhook_url=webhook.url, report_to="webhook", quiet_after_s=0)
    fleet.tick()
    reports = fleet.notifier.reports
    reports.send()
    fleet.skip(7 * 86_400)
    write, reports._write = reports._write, lambda *_: 1 / 0
    reports.send()
    assert "could not be made" in caplog.text
    reports._write = write
    reports.send()
    fleet.tick()
    assert [each["type"] for each in webhook.received] == ["warpvane.report"]


def test_a_week_follows_the_clocks_and_wrong_settings_are_refused():
    settings = NotifySettings(report_at="Sun 09:00", timezone="Europe/Berlin")
    since, until = last_week(settings, to_datetime(END_MS) + timedelta(days=12))
    assert (f"{until:%m-%d %H}", until - since) == ("03-29 07", timedelta(hours=167))
    with pytest.raises(ValueError, match="Mon 09:00"):
        NotifySettings(report_at="09:00")
    with pytest.raises(Exception, match="report_to must name Slack or webhook channels; there is none"):
        make_routes(NotifySettings(report_to="leads"))
