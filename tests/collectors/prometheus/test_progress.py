"""Workloads' own counters in a real Prometheus, through each command that reads it."""

import time
from pathlib import Path

import pytest
from msgspec.structs import replace

from collectors.prometheus.api import PrometheusApi, TooMuchError
from collectors.prometheus.fleet import CounterReader, FleetReader
from collectors.prometheus.progress import ProgressQueries
from collectors.settings import PrometheusSettings
from schemas.clock import to_datetime
from schemas.events import Progress, Target
from sinks.database.backfills import due_backfills
from sinks.database.store import SqlStore
from tests.support.commands import analyze, refusal, run_json
from tests.support.database_check import stored_incidents
from tests.support.followed_fleet import as_scraped, follow
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.scenarios import IDLE, Scenario, at_minute, minute_of
from tests.support.scraping import scraping
from tests.support.servers import SGLANG, STEPS, STUCK, TRITON, LiveServers, Served, progress_events
from tests.support.services import wait_for
from warpvane.doctor.progress import check_progress
from warpvane.services.backfill_process import read_past
from warpvane.settings.all import Settings

MINUTES = 28


@pytest.fixture(scope="module")
def url():
    def node(name, pod):
        return Scenario(MINUTES, 1, 30, node=name).held_by(pod)

    nodes = (
        node("n1", "chat-0"),
        node("n2", "train-0").set(3, **IDLE),
        node("n3", None).set(memory_used_mib=0),
    )
    served = (
        Served(MINUTES, "chat-0", every_s=15, cluster="east").set(20, **STUCK),
        Served(MINUTES, "chat-0", every_s=15, cluster="east", job="scraped-twice").set(20, **STUCK),
        Served(MINUTES, "chat-0", cluster="west", instance="namesake").restart(5).missing(8, 15),
        Served(MINUTES, "train-0", STEPS, cluster="east").set(3, output=0),
        Served(MINUTES, "", TRITON, cluster="east", instance="n3:8002"),
        Served(MINUTES, "no-gpu", SGLANG, cluster="east"),
    )
    series = [each for own in nodes for each in as_scraped(own, "east")]
    with prometheus_with(series + [each for own in served for each in own.series()]) as url:
        yield url


@pytest.fixture
def settings(url):
    Path("password").write_text(PASSWORD)
    return PrometheusSettings(
        url, user=USER, password_file="password", progress_counters=("train_steps_total",)
    )


@pytest.fixture
def flags(settings):
    Path("named.toml").write_text('[prometheus]\nprogress_counters = ["train_steps_total"]')
    since, until = (to_datetime(at_minute(minute)).isoformat() for minute in (0, MINUTES))
    login = "--user", USER, "--password-file", "password"
    return "--prometheus", settings.url, *login, "--since", since, "--until", until


def engines(events):
    return [
        (at_ms, each) for at_ms, event, _ in events if isinstance(event, Progress) for each in event.engines
    ]


def test_analyze_finds_the_hangs_whatever_chooses_the_exporters(flags):
    match = "--match", "job=gpus,Hostname=~n.*,cluster=east"
    found = analyze(*flags, *match, "--config", "named.toml")["incidents"]
    server, job = (each["summary"] for each in found if each["kind"] == "hang")
    assert {server[:40], job[:40]} == {
        "The vLLM replica ml/chat-0 holds 15 requ",
        "train_steps_total of ml/train-0 has not ",
    }


def test_a_backtest_shows_what_naming_a_counter_would_add(flags):
    result = run_json("backtest", *flags, "--after", "named.toml")
    assert [each["after"]["workload"] for each in result["appeared"]] == ["train-0"]
    assert result["unchanged"] == 1


def test_watch_alerts_in_time_and_a_kill_repeats_nothing(settings, one_database):
    own = Settings(prometheus=replace(settings, progress_counters=()))
    follow(one_database, own, [19.5, 20, 20.5], is_killed=True)
    follow(one_database, own, [21, 21.5])
    (hang,) = [each for each in stored_incidents(one_database, "east") if each.kind == "hang"]
    assert (hang.workload_class, minute_of(hang.started_at), minute_of(hang.alerted_at)) == (
        "inference",
        20,
        21,
    )


def test_the_first_week_has_the_hangs_of_the_past(settings, one_database):
    own = Settings(prometheus=settings)
    # The present begins 30 minutes back, which is too late for the job's hang to be found there.
    follow(one_database, own, [MINUTES + 29], store=SqlStore(one_database, own.price_list(), history_days=1))
    read_past(one_database, own, due_backfills(one_database))
    hangs = [each for each in stored_incidents(one_database, "east") if each.kind == "hang"]
    assert {each.workload for each in hangs} == {"chat-0", "train-0"}


def test_a_fleet_with_no_counters_is_asked_for_none():
    queries = ProgressQueries(None, [], ["train_steps_total"])
    assert queries.read({"up", "DCGM_FI_DEV_GPU_UTIL"}, range(0, 60_000, 30_000)) == []


def test_stretches_change_nothing_and_counters_alone_are_the_same(settings):
    with PrometheusApi(settings) as api:
        whole = FleetReader(api, settings, "home").read(at_minute(18), at_minute(22))
        reader = CounterReader(api, settings, "home")
        cuts = (18, 18.5), (18.5, 21), (21, 21.5), (21.5, 22)
        alone = [each for cut in cuts for each in reader.read(*map(at_minute, cut)).get("east", ())]
    assert list(whole) == ["east"]
    assert engines(alone) == engines(whole["east"])
    assert {type(each.event) for each in alone} == {Progress}
    first = {each.target: each for at_ms, each in engines(alone) if at_ms == at_minute(19)}
    assert first[Target(node="n3")].server == "Triton"
    for pod in ("chat-0", "no-gpu"):
        assert (first[Target("ml", pod)].output, first[Target("ml", pod)].running) == (900 * 30, 12)


def test_a_reset_and_a_long_gap_are_unknown(settings):
    with PrometheusApi(settings) as api:
        west = CounterReader(api, settings, "home").read(at_minute(4), at_minute(16))["west"]
    minutes = {(at_ms - at_minute(0)) / 60_000 for at_ms, _ in engines(west)}
    assert minutes & {5, 5.5, 6, 8, 12, 15.5, 16} == {5, 6, 8, 16}


def test_too_many_counters_leave_the_gpus_watched(settings, monkeypatch):
    with PrometheusApi(settings) as api:
        for method in ("query", "query_range"):

            def refuse(query, *period, ask=getattr(api, method)):  # noqa: B008
                if "vllm" in query:
                    raise TooMuchError("too many samples")
                return ask(query, *period)

            monkeypatch.setattr(api, method, refuse)
        events = FleetReader(api, settings, "home").read(at_minute(18), at_minute(20))["east"]
    assert events
    assert engines(events) == []


def test_doctor_says_what_it_found_and_what_it_cannot_use(settings):
    with PrometheusApi(settings) as api:
        events = FleetReader(api, settings, "home").read(at_minute(1), at_minute(2.5))["east"]
    bare = Served(3, "train-0", {"output": SGLANG["output"]}, 120)
    events += progress_events(bare)
    found = check_progress((each.event for each in events), ["typo_total"], [])
    assert [each.detail for each in found] == [
        "it has no recent typo_total, which prometheus.progress_counters names",
        "SGLang on 2 targets, Triton on 1 target, train_steps_total on 1 target, vLLM on 1 target",
        "no GPU is known to belong to ml/no-gpu",
        "ml/train-0 can't be seen to hang, with no gauge of running or waiting requests",
        "a server is scraped only every 2 min, so its hang is found late",
    ]


def test_a_scraped_page_is_read_as_it_changes():
    servers = LiveServers(["n1"], gpus=1)
    with (
        scraping("prometheus", servers, 1) as server,
        PrometheusApi(settings := PrometheusSettings(server.url)) as api,
    ):

        def moved():
            now_ms = time.time_ns() // 10**6
            events = FleetReader(api, settings, "home", 1000).read(now_ms - 5000, now_ms - 1000)
            return [(each.replica, each.requests, each.moved) for _, each in engines(events.get("home", ()))]

        wait_for(lambda: ("ml/train-n1", 15, True) in moved(), server.log, every_s=0.5)
        servers.stuck_s["n1"] = time.monotonic()
        wait_for(lambda: ("ml/train-n1", 15, False) in moved(), server.log, every_s=0.5)


def test_mistakes_are_refused():
    Path("bad.toml").write_text('[prometheus]\nprogress_counters = ["steps{a=1}"]')
    assert "takes the names of metrics" in refusal(
        "analyze", "--prometheus", "127.0.0.1:1", "--config", "bad.toml"
    )
    Path("bad.toml").write_text('[prometheus]\nprogress_counters = ["trainer_uptime_seconds"]')
    assert "would hide hangs" in refusal("analyze", "--prometheus", "127.0.0.1:1", "--config", "bad.toml")
    assert "--counters-only goes with --prometheus" in refusal("collect", "--counters-only")
