"""A card's record as plain text, to attach to a return. It has no field for money, teams or workloads."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from schemas.clock import to_datetime
from schemas.text import printable
from warpvane.views.fleet import FleetView
from warpvane.views.gpu_page import GpuDetail, gpu_history

ALSO_WANTED = "A vendor will also want the output of nvidia-bug-report.sh, taken before a reboot."
_DAYS = 30
_HOURS_AT_ONCE = 48


def _at(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}" if moment else "now"


def _readings(view: FleetView, detail: GpuDetail) -> dict[str, list[float]]:
    """Two days at a time, since a longer trace has longer steps, whose means would hide a fault."""
    found: dict[str, list[float]] = defaultdict(list)
    for hours_ago in range(0, 24 * _DAYS, _HOURS_AT_ONCE):
        trace = gpu_history(view, detail.cluster, detail.node, detail.id, _HOURS_AT_ONCE, hours_ago)
        for name, values in trace.series.items():
            found[name] += (each for each in values if each is not None)
    return found


def _lines(view: FleetView, detail: GpuDetail) -> Iterator[str]:
    card = detail.card
    yield f"GPU record, made by Warpvane on {_at(to_datetime(view.now_ms))}. Times are UTC."
    if view.scope is not None:
        yield "It covers one project's use of the card. Faults that involved others are left out."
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
            if "application" not in (each.blame, each.own_blame) and each.resolution != "false_positive"
        ],
        f"Readings of the last {_DAYS} days, as five-minute means; memory and temperature are peaks": [
            f"{name}: from {min(known):g} to {max(known):g}"
            for name, known in _readings(view, detail).items()
            if known
        ],
    }
    for title, lines in sections.items():
        yield from ("", title, *(f"  {line}" for line in lines or ["None."]))
    yield from ("", ALSO_WANTED)


def vendor_report(view: FleetView, detail: GpuDetail) -> str:
    return "".join(f"{printable(line)}\n" for line in _lines(view, detail))
