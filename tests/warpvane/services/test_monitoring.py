"""Health, readiness, metrics and JSON logs, from the real commands."""

import json
import socket
import time
from contextlib import suppress

import httpx
from prometheus_client.parser import text_string_to_metric_families

from schemas.events import Message, Record, Samples
from tests.support.commands import refusal, service
from tests.support.node import collecting
from tests.support.scenarios import Scenario, records
from tests.support.services import free_ports, http_get, wait_for

GPU_IS_LOST = 15


def ask(port, path):
    with suppress(httpx.TransportError):
        answer = http_get(f"http://127.0.0.1:{port}{path}")
        return answer.status_code, answer.text
    return 0, ""


def metrics(port):
    samples = (
        each for family in text_string_to_metric_families(ask(port, "/metrics")[1]) for each in family.samples
    )
    return {(each.name.removeprefix("warpvane_"), *each.labels.values()): each.value for each in samples}


def test_the_services_say_how_they_fare_through_a_database_outage(
    deployment, postgres, webhook, tmp_path, monkeypatch
):
    log, (worker_port, notify_port), now_ms = tmp_path / "log", free_ports(2), time.time_ns() // 10**6
    old = records(Scenario(1, 4, 30).xid(0.5, 79))[:-1]
    fresh = Record(now_ms, Message(1, "test", len(old), 0, Samples("n2", 3_600_000, ("a", "b"), (), [])))
    deployment.send("lab", [*old, old[-1], (old[-1].time_ms, b"rubbish")])
    monkeypatch.setenv("WARPVANE_SERVICE_LOG_FORMAT", "json")
    webhook.outage = (503, {}, "")
    expected = {
        ("worker_lag_records", "lab"): 0,
        ("worker_dropped_total", "lab", "repeated"): 1,
        ("worker_dropped_total", "lab", "undecodable"): 1,
        ("gpus_expected", "lab"): 4,
        ("gpus_reporting", "lab"): 0,
        ("notify_waiting", "webhook"): 1,
        ("notify_failing", "webhook"): 1,
        ("outbox_age_seconds",): 0,
        ("ready",): 1,
    }

    def both():
        return metrics(worker_port) | metrics(notify_port)

    def statuses(path):
        return [ask(port, path)[0] for port in (worker_port, notify_port)]

    with (
        service(log, "process", "--listen", worker_port) as worker,
        service(log, "notify", "--listen", f"127.0.0.1:{notify_port}", "--webhook", webhook.url) as notify,
    ):
        wait_for(lambda: expected.items() <= both().items(), both)
        assert both()["notify_waiting_age_seconds", "webhook"] > 0
        deployment.send("lab", [fresh])
        wait_for(lambda: both()["gpus_reporting", "lab"] == 2, both)
        postgres.stop()
        try:
            wait_for(lambda: statuses("/readyz") == [503, 503], log.read_text)
            assert (statuses("/healthz"), both()["ready",]) == ([200, 200], 0)
            assert "database" in ask(worker_port, "/readyz")[1]
            for each in (worker, notify):
                each.terminate()
            assert [worker.wait(60), notify.wait(60)] == [0, 0]
        finally:
            postgres.start()
    lines = [json.loads(line) for line in log.read_text().splitlines()]
    assert {tuple(line) for line in lines} == {("time", "level", "logger", "message")}
    assert "s3cr3t" not in log.read_text()


def test_a_collector_counts_its_gpus(node):
    (port,) = free_ports(1)
    with collecting(node, "--listen", port):
        wait_for(lambda: ask(port, "/readyz") == (200, "ok\n"), "the collector")
        node.set(1, error=GPU_IS_LOST)
        wait_for(lambda: metrics(port)["node_gpus_reporting",] == 1, lambda: metrics(port))
        found = metrics(port)
        assert (found["node_gpus_expected",], found["node_problems", "gpu_lost"], found["ready",]) == (
            2,
            1,
            1,
        )
        assert ask(port, "/other")[0] == 404


def test_an_address_that_cannot_be_used_is_named(tmp_path):
    database = "--database", f"sqlite:///{tmp_path}/test.db"
    assert "listen must be PORT or HOST:PORT" in refusal("notify", "--listen", "http://x", *database)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert f"can't listen on 127.0.0.1:{port}" in refusal("notify", "--listen", port, *database)
