"""Finds an incident by any name that it has, whether or not its sentence says that name."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, Text, and_, cast, func, or_, select, true

from schemas.cluster import Pod
from schemas.incidents import Fault, Incident
from schemas.text import qualified
from sinks.database import tables
from sinks.incidents.faults import own_faults

# The start of a pod's name may fit more. Any few of them lead to its workload.
_MOST_PODS = 200
_STORED = cast(tables.incidents.c.state, Text)


def mentions(text: str) -> ColumnElement[bool]:
    """A quick prefilter on the stored JSON. It leaves out what JSON escapes or SQLite can't lower."""
    pieces = re.findall(r"[a-z0-9_.-]+", text.lower(), re.ASCII)
    return and_(true(), *(_STORED.icontains(each, autoescape=True) for each in pieces))


def own_nodes(incident: Incident) -> set[str]:
    """Without those of the incidents that are grouped under it."""
    own = incident.own or incident
    faults = (each.node for each in own_faults(incident) if each.node)
    return {*own.nodes, *(gpu.node for gpu in own.gpus), *faults}


def _with_faults(incident: Incident) -> tuple[Incident | Fault, ...]:
    return incident, *incident.faults


def _names(incident: Incident) -> Iterator[str | None]:
    yield from (incident.cluster, incident.pool, *incident.nodes, *(o.node for o in incident.faults))
    for part in _with_faults(incident):
        yield from (part.kind, part.cause, part.summary, part.job, part.namespace, part.team, part.user)
        yield from (name for gpu in part.gpus for name in (gpu.node, gpu.uuid, gpu.pci))
    yield from (name for each in incident.faults for name in each.earlier_workloads)
    yield from incident.pods
    for work in incident.affected:
        yield from (work.job, work.team, work.user, work.slurm_job, *work.pods)


def _run_names(incident: Incident) -> set[str]:
    """A Slurm job is also known by its bare id, and a task by that of its array."""
    run = (incident.run or "").lower()
    id = run.removeprefix("slurm/")
    return {run, id, re.split("[_+]", id)[0]} if id != run else {run}


class Word(NamedTuple):
    """One word of a search, with what the inventory knows by that name."""

    text: str
    # The incidents that blame a card with this serial or UUID.
    card_incidents: frozenset[str]
    # With their clusters. An incident lists only the first few of its run's pods.
    pods: list[tuple[str, Pod]]

    def prefilter(self) -> ColumnElement[bool]:
        if (index := self._gpu_index) is not None:
            # Postgres writes a space after a colon, and SQLite keeps the text as it came.
            return or_(_STORED.contains(f'"index": {index}'), _STORED.contains(f'"index":{index}'))
        workloads = sorted({pod.workload for _, pod in self.pods})
        by_card = tables.incidents.c.id.in_(self.card_incidents)
        return or_(mentions(self.text), by_card, *map(mentions, workloads))

    def matches(self, incident: Incident) -> bool:
        if (index := self._gpu_index) is not None:
            return any(gpu.index == index for part in _with_faults(incident) for gpu in part.gpus)
        return (
            incident.id.startswith(self.text)
            or incident.id in self.card_incidents
            or self.text in _run_names(incident)
            or any(name and self.text in name.lower() for name in _names(incident))
            or any(cluster == incident.cluster and _hit(incident, pod) for cluster, pod in self.pods)
        )

    @property
    def _gpu_index(self) -> int | None:
        return int(self.text.split()[1]) if len(self.text.split()) > 1 else None


def _hit(incident: Incident, pod: Pod) -> bool:
    job = qualified(pod.namespace, pod.workload)
    if incident.job == job and incident.run in (None, pod.run):
        return True
    return any((each.job, each.node) == (job, pod.node) for each in incident.faults)


def read_words(connection: Connection, search: str) -> list[Word]:
    """As in "GPU 3", a GPU and its index are one word."""
    texts = dict.fromkeys(re.findall(r"gpu\s+[0-9]{1,3}(?!\S)|\S+", search.lower()))
    return [Word(text, _card_incidents(connection, text), _pods(connection, text)) for text in texts]


def _card_incidents(connection: Connection, name: str) -> frozenset[str]:
    card, blamed = tables.gpu_placements.c, tables.incident_gpus.c
    placements = select(card.key).where(or_(func.lower(card.serial) == name, func.lower(card.uuid) == name))
    return frozenset(connection.scalars(select(blamed.incident_id).where(blamed.placement.in_(placements))))


def _pods(connection: Connection, name: str) -> list[tuple[str, Pod]]:
    row = tables.fleet_objects.c
    # A word that is within the workload's name finds the workload's incidents by itself.
    named = row.name.istartswith(name, autoescape=True), ~row.workload.icontains(name, autoescape=True)
    found = select(row.cluster, row.detail).where(row.kind == Pod.KIND, *named).order_by(row.name)
    rows = connection.execute(found.limit(_MOST_PODS))
    return [(cluster, msgspec.convert(detail, Pod)) for cluster, detail in rows]
