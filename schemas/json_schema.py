"""The published JSON Schemas. `make schemas` writes them beside this file."""

from functools import reduce
from operator import or_
from pathlib import Path
from typing import get_args

import msgspec

from schemas.events import Event, Message, SampleBlock
from schemas.field_comments import describe_fields
from schemas.incidents import LinkedEvent
from schemas.summaries import SummaryEvent
from schemas.team_totals import TeamTotals

FOLDER = Path(__file__).parent
# Blocks travel packed, and are no part of the JSON format.
_JsonMessage = msgspec.defstruct(
    "Message",
    [("event", reduce(or_, (each for each in get_args(Event) if each is not SampleBlock)))],
    bases=(Message,),
    namespace={"__doc__": Message.__doc__},
    frozen=True,
)
PUBLISHED: dict[str, type] = {
    "telemetry.schema.json": _JsonMessage,
    "anomaly.schema.json": LinkedEvent,
    "summary.schema.json": SummaryEvent,
    "team-totals.schema.json": TeamTotals,
}


def render(struct: type) -> bytes:
    schema = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(struct)}
    for definition in schema["$defs"].values():
        for name, field in definition.get("properties", {}).items():
            # msgspec describes a Decimal as a string, but `encode_json` writes numbers.
            if field.get("format") == "decimal":
                definition["properties"][name] = {"type": "number"}
    describe_fields(schema["$defs"], [struct])
    return msgspec.json.format(msgspec.json.encode(schema)) + b"\n"


if __name__ == "__main__":
    for file_name, published in PUBLISHED.items():
        (FOLDER / file_name).write_bytes(render(published))
