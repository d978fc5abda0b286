"""Who is looking and how fresh the page is, in real Chromium."""

import re
from contextlib import closing, contextmanager
from datetime import timedelta
from pathlib import Path

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from schemas.clock import MINUTE_MS, to_datetime
from sinks.alerts.silences import find_silences
from sinks.database.connection import Database
from sinks.ledger.billing import PoolRule
from tests.support import dashboard_fleet
from tests.support.dashboard_fleet import END_MS, binding, node_events, play, serving, steadily
from tests.support.pages import settle
from warpvane.settings.all import Settings
from warpvane.web.server import dashboard
from warpvane.web.settings import Token, WebSettings
from warpvane.web.sign_in_link import SignInLink

TOKEN = "0123456789abcdef01234567"
NOW = to_datetime(END_MS)


@pytest.fixture
def page(browser):
    """In India, whose offset no other zone here shares, and with a clock that only a test moves."""
    with closing(browser.new_context(timezone_id="Asia/Kolkata")) as context:
        opened, errors = context.new_page(), []
        opened.on("pageerror", lambda error: errors.append(error))
        opened.clock.set_fixed_time(NOW)
        yield opened
        assert errors == []


def visit(page, client, path):
    page.goto(f"{client.base_url}{path}")
    settle(page)


@contextmanager
def without_table(url, name):
    def rename(old, new):
        with closing(Database(url)) as database, database.transaction() as connection:
            connection.exec_driver_sql(f"ALTER TABLE {old} RENAME TO {new}")

    rename(name, "gone")
    yield
    rename("gone", name)


def test_the_link_signs_in_once_and_signing_out_ends_it_or_says_that_it_failed(page, dashboard_db_url):
    link, sent, who = SignInLink(), [], page.locator(".who")
    page.on("request", lambda request: sent.append(request.url + request.headers.get("referer", "")))
    with (
        closing(Database(dashboard_db_url)) as database,
        dashboard(database, Settings(), 0, link=link) as address,
    ):
        page.goto(address)
        expect(who).to_have_text("Viewer")
        page.get_by_role("button", name="Sign in").click()
        expect(page.get_by_role("dialog")).to_contain_text(f"cat {link.path}")

        # Pasted into the open tab.
        page.goto(used := link.url)
        expect(who).to_have_text(re.compile(r"\w+ operator"))
        assert page.url == f"{address}/"
        page.goto(f"{address}/incidents?kind=xid")
        page.get_by_role("link", name="Xid", exact=True).first.click()
        with page.expect_popup() as popup:
            page.get_by_role("link", name="Runbook").click()
        expect(popup.value.locator("h2:target")).to_have_text("xid")
        expect(popup.value.locator("h2:target")).to_be_in_viewport()
        page.get_by_role("button", name="Silence").click()
        page.get_by_role("dialog").get_by_role("button", name="Silence").click()
        expect(page.get_by_role("dialog")).to_have_count(0)
        assert [each.created_by for each in find_silences(database)] == [who.locator("b").inner_text()]
        # With the cookie and no key, as whoever serves another port would have it.
        assert page.request.get(f"{address}/api/v1/session").json()["role"] == "viewer"

        with without_table(dashboard_db_url, "ended_sessions"):
            page.get_by_role("button", name="Sign out").click()
            expect(page.get_by_role("dialog")).to_contain_text("failed, so you are still signed in")
        page.keyboard.press("Escape")
        cookies = page.context.cookies()
        page.get_by_role("button", name="Sign out").click()
        expect(who).to_have_text("Viewer")
        page.context.add_cookies(cookies)
        page.goto(used)
        expect(page.get_by_role("dialog")).to_contain_text(re.compile("Not signed in.*has been used", re.S))

        page.get_by_label("Sign-in link").fill(Path(link.path).read_text().strip())
        page.keyboard.press("Enter")
        expect(who).to_contain_text("operator")
        page.goto("about:blank")
    assert not any(used.partition("=")[2] in each for each in sent)


def test_a_project_without_gpus_is_no_healthy_fleet_and_the_header_fits_a_phone(
    page, dashboard_db_url, write, monkeypatch
):
    pools = (*dashboard_fleet.BILLING.pools, PoolRule("trian", project="delta"))
    monkeypatch.setattr(dashboard_fleet, "BILLING", replace(dashboard_fleet.BILLING, pools=pools))
    name = "a-very-long-name-for-whoever-is-on-call@speech.example.com"
    web = WebSettings(tokens=(Token(name, str(write(TOKEN)), project="delta"),))
    with serving(dashboard_db_url, web=web) as client:
        visit(page, client, "/incidents")
        page.get_by_label("Access token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text("no GPUs in project “delta”")
        expect(page.locator(".state")).to_contain_text("No GPUs")
        for width in (1920, 1280, 1000, 700, 390):
            page.set_viewport_size({"width": width, "height": 800})
            for control in page.locator(".top :is(a, button, select)").all():
                expect(control).to_be_in_viewport(ratio=0.99)
        page.locator(".who").click()
        expect(page.get_by_role("dialog")).to_contain_text(
            re.compile(f"Signed in as {name}.*Viewer.*delta.*UTC\\+5:30", re.S)
        )
        page.goto("about:blank")


def test_while_paused_a_click_leaves_old_figures_their_time(page, dashboard_db_url):
    with serving(dashboard_db_url) as client:
        visit(page, client, "/?paused=1")
        fetched, status = page.locator(".fetched"), page.get_by_role("status")
        expect(fetched).to_have_text("19:52:00 UTC+5:30")
        waited = page.get_by_label("Waiting").locator("li .number").all_inner_texts()
        page.clock.set_fixed_time(NOW + timedelta(minutes=30))
        for control in (page.get_by_role("link", name="Partitioned 1"), page.locator("#card-idle")):
            control.click()
            settle(page)
            expect(status).to_contain_text("fetched at 18 Mar, 19:52 UTC+5:30 (30 min ago)")
            expect(fetched).to_have_text("19:52:00 UTC+5:30")
            expect(page.locator(".cards")).to_have_css("filter", "grayscale(1)")
        # The dialog covers the header's warning.
        expect(page.get_by_role("dialog")).to_contain_text("(30 min ago). Refreshing is paused.")
        page.keyboard.press("Escape")
        expect(page.get_by_label("Waiting").locator("li .number")).to_have_text(waited)

        # All of another page is new, and so is the word on which clusters are stale.
        client.now_ms += 30 * MINUTE_MS
        page.get_by_role("link", name="Pools", exact=True).click()
        expect(fetched).to_have_text("20:22:00 UTC+5:30")
        expect(status).to_contain_text("Stale: hpc")
        page.goto("about:blank")


def test_offline_tries_again_and_a_tooltip_follows_the_database(page, dashboard_db_url):
    with serving(dashboard_db_url) as client:
        visit(page, client, "/?cluster=hpc")
        state, refresh = page.locator(".state"), page.get_by_label("Refresh now")
        with without_table(dashboard_db_url, "clusters"):
            refresh.click()
            expect(state).to_contain_text("Offline")
            with page.expect_response("**/overview?*"):
                state.click()
        assert "paused" not in page.url
        refresh.click()
        expect(state).to_contain_text("Live")

        page.locator(".node .unit").first.hover()
        expect(page.get_by_role("tooltip")).to_contain_text("450 W")
        with closing(Database(dashboard_db_url)) as database:
            # The log goes on for four minutes more.
            calmer = node_events("plain-1", "NVIDIA A100", [(20, None), (0, None)], [], "batch")
            play(database, "hpc", steadily([], [calmer], END_MS + 4 * MINUTE_MS, dashboard_fleet.MINUTES + 4))
        # The pointer stays where it is.
        refresh.dispatch_event("click")
        expect(page.get_by_role("tooltip")).to_contain_text("200 W")
        page.goto("about:blank")


def test_a_stale_clusters_work_is_grey_and_its_ages_stop(page, dashboard_db_url):
    with closing(Database(dashboard_db_url)) as database:
        quiet = node_events("old-1", "NVIDIA H100", [(0, 0)], [binding("lab", "left", "old-1", [0])], "batch")
        play(database, "old", steadily([], [quiet], END_MS - 180 * MINUTE_MS))
    with serving(dashboard_db_url) as client:
        visit(page, client, "/pool")
        old, fresh = (page.locator(".work", has_text=name) for name in ("old-1", "pretrain-0"))
        expect(old).to_have_css("filter", "grayscale(1)")
        expect(old).to_contain_text(re.compile(r"Stale.*Idle for 1\d min", re.S))
        expect(fresh).to_have_css("filter", "none")
        visit(page, client, "/gpus")
        expect(page.locator("tbody tr", has_text="Stale")).to_contain_text(["old-1"])
        visit(page, client, "/pool?in=old&name=batch")
        expect(page.locator(".state")).to_contain_text("Stale")
        expect(page.locator(".board")).to_have_css("filter", "grayscale(1)")
        page.goto("about:blank")
