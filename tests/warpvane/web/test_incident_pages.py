"""Incidents and silences in real Chromium, on a phone's screen, compared with the database."""

import re
from contextlib import closing
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest
from playwright.sync_api import expect

from sinks.alerts.silences import add_silence, end_silence, find_silences
from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.incidents.handling import handle
from sinks.incidents.matching import Matcher
from sinks.incidents.search import find_incident
from tests.support.commands import run
from tests.support.dashboard_fleet import serving
from tests.support.multi_fault_alert import ALERT, OURS, THEIRS, plain, store, store_faults
from tests.support.pages import settle
from warpvane.web.settings import Token, WebSettings

OPERATOR, ALPHA, BETA = (f"{name}-0123456789abcdef0123" for name in ("op", "alpha", "beta"))
ZONE, HOUR = "Asia/Tokyo", timedelta(hours=1)
OFF_SCREEN = """() => [...document.querySelectorAll("td, td *, nav a, .controls > *, form *")]
    .filter((each) => each.getBoundingClientRect().right > innerWidth).map((each) => each.outerHTML)"""


@pytest.fixture
def stored(dashboard_db_url):
    with closing(Database(store_faults(dashboard_db_url))) as opened:
        yield opened


@pytest.fixture
def client(stored, dashboard_db_url, write):
    tokens = (
        Token("alpha", str(write(ALPHA, "a")), project="alpha"),
        Token("beta", str(write(BETA, "b")), "operator", "beta"),
    )
    with serving(dashboard_db_url, web=WebSettings(operator_token=OPERATOR, tokens=tokens)) as served:
        served.headers.update(bearer(OPERATOR))
        yield served


@pytest.fixture
def visit(browser, client):
    with closing(browser.new_page(viewport={"width": 390, "height": 800}, timezone_id=ZONE)) as page:
        errors = []
        page.on("pageerror", lambda error: errors.append(error))

        def go(path, token=OPERATOR):
            page.set_extra_http_headers(bearer(token))
            page.goto(f"{client.base_url}{path}")
            settle(page)
            return page

        yield go
        assert errors == []


def bearer(token):
    return {"authorization": f"Bearer {token}"}


def confirm(page, verb):
    page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).click()


def row_of(page, id):
    return page.locator("tbody tr", has=page.locator(f"a.name[href*='{id}']"))


def silence(database, starts=0 * HOUR, **conditions):
    now = wall_clock() + starts
    return add_silence(database, Matcher(**conditions), now, now + HOUR, "storefront asked", "ana")


def test_nothing_is_off_a_phones_screen(visit, client, stored):
    silence(stored, node="hot-*")
    xid = f"/incidents/{client.xid_on('timed-1')}"
    for path in (xid, f"/incidents/{ALERT}", "/?show=waiting", "/gpus", "/cost", "/audit", "/incidents"):
        page = visit(path)
        expect(page.locator("[data-stacked]").first).to_be_visible()
        assert page.evaluate(OFF_SCREEN) == [], path
        assert page.evaluate("document.documentElement.scrollWidth") == 390, path
    assert min(each.bounding_box()["width"] for each in page.locator(".sentence").all()) > 300
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.get_by_role("columnheader", name="Status")).to_be_visible()


def test_a_long_name_leaves_the_sentence_its_room_and_a_quiet_fleet_its_colours(visit, client, stored):
    store(stored, plain("aa01", nodes=("ip-10-123-234-111." * 5,)))
    client.now_ms += 3_600_000
    page = visit("/incidents")
    page.set_viewport_size({"width": 1280, "height": 800})
    expect(page.get_by_role("columnheader", name="Where")).to_be_visible()
    assert row_of(page, "aa01").locator(".sentence").bounding_box()["width"] > 400
    expect(page.locator(".state")).to_contain_text("Stale")
    expect(page.locator("main > .panel")).to_have_css("filter", "none")


def test_a_name_turns_no_sentence_around(visit, stored):
    store(stored, plain("aa01", summary="GPU 3 on gpu\u202e7 is 12% slow."))
    expect(visit("/incidents/aa01").locator(".statement")).to_have_text("GPU 3 on gpu\ufffd7 is 12% slow.")


def test_a_timeline_links_only_to_an_alert_that_opens(visit, client):
    for token, links in ((OPERATOR, 1), (BETA, 0)):
        step = visit(f"/incidents/{client.xid_on('timed-1')}", token).locator(
            ".timeline p", has_text="Put under"
        )
        expect(step).to_have_count(1)
        expect(step.locator("a")).to_have_count(links)


def test_the_command_counts_an_alert_that_a_silence_matches_in_part(dashboard_db_url):
    said = run("silence", "--node", "timed-1", "--database", dashboard_db_url).stdout
    assert "It matches 0 open alerts in full, and 1 in part." in said


def test_a_runbooks_tables_fit_a_phone(visit):
    page = visit("/docs/detectors#xid")
    assert page.evaluate(OFF_SCREEN) == []
    cells = page.locator("#xid ~ table").first.locator("td").all()
    assert [each.get_attribute("data-label") for each in cells[:4]] == [
        "Severity",
        "Calls for",
        "Ends",
        "Severity",
    ]


def test_the_overview_lists_a_member_whose_alert_the_project_filter_hides(visit):
    for project, token in (("?project=beta", OPERATOR), ("", BETA)):
        panel = visit(f"/{project}", token).get_by_role("region", name="Open incidents")
        expect(panel.locator(f"a[href*='{THEIRS}']")).to_have_count(1)
        expect(panel.locator("header a")).to_contain_text("1 critical, 1 warning")
    expect(visit("/").locator(f".alerts a[href*='{THEIRS}']")).to_have_count(0)


def test_filters_find_members_and_name_their_link(visit, stored):
    store(stored, plain("aa01", kind="hang", caused_by=ALERT, link="symptom", nodes=("hot-3",)))
    page = visit("/incidents")
    expect(row_of(page, ALERT)).to_have_count(1)
    expect(row_of(page, "aa01")).to_have_count(0)
    page.get_by_role("button", name="Filters").click()
    page.get_by_label("Kind").select_option("hang")
    expect(page.locator("tbody a.tag")).to_have_text(["Symptom"])
    page = visit("/incidents?q=sliced-1+throttling")
    expect(row_of(page, THEIRS).locator("a.tag")).to_have_text("Same fault")
    page = visit(f"/incidents/{ALERT}")
    expect(page.get_by_role("region", name="It explains").locator("tbody tr")).to_have_count(1)
    expect(page.get_by_role("region", name="The same fault elsewhere").locator("tbody tr")).to_have_count(2)
    expect(visit(f"/incidents/{OURS}").locator(".verdict")).not_to_contain_text("symptom")


def test_a_second_acknowledgement_is_kept_and_a_false_positive_is_undone(visit, stored):
    page = visit(f"/incidents/{ALERT}")
    page.get_by_role("button", name="Acknowledge").click()
    handle(stored, [ALERT], "acknowledged", "ana", "first")
    page.get_by_label("Note").fill("second")
    confirm(page, "Acknowledge")
    expect(page.locator(".outcome")).to_contain_text("Already acknowledged by ana")
    expect(page.locator(".timeline")).to_contain_text(re.compile("by ana: first.*by operator: second"))

    page.get_by_role("button", name="Resolve").click()
    handle(stored, [ALERT], "false_positive", "ana", "")
    page.get_by_label("Note").fill("too late")
    confirm(page, "Resolve")
    expect(page.get_by_role("alert")).to_contain_text(
        "your note was not saved. Marked a false positive by ana"
    )
    expect(page.get_by_label("Note")).to_have_value("too late")
    confirm(page, "Back")

    page.get_by_role("button", name="Undo false positive").click()
    confirm(page, "Undo false positive")
    expect(page.locator(".timeline li").last).to_contain_text("False positive undone by operator")
    expect(page.locator(".heading .status")).to_have_text("Acknowledged")
    now = find_incident(stored, ALERT)
    assert (now.resolved_at, now.handling.note) == (None, "second")


def test_a_healthy_node_is_silenced_ahead_of_time(visit, stored):
    start = (datetime.now(UTC) + 30 * HOUR).replace(second=0, microsecond=0)
    local_start = f"{start.astimezone(ZoneInfo(ZONE)):%Y-%m-%dT%H:%M}"
    page = visit("/incidents")
    page.get_by_role("button", name="Silence a node").click()
    page.get_by_label("Nodes").fill("hot-33")
    page.get_by_label("Starts").select_option("later")
    page.get_by_label("Start time").fill(local_start)
    page.get_by_role("spinbutton").fill("1.5")
    page.get_by_label("Unit").select_option("days")
    confirm(page, "Silence")
    expect(page.get_by_role("alert")).to_contain_text("There is no node 'hot-33'")
    assert page.evaluate(OFF_SCREEN) == []
    page.get_by_label("Nodes").fill("hot-3")
    confirm(page, "Silence")
    page.get_by_role("link", name="1 silence").click()
    expect(page.get_by_role("region", name="Silences").locator("tbody tr")).to_contain_text("Planned")
    (made,) = find_silences(stored)
    assert made.matcher == Matcher(cluster=("prod",), node=("hot-3",))
    assert (made.starts_at, made.ends_at, made.created_by) == (start, start + 36 * HOUR, "operator")

    page.get_by_role("button", name="Silence a node").click()
    page.get_by_label("Nodes").fill("hot-1, hot-2")
    page.get_by_text("By pool, team or user").click()
    page.get_by_label("Users").fill("ada")
    page.get_by_label("Unit").select_option("until")
    page.get_by_label("End time").fill(local_start)
    confirm(page, "Silence")
    expect(page.get_by_role("region", name="Silences")).to_contain_text("In force node hot-1, hot-2")
    assert (find_silences(stored)[-1].ends_at, find_silences(stored)[-1].matcher.user) == (start, ("ada",))


def test_a_silence_shows_in_lists_and_stays_in_the_timeline(visit, stored, dashboard_db_url):
    page = visit(f"/incidents/{ALERT}")
    page.get_by_role("button", name="Silence").click()
    page.get_by_role("spinbutton").fill("45")
    page.get_by_label("Unit").select_option("minutes")
    page.get_by_label("Note").fill("new fans")
    confirm(page, "Silence")
    expect(page.locator(".heading .status")).to_contain_text("Silenced")
    (made,) = find_silences(stored)
    assert made.ends_at - made.starts_at == timedelta(minutes=45)
    expect(row_of(visit("/incidents"), ALERT)).to_contain_text("Silenced")
    expect(visit("/").locator(f".alerts a[href*='{ALERT}']")).to_contain_text("Silenced")
    covered = visit("/audit").locator(".covered a")
    assert {each.get_attribute("href")[-4:] for each in covered.all()} == {ALERT, OURS, THEIRS}
    assert (
        f"{ALERT} critical throttling, hot-1" in run("silence", "list", "--database", dashboard_db_url).stdout
    )
    assert "silenced until" in run("incidents", "--database", dashboard_db_url).stdout

    end_silence(stored, made.id, "bo")
    silence(stored, 2 * HOUR, node="hot-1")
    page = visit(f"/incidents/{ALERT}")
    expect(page.locator(".timeline")).to_contain_text(
        re.compile("Silence 1 started by operator: new fans.*Silence 1 ended early by bo")
    )
    expect(page.locator(".heading .status")).to_have_text("Open")
    expect(page.locator(".verdict .silence")).to_contain_text(["To be silenced from"])
    silence(stored, node="hot-1")
    expect(row_of(visit("/incidents"), ALERT)).to_contain_text("Partly silenced")


def test_a_project_learns_of_the_silences_that_cover_it_and_no_more(visit, client, stored):
    silence(stored, node=("hot-2", "sliced-1"), cluster=("prod", "hpc"))
    silence(stored, 2 * HOUR, node=("hot-3", "timed-1"))
    silence(stored, node="timed-1")
    silence(stored, node="hot-1", workload="storefront/scanner")
    others = re.compile("storefront|sliced-1|timed-1|hpc|secret")
    page = visit("/audit", ALPHA)
    rows = page.get_by_role("region", name="Silences").locator("tbody tr")
    expect(rows).to_contain_text(["In force node hot-2; cluster prod", "Planned node hot-3"])
    expect(rows).to_have_count(2)
    expect(page.locator("main button")).to_have_count(0)
    expect(visit(f"/incidents/{OURS}", ALPHA).locator(".verdict")).to_contain_text("Silenced until")
    for path in ("/silences", f"/incidents/{OURS}", f"/incidents/{ALERT}", "/incidents"):
        assert not others.search(client.get(f"/api/v1{path}", headers=bearer(ALPHA)).text), path
    assert client.get("/api/v1/incidents?q=secret-job", headers=bearer(ALPHA)).json()["items"] == []

    # Beta's incident is grouped under alpha's alert, which beta can't open.
    end_silence(stored, 1, "ana")
    of_alert = silence(stored, id=ALERT)
    (theirs,) = client.get("/api/v1/incidents?kind=throttling", headers=bearer(BETA)).json()["items"]
    seen = client.get("/api/v1/silences", headers=bearer(BETA)).json()["items"][-1]
    assert theirs["silenced_until"] == seen["ends_at"]
    assert (seen["matcher"], seen["created_by"], seen["may_end"]) == ({"id": [THEIRS]}, "", False)
    assert client.delete(f"/api/v1/silences/{of_alert.id}", headers=bearer(BETA)).status_code == 404
    assert (
        client.post("/api/v1/silences", json={"nodes": ["timed-1"]}, headers=bearer(BETA)).status_code == 403
    )


def test_a_silence_that_would_not_do_what_was_meant_is_refused(client, stored):
    soon = (datetime.now(UTC) + HOUR).isoformat()
    for body, cause in [
        ({"nodes": ["*-1"]}, "choose one"),
        ({"pools": ["nowhere"]}, "there is no pool 'nowhere'"),
        ({"cluster": "hpc"}, "there is no node 'hot-1'"),
        ({"minutes": 5, "ends_at": soon}, "not both"),
        ({"ends_at": "0001-01-01T00:00:00+09:00"}, "must end after it starts"),
        ({"starts_at": "9999-12-31T23:00:00-09:00"}, "must start within"),
        ({"starts_at": "2027-04-22T05:00"}, "timezone"),
    ]:
        answer = client.post("/api/v1/silences", json={"nodes": ["hot-1"]} | body)
        assert answer.is_client_error
        assert cause in answer.text, answer.text
    assert "at least one" in client.post("/api/v1/silences", json={"cluster": "prod"}).text
    assert find_silences(stored) == []
