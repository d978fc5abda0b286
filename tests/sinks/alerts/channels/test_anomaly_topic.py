"""The anomaly topic as `notify` writes it, read by a client that shares no code with us."""

import json
import shutil
import subprocess
from collections import defaultdict
from contextlib import closing

import jsonschema

from schemas import json_schema
from sinks.database.connection import Database
from tests.support.commands import spawn
from tests.support.database_check import play, stored_incidents
from tests.support.requirements import missing
from tests.support.scenarios import IDLE, Scenario, records


def test_kcat_reads_every_revision_keyed_by_its_incident_and_fitting_the_schema(deployment):
    if not shutil.which("kcat"):
        missing("kcat (Debian: apt install kcat)")
    napping = Scenario(40, 1, node="a").held_by("nap-1").set(0, 15, **IDLE)
    broken = Scenario(40, node="b").xid(20, 48).xid(20.02, 63).set(21, **IDLE)
    with closing(Database(deployment.url)) as database:
        database.migrate()
        play(database, records(napping, broken))
        incidents = stored_incidents(database)
    spawn("notify", "--drain")

    kafka = deployment.kafka
    command = ["kcat", "-b", kafka.bootstrap_servers, "-t", kafka.anomaly_topic, "-C", "-e", "-q", "-J"]
    lines = subprocess.run(command, capture_output=True, check=True, timeout=60).stdout.splitlines()

    schema = json.loads((json_schema.FOLDER / "anomaly.schema.json").read_text())
    validator = jsonschema.Draft202012Validator(schema)
    events = defaultdict(list)
    for record in map(json.loads, lines):
        event = json.loads(record["payload"])
        validator.validate(event)
        assert record["key"] == event["subject"] == event["data"]["id"]
        assert event["id"] == f"{record['key']}-{event['data']['revision']}"
        name, value = record["headers"]
        assert (name, value.partition(";")[0]) == ("content-type", "application/cloudevents+json")
        events[record["key"]].append(event)

    assert {key: [event["data"]["revision"] for event in story] for key, story in events.items()} == {
        each.id: list(range(1, each.revision + 1)) for each in incidents
    }
    last = [story[-1] for story in events.values()]
    assert ("warpvane.incident.resolved", "info") in {
        (each["type"], each["data"]["severity"]) for each in last
    }
    assert any(each["data"]["caused_by"] for each in last)
    assert any(each["data"]["severity"] == "critical" for each in last)
