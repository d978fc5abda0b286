"""The whole service path: a recording and a kernel log in, and alerts, rows and topics out."""

import json

import jsonschema

from schemas import json_schema
from tests.support.commands import alerts, analyze, spawn
from tests.support.receivers import SECRET
from tests.support.requirements import public_data

XID_LOG = """\
2026-04-22T05:19:40+00:00 gpu-7 kernel: NVRM: Xid (PCI:0000:3b:00): 79, GPU has fallen off the bus.
2026-04-22T05:19:40+00:00 gpu-7 kernel: NVRM: GPU 0000:3b:00.0: GPU has fallen off the bus.
"""


def _spawn_json(*arguments):
    return json.loads(spawn(*arguments, "--json").stdout)


def assert_services_give_what_analyze_gives(deployment, write, webhook, slack):
    files = [public_data("recordings/4xh100-slow-gpu.csv"), write(XID_LOG, "kern.log"), "--gpu-model", "H100"]
    expected = analyze(*files, "--cluster", "lab")
    assert alerts(expected) == [("throttling", [0]), ("xid", [None])]

    spawn("replay", *files, "--cluster", "lab")
    spawn("process", "--drain")
    sent = spawn("notify", "--drain", "--webhook", webhook.url, "--slack", slack.url)

    assert _spawn_json("incidents")["incidents"] == expected["incidents"]
    assert _spawn_json("cost") == {"cost": expected["cost"], "lines": expected["cost_by_workload"]}

    story = [("opened", "throttling"), ("opened", "xid"), ("resolved", "throttling")]
    assert [(event["type"].rpartition(".")[2], event["data"]["kind"]) for event in webhook.received] == story
    assert len(slack.received) == len(story)
    # A critical alert goes ahead of what waits with it.
    assert "Xid 79" in slack.received[0]["text"]
    assert "GPU 0 on gpu-7 has run at 1,590 MHz" in slack.received[1]["text"]
    assert "--reset-gpu-clocks" in json.dumps(slack.received[1]["blocks"])
    assert SECRET not in sent.stdout + sent.stderr

    on_topic = deployment.read(deployment.kafka.anomaly_topic)
    events = [json.loads(record.value) for record in on_topic]
    assert [event for event in events if event in webhook.received] == webhook.received
    assert [record.key.decode() for record in on_topic] == [event["data"]["id"] for event in events]
    for topic, schema in [
        (deployment.kafka.anomaly_topic, "anomaly"),
        (deployment.kafka.telemetry_topic("lab"), "telemetry"),
    ]:
        published = json.loads((json_schema.FOLDER / f"{schema}.schema.json").read_text())
        for record in deployment.read(topic)[:20]:
            jsonschema.validate(json.loads(record.value), published)

    spawn("process", "--drain")
    spawn("notify", "--drain", "--webhook", webhook.url, "--slack", slack.url)
    assert len(webhook.received) == len(story)
    assert _spawn_json("cost")["cost"] == expected["cost"]
