"""Finds the faults that bear on an attempt's exit."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Literal

from schemas.clock import MINUTE_MS, to_ms
from schemas.events import xid_name
from schemas.incidents import Fault, GpuRef, Incident, Severity
from schemas.runs import AFTER_EXIT_MS, BEFORE_EXIT_MS, STALLED_MS, Attempt, Sign
from sinks.incidents.faults import is_drill, is_on_hardware, own_faults

MEMORY_KINDS = ("memory_leak", "memory_spike")
# These slow a GPU, count its earlier faults or keep new work away. None of them ends a program.
_NEVER_FATAL = ("throttling", "overheating", "repeat_offender", "gpus_unadvertised", "rule")
# A unit that couldn't be retired is a matter for the vendor, but the program goes on.
_SURVIVED_XIDS = {"Xid 157", "Xid 161"}
_MOST_SIGNS = 16
_Bearing = Literal["own", "possible", "nearby"]


def find_signs(attempt: Attempt, incidents: Sequence[Incident]) -> list[Sign]:
    """`incidents` are those on the attempt's nodes that were open at some time since it started."""
    exit_ms = attempt.exit.at_ms if attempt.exit else 0
    own = [each for each in incidents if each.run == attempt.run and _overlaps(each, attempt, exit_ms)]
    # A job that hangs on a dead GPU exits only when something times out, which may be hours later.
    hung_ms = [to_ms(each.began_at) for each in own if each.kind == "hang"]
    from_ms = min([exit_ms, *hung_ms]) - BEFORE_EXIT_MS
    signs = [
        Sign(each.id, each.kind, "application", to_ms(each.began_at), _own_summary(each))
        for each in own
        if each.kind in (*MEMORY_KINDS, "hang")
    ]
    for incident in incidents:
        if is_drill(incident):
            continue
        signs += _program_errors(attempt, incident, exit_ms)
        for fault in faults_on_hardware(incident):
            signs += _of_fault(attempt, incident, fault, from_ms, exit_ms)
    return signs


def strongest(signs: Iterable[Sign]) -> tuple[Sign, ...]:
    """One for each fault, and only the first few, since a job may lose a whole rack."""
    order = "own", "possible", "old", "nearby"
    found: dict[tuple[str, str, tuple[GpuRef, ...]], Sign] = {}
    for sign in sorted(
        signs,
        key=lambda o: (order.index(o.bearing), not o.is_fatal, o.blame == "unknown", o.at_ms, o.incident_id),
    ):
        found.setdefault((sign.incident_id, sign.node, sign.gpus), sign)
    return tuple(found.values())[:_MOST_SIGNS]


def faults_on_hardware(incident: Incident) -> list[Fault]:
    if faults := own_faults(incident):
        return list(filter(is_on_hardware, faults))
    own = incident.own or incident
    return [
        Fault(
            incident_id=incident.id,
            kind=incident.kind,
            node=node,
            gpus=tuple(gpu for gpu in own.gpus if gpu.node == node),
            severity=own.severity,
            blame=incident.own_blame,
            cause=incident.cause,
            summary=own.summary,
            action=own.action,
            started_at=incident.began_at,
        )
        for node in (own.nodes if is_on_hardware(incident) else ())
    ]


def bearing_of(attempt: Attempt, node: str, gpus: Sequence[GpuRef]) -> _Bearing:
    held = [gpu.ref for gpu in attempt.gpus[node]]
    if not gpus or any(gpu.is_same(own) for gpu in gpus for own in held):
        return "own"
    is_other = held and all(_can_tell_apart(gpu, own) for gpu in gpus for own in held)
    return "nearby" if is_other else "possible"


def _can_tell_apart(one: GpuRef, other: GpuRef) -> bool:
    return bool((one.uuid and other.uuid) or (one.pci and other.pci)) or None not in (one.index, other.index)


def _own_summary(incident: Incident) -> str:
    return (incident.own or incident).summary


def _overlaps(incident: Incident, attempt: Attempt, exit_ms: int) -> bool:
    """Whether it began in the attempt, and went on until about its exit."""
    until_ms = to_ms(incident.resolved_at) if incident.resolved_at else exit_ms
    return attempt.started_ms <= to_ms(incident.began_at) + MINUTE_MS <= exit_ms + MINUTE_MS and (
        until_ms >= exit_ms - AFTER_EXIT_MS
    )


def _program_errors(attempt: Attempt, incident: Incident, exit_ms: int) -> Iterator[Sign]:
    """Xids that a program causes itself. One that comes well after the exit is the next program's."""
    if incident.own_blame != "application":
        return
    for line in incident.xids:
        device, times_ms = line.device, [to_ms(at) for at in (line.first_at, line.last_at)]
        times_ms = [at_ms for at_ms in times_ms if attempt.started_ms <= at_ms <= exit_ms + MINUTE_MS]
        if not times_ms or device.node not in attempt.gpus:
            continue
        if incident.run != attempt.run and bearing_of(attempt, device.node, [device]) != "own":
            continue
        # An earlier one, or another program's on a GPU that they share, didn't end it.
        is_other = incident.workload and incident.job != attempt.job
        fresh_ms = [at_ms for at_ms in times_ms if at_ms >= exit_ms - BEFORE_EXIT_MS and not is_other]
        yield Sign(
            *(incident.id, "xid", "application", (fresh_ms or times_ms)[0], _own_summary(incident)),
            *(device.node, (device,)),
            is_fatal=bool(fresh_ms),
            bearing="own" if fresh_ms else "old",
        )


def _of_fault(
    attempt: Attempt, incident: Incident, fault: Fault, from_ms: int, exit_ms: int
) -> Iterator[Sign]:
    ended = fault.resolved_at or incident.resolved_at
    if fault.node not in attempt.gpus or fault.node is None or (ended and to_ms(ended) < attempt.started_ms):
        return
    lines = [line for line in incident.xids if not fault.gpus or any(map(line.device.is_same, fault.gpus))]
    lines = [line for line in lines if xid_name(line.kind, line.code) == fault.cause]
    times = fault.started_at, *(at for line in lines for at in (line.first_at, line.last_at))
    times_ms = sorted(at_ms for at_ms in map(to_ms, times) if at_ms <= exit_ms + AFTER_EXIT_MS)
    is_critical = fault.severity is Severity.CRITICAL and fault.kind not in _NEVER_FATAL
    bearing = bearing_of(attempt, fault.node, fault.gpus)
    if is_critical and bearing != "nearby":
        stalled_ms = attempt.started_ms if fault.kind == "gpu_lost" else exit_ms - STALLED_MS
        from_ms = min(from_ms, max(attempt.started_ms, stalled_ms))
    # Only a GPU that stays broken harms the program after the one that it hit.
    fresh_ms = [
        at_ms for at_ms in times_ms if at_ms >= max(from_ms, 0 if is_critical else attempt.started_ms)
    ]
    is_serious = fault.severity is not Severity.INFO
    is_open = not ended or to_ms(ended) >= exit_ms
    # A fault that pages nobody, or that the settings have made quiet, still means that not all was well.
    touched = bearing == "own" and any(at_ms >= attempt.started_ms for at_ms in times_ms)
    is_worth_noting = is_serious or (touched and fault.kind not in _NEVER_FATAL)
    if not (is_worth_noting and times_ms and (fresh_ms or touched or (is_open and bearing == "own"))):
        return
    ends_programs = fault.kind in ("xid", "logged_fault") and fault.cause not in _SURVIVED_XIDS
    yield Sign(
        *(incident.id, fault.kind, fault.blame, (fresh_ms or times_ms)[0]),
        summary=fault.summary or _own_summary(incident),
        node=fault.node,
        gpus=fault.gpus,
        is_fatal=(is_critical and (is_open or bool(fresh_ms)))
        or (is_serious and bool(fresh_ms) and (ends_programs or fault.kind == "node_silent")),
        bearing=bearing if fresh_ms else "old",
    )
