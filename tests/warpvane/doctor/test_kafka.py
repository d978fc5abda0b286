"""`doctor kafka`, against a broker with TLS, logins and ACLs that creates any topic it is asked about."""

from tests.support.doctor import doctor, own_places, said  # noqa: F401
from tests.support.secured_kafka import LIVE_TOPIC, PASSWORD
from tests.support.services import free_ports


def verdicts(*flags):
    """Past the connection."""
    found = doctor("kafka", "--cluster", "prod", *flags)
    assert found[0]["status"] == "ok", found
    return [f"{each['status']}: {each['detail']} {each['fix']}".strip() for each in found[1:]]


def test_each_way_of_not_getting_in_names_its_setting(account):
    def problem(*flags):
        (finding,) = doctor("kafka", *flags)
        assert finding["status"] == "failed"
        return f"{finding['detail']} {finding['fix']}"

    account.use_scram()
    assert "check kafka.bootstrap_servers" in problem("--kafka", f"127.0.0.1:{free_ports(1)[0]}")
    account.secret_file.write_text("hunter2")
    assert "refused our login check kafka.username and kafka.password_file" in (refused := problem())
    assert "hunter2" not in refused
    account.secret_file.unlink()
    assert "kafka.password_file can't be read" in problem()
    account.secret_file.write_text(PASSWORD, "utf-8")
    assert f"answers: 1 broker, TLS, SCRAM-SHA-512 as {account.user}" in said(doctor("kafka"), "kafka")
    account.configure(ca_file="")
    assert "a certificate that we don't trust" in problem()
    account.configure(tls="false", sasl_mechanism="", username="", password_file="")
    assert "check its advertised.listeners" in problem("--kafka", account.broker.misnamed_address)


def test_a_collectors_login_is_checked_as_a_collectors_and_makes_no_topic(account):
    topic = account.use_certificate().kafka.telemetry_topic("prod")
    (verdict,) = verdicts()
    assert verdict.startswith("failed: this login has the ACLs of no service")
    assert f"collect needs Write on {topic}" in verdict
    account.allow(topic, "WRITE")
    assert verdicts()[0].startswith(f"failed: {topic} doesn't exist and can't be created")
    account.allow(topic, "CREATE")
    assert verdicts("--for", "collect") == [
        f"ok: {topic} doesn't exist yet, and collect may create and write to it"
    ]
    assert topic not in account.topics()
    account.create(topic, LIVE_TOPIC)
    writes, others, settings = verdicts()
    assert writes == f"ok: collect may write to {topic}"
    assert others.startswith("skipped: this login has no ACLs for process or notify")
    assert settings.startswith(
        f"skipped: the settings of {topic} can't be read without the ACL DescribeConfigs"
    )
    assert verdicts("--for", "notify")[0].startswith("failed: notify may not write to")
    assert account.read(topic) == []


def test_a_worker_needs_its_group_and_its_topics(account, monkeypatch):
    prefix = account.use_certificate().kafka.telemetry_prefix
    group, topics = verdicts("--for", "process")
    assert group.startswith(f"failed: process may not join the group {account.group}")
    assert topics.startswith(f"failed: process may not read topics named {prefix}*")
    account.allow(account.group, "READ", kind="GROUP").allow(prefix, "READ")
    account.create(f"{prefix}lab", LIVE_TOPIC)
    assert verdicts()[0] == f"ok: process may join the group {account.group}, and read 1 cluster topic"
    monkeypatch.setenv("WARPVANE_KAFKA_TELEMETRY_RETENTION_DAYS", "3")
    assert verdicts()[1].startswith(f"warning: can't read retention.ms of {prefix}lab")
    assert account.group not in [
        each.group_id for each in account.admin.list_consumer_groups().result().valid
    ]


def test_each_wrong_topic_setting_is_named_with_its_remedy(account):
    prefix, anomalies = account.use_certificate().kafka.telemetry_prefix, account.kafka.anomaly_topic
    account.allow(account.group, "ALL").allow(account.group, "READ", kind="GROUP")
    wrong = {"cleanup.policy": "compact", "max.message.bytes": "10000", "retention.ms": "3600000"}
    account.create(f"{prefix}bad", wrong | {"min.insync.replicas": "2"}, partitions=3)
    account.create(f"{prefix}prod", LIVE_TOPIC)
    account.create(f"{prefix}replay", {"retention.ms": "-1"})
    account.create(anomalies, {"retention.ms": "-1"}, partitions=2)
    found = doctor("kafka", "--cluster", "prod")
    bad = [each for each in found if each["check"] == f"{prefix}bad"]
    assert [
        (each["status"], each["fix"].partition("--add-config ")[2].partition("`")[0]) for each in bad
    ] == [
        ("failed", ""),
        ("warning", ""),
        ("warning", "message.timestamp.type=LogAppendTime"),
        ("failed", "cleanup.policy=delete"),
        ("warning", "max.message.bytes=1048576"),
        ("warning", "retention.ms=604800000"),
    ]
    assert {each["status"] for each in found if each not in bad} == {"ok"}
    assert f"{prefix}prod: 1 partition, LogAppendTime, kept for 7 days" in said(found, "kafka")
    assert f"{anomalies}: 2 partitions, kept for ever" in said(found, "kafka")
    assert verdicts("--for", "collect", "--cluster", "replay")[-1].startswith(
        f"warning: {prefix}replay keeps the nodes'"
    )
