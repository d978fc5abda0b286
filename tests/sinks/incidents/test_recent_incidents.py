"""A new owner gets the incidents that it may reopen, and the records stay right when it does."""

from contextlib import closing

import pytest
from sqlalchemy import inspect, text

from schemas.incidents import GpuRef
from sinks.database import tables
from sinks.database.connection import Database, upgrade_tables
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.alerting import Fleet
from tests.support.database_check import rows


@pytest.fixture
def worker(database, database_url, monkeypatch):
    with closing(Fleet(database, database_url, monkeypatch)) as made:
        yield made


def recent(database):
    claim = SqlStore(database, Prices(PriceSettings())).claim("prod")
    return {each.subject: each for each in claim.recent_incidents}


def test_it_gets_the_last_days_recoveries_as_the_pipeline_left_them(worker):
    worker.open("old")
    worker.resolve("old")
    worker.skip(86_500)
    names = "plain", "ack", "resolve", "false-positive", "false afterwards"
    worker.open(*names, "replaced", "open")
    for action in names[1:4]:
        worker.command("incidents", action, worker.incidents[action].id)
        worker.change(action, summary="It goes on.")
    worker.resolve(*names)
    worker.change("replaced", resolved_at=worker.now, resolution="replaced")
    for name in "false afterwards", "resolve", "replaced":
        worker.command("incidents", "false-positive", worker.incidents[name].id)
    assert recent(worker.database) == {name: worker.incidents[name] for name in names}
    # Retention spares a row with this for ever.
    assert not any(row.hidden_state for row in rows(worker.database, tables.incidents))
    for name in names:
        worker.reopen(name)
    assert recent(worker.database) == {}


def test_a_reopened_incident_is_one_open_row_that_blames_every_gpu_that_it_has_had(worker):
    id = worker.open_fault("a", worker.fault(resolved_at=worker.now))
    worker.resolve("a")
    worker.command("incidents", "false-positive", id)
    worker.reopen("a")
    worker.add_faults("a", worker.fault(index=4), gpus=(GpuRef("gpu-7", 4),))
    assert [row.closed_at for row in rows(worker.database, tables.incidents)] == [None]
    with worker.database.transaction(write=False) as connection:
        view = connection.execute(text("SELECT occurrences, resolved_at, adds_up FROM report_incidents"))
        blamed = connection.execute(text("SELECT gpu_index, adds_up FROM report_gpu_incidents ORDER BY 1"))
        assert (view.all(), blamed.all()) == ([(2, None, True)], [(3, True), (4, True)])


def test_an_upgrade_from_0012_finds_the_last_days_recoveries(database_url, one_database, monkeypatch):
    database_url = database_url.replace("test.db", "old.db")
    with closing(Fleet(one_database, f"sqlite:///{one_database.name}", monkeypatch)) as worker:
        for name in "old", "new":
            worker.skip(90_000)
            worker.open(name)
            worker.resolve(name)
    with closing(Database(database_url)) as old:
        with old.transaction() as connection:
            upgrade_tables(connection, "0012")
            for table in tables.clusters, tables.incidents:
                columns = [each["name"] for each in inspect(connection).get_columns(table.name)]
                for row in rows(one_database, table):
                    known = {name: getattr(row, name) for name in columns}
                    connection.execute(table.insert().values(known))
        old.migrate()
        assert recent(old) == {"new": worker.incidents["new"]}
