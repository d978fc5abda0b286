"""Compares what came through the faults with one undisturbed run over the same log."""

import json
from collections import defaultdict
from contextlib import closing

from schemas.events import Samples
from schemas.incidents import WATCHDOG_KINDS
from sinks.database import tables
from sinks.database.connection import Database
from tests.chaos.rig import LIVE
from tests.support.database_check import rows
from tests.support.deployment import read_topic
from tests.support.telemetry import unpacked

COMPARED = (
    *(
        "incidents",
        "outbox",
        "incident_gpus",
        "incident_names",
        "gpu_placements",
        "fleet_objects",
        "baselines",
    ),
    *("ledger", "ledger_days", "ledger_months", "ledger_pools", "ledger_cursors", "pool_changes"),
    *("dead_letters", "clusters", "metric_history"),
)
# By the wall clock, or by how often a cluster changed hands.
_INCIDENTAL = {"epoch", "polled_at", "lag_records", "stored_at", "closed_at", "happened_at", "announced"}
# Each of a request's ages is stated at one moment, and the request may take its whole deadline.
_TIME_ERROR_MS = 6_000


def contents(url):
    """Each table's rows, less what `notify` raised by the clock."""
    with closing(Database(url)) as database:
        own = {row.id for row in rows(database, tables.incidents) if row.kind in WATCHDOG_KINDS}
        found = {}
        for name in COMPARED:
            left_out = _INCIDENTAL | ({"id"} if name in ("outbox", "dead_letters") else set())
            found[name] = [
                {key: value for key, value in row._asdict().items() if key not in left_out}
                for row in rows(database, tables.metadata.tables[name])
                if own.isdisjoint([getattr(row, "id", None), getattr(row, "incident_id", None)])
            ]
        # Postgres gives a stored incident's keys back in an order of its own.
        for row in found["outbox"]:
            row["event"] = json.loads(row["event"])
        return found


def _flat(value, path=""):
    if isinstance(value, dict | list):
        pairs = value.items() if isinstance(value, dict) else enumerate(value)
        return {where: each for key, part in pairs for where, each in _flat(part, f"{path}.{key}").items()}
    return {path: value}


def differences(found, expected):
    for name in COMPARED:
        ours, theirs = (sorted(each[name], key=_as_text) for each in (found, expected))
        if list(map(_as_text, ours)) != list(map(_as_text, theirs)):
            one, other = (
                _flat([row for row in own if row not in rest][:1])
                for own, rest in ((ours, theirs), (theirs, ours))
            )
            odd = [key for key in sorted(one | other) if one.get(key) != other.get(key)][:5]
            example = "; ".join(
                f"{key[3:]} is {one.get(key)!r:.200}, not {other.get(key)!r:.200}" for key in odd
            )
            yield f"{name} differs, with {len(ours)} rows against {len(theirs)}: {example}"


def _as_text(row):
    return json.dumps(row, sort_keys=True, default=str)


def undelivered(rig, expected):
    revisions = defaultdict(list)
    for event in rig.webhook.received:
        revisions[event["subject"]].append(event["data"]["revision"])
    for row in expected["incidents"]:
        heard = revisions[row["id"]]
        if bool(heard) != bool(row["state"]["alerted_at"]) or heard != sorted(heard):
            yield f"the webhook got revisions {heard} of {row['kind']} {row['id']}"
        elif heard and row["resolved_at"] and heard[-1] != row["revision"]:
            yield f"the webhook never heard the end of {row['kind']} {row['id']}"
    published = {json.loads(record.value)["id"] for record in read_topic(rig.kafka, rig.kafka.anomaly_topic)}
    if missing := {row["event"]["id"] for row in expected["outbox"]} - published:
        yield f"the anomaly topic lacks {len(missing)} events"


def losses(rig, found):
    """The log itself is checked here, against what the real collectors saw."""
    incidents = [row for row in found["incidents"] if row["cluster"] == LIVE]
    if (lines := sum(xid["count"] for row in incidents for xid in row["state"]["xids"])) != rig.xids_logged:
        yield f"{rig.xids_logged} Xids were logged, and {lines} stored"
    if any(row["kind"] == "node_silent" for row in incidents):
        yield "a node was taken for silent"
    times_ms = defaultdict(list)
    for _, message in unpacked(read_topic(rig.kafka, rig.kafka.telemetry_topic(LIVE))):
        if isinstance(message.event, Samples):
            for gpu in message.event.gpus:
                times_ms[message.event.node, gpu].append(message.mono_ms)
    watched_ms = sum(max(own) - min(own) for own in times_ms.values())
    booked_ms = sum(row["gpu_ms"] for row in found["ledger"] if row["cluster"] == LIVE)
    if abs(booked_ms - watched_ms) > _TIME_ERROR_MS * len(times_ms):
        yield f"{watched_ms:,} GPU-ms were watched, and {booked_ms:,} booked"
    if (set_aside := sum(row["undecodable_messages"] for row in found["clusters"])) != rig.feeder.rubbish:
        yield f"{rig.feeder.rubbish} messages were rubbish, and {set_aside} set aside"


def faults_in_logs(rig):
    for log in sorted(rig.folder.glob("*.log")):
        for line in log.read_text().splitlines():
            if not line.startswith("{") or "exception" in json.loads(line):
                yield f"{log.name} has: {line[-1500:]}"
                break
