"""One TOML file, overridden by `WARPVANE_*` variables, overridden by flags."""

import codecs
import difflib
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import asdict

from collectors.settings import CollectSettings, KubernetesSettings
from detectors.settings import XidRule
from schemas.errors import UserError
from schemas.kafka import KafkaSettings
from sinks.billing import BillingSettings, PoolRule, TeamRule
from sinks.prices import DatedRate, Prices, PriceSettings
from sinks.retention.settings import RetentionSettings
from sinks.settings import ChannelSettings, DatabaseSettings, NotifySettings, Route
from stream_jobs.pipeline.settings import DetectionSettings, Exemption, Override
from stream_jobs.settings import WorkerSettings
from warpvane.actions.settings import ActionCluster, ActionSettings
from warpvane.extender.settings import ExtenderSettings
from warpvane.monitoring.probe import ServiceSettings
from warpvane.reclaim.settings import ReclaimSettings
from warpvane.web.settings import Grant, Token, WebSettings

ENV_PREFIX = "WARPVANE_"
FILE_VARIABLE = "WARPVANE_CONFIG"
_MAX_FILE_BYTES = 1 << 20

_RULES: dict[str, type[Struct]] = {
    "overrides": Override,
    "exemptions": Exemption,
    "rules": XidRule,
    "channels": ChannelSettings,
    "routes": Route,
    "rates": DatedRate,
    "pools": PoolRule,
    "teams": TeamRule,
    "clusters": ActionCluster,
    "tokens": Token,
    "grants": Grant,
}

KeyPath = tuple[str, ...]


class Settings(Struct, frozen=True):
    database: DatabaseSettings = DatabaseSettings()
    kafka: KafkaSettings = KafkaSettings()
    collect: CollectSettings = CollectSettings()
    kubernetes: KubernetesSettings = KubernetesSettings()
    service: ServiceSettings = ServiceSettings()
    worker: WorkerSettings = WorkerSettings()
    notify: NotifySettings = NotifySettings()
    retention: RetentionSettings = RetentionSettings()
    prices: PriceSettings = msgspec.field(default_factory=PriceSettings)
    detection: DetectionSettings = DetectionSettings()
    billing: BillingSettings = BillingSettings()
    reclaim: ReclaimSettings = ReclaimSettings()
    extender: ExtenderSettings = ExtenderSettings()
    actions: ActionSettings = ActionSettings()
    web: WebSettings = WebSettings()

    def price_list(self) -> Prices:
        return Prices(self.prices, self.billing)


def defaults(section: Struct | None = None, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    """Every setting's path and default value."""
    for name, value in asdict(section or Settings()).items():
        if isinstance(value, Struct):
            yield from defaults(value, (*path, name))
        else:
            yield (*path, name), value


def load_settings(file: Path | None, environ: Mapping[str, str], flags: Mapping[KeyPath, object]) -> Settings:
    file = file or (Path(environ[FILE_VARIABLE]) if environ.get(FILE_VARIABLE) else None)
    tree: dict[str, Any] = {}
    if file:
        tree = _read_file(file)
        _check_keys(tree, Settings(), (), file)
        _convert(tree, str(file))
    for source, overrides in (("environment", _from_environment(environ)), ("command line", flags)):
        for path, value in overrides.items():
            if value is not None:
                section = tree
                for name in path[:-1]:
                    section = section.setdefault(name, {})
                section[path[-1]] = value
        settings = _convert(tree, source)
    return settings


def _convert(tree: dict[str, Any], source: str) -> Settings:
    try:
        return msgspec.convert(tree, Settings, strict=False)
    except msgspec.ValidationError as error:
        problem, _, where = str(error).partition(" - at `$.")
        raise UserError(f"{source}: {where.rstrip('`')}: {problem}") from error


def _read_file(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as opened:
            raw = opened.read(_MAX_FILE_BYTES + 1)
        if len(raw) > _MAX_FILE_BYTES:
            raise UserError(f"{file}: larger than the limit of 1 MiB for a settings file")
        utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = raw.decode("utf-16" if utf16 else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except OSError as error:
        raise UserError(f"{file}: {error.strerror}") from error
    except UnicodeError as error:
        raise UserError(f"{file}: not UTF-8 text") from error
    except RecursionError as error:
        raise UserError(f"{file}: nested too deeply") from error
    except ValueError as error:
        raise UserError(f"{file}: not valid TOML: {error}") from error


def _check_keys(tree: dict[str, Any], section: Struct, path: KeyPath, file: Path) -> None:
    known = asdict(section)
    for name, value in tree.items():
        if name not in known:
            # A right name in the wrong section is as likely as a misspelt one.
            names = {".".join((*path, own)): own for own in known} | {
                ".".join(key): key[-1] for key, _ in defaults()
            }
            near = difflib.get_close_matches(
                name.lower(), known, 1, cutoff=0.75
            ) or difflib.get_close_matches(name.lower(), names.values(), 1)
            hint = (
                f"; did you mean {next(full for full, own in names.items() if own == near[0])}?"
                if near
                else ""
            )
            raise UserError(f"{file}: unknown setting {'.'.join((*path, name))}{hint}")
        if isinstance(known[name], Struct) and isinstance(value, dict):
            _check_keys(value, known[name], (*path, name), file)
        elif name in _RULES and isinstance(value, list):
            for number, rule in enumerate(value, 1):
                _check_rule(rule, _RULES[name], f"{file}: {'.'.join((*path, name))}, number {number}")


def _check_rule(rule: object, shape: type[Struct], where: str) -> None:
    known = list(shape.__struct_encode_fields__)
    if "set" in known:
        known += [f"set.{name}" for name in DetectionSettings().sections()]
    for name in rule if isinstance(rule, dict) else ():
        if name not in known:
            near = difflib.get_close_matches(name.lower(), known, 1)
            raise UserError(f"{where}: unknown key {name}" + (f"; did you mean {near[0]}?" if near else ""))


def _from_environment(environ: Mapping[str, str]) -> dict[KeyPath, object]:
    paths = {
        ENV_PREFIX + "_".join(path).upper(): path
        for path, value in defaults()
        if not isinstance(value, dict | tuple)
    }
    for name in environ.keys() - paths.keys() - {FILE_VARIABLE}:
        # Kubernetes sets WARPVANE_PORT and the like for a Service so named, so only near misses are errors.
        if name.startswith(ENV_PREFIX) and (near := difflib.get_close_matches(name, paths, 1, cutoff=0.92)):
            raise UserError(f"unknown variable {name}; did you mean {near[0]}?")
    return {path: environ[name] for name, path in paths.items() if environ.get(name)}
