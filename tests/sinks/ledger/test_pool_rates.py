"""A pool's ledger shows only rates that were set, from when they applied. Its two GPUs start at 09:00."""

import pytest

from tests.support.billing import Books

CHEAP = "prices.usd_per_hour.H100 = 4"


@pytest.fixture
def books(tmp_path):
    return Books(f"sqlite:///{tmp_path}/books.db", tmp_path)


def book_until(books, minute):
    return books.node(0, minute, 2, pool="big").book()


def history(books):
    (pool,) = books.json("pools")["pools"]
    assert pool["entries"][-1]["running_cost"] == pytest.approx(books.json()["cost"]["total_usd"])
    return [(each["at"][11:16], each["hourly_rate"]) for each in pool["entries"]]


@pytest.mark.parametrize(
    ("since", "before"),
    [("2026-03-01", [("09:00", 8)]), ("2026-03-02T10:00", [("09:00", 13.76), ("10:00", 8)])],
)
def test_a_worker_that_keeps_the_old_price_after_a_repricing(books, since, before):
    book_until(books, 80).settings(CHEAP).text("reprice", "--since", since)
    assert history(books) == [*before, ("10:20", 8)]
    book_until(books.settings(""), 100)
    assert history(books) == [*before, ("10:20", 13.76), ("10:40", 13.76)]


def test_a_worker_that_restarts_with_a_new_price_within_an_hour(books):
    book_until(book_until(books, 80).settings(CHEAP), 150)
    assert history(books) == [("09:00", 13.76), ("10:20", 8), ("11:30", 8)]


def test_a_worker_that_learns_late_of_a_dated_rate(books):
    book_until(books, 80).settings("prices.rates = [{per_hour = 4, from = 2026-03-02T10:15:00}]")
    assert history(book_until(books, 150)) == [("09:00", 13.76), ("10:20", 8), ("11:30", 8)]


@pytest.mark.parametrize(
    ("start", "after"), [("10:10", [("10:10", 8), ("10:20", 8)]), ("10:30", [("10:20", 13.76)])]
)
def test_repricing_the_hour_under_way_uses_only_the_time_that_has_passed(books, start, after):
    book_until(books, 80).settings(f"prices.rates = [{{per_hour = 4, from = 2026-03-02T{start}:00}}]")
    books.text("reprice", "--month", "2026-03")
    assert history(books) == [("09:00", 13.76), *after]
    cheap_minutes = 10 if start == "10:10" else 0
    expected = (13.76 * (80 - cheap_minutes) + 8 * cheap_minutes) / 60
    assert books.json()["cost"]["total_usd"] == pytest.approx(expected)
    assert books.text("reprice", "--month", "2026-03") == "Nothing to adjust.\n"
    if cheap_minutes:
        assert history(book_until(books.settings(""), 100))[1:] == [
            ("10:10", 8),
            ("10:20", 13.76),
            ("10:40", 13.76),
        ]
