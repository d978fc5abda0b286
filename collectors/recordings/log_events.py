"""Puts kernel logs on the wall clock as well as they allow, and turns them into events."""

from collections import defaultdict
from collections.abc import Callable

from collectors.recordings.kernel_log import Entry, KernelLog
from schemas.clock import MAX_TIME_MS, MINUTE_MS
from schemas.events import Boot, Timed, Xid

_GAUGE_LAG_MS = 5 * MINUTE_MS


def log_events(
    logs: list[KernelLog],
    node_of: Callable[[KernelLog, str], str],
    boot_time_ms: int | None,
    samples_end_ms: int | None,
    warn: Callable[[str], None],
) -> list[Timed]:
    entries: dict[str, list[Entry]] = defaultdict(list)
    booted_ms: dict[str, int] = {}
    events = []
    for log in logs:
        for entry in log.entries:
            entries[node_of(log, entry.host)].append(entry)
        booted_ms |= {node_of(log, host): time_ms for host, time_ms in log.booted_ms.items()}
        events += [Timed(time_ms, Boot(node_of(log, host), str(time_ms))) for host, time_ms in log.boots]

    dated_ms = [entry.time_ms for own in entries.values() for entry in own if entry.dated]
    end_ms = max([*dated_ms, *(event.time_ms for event in events), samples_end_ms or 0])
    for node, own in sorted(entries.items()):
        offset_ms = next(
            (ms for ms in (boot_time_ms, _boot_from_twins(own), booted_ms.get(node)) if ms is not None), None
        )
        placed = offset_ms is not None
        if not placed and (undated_ms := [entry.time_ms for entry in own if not entry.dated]):
            # dmesg is read after the fact. Placed last, a fault can't look as if it had healed.
            offset_ms = end_ms + 1 - min(undated_ms) if end_ms else 0
            where = "are placed after everything else" if end_ms else "are shown as time since boot"
            warn(f"{node}: Xid lines with no date {where}; use `dmesg -T`, or pass --boot-time")
        times_ms = [min(max(e.time_ms + (0 if e.dated else offset_ms or 0), 0), MAX_TIME_MS) for e in own]
        # A restart shows only as a change of boot, so the one that the log begins in must be stated too.
        events.append(Timed(min(times_ms), Boot(node, "unknown")))
        events += [
            Timed(time_ms, _xid(node, entry, placed)) for time_ms, entry in zip(times_ms, own, strict=True)
        ]
    return sorted(events, key=lambda event: event.time_ms)


def with_gauge_xids(logged: list[Timed], gauged: list[Timed]) -> list[Timed]:
    """dcgm-exporter shows an Xid a scrape or two after the kernel has, and says less about it."""
    times_ms: dict[tuple[str, int], list[int]] = defaultdict(list)
    for time_ms, event, _ in logged:
        if isinstance(event, Xid):
            times_ms[event.node, event.code].append(time_ms)
    news = [
        Timed(time_ms, event)
        for time_ms, event, _ in gauged
        if isinstance(event, Xid)
        and not any(abs(time_ms - other_ms) <= _GAUGE_LAG_MS for other_ms in times_ms[event.node, event.code])
    ]
    return sorted(logged + news, key=lambda timed: timed.time_ms)


def _boot_from_twins(entries: list[Entry]) -> int | None:
    """A bug report prints one error from the journal and again from dmesg, which ties the two clocks."""
    dated_ms = {
        entry.error._replace(uuid=None): entry.time_ms for entry in sorted(entries, key=_time) if entry.dated
    }
    for entry in reversed(entries):
        if not entry.dated and (twin_ms := dated_ms.get(entry.error._replace(uuid=None))) is not None:
            return twin_ms - entry.time_ms
    return None


def _time(entry: Entry) -> int:
    return entry.time_ms


def _xid(node: str, entry: Entry, placed: bool) -> Xid:
    kind, code, pci, pid, process, uuid, text = entry.error
    return Xid(
        node,
        kind,
        code,
        pci,
        text,
        pid,
        process,
        uuid,
        entry.count,
        entry.span_ms,
        dated=entry.dated or placed,
    )
