"""Reads which nodes a waiting pod may go to, and keeps the node labels that such pods select on."""

from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from collectors.cluster.api import Json
from schemas.cluster import NODE_NAME_KEY, ClusterNode, Constraints, Pod, Requirement, Toleration

_MAX_BYTES = 8_000
_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
# Every pod is given these, and a node that has such a taint takes no new work in any case.
_GIVEN_TO_ALL = ("node.kubernetes.io/not-ready", "node.kubernetes.io/unreachable")


def read_constraints(spec: Json) -> Constraints:
    """Constraints that are too large to send, such as a thousand host names, are reported as "any node"."""
    found = exact_constraints(spec)
    return (
        found if len(msgspec.json.encode(found)) <= _MAX_BYTES else Constraints(tolerations=(Toleration(),))
    )


def exact_constraints(spec: Json) -> Constraints:
    selector = [
        Requirement(key, "In", (value,)) for key, value in sorted(spec.get("nodeSelector", {}).items())
    ]
    required = spec.get("affinity", {}).get("nodeAffinity", {}).get(_REQUIRED)
    # A term with nothing in it matches no node.
    terms = list(filter(None, map(_term, required["nodeSelectorTerms"]))) if required else [[]]
    tolerations = tuple(
        Toleration(
            each.get("key", ""),
            None if each.get("operator") == "Exists" else each.get("value", ""),
            each.get("effect", ""),
        )
        for each in spec.get("tolerations", ())
        if each.get("key") not in _GIVEN_TO_ALL
    )
    return Constraints(tuple((*selector, *term) for term in terms), tolerations)


def _term(term: Json) -> list[Requirement]:
    keyed = [(each["key"], each) for each in term.get("matchExpressions", ())]
    keyed += [(NODE_NAME_KEY, each) for each in term.get("matchFields", ())]
    return [Requirement(key, each["operator"], tuple(each.get("values", ()))) for key, each in keyed]


class SelectedLabels:
    """A node has a hundred labels, of which pods select on a few. A label that was once selected is kept."""

    def __init__(self) -> None:
        self._keys: set[str] = set()

    def trim(self, nodes: Sequence[ClusterNode], pods: Iterable[Pod]) -> list[ClusterNode]:
        wanted = {each.key for pod in pods for term in pod.constraints.terms for each in term} - self._keys
        self._keys |= {key for key in wanted if any(key in (node.labels or ()) for node in nodes)}
        keys = sorted(self._keys)
        return [
            node
            if node.labels is None
            else replace(node, labels={key: node.labels[key] for key in keys if key in node.labels})
            for node in nodes
        ]
