"""Summing a pool's uneventful hours changes nothing in its history."""

from decimal import Decimal
from random import Random

import pytest

from schemas.clock import HOUR_MS, to_datetime
from sinks.database import tables
from sinks.ledger import pool_bookings
from sinks.ledger.pool_bookings import Terms, condensed
from sinks.ledger.pool_history import find_pools
from sinks.ledger.prices import Prices, PriceSettings

START_MS, HOURS = 1_772_442_000_000, 200
USUAL = Terms(0, 60, "H100", "", Decimal(4), True, "USD", "", "")
OTHERS = {
    "minutes": 30,
    "model": "A100",
    "capacity": "spot",
    "usd_per_hour": Decimal(5),
    "priced": False,
    "currency": "EUR",
    "for_month": "2026-01",
    "project": "vision",
}


def store_a_pool(connection, random, pool):
    place = {"cluster": "prod", "pool": pool, "state": "busy"}
    for number in range(random.randint(1, 5)):
        terms = USUAL._asdict() | {name: other for name, other in OTHERS.items() if random.random() < 0.3}
        first, last = sorted(random.sample(range(HOURS), 2))
        rows = [
            {"hour": to_datetime(START_MS + hour * HOUR_MS), "key": f"{pool}/{number}", **place, **terms}
            | {"gpu_ms": 3600 * (random.randrange(9000) if random.random() < 0.99 else -100)}
            for hour in range(first, last)
            if hour == first or random.random() < 0.99
        ]
        connection.execute(tables.ledger_pools.insert(), rows)
        at = to_datetime(START_MS + random.randrange(HOURS * HOUR_MS))
        holdings = [[pool, terms["model"], random.choice(["", "spot", "reserved"]), 8]]
        change = {"cluster": "prod", "node": f"{pool}/{number % 3}", "changed_at": at, "stored_at": at}
        connection.execute(tables.pool_changes.insert().values(holdings=holdings, **change))


def test_any_history_is_the_same_as_hour_by_hour(database, monkeypatch):
    with database.transaction() as connection:
        for seed in range(40):
            store_a_pool(connection, Random(seed), f"pool-{seed}")
    found = find_pools(database, Prices(PriceSettings()), "prod", None)
    monkeypatch.setattr(pool_bookings, "_summed", lambda hours, _: hours)
    assert len(found) == 40
    assert found == find_pools(database, Prices(PriceSettings()), "prod", None)


@pytest.mark.parametrize(("moments", "hours"), [([], [0, 1, 999]), ([500.5], [0, 1, 500, 501, 999])])
def test_a_steady_pool_comes_to_a_few_rows(moments, hours):
    bookings = {USUAL: {hour * HOUR_MS: 7 for hour in range(1000)}}
    found = condensed(bookings, [int(each * HOUR_MS) for each in moments], lambda terms: terms.model)
    assert [hour_ms // HOUR_MS for hour_ms, _, _ in found] == hours
    assert sum(gpu_ms for _, _, gpu_ms in found) == 7000
