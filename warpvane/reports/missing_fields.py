"""Which detectors and rules lack which of dcgm-exporter's fields, for `doctor` and `status`."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator

from collectors.gpus.dcgm_counters import can_export, counter_lines, field_of
from detectors.registry import BY_KIND, lacking
from schemas.incidents import RULE_KIND
from schemas.metrics import METRICS
from schemas.vendors import NVIDIA, vendor_of
from stream_jobs.pipeline.overrides import may_apply_in
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.reports.exported_fields import Exported, Gap, MissingFields


def find_missing(cluster: str, gpus: Iterable[Exported], settings: DetectionSettings) -> MissingFields:
    # Only dcgm-exporter has a counter file, and a GPU with no readings has another trouble.
    counts = Counter(gpu for gpu in gpus if gpu.metrics and vendor_of(gpu.model) is NVIDIA)
    affected: Counter[tuple[bool, str]] = Counter()
    missed: dict[tuple[bool, str], set[str]] = defaultdict(set)
    users: dict[str, set[str]] = defaultdict(set)
    for gpu, count in counts.items():
        for detector, is_off, metrics in _gaps(cluster, gpu, settings):
            affected[not is_off, detector] += count
            missed[not is_off, detector].update(metrics)
            for metric in metrics:
                users[metric].add(detector)
    gaps = [
        Gap(detector, not works, affected[works, detector], _fields(metrics))
        for (works, detector), metrics in sorted(missed.items())
    ]
    lines = counter_lines({metric: sorted(own) for metric, own in users.items() if METRICS[metric].dcgm})
    return MissingFields(counts.total(), tuple(gaps), tuple(lines))


def _fields(metrics: Collection[str]) -> tuple[str, ...]:
    return tuple(field_of(name) if each.dcgm else name for name, each in METRICS.items() if name in metrics)


def _gaps(cluster: str, gpu: Exported, settings: DetectionSettings) -> Iterator[tuple[str, bool, set[str]]]:
    rules = [rule for rule in settings.rules if may_apply_in(cluster, rule, gpu.model)]
    off = lacking(gpu.metrics, rules)
    for kind, detector in BY_KIND.items():
        reads = [*(name for group in detector.needs for name in group), *getattr(detector, "also_reads", ())]
        if reads and getattr(settings, detector.section()).severity != "off":
            metrics = _to_ask_for(gpu, _with_whole_traffic(reads, gpu.metrics))
            # Fields are no help to a detector that would still be off.
            if metrics and kind not in lacking(gpu.metrics | _given_by(metrics)):
                yield kind, kind in off, metrics
    for rule in rules:
        if (name := f"{RULE_KIND} {rule.name}") in off:
            needed = set(rule.condition().reads) - gpu.metrics
            if metrics := _to_ask_for(gpu, needed) | {each for each in needed if not METRICS[each].dcgm}:
                yield name, True, metrics


def _with_whole_traffic(reads: Iterable[str], present: Collection[str]) -> set[str]:
    """Detectors add up both directions of a link, and for NVLink can take DCGM's own sum instead."""
    wanted = {each for name in reads for each in (name, name.replace("_tx_", "_rx_"))}
    return wanted - {"nvlink_tx_mib_s", "nvlink_rx_mib_s"} if "nvlink_mib_s" in present else wanted


def _to_ask_for(gpu: Exported, reads: set[str]) -> set[str]:
    absent = reads - gpu.metrics
    if gpu.is_sliced and "utilization_pct" in absent:
        absent |= {"engine_activity_pct"} - gpu.metrics
    return {name for name in absent if can_export(name, gpu.model, gpu.is_sliced)}


def _given_by(metrics: set[str]) -> set[str]:
    """Under MIG, engine activity stands in for utilisation."""
    return metrics | {"utilization_pct"} if "engine_activity_pct" in metrics else metrics
