"""Rewrites an incident after one of its nodes has been renamed."""

import re

from msgspec.structs import replace

from schemas.incidents import GpuRef, Incident

# Their subjects begin with the node. Other detectors of nodes put their own name and a colon before it.
_KINDS_BY_NODE = ("xid", "repeat_offender")


def names_node(incident: Incident, node: str) -> bool:
    return node in incident.nodes or any(each.node == node for each in incident.faults)


def with_node_renamed(incident: Incident, old: str, new: str) -> Incident:
    # Only where a sentence puts a node, since a name such as "node" is also a word.
    in_text = re.compile(rf"(?:^|(?<=\bon )){re.escape(old)}(?![\w~-]|\.\w)")

    def text(words: str) -> str:
        return in_text.sub(lambda _: new, words)

    def name(node: str) -> str:
        return new if node == old else node

    def ref(gpu: GpuRef) -> GpuRef:
        return replace(gpu, node=name(gpu.node))

    def nodes(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(sorted(set(map(name, names))))

    own = incident.own
    return replace(
        incident,
        subject=_subject(incident, old, new),
        nodes=nodes(incident.nodes),
        gpus=tuple(map(ref, incident.gpus)),
        summary=text(incident.summary),
        action=text(incident.action),
        xids=tuple(replace(line, device=ref(line.device)) for line in incident.xids),
        faults=tuple(
            replace(
                each,
                node=each.node and name(each.node),
                gpus=tuple(map(ref, each.gpus)),
                summary=text(each.summary),
                action=text(each.action),
            )
            for each in incident.faults
        ),
        own=own
        and replace(
            own,
            nodes=nodes(own.nodes),
            gpus=tuple(map(ref, own.gpus)),
            summary=text(own.summary),
            action=text(own.action),
        ),
    )


def _subject(incident: Incident, old: str, new: str) -> str:
    subject = incident.subject
    if incident.kind in _KINDS_BY_NODE:
        return new + subject.removeprefix(old) if f"{subject}/".startswith(f"{old}/") else subject
    detector, _, rest = subject.partition(":")
    is_by_node = f"{rest}/".startswith(f"{old}/") and rest != incident.run
    return f"{detector}:{new}{rest.removeprefix(old)}" if is_by_node else subject
