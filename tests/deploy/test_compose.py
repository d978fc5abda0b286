"""docker-compose.yml and the Dockerfile, as far as they can be tried with no Docker engine."""

import re
import stat
import tomllib

import httpx
import psycopg
import pytest

from schemas.kafka import KafkaSettings
from tests.support.compose import Stack, read_compose_file
from tests.support.deployment import read_topic
from tests.support.requirements import ROOT
from tests.support.services import postgres_url, wait_for

GPUS = {"demo-kubernetes": 88, "demo-slurm": 32, "demo-servers": 8, "local": 2}


def test_up_gives_a_live_dashboard_behind_secrets_of_its_own(tmp_path, webhook, node):
    alerts = f"WARPVANE_NOTIFY_WEBHOOK_URL={webhook.url}\nWARPVANE_NOTIFY_SUMMARY_WAIT_S=0\n"
    hardware = {name: value for name, value in node.environment(2).items() if "STATE_DIR" not in name}
    with Stack(tmp_path, alerts, {"collector": hardware}) as stack:
        stack.up()
        secrets = {each.name: each for each in stack.volume("secrets").iterdir()}
        assert {stat.S_IMODE(each.stat().st_mode) for each in secrets.values()} == {0o600}
        token, password = (secrets[name].read_text().strip() for name in ("token", "postgres-password"))
        address = f"http://127.0.0.1:{stack.dashboard_port}/api/v1"
        api = stack.enter_context(httpx.Client(base_url=address, timeout=60))
        assert api.get("/incidents").status_code == 401

        def get(path, **query):
            answer = api.get(path, params=query, headers={"authorization": f"Bearer {token}"})
            return answer.raise_for_status().json()

        def is_open(cluster, kind):
            return get("/incidents", cluster=cluster, kind=kind, state="open")["items"]

        node.log("NVRM: Xid (PCI:0000:1a:00): 79, pid=0, GPU has fallen off the bus.")
        log = stack.running["worker"].log
        wait_for(lambda: set(GPUS) == {each["name"] for each in get("/clusters")["items"]}, log, every_s=0.5)
        wait_for(lambda: is_open("demo-kubernetes", "xid") and is_open("local", "xid"), log, every_s=0.5)
        wait_for(lambda: webhook.received, stack.running["notifier"].log)
        assert get("/incidents", project="foundation")["items"]

        report = stack.containers["worker"].run("warpvane", "doctor", "--for", "process")
        assert "demo-slurm: 1 partition, CreateTime" in report
        assert "0 failed, 0 warnings" in report

        # From the host, at the published ports.
        kafka = KafkaSettings(f"127.0.0.1:{stack.kafka_port}")
        assert wait_for(lambda: read_topic(kafka, "warpvane.telemetry.local"), "the collector's records")
        url = postgres_url(stack.running["postgres"].port, "warpvane")
        with pytest.raises(psycopg.OperationalError, match="password"):
            psycopg.connect(url, password="postgres")
        with psycopg.connect(url, password=password) as connection:
            assert connection.execute("SELECT count(*) FROM report_incidents").fetchone()[0] > 1

        stack.containers["secrets"].run()
        assert secrets["token"].read_text().strip() == token != password
    for server in stack.ours.values():
        assert server.status == 0, server.log()
        assert not any(each in server.log() for each in (token, password, "Traceback"))


def test_only_loopback_is_published_and_only_the_gpu_profile_has_privileges(tmp_path):
    services = read_compose_file(tmp_path)
    ports = {
        (name, each["host_ip"], each["published"])
        for name, service in services.items()
        for each in service.get("ports", ())
    }
    usual = {"kafka": "9092", "postgres": "15432", "dashboard": "8470"}
    assert ports == {(name, "127.0.0.1", port) for name, port in usual.items()}
    wider = {"user", "cap_add", "devices", "pid", "privileged", "profiles"}
    assert [name for name, service in services.items() if wider & service.keys()] == ["collector"]
    for service in services.values():
        assert ("restart" in service) == ("healthcheck" in service)
        assert "image" in service or (service["read_only"], service["cap_drop"]) == (True, ["ALL"])


def test_the_image_is_built_from_all_of_the_package_and_does_not_run_as_root():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    needed = {
        *project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"],
        *project["project"]["license-files"],
        *(project["project"]["readme"], "pyproject.toml", "requirements.lock", "docs"),
    }
    assert set(re.findall(r"(?m)^!(.*)", (ROOT / ".dockerignore").read_text())) == needed
    assert re.findall(r"(?m)^USER (.*)", (ROOT / "Dockerfile").read_text()) == ["10001:10001"]
