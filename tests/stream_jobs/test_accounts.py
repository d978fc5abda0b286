"""A cluster's accounts are written beside its alerts: once, under their own fence, and in no alert's way."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from sqlalchemy import text

from schemas.store import FencedError
from sinks.database import store, tables
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.history.baselines import reset_baselines
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner, MemoryRun
from tests.support.database_check import assert_stored_as_in_memory, play, rows
from tests.support.scenarios import Scenario, records, troubled_fleet
from tests.support.services import wait_for
from tests.support.workers import working

LOG = records(Scenario(12, 2, 30))
MIDDLE = len(LOG) * 2 // 3


def owner(database):
    return ClusterRunner("test", SqlStore(database, Prices(PriceSettings())), DetectionSettings())


def take(runner, log, checkpoint=True):
    for record in log[runner.next_offset :]:
        runner.feed_record(record)
    runner.commit(changes_only=True)
    return runner.take_accounts(checkpoint)


def test_accounts_that_are_written_late_or_never_change_no_row(one_database):
    log, chance = troubled_fleet(), random.Random(1)
    runner, write = owner(one_database), None
    for end in sorted(chance.sample(range(1, len(log)), 16)):
        for record in log[runner.next_offset : end]:
            runner.feed_record(record)
        runner.commit(changes_only=True)
        if chance.random() < 0.3:
            runner = owner(one_database)
        elif write:
            write()
        write = take(runner, log[:end], checkpoint=chance.random() < 0.4)
    play(one_database, log)
    assert_stored_as_in_memory(one_database, "test", log)


def test_a_checkpoint_has_the_baselines_of_its_own_moment(one_database):
    runner = owner(one_database)
    write = take(runner, LOG[:MIDDLE])
    for record in LOG[MIDDLE:]:
        runner.feed_record(record)
    write()
    then = MemoryRun("test", DetectionSettings()).run(LOG[:MIDDLE]).pipeline.baselines.rows()
    assert owner(one_database).pipeline.baselines.rows() == then != []


def change(statement):
    def run(database):
        with database.transaction() as connection:
            connection.execute(text(statement))

    return run


def reset(database):
    reset_baselines(database, [("test", "any", "any")])


lose_the_last_commit = change("UPDATE clusters SET next_offset = next_offset - 1")
lose_the_last_accounts = change("UPDATE account_fences SET commits = commits - 1")


@pytest.mark.parametrize("upset", [owner, reset, lose_the_last_commit, lose_the_last_accounts])
def test_accounts_are_refused_unless_all_before_them_stands(database, upset):
    runner = owner(database)
    take(runner, LOG[:MIDDLE])()
    before, write = rows(database, tables.ledger), take(runner, LOG)
    upset(database)
    with pytest.raises(FencedError):
        write()
    assert rows(database, tables.ledger) == before != []


def test_a_last_commit_is_refused_if_accounts_before_it_were_lost(one_database):
    runner = owner(one_database)
    take(runner, LOG[:MIDDLE])()
    lose_the_last_accounts(one_database)
    runner.feed_record(LOG[MIDDLE])
    with pytest.raises(FencedError):
        runner.commit(checkpoint=True)


@pytest.fixture
def slow_ledger(monkeypatch):
    """Holds a transaction that has written a ledger open, until the second event is set."""
    began, may_end, write = threading.Event(), threading.Event(), store.write_ledger

    def write_slowly(*arguments):
        write(*arguments)
        if arguments[-1]:
            began.set()
            may_end.wait(60)

    monkeypatch.setattr(store, "write_ledger", write_slowly)
    return began, may_end


def test_a_new_owner_waits_for_accounts_that_are_being_written(postgres_url, slow_ledger):
    began, may_end = slow_ledger
    with closing(Database(postgres_url)) as database, ThreadPoolExecutor() as threads:
        database.migrate()
        writing = threads.submit(take(owner(database), LOG[:MIDDLE]))
        assert began.wait(60)
        heir = threads.submit(play, database, LOG)

        def is_waiting():
            with database.transaction(write=False) as connection:
                own = "SELECT wait_event_type FROM pg_stat_activity WHERE datname = current_database()"
                return "Lock" in list(connection.scalars(text(own)))

        wait_for(is_waiting, "the claim to wait")
        may_end.set()
        writing.result()
        heir.result()
        assert_stored_as_in_memory(database, "test", LOG)


def test_an_xid_is_stored_while_its_clusters_ledger_is_being_written(deployment, slow_ledger):
    began, may_end = slow_ledger
    log = records(Scenario(12, 2, 30).xid(11, 79))
    deployment.send("lab", log[:MIDDLE])
    with working(deployment):
        try:
            assert began.wait(60)
            deployment.send("lab", log[MIDDLE:])
            wait_for(lambda: deployment.sql("SELECT 1 FROM incidents WHERE kind = 'xid'"), "the Xid")
            assert deployment.sql("SELECT 1 FROM ledger") == []
        finally:
            may_end.set()
        wait_for(lambda: deployment.sql("SELECT next_offset FROM clusters") == [(len(log),)], "the rest")
    deployment.assert_undisturbed("lab", log)
