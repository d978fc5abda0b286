"""`telemetry` shows what a real collector has packed, as the JSON Lines that it would have written."""

import json
import signal

import jsonschema

from schemas.json_schema import FOLDER
from schemas.packed import PACKED_VERSION
from tests.support.commands import analyze, refusal, run, service
from tests.support.services import wait_for


def test_packed_samples_are_printed_as_json_that_fits_the_schema_and_that_analyze_reads(
    account, node, tmp_path
):
    topic = account.kafka.telemetry_topic("lab")
    account.use_certificate().allow(topic, "ALL")
    with service(account.log, "collect", "--cluster", "lab") as collector:
        wait_for(lambda: "collecting on" in account.log.read_text(), account.log.read_text)
        node.log("NVRM: Xid (PCI:0000:1a:00): 79, GPU has fallen off the bus.")
        wait_for(lambda: '"xid"' in run("telemetry", "--cluster", "lab").stdout, account.log.read_text)
        collector.send_signal(signal.SIGTERM)
        assert collector.wait(60) == 0
    assert {each.value[0] for each in account.read(topic)} == {PACKED_VERSION, ord("{")}

    (saved := tmp_path / "lab.jsonl").write_text(run("telemetry", "--cluster", "lab", "--since", "1h").stdout)
    messages = [json.loads(line)["message"] for line in saved.read_text().splitlines()]
    assert [each["seq"] for each in messages] == list(range(1, len(messages) + 1))
    samples = next(each for each in messages if each["event"]["type"] == "samples")
    jsonschema.validate(samples, json.loads((FOLDER / "telemetry.schema.json").read_text()))
    report = analyze(saved)
    assert report["samples"]
    assert "xid" in {each["kind"] for each in report["incidents"]}
    assert run("telemetry", "--cluster", "lab", "--node", "another").stdout == ""
    assert "there is no topic" in refusal("telemetry", "--cluster", "typo")
