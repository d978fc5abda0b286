"""The order in which a workload's runs are told."""

import pytest

from schemas.runs import Attempt, Exit
from sinks.runs.search import latest_runs
from sinks.runs.writing import write_attempts
from tests.support.scenarios import START_MS


@pytest.mark.parametrize("ids", ["ab", "ba"])
def test_a_run_that_fails_in_the_second_of_its_successor_comes_before_it(database, ids):
    times = {"started_ms": START_MS, "ended_ms": START_MS}
    attempts = {
        id: Attempt(id=id, cluster="c", run=how, source="kubernetes", exit=Exit(START_MS, how), **times)
        for id, how in zip(ids, ("failed", "succeeded"), strict=True)
    }
    with database.transaction() as connection:
        write_attempts(database, connection, attempts, [])
        assert latest_runs(connection, most=2) == ["succeeded", "failed"]
