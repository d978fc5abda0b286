"""One TOML file, overridden by `WARPVANE_*` variables, overridden by flags."""

import difflib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from schemas.errors import UserError
from sinks.ledger.prices import is_same_model
from warpvane.settings.file import SettingsFile
from warpvane.settings.values import Normalizer, Place, SettingError

ENV_PREFIX = "WARPVANE_"
FILE_VARIABLE = "WARPVANE_CONFIG"
_MAX_WARNINGS = 5

KeyPath = tuple[str, ...]
_Settings = TypeVar("_Settings", bound=Struct)

log = logging.getLogger(__name__)
_type_info = cache(msgspec.inspect.type_info)


def defaults(section: Struct, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every setting's path and default value."""
    for name, value in asdict(section).items():
        if isinstance(value, Struct):
            yield from defaults(value, (*path, name))
        else:
            yield (*path, name), value


def variable_of(path: KeyPath) -> str:
    return ENV_PREFIX + "_".join(path).upper()


def has_variable(default: object) -> bool:
    return not isinstance(default, dict | tuple)


def load(
    shape: type[_Settings],
    file: Path | None,
    environ: Mapping[str, str],
    flags: Mapping[KeyPath, object],
    unread: str = "",
) -> _Settings:
    """`unread` names a table that other commands read from the same file, and that `shape` lacks."""
    file = file or (Path(environ[FILE_VARIABLE]) if environ.get(FILE_VARIABLE) else None)
    tree: dict[str, Any] = {}
    if file:
        read = SettingsFile(file)
        _apply(
            shape,
            tree,
            {name: each for name, each in read.tree.items() if not unread or name != unread},
            read.locate,
        )
    _apply(shape, tree, _nested(_from_environment(shape(), environ)), lambda _: "environment")
    return _apply(shape, tree, _nested(flags), lambda _: "command line")


def _apply(
    shape: type[_Settings], tree: dict[str, Any], layer: dict[str, Any], locate: Callable[[Place], str]
) -> _Settings:
    root: Any = _type_info(shape)
    normalizer = Normalizer(root)
    try:
        _overlay(tree, normalizer.table(layer, root))
        return _convert(tree, shape)
    except SettingError as error:
        raise UserError(f"{locate(error.place)}: {error}") from None
    except UserError as error:
        raise UserError(f"{locate(())}: {error}") from None
    finally:
        for doubt in normalizer.doubts[:_MAX_WARNINGS]:
            log.warning("%s: %s", locate(doubt.place), doubt)


def _nested(values: Mapping[KeyPath, object]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for path, value in values.items():
        if value is not None:
            section = tree
            for name in path[:-1]:
                section = section.setdefault(name, {})
            section[path[-1]] = value
    return tree


def _overlay(tree: dict[str, Any], layer: dict[str, Any]) -> None:
    for name, value in layer.items():
        if not (isinstance(value, dict) and isinstance(tree.get(name), dict)):
            tree[name] = value
        elif name == "usd_per_hour":
            # A flag replaces the file's price however either spells the model.
            kept = (old for old in tree[name] if not any(is_same_model(old, new) for new in value))
            tree[name] = {old: tree[name][old] for old in kept} | value
        else:
            _overlay(tree[name], value)


def _convert(tree: dict[str, Any], shape: type[_Settings]) -> _Settings:
    try:
        return msgspec.convert(tree, shape, strict=False)
    except msgspec.ValidationError as invalid:
        # Its path counts the entries of a list from 0.
        problem, _, path = str(invalid).partition(" - at `$.")
        place = tuple(int(step) + 1 if step.isdigit() else step for step in re.findall(r"\w+", path))
        error = SettingError(place, problem)
        # A table's own checks start with the key at fault, whose line is the one to give.
        if re.match(r"\w+ must ", problem):
            error.place = (*place, problem.split()[0])
        raise error from None


def _from_environment(settings: Struct, environ: Mapping[str, str]) -> dict[KeyPath, object]:
    paths = {variable_of(path): path for path, value in defaults(settings) if has_variable(value)}
    # For a Service named warpvane-web, Kubernetes sets WARPVANE_WEB_PORT to tcp://ADDRESS:PORT.
    given = {
        name: value
        for name, value in environ.items()
        if name.startswith(ENV_PREFIX) and not (name.endswith("_PORT") and value.startswith("tcp://"))
    }
    for name in sorted(given.keys() - paths.keys() - {FILE_VARIABLE}):
        for path, value in defaults(settings):
            if given[name] and not has_variable(value) and f"{name}_".startswith(f"{variable_of(path)}_"):
                log.warning("%s is ignored: %s can be set only in the settings file", name, ".".join(path))
        # It sets WARPVANE_SERVICE_HOST and the like too, so only near misses are errors.
        if near := difflib.get_close_matches(name, paths, 1, cutoff=0.92):
            raise UserError(f"unknown variable {name}; did you mean {near[0]}?")
    return {path: given[name] for name, path in paths.items() if given.get(name)}
