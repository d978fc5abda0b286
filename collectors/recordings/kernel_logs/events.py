"""Puts kernel logs on the wall clock as well as they allow, and turns them into events."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator

from collectors.kernel.driver_messages import DriverError
from collectors.kernel.faults.line import FaultLine
from collectors.kernel.faults.reader import Logged
from collectors.recordings.kernel_logs.reader import Entry, KernelLog
from schemas.clock import MAX_TIME_MS, MINUTE_MS
from schemas.events import Boot, LoggedFault, LogLine, Timed, Xid

_GAUGE_LAG_MS = 5 * MINUTE_MS
# What programs log when the GPU under them fails. These explain no fault of the hardware.
_PROGRAMS_XIDS = {8, 13, 31, 32, 43, 45, 69}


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
            (ms for ms in (boot_time_ms, _boot_from_duplicates(own), booted_ms.get(node)) if ms is not None),
            None,
        )
        placed = offset_ms is not None
        if not placed and (undated_ms := [entry.time_ms for entry in own if not entry.dated]):
            # dmesg is read after the fact. Placed last, a fault can't look as if it had healed.
            offset_ms = end_ms + 1 - min(undated_ms) if end_ms else 0
            where = "are placed after everything else" if end_ms else "are shown as time since boot"
            if any(log.is_the_kernels for log in logs):
                is_amds = all(isinstance(each.error, FaultLine) and each.error.vendor for each in own)
                lines = "amdgpu's lines" if is_amds else "Xid lines"
                warn(f"{node}: {lines} with no date {where}; use `dmesg -T`, or pass --boot-time")
            else:
                warn(f"{node}: lines with no date {where}")
        times_ms = [min(max(e.time_ms + (0 if e.dated else offset_ms or 0), 0), MAX_TIME_MS) for e in own]
        # A restart shows only as a change of boot, so the boot that the log begins in must be reported too.
        events.append(Timed(min(times_ms), Boot(node, "unknown")))
        events += _xids_first(
            [
                Timed(time_ms, _event(node, entry, placed))
                for time_ms, entry in zip(times_ms, own, strict=True)
            ]
        )
    return sorted(events, key=lambda event: event.time_ms)


def _xids_first(lines: list[Timed]) -> Iterator[Timed]:
    """An Xid says more than the fault that is logged just before it, so the Xid should head their alert."""
    xids_ms = sorted(
        time_ms for time_ms, event, _ in lines if isinstance(event, Xid) and event.code not in _PROGRAMS_XIDS
    )
    for time_ms, event, _ in lines:
        following = bisect_left(xids_ms, time_ms)
        wait_ms = xids_ms[following] + 1 - time_ms if following < len(xids_ms) else 0
        waits = isinstance(event, LoggedFault) and wait_ms <= MINUTE_MS
        yield Timed(time_ms + wait_ms, event, wait_ms) if waits else Timed(time_ms, event)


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


def _boot_from_duplicates(entries: list[Entry]) -> int | None:
    """A bug report prints one error from the journal and again from dmesg, which ties the two clocks."""
    dated_ms = {_wording(entry.error): entry.time_ms for entry in sorted(entries, key=_time) if entry.dated}
    for entry in reversed(entries):
        if not entry.dated and (twin_ms := dated_ms.get(_wording(entry.error))) is not None:
            return twin_ms - entry.time_ms
    return None


def _wording(error: Logged) -> Logged:
    return error._replace(uuid=None) if isinstance(error, DriverError) else error


def _time(entry: Entry) -> int:
    return entry.time_ms


def _event(node: str, entry: Entry, placed: bool) -> LogLine:
    event_type = Xid if isinstance(entry.error, DriverError) else LoggedFault
    return event_type(
        node, **entry.error._asdict(), count=entry.count, span_ms=entry.span_ms, dated=entry.dated or placed
    )
