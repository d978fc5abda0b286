"""A card is found wherever it has gone, and its record has nothing of its neighbours'."""

import json
import lzma
from contextlib import closing

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from schemas.events import Inventory, Samples, Timed
from schemas.incidents import GpuRef
from sinks.database import tables
from sinks.database.connection import Database
from sinks.history import gpu_records
from sinks.history.gpu_search import find_cards
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.browser import chromium
from tests.support.commands import refusal, run, run_json
from tests.support.dashboard_fleet import serving
from tests.support.database_check import play, rows
from tests.support.gpu_moves import ask, card, lists, log_of, xid
from tests.support.requirements import ROOT
from tests.support.scenarios import IDLE, Scenario, at_minute, minute_of, records
from warpvane.reports.gpu_incidents import on_gpu
from warpvane.web.settings import Token, WebSettings

PULLED, MOVED, NEW, SHIFTED = (
    card(f"Sn{name}", slot) for name, slot in (("1001", 0), ("2002", 1), ("3003", 0), ("4004", 2))
)
OLD, YOUNG = (card(name, id="0", uuid=None) for name in ("old-0005", "young-0006"))
STRANDED = card("Sn7007")


def stay(node, start, stop, heat_c, *cards, pool=""):
    """Each card is as hot as its slot's index above `heat_c`."""
    ids, values = tuple(each.id for each in cards), [o for each in cards for o in (50, heat_c + each.index)]
    reading = Samples(node, 60_000, ids, ("utilization_pct", "temperature_c"), values)
    listing = Timed(at_minute(start), Inventory(node, cards, pool))
    return [listing, *(Timed(at_minute(each), reading) for each in range(start, stop))]


@pytest.fixture(scope="module")
def url(migrated_file, tmp_path_factory):
    (file := tmp_path_factory.mktemp("cards") / "cards.db").write_bytes(migrated_file.read_bytes())
    log = log_of(
        *stay("a", 0, 30, 80, PULLED, MOVED, SHIFTED),
        *stay("a", 30, 480, 40, NEW, card("Sn4004", 5)),
        *stay("off", 0, 30, 30, STRANDED),
        *stay("b", 40, 480, 60, card("Sn2002", 3), card("Sn7007", 4)),
        *stay("plain", 0, 30, 70, OLD),
        *stay("plain", 30, 480, 20, YOUNG),
        *(xid(10, "a", 79), xid(12, "a", 119, 1), xid(50, "b", 48, 3), xid(10, "plain", 64)),
    )
    with closing(Database(url := f"sqlite:///{file}")) as database:
        play(database, log[:-1], checkpoint=True)
    return url


@pytest.fixture(scope="module")
def served(url):
    with serving(url) as client:
        client.now_ms = at_minute(480)
        yield client


@pytest.mark.parametrize(
    ("search", "present", "former"),
    [
        ("Sn1001", [], ["Sn1001"]),
        (" gpu-sn1001 ", [], ["Sn1001"]),
        ("1001", [], ["Sn1001"]),
        ("SN2002", [("b", 3)], []),
        ("Sn3003", [("a", 0)], []),
        ("Sn4004", [("a", 5)], []),
        ("old-0005", [], ["old-0005"]),
        ("young-0006", [("plain", 0)], []),
        ("plain", [("plain", 0)], ["old-0005"]),
        ("S%01", [], []),
    ],
)
def test_a_search_gives_each_card_at_its_last_place(served, search, present, former):
    page = served.api("/gpus", q=search)
    assert [(each["node"], each["index"]) for each in page["items"]] == present
    assert [each["serial"] for each in page["former"]] == former
    for each in page["former"]:
        detail = served.api("/gpu", **{name: each[name] for name in ("cluster", "node", "id")})
        assert (detail["card"]["serial"], detail["now"]) == (each["serial"], None)


@pytest.mark.parametrize("own", [PULLED, MOVED, OLD, YOUNG], ids=lambda own: own.serial)
def test_the_link_to_a_cards_last_place_opens_that_card(served, own):
    detail = served.api("/gpu", cluster="test", node="a" if own.uuid else "plain", id=own.serial)
    last = detail["placements"][0]
    linked = served.api("/gpu", cluster=last["cluster"], node=last["node"], id=last["record_id"])
    assert linked["card"]["serial"] == own.serial


def test_a_pulled_cards_csv_has_its_last_hours_and_names_them(served):
    asked = {"cluster": "test", "node": "a", "id": PULLED.id, "hours": 1}
    answer = served.get("/api/v1/gpu/history/export", params=asked)
    assert "a-GPU-Sn1001-20260302T0830Z-20260302T0925Z.csv" in answer.headers["content-disposition"]
    assert "2026-03-02T09:10:00Z,50.0" in answer.text


def test_both_databases_find_a_pulled_card(database):
    play(database, log_of(lists(0, "n", PULLED, MOVED), lists(5, "n", NEW), lists(9, "m", MOVED)))
    found = {
        name: [(o.node, o.seen_until and minute_of(o.seen_until)) for o in find_cards(database, name)]
        for name in ("sn1001", "2002", "\0")
    }
    assert found == {"sn1001": [("n", 5)], "2002": [("m", None)], "\0": []}


def test_a_serial_opens_the_card_that_is_there(served):
    detail = served.api("/gpu", cluster="test", node="a", id=NEW.serial)
    assert (detail["id"], detail["now"]["temperature_c"]) == (NEW.id, 40)


def test_a_project_finds_only_the_cards_that_were_pulled_from_its_nodes(database, database_url, write):
    early, ours, theirs, kept = map(card, ("Sn1001", "Sn1002", "Sn1003", "Sn1004"))
    log = log_of(
        *stay("joins", 0, 10, 80, early, pool="batch"),
        *stay("joins", 10, 15, 70, ours, pool="batch"),
        *stay("joins", 15, 20, 60, ours, pool="batch"),
        *stay("joins", 20, 40, 60, ours, pool="train"),
        *stay("joins", 40, 60, 50, kept, pool="train"),
        *stay("other", 0, 40, 30, theirs, pool="batch"),
        *stay("other", 40, 60, 30, NEW, pool="batch"),
        xid(30, "joins", 79),
    )
    play(database, log[:-1], checkpoint=True)
    tokens = (
        Token("a", str(write("alpha" * 5)), "viewer", "alpha"),
        Token("b", str(write("all" * 8, "all")), "viewer"),
    )
    with serving(database_url, web=WebSettings(tokens=tokens)) as client:
        client.now_ms = at_minute(60)

        def former(**filters):
            return sorted(each["serial"] for each in client.api("/gpus", q="Sn100", **filters)["former"])

        def report(node, card):
            return client.get("/api/v1/gpu/report", params={"cluster": "test", "node": node, "id": card.id})

        client.headers["authorization"] = f"Bearer {'all' * 8}"
        assert (former(), former(project="gamma")) == (["Sn1001", "Sn1002", "Sn1003"], ["Sn1003"])
        client.headers["authorization"] = f"Bearer {'alpha' * 5}"
        assert former() == ["Sn1002"]
        assert [report("joins", early).status_code, report("other", theirs).status_code] == [404, 404]
        own = report("joins", ours).text
        assert ("cause Xid 79" in own, "temperature_c: from 60 to 60" in own) == (True, True)


def test_the_command_prints_the_cards_own_record_from_every_place(url):
    pulled, moved, new, old, young = (
        run("gpu", name, "--database", url).stdout
        for name in ("sn1001", "GPU-Sn2002", "3003", "old-0005", "young")
    )
    assert "09:10:00 to 2026-03-02 09:30:00: critical xid, cause Xid 79 (as GPU 0 on a)" in pulled
    assert ("Xid 119" in pulled, "temperature_c: from 80 to 80" in pulled) == (False, True)
    assert "09:12:00 to 2026-03-02 09:30:00: critical xid, cause Xid 119 (as GPU 1 on a)" in moved
    assert "cause Xid 48 (as GPU 3 on b)" in moved
    assert ("Xid 79" in moved, "temperature_c: from 63 to 81" in moved) == (False, True)
    assert ("Xid 79" in new, "temperature_c: from 40 to 40" in new) == (False, True)
    assert ("Xid 64" in old, "Xid 64" in young, "to 20\n" in old, "to 70\n" in young) == (
        True,
        False,
        False,
        False,
    )
    assert run_json("gpu", "Sn3003", "--database", url)["replaced"]["serial"] == "Sn1001"
    assert "no node has listed" in refusal("gpu", "Sn9999", "--database", url)
    assert "matches 5 cards" in refusal("gpu", "u-sn", "--database", url)


def test_a_phone_goes_from_a_serial_to_the_pulled_card_and_to_its_replacement(served, url):
    with closing(Database(url)) as database:
        (own,) = [each for each in rows(database, tables.gpu_placements) if each.serial == "Sn1001"]
    with chromium() as browser:
        page, complaints = browser.new_page(viewport={"width": 390, "height": 800}, timezone_id="UTC"), []
        page.on("pageerror", complaints.append)
        page.goto(f"{served.base_url}/gpus")
        page.get_by_role("searchbox").fill(own.serial)
        page.get_by_role("link", name=own.serial).click()
        expect(page.locator("h1")).to_have_text("Card Sn1001")
        whereabouts = page.get_by_label("Whereabouts")
        expect(whereabouts).to_contain_text(f"gone from {own.node} since 2 Mar")
        expect(whereabouts).to_contain_text(f"{own.seen_until:%H:%M}")
        expect(page.get_by_label("Incidents", exact=True)).to_contain_text("Xid 79")
        expect(page.locator("main")).not_to_contain_text("Xid 119")
        expect(page.locator("canvas").first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") == 390
        whereabouts.get_by_role("link", name="Sn3003").click()
        expect(page.locator("h1")).to_have_text("a · GPU 0")
        expect(page.locator("main")).to_contain_text("No incident has blamed this card.")
        page.goto(f"{served.base_url}/gpu?in=test&node=off&id={STRANDED.id}")
        expect(whereabouts).to_contain_text("It is now in b · 4")
        assert complaints == []


def two_slow_gpus():
    scenario = Scenario(50, every_s=30).set(10, gpus=[0], steady=True, sm_clock_mhz=1400, power_w=500)
    return scenario.set(30, gpus=[2], steady=True, sm_clock_mhz=700, power_w=300)


def test_the_view_has_each_gpus_own_fault(database):
    play(database, records(two_slow_gpus(), Scenario(50, 2, 30, node="n2").xid(5, 119).xid(6, 79, 1)))
    query = (
        "SELECT gpu_index, blame, own_cause, own_facts, own_started_at FROM report_gpu_incidents WHERE kind ="
    )
    types = {"own_started_at": tables.incidents.c.started_at.type, "own_facts": tables.incidents.c.state.type}
    slow = ask(database, f"{query} 'throttling' ORDER BY 1", **types)
    assert [(index, facts["clock_mhz"], round(minute_of(began))) for index, _, _, facts, began in slow] == [
        (0, 1400, 10),
        (2, 700, 30),
    ]
    logged = ask(database, f"{query} 'xid' ORDER BY 1", **types)
    assert [each[:3] for each in logged] == [(0, "driver", "Xid 119"), (1, "hardware", "Xid 79")]


def test_xids_with_no_entry_for_each_gpu_are_told_apart_by_their_lines():
    (burst,) = Scenario(9, 2, 30).xid(5, 79).xid(6, 48, 1).of_kind("xid")
    stored = Prices(PriceSettings()).apply(replace(burst, faults=()))
    own = [on_gpu(stored, GpuRef("n1", index)) for index in (0, 1)]
    assert [(o.cause, minute_of(o.started_at), o.is_shared) for o in own] == [
        ("Xid 79", 5, False),
        ("Xid 48", 6, False),
    ]


def test_the_last_releases_incidents_lend_no_card_anothers_facts(tmp_path):
    (file := tmp_path / "old.db").write_bytes(
        lzma.decompress((ROOT / "tests/released/d8e8bc0.db.xz").read_bytes())
    )
    database = "--database", f"sqlite:///{file}"
    assert run("migrate", *database).returncode == 0
    # GPU 0 has a locked clock, and the incident has the power cap of GPU 2.
    locked = run("gpu", "GPU-n15-0-0", *database).stdout
    assert "throttling, together with other GPUs; this card's own cause" in locked
    (shared,) = run_json("gpu", "GPU-n15-0-0", *database)["incidents"]
    assert "power cap" not in locked + json.dumps(
        [shared[name] for name in ("cause", "facts", "summary", "action")]
    )
    # Its alert speaks for five nodes, in the words of another.
    (lead,) = run_json("gpu", "GPU-n10-1-0", *database)["incidents"]
    assert (lead["cause"], lead["summary"][:12]) == ("row remap pending", "GPU 1 on n10")


def test_a_cards_idle_jobs_do_not_push_out_its_fault(one_database, monkeypatch):
    play(one_database, records(Scenario(90, 1, 60).xid(2, 63).held_by("next-2", 20).set(20, **IDLE)))
    monkeypatch.setattr(gpu_records, "MAX_INCIDENTS", 1)
    record = gpu_records.find_gpu_record(one_database, "test", "n1", "GPU-n1-0")
    assert [each.kind for each in record.incidents] == ["idle_holding", "xid"]
