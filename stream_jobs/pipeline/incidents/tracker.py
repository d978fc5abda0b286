"""The one place where incidents open, change, are linked to their causes, and resolve."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from datetime import timedelta
from typing import NamedTuple

from msgspec.structs import replace

from schemas.clock import to_datetime, to_ms
from schemas.incidents import Change, ChangeType, Incident, Resolution, Severity
from schemas.store import Output
from stream_jobs.pipeline.fleet import Fleet
from stream_jobs.pipeline.incidents import correlation as links
from stream_jobs.pipeline.incidents import grouping as families
from stream_jobs.pipeline.incidents.grouping import is_lingering, own_part, wanted_severity
from stream_jobs.pipeline.incidents.index import Register
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.subjects import Subjects
from stream_jobs.pipeline.surroundings import Surroundings

# An alert with more members than this is brought up to date once a window, and not for each of them.
_LARGE_FAMILY = 16
# What the book decides, and a draft that was made earlier may not know.
_DECIDED = (
    *("revision", "updated_at", "alerted_at", "raised_at"),
    *("caused_by", "link", "symptoms", "muted", "ended_gpu_hours", "pool", "capacity"),
)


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
        self._register = Register()
        self._subjects = Subjects()
        self._drafts: dict[str, _Draft] = {}
        # Alerts whose members have moved during this `publish`, and when.
        self._moved: dict[str, int] = {}
        self._ended_members: dict[str, list[Incident]] = defaultdict(list)
        self._fleet_wide: list[Incident] = []
        for incident in incidents:
            self._register.file(incident)
            if not is_lingering(incident):
                self._subjects.put(own_part(incident))

    def of_kind(self, kind: str) -> Mapping[str, Incident]:
        """By subject."""
        return self._subjects.by_kind[kind]

    def on_node(self, kind: str, node: str) -> list[Incident]:
        return self._subjects.on_node(kind, node)

    def take_changed_nodes(self) -> set[str]:
        changed, self._subjects.changed_nodes = self._subjects.changed_nodes, set()
        return changed

    def all_open(self) -> list[Incident]:
        return list(self._register.published.values())

    @property
    def has_drafts(self) -> bool:
        return bool(self._drafts)

    def affirmed(self) -> list[Incident]:
        return sorted(
            (each.incident for each in self._drafts.values() if each.affirmed), key=links.causes_first
        )

    def put(self, incident: Incident, at_ms: int, affirmed: bool = False) -> None:
        before = self._subjects.by_kind[incident.kind].get(incident.subject)
        if incident == before and not affirmed:
            return
        if before and before.id != incident.id:
            # The database allows a subject one open incident.
            self.resolve(before, at_ms, "superseded")
        self._subjects.put(incident)
        affirmed |= incident.id in self._drafts and self._drafts[incident.id].affirmed
        self._drafts[incident.id] = _Draft(incident, at_ms, affirmed)

    def resolve(self, incident: Incident, at_ms: int, resolution: Resolution) -> None:
        self._subjects.remove(incident)
        self._drafts[incident.id] = _Draft(
            replace(incident, resolution=resolution, losing_gpus={}), at_ms, False
        )

    def publish(self) -> list[Incident]:
        """Returns the incidents that have just turned out to be part of a fleet-wide fault."""
        drafts = sorted(self._drafts.values(), key=lambda each: links.causes_first(each.incident))
        # Members end before their alerts, and both before anything can take their subjects.
        for incident, at_ms, _ in sorted(drafts, key=lambda each: each.incident.caused_by is None):
            if incident.resolution:
                self._end(self._drafts.pop(incident.id).incident, at_ms)
        for incident, at_ms, affirmed in drafts:
            if not incident.resolution:
                own = self._as_decided(self._drafts.pop(incident.id).incident)
                if own.alerted_at is None and (affirmed or own.id not in self._register.published):
                    own = self._place(own, at_ms)
                self._put_out(own, at_ms)
        self._update_alerts(large_too=False)
        fleet_wide, self._fleet_wide = self._fleet_wide, []
        return fleet_wide

    def catch_up(self, now_ms: int, brewing: Callable[[str], set[str]] | None) -> None:
        """Once a window. `brewing` gives the nodes on which a kind is suspected; None waits for no more."""
        waiting, settings = self._register.gathering(), self._settings
        for own in waiting:
            alike = [each for each in waiting if each.caused_by == own.caused_by]
            latest_ms = max(to_ms(each.raised_at or each.opened_at) for each in alike)
            due_ms = latest_ms + settings.gather_s * 1000
            if brewing and due_ms <= now_ms:
                leader = [each for each in [self._register.published.get(own.caused_by or "")] if each]
                if len(brewing(own.kind).union(links.nodes_of(alike + leader))) >= settings.fleet_wide_nodes:
                    due_ms = latest_ms + settings.fleet_wide_within_s * 1000
                elif own.kind != "xid":
                    due_ms = now_ms
            if brewing is None or due_ms <= now_ms:
                self._put_out(replace(own, caused_by=None, link=None), min(due_ms, now_ms))
        large = (id for id in self._register.published if self._register.member_count(id) > _LARGE_FAMILY)
        self._moved |= dict.fromkeys(large, now_ms)
        self._update_alerts(large_too=True)

    def _update_alerts(self, large_too: bool) -> None:
        while self._moved:
            id = min(self._moved)
            at_ms, root = self._moved.pop(id), self._register.published.get(id)
            small = self._register.member_count(id) <= _LARGE_FAMILY
            if root is None or not (large_too or small or id in self._ended_members):
                continue
            ended = self._ended_members.get(id)
            if ended and is_lingering(root) and not self._is_elsewhere(id):
                self._end(replace(own_part(root), resolution=ended[-1].resolution), at_ms)
            else:
                self._put_out(own_part(root), at_ms)
        self._ended_members.clear()

    def _is_elsewhere(self, id: str) -> bool:
        return any(each.link == "same_fault" for each in self._register.members(id))

    def _as_decided(self, own: Incident) -> Incident:
        known = self._register.published.get(own.id)
        return replace(own, **{name: getattr(known, name) for name in _DECIDED}) if known else own

    def _place(self, own: Incident, at_ms: int) -> Incident:
        """Mute it, or hang it on another. People who were alerted must hear of the end, so not after that."""
        register, own = self._register, replace(own, muted=self._why_muted(own, at_ms))
        root = register.published.get(own.caused_by or "")
        if root and (own.link == "gathering" or links.may_speak_for(root, own)):
            return own
        own = replace(own, caused_by=None, link=None)
        # Hardware anywhere under a run can explain the run's trouble, but a node's needs its own.
        nodes = {*own.nodes, *(self._fleet.nodes_of_run(own.run) if own.blame == "application" else ())}
        for cause in register.beside(own, nodes, links.kinds_that_explain(own)):
            root = register.root_of(cause)
            if (
                root
                and root.id != own.id
                and links.may_speak_for(root, own)
                and links.explains(cause, own, self._fleet)
            ):
                return self._with_members_moved(replace(own, caused_by=root.id, link="symptom"), at_ms)
        if wanted_severity(own) is Severity.INFO:
            return own
        return self._with_members_moved(
            self._among_its_like(replace(own, raised_at=to_datetime(at_ms)), at_ms), at_ms
        )

    def _with_members_moved(self, own: Incident, at_ms: int) -> Incident:
        for member in self._register.members(own.id) if own.link in ("symptom", "same_fault") else ():
            self._put_out(replace(member, caused_by=own.caused_by), at_ms)
        return own

    def _why_muted(self, own: Incident, at_ms: int) -> str | None:
        if (own.set_severity or own.severity) is Severity.INFO:
            return "the settings make it info" if own.severity is not Severity.INFO else None
        if own.exempt_until:
            return f"it is exempt until {own.exempt_until:%Y-%m-%d %H:%M %Z}"
        excuses = [self._around.excuse(node, own.kind, at_ms) for node in own.nodes]
        return excuses[0] if own.blame != "application" and excuses and all(excuses) else None

    def _among_its_like(self, own: Incident, at_ms: int) -> Incident:
        register, settings, at = self._register, self._settings, to_datetime(at_ms)
        if own.blame == "application":
            twin = next((each for each in register.alike(own) if links.is_same_bug(each, own)), None)
            return replace(own, caused_by=twin.id, link="same_fault") if twin else own
        lately = at - timedelta(seconds=settings.fleet_wide_within_s)
        alike = [
            register.published[each.id] for each in register.alike(own) if (each.raised_at or at) >= lately
        ]
        if own.kind != "xid" and (
            twin := next((each for each in alike if set(each.nodes) & set(own.nodes)), None)
        ):
            return replace(own, caused_by=twin.id, link="same_fault")
        if (leader := next((each for each in alike if each.alerted_at), None)) is None:
            return own
        if len(nodes := links.nodes_of([own, *alike])) >= settings.fleet_wide_nodes:
            self._fleet_wide += [own, *map(own_part, alike)]
            if len(leader.nodes) < settings.fleet_wide_nodes or len(alike) > 1:
                self._declare_fleet_wide(leader, alike, nodes, at_ms)
            return replace(own, caused_by=leader.id, link="same_fault")
        # The first has paged at once. Those on its heels wait a little, in case there are more to come.
        close = at - max(each.raised_at or at for each in alike) < timedelta(seconds=settings.gather_s)
        return replace(own, caused_by=leader.id, link="gathering") if close else own

    def _declare_fleet_wide(
        self, leader: Incident, alike: list[Incident], nodes: tuple[str, ...], at_ms: int
    ) -> None:
        for each in alike:
            if each.link == "gathering":
                joined = replace(own_part(each), caused_by=leader.id, link="same_fault")
                self._put_out(self._with_members_moved(joined, at_ms), at_ms)
        # Nodes that have paged by themselves keep their alerts, and are listed here as well.
        if (
            not set(links.nodes_of(alike)) <= set(leader.nodes)
            or len(leader.nodes) < self._settings.fleet_wide_nodes
        ):
            self._put_out(own_part(leader), at_ms, nodes)

    def _end(self, own: Incident, at_ms: int) -> None:
        resolution, own = own.resolution, self._as_decided(replace(own, resolution=None))
        if own.id not in self._register.published:
            self._put_out(own := self._place(own, at_ms), at_ms)
        if own.link == "gathering":
            self._put_out(replace(self._as_decided(own), caused_by=None, link=None), at_ms)
        own = self._as_decided(own)
        if self._is_elsewhere(own.id):
            self._put_out(families.lingering(own), at_ms)
            return
        self._put_out(own := replace(own, resolution=resolution), at_ms)
        if own.caused_by:
            self._ended_members[own.caused_by].append(own)
        for member in self._register.members(own.id):
            # Its loss so far went with its cause, and must not count again if it becomes an alert.
            if (draft := self._drafts.get(member.id)) is None:
                self._put_out(replace(member, lost_gpu_hours={}), at_ms)
            elif not draft.incident.resolution:
                self._drafts[member.id] = draft._replace(incident=replace(draft.incident, lost_gpu_hours={}))

    def _put_out(self, own: Incident, at_ms: int, nodes: tuple[str, ...] = ()) -> None:
        """Only a change that a reader would act on makes a new revision."""
        before = self._register.published.get(own.id)
        if not own.capacity and own.nodes and (node := self._fleet.nodes.get(own.nodes[0])):
            own = replace(own, pool=node.home.pool, capacity=node.home.capacity)
        own = families.with_ended(own, self._ended_members.pop(own.id, ()))
        incident = families.with_family(own, self._register.members(own.id), before, nodes)
        if incident != before:
            change: ChangeType | None = None
            if before is None or own.resolution or _essence(before) != _essence(incident):
                change = "opened" if before is None else "resolved" if own.resolution else "changed"
            # A window is judged a little after its end, so a binding may have moved it later than that.
            at = max(to_datetime(at_ms), incident.updated_at)
            incident = replace(
                incident,
                updated_at=at,
                revision=incident.revision + (change is not None),
                alerted_at=incident.alerted_at or (at if incident.is_alert else None),
            )
            if own.resolution:
                incident = replace(incident, resolved_at=at, losing_gpus={})
            self._register.file(incident)
            self.output.incidents[incident.id] = incident
            self.output.changes += [Change(change, incident)] if change else []
            roots = {each.caused_by for each in (before, incident) if each and each.link != "gathering"}
            self._moved |= {root: at_ms for root in roots if root}
        filed = self._subjects.by_kind[own.kind].get(own.subject)
        if filed and filed.id == own.id and own.id not in self._drafts:
            self._subjects.put(own_part(incident))


def _essence(incident: Incident) -> tuple[object, ...]:
    remedy = incident.action if incident.xids else None
    # Past a handful, only a doubling is news.
    named = [each if len(each) <= 8 else len(each).bit_length() for each in (incident.gpus, incident.nodes)]
    whom = incident.run, named, incident.blocked_gpus.bit_length()
    return incident.severity, incident.caused_by, incident.cause, incident.symptoms, remedy, whom
