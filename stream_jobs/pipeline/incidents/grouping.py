"""An alert speaks for all that it explains: this folds those incidents into it, and takes them out again."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from msgspec.structs import asdict, replace

from schemas.incidents import Incident, OwnPart, Severity
from schemas.text import counted, listed
from stream_jobs.pipeline.incidents.correlation import nodes_of

# A fault across thousands of GPUs must still fit in one message. Its members list the rest.
MAX_GPUS_LISTED, _MAX_NODES_LISTED, _MAX_ENDED_RUNS = 512, 2048, 256
_LINGERING = "(elsewhere) "
_PHRASES = {
    "xid": "Xid errors",
    "gpu_lost": "a lost GPU",
    "node_silent": "a silent node",
    "gpus_unadvertised": "unadvertised GPUs",
    "idle_holding": "idle GPUs",
    "underutilized": "low utilisation",
    "hang": "a hang",
    "imbalance": "an imbalance",
    "baseline_shift": "an unusual load",
    "outlier_run": "an unusual run",
    "crash_loop": "a crash loop",
    "memory_leak": "a memory leak",
    "memory_spike": "a memory spike",
    "hotspot": "a hotspot",
    "queue_stalled": "work that can't start",
}


def own_part(incident: Incident) -> Incident:
    return replace(incident, **asdict(incident.own), own=None) if incident.own else incident


def _as_own_part(own: Incident) -> OwnPart:
    return OwnPart(*(getattr(own, name) for name in OwnPart.__struct_fields__))


def wanted_severity(own: Incident) -> Severity:
    return Severity.INFO if own.muted else own.set_severity or own.severity


def is_lingering(incident: Incident) -> bool:
    return incident.subject.startswith(_LINGERING)


def lingering(own: Incident) -> Incident:
    """Its own trouble is over, which frees its subject, but it stays open while the fault is elsewhere."""
    return replace(own, subject=_LINGERING + own.id, blocked_gpus=0)


def with_ended(own: Incident, ended: Iterable[Incident]) -> Incident:
    """The alert keeps what its members had lost when they ended."""
    kept = dict(own.ended_gpu_hours)
    for each in ended:
        key = f"{each.kind} {each.run or ''}"
        key = key if key in kept or len(kept) < _MAX_ENDED_RUNS else "others others"
        if hours := Counter(kept.get(key, {})) + Counter(each.lost_gpu_hours):
            kept[key] = dict(hours)
    return replace(own, ended_gpu_hours=kept) if kept else own


def with_family(
    own: Incident, members: Sequence[Incident], before: Incident | None, nodes: Iterable[str]
) -> Incident:
    """`nodes` have the same fault, whether or not their incidents are members."""
    alike = [each for each in members if each.link == "same_fault"]
    symptoms = [
        each for each in members if each.link == "symptom" and wanted_severity(each) is not Severity.INFO
    ]
    lead = alike[0] if alike and is_lingering(own) else own
    gravest = max([lead, *members], key=lambda each: wanted_severity(each).rank)
    severities = [wanted_severity(own), wanted_severity(gravest), *([before.severity] if before else [])]
    whole = replace(
        own,
        severity=Severity.INFO
        if own.muted and not own.caused_by
        else max(severities, key=lambda each: each.rank),
        symptoms=tuple(dict.fromkeys([*own.symptoms, *(each.kind for each in symptoms)])),
    )
    if members or nodes or own.ended_gpu_hours or (before and before.own):
        family, lost = [own, *members], [each for each in symptoms if each.kind == "gpu_lost"]
        named = [own, *alike, *([before] if before and before.alerted_at else [])]
        gpus = [gpu for each in [*named, *lost] for gpu in each.gpus]
        # A kernel log's address that matched no sample is better given by the GPU that was then lost.
        found = set(nodes_of(lost))
        gpus = [gpu for gpu in gpus if gpu.index is not None or gpu.uuid or gpu.node not in found] or gpus
        # What is broken comes first: a stalled job can't be restarted on a GPU that is gone.
        advisers = [lead] if gravest.blame == "application" else [gravest, lead]
        if lead.kind == "repeat_offender":
            advisers = [*(each for each in symptoms[:1] if each.blame != "application"), lead]
        ended = [(*key.split(" ", 1), hours) for key, hours in own.ended_gpu_hours.items()]
        whole = replace(
            whole,
            nodes=tuple(sorted({*nodes, *nodes_of(named)}))[:_MAX_NODES_LISTED],
            gpus=tuple({(gpu.node, gpu.label): gpu for gpu in gpus}.values())[:MAX_GPUS_LISTED],
            action=" ".join(dict.fromkeys(each.action for each in advisers)),
            raised_at=max((each.raised_at for each in [own, *alike] if each.raised_at), default=None),
            blocked_gpus=_blocked_gpus(family),
            lost_gpu_hours=_once_per_run(
                [*ended, *((each.kind, each.run, each.lost_gpu_hours) for each in family)]
            ),
            losing_gpus=_once_per_run([(each.kind, each.run, each.losing_gpus) for each in family]),
        )
        whole = replace(whole, summary=_summary(whole, lead, alike))
    kept = _as_own_part(own)
    return whole if _as_own_part(whole) == kept else replace(whole, own=kept)


def _blocked_gpus(family: Iterable[Incident]) -> int:
    most: dict[object, int] = defaultdict(int)
    for each in family:
        most[each.run or each.nodes] = max(most[each.run or each.nodes], each.blocked_gpus)
    # An incident on a node with several runs has already counted each of them.
    by_run = sum(count for key, count in most.items() if isinstance(key, str))
    return max(by_run, sum(most.values()) - by_run)


def _once_per_run(parts: Sequence[tuple[Any, ...]]) -> dict[str, float]:
    """A hang and the idle rank inside it are the same GPUs' time, so a run's dearest kind stands for it.

    Each part is a kind, a run and amounts by model. One with no run is a cause of those that have one.
    """
    some_run = min((run for _, run, _ in parts if run), default="")
    by_kind: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for kind, run, amounts in parts:
        by_kind[run or some_run, kind].update(amounts)
    by_run: dict[str, Counter[str]] = defaultdict(Counter)
    for (run, _), amounts in sorted(by_kind.items()):
        by_run[run] |= amounts
    return {model: round(amount, 9) for model, amount in sum(by_run.values(), Counter()).items()}


def _summary(whole: Incident, lead: Incident, alike: Sequence[Incident]) -> str:
    clauses = [lead.summary.removesuffix(".")]
    if lead.blame != "application" and len(whole.nodes) > len(lead.nodes):
        clauses[0] = (
            f"The same fault is on {len(whole.nodes)} nodes ({listed(whole.nodes, 12)}): {clauses[0]}"
        )
    elif others := len({each.subject for each in alike} - {lead.subject}):
        clauses.append(f"the same goes for {counted(others, 'more run')}")
    if whole.symptoms:
        clauses.append(
            f"with it came {listed([_PHRASES.get(kind, kind.replace('_', ' ')) for kind in whole.symptoms])}"
        )
    if whole.blocked_gpus > lead.blocked_gpus or ("hang" in whole.symptoms and whole.blocked_gpus):
        clauses.append(f"in all it holds up {counted(whole.blocked_gpus, 'GPU')}")
    return "; ".join(clauses) + "."
