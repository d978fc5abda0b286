"""Baselines in the database, and `baselines show|reset`."""

import asyncio
import re
import signal
from math import isnan, nan

import pytest
from msgspec.structs import replace
from playwright.sync_api import expect
from sqlalchemy import event

from collectors.publishing.sender import UnavailableError
from collectors.settings import CollectSettings
from detectors.rules.settings import Rule
from schemas.store import (
    Baseline,
    Checkpoint,
    Commit,
    FencedError,
    Level,
    Output,
    PastRun,
    StoreUnavailableError,
)
from schemas.wire import encode_message
from sinks.alerts.storage_alarm import StorageAlarm
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support import dashboard_fleet
from tests.support.commands import refusal, run, run_json, service
from tests.support.pages import visiting
from tests.support.scenarios import H100, START_MS, Scenario, at_minute, records
from tests.support.services import wait_for
from warpvane.cli import watch
from warpvane.reports.terminal import IncidentFeed, new_console
from warpvane.services.alerting import make_routes
from warpvane.settings.all import Settings

DAY = tuple(Level(10 if hour < 12 else 80, 3600, 2) for hour in range(24))
TRAIN = Baseline(
    "ml/train",
    H100,
    START_MS,
    {"busy_clock_mhz": Level(1890.25, 21_600, 12.5), "utilization_pct": Level(45, 7200)},
    {"utilization_pct": (*DAY, *[Level(0, 0)] * 24)},
    (PastRun(3600, 46_000), PastRun(7200, None), PastRun(4000, 47_000)),
)
OTHERS = [
    replace(TRAIN, model="NVIDIA L4"),
    replace(TRAIN, workload="ml/serve"),
    replace(TRAIN, workload="web/serve"),
]


class Owner:
    def __init__(self, database, cluster="test"):
        self.store, self.cluster = SqlStore(database, Prices(PriceSettings())), cluster
        self.claim = self.store.claim(cluster)

    def save(self, *baselines):
        checkpoint = Checkpoint(0, b"", list(baselines))
        self.store.commit(Commit(self.cluster, self.claim.epoch, 0, 0, None, Output(), [], checkpoint))
        return self


@pytest.fixture
def owner(database, database_url, monkeypatch):
    monkeypatch.setenv("WARPVANE_DATABASE_URL", database_url)
    Owner(database, "west").save(TRAIN)
    return Owner(database).save(TRAIN, *OTHERS)


def shown(*flags):
    return [
        (each["cluster"], each["workload"], each["model"])
        for each in run_json("baselines", "show", *flags)["baselines"]
    ]


def test_all_of_a_baseline_comes_back(database):
    Owner(database).save(TRAIN)
    assert Owner(database).claim.checkpoint.baselines == [TRAIN]
    Owner(database).save(replace(TRAIN, hours={"power_w": (Level(nan, 0),) * 48}))
    assert isnan(Owner(database).claim.checkpoint.baselines[0].hours["power_w"][47].mean)


def test_only_what_changed_is_written(owner, database):
    written = []

    @event.listens_for(database._engine, "before_execute")
    def note(connection, statement, many, one, options):
        if getattr(getattr(statement, "table", None), "name", "") == "baselines":
            written.extend(row.get("workload", "a deletion") for row in many or [one])

    owner.save(TRAIN, *OTHERS)
    assert written == []
    owner.save(replace(TRAIN, runs=()), *OTHERS[:2])
    assert written == ["ml/train", "a deletion"]
    assert len(shown("--cluster", "test")) == 3


def test_show(owner):
    assert shown("--workload", "train", "--model", "h100") == [
        (name, "ml/train", H100) for name in ("test", "west")
    ]
    assert len(shown("--limit", 2)) == 2
    page = run("baselines", "show", "--cluster", "west").stdout
    for expected in (
        f"ml/train on {H100} in west",
        "1,890 ± 12.5 MHz",
        f"weekdays 00h {'▁' * 12}{'█' * 12} 23h  10 to 80 %",
        "3 recent runs; the median takes 1 h 7 min, and 46,500 MiB at its peak",
    ):
        assert expected in page
    assert "weekends" not in page


def test_a_rules_baseline_is_shown_under_the_rules_own_name(one_database):
    database_url = "sqlite:///test.db"
    rule = Rule(name="Warm_memory-2_c", when="temperature_c > baseline(temperature_c) + 10")
    scenario = Scenario(40, 1, every_s=30).held_by("train-1").set(0, steady=True, temperature_c=61)
    store = SqlStore(one_database, Prices(PriceSettings()))
    runner = ClusterRunner("test", store, DetectionSettings(rules=(rule,)))
    for record in records(scenario):
        runner.feed_record(record)
    runner.commit(checkpoint=True)

    assert re.search(
        r"temperature \(rule Warm_memory-2_c\) +61 °C +from \d+ min",
        run("baselines", "show", "--database", database_url).stdout,
    )
    with dashboard_fleet.serving(database_url) as client, visiting(client) as visit:
        (baseline,) = client.api("/workload", cluster="test", namespace="ml", workload="train")["baselines"]
        assert [(each["rule"], each["metric"]) for each in baseline["of_rules"]] == [
            (rule.name, "temperature_c")
        ]
        assert not any(rule.name in each["metric"] for each in baseline["usual"])
        page = visit("/workload?in=test&namespace=ml&name=train")
        expect(page.locator("dt:text-is('Temperature (rule Warm_memory-2_c)') + dd")).to_have_text("61 °C")


def test_reset_takes_only_what_it_is_told_to(owner):
    before = shown()
    assert "--all" in refusal("baselines", "reset")
    assert "--all" in refusal("baselines", "reset", "--cluster", "test")
    assert "empty" in refusal("baselines", "reset", "--workload", "train", "--model", "")
    assert "ml/serve and web/serve" in refusal("baselines", "reset", "--workload", "serve")
    assert "there are ml/train" in refusal("baselines", "reset", "--workload", "ml/trian")
    assert "model '%'" in refusal("baselines", "reset", "--model", "%")
    assert shown() == before

    done = run_json("baselines", "reset", "--cluster", "test", "--workload", "train", "--model", "H100")
    assert done == {"reset": [{"cluster": "test", "workload": "ml/train", "model": H100}]}
    assert shown() == [each for each in before if each != ("test", "ml/train", H100)]
    assert "Reset 4 baselines" in run("baselines", "reset", "--all").stdout
    assert shown() == []


def test_a_reset_tells_the_owner_to_reload_and_leaves_other_clusters_alone(owner, database):
    west = Owner(database, "west")
    run_json("baselines", "reset", "--cluster", "test", "--all")
    with pytest.raises(StoreUnavailableError, match="were reset"):
        owner.save(TRAIN)
    west.save(TRAIN)
    assert Owner(database).claim.checkpoint.baselines == []
    with pytest.raises(FencedError, match="another owner"):
        owner.save(TRAIN)


def test_a_reset_holds_although_a_running_worker_remembers(deployment, tmp_path):
    changed = Scenario(50, 2, every_s=30).held_by("train-2", 30).set(30, sm_clock_mhz=1980, power_w=500)
    log, output = (
        records(changed, Scenario(50, 1, 30, node="n2").held_by("other-1"))[:-1],
        tmp_path / "worker.log",
    )
    middle = next(offset for offset, record in enumerate(log) if record.time_ms > at_minute(31))

    def learned_after(count):
        wait_for(lambda: deployment.sql("SELECT next_offset FROM snapshots") == [(count,)], output.read_text)
        return {
            each["workload"]: each["levels"]["busy_power_w"]
            for each in run_json("baselines", "show")["baselines"]
        }

    assert run("migrate").returncode == 0
    deployment.send("lab", log[:middle])
    with service(output, "process") as worker:
        assert learned_after(middle)["ml/train"]["mean"] > 600
        run_json("baselines", "reset", "--workload", "ml/train")
        deployment.send("lab", log[middle:])
        learned = learned_after(len(log))
        worker.send_signal(signal.SIGTERM)
        assert worker.wait(60) == 0

    assert learned["ml/train"]["mean"] == pytest.approx(500, rel=0.02)
    assert learned["ml/train"]["learned_s"] < 21 * 60 < 35 * 60 < learned["ml/other"]["learned_s"]
    assert "baselines of cluster lab were reset" in output.read_text()


def test_watch_reloads_after_a_reset_and_goes_on(owner, database):
    prices = Prices(PriceSettings())
    settings = Settings(collect=CollectSettings(cluster="test"))
    alarm = StorageAlarm(make_routes(settings.notify))
    destination = watch._InProcess(settings, owner.store, IncidentFeed(new_console(), prices), alarm)
    xid = records(Scenario(0, 1).xid(0, 79))

    async def send_twice():
        await destination.connect()
        run_json("baselines", "reset", "--all")
        with pytest.raises(UnavailableError):
            await destination.send([encode_message(record.message) for record in xid])
        await destination.connect()
        await destination.send([encode_message(record.message) for record in xid])
        await destination.close()

    asyncio.run(send_twice())
    assert "xid" in [each["kind"] for each in run_json("incidents")["incidents"]]
    assert ("test", "web/serve", H100) not in shown()
