"""Pages, exports and the terminal against the database, after a repricing and a change of currency."""

import csv
import io
import re
from contextlib import closing
from decimal import Decimal
from functools import partial
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect
from sqlalchemy import JSON, text

from sinks.database.connection import Database
from tests.support.billing import Books, job
from tests.support.dashboard_fleet import serving
from tests.support.gpu_moves import ask
from tests.support.pages import visiting
from warpvane.settings.all import load_settings
from warpvane.web.settings import Token, WebSettings

POOLS = "billing.pools = [{name = 'big', project = 'llm'}, {name = 'small', project = 'ads'}]\n"
EUROS = f"{POOLS}prices = {{currency = 'EUR', usd_per_hour = {{H100 = 5.125}}}}"
TOKEN = "ads" * 8


@pytest.fixture(scope="module")
def books(tmp_path_factory):
    """March is closed in dollars and then made cheaper. April has 70 minutes in dollars, and 50 in euros."""
    folder = tmp_path_factory.mktemp("books")
    made = Books(f"sqlite:///{folder}/books.db", folder, "2026-03-31T22:00Z").settings(POOLS)

    def run_until(minute):
        made.node(0, minute, 4, pool="big").node(0, minute, name="n2", pool="small")
        made.hold(0, job("train", 0, 1, team="vision")).hold(0, job("rank", 0, team="search"), node="n2")
        made.hold(130, job("tune", 0, team="speech")).book()

    run_until(190)
    made.text("close", "2026-03")
    made.settings(f"{POOLS}prices.usd_per_hour.H100 = 4")
    made.text("reprice", "--month", "2026-03", "--by", "ada", "--reason", "contract with llm")
    made.settings(EUROS)
    run_until(240)
    return made


def serving_books(books, **more):
    settings = load_settings(books.config, {}, {})
    return serving(books.url, prices=settings.prices, billing=settings.billing, **more)


@pytest.fixture(scope="module")
def served(books):
    with serving_books(books) as client:
        yield client


@pytest.fixture(scope="module")
def stored(books):
    """Sums straight from the SQL view."""
    with closing(Database(books.url)) as database:

        def total(where):
            with database.transaction(write=False) as connection:
                return connection.scalar(text(f"SELECT sum(cost_usd) FROM report_ledger WHERE {where}"))

        april = "hour >= '2026-04-01'"
        yield SimpleNamespace(
            total=total,
            march=total("hour < '2026-04-01'"),
            dollars=total(f"{april} AND currency = 'USD' AND for_month IS NULL"),
            adjusted=total(f"{april} AND for_month = '2026-03'"),
            euros=total(f"{april} AND currency = 'EUR'"),
        )


@pytest.fixture(scope="module")
def visit(served):
    with visiting(served) as go:
        yield partial(go, width=390)


def rows_of(answer):
    return list(csv.DictReader(io.StringIO(answer.text)))


def test_a_month_that_was_settled_in_dollars_stays_in_dollars(visit, stored):
    page = visit("/cost?period=2026-03")
    expect(page.locator(".card").first).to_have_text(f"Total${stored.march:.2f} Settled · 10 GPU-hours")
    expect(page.locator("main")).not_to_contain_text(re.compile("€|Nothing is booked"))
    expect(page.get_by_role("note")).to_contain_text(
        f"adjusted by -${-stored.adjusted:.2f} after it was closed"
    )
    expect(page.locator("canvas")).to_be_visible()


def test_the_page_shows_each_currency_and_explains_the_adjustment(visit, stored):
    page = visit("/cost?period=2026-04")
    net = stored.dollars + stored.adjusted
    expect(page.get_by_role("note").first).to_contain_text(f"cost €{stored.euros:.2f} and ${net:.2f}.")
    euros, dollars = (page.get_by_role("region", name=f"Booked in {code}") for code in ("EUR", "USD"))
    expect(dollars.get_by_role("note")).to_contain_text(
        re.compile(rf"-\${-stored.adjusted:.2f} for March 2026.*repriced on .* by ada: “contract with llm”")
    )
    expect(dollars.locator("tfoot td.number")).to_contain_text(
        [f"${stored.dollars:.2f}", f"-${-stored.adjusted:.2f}", f"${net:.2f}"]
    )
    vision = dollars.get_by_role("row").filter(has_text="vision")
    expect(vision.locator("td.number")).to_contain_text(["$2.29", "-$11.52", "$9.23 credit", "$2.29"])
    expect(dollars.get_by_label("Rates").get_by_role("row").filter(has_text="big")).to_contain_text(
        [re.compile(r"This period\$6\.88"), re.compile(r"taken back\$6\.88"), re.compile(r"anew\$4\.00")]
    )
    expect(euros.get_by_label("Rates")).to_contain_text("€5.125")
    expect(euros).not_to_contain_text("$")
    expect(dollars).not_to_contain_text("€")
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_a_pool_and_a_workload_keep_each_currency(visit, served, stored):
    def booked(where):
        return [stored.total(f"{where} AND currency = '{code}'") for code in ("EUR", "USD")]

    euros, dollars = booked("pool = 'big'")
    both = f"€{euros:.2f} and ${dollars:.2f}"
    page = visit("/pool?in=test&name=big")
    page.get_by_role("link", name=f"{both} so far").click()
    expect(page.get_by_role("dialog").locator("tbody tr")).to_contain_text(
        [
            re.compile(rf"Now.*€20\.50/h{re.escape(both)}"),
            re.compile(r"01:10 .*Changed.*€20\.50/h€0\.00 and \$"),
            re.compile(r"Adjusted by -\$23\.04 for March 2026.*\$27\.52/h\$32\.00"),
            re.compile(r"Allocated.*\$27\.52/h\$0\.00"),
        ]
    )
    found = re.findall(
        r'pool_booked_cost\{.*currency="(\w+)".*pool="big".*\} (.*)', served.get("/metrics").text
    )
    assert {code: float(value) for code, value in found} == pytest.approx({"EUR": euros, "USD": dollars})

    euros, dollars = booked("workload = 'rank'")
    page = visit("/workload?in=test&namespace=ml&name=rank")
    expect(page.get_by_label("booked in EUR")).to_contain_text(f"Cost€{euros:.2f}")
    expect(page.get_by_label("booked in USD")).to_contain_text(
        f"Adjustment for March 2026-$5.76With adjustments${dollars:.2f}"
    )


def test_a_price_has_the_same_digits_on_every_page(visit):
    expect(visit("/?show=allocated&tab=prices").get_by_role("dialog")).to_contain_text("€5.125/h")
    expect(visit("/gpu?in=test&node=n2&id=0").get_by_role("region", name="Now")).to_contain_text("€5.125/h")


def test_the_chart_and_the_rates_add_up_to_the_statement(served, stored):
    spent = served.items("/cost/history", month="2026-04", currency="USD")
    assert sum(sum(each["usd"].values()) for each in spent) == pytest.approx(stored.dollars)
    assert sum(each["adjustments_usd"] for each in spent) == pytest.approx(stored.adjusted)
    rates = served.items("/cost/rates", month="2026-04", currency="USD")
    assert sum(each["amount"] for each in rates) == pytest.approx(round(stored.dollars + stored.adjusted, 2))


def test_a_csv_says_what_it_holds(served, books, stored):
    answer = served.get("/api/v1/cost/export?month=2026-04&cluster=test&project=llm")
    assert (
        "warpvane-cost-2026-04-by-team-cluster-test-project-llm.csv" in answer.headers["content-disposition"]
    )
    about = "period_start", "period_end", "timezone", "filter_cluster", "filter_project"
    assert {tuple(row[name] for name in about) for row in rows_of(answer)} == {
        ("2026-04-01T00:00:00+00:00", "2026-05-01T00:00:00+00:00", "UTC", "test", "llm")
    }
    rows = rows_of(served.get("/api/v1/cost/export?month=2026-04"))
    assert rows == books.csv("--month", "2026-04", "--by", "team")
    assert {row["team"] for row in rows} == {"(unallocated)", "vision", "speech", "search"}
    for currency, column, total in [
        ("USD", "usage", stored.dollars),
        ("USD", "adjustments", stored.adjusted),
        ("EUR", "total", stored.euros),
    ]:
        assert sum(Decimal(o[column]) for o in rows if o["currency"] == currency) == Decimal(f"{total:.2f}")
    for row in rows:
        assert Decimal(row["total"]) - Decimal(row["adjustments"]) == Decimal(row["usage"]) >= 0
        assert row["adjusted_months"] == ("2026-03" if Decimal(row["adjustments"]) else "")
    assert {(row["period_start"], row["period_end"]) for row in books.csv()} == {
        ("2026-03-01T00:00:00+00:00", "2026-04-01T02:00:00+00:00")
    }


def test_every_focus_row_costs_price_times_quantity_in_its_own_month(served, books, stored):
    rows = books.csv("--since", "2026-03-01", form="focus")
    for row in rows:
        hours = Decimal(row["PricingQuantity"])
        assert Decimal(row["ListCost"]) == Decimal(row["ListUnitPrice"]) * hours
        for name in ("BilledCost", "EffectiveCost", "ContractedCost"):
            assert Decimal(row[name]) == Decimal(row["ContractedUnitPrice"]) * hours
    sums = {}
    for row in rows:
        months = row["BillingPeriodStart"][:7], row["ChargePeriodStart"][:7]
        key = *months, row["BillingCurrency"], row["ChargeClass"]
        sums[key] = sums.get(key, 0) + float(row["BilledCost"])
    assert sums == pytest.approx(
        {
            ("2026-03", "2026-03", "USD", ""): stored.march,
            ("2026-04", "2026-04", "USD", ""): stored.dollars,
            ("2026-04", "2026-03", "USD", "Correction"): stored.adjusted,
            ("2026-04", "2026-04", "EUR", ""): stored.euros,
        }
    )
    exported = rows_of(served.get("/api/v1/cost/export?month=2026-04&format=focus"))
    assert exported == books.csv("--month", "2026-04", form="focus")


def test_the_terminal_leaves_no_currency_out_without_a_word(books, stored):
    shown = books.text("--month", "2026-04", "--by", "team")
    assert re.search(rf"All GPUs +4\.2 +{stored.euros:.2f} EUR", shown)
    assert re.search(r"vision +\$2\.29 +-\$11\.52 +-\$9\.23", shown)
    assert books.text("--month", "2026-03", "--currency", "eur") == (
        f"No GPU time is booked in EUR.\n--currency leaves out ${stored.march:.2f}.\n"
    )
    (other,) = books.json("--month", "2026-04", "--currency", "USD")["other_currencies"]
    assert (other["currency"], other["total_usd"]) == ("EUR", pytest.approx(stored.euros))


def test_a_closed_months_statement_says_that_it_was_adjusted_later(books, stored):
    assert f"adjusted by -${-stored.adjusted:.2f} after it was closed" in books.text("--month", "2026-03")


def test_a_project_sees_its_own_adjustment_and_rates_only(books, write):
    web = WebSettings(tokens=(Token("a", str(write(TOKEN)), "viewer", "ads"),))
    with serving_books(books, web=web) as client:
        client.headers["authorization"] = f"Bearer {TOKEN}"
        statement = client.api("/cost", month="2026-04", currency="USD")
        assert statement["adjustments_usd"] == {"2026-03": -5.76}
        assert [each["kind"] for each in statement["adjustment_causes"]] == ["reprice"]
        for path in ("?currency=USD&", "/rates?", "/export?", "/export?format=focus&"):
            answer = client.get(f"/api/v1/cost{path}month=2026-04")
            assert answer.status_code == 200
            assert not re.search("llm|big|vision", answer.text)


def test_a_month_that_is_closed_in_two_currencies_has_both_totals(database, database_url, tmp_path):
    books = Books(database_url, tmp_path).node(0, 60).book()
    books.settings(EUROS).node(0, 180).book()
    assert books.text("close", "2026-03", "--force") == "Closed 2026-03 (UTC) at 10.25 EUR and $6.88.\n"
    assert books.json("audit")["closed_months"][0]["other_currencies"] == {"USD": 6.88}
    query = "SELECT currency, total, other_currencies FROM report_closed_months"
    assert ask(database, query, other_currencies=JSON) == [("EUR", 10.25, {"USD": 6.88})]


def test_an_adjustment_that_only_moves_cost_between_teams_is_shown(tmp_path):
    books = Books(f"sqlite:///{tmp_path}/books.db", tmp_path).node(0, 60).hold(0, job("a", 0)).book()
    books.text("close", "2026-03")
    books.settings("billing.teams = [{name = 'nlp', namespaces = ['ml']}]").text(
        "reprice", "--month", "2026-03"
    )
    assert books.totals("--month", "2026-04", by="team") == {"nlp": "6.88", "(no team)": "-6.88"}
