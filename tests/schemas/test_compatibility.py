"""The published schemas keep their promises, and the checker notices each way of breaking one."""

import json
from typing import Annotated

import pytest
from msgspec import Meta, defstruct

from schemas import json_schema
from tests.support import promises

ANOMALY, TELEMETRY = "anomaly.schema.json", "telemetry.schema.json"
NULL, STRING, INTEGER, NUMBER = ({"type": name} for name in ("null", "string", "integer", "number"))


def test_no_published_schema_has_changed_incompatibly():
    assert promises.broken_promises(promises.promised(), promises.current()) == []


def test_every_addition_is_recorded_as_a_promise():
    assert promises.promised() == promises.current(), "run python -m tests.support.promises"


def replace(struct, field, shape):
    return lambda defs: defs[struct]["properties"].update({field: shape})


def amend(struct, field, **keywords):
    return lambda defs: defs[struct]["properties"][field].update(keywords)


def remove(struct, field):
    return lambda defs: defs[struct]["properties"].pop(field)


def rename(struct, field, name):
    return lambda defs: defs[struct]["properties"].update({name: defs[struct]["properties"].pop(field)})


def require(struct, field):
    def mutate(defs):
        defs[struct]["properties"].setdefault(field, STRING)
        defs[struct]["required"].append(field)

    return mutate


def relax(struct, field):
    return lambda defs: defs[struct]["required"].remove(field)


def add_value(struct, field, value):
    def mutate(defs):
        shape = defs[struct]["properties"][field]
        shape.get("anyOf", [shape])[0]["enum"].append(value)

    return mutate


def add_event(defs):
    defs["Fan"] = {"type": "object", "properties": {"type": {"enum": ["fan"]}}, "required": ["type"]}
    event = defs["Message"]["properties"]["event"]
    event["anyOf"].append({"$ref": "#/$defs/Fan"})
    event["discriminator"]["mapping"]["fan"] = "#/$defs/Fan"


def drop_event(defs):
    defs["Message"]["properties"]["event"]["anyOf"].remove({"$ref": "#/$defs/Boot"})


def add_optional_object(defs):
    defs["Rack"] = {"type": "object", "properties": {"row": INTEGER}, "required": ["row"]}
    defs["Boot"]["properties"]["rack"] = {"$ref": "#/$defs/Rack"}


def rename_class(defs):
    defs["Readings"] = defs.pop("Series")
    defs[INCIDENT]["properties"]["evidence"]["items"] = {"$ref": "#/$defs/Readings"}


INCIDENT = "PricedIncident"
BREAKING = [
    (ANOMALY, remove(INCIDENT, "team"), "$.data.team is gone"),
    (ANOMALY, rename(INCIDENT, "caused_by", "parent"), "$.data.caused_by is gone"),
    (ANOMALY, remove("GpuRef", "uuid"), "$.data.xids[].device.uuid is gone"),
    (ANOMALY, replace(INCIDENT, "wasted_usd", STRING), "wasted_usd was number, and is string"),
    (ANOMALY, replace(INCIDENT, "revision", NUMBER), "revision was integer, and is number"),
    (ANOMALY, replace(INCIDENT, "summary", {"anyOf": [STRING, NULL]}), "and is null or string"),
    (ANOMALY, replace(INCIDENT, "summary", {}), "summary was string, and is array or"),
    (ANOMALY, replace(INCIDENT, "team", NULL), "team was null or string, and is null"),
    (ANOMALY, amend(INCIDENT, "nodes", items=INTEGER), "nodes[] was string, and is integer"),
    (ANOMALY, amend(INCIDENT, "facts", additionalProperties=STRING), "facts{} was number, and is string"),
    (ANOMALY, relax(INCIDENT, "summary"), "summary is no longer required"),
    (ANOMALY, amend(INCIDENT, "blame", enum=["app", "driver", "hardware", "unknown"]), "['application']"),
    (ANOMALY, lambda defs: defs["Severity"]["enum"].append("dire"), "$.data.severity may only be one of"),
    (TELEMETRY, remove("Xid", "pid"), "$.event<xid>.pid is gone"),
    (TELEMETRY, drop_event, "$.event<boot> is gone"),
    (TELEMETRY, require("Xid", "text"), "text has become required"),
    (TELEMETRY, require("Pod", "zone"), "$.event<cluster_state>.objects[]<pod>.zone is new and required"),
    (TELEMETRY, replace("Process", "memory_mib", NUMBER), "was null or number, and is number"),
    (TELEMETRY, replace("Slice", "share", INTEGER), "share was number, and is integer"),
    (TELEMETRY, amend("Samples", "gpus", maxItems=8), "had maxItems 128, and has 8"),
    (TELEMETRY, amend("Samples", "interval_ms", minimum=1000), "had minimum 1, and has 1000"),
    (TELEMETRY, amend("Port", "name", maxLength=9), "had maxLength unset, and has 9"),
    (TELEMETRY, amend("Xid", "pci", pattern="^0000"), "pci had pattern"),
    (TELEMETRY, amend("Message", "v", enum=[2]), "$.v has lost the values [1]"),
    (TELEMETRY, amend("Port", "state", enum=["up"]), "takes only listed values"),
    (TELEMETRY, amend("Xid", "count", default=0), "had the default 1, and has 0"),
    (TELEMETRY, lambda defs: defs["Boot"].update(additionalProperties=False), "refuses unknown fields"),
]
HARMLESS = {
    "a new field": (ANOMALY, replace(INCIDENT, "zone", {"anyOf": [STRING, NULL]})),
    "a new field that we always write": (ANOMALY, require(INCIDENT, "zone")),
    "a new resolution": (ANOMALY, add_value(INCIDENT, "resolution", "vanished")),
    "a new link": (ANOMALY, add_value(INCIDENT, "link", "cousin")),
    "never null any more": (ANOMALY, replace(INCIDENT, "team", STRING)),
    "a renamed class": (ANOMALY, rename_class),
    "new words": (ANOMALY, amend(INCIDENT, "team", description="Whose it is.")),
    "a new optional object": (TELEMETRY, add_optional_object),
    "a new event": (TELEMETRY, add_event),
    "a new problem": (TELEMETRY, add_value("Problem", "kind", "fan_stuck")),
    "no longer required": (TELEMETRY, relax("Xid", "pci")),
    "a wider limit": (TELEMETRY, amend("Samples", "gpus", maxItems=256)),
    "a wider type": (TELEMETRY, replace("Pod", "priority", {"anyOf": [NUMBER, NULL]})),
}


def breaks_after(name, mutate):
    schema = json.loads(json_schema.render(json_schema.PUBLISHED[name]))
    before = promises.flatten(schema)
    mutate(schema["$defs"])
    return promises.broken_promises({name: before}, {name: promises.flatten(schema)})


@pytest.mark.parametrize(("name", "mutate", "reason"), BREAKING, ids=[case[2] for case in BREAKING])
def test_an_incompatible_change_is_named(name, mutate, reason):
    assert reason in "\n".join(breaks_after(name, mutate))


@pytest.mark.parametrize("change", HARMLESS)
def test_a_compatible_change_passes(change):
    assert breaks_after(*HARMLESS[change]) == []


def test_a_keyword_that_the_checker_does_not_know_is_not_passed_over():
    with pytest.raises(ValueError, match=r"nodes: can't compare uniqueItems"):
        breaks_after(ANOMALY, amend(INCIDENT, "nodes", uniqueItems=True))


def test_the_refresh_records_an_addition_and_refuses_to_take_it_back(monkeypatch, tmp_path):
    def refresh_with(*fields):
        published = {"x.schema.json": defstruct("X", fields)} if fields else {}
        monkeypatch.setattr(json_schema, "PUBLISHED", published)
        promises.refresh(tmp_path)

    short = ("a", Annotated[str, Meta(max_length=5)])
    refresh_with(short)
    refresh_with(short, ("b", int))
    recorded = promises.promised(tmp_path)
    assert list(recorded["x.schema.json"]) == ["$", "$.a", "$.b"]

    for fields, reason in (
        ([short], "b is gone"),
        ([("a", str), ("b", int)], "a had maxLength 5, and has none"),
        ([], "is no longer published"),
    ):
        with pytest.raises(SystemExit, match=reason):
            refresh_with(*fields)
        assert promises.promised(tmp_path) == recorded
