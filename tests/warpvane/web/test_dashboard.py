"""The pages in real Chromium. Every test also demands a clean console and no request to another host."""

import re
from contextlib import closing
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from schemas.clock import MINUTE_MS
from sinks.database.connection import Database
from tests.support.dashboard_fleet import END_MS, SCRIPT, gpu_id, node_events, play, serving, steadily
from tests.support.multi_fault_alert import ALERT, BEGAN, store_faults
from tests.support.pages import settle
from tests.support.scenarios import WAITING, Scenario
from tests.support.services import wait_for
from warpvane.web.settings import WebSettings

LISTS = ["/", "/pool", "/incidents", "/nodes", "/gpus", "/cost", "/goodput", "/capacity", "/report", "/audit"]
DIALOGS = [f"/?show={name}" for name in ("allocated", "utilization", "idle", "waiting")]


@pytest.fixture
def served(dashboard_db_url):
    with serving(dashboard_db_url) as client:
        yield client


@pytest.fixture
def visit(browser):
    """Gives the page. A test that expects the browser to complain clears `visit.complaints`."""
    with closing(browser.new_page(viewport={"width": 1280, "height": 800})) as page:
        page.on("console", lambda message: go.complaints.append(message.text))
        page.on("pageerror", lambda error: go.complaints.append(error))
        page.on(
            "request", lambda sent: sent.url.startswith("http://127.0.0.1:") or go.complaints.append(sent.url)
        )

        def go(client, path):
            page.goto(f"{client.base_url}{path}")
            settle(page)
            return page

        go.complaints = []
        yield go
        assert go.complaints == []


def follow(page, path):
    """As a link would, without loading the page anew."""
    page.evaluate(
        "path => { history.pushState(null, '', path); dispatchEvent(new Event('popstate')); }", path
    )
    settle(page)


def cards(page):
    return page.locator(".card .value")


def rows(page):
    return page.get_by_role("dialog").locator("tbody:not(.u-legend *) tr")


def test_the_cards_are_right_and_filters_narrow_everything(served, visit):
    page = visit(served, "/")
    idle = f"3 units, losing ${2 * 4 + 2 / 7:.2f}/h"
    expect(cards(page)).to_have_text(
        ["12 of 19 units", f"{(4 * 80 + 60) // 10}% SM activity", idle, "2 for 15 min on average"]
    )
    expect(page.locator("#card-allocated")).to_contain_text(f"6 free, costing ${8 + 2 / 7 + 0.25 + 2:.2f}/h")
    expect(page.locator(".group.domain .node h4")).to_have_text(["hot-1", "hot-2"])

    page.get_by_label("Cluster", exact=True).select_option("hpc")
    expect(cards(page)).to_contain_text(["1 of 2 units", "35% plain utilisation", "0 units", "0"])
    expect(page.locator(".node h4, .pool h3 a")).to_have_text(["plain-1", "batch"])
    page.go_back()
    page.get_by_label("Project").select_option("beta")
    expect(page.get_by_label("GPUs by how").get_by_role("link")).to_have_text(
        ["All 2", "Full 0", "Partitioned 1", "Time-sliced 1"]
    )
    page.get_by_role("link", name="Partitioned 1").click()
    page.reload()
    expect(page.locator(".node h4")).to_have_text(["sliced-1"])
    page.get_by_role("link", name="GPUs", exact=True).click()
    expect(page.locator("tbody tr .name")).to_have_text(["timed-1 · 0", "sliced-1 · 0"])


def test_slices_are_as_wide_as_their_share_and_tell_all_to_the_keyboard(served, visit):
    page = visit(served, "/?kind=mig")
    slices = page.locator(".node .unit")
    expect(slices).to_have_class([re.compile(state) for state in ("warm", "contended", "idle", "free")])
    widths = [each.bounding_box()["width"] for each in slices.all()]
    assert [each / widths[-1] for each in widths] == pytest.approx([3, 2, 1, 1], rel=0.03)
    slices.first.focus()
    page.keyboard.press("ArrowRight")
    expect(page.get_by_role("tooltip").locator("dd")).to_have_text(
        ["slices", "rank", "storefront", "29%", "99%", "1 GiB", "59 °C", "595 W"]
    )
    page.keyboard.press("Enter")
    expect(page.locator("h1")).to_have_text("sliced-1 · GPU 0")


def test_each_card_opens_what_is_behind_it(served, visit):
    page = visit(served, "/")
    page.locator("#card-allocated").click()
    expect(rows(page)).to_have_count(4)
    page.get_by_role("link", name="Loss by project").click()
    expect(rows(page)).to_contain_text([re.compile(r"alpha.*\$8\.00/h"), "gamma", "beta"])
    page.get_by_role("link", name="Prices").click()
    expect(rows(page).last).to_contain_text("$4.00/h")
    page.keyboard.press("Escape")
    expect(page.locator("#card-allocated")).to_be_focused()
    page.locator("#card-utilization").press("Enter")
    expect(rows(page).last.locator(".minute")).to_have_text(["99"] * 10)
    page.keyboard.press("Escape")
    page.locator("#card-idle").click()
    expect(rows(page).locator(".name")).to_have_text([f"mlops/{SCRIPT}", "storefront/canary"])
    expect(page.get_by_role("dialog").locator("canvas")).to_be_visible()
    page.keyboard.press("Escape")
    page.get_by_label("Pool train").get_by_role("link", name="$9.60").click()
    expect(rows(page).last).to_contain_text(re.compile(r"Allocated9 × H100\$36\.00/h"))  # noqa: RUF001
    page.keyboard.press("Escape")
    page.get_by_label("Workloads").get_by_role("link", name="mlops/bigger").click()
    expect(page.locator("h1")).to_have_text("train")


def test_the_board_filters_resizes_and_gives_commands_while_actions_are_off(served, visit):
    page = visit(served, "/pool?in=prod&name=train")
    expect(page.locator(".column h2")).to_have_text(["Waiting 1", "Running 2", "Done 1"])
    expect(page.locator(".work").first).to_contain_text(re.compile(r"^1bigger-0.*GPUs held idle.*Priority 5"))
    waiting, handle = page.locator(".column").first, page.get_by_role("separator").first
    before = waiting.bounding_box()["width"]
    handle.hover()
    page.mouse.down()
    page.mouse.move(620, 500)
    page.mouse.up()
    handle.press("ArrowRight")
    page.reload()
    expect(handle).to_have_attribute("aria-valuenow", "51")
    assert waiting.bounding_box()["width"] > before + 150
    # Each filter asks whose pool this is, and until the answer comes, any project leads away from the pool.
    asked, filters = f"{served.base_url}/api/v1/pools?cluster=prod&pool=train", page.get_by_label("Project")
    wait_for(
        lambda: page.evaluate("url => performance.getEntriesByName(url).length", asked) >= filters.count(),
        "the pool's project",
    )
    filters.last.select_option("alpha")
    expect(page.locator("h1")).to_have_text("train")
    page.get_by_label("Class").get_by_role("link", name="Training").click()
    expect(page.locator(".work b")).to_have_text(["pretrain-0"])
    page.locator(".work").click()
    expect(page.get_by_role("dialog")).to_contain_text("Actions are off")
    expect(page.locator(".command code").filter(has_text="delete").first).to_contain_text(
        re.compile("kubectl .*mlops")
    )
    follow(page, "/pool")
    page.get_by_label("Find work").fill("LATTICE")
    expect(page.locator(".work")).to_have_count(1)


def test_an_incident_is_acknowledged_and_silenced(served, visit):
    page = visit(served, "/incidents?severity=critical&project=alpha")
    page.get_by_role("link", name="Xid", exact=True).click()
    page.get_by_role("button", name="Acknowledge").click()
    page.get_by_label("Note").fill(SCRIPT)
    page.keyboard.press("Enter")
    expect(page.locator(".timeline")).to_contain_text(SCRIPT)
    page.get_by_role("button", name="Silence").click()
    page.get_by_label("What").select_option("node")
    page.get_by_role("dialog").get_by_role("button", name="Silence").click()
    expect(page.locator(".verdict")).to_contain_text("Silenced until")
    # Another node logged the same Xid with it.
    expect(page.locator(".verdict")).to_contain_text("The alert is still sent")
    assert [each["matcher"]["node"] for each in served.items("/silences")] == [["hot-1"]]
    page.get_by_role("link", name="Audit").click()
    page.get_by_role("button", name="End").click()
    page.get_by_role("button", name="End silence").click()
    expect(page.locator("main")).to_contain_text("Nothing is silenced")
    page.go_back()
    page.get_by_role("region", name="Culprit").get_by_role("link", name="hot-1 GPU 1").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Export for a vendor return").click()
    assert "Xid 48" in download.value.path().read_text()


def test_every_page_draws_and_a_workloads_name_stays_text(served, visit):
    (idle,) = served.items("/incidents", workload=SCRIPT)
    named = [
        *(
            "/",
            "/?show=idle",
            "/?show=utilization",
            "/incidents",
            f"/incidents/{idle['id']}",
            "/gpus",
            "/cost?by=workload",
        ),
        f"/gpu?in=prod&node=hot-2&id={gpu_id('hot-2', 0)}",
        f"/workload?{urlencode({'in': 'prod', 'namespace': 'mlops', 'name': SCRIPT})}",
        '/pool?show=work&of=["prod","pod","mlops","notebook-0"]',
    ]
    page = visit(served, "/")
    for path in dict.fromkeys(named + LISTS + DIALOGS):
        follow(page, path)
        if path in named:
            expect(page.locator("main")).to_contain_text(SCRIPT)
        expect(page.locator("main script, main img, .problem")).to_have_count(0)
        assert page.evaluate("document.documentElement.scrollWidth") <= 1280, path


def test_every_page_draws_with_no_data(one_database, visit):
    with serving(f"sqlite:///{one_database.name}") as client:
        page = visit(client, "/")
        expect(page.locator("main")).to_contain_text("No GPUs have reported yet")
        for path in LISTS + DIALOGS:
            follow(page, path)
            expect(page.locator("main")).not_to_contain_text(re.compile("NaN|undefined|null|could not"))
        page.goto("about:blank")


def test_it_refreshes_pauses_and_looks_stale_when_it_is(served, visit, dashboard_db_url):
    page = visit(served, "/")
    page.clock.install()
    page.get_by_label("Refresh interval").select_option("60")
    state = page.locator(".state")
    expect(state).to_contain_text("Live")
    served.now_ms = END_MS + 5 * MINUTE_MS
    page.clock.run_for(60_000)
    expect(page.get_by_role("status")).to_contain_text("Stale: hpc is shown as of")
    expect(page.locator(".cards")).to_have_css("filter", "grayscale(1)")

    served.now_ms = END_MS
    state.click()
    page.get_by_label("Refresh now").click()
    expect(state).to_contain_text("Paused")
    expect(page.locator(".cards")).to_have_css("filter", "none")
    page.clock.run_for(120_000)
    expect(page.get_by_role("status")).to_contain_text("What you see was fetched at")

    with closing(Database(dashboard_db_url)) as database, database.transaction() as connection:
        connection.exec_driver_sql("ALTER TABLE clusters RENAME TO gone")
    state.click()
    expect(state).to_contain_text("Offline")
    expect(cards(page).first).to_have_text("12 of 19 units")
    page.goto("about:blank")
    assert all("503" in each for each in visit.complaints)
    visit.complaints.clear()


def test_a_stale_cluster_among_fresh_ones_is_grey_and_offers_nothing(dashboard_db_url, visit):
    with closing(Database(dashboard_db_url)) as database:
        quiet = node_events("old-1", "NVIDIA H100", [(0, 0)] * 4, [], "batch")
        play(database, "old", steadily([], [quiet], END_MS - 180 * MINUTE_MS))
    with serving(dashboard_db_url) as client:
        page = visit(client, "/")
        expect(page.get_by_label("old-1")).to_have_css("filter", "grayscale(1)")
        expect(page.get_by_label("hot-1")).to_have_css("filter", "none")
        expect(page.locator("#card-allocated")).to_contain_text("6 free")
        expect(page.locator("#card-utilization")).to_contain_text(re.compile("38%.*4 with no reading"))
        page.goto("about:blank")


def test_a_token_signs_in_and_a_viewer_gets_no_buttons(dashboard_db_url, visit):
    token = "0123456789abcdef01234567"
    with serving(dashboard_db_url, web=WebSettings(viewer_token=token)) as client:
        client.headers["authorization"] = f"Bearer {token}"
        page = visit(client, f"/incidents/{client.xid_on('hot-1')}")
        page.get_by_label("Access token").fill(token)
        page.keyboard.press("Enter")
        expect(page.locator("main")).to_contain_text("need the operator role")
        page.get_by_role("button", name="Sign out").click()
        expect(page.get_by_label("Access token")).to_be_visible()
        page.goto("about:blank")
    assert all("401" in each for each in visit.complaints)
    visit.complaints.clear()


def test_an_incident_shows_each_gpus_fault_and_how_often_it_has_come(dashboard_db_url, visit):
    with serving(store_faults(dashboard_db_url, cleared_at=BEGAN)) as client:
        page = visit(client, f"/incidents/{ALERT}")
        expect(page.locator(".verdict")).to_contain_text(
            re.compile("5 times since .*has been away since", re.S)
        )
        expect(page.get_by_role("row").filter(has_text="hot-1 GPU 1")).to_contain_text(
            re.compile("Power brake.*70% below.*Check the power supplies.*600", re.S)
        )


def test_no_page_shows_a_hung_job_as_useful(visit, tmp_path):
    url, events = f"sqlite:///{tmp_path}/hung.db", Scenario(41, every_s=30).set(10, **WAITING).events()
    with closing(Database(url)) as database:
        database.migrate()
        by_ms = END_MS - events[-1].time_ms
        play(database, "prod", [each._replace(time_ms=each.time_ms + by_ms) for each in events])
    with serving(url) as client:
        page = visit(client, "/")
        expect(page.locator("a.unit.hung")).to_have_count(4)
        expect(page.get_by_label("Running")).to_contain_text("Hung")
        for path in ("/workload?in=prod&namespace=ml&name=train", "/cost", "/goodput?by=run"):
            follow(page, path)
            expect(page.locator("main")).to_contain_text(re.compile(r"Goodput( in 30 days)?\s*2\d%"))
        assert len({client.api(path, days=1)["since"] for path in ("/report", "/goodput", "/cost")}) == 1
        rounded = page.evaluate(
            "import('/static/js/parts/goodput.js').then((m) => m.inCents(1.02, [0.336, 0, 0.345, 0.339]))"
        )
        assert rounded == [0.34, 0, 0.34, 0.34]
