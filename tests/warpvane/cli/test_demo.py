from collections import deque

import pytest

from tests.support.commands import alerts, refusal, run, run_json
from warpvane.simulator.demo import demo_fleet

# Each node's capacity begins at its first sample and ends at its last.
GPU_HOURS = pytest.approx(36 * 2, abs=0.2)


def test_it_finds_each_planted_fault_once_and_stores_it_in_place_of_the_last_run():
    for seed in (1, 2):
        check_a_run(seed)


def check_a_run(seed):
    done = run("demo", "--seconds", 0, "--seed", seed)
    assert done.returncode == 0
    assert "simulated" in done.stdout.splitlines()[0]
    stored = run_json("incidents")
    fleet = demo_fleet(seed, start_ms=0)
    deque(fleet.records(), maxlen=0)
    planted = [(fault.kind, [index for _, index in fault.culprit_gpus]) for fault in fleet.truth.faults]
    assert len(planted) == 5
    assert sorted(alerts(stored)) == sorted(planted)
    assert all(
        (each["id"] in done.stdout) == (each["caused_by"] is None)
        for each in stored["incidents"]
        if each["severity"] != "info"
    )
    assert run_json("cost")["cost"]["gpu_hours"] == GPU_HOURS


def test_a_muted_incident_says_why_it_pages_nobody(write):
    settings = write('[detection.idle_holding]\nseverity = "info"\n', "settings.toml")
    reason = "It pages nobody, as the settings make it info."
    assert run("demo", "--seconds", 0, "--config", settings).returncode == 0
    assert reason in run("incidents").stdout


def test_in_shadow_mode_it_takes_the_routes_in_the_settings_and_reaches_nobody(write, webhook):
    settings = f"""
        notify.heartbeat_url = "{webhook.url}"
        notify.channels = [{{ name = "leaks", type = "webhook", url = "{webhook.url}" }}]
        notify.routes = [{{ kind = "memory_leak", to = "leaks" }}, {{ to = [] }}]
    """
    done = run("demo", "--seconds", 0, "--shadow", "--config", write(settings, "settings.toml"))
    assert (done.returncode, "shadow mode" in done.stdout) == (0, True)
    stored = run_json("incidents", "--severity", "warning")["incidents"]
    routed = [o["kind"] for o in stored if "leaks (shadow)" in run("incidents", "explain", o["id"]).stdout]
    assert (routed, webhook.attempts) == (["memory_leak"], [])


def test_it_replaces_no_file_but_its_own(write):
    precious = write("my thesis", "thesis.txt")
    assert "not a demo's database" in refusal("demo", "--output", precious)
    assert precious.read_text() == "my thesis"
