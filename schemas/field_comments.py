"""Publishes the comment above each field of a struct as that field's description in a JSON Schema."""

import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any, get_origin

import msgspec

_COMMENTED_FIELD = re.compile(r"(?m)((?:^    #.*\n)+)    (\w+): ")


@cache
def _comments(struct: type) -> dict[str, str]:
    """Python keeps no comment, so they are read from the source."""
    found = {}
    for each in reversed(struct.__mro__):
        if issubclass(each, msgspec.Struct) and each.__module__ != "msgspec":
            source = inspect.getsource(sys.modules[each.__module__])
            if body := re.search(rf"(?ms)^class {each.__name__}\(.*?(?=^[^\s)]|\Z)", source):
                for comment, name in _COMMENTED_FIELD.findall(body[0]):
                    found[name] = " ".join(re.sub(r"(?m)^ +#", "", comment).split())
    return found


def _structs(node: object, seen: set[int]) -> Iterator[msgspec.inspect.StructType]:
    if id(node) not in seen:
        seen.add(id(node))
        if isinstance(node, msgspec.inspect.StructType):
            yield node
        parts = msgspec.structs.astuple(node) if isinstance(node, msgspec.Struct) else node
        for part in parts if isinstance(parts, tuple) else ():
            yield from _structs(part, seen)


def describe_fields(definitions: Mapping[str, Any], types: Iterable[Any]) -> None:
    """`definitions` are msgspec's for those types, and are changed in place."""
    structs = {}
    for each in _structs(msgspec.inspect.multi_type_info(types), set()):
        struct = get_origin(each.cls) or each.cls
        # Two modules may have structs of one name.
        names = {field.encode_name for field in each.fields} | {each.tag_field} - {None}
        structs[struct.__name__, frozenset(names)] = struct
    for definition in definitions.values():
        fields = definition.get("properties", {})
        if struct := structs.get((definition.get("title", "").partition("[")[0], frozenset(fields))):
            for name, text in _comments(struct).items():
                if name in fields:
                    fields[name] = {"description": text} | fields[name]
