"""Turns incidents, outages and lost nodes into failures, each of which counts once against one node."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import NamedTuple

import msgspec
from sqlalchemy import Connection, Text, cast, or_, select

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, to_datetime, to_ms
from schemas.incidents import NOTICE_KINDS, WATCHDOG_KINDS, GpuRef, Incident, Severity
from sinks.database import tables
from sinks.incidents.faults import is_drill, is_symptom
from sinks.runs.signs import faults_on_hardware
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.reliability.service import NodeKey, Outage, ServedNode, Span

# One breakdown shows in several ways within minutes, and often once more as the node is reset.
_SAME_EVENT_MS = HOUR_MS
# As for an incident that reopens.
_RECURS_WITHIN_MS = DAY_MS
# A node that is down for less has had a restart of its kubelet or a hiccup of its network.
_LEAST_DOWN_MS = 10 * MINUTE_MS
# Its alert only counts other faults, which it inhibits.
_PATTERN_KIND = "repeat_offender"
NODE_DOWN = "node down"
_DECODER = msgspec.json.Decoder(Incident)


class Trace(NamedTuple):
    """One sign of a failure."""

    at_ms: int
    end_ms: int
    node: NodeKey
    label: str
    gpus: tuple[GpuRef, ...] = ()
    incident_id: str = ""
    # False for a drill, a false positive or a symptom of another incident.
    counts: bool = True


@dataclass
class Failure:
    traces: list[Trace]
    outages: list[Outage] = field(default_factory=list)

    @property
    def first(self) -> Trace:
        """The trace that names it. A scheduler may notice before the fault is logged."""
        return next((each for each in self.traces if each.incident_id), self.traces[0])

    @property
    def at_ms(self) -> int:
        return self.traces[0].at_ms

    @property
    def gpu(self) -> GpuRef | None:
        """The one GPU that it began on, if it was only one."""
        own = [gpu for each in self.traces if each.incident_id == self.first.incident_id for gpu in each.gpus]
        return own[0] if own and own[0].is_named and all(map(own[0].is_same, own)) else None

    def covers(self, later: Trace) -> bool:
        returns_ms = (later.at_ms if o.end_ms is None else o.end_ms for o in self.outages)
        if later.at_ms <= max([self.at_ms, *returns_ms]) + _SAME_EVENT_MS:
            return True
        return any(
            (later.incident_id and later.incident_id == each.incident_id) or self._recurs(each, later)
            for each in self.traces
        )

    def _recurs(self, earlier: Trace, later: Trace) -> bool:
        """A fault that comes and goes is one failure, but one that returns after a repair is another."""
        was_repaired = any(each.end_ms and earlier.at_ms < each.end_ms < later.at_ms for each in self.outages)
        is_soon = later.at_ms <= earlier.end_ms + _RECURS_WITHIN_MS
        return is_soon and not was_repaired and _is_same_fault(earlier, later)


def _is_same_fault(one: Trace, other: Trace) -> bool:
    is_same_place = any(gpu.is_same(own) for gpu in one.gpus for own in other.gpus) or one.gpus == other.gpus
    return one.label == other.label and is_same_place


def find_failures(
    connection: Connection,
    nodes: Mapping[NodeKey, ServedNode],
    period: Span,
    settings: DetectionSettings,
    lost_nodes: Iterable[tuple[NodeKey, int]] = (),
) -> dict[NodeKey, list[Failure]]:
    """Those that began in the period. It also marks the outages that failures caused.

    `lost_nodes` are the times at which a scheduler ended a run because that node had gone.
    """
    outages = [outage for node in nodes.values() for outage in node.outages]
    # A fault that began earlier must be known, or its repeats and its outage would look new or planned.
    since_ms = min([period.start_ms, *(each.start_ms for each in outages if each.incident_ids)])
    traces = list(_incident_traces(connection, to_datetime(since_ms - _RECURS_WITHIN_MS), period.end_ms))
    traces += (Trace(at_ms, at_ms, key, NODE_DOWN) for key, at_ms in lost_nodes)
    traces += (
        Trace(each.start_ms, each.start_ms, key, NODE_DOWN)
        for key, node in nodes.items()
        for each in node.outages
        if each.began_down and not each.has_left and _lasted_ms(each, node) >= _LEAST_DOWN_MS
    )
    by_node: dict[NodeKey, list[Trace]] = defaultdict(list)
    for trace in _mark_fleet_wide(sorted(traces, key=lambda o: (o.at_ms, not o.incident_id)), settings):
        by_node[trace.node].append(trace)
    found = {key: _merge(own, nodes[key]) for key, own in by_node.items() if key in nodes}
    return {
        key: kept for key, own in found.items() if (kept := [o for o in own if o.at_ms >= period.start_ms])
    }


def _lasted_ms(outage: Outage, node: ServedNode) -> int:
    return (outage.end_ms or node.period.end_ms) - outage.start_ms


def _incident_traces(connection: Connection, since: datetime, until_ms: int) -> Iterator[Trace]:
    row, alert = tables.incidents.c, tables.incidents.alias("alert")
    query = (
        select(cast(row.state, Text), alert.c.kind, alert.c.resolution)
        .outerjoin(alert, alert.c.id == row.caused_by)
        .where(row.blame.in_(("hardware", "driver")), row.severity != Severity.INFO.value)
        .where(row.kind.not_in((*WATCHDOG_KINDS, *NOTICE_KINDS, _PATTERN_KIND)))
        .where(
            or_(row.resolved_at.is_(None), row.resolved_at >= since), row.started_at < to_datetime(until_ms)
        )
    )
    for state, alert_kind, alert_resolution in connection.execute(query):
        incident = _DECODER.decode(state)
        # Its alert counts, on the node where it began. A dead GPU's peers log errors of their links to it.
        if is_symptom(incident) and alert_kind != _PATTERN_KIND:
            continue
        is_real = not is_drill(incident) and "false_positive" not in (incident.resolution, alert_resolution)
        for fault in faults_on_hardware(incident):
            if fault.node and fault.blame in ("hardware", "driver") and fault.severity is not Severity.INFO:
                ended, at_ms = fault.resolved_at or incident.resolved_at, to_ms(fault.started_at)
                at_ms = min(at_ms, to_ms(incident.started_at)) if incident.occurrences > 1 else at_ms
                label, key = fault.cause or fault.kind.replace("_", " "), (incident.cluster, fault.node)
                if at_ms < until_ms:
                    end_ms = to_ms(ended) if ended else until_ms
                    yield Trace(at_ms, end_ms, key, label, fault.gpus, incident.id, is_real)


def _mark_fleet_wide(traces: Sequence[Trace], settings: DetectionSettings) -> Iterator[Trace]:
    """By the pipeline's own rule, which here also covers nodes that went down together."""
    alike: dict[tuple[str, str], list[Trace]] = defaultdict(list)
    for each in traces:
        if each.counts:
            alike[each.node[0], each.label].append(each)
    shared: set[Trace] = set()
    for own in alike.values():
        times_ms, marked = [each.at_ms for each in own], 0
        for first, at_ms in enumerate(times_ms):
            end = bisect_right(times_ms, at_ms + 1000 * settings.fleet_wide_within_s)
            if end > marked and len({each.node for each in own[first:end]}) >= settings.fleet_wide_nodes:
                shared.update(own[first:end])
                marked = end
    return (each._replace(counts=False) if each in shared else each for each in traces)


def _merge(traces: Sequence[Trace], node: ServedNode) -> list[Failure]:
    """A trace that doesn't count still takes in what follows from it, such as its node going down."""
    failures: list[Failure] = []
    for trace in traces:
        failure = next((each for each in reversed(failures) if _takes_in(each, trace)), None)
        if failure:
            failure.traces.append(trace)
        elif any(_is_during(each, trace) for each in node.outages):
            continue
        else:
            failures.append(failure := Failure([trace]))
        taken = [outage for each in failures for outage in each.outages]
        failure.outages += [o for o in node.outages if _follows(o, trace) and o not in taken]
    failures = [each for each in failures if each.first.counts]
    for outage in (outage for each in failures for outage in each.outages):
        outage.is_failure = True
    return failures


def _takes_in(failure: Failure, trace: Trace) -> bool:
    """A real fault that comes soon after a drill or a false positive is a failure of its own."""
    is_other = trace.counts != failure.first.counts and trace.incident_id and failure.first.incident_id
    return not is_other and failure.covers(trace)


def _is_during(outage: Outage, trace: Trace) -> bool:
    """Maintenance reboots nodes and unloads drivers, and diagnostics provoke faults."""
    if trace.incident_id in outage.incident_ids or (outage.began_down and trace.at_ms == outage.start_ms):
        return False
    is_first_sign = outage.began_down and trace.at_ms <= outage.start_ms + _SAME_EVENT_MS
    return not is_first_sign and outage.start_ms <= trace.at_ms <= (outage.end_ms or trace.at_ms)


def _follows(outage: Outage, trace: Trace) -> bool:
    apart_ms = outage.start_ms - trace.at_ms
    is_near = -_SAME_EVENT_MS * outage.began_down <= apart_ms <= _SAME_EVENT_MS
    return is_near or trace.incident_id in outage.incident_ids
