"""A recording, evaluated and priced, in the shape that `analyze --json` prints."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import cache

from msgspec import Struct

from collectors.recordings.recording import Recording
from collectors.recordings.tables.fields import column_name
from detectors.hardware.per_gpu import LOGGED_KINDS
from detectors.registry import lacking
from detectors.rules.settings import Rule
from schemas.clock import HOUR_MS
from schemas.events import Record, XidKind
from schemas.incidents import Incident, PricedIncident
from schemas.ledger import Charge, Cost
from schemas.vendors import NVIDIA, VENDORS, Vendor, vendor_of, vendor_of_command
from sinks.incidents.links import docs_url
from sinks.ledger.entries import Entries, Pricer
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.runner import MemoryRun
from warpvane.finance.cost.statement import CostLine, cost_lines
from warpvane.links import with_links
from warpvane.reports.gaps import Gap, GapFinder
from warpvane.reports.goodput import GoodputDetails, goodput_details
from warpvane.settings.all import Settings

_LAST_METRICS = ("utilization_pct", "memory_used_mib", "temperature_c", "power_w", "sm_clock_mhz")


class AnalyzedGpu(Struct):
    node: str
    index: int | None
    uuid: str | None
    model: str | None
    last: dict[str, float | None]


class XidCount(Struct):
    kind: XidKind
    code: int
    pci: str
    pid: int | None
    process: str | None
    node: str
    count: int


class PriceUsed(Struct):
    model: str
    usd_per_hour: Decimal
    # `own` for one from the flags or settings, `fallback`, `own fallback`, or a default's cloud and date.
    source: str
    gpu_hours: float


class Analysis(Struct):
    """What `analyze --json` prints."""

    # The rows of GPU readings that were read, and the lines that were not.
    samples: int
    skipped_lines: int
    # Each with its last readings. What is unknown is null.
    gpus: list[AnalyzedGpu]
    # `count` is in lines, so a bug report that prints one error in three sections counts three.
    xids: list[XidCount]
    # In the order that they opened. A log that has only uptimes is dated from 1970.
    incidents: list[PricedIncident]
    # The total and its five states, for all GPUs and then for each workload.
    cost: Cost
    cost_by_workload: list[CostLine]
    # Each detector that lacked its inputs, and which. No incident from it says nothing about health.
    not_checked: dict[str, str]
    # Where each kind that was found is described.
    docs: dict[str, str]
    # Times with no readings, longer than both a minute and two and a half sampling intervals.
    gaps: list[Gap]
    # Each price that was used.
    prices: list[PriceUsed]
    # From 0 to 1. None where no GPU was both held and measured.
    goodput: float | None
    # What was lost, by cause, run, workload and team.
    goodput_details: GoodputDetails

    @property
    def vendors(self) -> list[Vendor]:
        return _vendors([gpu.model for gpu in self.gpus], self.incidents)


def _vendors(models: Iterable[str | None], incidents: Iterable[Incident]) -> list[Vendor]:
    """One for each GPU, and for each fault in a log, which may be all that there is."""
    commands = [each.first_command for each in incidents if each.kind in LOGGED_KINDS]
    return [*map(vendor_of, models), *map(vendor_of_command, commands)] or [NVIDIA]


def analyze(
    recording: Recording,
    records: Iterable[Record],
    cluster: str,
    settings: Settings,
    runner: type[MemoryRun] = MemoryRun,
) -> tuple[Analysis, Counter[str]]:
    """Also returns what the pipeline dropped, by reason."""
    gap_finder = GapFinder()
    run = runner(cluster, settings.detection).run(gap_finder.watching(records))
    prices = settings.price_list()
    charges: dict[tuple[str, ...], list[Charge]] = defaultdict(list)
    entries = Pricer(prices, cluster).price(run.slices())
    for entry, (gpu_ms, energy_mj, used_us) in entries.items():
        own = charges[entry.account.namespace, entry.account.workload]
        own.append(Charge(entry.state, gpu_ms, entry.rate, energy_mj, used_us, currency=entry.currency))
    total, lines = cost_lines(charges, ("namespace", "workload"), prices.currency)
    incidents = [prices.apply(incident) for incident in run.incidents()]
    details = goodput_details(run.run_times(), prices, cluster)
    analysis = Analysis(
        samples=recording.samples,
        skipped_lines=recording.skipped_lines,
        gpus=[
            AnalyzedGpu(
                node, info.index, info.uuid, info.model, {name: last.get(name) for name in _LAST_METRICS}
            )
            for node, info, last in recording.gpus
        ],
        xids=_count_xids(recording),
        incidents=incidents,
        cost=total,
        cost_by_workload=lines,
        not_checked=_not_checked(recording, settings.detection.rules, incidents),
        docs={each.kind: docs_url(with_links(settings).detectors_url, each.kind) for each in incidents},
        gaps=gap_finder.gaps(),
        prices=_prices_used(entries, prices, cluster),
        goodput=details.goodput,
        goodput_details=details,
    )
    return analysis, run.pipeline.dropped


def _prices_used(entries: Entries, prices: Prices, cluster: str) -> list[PriceUsed]:
    """The most used comes first."""

    @cache
    def source(model: str, pool: str, capacity: str, at_ms: int) -> str:
        if listing := prices.listing(model, cluster, pool, capacity, at_ms):
            return str(listing.source or "own")
        is_default = prices.fallback.usd_per_hour == PriceSettings().fallback_usd_per_hour
        return "fallback" if is_default else "own fallback"

    gpu_ms: Counter[tuple[str, Decimal, str]] = Counter()
    for entry, amounts in entries.items():
        own = entry.account
        whose = source(own.model, own.pool, own.capacity, entry.start_ms)
        gpu_ms[own.model, entry.rate.usd_per_hour, whose] += amounts.gpu_ms
    return [PriceUsed(*key, round(ms / HOUR_MS, 6)) for key, ms in gpu_ms.most_common() if ms]


def _count_xids(recording: Recording) -> list[XidCount]:
    counts: Counter[tuple[XidKind, int, str, int | None, str | None, str]] = Counter()
    for event in recording.xids:
        counts[event.kind, event.code, event.pci, event.pid, event.process, event.node] += event.count
    return [XidCount(*key, count) for key, count in counts.items()]


def _not_checked(
    recording: Recording, rules: Iterable[Rule], incidents: Iterable[Incident]
) -> dict[str, str]:
    """For NVIDIA's GPUs, metrics go by nvidia-smi's names, which the user would add to the next recording."""
    vendors = _vendors([gpu.info.model for gpu in recording.gpus], incidents)
    name_of = column_name if NVIDIA in vendors else str
    needs = {
        kind: re.sub(r"\w+_\w+", lambda match: name_of(match[0]), need)
        if recording.samples
        else "GPU samples"
        for kind, need in lacking(recording.metrics, rules).items()
    }
    if not recording.has_cluster_state:
        needs["gpus_unadvertised"] = "Kubernetes's state"
    log = "the kernel's own lines (`journalctl -k`)" if recording.has_service_logs else "a kernel log"
    if not recording.has_logs:
        needs = {"xid": log} | ({} if recording.has_service_logs else {"logged_fault": log}) | needs
    foreign = {kind for each in VENDORS.values() if each not in vendors for kind in each.own_kinds}
    return {kind: need for kind, need in needs.items() if kind not in foreign}
