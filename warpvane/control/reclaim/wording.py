"""What plans, warnings and the audit log say."""

import shlex

from schemas.text import counted, listed
from sinks.database.reclaim_log import Action, Cordon, Eviction, Victim, Work
from sinks.ledger.prices import money
from warpvane.control.marks import RECLAIM_LABEL
from warpvane.control.notices import clock

# kubectl refuses to change an annotation that is there unless it is told to.
_EXEMPT = f"{RECLAIM_LABEL}=exempt --overwrite"


def gpus(count: float) -> str:
    return f"{round(count, 2):g} GPU{'s' * (round(count, 2) != 1)}"


def named(work: Work) -> str:
    """A workload may have other pods, which are not meant."""
    names = [pod.name for pod in work.pods]
    return (
        work.job if names == [work.workload] else f"{work.job} (pod{'s' * (len(names) > 1)} {listed(names)})"
    )


def nodes(work: Work) -> str:
    return listed(sorted({pod.node for pod in work.pods}))


def disuse(victim: Victim) -> str:
    use = "idle" if victim.use == "idle" else f"at about {victim.utilization_pct:.0f}% utilisation"
    return f"has held {gpus(victim.gpus)} on {nodes(victim)} {use} since {clock(victim.since)}"


def saving(eviction: Eviction) -> str:
    guess = "" if all(each.priced for each in eviction.victims) else ", at the fallback price"
    return f"about {money(eviction.saves_per_hour, eviction.currency)} an hour{guess}"


def subject(action: Action) -> str:
    if isinstance(action, Cordon):
        return f"node {action.node}"
    return f"{listed([named(each) for each in action.victims], 10)} for {action.waiter.job}"


def eviction_warning(eviction: Eviction, victim: Victim) -> str:
    cost = money(victim.unused_per_hour, eviction.currency)
    return (
        f"{named(victim)} will be evicted{_when(eviction)}, to make room for waiting work of higher priority."
        f" It {disuse(victim)}, which wastes about {cost} an hour."
    )


def eviction_advice(victim: Victim) -> str:
    # One exempt pod keeps its whole gang.
    pod = shlex.join(["-n", victim.namespace, victim.pods[0].name])
    fate = (
        "Its controller may make it again, to wait for a GPU" if victim.comes_back else "Nothing restarts it"
    )
    return (
        f"Save what you need. {fate}. To keep it, put it to work or run"
        f" `kubectl annotate pod {pod} {_EXEMPT}`."
    )


def cordon_warning(cordon: Cordon) -> str:
    return f"Node {cordon.node} will be cordoned{_when(cordon)}, for a hardware fault: {cordon.fault}"


def cordon_advice(cordon: Cordon) -> str:
    return (
        "Its pods keep running. To stop this, run"
        f" `kubectl annotate node {shlex.quote(cordon.node)} {_EXEMPT}`."
    )


def cordoned(cordon: Cordon) -> str:
    return (
        f"Cordoned node {cordon.node}, for a hardware fault: {cordon.fault}"
        f" Once it is repaired, run `kubectl uncordon {shlex.quote(cordon.node)}`."
    )


def evicted(eviction: Eviction) -> str:
    return (
        f"Evicted {subject(eviction)}: {counted(eviction.pod_count, 'pod')}, which frees"
        f" {gpus(eviction.frees_gpus)} and saves {saving(eviction)}."
    )


def _when(action: Action) -> str:
    return f" at {clock(action.due_at)} or soon after" if action.due_at else ""
