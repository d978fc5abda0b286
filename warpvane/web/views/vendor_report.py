"""A card's record as plain text, to attach to a return. It has no field for money, teams or workloads."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime

from schemas.clock import DAY_MS, to_datetime, to_ms
from schemas.events import xid_name
from schemas.incidents import GpuRef
from schemas.text import counted, printable
from schemas.vendors import Vendor, vendor_of
from sinks.history.gpu_records import CardXid, PlacementPeriod
from warpvane.reports.gpu_incidents import GpuIncident
from warpvane.web.views.fleet import FleetView, NotFoundError
from warpvane.web.views.gpu_page import GpuDetail, gpu_detail, read_history
from warpvane.web.views.node_states import NodeDetail

_DAYS = 30
# A longer trace has longer steps, whose means would hide a fault.
_AT_ONCE_MS = 2 * DAY_MS


def also_wanted(vendor: Vendor) -> str:
    return vendor.advise("A vendor will also want the output of {bug_report}, taken before a reboot.")


def _at(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}" if moment else "now"


def _number(value: float) -> str:
    return f"{value:.15g}"


def _readings(view: FleetView, detail: GpuDetail) -> dict[str, list[float]]:
    """The card's readings on every node that had it in its last days of service."""

    def end_ms(placement: PlacementPeriod) -> int:
        return (
            to_ms(placement.seen_until)
            if placement.seen_until
            else view.cluster_view(placement.cluster).at_ms or view.now_ms
        )

    found: dict[str, list[float]] = defaultdict(list)
    first_ms = max(map(end_ms, detail.placements), default=0) - _DAYS * DAY_MS
    for placement in detail.placements:
        for since_ms in range(max(first_ms, to_ms(placement.seen_from)), end_ms(placement), _AT_ONCE_MS):
            until_ms = min(since_ms + _AT_ONCE_MS, end_ms(placement))
            trace = read_history(view, placement.cluster, placement.node, placement.id, since_ms, until_ms)
            for name, values in trace.series.items():
                found[name] += (each for each in values if each is not None)
    return found


def _placement(placement: PlacementPeriod) -> str:
    slot = [
        f"GPU {placement.index}" * (placement.index is not None),
        placement.pci and f"PCI address {placement.pci}",
    ]
    period = f"{_at(placement.seen_from)} to {_at(placement.seen_until)}"
    return f"{period}: {', '.join(filter(None, [placement.node, *slot]))}"


def _where(gpu: GpuRef) -> str:
    return f" (as GPU {gpu.label} on {gpu.node})"


def _xid(xid: CardXid) -> str:
    name = f"{xid_name(xid.kind, xid.code)}{' (injected)' * xid.injected}"
    lines = f"{counted(xid.count, 'line')}{f' until {_at(xid.last_at)}' * (xid.count > 1)}"
    return f"{_at(xid.first_at)} {name}, {lines}{_where(xid.device)}{xid.text and f': {xid.text}'}"


def _fault(fault: GpuIncident) -> str:
    if fault.is_shared:
        return (
            f"At some time from {_at(fault.started_at)} to {_at(fault.resolved_at)}: {fault.kind}, together "
            f"with other GPUs; this card's own cause, figures and start were not recorded{_where(fault.gpu)}"
        )
    return (
        f"{_at(fault.started_at)} to {_at(fault.resolved_at)}: {fault.severity} {fault.kind}"
        + f", cause {fault.cause}" * bool(fault.cause)
        + "".join(f"; {name} {_number(value)}" for name, value in fault.facts.items())
        + _where(fault.gpu)
    )


def _lines(view: FleetView, detail: GpuDetail) -> Iterator[str]:
    card = detail.card
    yield f"GPU record, made by Warpvane on {_at(to_datetime(view.now_ms))}. Times are UTC."
    if view.scope is not None:
        yield "It covers one project's use of the card. Faults that involved others are left out."
    names = {"Model": card.model, "Serial": card.serial, "UUID": card.uuid, "PCI address": card.pci}
    names |= {"Driver": card.driver, "VBIOS": card.vbios}
    sections = {
        "Card": [f"{name + ':':<13}{value or 'not reported'}" for name, value in names.items()],
        "Where it has been": list(map(_placement, detail.placements)),
        "Xids, newest first": list(map(_xid, detail.xids)),
        "Faults that were not an application's, newest first": [
            _fault(each)
            for each in detail.incidents
            if "application" not in (each.blame, each.own_blame) and each.resolution != "false_positive"
        ],
        f"Readings of its last {_DAYS} days in service, as five-minute means; memory and heat are peaks": [
            f"{name}: from {_number(min(known))} to {_number(max(known))}"
            for name, known in _readings(view, detail).items()
            if known
        ],
    }
    if not detail.has_xids:
        del sections["Xids, newest first"]
    for title, lines in sections.items():
        yield from ("", title, *(f"  {line}" for line in lines or ["None."]))
    yield from ("", also_wanted(vendor_of(card.model)))


def vendor_report(view: FleetView, detail: GpuDetail) -> str:
    return "".join(f"{printable(line)}\n" for line in _lines(view, detail))


def node_report(view: FleetView, node: NodeDetail) -> str:
    if not node.faulty_gpus:
        raise NotFoundError(f"no fault of {node.node} names a card; `warpvane gpu` gives any card's record")
    cards = (
        gpu_detail(view, node.cluster, node.node, gpu.uuid or str(gpu.index)) for gpu in node.faulty_gpus
    )
    return "\n".join(vendor_report(view, each) for each in cards)
