"""The manual's reference of settings, from their types, and from the docstring under each field."""

import ast
import inspect
from collections.abc import Iterator
from functools import cache, reduce
from itertools import groupby, pairwise
from pathlib import Path

from schemas.incidents import encode_json
from warpvane.names import all_kinds
from warpvane.settings.all import Settings
from warpvane.settings.layers import KeyPath, defaults, has_variable, variable_of


@cache
def _meanings(shape: type) -> dict[str, str]:
    """Python keeps no field's docstring, so they are read from the source."""
    fields = [
        field
        for each in ast.parse(Path(inspect.getfile(shape)).read_bytes()).body
        if isinstance(each, ast.ClassDef) and each.name == shape.__name__
        for field in each.body
    ]
    found = {} if shape.__bases__[0].__module__ == "msgspec" else dict(_meanings(shape.__bases__[0]))
    for pair in pairwise(fields):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = " ".join(text.split()).removesuffix(".")
    return found


def _row(path: KeyPath, default: object) -> str:
    meanings = _meanings(type(reduce(getattr, path[:-1], Settings())))
    if path[-1] not in meanings:
        raise LookupError(f"{'.'.join(path)} needs a docstring under its field, for the manual")
    variable = f"`{variable_of(path)}`" if has_variable(default) else "None"
    return f"| `{path[-1]}` | `{encode_json(default).decode()}` | {meanings[path[-1]]} | {variable} |"


def settings_lines() -> Iterator[str]:
    for section, settings in groupby(defaults(Settings()), lambda each: each[0][:-1]):
        yield from ("", f"## {'.'.join(section)}", "")
        if section[0] == "detection" and section[-1] in all_kinds():
            yield from (f"See [{section[-1]}](detectors.md#{section[-1]}).", "")
        yield from ("| Key | Default | Meaning | Variable |", "|---|---|---|---|")
        yield from (_row(*each) for each in settings)
