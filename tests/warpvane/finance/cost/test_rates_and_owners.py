"""Rates, owners, sharing and exports."""

import io
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import pytest
from rich.console import Console

from schemas.clock import to_ms
from schemas.cluster import Pod
from schemas.ledger import LEDGER_STATES, Account, Charge, Rate
from sinks.ledger.billing import BillingSettings, TeamRule
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.billing import Books, job, listed_node
from tests.support.commands import analyze, refusal, run, run_json
from tests.support.scenarios import H100, Scenario
from warpvane.finance.cost.printing import print_cost
from warpvane.finance.cost.statement import cost_lines
from warpvane.settings.all import load_settings


@pytest.fixture
def books(tmp_path):
    return Books(f"sqlite:///{tmp_path}/books.db", tmp_path)


@pytest.mark.parametrize(
    "spellings",
    [
        ("NVIDIA A100-SXM4-80GB", "nvidia-a100-80gb", "A100 80 GB"),
        ("NVIDIA A100-SXM4-40GB", "NVIDIA-A100-SXM4-40GB-MIG-7g.80gb", "NVIDIA-A100-SXM4-40GB-SHARED"),
        ("NVIDIA H100 80GB HBM3", "nvidia-h100-80gb", "nvidia-h100-mega-80gb", "NVIDIA-H100-80GB-HBM3"),
        ("NVIDIA H200", "nvidia-h200-141gb", "h200"),
        ("Tesla T4", "nvidia-tesla-t4", "Tesla-T4-SHARED", "nvidia-tesla-t4-vws"),
    ],
)
def test_any_spelling_of_a_model_prices_the_card(spellings):
    assert len({Prices(PriceSettings()).rate(each) for each in spellings}) == 1
    for each in spellings:
        prices = Prices(PriceSettings({each: Decimal("9.5")}))
        assert (prices.rate(spellings[0]).usd_per_hour, prices.rate("NVIDIA L4").usd_per_hour) == (
            9.5,
            Decimal("0.8048"),
        )


def test_a_price_for_one_variant_stays_with_it():
    prices = Prices(PriceSettings({"H100": Decimal(2), "H100 HBM3": Decimal(3)}))
    assert [prices.rate(model).usd_per_hour for model in (H100, "NVIDIA H100 PCIe")] == [3, 2]


def test_a_label_that_repeats_the_namespace_is_no_slurm_account():
    pod = Account(H100, "vision", "train", "vision", capacity="on_demand")
    assert BillingSettings(teams=(TeamRule("hpc", accounts=("*",)),)).attribute("test", pod) == pod


@pytest.mark.parametrize("width", [30, 80])
def test_a_narrow_terminal_cuts_no_name_and_no_figure(width):
    charges = [Charge(state, 10**11, Rate(Decimal(3), True), 10**13, 10**12) for state in LEDGER_STATES]
    console = Console(file=io.StringIO(), width=width)
    print_cost(console, *cost_lines({("research",): charges}, ["team"]), "Team", brief=False)
    shown = console.file.getvalue()
    assert (shown.count("research"), shown.count("$416,666.67"), shown.count("$83,333.3")) == (2, 2, 10)


def test_the_most_exact_rate_whose_time_has_come_wins(write):
    rates = """billing = {timezone = "America/New_York", pools = [{name = "rack-*", capacity = "owned"}]}
    prices.usd_per_hour.T4 = 0.1
    prices.rates = [
        {model = "H100", per_hour = 5},
        {model = "H100", per_hour = 4, from = 2026-04-01},
        {model = "H100", per_hour = 3, cluster = "eu"},
        {model = "H100", per_hour = 2, capacity = "spot"},
        {pool = "de*", per_hour = 1, from = "2026-05-01 12:00"},
        {capacity = "owned", per_hour = 0.5},
    ]"""
    prices = load_settings(write(rates, "rates.toml"), {}, {}).price_list()

    def rate(at, *place, model=H100):
        return float(prices.rate(model, *place, at_ms=to_ms(datetime.fromisoformat(at))).usd_per_hour)

    assert [rate("2026-04-01T03:59Z"), rate("2026-04-01T04:00Z"), rate("2026-06-01T00:00Z", "eu")] == [
        5,
        4,
        3,
    ]
    assert [rate(f"2026-05-01T{hour}:00Z", "eu", "deal", "spot") for hour in (15, 16)] == [2, 1]
    assert [rate("2026-06-01T00:00Z", "us", pool, model="Tesla T4") for pool in ("rack-1", "cloud")] == [
        0.5,
        0.1,
    ]
    assert run_json("cost", "prices", "--config", "rates.toml")["rates"][0]["pool"] == "de*"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[[prices.rates]]\nper_hour = 1\nfrom = 2026-04-01T10:07:00", "multiple of five minutes"),
        ("[[prices.rates]]\nper_hour = 1\nfrom = 'April'", "a date or a time"),
        ("[[prices.rates]]\nper_hour = 1\nfrom = 10:00:00", "a date or a time"),
        ("[[prices.rates]]\nper_hour = 1\nform = 2026-04-01", "did you mean from"),
        ("[[prices.rates]]\nper_hour = -1", "from 0 to"),
        ("[[prices.rates]]\nmodel = 'H100'", "per_hour"),
        (
            "prices.rates = [{per_hour = 1, model = 'h100'}, {per_hour = 2, model = 'NVIDIA H100'}]",
            "rates 1 and 2",
        ),
        ("prices.currency = 'euro'", "three capitals"),
        ("billing.timezone = 'Berlin'", "not a zone"),
        ("[[billing.pools]]\nname = 'a'", "a project or a capacity"),
        ("[[billing.teams]]\nname = 'a'\ncost_center = 'b'", "did you mean cost_centre"),
    ],
)
def test_bad_prices_get_one_line(content, cause, write):
    assert cause in refusal("cost", "prices", "--config", write(content, "bad.toml"))


def test_owners_come_from_labels_and_then_from_rules(books):
    books.settings("""[billing]
    pools = [{name = "big", cluster = "other", project = "no"}, {name = "b*", project = "llm"}]
    teams = [{name = "vision", cost_centre = "CC-1", namespaces = ["cv-*"], accounts = ["seg"]}]""")
    names = {"name": "a", "uid": "a", "workload": "a", "run": "a", "namespace": "cv-dev", "node": "n1"}
    labelled = Pod(**names, state="running", team="speech", user="ada", cost_centre="CC-9")
    slurm = job("bob/c", 2, namespace="seg", team="seg", user="bob")
    books.cluster(0, listed_node(pool="big", gpu_model="nvidia-l4"), labelled).node(0, 60, 4, model=None)
    books.hold(0, job("a", 0, namespace="cv-dev", pod="a"), job("b", 1, namespace="cv-prod"), slurm).book()
    lines = books.json("--by", "workload,team", "--by", "cost_center,user,project,model")["lines"]
    assert sorted(tuple(line["group"].values())[1:] for line in lines) == [
        ("", "", "", "", "llm", "nvidia-l4"),
        ("a", "speech", "CC-9", "ada", "llm", "nvidia-l4"),
        ("b", "vision", "CC-1", "", "llm", "nvidia-l4"),
        ("bob/c", "vision", "CC-1", "bob", "llm", "nvidia-l4"),
    ]
    assert books.text("reprice", "--month", "2026-03") == "Nothing to adjust.\n"
    assert "is none of" in refusal(*books.command("--by", "colour"))


def test_unallocated_cost_is_shared_within_its_pool(books):
    books.node(0, 60, 8, pool="used").hold(0, job("a", 0), job("b", 1, 2, 3)).node(
        0, 60, name="n2", pool="empty"
    ).book()
    assert books.bill("--unallocated", "shared") == {
        "a": {"busy": "6.88", "unallocated": "6.88"},
        "b": {"busy": "20.64", "unallocated": "20.64"},
        "": {"unallocated": "6.88"},
    }
    assert "2 more" in books.text("--top", 1)


def test_names_stay_text_in_a_spreadsheet_and_a_terminal(books):
    names = ["=1+1", "+x", "-x", "@x", " =x", "a;=b", 'a,"b"', "[bold]é"]
    books.node(0, 60, 8).hold(0, *(job(name, gpu) for gpu, name in enumerate(names))).book()
    safe = {"'=1+1", "'+x", "'-x", "'@x", "' =x", "a;'=b", 'a,"b"', "[bold]é"}
    focus = books.csv("--month", "2026-03", form="focus")
    assert set(books.totals()) == {row["x_Workload"] for row in focus} == safe
    assert {(row["ChargePeriodStart"], row["ChargePeriodEnd"], row["BilledCost"]) for row in focus} == {
        ("2026-03-01T00:00:00Z", "2026-04-01T00:00:00Z", "6.88")
    }
    assert "ml/[bold]é" in books.text()
    assert books.text("--month", "2020-01", "--format", "focus").startswith("BilledCost,")


def test_a_pool_grows_shrinks_and_runs_on_at_its_rate(tmp_path):
    start = datetime.now(UTC).replace(second=0, microsecond=0) - timedelta(minutes=100)
    books = Books(f"sqlite:///{tmp_path}/books.db", tmp_path, start.isoformat())
    nodes = [listed_node(name, pool="big") for name in ("n1", "n2", "n3")]
    books.cluster(0, *nodes).cluster(61, nodes[0]).node(0, 90)
    books.node(30, 60, 2, name="n2").node(30, 60, name="n3").book()
    (history,) = books.json("pools", "big")["pools"]
    *past, now = history["entries"]
    assert [(each["event"], each["gpus"], each["running_cost"], each["source"]) for each in past] == [
        ("Allocated", {H100: 1}, 0, "ledger estimate"),
        ("Changed", {H100: 4}, 3.44, "ledger estimate"),
        ("Changed", {H100: 1}, 17.2, "ledger estimate"),
    ]
    assert (now["event"], now["source"]) == ("Now", "rate estimate")
    since_booked_h = (datetime.fromisoformat(now["at"]) - start - timedelta(minutes=90)) / timedelta(hours=1)
    assert now["running_cost"] == pytest.approx(20.64 + 6.88 * since_booked_h)
    assert "there is no pool 'bug'; there are big" in refusal(*books.command("pools", "bug"))


def test_an_incident_costs_what_its_pool_does_in_the_users_currency(books):
    books.settings("prices = {currency = 'EUR', rates = [{pool = 'big', per_hour = 6}]}")
    books.node(0, 40, pool="big", pct=lambda minute: 0).hold(0, job("nap", 0)).book()
    flags = "incidents", "--database", books.url
    (incident,) = run_json(*flags)["incidents"]
    assert (incident["usd_per_hour"], incident["currency"], incident["pool"]) == (6, "EUR", "big")
    assert " EUR" in run(*flags).stdout


def test_analyze_follows_dated_rates_unless_a_price_is_passed(write):
    table = write(Scenario(60, 1, every_s=60).csv())
    config = write("[[prices.rates]]\nfrom = 2026-03-02T09:30:00\nper_hour = 4", "rates.toml")
    assert analyze(table, "--config", config)["cost"]["total_usd"] == 5.44
    assert analyze(table, "--config", config, "--price", 2)["cost"]["total_usd"] == 2
