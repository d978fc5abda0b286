"""Every way of logging in, and every way of being refused, against a real broker with TLS and ACLs."""

import json

import pytest
import trustme

from schemas.events import Samples, Xid
from tests.support.commands import refusal, run, run_json, service, spawn
from tests.support.secured_kafka import LIVE_TOPIC, PASSWORD
from tests.support.services import free_ports, wait_for
from tests.support.telemetry import unpacked

XID = "NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus."
XID_LOG = f"2026-04-22T05:19:40+00:00 gpu-7 kernel: {XID}\n"
REPLAY_TOPIC = {"retention.ms": "-1"}


def kinds(account, topic):
    return {type(each.message.event) for each in unpacked(account.read(topic))}


def collect_until_sent(account, node, topic):
    with service(account.log, "collect", "--cluster", "lab") as collector:
        wait_for(lambda: collector.poll() or topic in account.topics(), account.log.read_text)
        assert collector.poll() is None, account.log.read_text()
        node.log(XID)
        wait_for(lambda: {Samples, Xid} <= kinds(account, topic), account.log.read_text)


def collect_refusal():
    return spawn("collect", "--cluster", "lab", "--duration", 100, expect=2).stderr


def test_every_command_works_with_scram_over_tls_and_creates_its_topic(account, node, write):
    account.use_scram().allow_everything()
    collect_until_sent(account, node, topic := account.kafka.telemetry_topic("lab"))
    assert account.config_of(topic)["message.timestamp.type"] == "LogAppendTime"

    outputs = [spawn("replay", write(XID_LOG), "--cluster", "old"), spawn("process", "--drain")]
    outputs.append(spawn("notify", "--drain"))

    events = [json.loads(record.value)["data"] for record in account.read(account.kafka.anomaly_topic)]
    assert {event["cluster"] for event in events if event["kind"] == "xid"} == {"lab", "old"}
    assert PASSWORD not in account.log.read_text() + "".join(done.stdout + done.stderr for done in outputs)


@pytest.mark.parametrize("login", ["scram", "plain", "token", "certificate"])
def test_each_login_writes_and_reads(account, write, login):
    getattr(account, f"use_{login}")(*[256] * (login == "scram")).allow_everything()
    done = run("replay", write(XID_LOG), "--cluster", "lab")
    assert done.returncode == 0, done.stderr
    assert Xid in kinds(account, account.kafka.telemetry_topic("lab"))
    assert "nothing was sent" in run("replay", write(XID_LOG), "--cluster", "lab").stdout


def test_a_wrong_password_is_named_by_every_command_and_never_shown(account, node, write):
    account.use_scram().allow_everything()
    assert run("replay", write(XID_LOG), "--cluster", "old").returncode == 0
    spawn("process", "--drain")
    account.secret_file.write_text("hunter2-is-wrong")

    with service(account.log, "notify"):
        wait_for(lambda: "tried again" in account.log.read_text(), account.log.read_text)
    for said in (
        collect_refusal(),
        refusal("replay", write(XID_LOG)),
        spawn("process", expect=2).stderr,
        account.log.read_text(),
    ):
        assert "refused our login; check kafka.username and kafka.password_file" in said
        assert "hunter2" not in said
    assert "hunter2" not in str(account.sql("SELECT * FROM deliveries"))


def _wrong_plain_password(account):
    account.use_plain().secret_file.write_text("hunter2-is-wrong")


def _one_server_down_and_a_wrong_password(account):
    _wrong_plain_password(account)
    dead = [f"127.0.0.1:{port}" for port in free_ports(2)]
    account.configure(bootstrap_servers=",".join([dead[0], account.broker.sasl_address, dead[1]]))


def _untrusted_broker(account):
    trustme.CA().cert_pem.write_to_path(other := account.secret_file.with_name("other.pem"))
    account.use_plain().configure(ca_file=other)


def _wrong_host_name(account):
    by_name = account.broker.sasl_address.replace("127.0.0.1", "localhost")
    account.use_plain().configure(bootstrap_servers=by_name)


def _plain_listener(account, **settings):
    account.configure(bootstrap_servers=account.broker.server.address, ca_file="", **settings)


MISTAKES = {
    "wrong PLAIN password": (_wrong_plain_password, "refused our login"),
    "beside dead servers": (_one_server_down_and_a_wrong_password, "refused our login"),
    "unknown user": (lambda a: a.use_scram().configure(username="nobody"), "refused our login"),
    "expired token": (lambda a: a.use_token(lifetime_s=-3600), "refused our login; check kafka.token_file"),
    "untrusted broker": (_untrusted_broker, "certificate that we don't trust"),
    "system authorities": (lambda a: a.use_plain().configure(ca_file=""), "check kafka.ca_file"),
    "wrong host name": (_wrong_host_name, "not valid for 'localhost'"),
    "untrusted client": (lambda a: a.use_certificate(trustme.CA()), "cert_file"),
    "no client certificate": (lambda a: a.configure(bootstrap_servers=a.broker.mutual_address), "cert_file"),
    "no login": (lambda a: None, "sasl_mechanism"),
    "no TLS": (lambda a: a.use_plain().configure(tls="false", ca_file=""), "kafka.tls"),
    "TLS to a plain port": (_plain_listener, "kafka.tls"),
    "login to a plain port": (lambda a: _plain_listener(a.use_plain(), tls="false"), "doesn't offer PLAIN"),
    "wrong advertised address": (
        lambda a: a.configure(bootstrap_servers=a.broker.misnamed_address, tls="false", ca_file=""),
        "advertised.listeners",
    ),
    "no rights": (lambda a: a.use_scram(), "check its ACLs"),
    "secret in place of its file": (
        lambda a: a.use_plain().configure(password_file="hunter2"),
        "kafka.password_file can't be read: No such file",
    ),
    "empty secret": (lambda a: a.use_plain().secret_file.write_text("\n"), "must hold from 1 to"),
    "huge secret": (lambda a: a.use_token().secret_file.write_text("x" * 70_000), "must hold from 1 to"),
    "key that isn't one": (lambda a: a.use_certificate().secret_file.write_text("hunter2"), "must be PEM"),
    "missing authority": (lambda a: a.configure(ca_file="gone.pem"), "ca_file can't be used: No such file"),
    "anomalies among the clusters": (
        lambda a: a.configure(telemetry_prefix="gpu.", anomaly_topic="gpu.alerts"),
        "would be read as a cluster",
    ),
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named_in_one_line(account, write, mistake):
    make, expected = MISTAKES[mistake]
    make(account)
    line = refusal("replay", write(XID_LOG))
    assert expected in line
    secret = account.secret_file.read_text("utf-8-sig").strip() if account.secret_file.exists() else ""
    assert (secret or "hunter2") not in line
    assert "hunter2" not in line


def test_renamed_topics_made_beforehand_need_only_the_documented_rights(account, node, write):
    prefix, anomalies = f"acme_{account.group}-gpus-", f"acme_{account.group}.alerts"
    account.use_scram().configure(telemetry_prefix=prefix, anomaly_topic=anomalies)
    account.allow(f"{prefix}lab", "WRITE")
    said = collect_refusal()
    assert f"{prefix}lab doesn't exist and can't be created" in said
    assert "check its ACLs" in said

    account.create(f"{prefix}lab", LIVE_TOPIC)
    account.create(f"{prefix}old", REPLAY_TOPIC)
    account.create(anomalies, partitions=3)
    before = account.topics()
    collect_until_sent(account, node, f"{prefix}lab")

    account.allow(f"{prefix}old", "WRITE", "READ", "DESCRIBE_CONFIGS")
    assert run("replay", write(XID_LOG), "--cluster", "old").returncode == 0

    account.allow(prefix, "READ")
    assert "GroupAuthorizationFailedError" in spawn("process", expect=2).stderr
    account.allow(account.group, "READ", kind="GROUP")
    spawn("process", "--drain")
    found = run_json("incidents")["incidents"]
    assert {each["cluster"] for each in found if each["kind"] == "xid"} == {"lab", "old"}

    account.allow(anomalies, "WRITE")
    assert "anomaly-topic: sent event" in spawn("notify", "--drain").stderr
    assert not {topic for topic in account.topics() - before if not topic.startswith(("marker-", "__"))}


def test_a_cluster_that_may_not_be_read_stops_no_other(account, write):
    account.use_scram().allow(account.kafka.telemetry_prefix, "WRITE", "CREATE", "DESCRIBE_CONFIGS")
    account.allow(account.group, "READ", kind="GROUP").allow(account.kafka.telemetry_topic("open"), "READ")
    account.send("closed", [(1000, b"{}")])
    with service(account.log, "process") as worker:
        forbidden = f"doesn't allow us to read {account.kafka.telemetry_topic('closed')}"
        wait_for(lambda: forbidden in account.log.read_text(), account.log.read_text)
        assert run("replay", write(XID_LOG), "--cluster", "open").returncode == 0
        account.wait_until_stored(len(account.read(account.kafka.telemetry_topic("open"))), account.log)
        assert worker.poll() is None


def test_a_topic_that_keeps_the_nodes_time_is_reported(account, node):
    account.use_token().allow_everything().create(topic := account.kafka.telemetry_topic("lab"))
    with service(account.log, "collect", "--cluster", "lab"):
        wait_for(
            lambda: any(b"topic_keeps_node_time" in record.value for record in account.read(topic)),
            account.log.read_text,
        )
    assert "set message.timestamp.type=LogAppendTime" in account.log.read_text()
