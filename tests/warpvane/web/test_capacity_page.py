"""The Capacity page says what `warpvane capacity` does, and its chart bears its dates out."""

from contextlib import closing
from datetime import UTC, datetime
from unittest import mock
from zoneinfo import ZoneInfo

import numpy as np
import pytest
from msgspec.structs import replace
from playwright.sync_api import expect

from schemas.clock import HOUR_MS, to_datetime
from sinks.database.connection import Database
from tests.support import dashboard_fleet
from tests.support.capacity_ledger import HOURS, START_MS, book, steady
from tests.support.commands import run, run_json
from tests.support.database_check import play
from tests.support.demand import NEW_YORK, WEEK, history, noisy, office
from tests.support.pages import visiting
from tests.support.queues import node, pod, stated
from tests.support.services import wait_for
from warpvane.finance.capacity.outlook import look_ahead

ZONE = "Asia/Tokyo"
NOW_MS = START_MS + HOURS * HOUR_MS


def growing(hour):
    held = 50 + hour / 14 + 4 * np.random.default_rng(hour).normal()
    return {"busy": held, "unallocated": 100 - held}


def patchy(hour):
    """Twelve stretches a day are idle, with four GPUs free and five held."""
    return {"busy": 10} if hour % 2 else {"busy": 1, "idle": 5, "unallocated": 4}


def wait_for_gpus(database, pods):
    objects = [node("n1", pool="grows"), pod("a-1", 8, "n1"), *(pod(f"next-{n}", 2) for n in range(pods))]
    # With no samples, which would be booked into the history.
    play(database, stated(3 * pods, lambda _: objects), cluster="prod")


@pytest.fixture(scope="module")
def flags(migrated_file, tmp_path_factory):
    folder = tmp_path_factory.mktemp("capacity-page")
    (folder / "test.db").write_bytes(migrated_file.read_bytes())
    (folder / "warpvane.toml").write_text(f'[billing]\ntimezone = "{ZONE}"')
    with closing(Database(url := f"sqlite:///{folder}/test.db")) as database:
        wait_for_gpus(database, 1)
        book(database, "grows", growing)
        book(database, "patchy", patchy)
        book(database, "new", steady, range(HOURS - 74, HOURS))
    return "--database", url, "--config", folder / "warpvane.toml"


@pytest.fixture(scope="module")
def served(flags):
    with (
        mock.patch.object(dashboard_fleet, "BILLING", replace(dashboard_fleet.BILLING, timezone=ZONE)),
        mock.patch("warpvane.cli.capacity.wall_clock", return_value=to_datetime(NOW_MS)),
        dashboard_fleet.serving(flags[1]) as client,
    ):
        client.now_ms = NOW_MS
        yield client


@pytest.fixture(scope="module")
def visit(served):
    with visiting(served, timezone_id="America/Los_Angeles") as opened:
        yield opened


def squeezed(text):
    return " ".join(text.split())


def test_the_page_has_every_sentence_of_the_command(visit, flags):
    page = visit("/capacity?days=91", width=390)
    expect(page.locator(".forecast")).to_have_count(3)
    printed = squeezed(run("capacity", *flags, "--horizon", "13w").stdout)
    plan = run_json("capacity", *flags, "--horizon", "13w")
    for pool in plan["pools"]:
        card, lines = (
            page.get_by_label(f"Pool {pool['pool']}"),
            [o for n in pool["notes"] for o in n["lines"]],
        )
        expect(card.locator(".notes p")).to_have_text(lines)
        expect(card.locator("header .tag")).to_contain_text(pool["headline"], ignore_case=True)
        expect(card.locator(".u-legend")).to_contain_text("Held")
        assert [each for each in lines if squeezed(each) not in printed] == []

    (run_out,) = (each["run_out"] for each in plan["pools"] if each["pool"] == "grows")
    earliest = datetime.fromisoformat(run_out["earliest_at"]).astimezone(ZoneInfo(ZONE))
    shown = squeezed(page.locator("main").inner_text())
    for words in (
        f"Times are in {ZONE}.",
        "For 2 pools, the forecast covers 31 of the 91 days asked for.",
        f"Plan for the earliest date, {earliest:%Y-%m-%d}.",
        "nvidia.com/gpu (no free capacity: ",
        "21:00-22:00 and 23:00-24:00: 9 GPUs or more, 4 of them free",
        f"{84 * 9} GPU-hours a week in all: {84 * 4} free, and {84 * 5} held by idle workloads",
        "So far 6 of its 10 GPUs were held",
    ):
        assert (words in shown, words in printed) == (True, True), words
    assert page.evaluate("document.documentElement.scrollWidth") == 390


def test_a_kept_plan_never_hides_new_waiting_work_or_a_new_hour(served, flags):
    def assert_same():
        found = served.items("/capacity", days=7)
        assert found == run_json("capacity", *flags, "--horizon", "7d", "--hourly")["pools"]
        return next(each for each in found if each["pool"] == "grows")

    before = assert_same()
    with closing(Database(flags[1])) as database:
        wait_for_gpus(database, 2)
        # A view that was slow to build is rebuilt in the background.
        wait_for(lambda: served.api("/work", state="waiting")["total"] == 2, "the second pod")
        assert (before["waiting"]["count"], assert_same()["waiting"]["count"]) == (1, 2)
        book(database, "grows", growing, [HOURS])
    assert assert_same()["as_of"] > before["as_of"]


@pytest.mark.parametrize("zone", [UTC, NEW_YORK, ZoneInfo("Asia/Kolkata")], ids=str)
def test_the_charted_peak_meets_the_limit_on_each_date_whatever_the_horizon(zone):
    hours = 4 * WEEK + 7
    past = history(noisy(office(hours, zone) * np.linspace(1, 1.25, hours), 0.05))
    outlook = look_ahead(past, zone, 56)
    dates = outlook.run_out

    def day(at):
        return at and at.astimezone(zone).date()

    def first_full(bound):
        ahead = (each for each in outlook.days if each.highest_gpus)
        return next((o.starts_at for o in ahead if getattr(o.highest_gpus, bound) >= outlook.full_gpus), None)

    assert outlook.verdict == "runs_out"
    for bound, at in (("high", dates.earliest_at), ("likely", dates.likely_at), ("low", dates.latest_at)):
        assert day(first_full(bound)) == day(at)
    shorter = look_ahead(past, zone, 42).run_out
    assert (shorter.earliest_at, shorter.likely_at) == (dates.earliest_at, dates.likely_at)


def test_the_history_is_each_days_busiest_hour_and_an_unmeasured_day_is_a_gap():
    demand = office(WEEK)
    demand[24:48] = np.nan
    days = look_ahead(history(demand), UTC, 28).days
    assert [each.held_gpus for each in days] == [60, None, 60, 60, 60, 20, 20]
