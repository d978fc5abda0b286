"""Evaluates one log under two settings, and prints the alerts that differ."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct
from rich.console import Console

from schemas.clock import to_datetime
from schemas.events import Progress, Record
from schemas.incidents import PricedIncident, name_gpus
from schemas.text import counted, duration
from sinks.ledger.prices import Prices, money
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from warpvane.reports.terminal import SEVERITY_STYLES, moment, say

_BATCH = 2000
_SHOWN = 100


class SettingChange(Struct):
    key: str
    before: Any
    after: Any


class AlertChange(Struct):
    """The side that has no alert is null, or else the info incident or symptom that it has instead."""

    before: PricedIncident | None
    after: PricedIncident | None
    differences: list[str] = []


class Backtest(Struct):
    settings: list[SettingChange]
    messages: int = 0
    first_at: datetime | None = None
    last_at: datetime | None = None
    alerts_before: int = 0
    alerts_after: int = 0
    appeared: list[AlertChange] = []
    vanished: list[AlertChange] = []
    changed: list[AlertChange] = []
    unchanged: int = 0


class Pair(NamedTuple):
    before: PricedIncident | None
    after: PricedIncident | None


def backtest(
    records: Iterable[Record],
    cluster: str,
    before: DetectionSettings,
    after: DetectionSettings,
    prices: Prices,
    named_counters: tuple[Sequence[str], Sequence[str]] | None = None,
) -> Backtest:
    """With `named_counters`, each side gets only those that its own settings name."""
    runs, stream = [MemoryRun(cluster, settings) for settings in (before, after)], iter(records)
    result = Backtest(list(_setting_changes("detection", *map(_as_tree, (before, after)))))
    if named_counters:
        result.settings += _setting_changes("prometheus.progress_counters", *map(list, named_counters))
    while batch := list(islice(stream, _BATCH)):
        result.messages += len(batch)
        result.first_at = result.first_at or to_datetime(batch[0].time_ms)
        result.last_at = to_datetime(batch[-1].time_ms)
        for run, named in zip(runs, named_counters or (None, None), strict=True):
            run.run(batch if named is None else [_with_only(named, each) for each in batch])
    old, new = ([prices.apply(incident) for incident in run.incidents()] for run in runs)
    result.alerts_before, result.alerts_after = (sum(each.is_alert for each in side) for side in (old, new))
    for one, other in sorted(
        pair_up(old, new), key=lambda pair: min(_alerted_at(each) for each in pair if each)
    ):
        if one and other and one.is_alert and other.is_alert:
            if differences := list(_differences(one, other)):
                result.changed.append(AlertChange(one, other, differences))
            else:
                result.unchanged += 1
        elif one and one.is_alert:
            result.vanished.append(AlertChange(one, other, [f"now {_quiet_as(other)}"] if other else []))
        elif other and other.is_alert:
            result.appeared.append(AlertChange(one, other, [f"was {_quiet_as(one)}"] if one else []))
    return result


def _with_only(named: Sequence[str], record: Record) -> Record:
    if not isinstance(event := record.message.event, Progress):
        return record
    kept = tuple(each for each in event.engines if each.counted != "named" or each.name in named)
    return record._replace(message=msgspec.structs.replace(record.message, event=Progress(kept)))


def _as_tree(settings: DetectionSettings) -> dict[str, Any]:
    """Rules go by name, so that one changed rule is not shown as a change of them all."""
    tree: dict[str, Any] = msgspec.to_builtins(settings)
    return tree | {"rules": {each.pop("name"): each for each in tree["rules"]}}


def _setting_changes(key: str, before: Any, after: Any) -> Iterator[SettingChange]:
    if isinstance(before, dict) and isinstance(after, dict):
        for name in before | after:
            yield from _setting_changes(f"{key}.{name}", before.get(name), after.get(name))
    elif before != after:
        yield SettingChange(key, before, after)


def pair_up(before: Sequence[PricedIncident], after: Sequence[PricedIncident]) -> list[Pair]:
    """Ids depend on when an incident began, which settings move, so like ones are found by what and when."""
    pairs: list[Pair] = []
    old, new = {each.id: each for each in before}, {each.id: each for each in after}
    places: tuple[Callable[[PricedIncident], Iterable[object]], ...] = (
        lambda incident: [incident.subject],
        lambda incident: incident.gpus or incident.nodes,
    )
    for alerts_only in (True, False):
        for places_of in places:
            candidates = defaultdict(list)
            for other in new.values():
                for place in places_of(other):
                    candidates[other.title, place].append(other)
            for one in list(old.values()):
                near = (other for place in places_of(one) for other in candidates[one.title, place])
                fitting = (other for other in near if other.id in new and _overlap(one, other))
                if match := next(
                    (o for o in fitting if not alerts_only or (one.is_alert and o.is_alert)), None
                ):
                    pairs.append(Pair(old.pop(one.id), new.pop(match.id)))
    return [
        *pairs,
        *(Pair(one, None) for one in old.values()),
        *(Pair(None, other) for other in new.values()),
    ]


def _overlap(one: PricedIncident, other: PricedIncident) -> bool:
    began = max(one.started_at, other.started_at)
    return all(each.resolved_at is None or began <= each.resolved_at for each in (one, other))


def _alerted_at(incident: PricedIncident) -> datetime:
    return incident.alerted_at or incident.opened_at


def _quiet_as(incident: PricedIncident) -> str:
    return "part of another incident" if incident.caused_by else "only info"


def _differences(one: PricedIncident, other: PricedIncident) -> Iterator[str]:
    if one.severity is not other.severity:
        yield f"{other.severity}, was {one.severity}"
    for verb, was, now in (
        ("alerts", _alerted_at(one), _alerted_at(other)),
        ("ends", one.resolved_at, other.resolved_at),
    ):
        if was and now and was != now:
            yield f"{verb} {duration(abs(now - was).total_seconds())} {'later' if now > was else 'sooner'}"
        elif was != now:
            yield "now ends" if now else "no longer ends"
    if one.gpus != other.gpus:
        yield f"blames {name_gpus(other.gpus) or 'no GPU'}, was {name_gpus(one.gpus) or 'none'}"


def _as_written(value: Any) -> str:
    """Leaves out the keys that an override or an exemption doesn't set."""
    if isinstance(value, list | tuple) and all(isinstance(each, dict) for each in value):
        value = [{key: own for key, own in each.items() if own not in ("", None)} for each in value]
    return msgspec.json.encode(value).decode()


def print_backtest(console: Console, result: Backtest) -> None:
    if result.first_at and result.last_at:
        length = duration((result.last_at - result.first_at).total_seconds())
        say(
            console,
            f"Judged {counted(result.messages, 'message')}, over {length} from {moment(result.first_at)}.",
        )
    for change in result.settings:
        before, after = map(_as_written, (change.before, change.after))
        say(console, f"{change.key}: {before} → {after}", indent=2)
    if not result.settings:
        say(console, "The two have the same detection settings.", indent=2)
    console.print()
    groups = {"appears": result.appeared, "vanishes": result.vanished, "changes": result.changed}
    if any(groups.values()):
        say(
            console,
            (
                f"{'Alert':<8}  {'Alerted (UTC)':<19}  {'Severity':<8}  {'Kind':<18}  {'Est. loss':>10}",
                "bold",
            ),
        )
    for verb, changes in groups.items():
        for each in changes[:_SHOWN]:
            _print_change(console, verb, each)
        if len(changes) > _SHOWN:
            say(console, f"and {len(changes) - _SHOWN:,} more, which --json lists", indent=2)
    if any(groups.values()):
        console.print()
    totals = f"{counted(result.alerts_before, 'alert')} before and {result.alerts_after:,} after"
    moved = f"{len(result.appeared):,} new, {len(result.vanished):,} gone, {len(result.changed):,} changed"
    say(console, (f"{totals}: {moved}, {result.unchanged:,} the same.", "bold"))


def _print_change(console: Console, verb: str, change: AlertChange) -> None:
    alert = change.before if verb == "vanishes" else change.after
    assert alert is not None
    say(
        console,
        (f"{verb:<8}", "bold"),
        f"  {moment(_alerted_at(alert)):<19}  ",
        (f"{alert.severity:<8}", SEVERITY_STYLES[alert.severity]),
        f"  {alert.kind:<18}  {money(alert.wasted_usd, alert.currency):>10}",
    )
    if differences := "; ".join(change.differences):
        say(console, (f"{differences[0].upper()}{differences[1:]}.", "bold"), indent=2)
    say(console, alert.summary, indent=2)
