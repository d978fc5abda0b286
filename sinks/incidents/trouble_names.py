"""What messages call each kind of trouble."""

from schemas.incidents import KINDS_OF_MANY_FAULTS, RULE_KIND

# What each kind is called. A title puts the first lot before its workload, and the rest before its node.
OF_WORK = {
    "baseline_shift": "unusual load",
    "crash_loop": "crash loop",
    "hang": "hang",
    "idle_holding": "idle GPUs",
    "imbalance": "uneven GPU load",
    "kv_cache_full": "full KV cache",
    "memory_leak": "memory leak",
    "memory_spike": "memory spike",
    "outlier_run": "unusual run",
    "queue_stalled": "long wait for GPUs",
    "reclaim": "planned eviction",
    "underutilized": "barely used GPUs",
}
_OTHERS = {
    "channel_failing": "alerts not delivered",
    "cluster_quiet": "no data arriving",
    "cordon": "planned cordon",
    "evaluation_failing": "GPUs not being checked",
    "gpu_lost": "lost GPU",
    "gpus_unadvertised": "GPUs not offered to pods",
    "hotspot": "overloaded shared GPU",
    "memory_errors": "GPU memory errors",
    "memory_left_behind": "GPU memory left behind",
    "needs_recovery": "GPU needs recovery",
    "repeat_offender": "repeated faults",
    "source_failing": "data source failing",
    "worker_behind": "detection falling behind",
    "xid": "Xid error",
}


def kind_name(kind: str) -> str:
    return OF_WORK.get(kind) or _OTHERS.get(kind) or kind.replace("_", " ")


def trouble_name(kind: str, cause: str | None) -> str:
    """Its cause, where that says more than its kind."""
    if kind == RULE_KIND:
        return f"rule {cause}"
    return cause if cause and kind in (*KINDS_OF_MANY_FAULTS, "node_silent") else kind_name(kind)
