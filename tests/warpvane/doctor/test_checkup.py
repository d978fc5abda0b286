"""`doctor` on a node, on a laptop, with a database and with channels. Each failure stands beside its pass."""

import json
import os
import re
import socket
import ssl
import threading
from contextlib import closing
from functools import partial

import psycopg
import pytest
import trustme

from sinks.database.connection import Database, upgrade_tables
from tests.support import receivers, roles
from tests.support.commands import refusal, run, spawn
from tests.support.doctor import doctor, own_places, said, statuses  # noqa: F401
from tests.support.node import dcgm_row, exporter, gpu_uuid
from tests.support.requirements import ROOT
from tests.support.services import free_ports

NOT_LOADED, NO_LIBRARY, LOST, MISMATCH = 9, 12, 15, 18
NODE_PARTS = "driver", "kernel-log", "kubelet"


def plug_in(node, gpus):
    for number in range(gpus):
        node.write(f"sys/bus/pci/devices/0000:1{number}:00.0/vendor", "0x10de\n")
        node.write(f"sys/bus/pci/devices/0000:1{number}:00.0/class", "0x030200\n")


def test_a_healthy_node_passes_and_is_left_as_it_was(node, kubelet):
    kubelet.allocatable = [gpu_uuid(0), gpu_uuid(1)]
    kubelet.pods["ml", "train-0"] = "nvidia.com/gpu", [gpu_uuid(1)]
    node.log("NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.")
    before = set(node.folder.rglob("*"))
    done = run("doctor")
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert lines[0].startswith("ok driver NVML reads 2 NVIDIA H100")
    assert lines[2] == "ok kubelet kubelet answers, with 1 pod on GPUs"
    assert (done.returncode, lines[-1]) == (0, "0 failed, 0 warnings, 3 ok, 6 skipped.")
    assert set(node.folder.rglob("*")) == before


def test_each_source_of_a_node_fails_by_itself(node, kubelet):
    node.set(1, error=LOST)
    node.kernel_log.unlink()
    kubelet.refusing = True
    found = doctor(*NODE_PARTS)
    assert statuses(found) == {"driver": ["ok", "failed"], "kernel-log": ["failed"], "kubelet": ["failed"]}
    assert "GPU 1: NVML says: GPU is lost" in said(found, "driver")
    assert "No such file or directory, so Xids can't be seen" in said(found, "kernel-log")
    assert "kubelet answers RESOURCE_EXHAUSTED" in said(found, "kubelet")


def test_a_collector_that_is_given_too_few_gpus_is_warned(node, kubelet):
    plug_in(node, 4)
    kubelet.pods["ml", "train-0"] = "nvidia.com/gpu", [gpu_uuid(3)]
    found = doctor("driver", "kubelet")
    assert statuses(found) == {"driver": ["ok", "warning"], "kubelet": ["failed"]}
    assert "has 4 NVIDIA GPUs, and NVML lists 2" in said(found, "driver")
    assert "match no GPU give the collector every GPU" in said(found, "kubelet")


@pytest.mark.parametrize(
    ("error", "on_bus", "in_container", "asked", "status", "words"),
    [
        (NO_LIBRARY, 0, False, (), "skipped", "this machine has no NVIDIA GPU"),
        (NO_LIBRARY, 0, False, ("driver",), "failed", "install and load NVIDIA's driver"),
        (NOT_LOADED, 2, False, (), "failed", "Driver Not Loaded"),
        (NO_LIBRARY, 2, True, (), "skipped", "this container is given no GPU"),
        (MISMATCH, 0, True, (), "failed", "reboot, or reload the module"),
    ],
)
def test_a_missing_driver_fails_only_where_it_is_missed(
    node, monkeypatch, error, on_bus, in_container, asked, status, words
):
    monkeypatch.delenv("WARPVANE_COLLECT_NODE")
    node.set(init_error=error)
    plug_in(node, on_bus)
    if in_container:
        node.write("proc/self/root/.dockerenv", "")
    found = doctor(*asked)
    assert statuses(found)["driver"] == [status]
    assert words in said(found, "driver")
    assert status == "failed" or {each["status"] for each in found} == {"skipped"}


def test_an_exporter_needs_no_kubelet_unless_that_is_asked_for(node, monkeypatch):
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    with exporter(dcgm_row("GPU_UTIL", 90, modelName="NVIDIA A100")) as server:
        url = server.url.replace("//", "//user:hunter2@")
        found = doctor("--dcgm-url", url)
        assert [statuses(found)[part] for part in NODE_PARTS] == [["ok", "warning"], ["ok"], ["skipped"]]
        assert "dcgm-exporter reads 1 NVIDIA A100" in said(found, "driver")
        assert (
            "DCGM_FI_DEV_GPU_TEMP, gauge, Read by hotspot and overheating and throttling."
            in found[1]["lines"]
        )
        server.status = 503
        found = doctor("driver", "kubelet", "--dcgm-url", url)
    assert statuses(found) == {"driver": ["failed"], "kubelet": ["failed"]}
    assert "HTTP 503" in said(found, "driver")
    assert "hunter2" not in str(found)


def test_a_pipe_keeps_its_lines_for_the_collector_and_a_null_device_is_no_log(node):
    os.mkfifo(pipe := node.folder / "pipe")
    with open(pipe, "r+b", buffering=0) as held:  # noqa: PTH123
        held.write(b"6,1,1,-;line\n")
        assert statuses(doctor("kernel-log", "--kernel-log", pipe)) == {"kernel-log": ["ok"]}
        os.set_blocking(held.fileno(), False)
        assert held.read(100) == b"6,1,1,-;line\n"
    assert "gives no kernel records" in said(doctor("kernel-log", "--kernel-log", os.devnull), "kernel-log")


def test_a_service_is_checked_for_what_it_uses_and_must_have_it(migrated_file):
    found = doctor("--for", "serve")
    assert {part for part, own in statuses(found).items() if own != ["skipped"]} == {"database"}
    assert "no database is set pass --database" in said(found, "database")
    assert said(found, "driver").strip() == "not used by serve"
    found = doctor("--for", "serve", "--database", f"sqlite:///{migrated_file}")
    assert statuses(found)["database"] == ["ok"]
    assert "no service that --for names uses driver" in refusal("doctor", "driver", "--for", "serve")
    assert "No such file" in refusal("doctor", "--config", "absent.toml")
    assert run("doctor", "kafak").returncode == 2


def test_a_file_is_neither_made_nor_mistaken_for_a_database(tmp_path, write):
    assert statuses(doctor("database", "--for", "watch")) == {"database": ["warning"]}
    assert statuses(doctor("database", "--for", "serve", "--database", "sqlite:///new.db")) == {
        "database": ["failed"]
    }
    assert not list(tmp_path.glob("*.db"))
    found = doctor("database", "--database", f"sqlite:///{write('x' * 999)}")
    assert "file is not a database database.url must name a file" in said(found, "database")
    assert "folder can't be written" in said(
        doctor("database", "--database", "sqlite:///no/x.db"), "database"
    )


def test_postgres_from_an_empty_database_to_a_role_with_every_right(postgres_url, monkeypatch):
    def last(url, *flags):
        finding = doctor("database", "--database", url, *flags)[-1]
        return f"{finding['status']}: {finding['detail']} {finding['fix']}"

    login, sql = roles.new_login(postgres_url), partial(roles.execute, postgres_url)
    role = login.partition("//")[2].partition("@")[0]
    assert last(postgres_url).startswith("warning: ")
    assert sql("SELECT count(*) FROM pg_tables WHERE schemaname = 'public'") == [(0,)]
    sql("REVOKE CREATE ON SCHEMA public FROM PUBLIC")
    assert f"has no tables yet, and {role} may not create tables" in last(login)
    with closing(Database(postgres_url)) as database:
        with database.transaction() as connection:
            upgrade_tables(connection, "0012")
        assert "permission denied for table warpvane_schema_version connect as" in last(login)
        sql("GRANT CREATE ON SCHEMA public TO {}", role)
        sql("GRANT SELECT ON ALL TABLES IN SCHEMA public TO {}", role)
        assert f"older schema 0012, and {role} doesn't own its tables" in last(login)
        monkeypatch.setenv("WARPVANE_DATABASE_AUTO_MIGRATE", "false")
        assert "the service won't migrate it run `warpvane migrate`" in last(postgres_url)
        database.migrate()
    assert last(postgres_url).startswith("ok: postgres may read and write all")
    assert last(login).startswith(f"failed: {role} lacks SELECT on ")
    sql("GRANT SELECT ON ALL TABLES IN SCHEMA public TO {}", role)
    assert last(login).startswith(f"warning: {role} may only read")
    assert last(login, "--for", "process").startswith(f"failed: {role} may only read")
    fix = last(login).split("`")[-2]
    sql(fix.partition(";")[0])
    assert last(login).startswith(f"failed: {role} lacks USAGE on ")
    sql(fix)
    assert last(login, "--for", "process").startswith("ok: ")
    sql("ALTER ROLE {} SET default_transaction_read_only = on", role)
    assert last(login, "--for", "process").startswith("failed: this is a replica, or")
    sql("UPDATE warpvane_schema_version SET version_num = '9999'")
    assert last(postgres_url).endswith("from a newer Warpvane upgrade this one")


def test_the_security_pages_roles_have_just_the_rights_that_they_need(postgres_url):
    name, server = roles.new_name(), postgres_url.rpartition("@")[2].partition("/")[0]
    (script,) = re.findall(r"(?s)```sql\n(.*?)```", (ROOT / "docs/security.md").read_text())
    url = postgres_url
    for line in script.replace("warpvane", name).splitlines():
        if line.startswith("\\connect"):
            url = f"postgresql://postgres@{server}/{name}"
        else:
            roles.execute(url, line)
    owner, service = (f"postgresql://{role}@{server}/{name}" for role in (f"{name}_owner", name))
    assert run("migrate", "--database", owner).returncode == 0
    assert statuses(doctor("database", "--for", "process", "--database", service)) == {"database": ["ok"] * 3}
    with pytest.raises(psycopg.errors.InsufficientPrivilege):
        roles.execute(service, "DROP TABLE clusters CASCADE")


def test_a_postgres_that_wont_have_us_says_why_and_not_the_password(postgres):
    (closed,) = free_ports(1)
    for place, fix in {
        f"nobody:hunter2@127.0.0.1:{postgres.port}/postgres": "create that role",
        f"postgres:hunter2@127.0.0.1:{postgres.port}/absent": "`CREATE DATABASE",
        f"postgres:hunter2@127.0.0.1:{postgres.port}/postgres?sslmode=require": "check sslmode",
        f"postgres:hunter2@127.0.0.1:{closed}/postgres": "check the host and port",
        f"postgres:hunter2@x@127.0.0.1:{closed}/postgres": "correct the settings",
    }.items():
        (finding,) = doctor("database", "--database", f"postgresql://{place}")
        assert finding["fix"].startswith(fix)
        assert "hunter2" not in str(finding)


@pytest.fixture
def channels(write, monkeypatch, slack_api, pagerduty, webhook):
    monkeypatch.setattr("sinks.alerts.channels.slack_bot.SlackBot.gap_s", 0)
    key = write(receivers.ROUTING_KEY, "key")
    settings = f"""
        [notify]
        heartbeat_url = "{webhook.url}"
        channels = [
            {{name = "bot", type = "slack_bot", url = "{slack_api.url}", token = "old", channel = "gpus"}},
            {{name = "pager", type = "pagerduty", url = "{pagerduty.url}", routing_key_file = "{key}"}},
        ]
    """
    monkeypatch.setenv("WARPVANE_CONFIG", str(write(settings, "warpvane.toml")))
    return key


def test_channels_receive_nothing_until_a_test_is_asked_for(channels, slack_api, pagerduty, webhook):
    assert statuses(doctor("channels")) == {"channels": ["ok"] * 3}
    assert slack_api.attempts == pagerduty.attempts == webhook.attempts == []
    found = doctor("channels", "--send-test")
    assert statuses(found) == {"channels": ["failed", "ok", "ok"]}
    assert "invalid_auth check its URL and its token" in said(found, "channels")
    assert list(pagerduty.judge.alerts.values()) == ["resolved"]
    assert "s3cr3t" not in str(found)


def test_a_secret_that_is_missing_fails_unless_it_is_another_containers(channels, node):
    channels.unlink()
    assert statuses(doctor())["channels"] == ["ok", "failed", "ok"]
    node.write("proc/self/root/.dockerenv", "")
    assert statuses(doctor())["channels"] == ["ok", "skipped", "ok"]
    assert "pager's routing_key_file can't be read" in said(doctor("channels"), "channels")


def test_a_channel_that_cant_be_reached_or_trusted_fails():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    trustme.CA().issue_cert("127.0.0.1").configure_cert(context)
    with context.wrap_socket(socket.create_server(("127.0.0.1", 0)), server_side=True) as server:
        accepting = threading.Thread(target=pytest.raises, args=(OSError, server.accept), daemon=True)
        accepting.start()
        untrusted = f"https://127.0.0.1:{server.getsockname()[1]}/s3cr3t"
        found = doctor(
            "channels", "--webhook", untrusted, "--slack", f"http://127.0.0.1:{free_ports(1)[0]}/s3cr3t"
        )
    assert [each["detail"] for each in found] == [
        "channel webhook: its server has a certificate that we don't trust",
        "channel slack: can't connect",
    ]


def test_servers_that_never_answer_end_at_the_deadline(node):
    node.set(init_hang=1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        places = (
            "--kafka",
            address,
            "--database",
            f"postgresql://{address}/x",
            "--webhook",
            f"https://{address}",
        )
        # A process of its own, since the point is that it exits while its threads still wait.
        done = spawn("doctor", "--timeout", 1, "--json", *places, expect=1)
    found = json.loads(done.stdout)["checks"]
    for part in ("driver", "kafka", "database", "channels"):
        assert statuses(found)[part] == ["failed"]
        assert " within " in said(found, part)
