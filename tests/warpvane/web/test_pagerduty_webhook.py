"""PagerDuty's v3 webhooks, sent to a dashboard that needs a sign-in for everything else."""

import hmac
import json
from datetime import timedelta
from pathlib import Path
from uuid import uuid4

import pytest

from schemas.errors import UserError
from sinks.incidents.handling import handle
from sinks.incidents.search import find_incident
from tests.support.alerting import channel, route
from tests.support.dashboard_fleet import serving
from tests.support.receivers import ROUTING_KEY
from warpvane.settings.all import Settings, load_settings
from warpvane.web.pagerduty import PagerDutyWebhook
from warpvane.web.settings import Grant, ProxySettings, WebSettings

SECRET, OTHER, TOKEN = (f"{name}-0123456789abcdef0123" for name in ("first", "second", "token"))
PERSON = {"id": "PLH1HKV", "summary": "Ann Lee", "type": "user_reference"}
INTEGRATION = {"id": "PQ12345", "summary": "Events API v2", "type": "inbound_integration_reference"}


@pytest.fixture
def client(fleet, pagerduty, postgres_url):
    pager = channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY)
    fleet.configure(pager, route("pager", kind="throttling", group_by="cluster"))
    proxy = ProxySettings("10.0.4.7", grants=(Grant(group="gpu"),))
    web = WebSettings(operator_token=TOKEN, proxy=proxy, pagerduty_secret=f"{OTHER} {SECRET}")
    with serving(postgres_url, web=web, notify=load_settings(Path("warpvane.toml"), {}, {}).notify) as served:
        yield served


def event(fleet, key, title="Something", **more):
    data = {
        "id": "PGR0VU2",
        "type": "incident",
        "status": "acknowledged",
        "incident_key": key,
        "title": title,
    }
    fields = {
        "id": str(uuid4()),
        "event_type": "incident.acknowledged",
        "resource_type": "incident",
        "occurred_at": fleet.now.isoformat().replace("+00:00", "Z"),
        "agent": PERSON,
        "client": None,
        "data": data,
    }
    return json.dumps({"event": fields | more}).encode()


def signature(body, secret=SECRET):
    return f"v1={hmac.new(secret.encode(), body, 'sha256').hexdigest()}"


def post(client, body, header=None):
    headers = {
        "content-type": "application/json",
        "x-pagerduty-signature": signature(body) if header is None else header,
    }
    return client.post("/webhooks/pagerduty", content=body, headers=headers)


def changes(client, body, header=None):
    answer = post(client, body, header)
    assert answer.status_code == 202, answer.text
    return answer.json()["changed"]


def test_an_acknowledgement_carries_back_once_and_covers_no_later_fault(fleet, client, pagerduty):
    id = fleet.open_fault("xid")
    fleet.tick()
    first, late = event(fleet, id), event(fleet, id)
    assert changes(client, first, f"{signature(first, 'rotated out')},v2=abc,{signature(first)}")
    assert find_incident(fleet.database, id).handling.by == "Ann Lee (PagerDuty PLH1HKV)"
    fleet.tick()
    assert not changes(client, event(fleet, id, agent=INTEGRATION))
    assert not changes(client, first)
    fleet.tick()
    assert [each["event_action"] for each in pagerduty.received] == ["trigger", "acknowledge"]

    fleet.skip(1200)
    fleet.add_faults("xid", fleet.fault(index=5))
    # The page for the new fault is yet to be sent.
    assert not changes(client, event(fleet, id))
    fleet.tick()
    assert len(pagerduty.judge.pages) == 2
    assert not any(changes(client, each) for each in (first, late))
    assert find_incident(fleet.database, id).handling is None
    assert changes(client, event(fleet, None, pagerduty.judge.pages[-1]["payload"]["summary"]))

    client.headers["authorization"] = f"Bearer {TOKEN}"
    entries = [(each["by"][:3], each["target"], each["outcome"]) for each in client.items("/audit")]
    assert entries == [("Ann", id, outcome) for outcome in ("done", "refused", "refused", "done")]


def test_a_later_fault_pages_however_late_the_acknowledgement_arrives(fleet, client, pagerduty):
    judge, id = pagerduty.judge, fleet.open_fault("xid")
    fleet.tick()

    def acknowledge():
        judge.acknowledge(id)
        return event(fleet, id)

    def fail(index):
        fleet.skip(1200)
        fleet.add_faults("xid", fleet.fault(index=index))

    def pages():
        fleet.settle()
        assert judge.alerts[id] == "triggered"
        return len(judge.pages)

    # After the update was added to the acknowledged alert.
    late, repeated = acknowledge(), acknowledge()
    fail(4)
    fleet.tick()
    assert not changes(client, late)
    assert pages() == 2
    assert not changes(client, repeated)
    assert pages() == 2
    # In time, but `notify` is away until after the next fault.
    assert changes(client, acknowledge())
    fail(5)
    fleet.skip(1200)
    assert pages() == 3
    # While the next fault is silenced.
    late = acknowledge()
    fleet.command("silence", "--node", "gpu-7", "--for", "1h")
    fail(6)
    assert not changes(client, late)
    fleet.tick()
    assert len(judge.pages) == 3
    fleet.skip(3600)
    assert pages() == 4


def test_what_is_unsigned_odd_or_late_changes_nothing(fleet, client):
    id = fleet.open_fault("xid")
    fleet.tick()
    body = event(fleet, id)
    for header in (
        "",
        "v1=",
        signature(body, "wrong"),
        signature(body + b" "),
        signature(body)[3:],
        b"v1=\xe9",
    ):
        assert post(client, body, header).status_code == 401
    assert post(client, body + b" " * 65_536).status_code == 413
    assert client.get("/api/v1/incidents").status_code == 401
    for odd in (
        b"[",
        b"\xff",
        event(fleet, id, event_type="pagey.ping", data={"message": "Hello"}) + b" " * 50_000,
        event(fleet, id, event_type="incident.unacknowledged"),
        event(fleet, id, agent=None),
        event(fleet, id, occurred_at="yesterday"),
        event(fleet, id, occurred_at=(fleet.now - timedelta(hours=1)).isoformat()),
        *(event(fleet, key) for key in (None, id[:6], "\0", "another tool's")),
    ):
        assert not changes(client, odd)

    handle(fleet.database, [id], "false_positive", "bo", "")
    handle(fleet.database, [id], "false_positive_undone", "bo", "")
    fleet.tick(1)
    assert not changes(client, body)
    fresh = event(fleet, id)
    fleet.skip(13 * 3600)
    assert not changes(client, fresh)
    assert find_incident(fleet.database, id).handling is None


def test_acknowledging_a_summary_acknowledges_its_members(fleet, client, pagerduty):
    fleet.open("a", "b")
    fleet.settle()
    (key,) = pagerduty.judge.alerts
    body = event(fleet, key)
    assert changes(client, body, signature(body, OTHER))
    assert all(find_incident(fleet.database, each.id).handling for each in fleet.incidents.values())


def test_it_is_off_without_a_secret_and_refuses_a_weak_one(dashboard_db_url):
    with serving(dashboard_db_url) as client:
        assert post(client, b"{}", signature(b"{}", "")).status_code == 404
    with pytest.raises(UserError, match=r"web\.pagerduty_secret must be"):
        PagerDutyWebhook(None, Settings(web=WebSettings(pagerduty_secret="changeme")), None)
