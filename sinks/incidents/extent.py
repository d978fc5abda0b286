"""How bad a workload's trouble is, so that a later incident can be called no worse than an earlier one."""

from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import replace

from schemas.events import xid_name
from schemas.incidents import NOTICE_KINDS, WATCHDOG_KINDS, Incident, Severity
from schemas.text import counted, listed

# The figures of one habit differ from run to run, so a size must be this many times as large to be worse.
WORSE_BY = 1.5
# Waiting work is nobody's fault, and so no fault of a GPU or a node.
_WAITING_KIND = "queue_stalled"
# Below this, a load is so low that its changes are noise.
_LEAST_LOAD_PCT = 5
_SIZE_FACTS = {
    "memory_leak": "growth_mib_per_hour",
    "memory_left_behind": "memory_used_mib",
    "kv_cache_full": "preemptions_per_minute",
    _WAITING_KIND: "wanted",
}


class Extent(Struct, frozen=True):
    """Of an incident together with the same trouble in the workload's other runs."""

    severity: Severity
    causes: tuple[str, ...]
    symptoms: tuple[str, ...]
    gpus: int
    blocked_gpus: int
    # In both, more is worse. Lengths grow for as long as the trouble goes on.
    sizes: dict[str, float]
    lengths: dict[str, float]

    def excess_over(self, known: "Extent") -> str | None:
        """How it is worse, if it is."""
        if self.severity.rank > known.severity.rank:
            return f"it is {self.severity}, and was {known.severity}"
        for what, now, then in (
            ("cause", self.causes, known.causes),
            ("symptom", self.symptoms, known.symptoms),
        ):
            if new := [each for each in now if each not in then]:
                return f"it has a new {what}, {listed(new)}"
        if self.gpus > known.gpus:
            return f"it is on {counted(self.gpus, 'GPU')}, and was on {known.gpus:,}"
        if self.blocked_gpus > known.blocked_gpus:
            return f"it holds up {counted(self.blocked_gpus, 'GPU')}, and held up {known.blocked_gpus:,}"
        limits = known.limits()
        for name, value in (self.sizes | self.lengths).items():
            if value > limits.get(name, 0):
                return f"its {name} is {value:,.0f}, over the limit of {limits.get(name, 0):,.0f}"
        return None

    def limits(self) -> dict[str, float]:
        return {name: round(value * WORSE_BY, 1) for name, value in (self.sizes | self.lengths).items()}

    def as_long_as(self, incident: Incident) -> "Extent":
        return replace(self, lengths=_largest([*self.lengths.items(), *_lengths(incident)]))


def is_only_in_work(incident: Incident) -> bool:
    """Whether no GPU, driver or node is blamed for it, nor for anything that is grouped under it."""
    parts = [(incident.kind, incident.blame), (incident.kind, incident.own_blame)]
    parts += [(each.kind, each.blame) for each in incident.faults if not each.resolved_at]
    return all(blame == "application" or (kind, blame) == (_WAITING_KIND, "unknown") for kind, blame in parts)


def why_never_quiet(incident: Incident) -> str | None:
    if incident.kind in WATCHDOG_KINDS + NOTICE_KINDS:
        return "Warpvane's own notices are always sent"
    # One `logged_fault` stands for all that the driver logs, so no override could single out the harmless.
    if not is_only_in_work(incident) or incident.kind == "logged_fault":
        return "a fault that may be in a GPU, a driver or a node always alerts"
    if not incident.workload:
        return "it names no workload"
    if any(each.job not in ("", incident.job) for each in incident.faults if not each.resolved_at):
        return "it involves other workloads too"
    return None


def extent_of(incident: Incident, alike: Sequence[Incident]) -> Extent:
    """`alike` are its open members with the same fault."""
    # Its own run may have ended, while the others keep it open.
    is_over = bool(alike and incident.own and incident.own.resolution)
    parts = list(alike) if is_over else [incident, *alike]
    causes = {each.cause for each in parts if each.cause}
    causes |= {xid_name(line.kind, line.code) for each in parts for line in each.xids}
    # An incident that has ended lists no members, so only its totals say how far it reached.
    found = [each if each.resolved_at else each.own or each for each in parts]
    return Extent(
        severity=incident.severity,
        causes=tuple(sorted(causes)),
        symptoms=tuple(sorted(incident.symptoms)),
        gpus=sum(len(each.gpus) for each in found),
        blocked_gpus=sum(each.blocked_gpus for each in found),
        sizes=_largest([size for each in parts for size in _sizes(each)]),
        lengths=_largest([length for each in parts for length in _lengths(each)]),
    )


def _largest(figures: Sequence[tuple[str, float]]) -> dict[str, float]:
    return {name: round(value, 1) for name, value in sorted(figures)}


def _sizes(incident: Incident) -> Iterator[tuple[str, float]]:
    kind, facts = incident.kind, incident.facts
    if (name := _SIZE_FACTS.get(kind, "")) in facts:
        yield name, facts[name]
    elif kind == "underutilized":
        yield from (("held_per_used", 100 / max(each, _LEAST_LOAD_PCT)) for each in facts.values())
    elif kind == "memory_spike" and "memory_used_mib" in facts:
        yield "extra_memory_mib", facts["memory_used_mib"] - facts.get("usual_peak_mib", 0)
    elif kind == "outlier_run" and incident.cause == "large run" and "memory_used_mib" in facts:
        yield "memory_used_mib", facts["memory_used_mib"]
    elif kind in ("imbalance", "baseline_shift"):
        for name, value in facts.items():
            if (expected := facts.get(f"reference_{name}", facts.get(f"usual_{name}"))) is not None:
                yield f"gap_in_{name}", abs(value - expected)


def _lengths(incident: Incident) -> Iterator[tuple[str, float]]:
    """Idleness has none. Whoever allows a notebook to sit idle knows that it may do so for days."""
    kind, facts = incident.kind, incident.facts
    if kind == "hang":
        # A planned pause ends, and only that tells it from a job that is stuck.
        yield "lasted_s", (incident.updated_at - incident.began_at).total_seconds()
    name = {"crash_loop": "failures", _WAITING_KIND: "longest_wait_s"}.get(kind, "")
    if kind == "outlier_run" and incident.cause == "long run":
        name = "duration_s"
    if name in facts:
        yield name, facts[name]
