"""The GPUs and their Xids, by the names that a vendor asks for."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from detectors.hardware.xid.catalog import SXIDS, UNLISTED, XIDS
from schemas.events import GpuInfo, XidKind, xid_name
from schemas.incidents import GpuRef, PricedIncident, XidTally, name_gpus
from schemas.text import counting_order
from sinks.history.gpu_placements import blamed_gpus
from warpvane.reports.analysis import Analysis, AnalyzedGpu, XidCount
from warpvane.reports.html.charts import Lane, LanesChart, clock
from warpvane.reports.html.tables import Row, Table
from warpvane.reports.html.wording import in_words
from warpvane.reports.terminal import moment

MAX_CULPRITS = MAX_XIDS_OF_ONE = 16
MAX_XIDS = 200
MAX_GPUS = 128
_READINGS = {
    "utilization_pct": ("Utilisation", "%"),
    "memory_used_mib": ("Memory", " MiB"),
    "temperature_c": ("Temperature", " °C"),
    "power_w": ("Power", " W"),
    "sm_clock_mhz": ("SM clock", " MHz"),
}


class IncidentXids(NamedTuple):
    table: Table
    # None where all the lines came within a second.
    chart: LanesChart | None


class GpuSection(NamedTuple):
    table: Table
    # As in "8 H100", the commonest first.
    models: list[str]
    node_count: int


class Inventory:
    def __init__(self, gpus: Sequence[AnalyzedGpu], infos: Iterable[tuple[str, GpuInfo]]) -> None:
        self._infos = {GpuRef(node, info.index, info.uuid): info for node, info in infos}
        self._by_node: dict[str, list[AnalyzedGpu]] = defaultdict(list)
        for gpu in gpus:
            self._by_node[gpu.node].append(gpu)

    def find(self, ref: GpuRef) -> AnalyzedGpu | None:
        near = self._by_node.get(ref.node, ())
        return next((gpu for gpu in near if ref.is_same(_ref(gpu))), None)

    def culprits(self, refs: Sequence[GpuRef]) -> Table:
        rows = []
        for ref in refs[:MAX_CULPRITS]:
            gpu = self.find(ref)
            info = self._infos.get(_ref(gpu)) if gpu else None
            rows.append(
                {
                    "Node": ref.node,
                    "GPU": ref.index,
                    "Model": gpu and gpu.model,
                    "UUID": ref.uuid or (gpu and gpu.uuid),
                    "PCI address": ref.pci,
                    "Serial": info and info.serial,
                    "Driver": info and info.driver,
                    "VBIOS": info and info.vbios,
                }
            )
        return Table(rows, len(refs[MAX_CULPRITS:]))


def _ref(gpu: AnalyzedGpu) -> GpuRef:
    return GpuRef(gpu.node, gpu.index, gpu.uuid)


def _xid_name(xid: XidTally | XidCount, injected: bool = False) -> str:
    return f"{xid_name(xid.kind, xid.code)}{' (injected)' * injected}"


def _process(xid: XidTally | XidCount) -> str:
    return ", ".join(filter(None, [xid.process, f"pid {xid.pid}" * (xid.pid is not None)]))


def xids_of(incident: PricedIncident) -> IncidentXids | None:
    """The lines in the order that they came, since the first is mostly the cause."""
    xids = sorted(incident.xids, key=lambda xid: xid.first_at)[:MAX_XIDS_OF_ONE]
    if not xids:
        return None
    rows = [
        {
            "Code": _xid_name(xid, xid.injected),
            "Device": name_gpus([xid.device])
            if xid.kind == "xid"
            else f"NVSwitch {xid.device.label} on {xid.device.node}",
            "First": clock(xid.first_at, incident.started_at),
            "Last": clock(xid.last_at, incident.started_at) if xid.last_at > xid.first_at else None,
            "Lines": f"{xid.count:,}",
            "Process": _process(xid),
            "The driver's text": xid.text,
        }
        for xid in xids
    ]
    moments = [at for xid in xids for at in (xid.first_at, xid.last_at)]
    lanes = [Lane(_xid_name(x), incident.severity, x.first_at, x.first_at, x.last_at) for x in xids]
    spread_out = (max(moments) - min(moments)).total_seconds() >= 1
    table = Table(rows, len(incident.xids[MAX_XIDS_OF_ONE:]))
    return IncidentXids(table, LanesChart.of(lanes) if spread_out else None)


def xid_table(analysis: Analysis) -> Table | None:
    if not analysis.xids:
        return None
    counts: dict[tuple[str, str, XidKind, int], list[XidCount]] = defaultdict(list)
    for xid in analysis.xids:
        counts[xid.node, xid.pci, xid.kind, xid.code].append(xid)
    counted_xids: dict[tuple[str, str | None, XidKind, int], list[XidTally]] = defaultdict(list)
    for incident in analysis.incidents:
        for xid_count in incident.xids:
            counted_xids[xid_count.device.node, xid_count.device.pci, xid_count.kind, xid_count.code].append(
                xid_count
            )
    entries = {key: (SXIDS if key[2] == "sxid" else XIDS).get(key[3], UNLISTED) for key in counts}
    gravest = sorted(counts, key=lambda key: -entries[key].remedy)[:MAX_XIDS]
    rows: list[Row] = []
    for key in sorted(gravest, key=lambda key: (counting_order(key[0]), key[1:])):
        own, by_card = counts[key], defaultdict(list)
        for xid_count in counted_xids[key]:
            by_card[xid_count.device.uuid].append(xid_count)
        # Where a card was swapped, each one has only the lines that incidents put down to it.
        is_swapped = len(by_card.keys() - {None}) > 1
        cards = by_card if is_swapped else {next(filter(None, by_card), None): counted_xids[key]}
        for uuid, timed in cards.items():
            lines = sum(each.count for each in timed) if is_swapped else sum(each.count for each in own)
            rows.append(
                {
                    "Code": _xid_name(own[0], any(each.injected for each in timed)),
                    "Meaning": entries[key].meaning,
                    "Node": own[0].node,
                    "Device": {"pci": own[0].pci, "uuid": uuid},
                    "Lines": f"{lines:,}",
                    "First": moment(min(each.first_at for each in timed)) if timed else None,
                    "Last": moment(max(each.last_at for each in timed)) if timed else None,
                }
            )
    return Table(rows, len(counts) - len(gravest))


def gpu_section(
    analysis: Analysis, inventory: Inventory, alerts: Sequence[PricedIncident]
) -> GpuSection | None:
    """Those that an alert blames come first. `alerts` has their members too, whose kinds may differ."""
    if not analysis.gpus:
        return None
    blamed: dict[GpuRef, dict[str, None]] = defaultdict(dict)
    for alert in alerts:
        for gpu in filter(None, map(inventory.find, blamed_gpus(alert))):
            blamed[_ref(gpu)][in_words(alert.kind)] = None
    ordered = sorted(
        analysis.gpus, key=lambda gpu: (_ref(gpu) not in blamed, counting_order(gpu.node), gpu.index or 0)
    )
    read = {key: each for key, each in _READINGS.items() if any(g.last[key] is not None for g in ordered)}
    rows = [
        {
            "Node": gpu.node,
            "GPU": gpu.index,
            "Model": gpu.model,
            "UUID": gpu.uuid,
            "Alerts": ", ".join(blamed.get(_ref(gpu), ())),
            **{heading: _reading(gpu.last[key], unit) for key, (heading, unit) in read.items()},
        }
        for gpu in ordered[:MAX_GPUS]
    ]
    models = Counter(gpu.model or "of unknown model" for gpu in analysis.gpus).most_common()
    return GpuSection(
        table=Table(rows, len(ordered[MAX_GPUS:])),
        models=[f"{count:,} {model}" for model, count in models],
        node_count=len({gpu.node for gpu in analysis.gpus}),
    )


def _reading(value: float | None, unit: str) -> str:
    return "\N{EN DASH}" if value is None else f"{value:,.0f}{unit}"
