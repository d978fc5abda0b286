"""A card's record as plain text, to attach to a return. It has no field for money, teams or workloads."""

from collections.abc import Iterator
from datetime import datetime

from schemas.text import printable
from sinks.metric_history import Trace
from warpvane.views.gpu_page import GpuDetail


def _at(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}" if moment else "now"


def _lines(detail: GpuDetail, trace: Trace, days: int, now: datetime) -> Iterator[str]:
    card = detail.card
    yield f"GPU record, made by Warpvane on {_at(now)}. Times are UTC."
    names = {"Model": card.model, "Serial": card.serial, "UUID": card.uuid, "PCI address": card.pci}
    names |= {"Driver": card.driver, "VBIOS": card.vbios}
    sections = {
        "Card": [f"{name + ':':<13}{value or 'not reported'}" for name, value in names.items()],
        "Where it has been": [
            f"{_at(each.seen_from)} to {_at(each.seen_until)}: {each.node}, GPU {each.index}"
            for each in detail.placements
        ],
        "Xids, newest first": [
            f"{_at(each.first_at)} {'SXid' if each.kind == 'sxid' else 'Xid'} {each.code}"
            f"{' (injected)' * each.injected}, {each.count:,} until {_at(each.last_at)}: {each.text}"
            for each in detail.xids
        ],
        "Faults that were not an application's, newest first": [
            f"{_at(each.started_at)} to {_at(each.resolved_at)}: {each.severity} {each.kind}"
            + f", cause {each.cause}" * bool(each.cause)
            + "".join(f"; {name} {value:g}" for name, value in each.facts.items())
            for each in detail.incidents
            if each.blame != "application" and each.resolution != "false_positive"
        ],
        f"Readings of the last {days} days, in steps of {trace.step_s // 60} min": [
            f"{name}: from {min(known):g} to {max(known):g}"
            for name, values in trace.series.items()
            if (known := [each for each in values if each is not None])
        ],
    }
    for title, lines in sections.items():
        yield from ("", title, *(f"  {line}" for line in lines or ["None."]))
    yield from ("", "A vendor will also want the output of nvidia-bug-report.sh, taken before a reboot.")


def vendor_report(detail: GpuDetail, trace: Trace, days: int, now: datetime) -> str:
    return "".join(f"{printable(line)}\n" for line in _lines(detail, trace, days, now))
