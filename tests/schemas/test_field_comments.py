"""The comments above a struct's fields are what the JSON Schemas and /openapi.json say of them."""

from typing import Generic, TypeVar

import msgspec

from schemas.field_comments import describe_fields

Item = TypeVar("Item")


class Card(msgspec.Struct):
    # As the vendor
    # prints it.
    serial: str
    model: str


class Pulled(Card, tag=True):
    # What took its slot.
    successor: "Pulled | None"


class Shelf(msgspec.Struct, Generic[Item]):
    # The newest first.
    items: list[Item]


def test_a_comment_describes_its_own_field_through_inheritance_generics_and_cycles():
    _, definitions = msgspec.json.schema_components([Shelf[Pulled]])
    describe_fields(definitions, [Shelf[Pulled]])
    fields = {name: field for each in definitions.values() for name, field in each["properties"].items()}
    assert {name: field.get("description") for name, field in fields.items()} == {
        "items": "The newest first.",
        "type": None,
        "serial": "As the vendor prints it.",
        "model": None,
        "successor": "What took its slot.",
    }
