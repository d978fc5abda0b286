"""Worked examples of the rules in docs/cost.md, and the law that they all obey."""

from contextlib import closing
from decimal import Decimal
from fractions import Fraction
from itertools import count

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schemas.cluster import Pod, VirtualGpu
from schemas.events import Bindings
from sinks.database import tables
from sinks.database.connection import Database
from tests.support.billing import Books, job, listed_node
from tests.support.database_check import rows


@pytest.fixture
def books(tmp_path):
    return Books(f"sqlite:///{tmp_path}/books.db", tmp_path)


def test_full_gpus(database_url, tmp_path):
    books = Books(database_url, tmp_path).node(0, 120, 4, pct=lambda minute: 80 if minute <= 90 else 0)
    books.hold(0, job("train", 0, 1, 2)).book()
    assert books.bill() == {"train": {"busy": "30.96", "idle": "10.32"}, "": {"unallocated": "13.76"}}
    train, pool = (line["cost"] for line in books.json()["lines"])
    assert (train["energy_kwh"], pool["energy_kwh"]) == (3, 1)
    assert (train["requested_gpu_hours"], train["used_gpu_hours"], pool["requested_gpu_hours"]) == (6, 3.6, 0)
    assert train["source"] == "ledger estimate"
    assert "60%" in books.text()


def test_mig_loses_no_cent_to_rounding(books):
    slices = (job(f"{n}g", 0, share=round(n / 7, 9)) for n in (3, 2, 1))
    books.node(0, 24 * 60, every_s=200).hold(0, *slices).book()
    assert books.totals() == {"3g": "70.76", "2g": "47.18", "1g": "23.59", "": "23.59"}
    assert books.json()["lines"][0]["cost"]["total_usd"] == pytest.approx(6.88 * 24 * 3 / 7, abs=1e-5)


def test_seven_sevenths_leave_nothing(books):
    books.node(0, 30, every_s=10).hold(0, *(job(f"j{n}", 0, share=round(1 / 7, 9)) for n in range(7))).book()
    assert sorted(books.totals().values()) == ["0.49"] * 6 + ["0.50"]


def test_time_slicing(books):
    books.node(0, 60).hold(0, job("two", 0, share=0.5), job("one", 0, share=0.25)).book()
    assert books.totals() == {"two": "3.44", "one": "1.72", "": "1.72"}
    assert [line["cost"]["energy_kwh"] for line in books.json()["lines"]] == [0.25, 0.125, 0.125]


def test_vgpu_shares(books):
    def pod(name, memory_mib, cores_pct):
        own = {"name": name, "uid": name, "workload": name, "run": name, "namespace": "ml", "node": "n1"}
        return Pod(**own, state="running", virtual_gpus=(VirtualGpu("0", memory_mib, cores_pct),))

    books.cluster(0, pod("cores", 20_000, 30), pod("memory", 40_000, 10)).node(0, 60)
    books.hold(0, *(job(name, 0, share=0.1, pod=name) for name in ("cores", "memory"))).book()
    assert books.totals() == {"cores": "2.06", "memory": "3.44", "": "1.38"}


def test_a_price_change_in_mid_hour(books):
    books.settings("[[prices.rates]]\nfrom = 2026-03-02T09:35:00\nper_hour = 4")
    books.node(0, 60).hold(20, job("short", 0)).hold(50).book()
    assert books.totals() == {"short": "2.72", "": "2.96"}


@pytest.mark.parametrize(
    ("zone", "day", "after", "total"),
    [
        ("Europe/Berlin", "2026-03-29", "2026-03-30", "158.24"),
        ("Europe/Berlin", "2026-10-25", "2026-10-26", "172.00"),
        # It is half an hour off UTC in winter, and changes by half an hour.
        ("Australia/Lord_Howe", "2026-10-04", "2026-10-05", "161.68"),
    ],
)
def test_a_daylight_saving_day(zone, day, after, total, tmp_path):
    books = Books(f"sqlite:///{tmp_path}/books.db", tmp_path, f"{day}T00:00+14:00")
    books.settings(f"billing.timezone = '{zone}'").node(0, 40 * 60, every_s=1800).hold(0, job("a", 0)).book()
    assert books.totals("--since", day, "--until", after) == {"a": total}


def test_a_spot_node_that_vanishes(books):
    books.settings("[[prices.rates]]\ncapacity = 'spot'\nper_hour = 2.5")
    stays = listed_node("n2", pool="base")
    books.cluster(0, listed_node(pool="cheap", capacity_type="spot"), stays).cluster(44, stays)
    books.node(0, 42, 2).hold(0, job("train", 0, 1)).node(0, 120, name="n2").book()
    assert books.totals(by="pool") == {"cheap": "3.50", "base": "13.76"}
    (history,) = books.json("pools", "cheap")["pools"]
    assert [
        (each["at"][11:16], each["event"], each["hourly_rate"], each["running_cost"])
        for each in history["entries"]
    ] == [
        ("09:00", "Allocated", 5, 0),
        ("09:42", "Released", 0, 3.5),
    ]


def test_a_drained_gpu(books):
    books.cluster(0, listed_node()).node(0, 60, 2).hold(0, job("train", 0)).hold(30)
    books.cluster(15, listed_node(state="cordoned")).book()
    assert books.bill() == {"train": {"busy": "3.44"}, "": {"unallocated": "1.72", "unavailable": "8.60"}}


SHARES = st.lists(st.sampled_from([1 / 7, 3 / 7, 0.25, 0.3, 0.5, 1.0, 0.001]), max_size=5)
_databases = count()


@settings(max_examples=12)
@given(
    every_s=st.sampled_from([45, 70, 300]),
    holds=st.lists(st.tuples(st.floats(0, 150), SHARES), max_size=6),
    cordoned=st.integers(0, 200),
    gap=st.tuples(st.integers(1, 60), st.integers(0, 100)),
    change=st.integers(0, 11),
    zone=st.sampled_from(["UTC", "Asia/Kathmandu", "Europe/Berlin"]),
)
def test_it_all_adds_up_and_no_pod_costs_more_than_its_node(
    tmp_path, every_s, holds, cordoned, gap, change, zone
):
    books = Books(f"sqlite:///{tmp_path}/{next(_databases)}.db", tmp_path, "2026-03-31T17:00Z")
    rate = f"[[prices.rates]]\nfrom = 2026-03-31T18:{5 * change:02}:00Z\nper_hour = 1.2345"
    books.settings(f"billing.timezone = '{zone}'\n{rate}").cluster(0, listed_node())
    books.node(0, gap[0], 2, every_s=every_s, pct=lambda minute: minute % 7)
    books.node(sum(gap), sum(gap) + 105, 2, every_s=every_s).cluster(cordoned, listed_node(state="cordoned"))
    for minute, shares in holds:
        books.at(minute, Bindings("n1", tuple(job(f"j{n}", 0, share=own) for n, own in enumerate(shares))))
    books.book()

    minutes = Fraction(sum(gap) + 105)
    node = 2 * (Fraction("6.88") * (60 + 5 * change) + Fraction("1.2345") * (minutes - 60 - 5 * change)) / 60
    if minutes < 60 + 5 * change:
        node = 2 * Fraction("6.88") * minutes / 60
    apart, shared = books.json(), books.json("--unallocated", "shared")
    assert apart["cost"] == shared["cost"]
    assert apart["cost"]["total_usd"] == pytest.approx(float(node), abs=3e-6)
    assert all(
        0 <= line["cost"]["total_usd"] <= node / 2 + 1e-5
        for line in apart["lines"]
        if line["group"]["workload"]
    )
    cents = sum(map(Decimal, books.totals("--unallocated", "shared").values()))
    billed = sum(Decimal(row["BilledCost"]) for row in books.csv("--since", "2026-01-01", form="focus"))
    assert abs(Fraction(billed) - node) <= Fraction("0.000001")
    assert abs(Fraction(cents) - node) <= Fraction("0.005003")
    halves = [books.json("--month", month)["cost"]["total_usd"] for month in ("2026-03", "2026-04")]
    assert sum(halves) == pytest.approx(float(node), abs=6e-6)
    with closing(Database(books.url)) as database:
        for table in (tables.ledger, tables.ledger_days, tables.ledger_months, tables.ledger_pools):
            assert sum(row.gpu_ms for row in rows(database, table)) == 2 * minutes * 60_000
