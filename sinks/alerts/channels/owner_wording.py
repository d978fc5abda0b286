"""What a message says to the person whose work it is about. They can't log in to a node, or repair one."""

import re

from schemas.incidents import PricedIncident
from sinks.alerts.channels import wording
from sinks.incidents.faults import is_on_hardware

# The detectors' own advice for these is about the work alone.
_ADVICE_FITS = (
    *("baseline_shift", "crash_loop", "hang", "idle_holding", "imbalance", "memory_leak"),
    *("kv_cache_full", "outlier_run", "reclaim", "underutilized"),
)
_OWN_COMMAND = re.compile(r"py-spy dump|kubectl (logs|annotate pod)|scontrol hold|NCCL_DEBUG=|--mem")
_ADVICE = {
    "memory_spike": "Look for an unusually large batch or request, and cap it before memory runs out.",
    "memory_left_behind": "If you left a process running, end it. Otherwise tell the platform team.",
    "hotspot": "Your work may run slowly. If it does, ask the platform team to move it to a free GPU.",
    "queue_stalled": "Check what your {noun} asks for. If it is right, ask the platform team when it starts.",
    "xid": "Restart your {noun}. If this repeats, run it under compute-sanitizer to find the faulty kernel.",
    "logged_fault": "Restart your {noun}. If this repeats, look for a memory access that is out of bounds.",
}
_NOT_YOURS = (
    "Your {noun} is {surely}not at fault, and repairs are up to the platform team. "
    "Check that it still makes progress. If not, restart it from its last checkpoint."
)
_ANY_OTHER = "Check that your {noun} does what you expect. If not, ask the platform team."
_FACTS = ("Cluster", "Pod", "Pods", "Slurm job", "Cost", "Seen", "Since")


def _noun(incident: PricedIncident) -> str:
    # JupyterHub makes bare pods, which only their names mark.
    if incident.workload_class == "interactive" or (incident.workload or "").startswith("jupyter-"):
        return "notebook"
    return "service" if incident.workload_class == "inference" else "job"


def topic(incident: PricedIncident) -> str:
    """As in "Your notebook ml/scratch (idle GPUs)"."""
    work = f"Your {_noun(incident)} {incident.job}".rstrip()
    return work if incident.resolution in wording.CARRIED_OUT else f"{work} ({wording.trouble(incident)})"


def advice(incident: PricedIncident) -> str:
    noun, kind = _noun(incident), incident.kind
    if kind != "rule" and is_on_hardware(incident):
        return _NOT_YOURS.format(noun=noun, surely="probably " * (incident.blame == "unknown"))
    if kind == "idle_holding" and noun == "notebook":
        return "If you are done, save your work and stop the notebook, so that others can have its GPUs."
    # An alert's advice may take in that of an incident which is grouped under it.
    commands = re.findall(r"`([^`]*)`", incident.action)
    if kind in _ADVICE_FITS and all(map(_OWN_COMMAND.match, commands)):
        return incident.action
    return _ADVICE.get(kind, _ANY_OTHER).format(noun=noun)


def facts(incident: PricedIncident) -> dict[str, str]:
    """Without other people's work."""
    return {name: value for name, value in wording.facts(incident).items() if name in _FACTS}


def why_you(incident: PricedIncident) -> str:
    return (
        f"You got this because the work names {incident.user} as its user. If it isn't yours, "
        f"run nothing, and tell the platform team about incident {incident.id}."
    )
