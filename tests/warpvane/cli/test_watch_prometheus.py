"""`watch` and `collect` with `--prometheus`, as commands, on a made-up past that ends at the present."""

import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from detectors.workload.hang import HangSettings
from schemas.clock import to_ms
from schemas.events import Progress, Samples, Timed, as_recording
from sinks.database import tables
from sinks.database.connection import Database
from sinks.history.metric_reader import read_gpu_history
from stream_jobs.pipeline.clock.event_time import event_time_ms
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.commands import analyze, refusal, run_json, service, spawn
from tests.support.database_check import rows, stored_incidents, stored_ledger
from tests.support.exporter_series import gpu_labels, scraped, steady, uuid
from tests.support.followed_fleet import as_scraped, moved
from tests.support.kubernetes_namespace import WATCHER
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.scenarios import Scenario, at_minute
from tests.support.servers import STUCK, Replica, Served
from tests.support.services import free_ports, wait_for
from tests.support.telemetry import unpacked
from tests.support.watchdog import received_events

SLOW = {"sm_clock_mhz": 1500, "power_w": 540}


@contextmanager
def ending_now(series, minutes):
    """Gives the flags that reach it, and the times of its first and last steps."""
    end_ms = (time.time_ns() // 10**6 - 15_000) // 30_000 * 30_000
    Path("password").write_text(PASSWORD)
    # A sample at the very end of a step would be in the next one too.
    with prometheus_with(moved(series, end_ms - 7000 - at_minute(minutes))) as url:
        flags = "--prometheus", url, "--user", USER, "--password-file", "password"
        yield flags, end_ms - minutes * 60_000, end_ms


def with_xid(node, minutes, at):
    gauge = steady("DCGM_FI_DEV_XID_ERRORS", gpu_labels(node, 1) | {"cluster": "east"}, 0, minutes + 1)
    gauge.values.update({time_ms: 48 for time_ms in gauge.values if time_ms >= at_minute(at)})
    del gauge.values[at_minute(minutes + 0.5)]
    return [*as_scraped(Scenario(minutes, 2, 30, node=node).held_by(None), "east"), *scraped([gauge])]


def paged(webhook):
    return [
        kind for type, kind, _ in received_events(webhook) if type == "opened" and kind != "source_failing"
    ]


def test_the_first_start_reads_the_past_through_a_kill_and_alerts_on_the_present(webhook, one_database):
    minutes, log = 7 * 60, Path("watch.log")
    node = Scenario(minutes, 4, 30).set(60, 90, [2], **SLOW).set(minutes - 15, gpus=[1], **SLOW)
    with ending_now(as_scraped(node, "east"), minutes) as (source, first_ms, end_ms):
        command = "watch", *source, "--no-dashboard", "--webhook", webhook.url, "--database", one_database.url
        with service(log, *command):
            wait_for(lambda: webhook.received, log.read_text)
            wait_for(
                lambda: all(row.reached_ms for row in rows(one_database, tables.backfills)), log.read_text
            )
        with service(log, *command) as process:
            wait_for(lambda: log.read_text().count(": following 4 GPUs") > 1, log.read_text)
            wait_for(lambda: not rows(one_database, tables.backfills), log.read_text)
            process.terminate()
            assert process.wait() == 0
        analyzed = analyze(*source, "--since", "8h")["cost"]
    assert "INFO reading the past" in log.read_text()
    assert "Traceback" not in log.read_text()
    assert set(paged(webhook)) == {"throttling"}
    over, present = stored_incidents(one_database, "east")
    assert (over.resolution, {each["subject"] for each in webhook.received} >= {present.id}) == (
        "recovered",
        True,
    )
    assert over.id not in str(webhook.received)
    assert [each["state"] for each in run_json("nodes", "--database", one_database.url)["nodes"]] == [
        "suspect"
    ]

    cost = run_json("cost", "--database", one_database.url, "--since", "2d")["cost"]
    assert (cost["total_usd"], cost["gpu_hours"]) == (analyzed["total_usd"], analyzed["gpu_hours"])
    chart = read_gpu_history(one_database, "east", "n1", uuid("n1", 0), first_ms, end_ms).series
    assert set(chart["utilization_pct"][:-2]) == {99}
    assert rows(one_database, tables.baselines)


def run_until(condition, *command):
    with service(log := Path("services.log"), *command) as process:
        wait_for(condition, log.read_text, every_s=0.2)
        process.terminate()
        assert process.wait() == 0


def test_a_fleet_moves_to_kafka_with_its_ledger_and_its_open_incident(deployment, monkeypatch):
    monkeypatch.setenv("WARPVANE_PROMETHEUS_HISTORY_DAYS", "0")
    deployment.send("east", [])

    def published():
        return unpacked(deployment.read(deployment.kafka.telemetry_topic("east")))

    def finished_runs():
        samples = (each for each in published() if isinstance(each.message.event, Samples))
        return {each.message.collector_run for each in samples if event_time_ms(each) > end_ms}

    def booked():
        (cursor,) = rows(database, tables.ledger_cursors)
        return to_ms(cursor.booked_until), sum(each.gpu_ms for each in stored_ledger(database, "east"))

    def is_read():
        return [row.next_offset for row in rows(database, tables.clusters)] == [count]

    with (
        ending_now(with_xid("n1", 40, at=30), 40) as (source, _, end_ms),
        closing(Database(deployment.url)) as database,
    ):
        run_until(
            lambda: ": following" in Path("services.log").read_text(), "watch", *source, "--no-dashboard"
        )
        (before,), (watched_ms, watched_gpu_ms) = stored_incidents(database, "east"), booked()
        run_until(finished_runs, "collect", *source, "--state-dir", "first")
        # This one has lost its place, and sends everything again.
        run_until(lambda: len(finished_runs()) == 2, "collect", *source, "--state-dir", "second")
        count = len(published())
        run_until(is_read, "process")
        (after,), (until_ms, gpu_ms) = stored_incidents(database, "east"), booked()
    assert (after.id, after.summary, after.resolved_at) == (before.id, before.summary, None)
    assert until_ms > end_ms
    assert gpu_ms - watched_gpu_ms == 2 * (until_ms - watched_ms)


def test_with_the_kubernetes_watcher_a_fault_on_a_cordoned_node_is_muted(kube, webhook, one_database):
    cordoned, open_one = f"{kube.name}-a", f"{kube.name}-b"
    kube.node(cordoned, {"nvidia.com/gpu": "2"})
    by_a_person = f"/api/v1/nodes/{cordoned}?fieldManager=kubectl"
    kube.cluster.call("PATCH", by_a_person, {"spec": {"unschedulable": True}})
    kube.node(open_one, {"nvidia.com/gpu": "2"})
    nodes = (Scenario(30, 2, 30, node=name).held_by(None).silent(10, 31) for name in (cordoned, open_one))
    series = [each for node in (*nodes, Scenario(30, 2, 30)) for each in as_scraped(node, "east")]
    with ending_now(series, 30) as (source, _, _):
        flags = "--kubeconfig", kube.cluster.kubeconfig(WATCHER), "--database", one_database.url
        with service(
            log := Path("watch.log"), "watch", *source, *flags, "--no-dashboard", "--webhook", webhook.url
        ):
            wait_for(lambda: webhook.received, log.read_text)
    alerts = [each for each in stored_incidents(one_database, "east") if each.is_alert]
    assert [(each.kind, each.nodes) for each in alerts] == [("node_silent", (open_one,))]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("watch --match a=b", "--match goes with --prometheus"),
        ("watch --kubernetes", "--kubernetes goes with --prometheus"),
        ("watch --prometheus URL --node n1", "--node can't go with --prometheus"),
        ("watch --prometheus URL --match pod=a", "can't choose by pod"),
        ("watch --prometheus URL --no-dashboard", "can't reach Prometheus at 127.0.0.1"),
        ("collect --prometheus URL --output x.jsonl", "--output can't go with --prometheus"),
        ("collect --prometheus URL --state-dir .", "can't reach Prometheus at 127.0.0.1"),
    ],
)
def test_a_mistake_is_refused_at_the_start(arguments, words):
    assert words in refusal(*arguments.replace("URL", f"127.0.0.1:{free_ports(1)[0]}").split())


def test_a_shared_setting_does_not_make_a_nodes_collector_read_the_fleet(node, monkeypatch):
    monkeypatch.setenv("WARPVANE_PROMETHEUS_URL", f"127.0.0.1:{free_ports(1)[0]}")
    spawn("collect", "--output", "node.jsonl", "--duration", "0.5")
    assert '"samples"' in Path("node.jsonl").read_text()


def test_counters_alone_join_the_samples_of_a_nodes_own_collector(deployment):
    served = Served(6, cluster="east").set(3, **STUCK)
    deployment.send("east", [])

    def published():
        return unpacked(deployment.read(deployment.kafka.telemetry_topic("east")))

    with ending_now(served.series(), 6) as (source, first_ms, _):
        command = "collect", *source, "--counters-only", "--state-dir", "state"
        run_until(lambda: len(published()) > 1, *command)
    counters = [Timed(event_time_ms(each), each.message.event) for each in published()]
    assert {type(each.event) for each in counters} == {Progress}
    own = [each._replace(time_ms=each.time_ms + first_ms - at_minute(0)) for each in Replica(7).events()]
    log = as_recording(sorted(own + counters, key=lambda each: each.time_ms), "both")
    # Two readings without progress are 30 s apart.
    settings = DetectionSettings(hang=HangSettings(server_hold_s=30))
    (hang,) = MemoryRun("east", settings).run(log).incidents()
    assert "vLLM replica ml/chat-0 holds 15 requests" in hang.summary
