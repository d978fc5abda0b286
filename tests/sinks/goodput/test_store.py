"""Goodput through the real store."""

from datetime import UTC, datetime
from decimal import Decimal
from random import Random
from zoneinfo import ZoneInfo

import pytest
from sqlalchemy import select, text

from schemas.clock import HOUR_MS, to_ms
from schemas.goodput import CAUSES, RunTime, WindowLosses
from schemas.ledger import Account
from schemas.store import Commit, Output
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope
from sinks.database.store import SqlStore
from sinks.goodput.reading import find_goodput
from sinks.incidents.handling import handle
from sinks.incidents.rows import read_stored
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support.billing import Books
from tests.support.commands import run, run_json
from tests.support.goodput import random_jobs
from tests.support.scenarios import H100, IDLE, WAITING, Scenario, records
from warpvane.settings.all import Settings

MIDNIGHT_MS = to_ms(datetime(2026, 3, 2, tzinfo=UTC))


def store_of(database):
    return SqlStore(database, Settings().price_list())


def play(database, log, cluster="test", rng=None):
    """With `rng`, commits come at any record, and the worker dies now and then."""
    runner = ClusterRunner(cluster, store_of(database), DetectionSettings())
    deaths = sorted(rng.sample(range(len(log)), 4)) if rng else []
    while runner.next_offset < len(log):
        runner.feed_record(log[runner.next_offset])
        if rng and rng.random() < 0.03:
            runner.commit(checkpoint=rng.random() < 0.15, changes_only=rng.random() < 0.3)
        if deaths and runner.next_offset > deaths[0]:
            del deaths[0]
            runner = ClusterRunner(cluster, store_of(database), DetectionSettings())
    runner.commit()


def commit(database, **output):
    store = store_of(database)
    store.commit(Commit("test", store.claim("test").epoch, 0, 0, None, Output(**output), [], None))


def time(hour, measure, hours, team="a"):
    account = Account(H100, "ml", f"job-{team}", team)
    return RunTime(MIDNIGHT_MS + hour * HOUR_MS, 60, account, f"run-{team}", measure, hours * HOUR_MS)


@pytest.fixture
def sqlite(tmp_path):
    database = Database(f"sqlite:///{tmp_path}/goodput.db")
    database.migrate()
    yield database
    database.close()


def test_restarts_and_replays_change_no_millisecond(sqlite):
    log = records(*random_jobs(Random(3)))
    play(sqlite, log, "steady")
    play(sqlite, log, "restarted", Random(1))

    def rows(cluster):
        table = tables.goodput_hours
        columns = (each for each in table.c if each.name not in ("cluster", "stored_at"))
        with sqlite.transaction(write=False) as connection:
            return sorted(connection.execute(select(*columns).where(table.c.cluster == cluster)))

    assert rows("restarted") == rows("steady")
    lost = find_goodput(sqlite, Scope("steady")).lost_gpu_hours_by_cause
    assert sum(map(bool, lost.values())) >= 4


def test_a_loss_is_stored_once_unless_the_clock_was_set_back(sqlite):
    loss = WindowLosses(2000, [time(0, "hang", 1)])
    commit(sqlite, cursors={"n1": 1}, run_times=[time(0, "idle", 8)], losses=[loss])
    commit(sqlite, losses=[loss._replace(end_ms=1000), loss])
    assert find_goodput(sqlite, Scope()).lost_gpu_hours_by_cause["hang"] == 1
    commit(sqlite, losses=[WindowLosses(500, [], is_step_back=True), loss._replace(end_ms=1000)])
    assert find_goodput(sqlite, Scope()).lost_gpu_hours_by_cause["hang"] == 2


def test_every_grouping_period_and_view_gives_the_same_figures(database):
    times = [time(hour, "busy", 4, team) for hour in range(-2, 26) for team in "ab"]
    times += [time(hour, measure, 3) for hour in (-1, 23) for measure in ("waiting", "hang")]
    commit(
        database, cursors={"n1": 1}, run_times=[*times, time(5, "redone", 1, "b"), time(5, "unmeasured", 7)]
    )
    whole = find_goodput(database, Scope())
    assert (whole.held_gpu_hours, whole.useful_gpu_hours, whole.goodput) == (231, 217, round(217 / 224, 6))
    assert whole.lost_usd == sum(whole.lost_usd_by_cause.values()) == 7 * Decimal("6.88")
    for by in ("day", "run", "workload", "team", "cluster", "user"):
        lines = find_goodput(database, Scope(), [by]).lines
        assert (sum(o.lost_usd for o in lines), sum(o.held_gpu_hours for o in lines)) == (whole.lost_usd, 231)

    def hung_by_day(scope, **more):
        lines = find_goodput(database, scope, ["day"], only={"team": "a"}, **more).lines
        return {line.group["day"]: line.lost_gpu_hours_by_cause["hang"] for line in lines}

    assert hung_by_day(Scope()) == {"2026-03-01": 3, "2026-03-02": 3, "2026-03-03": 0}
    assert hung_by_day(Scope(), zone=ZoneInfo("Europe/Berlin")) == {
        "2026-03-01": 0,
        "2026-03-02": 3,
        "2026-03-03": 3,
    }
    late = Scope(since=datetime(2026, 3, 1, 23, 30, tzinfo=UTC), until=datetime(2026, 3, 3, 1, tzinfo=UTC))
    assert find_goodput(database, late).held_gpu_hours == 26 * 8 + 7
    with database.transaction(write=False) as connection:
        for view in ("report_goodput", "report_goodput_days"):
            names = ["useful_gpu_hours", "lost_usd", *(f"{cause}_usd" for cause in CAUSES)]
            found = connection.execute(
                text(f"SELECT {', '.join(f'SUM({o})' for o in names)} FROM {view}")
            ).one()
            wanted = 217, whole.lost_usd, *whole.lost_usd_by_cause.values()
            assert list(map(float, found)) == pytest.approx(list(map(float, wanted)))


def test_a_repricing_prices_lost_time_anew_and_the_bill_says_what_was_hung(sqlite, tmp_path):
    play(sqlite, records(Scenario(40, every_s=30).set(10, **WAITING)))
    books = Books(sqlite.url, tmp_path)
    assert books.bill() == {"train": {"busy": "18.35"}}
    assert "Goodput was 24% of the GPU time" in books.text()
    before = find_goodput(sqlite, Scope())
    books.settings("[prices.usd_per_hour]\nH100 = 3.44").text(
        "reprice", "--month", "2026-03", "--reason", "r"
    )
    for by in ("run", "team"):
        (line,) = find_goodput(sqlite, Scope(), [by]).lines
        assert (line.goodput, line.lost_usd) == (before.goodput, pytest.approx(before.lost_usd / 2))


@pytest.mark.parametrize(
    ("cause", "trouble"),
    [("hang", WAITING), ("slowdown", {"gpus": [2], "sm_clock_mhz": 1323, "power_w": 480})],
)
def test_a_false_positive_loses_nothing_while_it_goes_on_and_until_that_is_undone(database, cause, trouble):
    log = records(*(Scenario(40, node=o, every_s=30).held_by(o).set(10, **trouble) for o in "ab"))
    play(database, log[: len(log) * 3 // 4])

    def lost_by_run():
        lines = find_goodput(database, Scope(), ["run"]).lines
        assert find_goodput(database, Scope()).lost_usd == pytest.approx(sum(o.lost_usd for o in lines))
        return {line.group["run"]: line.lost_gpu_hours_by_cause for line in lines}

    with database.transaction(write=False) as connection:
        stored = read_stored(connection, tables.incidents.c.caused_by.is_(None))
    (id,) = (each.shown.id for each in stored if each.shown.run == "a")
    handle(database, [id], "false_positive", "ada", "")
    assert (lost_by_run()["a"][cause], lost_by_run()["b"][cause] > 0.2) == (0, True)
    play(database, log)
    assert sum(lost_by_run()["a"].values()) < 0.02
    handle(database, [id], "false_positive_undone", "ada", "")
    assert lost_by_run()["a"] == pytest.approx(lost_by_run()["b"], abs=0.02)


def test_a_hang_that_a_lesson_keeps_quiet_loses_nothing_either(sqlite):
    job = Scenario(80, every_s=30).set(10, 40, **WAITING).set(38, 41, **IDLE).held_by("train-2", 40)
    log = records(job.set(60, 68, **WAITING))
    play(sqlite, log[: len(log) * 45 // 80])
    with sqlite.transaction(write=False) as connection:
        (first,) = read_stored(connection)
    handle(sqlite, [first.shown.id], "false_positive", "ada", "")
    play(sqlite, log)
    with sqlite.transaction(write=False) as connection:
        assert len(read_stored(connection, tables.incidents.c.quieted_by.is_not(None))) == 1
    assert find_goodput(sqlite, Scope()).lost_gpu_hours_by_cause["hang"] == 0


def test_analyze_says_that_a_hung_job_was_not_useful(tmp_path):
    (path := tmp_path / "hung.csv").write_text(Scenario(40, every_s=30).set(10, **WAITING).csv(workload=True))
    found = run_json("analyze", path)
    details = found["goodput_details"]
    assert found["goodput"] == details["by_workload"][0]["goodput"] == pytest.approx(0.25, abs=0.02)
    assert details["lost_usd_by_cause"]["hang"] == details["lost_usd"] < found["cost"]["busy_usd"]
    printed = run("analyze", path, "--html", tmp_path / "hung.html").stdout
    assert "Goodput was 24% of the GPU time" in printed
    assert "<b>24%</b> of the GPU time that was held" in (tmp_path / "hung.html").read_text()
