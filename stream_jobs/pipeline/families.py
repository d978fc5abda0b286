"""An alert speaks for all that it explains: this folds those incidents into it, and takes them out again."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence

from msgspec.structs import asdict, replace

from schemas.incidents import Incident, OwnPart, Severity
from schemas.text import counted, listed
from stream_jobs.pipeline.links import nodes_of

# A fault across thousands of GPUs must still fit in one message. Its members list the rest.
_MAX_GPUS_LISTED = 512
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
}


def own_part(incident: Incident) -> Incident:
    return replace(incident, **asdict(incident.own), own=None) if incident.own else incident


def as_own_part(own: Incident) -> OwnPart:
    return OwnPart(*(getattr(own, name) for name in OwnPart.__struct_fields__))


def wanted_severity(own: Incident) -> Severity:
    return Severity.INFO if own.muted else own.set_severity or own.severity


def with_family(
    own: Incident, members: Sequence[Incident], before: Incident | None, lead: Incident
) -> Incident:
    """`lead` lends its words: it is `own`, unless that is over and the alert is open for the others' sake."""
    alike = [each for each in members if each.link == "same_fault"]
    symptoms = [
        each for each in members if each.link == "symptom" and wanted_severity(each) is not Severity.INFO
    ]
    gravest = max([lead, *members], key=lambda each: wanted_severity(each).rank)
    severities = [wanted_severity(own), wanted_severity(gravest), *([before.severity] if before else [])]
    whole = replace(
        own,
        severity=Severity.INFO
        if own.muted and not own.caused_by
        else max(severities, key=lambda each: each.rank),
        symptoms=tuple(dict.fromkeys([*own.symptoms, *(each.kind for each in symptoms)])),
    )
    if members or (before and before.own):
        family = [own, *members]
        named = [own, *alike, *([before] if before and before.alerted_at else [])]
        lost = [each for each in symptoms if each.kind == "gpu_lost"]
        gpus = [gpu for each in [*named, *lost] for gpu in each.gpus]
        # A kernel log's address that matched no sample is better given by the GPU that was then lost.
        gpus = [
            gpu for gpu in gpus if gpu.index is not None or gpu.uuid or gpu.node not in nodes_of(lost)
        ] or gpus
        # What is broken comes first: a stalled job can't be restarted on a GPU that is gone.
        advisers = [lead] if gravest.blame == "application" else [gravest, lead]
        if lead.kind == "repeat_offender":
            advisers = [*(each for each in symptoms[:1] if each.blame != "application"), lead]
        whole = replace(
            whole,
            nodes=nodes_of(named),
            gpus=tuple({(gpu.node, gpu.label): gpu for gpu in gpus}.values())[:_MAX_GPUS_LISTED],
            action=" ".join(dict.fromkeys(each.action for each in advisers)),
            blocked_gpus=int(sum(_once_per_run(family, lambda each: {"": each.blocked_gpus}).values())),
            lost_gpu_hours=_once_per_run(family, lambda each: each.lost_gpu_hours),
            losing_gpus=_once_per_run(family, lambda each: each.losing_gpus),
        )
        whole = replace(whole, summary=_summary(whole, lead, alike))
    kept = as_own_part(own)
    return whole if as_own_part(whole) == kept else replace(whole, own=kept)


def _once_per_run(
    family: Iterable[Incident], amounts: Callable[[Incident], dict[str, float]]
) -> dict[str, float]:
    """A hang and the idle rank inside it are the same GPUs' time, so a run's largest figure stands for it."""
    by_run: dict[object, Counter[str]] = defaultdict(Counter)
    for each in family:
        by_run[each.run or each.nodes] |= Counter(amounts(each))
    return {model: round(amount, 9) for model, amount in sum(by_run.values(), Counter()).items()}


def inherit_loss(own: Incident, ended: Incident, others: Sequence[Incident]) -> Incident:
    """A member has ended, and the alert keeps what only that member had counted."""
    with_it, without = (
        Counter(_once_per_run([own, *others, *extra], lambda each: each.lost_gpu_hours))
        for extra in ([ended], [])
    )
    total = Counter(own.lost_gpu_hours) + (with_it - without)
    return replace(own, lost_gpu_hours={model: round(hours, 9) for model, hours in total.items()})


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
