"""Random days of faults, repairs, outages and people's actions, through the pipeline, store and notifier.

SEEDS=20 runs the first twenty, and SEEDS=7-7 only that one. A seed always gives the same faults.
"""

import os
from contextlib import closing

import pytest

from sinks.database.connection import Database
from tests.support.oracle import Oracle
from tests.support.random_days import RandomDays
from tests.support.system import running
from tests.support.world import World


def seeds():
    first, _, last = os.environ.get("SEEDS", "3").rpartition("-")
    return range(int(first or 1), int(last) + 1)


def check(database, seed):
    with running(World(), database) as system:
        RandomDays(system, seed).play()
    oracle = Oracle(system.world, system.platform)
    if oracle.violations:
        pytest.fail(f"seed {seed} (SEEDS={seed}-{seed})\n{oracle.report()}", pytrace=False)
    assert len(oracle.due_s) >= 3, "these days prove too little"


@pytest.mark.parametrize("seed", seeds())
def test_every_fault_is_named_and_no_alert_ends_before_its_fault(one_database, seed):
    check(one_database, seed)


def test_the_same_holds_on_postgres(postgres_url):
    with closing(Database(postgres_url)) as database:
        database.migrate()
        check(database, 0)
