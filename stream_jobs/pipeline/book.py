"""The open incidents, and the one place where they open, change, are linked to their causes, and resolve."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from schemas.clock import to_datetime, to_ms
from schemas.incidents import Change, ChangeType, Incident, Link, Resolution, Severity
from schemas.store import Output
from stream_jobs.pipeline import links
from stream_jobs.pipeline.families import as_own_part, inherit_loss, own_part, wanted_severity, with_family
from stream_jobs.pipeline.fleet import Fleet
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.surroundings import Surroundings

# The subject of an alert whose own trouble is over, and which is open until the same fault ends elsewhere.
_LINGERING = "(elsewhere) "


class _Draft(NamedTuple):
    incident: Incident
    at_ms: int
    # Whether the trouble was seen just now. Only then may a symptom or a muted incident become an alert.
    affirmed: bool


class IncidentBook:
    """Its callers see only their own part of each incident, and nothing goes out until `publish`.

    After that it holds just what it has put out, so a new owner can take the stored copies instead.
    """

    def __init__(self, cluster: str, settings: DetectionSettings, fleet: Fleet, around: Surroundings) -> None:
        self.cluster = cluster
        self.output = Output()
        self._settings = settings
        self._fleet = fleet
        self._around = around
        self.load(())

    def load(self, incidents: Iterable[Incident]) -> None:
        self._published: dict[str, Incident] = {}
        self._own: dict[str, dict[str, Incident]] = defaultdict(dict)
        # Those above `info`, which alone can explain others.
        self._standing: dict[str, Incident] = {}
        self._members: dict[str, dict[str, Incident]] = defaultdict(dict)
        self._gathering: set[str] = set()
        self._drafts: dict[str, _Draft] = {}
        for incident in incidents:
            if not incident.subject.startswith(_LINGERING):
                self._own[incident.kind][incident.subject] = incident
            self._keep(incident)

    def of_kind(self, kind: str) -> Mapping[str, Incident]:
        """By subject."""
        return self._own[kind]

    def all_open(self) -> list[Incident]:
        return list(self._published.values())

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts)

    def affirmed(self) -> list[Incident]:
        return sorted(
            (each.incident for each in self._drafts.values() if each.affirmed), key=links.causes_first
        )

    def put(self, incident: Incident, at_ms: int, affirmed: bool = False) -> None:
        before = self._own[incident.kind].get(incident.subject)
        if incident == before and not affirmed:
            return
        if before and before.id != incident.id:
            # The database allows a subject one open incident.
            self.resolve(before, at_ms, "superseded")
        self._own[incident.kind][incident.subject] = incident
        affirmed |= incident.id in self._drafts and self._drafts[incident.id].affirmed
        self._drafts[incident.id] = _Draft(incident, at_ms, affirmed)

    def resolve(self, incident: Incident, at_ms: int, resolution: Resolution) -> None:
        del self._own[incident.kind][incident.subject]
        self._drafts[incident.id] = _Draft(
            replace(incident, resolution=resolution, losing_gpus={}), at_ms, False
        )

    def publish(self) -> None:
        """Only a change that a reader would act on makes a new revision."""
        drafts = sorted(self._drafts.values(), key=lambda each: links.causes_first(each.incident))
        moved: dict[str, int] = {}
        seen_again: set[str | None] = set()
        # Members end before their alerts, and both before anything can take their subjects.
        for incident, at_ms, _ in sorted(drafts, key=lambda each: each.incident.caused_by is None):
            if incident.resolution and incident.id in self._drafts:
                self._end(self._drafts.pop(incident.id).incident, at_ms)
        for incident, at_ms, affirmed in drafts:
            if incident.id in self._drafts:
                own = self._current(self._drafts.pop(incident.id).incident)
                if own.alerted_at is None and (affirmed or own.id not in self._published):
                    own = self._place(own, at_ms)
                self._record(own, at_ms)
                moved |= {own.caused_by: at_ms} if own.caused_by else {}
                seen_again |= {own.caused_by} if affirmed else set()
        for root, at_ms in sorted(moved.items()):
            if root in self._published:
                own = own_part(self._published[root])
                # A cause that prints nothing more is still there for as long as its symptoms are.
                self._record(self._place(own, at_ms) if own.muted and root in seen_again else own, at_ms)

    def release_gathered(self, now_ms: int | None, brewing: Callable[[str], set[str]]) -> None:
        """Those that waited in vain for a fault to spread are alerts of their own. None waits no longer.

        `brewing` gives the nodes on which a kind of fault is suspected, and not yet confirmed.
        """
        waiting = sorted((own_part(self._published[id]) for id in self._gathering), key=links.causes_first)
        for own in waiting:
            alike, settings = [each for each in waiting if each.caused_by == own.caused_by], self._settings
            latest_ms = to_ms(max(each.opened_at for each in alike))
            due_ms = latest_ms + settings.gather_s * 1000
            if now_ms is not None and due_ms <= now_ms:
                leader = [self._published[id] for id in [own.caused_by] if id in self._published]
                if len(brewing(own.kind).union(links.nodes_of(alike + leader))) >= settings.fleet_wide_nodes:
                    due_ms = latest_ms + settings.fleet_wide_within_s * 1000
                elif own.kind != "xid":
                    due_ms = now_ms
            if now_ms is None or due_ms <= now_ms:
                self._record(replace(own, caused_by=None, link=None), 0 if now_ms is None else due_ms)

    def _current(self, own: Incident) -> Incident:
        """A draft may be older than what the book has since decided about it."""
        if (known := self._published.get(own.id)) is None:
            return own
        names = ("revision", "updated_at", "alerted_at", "caused_by", "link", "symptoms", "muted")
        return replace(own, **{name: getattr(known, name) for name in names})

    def _place(self, own: Incident, at_ms: int) -> Incident:
        """Mute it, or hang it on another. People who were alerted must hear of the end, so not after that."""
        own = replace(own, muted=self._why_muted(own, at_ms))
        if self._members.get(own.id) or (own.caused_by in self._published and own.link):
            return own
        others = sorted((each for each in self._standing.values() if self._root(each)), key=_age)
        others = [each for each in others if each.id != own.id]
        if cause := next((each for each in others if links.explains(each, own, self._fleet)), None):
            return replace(own, caused_by=self._root(cause), link="symptom")
        if wanted_severity(own) is Severity.INFO:
            return replace(own, caused_by=None, link=None)
        root, link = self._same_fault(own, [each for each in others if not each.muted], at_ms)
        return replace(own, caused_by=root, link=link)

    def _why_muted(self, own: Incident, at_ms: int) -> str | None:
        if (own.set_severity or own.severity) is Severity.INFO:
            return "the settings make it info" if own.severity is not Severity.INFO else None
        if own.exempt_until:
            return f"it is exempt until {own.exempt_until:%Y-%m-%d %H:%M %Z}"
        excuses = [self._around.excuse(node, own.kind, at_ms) for node in own.nodes]
        return excuses[0] if own.blame != "application" and excuses and all(excuses) else None

    def _root(self, incident: Incident) -> str | None:
        """The incident that speaks for it; None for a symptom whose cause is over."""
        root = incident.id if incident.link in (None, "gathering") else incident.caused_by
        return root if root in self._published else None

    def _same_fault(
        self, own: Incident, others: list[Incident], at_ms: int
    ) -> tuple[str | None, Link | None]:
        if twin := next((each for each in others if links.is_same_bug(each, own)), None):
            return self._root(twin), "same_fault"
        key, at = links.fault_key(own), to_datetime(at_ms)
        alike = [each for each in others if key and links.fault_key(each) == key]
        lately = at - timedelta(seconds=self._settings.fleet_wide_within_s)
        spreading = {each.caused_by or each.id for each in alike if each.opened_at >= lately}
        alike = [each for each in alike if (each.caused_by or each.id) in spreading]
        if own.kind != "xid" and (
            twin := next((each for each in alike if set(each.nodes) & set(own.nodes)), None)
        ):
            return self._root(twin), "same_fault"
        if (leader := next((each for each in alike if each.alerted_at), None)) is None:
            return None, None
        if len(nodes := links.nodes_of([own, *alike])) >= self._settings.fleet_wide_nodes:
            self._declare_fleet_wide(leader, alike, nodes, at_ms)
            return leader.id, "same_fault"
        # The first has paged at once. Those on its heels wait a little, in case there are more to come.
        close = at - max(each.opened_at for each in alike) < timedelta(seconds=self._settings.gather_s)
        return (leader.id, "gathering") if close else (None, None)

    def _declare_fleet_wide(
        self, leader: Incident, alike: list[Incident], nodes: tuple[str, ...], at_ms: int
    ) -> None:
        for each in alike:
            if each.link == "gathering":
                for member in sorted(self._members.get(each.id, {}).values(), key=_age):
                    self._record(replace(member, caused_by=leader.id), at_ms)
                self._record(replace(each, caused_by=leader.id, link="same_fault"), at_ms)
        # Nodes that have paged by themselves keep their alerts, and are listed here as well.
        self._record(leader, at_ms, nodes)

    def _end(self, own: Incident, at_ms: int) -> None:
        resolution, own = own.resolution, self._current(replace(own, resolution=None))
        if own.id not in self._published:
            self._record(self._place(own, at_ms), at_ms)
        elif own.link == "gathering":
            self._record(replace(own, caused_by=None, link=None), at_ms)
        own = self._current(own)
        if any(each.link == "same_fault" for each in self._members.get(own.id, {}).values()):
            self._record(replace(own, subject=_LINGERING + own.id, blocked_gpus=0), at_ms)
            return
        self._record(replace(own, resolution=resolution), at_ms)
        if (root := self._published.get(own.caused_by or "")) is None:
            return
        others = self._family(root.id)
        draft = self._drafts.get(root.id)
        heir = inherit_loss(draft.incident if draft else own_part(root), own, others)
        if draft:
            self._drafts[root.id] = draft._replace(incident=heir)
        elif root.subject.startswith(_LINGERING) and not any(each.link == "same_fault" for each in others):
            self._end(replace(heir, resolution=resolution), at_ms)
        else:
            self._record(heir, at_ms)

    def _family(self, root: str) -> list[Incident]:
        return sorted(
            (each for each in self._members.get(root, {}).values() if each.link != "gathering"), key=_age
        )

    def _record(self, own: Incident, at_ms: int, nodes: tuple[str, ...] = ()) -> None:
        before, members = self._published.get(own.id), self._family(own.id)
        lingering = own.subject.startswith(_LINGERING)
        lead = next((each for each in members if lingering and each.link == "same_fault"), own)
        listed = before and nodes and replace(before, nodes=nodes, own=before.own or as_own_part(own))
        incident = with_family(own, members, listed or before, lead)
        if incident == before:
            return
        change: ChangeType | None = None
        if before is None or own.resolution or _essence(before) != _essence(incident):
            change = "opened" if before is None else "resolved" if own.resolution else "changed"
        # A window is judged a little after its end, so a binding may have moved the incident later than that.
        at = max(to_datetime(at_ms), incident.updated_at)
        incident = replace(
            incident,
            updated_at=at,
            revision=incident.revision + (change is not None),
            alerted_at=incident.alerted_at or (at if incident.is_alert else None),
        )
        if own.resolution:
            incident = replace(incident, resolved_at=at, losing_gpus={})
        self._keep(incident)
        self.output.incidents[incident.id] = incident
        if change:
            self.output.changes.append(Change(change, incident))

    def _keep(self, incident: Incident) -> None:
        if before := self._published.pop(incident.id, None):
            self._standing.pop(before.id, None)
            self._gathering.discard(before.id)
            if before.caused_by:
                del self._members[before.caused_by][before.id]
                if not self._members[before.caused_by]:
                    del self._members[before.caused_by]
        if incident.resolved_at:
            return
        own = own_part(incident)
        self._published[own.id] = incident
        filed = self._own[own.kind].get(own.subject)
        if filed and filed.id == own.id and own.id not in self._drafts:
            self._own[own.kind][own.subject] = own
        if Severity.INFO is not own.severity or incident.severity is not Severity.INFO:
            self._standing[own.id] = own
        if own.caused_by:
            self._members[own.caused_by][own.id] = own
        if own.link == "gathering":
            self._gathering.add(own.id)


def _age(incident: Incident) -> tuple[object, ...]:
    return incident.opened_at, *links.causes_first(incident)


def _essence(incident: Incident) -> tuple[object, ...]:
    remedy = incident.action if incident.xids else None
    named = incident.gpus, incident.nodes, incident.run
    return incident.severity, incident.caused_by, incident.cause, incident.symptoms, remedy, named
