"""Lessons in the API and in real Chromium, for the platform and for one project."""

import tomllib
from contextlib import closing

from msgspec.structs import replace
from playwright.sync_api import expect

from sinks.database.connection import Database
from sinks.incidents.rows import write_incidents
from tests.support.dashboard_fleet import serving
from tests.support.multi_fault_alert import plain
from tests.support.pages import settle
from warpvane.web.settings import Token, WebSettings

OPERATOR, ALPHA, BETA = (
    {"authorization": f"Bearer {name}-0123456789abcdef0123"} for name in ("op", "alpha", "beta")
)
NAME = "<img src=x onerror=alert(1)>"


def raise_idle(database, id, node="sliced-1", pool="slices"):
    incident = plain(id, kind="idle_holding", blame="application", workload=NAME, nodes=(node,), pool=pool)
    incident = replace(incident, user="ada")
    with database.transaction() as connection:
        write_incidents(database, connection, [incident], [("opened", incident)], False)


def test_a_project_learns_sees_and_undoes_only_its_own(dashboard_db_url, browser, write):
    def secret(headers):
        return headers["authorization"].removeprefix("Bearer ")

    tokens = (
        Token("alpha", str(write(secret(ALPHA), "a")), project="alpha"),
        Token("beta", str(write(secret(BETA), "b")), "operator", "beta"),
    )
    with (
        closing(Database(dashboard_db_url)) as database,
        serving(dashboard_db_url, web=WebSettings(operator_token=secret(OPERATOR), tokens=tokens)) as client,
        closing(browser.new_page(viewport={"width": 390, "height": 800}, extra_http_headers=BETA)) as page,
    ):

        def visit(path):
            page.goto(f"{client.base_url}{path}")
            settle(page)

        def confirm(button, verb):
            page.get_by_role("button", name=button, exact=True).click()
            page.get_by_role("dialog").get_by_role("button", name=verb, exact=True).click()

        def listed(who):
            items = client.get("/api/v1/lessons", headers=who).json()["items"]
            return [(each["id"], each["may_undo"]) for each in items]

        raise_idle(database, "aa01")
        visit("/incidents/aa01")
        confirm("Not a problem", "Not a problem")
        expect(page.locator(".outcome")).to_contain_text("stays quiet until")
        raise_idle(database, "aa02")
        raise_idle(database, "aa03", "hot-1", "train")
        client.headers.update(OPERATOR)
        assert [client.api(f"/incidents/{id}")["incident"]["quieted_by"] for id in ("aa02", "aa03")] == [
            1,
            None,
        ]
        for revision, changed in {7: False, 1: True}.items():
            mark = {"action": "false_positive", "revision": revision}
            assert client.post("/api/v1/incidents/aa03/handling", json=mark).json()["changed"] is changed

        assert list(map(listed, (OPERATOR, ALPHA, BETA))) == [
            [(2, True), (1, True)],
            [(2, False)],
            [(1, True)],
        ]
        tries = (ALPHA, 1), (ALPHA, 2), (BETA, 2)
        assert [client.delete(f"/api/v1/lessons/{n}", headers=who).status_code for who, n in tries] == [
            404,
            403,
            404,
        ]
        assert client.delete("/api/v1/lessons/2").json()["changed"]

        visit("/incidents/aa02")
        expect(page.locator(".note")).to_contain_text("beta called the same trouble not a problem")
        expect(page.get_by_role("heading", name="What was learned")).to_be_visible()
        visit("/audit")
        expect(page.get_by_text("user ada")).to_be_visible()
        page.get_by_text("Make it permanent").click()
        (override,) = tomllib.loads(page.locator(".command pre").inner_text())["detection"]["overrides"]
        assert (override["workload"], page.locator("tbody img").count()) == (NAME, 0)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        confirm("Undo", "Undo lesson")
        expect(page.get_by_text("Nothing stays quiet")).to_be_visible()
        assert client.api("/incidents/aa02")["incident"]["muted"] is None
