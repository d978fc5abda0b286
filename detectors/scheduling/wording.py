"""What a `queue_stalled` incident says."""

import re
from collections.abc import Sequence

from detectors.findings import Explanation
from detectors.scheduling.causes import Cause, Variant, Why
from detectors.scheduling.work import Work, gpu_units
from schemas.incidents import Series
from schemas.text import counted, duration, listed

_MAX_QUOTE_CHARS = 300
_NOUNS = {
    "pod": "pod",
    "volcano": "PodGroup",
    "kueue": "Kueue Workload",
    "refused": "refused workload",
    "slurm": "job",
}
_ACTIONS: dict[Cause, str] = {
    "capacity": "Wait, or add GPUs of this kind; `warpvane capacity` shows whether the shortage will last.",
    "quota": "Raise the quota or let it borrow, if this work should run now.",
    "priority": "Check the priority classes and the preemption policy, if this work should run now.",
    "fragmentation": "Move small jobs together to free whole nodes, and have the scheduler pack them.",
    "cpu_memory": "Lower its CPU and memory requests, or move work that needs no GPU off those nodes.",
    "idle_gpus": "Ask the holders to give the GPUs back; `warpvane reclaim` plans which to evict.",
    "scale_up": "Check the autoscaler's log, the cloud's stock and quota, and whether new nodes join.",
    "autoscaler_max": "Raise the pool's maximum, if the cost is acceptable.",
    "no_fitting_node": "Correct its requests, selector or tolerations, or bring up a node that suits it.",
    "other": "Read its events, and check its volumes, its pod affinity and that its scheduler runs.",
}
_VARIANT_ACTIONS: dict[Variant, str] = {
    "too_few": f"Too few GPUs are free, so moving jobs together won't help. {_ACTIONS['capacity']}",
    "meant_to_idle": "It needs GPUs that serving or exempt work holds, which may idle. "
    "Wait, add GPUs, or run fewer replicas of that work.",
    "too_large": "It can't start on today's nodes. Ask for fewer or smaller pods, or add nodes.",
    "over_quota_and_too_large": "More quota helps only if nodes are added too. Otherwise ask for fewer GPUs.",
    "closed": "Uncordon or repair those nodes, or let it run on others.",
}
# By variant, and else by cause. What is not here is the same as on Kubernetes.
_SLURM_ACTIONS: dict[Cause | Variant, str] = {
    "quota": "Raise the limit, if this work should run now; `scontrol show assoc_mgr` has each with its use.",
    "priority": "If this work should run now, compare priorities with `sprio -l`. "
    "A shorter time limit lets Slurm backfill it.",
    "fragmentation": "Have Slurm pack small jobs onto fewer nodes, or ask for fewer GPUs on each node.",
    "cpu_memory": "Lower its `--cpus-per-task` or `--mem`, or keep jobs that need no GPU off those nodes.",
    "idle_gpus": "Ask the holders to give the GPUs back, or end their jobs with `scancel`.",
    "no_fitting_node": "Check its partition with `sinfo`, and `scontrol show reservation`. "
    "It can start before a reservation only if its time limit ends first.",
    "other": "Read `scontrol show job` for it, and check for licences, reservations and exclusive jobs.",
    "closed": "Repair or resume those nodes, or let it run on others; `sinfo -R` says why they are out.",
    "stuck": "It won't start by itself. Correct it with `scontrol update`, or end it with `scancel`.",
}


def in_short(reason: str) -> str:
    """Without the account of why preemption didn't help, which the default scheduler gives every time."""
    return re.split(r" (?:no new claims to deallocate, )?preemption: 0/", reason, maxsplit=1)[0]


def wanted_units(members: Sequence[Work], resource: str) -> float:
    return sum(gpu_units(work.requests).get(resource, 0) for work in members)


def _action(work: Work, why: Why) -> str:
    if work.slurm and (action := _SLURM_ACTIONS.get(why.variant or why.cause)):
        return action
    return _VARIANT_ACTIONS[why.variant] if why.variant else _ACTIONS[why.cause]


def explain(
    members: Sequence[Work], lead: Work, why: Why, at_ms: int, evidence: Sequence[Series]
) -> Explanation:
    """`why` is that of `lead`, one of the members."""
    waits_s = [max(at_ms - work.since_ms, 0) / 1000 for work in members]
    wanted, count = wanted_units(members, why.resource), sum(work.jobs for work in members)
    mean_s = sum(wait_s * work.jobs for wait_s, work in zip(waits_s, members, strict=True)) / count
    jobs = list(dict.fromkeys(work.job for work in (lead, *members)))
    if count == 1 and lead.slurm:
        who = f"Job {lead.name.removeprefix('slurm/')} of {lead.job} has waited {duration(mean_s)}"
    elif count == 1:
        who = f"{lead.job} has waited {duration(mean_s)}"
    else:
        noun = _NOUNS[lead.source] if all(work.source == lead.source for work in members) else "job"
        who = f"{counted(count, noun)} of {listed(jobs, 3)} have waited {duration(mean_s)} on average"
    amount = counted(round(wanted), why.unit) if lead.slurm else f"{wanted:,.0f} {why.resource}"
    said = [
        ("Slurm" if lead.slurm else "The scheduler", in_short(lead.reason)),
        ("The autoscaler", lead.scaling.message if lead.scaling else ""),
    ]
    # Backticks mark the commands in an action, and these are not our words.
    quotes = [f'{name} says: "{text[:_MAX_QUOTE_CHARS]}"'.replace("`", "'") for name, text in said if text]
    return Explanation(
        f"{who} for {amount}: {why.detail}.",
        " ".join([_action(lead, why), *quotes]),
        blame="unknown",
        reference="what is free on the nodes that it may go to",
        cause=why.cause,
        facts={
            "waiting": count,
            "mean_wait_s": mean_s,
            "longest_wait_s": max(waits_s),
            "wanted": wanted,
            "free": why.free,
            "offered": why.offered,
        },
        evidence=evidence,
    )
