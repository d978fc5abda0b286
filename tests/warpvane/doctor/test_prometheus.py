"""`doctor --prometheus`, against a real Prometheus."""

import pytest

from tests.support.commands import run
from tests.support.doctor import doctor, own_places, said, statuses  # noqa: F401
from tests.support.exporter_series import around_now, pod_labels
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.services import free_ports


@pytest.fixture(scope="module")
def server():
    east = around_now("east", "NVIDIA H100 80GB HBM3", 30, 7, **pod_labels("train-0"))
    with prometheus_with(east + around_now("lab", "NVIDIA GeForce RTX 4090", 120, 2)) as url:
        yield url


@pytest.fixture
def login(server, tmp_path):
    (tmp_path / "password").write_text(PASSWORD)
    return "--prometheus", server, "--user", USER, "--password-file", tmp_path / "password"


def by_check(found):
    return {each["check"]: each for each in found if each["part"] == "prometheus"}


def test_it_reports_the_source_and_leaves_this_machines_gpus_alone(login):
    found = doctor("--for", "watch", *login, "--match", "cluster=east")
    checks = by_check(found)
    assert {name: each["status"] for name, each in checks.items()} == {
        **dict.fromkeys(("connection", "interval", "retention", "cluster east"), "ok"),
        **dict.fromkeys(("fields", "kube-state-metrics"), "warning"),
        "workload counters": "skipped",
    }
    assert checks["cluster east"]["detail"] == "cluster east has 2 NVIDIA H100 80GB HBM3 on 1 node"
    assert "every 30 s" in checks["interval"]["detail"]
    assert any(item.startswith("memory_errors is off without") for item in checks["fields"]["items"])
    assert statuses(found)["driver"] == ["skipped"]


def test_slow_scrapes_and_a_short_past_are_warned_of(login):
    checks = by_check(doctor("prometheus", *login, "--match", "cluster=lab"))
    assert (checks["interval"]["status"], checks["retention"]["status"]) == ("warning", "warning")
    assert "every 120 s" in checks["interval"]["detail"]
    assert "under 3 days" in checks["retention"]["detail"]
    assert checks["kube-state-metrics"]["status"] == "skipped"
    assert "ECC" not in str(checks["fields"])


def test_the_lines_can_be_pasted_as_they_are_printed(login):
    shown = run("doctor", "prometheus", *login).stdout.splitlines()
    assert "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL, counter, Read by memory_errors." in shown


def test_each_failure_names_its_cause(server, login):
    def failure(*flags):
        found = doctor("prometheus", *flags)
        assert statuses(found)["prometheus"][-1] == "failed"
        return said(found, "prometheus")

    assert "refuses us (HTTP 401) pass --token-file" in failure("--prometheus", server)
    assert "series that --match allows" in failure(*login, "--match", "cluster=west")
    unreached = failure("--prometheus", f"http://me:hunter2@127.0.0.1:{free_ports(1)[0]}")
    assert ("can't reach Prometheus" in unreached, "hunter2" in unreached) == (True, False)


def test_a_node_that_shares_the_settings_of_watch_is_checked_as_a_node(node, server, monkeypatch):
    monkeypatch.setenv("WARPVANE_PROMETHEUS_URL", server)
    found = doctor("--for", "collect", "--kafka", f"127.0.0.1:{free_ports(1)[0]}", "--timeout", "1")
    assert "read from Prometheus" not in said(found, "driver")
    assert statuses(found)["prometheus"] == ["skipped"]
    assert "goes with --prometheus" in run("doctor", "--for", "collect", "--tenant", "a").stderr
