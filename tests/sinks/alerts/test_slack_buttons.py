"""Slack's buttons, pressed over real WebSockets, with the real store and notifier behind them."""

import asyncio
import json
import logging
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest import mock

import pytest

from schemas.clock import to_ms
from schemas.incidents import Severity
from schemas.nodes import NodeObserved, Observation, ObservedFault
from schemas.store import StoreUnavailableError
from sinks.alerts.silences import end_silence, find_silences
from sinks.alerts.transaction import alert_transaction
from sinks.database.action_log import find_entries
from sinks.incidents.handling import handle
from sinks.incidents.lessons import find_lessons
from sinks.incidents.search import find_incident
from sinks.nodes.following import write_observed
from sinks.nodes.records import node_history
from tests.support.alerting import channel, route
from tests.support.commands import refusal, run, service
from tests.support.receivers import BOT_TOKEN, ROUTING_KEY
from tests.support.slack_socket import APP_TOKEN, buttons, slack_app, until
from warpvane.control.notices import close_notices, open_notices, status_of
from warpvane.services.alerting import make_routes, open_notifier
from warpvane.services.slack_buttons import answering_buttons
from warpvane.settings.all import load_settings

IDLE = {"kind": "idle_holding", "blame": "application", "team": "vision", "evidence": ()}
ALL = ["Acknowledge", "Snooze", "Not a problem"]


@pytest.fixture
def server():
    with slack_app() as made:
        yield made


@pytest.fixture
def app(server):
    return server.judge


def bot(server, name="platform", **more):
    keys = {"token": BOT_TOKEN, "app_token": APP_TOKEN, "channel": f"#{name}"} | more
    return channel(name, "slack_bot", server.url, **keys)


@contextmanager
def listening(fleet):
    """What one `notify` process runs beside its notifier."""
    stop, settings = threading.Event(), load_settings(Path("warpvane.toml"), {}, {})

    async def listen():
        routes = make_routes(settings.notify)
        async with open_notifier(fleet.database, routes), answering_buttons(fleet.database, routes, settings):
            await asyncio.to_thread(stop.wait)

    thread = threading.Thread(target=asyncio.run, args=(listen(),))
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def start(fleet, app):
    with ExitStack() as stack:

        def begin(*tables, processes=1, **settings):
            fleet.configure(*tables, **settings)
            for _ in range(processes):
                stack.enter_context(listening(fleet))
            until(lambda: len(app.sockets) == processes)

        yield begin


def newest(fleet, app):
    fleet.tick(1)
    return list(app.messages.values())[-1]


def audit(fleet):
    return [(each.by, each.action, each.outcome) for each in find_entries(fleet.database, {}, 0, 99)[0][::-1]]


def test_each_button_acts_and_the_message_then_says_who_pressed_it(fleet, server, app, start):
    start(bot(server))
    id = fleet.open("notebook", **IDLE)
    assert buttons(newest(fleet, app)) == ALL
    assert "for 4 h" in app.press(newest(fleet, app), "Snooze", user="bo")
    assert "Snoozed by bo (Slack UBO)" in json.dumps(newest(fleet, app))
    assert "silenced already" in app.press(newest(fleet, app), "Snooze", user="bo")
    app.press(newest(fleet, app), "Acknowledge")
    assert "Acknowledged by ann (Slack UANN)" in json.dumps(newest(fleet, app))
    assert buttons(newest(fleet, app)) == ALL[1:]
    assert "stays quiet until" in app.press(newest(fleet, app), "Not a problem", user="cy")
    assert "false positive by cy (Slack UCY)" in json.dumps(newest(fleet, app))
    assert buttons(newest(fleet, app)) == []
    assert [each.created_by for each in find_lessons(fleet.database)] == ["cy (Slack UCY)"]
    assert [(by[:3].strip(), *rest) for by, *rest in audit(fleet)] == [
        ("bo", "snoozed", "done"),
        ("bo", "snoozed", "refused"),
        ("ann", "acknowledged", "done"),
        ("cy", "false_positive", "done"),
    ]
    timeline = " ".join(fleet.command("incidents", "explain", id).split())
    assert all(each in timeline for each in ("started by bo", "acknowledged by ann", "positive by cy"))


def test_an_owner_presses_each_button_in_a_direct_message(fleet, server, app, start):
    def press(label):
        answer = app.press(*app.direct.values(), label, user="ada", channel="D00000000")
        fleet.tick(1)
        (edited,) = app.direct.values()
        return answer, json.dumps(edited), buttons(edited)

    app.add_member("ada@example.com")
    start(bot(server, email_domains="example.com", operators=["UANN"]), route("owner"))
    fleet.open("notebook", **IDLE, user="ada")
    fleet.tick()
    for label, said, left in (
        ("Snooze", "Snoozed by ada", ALL),
        ("Acknowledge", "Acknowledged by ada", ALL[1:]),
        ("Not a problem", "false positive by ada", []),
    ):
        answer, shown, offered = press(label)
        assert (said in answer, said in shown, "Your job" in shown, offered) == (True, True, True, left)
    assert "ml/notebook (user ada)" in fleet.command("lessons")
    assert not app.messages

    fleet.open("eval", **IDLE, user="unknown")
    assert "Acknowledged by bo" in app.press(newest(fleet, app), "Acknowledge", user="bo")
    fleet.open("train", user="ada", evidence=())
    assert buttons(newest(fleet, app)) == ALL
    assert [buttons(each) for each in app.direct.values()] == [[], []]


def test_not_a_problem_puts_a_failed_node_back_in_service(fleet, server, app, start):
    start(bot(server))
    id = fleet.open_fault("xid")
    fault = ObservedFault(id, "xid", is_critical=True, summary="A GPU has failed.")
    observed = NodeObserved("gpu-7", to_ms(fleet.now), Observation(faults=(fault,)))
    with fleet.database.transaction() as connection:
        write_observed(fleet.database, connection, "prod", [observed], True)
    app.press(newest(fleet, app), "Not a problem")
    before, after = node_history(fleet.database, "prod", "gpu-7")
    assert (before.state, after.state, after.by) == ("failed", "in_service", "ann (Slack UANN)")


def test_a_repairs_notice_says_what_became_of_the_node_and_can_be_called_off(
    fleet, server, app, start, pagerduty
):
    def announce(id, cause):
        about = {"kind": "repair", "subject": id, "cause": cause, "nodes": ("gpu-7",)}
        with alert_transaction(fleet.database) as transaction:
            open_notices(transaction, "prod", {id: about | {"summary": "It is out.", "action": "Wait."}})
        return newest(fleet, app)

    start(bot(server), channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY))
    message = announce("aa01", "drain blocked")
    assert "Warning: gpu-7 can't be drained for repair (prod)" in message["text"]
    assert pagerduty.judge.pages[0]["payload"]["summary"] == (
        "gpu-7 can't be drained for repair (prod): It is out. Wait. [aa01]"
    )
    assert buttons(message) == [*ALL[:2], "Call off"]
    app.press(message, "Call off")
    assert "by ann" in status_of(fleet.database, {"aa01"}).veto
    announce("aa02", "taken out")
    with alert_transaction(fleet.database) as transaction:
        close_notices(transaction, ["aa02"], "withdrawn", "It is left to people.", "Uncordon it.")
    ended = newest(fleet, app)["text"]
    assert ended.endswith("Called off: repair of gpu-7 (prod). It is left to people. Uncordon it.")
    assert set(pagerduty.judge.alerts.values()) == {"resolved"}


def test_there_are_no_buttons_without_an_app_token_and_no_connection_in_shadow_mode(fleet, server, app):
    fleet.configure(bot(server, app_token=""))
    fleet.open("notebook", **IDLE)
    assert buttons(newest(fleet, app)) == []
    fleet.configure(bot(server), shadow=True)
    with mock.patch("sinks.alerts.slack_socket.listen") as listen, listening(fleet):
        pass
    listen.assert_not_called()


def test_a_repeat_changes_nothing_in_any_process_even_after_an_undo(fleet, server, app, start):
    start(bot(server), processes=2)
    id = fleet.open("notebook", **IDLE)
    snooze, mark = (app.payload(newest(fleet, app), label) for label in ALL[1:])
    app.send(snooze)
    end_silence(fleet.database, 1, "bo")
    app.send(snooze, retry=1)
    app.send(mark)
    handle(fleet.database, [id], "false_positive_undone", "bo", "")
    before = find_incident(fleet.database, id)
    app.send(mark, retry=1)
    app.send(mark, retry=2)
    assert find_incident(fleet.database, id) == before
    assert (find_silences(fleet.database), find_lessons(fleet.database), len(audit(fleet))) == ([], [], 2)


def test_a_button_that_we_did_not_sign_changes_nothing(fleet, server, app, start):
    start(bot(server))
    other = fleet.open_fault("xid")
    fleet.tick()
    id = fleet.open("notebook", **IDLE)
    ours = app.payload(newest(fleet, app), "Acknowledge")
    (action,) = ours["actions"]
    for ticket in (action["block_id"].replace(id, other), "", "a b c d e", action["block_id"][:-1] + "é"):
        assert "Nothing was done" in app.answer_to(ours | {"actions": [action | {"block_id": ticket}]})
    for odd in ({}, ours | {"actions": []}, ours | {"actions": [action | {"action_id": "resolved"}]}):
        app.send(odd)
    assert [find_incident(fleet.database, each).handling for each in (id, other)] == [None, None]


def test_a_button_on_an_old_message_does_not_cover_a_later_fault(fleet, server, app, start):
    start(bot(server))
    id = fleet.open_fault("xid")
    old = newest(fleet, app)
    fleet.skip(3600)
    fleet.add_faults("xid", fleet.fault(index=5))
    assert all("since you saw it" in app.press(old, label) for label in ALL)
    assert (find_incident(fleet.database, id).handling, find_silences(fleet.database)) == (None, [])
    assert "Nothing is learned" in app.press(newest(fleet, app), "Not a problem")

    fleet.open("notebook", **IDLE)
    old = newest(fleet, app)
    fleet.resolve("notebook")
    assert buttons(newest(fleet, app)) == ["Not a problem"]
    fleet.reopen("notebook")
    assert "since you saw it" in app.press(old, "Acknowledge")


def test_a_snoozed_warning_is_sent_when_it_becomes_critical(fleet, server, app, start):
    start(bot(server))
    fleet.open("notebook", **IDLE)
    app.press(newest(fleet, app), "Snooze")
    fleet.change("notebook", severity=Severity.CRITICAL)
    fleet.tick(1)
    assert [each["text"][:6] for each in app.replies] == ["Update"]


def test_only_the_platforms_operators_can_act_on_a_hardware_fault(fleet, server, app, start):
    start(
        bot(server, operators=["UANN"]),
        bot(server, "vision", teams="vision"),
        bot(server, "routed"),
        route(["platform", "owner", "routed"], team="vision"),
    )
    id = fleet.open_fault("xid", fleet.fault(team="vision", workload="train"))
    fleet.tick()
    shown = {each["channel"]: each for each in app.messages.values()}
    assert {name: buttons(each) for name, each in shown.items()} == {
        "#platform": ALL,
        "#vision": [],
        "#routed": [],
    }
    for label in ALL:
        for who in ({"user": "bo"}, {"channel": "D0123456789"}):
            assert "Only the platform's operators" in app.press(shown["#platform"], label, **who)
    assert (find_incident(fleet.database, id).revision, find_silences(fleet.database)) == (1, [])
    assert "Acknowledged by ann" in app.press(shown["#platform"], "Acknowledge")
    fleet.open("notebook", **IDLE)
    assert "Acknowledged by bo" in app.press(
        newest(fleet, app), "Acknowledge", user="bo", channel="D0123456789"
    )


def test_a_summarys_button_covers_its_members_as_they_were(fleet, server, app, start):
    start(bot(server), route("platform", group_by="team"))
    fleet.open("a", "b", "c", **IDLE)
    fleet.settle()
    ((ts, summary),) = app.messages.items()
    assert buttons(summary) == ALL[:2]
    fleet.change("c", severity=Severity.CRITICAL)
    fleet.settle()
    assert "2 of 3 incidents" in app.press(summary, "Acknowledge")
    fleet.tick(1)
    assert "Acknowledged by ann" in json.dumps(app.messages[ts])
    handled = [bool(find_incident(fleet.database, each.id).handling) for each in fleet.incidents.values()]
    assert handled == [True, True, False]


def test_it_reconnects_with_a_new_url_and_logs_no_secret(fleet, server, app, start, caplog, monkeypatch):
    monkeypatch.setattr("sinks.alerts.slack_socket._MAX_BACKOFF_S", 0)
    caplog.set_level(logging.DEBUG)
    # The commands quieten these, whose lines have the Web API's URL.
    for library in ("httpx", "httpcore"):
        caplog.set_level(logging.ERROR, library)
    caplog.handler.setLevel(logging.DEBUG)
    server.script = [(200, {}, '{"ok": false, "error": "invalid_auth"}'), (429, {"retry-after": "0"}, "")]
    app.refuses_handshakes = 1
    start(bot(server), timeout_s=1)
    for count, ending in enumerate((app.ask_to_reconnect, app.drop), app.connections + 1):
        ending()
        until(lambda count=count: app.connections >= count and len(app.sockets) == 1)
    fleet.open("notebook", **IDLE)
    assert "Acknowledged" in app.press(newest(fleet, app), "Acknowledge")
    assert "buttons don't work just now: invalid_auth" in caplog.text
    assert "s3cr3t" not in caplog.text


def test_a_press_that_was_not_stored_is_not_confirmed_and_its_retry_counts(fleet, server, app, start):
    start(bot(server))
    id = fleet.open("notebook", **IDLE)
    payload = app.payload(newest(fleet, app), "Acknowledge")
    with mock.patch("sinks.alerts.slack_presses.carry_out", side_effect=StoreUnavailableError("it is away")):
        app.deliver(payload)
        assert "try again" in until(lambda: app.told)[0]["text"]
    assert app.confirmed == []
    app.send(payload, retry=1)
    assert find_incident(fleet.database, id).handling.by == "ann (Slack UANN)"


def test_doctor_tries_the_app_token_without_taking_presses(server, app, write):
    tables = (
        bot(server),
        bot(server, "revoked", app_token="xapp-1-old"),
        bot(server, "mixed", app_token=BOT_TOKEN),
    )
    done = run("doctor", "channels", "--json", "--config", write("".join(tables), "w.toml"))
    found = {each["check"]: each["status"] for each in json.loads(done.stdout)["checks"]}
    assert (found["platform buttons"], found["revoked buttons"], found["mixed"]) == ("ok", "failed", "failed")
    assert all(text in done.stdout for text in ("invalid_auth", "connections:write", "begins with xapp-"))
    assert (app.connections, "s3cr3t" in done.stdout + done.stderr) == (0, False)


def test_operators_are_member_ids(server, write):
    settings = write(bot(server, operators=["@ann"]), "w.toml")
    assert "Slack member ids" in refusal("notify", "--test", "--config", settings)


def test_watch_takes_presses_on_sqlite(node, server, app, write, tmp_path):
    flags = "watch", "--no-dashboard", "--config", write(bot(server), "w.toml")
    with service(log := tmp_path / "watch.log", *flags) as process:
        until(lambda: app.sockets)
        node.log("NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.")
        (message,) = until(lambda: list(app.messages.values()))
        app.press(message, "Acknowledge")
        until(lambda: "Acknowledged by ann" in json.dumps(list(app.messages.values())))
        process.terminate()
        assert process.wait() == 0
    assert not any(text in log.read_text() for text in ("s3cr3t", "Traceback", "Unclosed"))
