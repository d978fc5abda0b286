"""Describes a node's faults so that each GPU keeps its own cause, figures and remedy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints
from detectors.causes import may_be_same
from detectors.cluster import Cluster
from detectors.verdicts import Case
from schemas.clock import to_ms
from schemas.incidents import GpuRef, Severity, name_gpus
from schemas.text import listed

LOGGED_KINDS = ("xid", "logged_fault")


class Description(NamedTuple):
    # Follows "GPU 0 on a has", and "GPUs 0 and 1 on a have".
    what: str
    # A template for `Vendor.advise`.
    action: str
    # With its verb, where the fault is not the GPU's own.
    subject: str = ""


def gravest_first(case: Case, ranks: Ints, sizes: Floats | None = None) -> list[int]:
    """By each one's cause, and within a cause by the size of its figure."""
    own_sizes = np.zeros(len(case.slots)) if sizes is None else sizes[case.slots]
    slots: list[int] = case.slots[np.lexsort((-own_sizes, -ranks[case.slots]))].tolist()
    return slots


def describe_each(
    case: Case, slots: list[int], causes: Ints, describe: Callable[[int], Description]
) -> tuple[str, str]:
    """The summary and the action. A sentence names only the GPUs that all of its words are true of."""
    described, sentences = {slot: describe(slot) for slot in slots}, []
    for cause in dict.fromkeys(causes[slots].tolist()):
        own = [slot for slot in slots if causes[slot] == cause]
        lead = described[own[0]]
        alike = _refs(case, [slot for slot in own if described[slot].what == lead.what])
        sentences.append(f"{lead.subject or _have(alike)} {lead.what}.")
        others = _refs(case, [slot for slot in own if described[slot].what != lead.what])
        if others and not lead.subject:
            sentences.append(f"{_have(others)} the same fault.")
    actions = dict.fromkeys(each.action for each in described.values())
    remedies = []
    for action in actions:
        own = [slot for slot in slots if described[slot].action == action]
        gpus = _refs(case, own)
        labels = f"GPU{'s' * (len(gpus) > 1)} {listed([gpu.label for gpu in gpus], 8)}"
        whose = f"{'The node' if described[own[0]].subject else labels}: " if len(actions) > 1 else ""
        remedies.append(whose + case.advise(action, gpus))
    return " ".join(sentences), " ".join(remedies)


def _refs(case: Case, slots: list[int]) -> list[GpuRef]:
    return case.refs(case.slots[np.isin(case.slots, slots)])


def _have(gpus: Sequence[GpuRef]) -> str:
    return f"{name_gpus(gpus)} {'has' if len(gpus) == 1 else 'have'}"


def earlier_start_ms(cluster: Cluster, case: Case, was_sound: Bools, or_on_node: bool = False) -> int | None:
    """A fault that was there at the first reading began with the GPU's unrepaired fault in the log, if any.

    With `or_on_node`, a logged fault of the node as a whole counts too.
    """
    never_sound = case.refs(case.slots[~was_sound[case.slots]])
    starts = (
        to_ms(each.began_at)
        for kind in LOGGED_KINDS
        for each in cluster.incidents_on(kind, case.node)
        for gpu in never_sound
        if each.severity is Severity.CRITICAL
        and (any(may_be_same(gpu, other) for other in each.faulty_gpus) if each.gpus else or_on_node)
    )
    return max(starts, default=None)
