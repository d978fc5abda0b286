"""/openapi.json: FastAPI describes the requests, and msgspec the answers."""

from collections.abc import Iterable
from typing import Any

import msgspec
from fastapi import FastAPI, Response
from fastapi.openapi.utils import get_openapi
from msgspec import Struct

from schemas.field_comments import describe_fields
from warpvane.web.api import Routes

_COMPONENT = "#/components/schemas/{name}"


class Refusal(Struct):
    """`detail` names the cause."""

    detail: str


def _money_as_numbers(schema: Any) -> Any:
    """msgspec takes a decimal to be a string, and we send its digits as a number."""
    if isinstance(schema, list):
        return [_money_as_numbers(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if schema.get("format") == "decimal":
        return {"type": "number"}
    return {name: _money_as_numbers(each) for name, each in schema.items()}


def describe(app: FastAPI, routes: Iterable[Routes]) -> dict[str, Any]:
    document = get_openapi(
        title=app.title, version=app.version, description=app.description, routes=app.routes
    )
    answers = {key: shape for each in routes for key, shape in each.answers.items()}
    files = {key: o for key, o in answers.items() if isinstance(o, type) and issubclass(o, Response)}
    structs = {key: shape for key, shape in answers.items() if key not in files}
    (refusal, *schemas), components = msgspec.json.schema_components(
        [Refusal, *structs.values()], ref_template=_COMPONENT
    )
    content = {key: {"application/json": {"schema": o}} for key, o in zip(structs, schemas, strict=True)}
    content |= {key: {shape.media_type or "*/*": {"schema": {}}} for key, shape in files.items()}
    refused = {"description": "Refused, or failed", "content": {"application/json": {"schema": refusal}}}
    for (path, method), own in content.items():
        responses = {"200": {"description": "Done", "content": own}, "4XX": refused, "5XX": refused}
        document["paths"][path][method]["responses"] = responses
    known = document.setdefault("components", {}).setdefault("schemas", {})
    for unused in ("HTTPValidationError", "ValidationError"):
        known.pop(unused, None)
    components = _money_as_numbers(components)
    describe_fields(components, structs.values())
    known |= components
    return document
