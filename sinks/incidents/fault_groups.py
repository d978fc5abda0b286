"""Groups faults that share a cause and a remedy, so that a message describes them once."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from schemas.incidents import Fault
from schemas.summaries import FaultGroup, Place
from schemas.text import counted, counting_order, listed
from sinks.incidents.trouble_names import trouble_name

# So that one group always fits in one message to a pager.
_MOST_PLACES = 250
# Up to this many workloads are named in a group's text. More would bury its nodes.
_MOST_WORKLOADS = 8


def group_faults(faults: Iterable[tuple[str, Fault]]) -> list[FaultGroup]:
    """Each comes with its cluster. Open ones go first, then the gravest, and work after the hardware."""
    alike: dict[tuple[object, ...], list[tuple[str, Fault]]] = defaultdict(list)
    for cluster, fault in sorted(faults, key=lambda each: _urgency(each[1])):
        key = cluster, *_urgency(fault), fault.kind, fault.cause, _general_action(fault)
        alike[key].append((cluster, fault))
    groups = []
    for own in alike.values():
        cluster, first = own[0]
        places = _places([fault for _, fault in own])
        is_same = all(fault.action == first.action for _, fault in own)
        groups += [
            FaultGroup(
                cluster=cluster,
                kind=first.kind,
                severity=first.severity,
                cause=first.cause,
                action=first.action if is_same else _general_action(first),
                ended=first.resolved_at is not None,
                places=tuple(places[start : start + _MOST_PLACES]),
            )
            for start in range(0, len(places), _MOST_PLACES)
        ]
    return groups


def _urgency(fault: Fault) -> tuple[bool, int, bool]:
    return fault.resolved_at is not None, -fault.severity.rank, fault.is_in_work


def _general_action(fault: Fault) -> str:
    """Without the names in which one remedy differs from GPU to GPU."""
    labels, action = {gpu.label for gpu in fault.gpus}, fault.action
    action = re.sub(
        r"(?<= -i )[^\s`]+", lambda found: "GPU" if set(found[0].split(",")) <= labels else found[0], action
    )
    if fault.node and fault.node in action:
        action = re.sub(rf"(?<![\w-]){re.escape(fault.node)}(?![\w-])", "NODE", action)
    return action


def _places(faults: Sequence[Fault]) -> list[Place]:
    labels: dict[tuple[str | None, str, str | None], set[str]] = defaultdict(set)
    for fault in faults:
        labels[fault.node, fault.job, fault.user].update(gpu.label for gpu in fault.gpus if fault.node)
    places = (
        Place(node=node, gpus=tuple(sorted(own, key=counting_order)), workload=job or None, user=user)
        for (node, job, user), own in labels.items()
    )
    return sorted(places, key=lambda each: counting_order(each.node or ""))


def title(group: FaultGroup) -> str:
    """As in "throttling (power brake)"."""
    name = trouble_name(group.kind, group.cause)
    is_said = not group.cause or group.cause in name or group.cause == group.kind
    return name if is_said else f"{name} ({group.cause})"


def where(group: FaultGroup) -> str:
    """As in "GPU 3 on a and b; GPUs 0 and 1 on c, under ml/train". Every node and GPU is named."""
    nodes: dict[tuple[str, ...], dict[str, None]] = defaultdict(dict)
    for place in group.places:
        if place.node:
            nodes[place.gpus][place.node] = None
    parts = [
        f"GPU{'s' * (len(gpus) > 1)} {_all(gpus)} on " * bool(gpus) + _all(list(names))
        for gpus, names in nodes.items()
    ]
    jobs = listed(list(dict.fromkeys(_work(each) for each in group.places if each.workload)), _MOST_WORKLOADS)
    return ", under ".join(filter(None, ["; ".join(parts), jobs])) or group.cluster


def _work(place: Place) -> str:
    return f"{place.workload} ({place.user})" if place.user else place.workload or ""


def _all(names: Sequence[str]) -> str:
    return listed(names, len(names))


def describe(group: FaultGroup, with_cluster: bool = False) -> str:
    """As in "Critical: Xid 79: GPU 3 on a. Drain and reboot the node."."""
    state = "Ended" if group.ended else group.severity.capitalize()
    count = len({each.node for each in group.places})
    scope = f" in {group.cluster}" * with_cluster + f" on {counted(count, 'node')}" * (count > 3)
    return f"{state}: {title(group)}{scope}: {where(group)}. {group.action}"
