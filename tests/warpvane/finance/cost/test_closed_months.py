"""A closed month never changes, and whatever would have changed it is posted later, with its reason."""

import threading
from contextlib import closing
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal

import pytest
from sqlalchemy import text, update

from schemas.clock import to_ms
from schemas.ledger import Account, LedgerDelta
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.retention.settings import RetentionSettings
from sinks.database.retention.sweeper import prune_tables
from sinks.ledger.billing import BillingSettings
from sinks.ledger.closing import close_month
from sinks.ledger.prices import Prices, PriceSettings
from sinks.ledger.rows import write_ledger
from tests.support.billing import Books, job
from tests.support.commands import refusal, run
from tests.support.database_check import rows
from tests.support.scenarios import H100

INDIA = "billing.timezone = 'Asia/Kolkata'\n"
CHEAPER = "[[prices.rates]]\nmodel = 'H100'\nper_hour = 4\n"


@pytest.fixture
def books(database_url, tmp_path):
    """Two GPUs, one of them held, for 90 minutes of March in India and 30 of April."""
    made = Books(database_url, tmp_path, "2026-03-31T17:00Z").settings(INDIA)
    return made.node(0, 120, 2, pool="big").hold(0, job("train", 0, team="vision")).book()


def everything(books, month):
    return [books.json("--month", month, "--by", by) for by in ("workload", "team", "project", "pool")]


def test_late_data_and_a_repricing_go_to_the_next_month(books, monkeypatch):
    assert books.text("close", "2026-03", "--by", "ada") == "Closed 2026-03 (Asia/Kolkata) at $20.64.\n"
    march = everything(books, "2026-03")
    assert {each["cost"]["source"] for each in march} == {"settled"}

    books.node(0, 60, name="n2", pool="big").hold(0, job("late", 0), node="n2").book("other")
    assert books.totals("--month", "2026-04") == {"late": "6.88", "train": "3.44", "": "3.44"}

    books.settings(f"{INDIA}billing.unallocated = 'shared'\n{CHEAPER}[[billing.pools]]\nproject = 'p'")
    reprice = "reprice", "--month", "2026-03", "--by", "bob", "--reason", "new contract"
    assert books.json(*reprice, "--dry-run")["adjustments"][0]["amount"] == -11.52
    assert books.json("--month", "2026-04")["adjustments_usd"] == {"2026-03": 6.88}
    assert "-$11.52" in books.text(*reprice)
    assert books.text(*reprice) == "Nothing to adjust.\n"

    assert everything(books, "2026-03") == march
    assert "It includes -$4.64 of adjustments for 2026-03." in books.text("--month", "2026-04")
    # Four GPU-hours of March at the new rate, and one of April at the old.
    assert books.json()["cost"]["total_usd"] == 4 * 4 + 6.88
    assert books.json()["cost"]["energy_kwh"] == 2.5
    audit = books.json("audit")
    assert [(each["month"], each["closed_by"], each["total"]) for each in audit["closed_months"]] == [
        ("2026-03", "ada", 20.64)
    ]
    assert [
        (
            each["kind"],
            each["for_month"],
            each["posted_month"],
            each["gpu_hours"],
            each["amount"],
            each["made_by"],
        )
        for each in audit["adjustments"]
    ] == [
        ("late_data", "2026-03", "2026-04", 1, 6.88, "worker"),
        ("reprice", "2026-03", "2026-04", 0, -11.52, "bob"),
    ]
    months, adjustments = books.text("audit").split("\n\n")
    assert ("ada" in months, "Added GPU-hours" in adjustments) == (True, True)
    assert [line.split()[3] for line in adjustments.splitlines()[2:]] == ["1.0", "-"]
    corrections = [row for row in books.csv("--month", "2026-04", form="focus") if row["ChargeClass"]]
    assert sum(Decimal(row["BilledCost"]) for row in corrections) == Decimal("-4.64")
    running = sum(each["entries"][-1]["running_cost"] for each in books.json("pools")["pools"])
    assert running == pytest.approx(22.88)

    # With April closed too, undoing it lands in May.
    books.text("close", "2026-04")
    april = everything(books, "2026-04")
    books.settings(INDIA).text("reprice", "--since", "2026-01-01")
    assert books.json("--month", "2026-05")["cost"]["total_usd"] == 11.52
    assert books.json()["cost"]["total_usd"] == pytest.approx(5 * 6.88)

    monkeypatch.setattr(
        "sinks.database.retention.sweeper.wall_clock", lambda: datetime.now(UTC) + timedelta(days=3_000)
    )
    with closing(Database(books.url)) as database:
        prune_tables(database, RetentionSettings(), None)
        assert rows(database, tables.ledger) == rows(database, tables.ledger_pools) == []
        assert (everything(books, "2026-03"), everything(books, "2026-04")) == (march, april)
        assert "ask for all of that month" in refusal(*books.command("--since", "2026-03-15"))
        prune_tables(database, RetentionSettings(closed_months_days=30), None)
        assert not any(
            rows(database, each) for each in (tables.settlements, tables.settled_lines, tables.adjustments)
        )


def test_repricing_an_open_month_keeps_its_rows_and_cuts_the_hour(books):
    with closing(Database(books.url)) as database:
        before = rows(database, tables.ledger)
        books.settings(f"{INDIA}{CHEAPER}from = 2026-03-31T22:45:00").text("reprice", "--month", "2026-03")
        assert [row for row in rows(database, tables.ledger) if not row.adjustment] == before
    assert books.totals("--month", "2026-03") == {"train": "6.72", "": "6.72"}
    assert books.totals("--month", "2026-04") == {"train": "3.44", "": "3.44"}
    assert books.json("--month", "2026-03")["cost"]["used_gpu_hours"] == 1.2
    assert books.text("reprice", "--month", "2026-03") == "Nothing to adjust.\n"
    (history,) = books.json("pools", "big")["pools"]
    assert [
        (each["at"][11:16], each["event"], each["hourly_rate"], each["running_cost"])
        for each in history["entries"]
    ] == [
        ("17:00", "Allocated", 13.76, 0),
        ("17:15", "Changed", 8, 3.44),
        ("18:30", "Changed", 13.76, 13.44),
        ("19:00", "Now", 13.76, 20.32),
    ]


def test_months_meet_when_the_time_zone_changes(books):
    books.text("close", "2026-03")
    assert "the workers set billing.timezone" in refusal(*books.settings("").command("close", "2026-04"))
    assert "so this is in UTC" in run(*books.command()).stderr
    books.text("close", "2026-04", "--force")
    assert [each["total"] for each in books.json("audit")["closed_months"]] == [20.64, 6.88]
    assert books.json("--since", "2026-03-31T18:00", "--until", "2026-04-02")["cost"]["source"] == "settled"


def test_two_currencies_are_never_added(books):
    books.settings(f"{INDIA}prices.currency = 'EUR'\n{CHEAPER}").node(120, 180, name="n2").book("other")
    assert "booked in EUR and USD" in refusal(*books.command("--json"))
    books.text("close", "2026-03")
    done = run(*books.command("reprice", "--since", "2026-03-01"))
    assert "left 2026-03 alone" in done.stderr
    assert "8.00 EUR" in books.text("--month", "2026-04")
    assert "$20.64" in books.text("--month", "2026-03")
    assert [books.json("--currency", code)["cost"]["total_usd"] for code in ("usd", "EUR")] == [20.64, 8]
    assert {each["currency"] for each in books.json("pools")["pools"]} == {"EUR"}


def test_a_month_is_not_closed_by_mistake(books):
    books.node(0, 30, name="n2", model="Acme 9000").book("other")
    with closing(Database(books.url)) as database, database.transaction() as connection:
        connection.execute(update(tables.clusters).values(live=True))
    line = refusal(*books.command("close", "2026-03"))
    assert "the log of other hasn't been read" in line
    assert "no price for Acme 9000" in line
    assert "isn't over" in refusal(
        *books.command("close", f"{datetime.now(UTC) + timedelta(days=1):%Y-%m}", "--force")
    )
    assert "no GPU time" in refusal(*books.command("close", "2025-03"))
    assert "not a month" in refusal(*books.command("close", "March"))
    books.text("close", "2026-03", "--force", "--by", "ada")
    assert books.json("--month", "2026-03")["cost"]["source"] == "no price"
    assert "by ada" in refusal(*books.command("close", "2026-03"))


def test_the_wrong_settings_take_no_price_away(books):
    books.settings("prices.usd_per_hour.Acme = 3").node(0, 60, name="n2", model="Acme 9000").book("other")
    reprice = books.settings(INDIA).command("reprice", "--month", "2026-03")
    assert "the workers set prices" in refusal(*reprice)
    done = run(*reprice, "--force")
    assert (done.stdout, "no price for Acme 9000" in done.stderr) == ("Nothing to adjust.\n", True)


@pytest.fixture
def two_teams(tmp_path):
    """Of four GPUs, one team holds one in March's last hour, and another three in April's first."""
    made = Books(f"sqlite:///{tmp_path}/books.db", tmp_path, "2026-03-31T23:00Z")
    made.settings("billing.unallocated = 'shared'\n").node(0, 120, 4)
    return made.hold(0, job("a", 0, team="old")).hold(60, job("b", 0, 1, 2, team="new")).book()


def test_shared_cost_stays_with_those_who_paid_for_the_month(two_teams):
    two_teams.text("close", "2026-03")
    assert two_teams.totals(by="team") == {"old": "27.52", "new": "27.52"}
    two_teams.settings(CHEAPER).text("reprice", "--month", "2026-03")
    assert two_teams.totals("--month", "2026-04", by="team") == {"old": "-11.52", "new": "20.64", "": "6.88"}
    assert two_teams.totals(by="team") == {"old": "16.00", "new": "20.64", "": "6.88"}
    assert two_teams.json()["unallocated"] == "mixed"


def test_a_pruned_month_keeps_its_adjustment(two_teams):
    two_teams.text("close", "2026-03")
    two_teams.settings(CHEAPER).text("reprice", "--month", "2026-03")
    with closing(Database(two_teams.url)) as database:
        with database.transaction() as connection:
            march = update(tables.ledger_months).filter_by(month=date(2026, 3, 1))
            connection.execute(march.values(stored_at=datetime(2000, 1, 1, tzinfo=UTC)))
        prune_tables(database, RetentionSettings(), None)
    done = run(*two_teams.settings("").command("reprice", "--month", "2026-03"))
    assert (done.stdout, "past their retention" in done.stderr) == ("Nothing to adjust.\n", True)


def test_a_statement_gives_the_bounds_that_it_really_has(two_teams):
    assert two_teams.json("--until", "2026-03-31T23:20")["until"] == "2026-04-01T00:00:00Z"


def test_pricing_a_closed_month_hides_no_unpriced_time(tmp_path):
    books = (
        Books(f"sqlite:///{tmp_path}/books.db", tmp_path, "2026-03-31T23:00Z")
        .node(0, 120, model="Acme")
        .book()
    )
    books.text("close", "2026-03", "--force")
    books.settings("prices.usd_per_hour.Acme = 3").text("reprice", "--month", "2026-03")
    assert books.json("--month", "2026-04")["cost"]["unpriced_gpu_hours"] == 1


def test_closing_waits_for_a_writer_that_has_seen_the_month_open(postgres_url):
    late = LedgerDelta(to_ms(datetime(2026, 3, 9, tzinfo=UTC)), Account(H100), "busy", 3_600_000)
    waiting = text("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory' AND NOT granted")
    with closing(Database(postgres_url)) as database:
        database.migrate()
        closer = threading.Thread(
            target=close_month, args=(database, BillingSettings(), "2026-03", "ada", "", False)
        )
        with database.transaction() as connection:
            write_ledger(database, connection, Prices(PriceSettings()), "test", [late])
            closer.start()
            while closer.is_alive() and not connection.scalar(waiting):
                closer.join(0.01)
        closer.join()
        assert [row.total for row in rows(database, tables.settlements)] == [Decimal("6.88")]
