"""What the published JSON Schemas promise, and whether a change keeps it. docs/topic.md has the rules.

`python -m tests.support.promises` records compatible additions in tests/promised/, and refuses the rest.
"""

import json
import sys

from schemas import json_schema
from tests.support.requirements import ROOT

FOLDER = ROOT / "tests" / "promised"
# Others write these and we read them. We write the rest.
ACCEPTED = {"telemetry.schema.json"}
# Every other list of values that we publish may grow.
CLOSED_LISTS = {"specversion", "datacontenttype", "severity"}

_FLOORS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
_CEILINGS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")
_FORMS = ("pattern", "format", "multipleOf", "contentEncoding")
_KNOWN = {
    *(*_FLOORS, *_CEILINGS, *_FORMS),
    *("$ref", "anyOf", "discriminator", "type", "enum", "default"),
    *("properties", "required", "additionalProperties", "items", "prefixItems"),
    *("$schema", "$defs", "title", "description", "examples"),
}
_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}


def flatten(schema):
    """Each field's path and shape. Paths hold no class names, so a class may be renamed or split."""
    fields = {}

    def visit(node, path):
        if unknown := node.keys() - _KNOWN:
            raise ValueError(f"{path}: can't compare {', '.join(sorted(unknown))}; add it to {__file__}")
        shape = fields.setdefault(path, {"types": []})
        shape |= {key: node[key] for key in (*_FLOORS, *_CEILINGS, *_FORMS, "default") if key in node}
        if "$ref" in node:
            return visit(schema["$defs"][node["$ref"].rpartition("/")[2]], path)
        if "anyOf" in node:
            tags = {ref: tag for tag, ref in node.get("discriminator", {}).get("mapping", {}).items()}
            for branch in node["anyOf"]:
                if tag := tags.get(branch.get("$ref")):
                    visit(branch, f"{path}<{tag}>")
                    branch = {"type": "object"}
                visit(branch, path)
            return None
        if "enum" in node:
            shape["values"] = sorted([*shape.get("values", []), *node["enum"]], key=str)
            types = [_TYPES[type(value)] for value in node["enum"]]
        else:
            types = node.get("type", [*_TYPES.values(), "array", "object"])
        shape["types"] = sorted({*shape["types"], *([types] if isinstance(types, str) else types)})
        for name, child in node.get("properties", {}).items():
            visit(child, f"{path}.{name}")
            if name in node.get("required", ()):
                fields[f"{path}.{name}"]["required"] = True
        if node.get("additionalProperties") is False:
            shape["closed"] = True
        inner = {f"[{index}]": child for index, child in enumerate(node.get("prefixItems", ()))}
        for suffix, child in {
            **inner,
            "[]": node.get("items"),
            "{}": node.get("additionalProperties"),
        }.items():
            if isinstance(child, dict):
                visit(child, path + suffix)
        return None

    visit(schema, "$")
    return fields


def breaks(old, new, accepted):
    """Why code written for the fields `old` would fail with `new`; empty if it wouldn't."""
    found = [f"{path} is gone" for path in old if path not in new]
    for path, shape in new.items():
        if path in old:
            found += [f"{path} {why}" for why in _changes(path, old[path], shape, accepted)]
        elif accepted and shape.get("required") and path.rpartition(".")[0] in old:
            found.append(f"{path} is new and required")
        elif accepted and path.endswith(("[]", "{}")) and path[:-2] in old:
            found.append(f"{path} used to take anything")
    return found


def _changes(path, old, new, accepted):
    # We must accept all that we did, and publish nothing that we didn't.
    narrow, wide = (old, new) if accepted else (new, old)
    allowed = {*wide["types"], *(["integer"] if "number" in wide["types"] else [])}
    if not allowed >= set(narrow["types"]) or new["types"] == ["null"] != old["types"]:
        yield f"was {' or '.join(old['types'])}, and is {' or '.join(new['types'])}"
    if wide.get("required") and not narrow.get("required"):
        yield "has become required" if accepted else "is no longer required"
    for key in (*_FLOORS, *_CEILINGS, *_FORMS):
        if key in wide and not (key in narrow and _within(key, narrow[key], wide[key])):
            yield f"had {key} {old.get(key, 'unset')}, and has {new.get(key, 'none')}"

    if "values" in new and (lost := [value for value in old.get("values", ()) if value not in new["values"]]):
        yield f"has lost the values {lost}"
    if accepted:
        if "values" in new and "values" not in old:
            yield "takes only listed values"
        if new.get("closed") and not old.get("closed"):
            yield "refuses unknown fields"
        if "default" in old and new.get("default", old["default"]) != old["default"]:
            yield f"had the default {old['default']!r}, and has {new['default']!r}"
    elif path.rpartition(".")[2] in CLOSED_LISTS and "values" in old and new.get("values") != old["values"]:
        yield f"may only be one of {old['values']}"


def _within(key, narrow, wide):
    return narrow >= wide if key in _FLOORS else narrow <= wide if key in _CEILINGS else narrow == wide


def current():
    return {
        name: flatten(json.loads(json_schema.render(struct)))
        for name, struct in json_schema.PUBLISHED.items()
    }


def promised(folder=FOLDER):
    return {
        f"{file.stem}.schema.json": dict(map(json.loads, file.read_text().splitlines()))
        for file in sorted(folder.glob("*.jsonl"))
    }


def broken_promises(before, now):
    return [
        f"{name}: {why}"
        for name, fields in before.items()
        for why in (
            breaks(fields, now[name], name in ACCEPTED) if name in now else ["is no longer published"]
        )
    ]


def refresh(folder=FOLDER):
    now = current()
    if broken := broken_promises(promised(folder), now):
        sys.exit("\n".join(["Nothing was recorded, because these changes are incompatible:", *broken]))
    for name, fields in now.items():
        lines = (json.dumps(field, sort_keys=True, separators=(",", ":")) for field in sorted(fields.items()))
        (folder / name.replace(".schema.json", ".jsonl")).write_text("".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    refresh()
