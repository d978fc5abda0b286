"""The part of the fleet that one caller may see and has asked for. Every route reads through it."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import TypeVar

from msgspec.structs import replace

from schemas.clock import DAY_MS, to_datetime, to_ms
from schemas.cluster import STALE_CLUSTER_MS
from schemas.errors import UserError
from schemas.incidents import Fault, Incident, PricedIncident
from sinks.database.connection import Database
from sinks.database.queries import last_heard_ms
from sinks.incidents.search import find_incident
from sinks.ledger.pool_changes import joined_pools_ms
from sinks.ledger.prices import Prices
from warpvane.reports.waiting import waited_s
from warpvane.web.views.cluster_view import ClusterView
from warpvane.web.views.models import Cluster, Gpu, Node, Work
from warpvane.web.views.pools import PoolView

# Usage is stored once a minute, about a minute after the fact.
STALE_USE_MS = 240_000

_Marked = TypeVar("_Marked", Node, Gpu)


class NotFoundError(UserError):
    """The object doesn't exist, or is another project's. The caller can't tell which."""


class FleetView:
    def __init__(
        self,
        database: Database,
        prices: Prices,
        cluster_views: Sequence[ClusterView],
        now_ms: int,
        scope: frozenset[str] | None = None,
        cluster: str | None = None,
        project: str | None = None,
    ) -> None:
        """`scope` holds the caller's projects, or is None for all. `cluster` and `project` are filters."""
        self.database, self.prices, self.now_ms = database, prices, now_ms
        self.scope, self.cluster = scope, cluster
        asked = None if project is None else frozenset([project])
        self.projects = scope if asked is None else asked if scope is None else asked & scope
        self._all = {each.cluster: each for each in cluster_views}
        self._newest_ms = max((each.at_ms or 0 for each in cluster_views), default=0)
        # This list includes clusters that have ended. `cluster_views` has them only if one is named.
        self.all_cluster_views = [each for each in cluster_views if cluster in (None, each.cluster)]
        self.cluster_views = [each for each in self.all_cluster_views if cluster or not self._has_ended(each)]

    def narrowed(self, cluster: str) -> "FleetView":
        return FleetView(
            self.database, self.prices, list(self._all.values()), self.now_ms, self.scope, cluster
        )

    def _has_ended(self, cluster_view: ClusterView) -> bool:
        return cluster_view.at_ms is not None and cluster_view.at_ms < self._newest_ms - DAY_MS

    def is_stale(self, cluster: str) -> bool:
        cluster_view = self._all[cluster]
        pods_old = (
            cluster_view.reported_ms is not None and self.now_ms - cluster_view.reported_ms > STALE_CLUSTER_MS
        )
        return self.now_ms - (cluster_view.at_ms or 0) > STALE_USE_MS or pods_old

    def has_gone_quiet(self, cluster: str) -> bool:
        """Stale, and not just for being in its first minute, before any usage is stored."""
        if self._all[cluster].at_ms is None:
            return self.now_ms - (last_heard_ms(self.database).get(cluster) or 0) > STALE_USE_MS
        return self.is_stale(cluster)

    def known_until_ms(self, cluster: str) -> int:
        """Now, or the time of a stale cluster's last data, so that its ages stop growing."""
        if not self.is_stale(cluster):
            return self.now_ms
        cluster_view = self._all[cluster]
        return min(filter(None, (cluster_view.at_ms, cluster_view.reported_ms)), default=self.now_ms)

    def shows(self, project: str) -> bool:
        return self.projects is None or project in self.projects

    def project_of(self, cluster: str, pool: str) -> str:
        return self.prices.billing.project_of(cluster, pool)

    def project_of_node(self, cluster: str, node: str) -> str:
        placed = self._all[cluster].nodes.get(node) if cluster in self._all else None
        return placed.node.project if placed else ""

    def shows_pool(self, cluster: str, pool: str) -> bool:
        return self.cluster in (None, cluster) and self.shows(self.project_of(cluster, pool))

    @cached_property
    def pools(self) -> list[PoolView]:
        pools = [pool for each in self.cluster_views for pool in each.pools if self.shows(pool.card.project)]
        if self.scope is None:
            return pools
        # Some of the work that waits in these pools may be hidden from the caller.
        counts = Counter[tuple[str, str | None]]()
        for each in self._waiting_shown:
            counts[each.cluster, each.pool] += each.jobs
        return [o._replace(card=replace(o.card, waiting=counts[o.card.cluster, o.card.name])) for o in pools]

    @cached_property
    def current_pools(self) -> list[PoolView]:
        """The pools of fresh clusters. If every cluster is stale, all pools as they were last known."""
        return [each for each in self.pools if not self.is_stale(each.card.cluster)] or self.pools

    def pool_names(self) -> dict[str, list[str]] | None:
        """By cluster, the visible pools, past and present. None if no project narrows the view."""
        if self.projects is None:
            return None
        return {
            name: [
                pool
                for pool in sorted({"", *each.booked_pools, *(own.card.name for own in each.pools)})
                if self.shows_pool(name, pool)
            ]
            for name, each in self._all.items()
        }

    def clusters(self) -> Iterator[Cluster]:
        for name, each in self._all.items():
            pools = [pool.card for pool in each.pools if self.shows(pool.card.project)]
            if self.cluster in (None, name) and (pools or self.projects is None):
                yield Cluster(
                    name,
                    each.platform,  # type: ignore[arg-type]
                    to_datetime(each.at_ms) if each.at_ms else None,
                    self.is_stale(name),
                    self._has_ended(each),
                    tuple(sorted({pool.project for pool in pools} - {""})),
                    sum(pool.gpus for pool in pools),
                )

    def project_waited_in(self, work: Work) -> str:
        """The project of the pool that counts this work, which need not be the project that owns it."""
        return "" if work.pool is None else self._project_of_pool[work.cluster, work.pool]

    @cached_property
    def _project_of_pool(self) -> dict[tuple[str, str], str]:
        return {
            (o.card.cluster, o.card.name): o.card.project for each in self.cluster_views for o in each.pools
        }

    @cached_property
    def _waiting_shown(self) -> list[Work]:
        """A filter shows what waits in a project's pools. A scoped caller gets only what is surely theirs."""
        return [
            each
            for cluster_view in self.cluster_views
            for each in cluster_view.work
            if each.state == "waiting"
            and self.shows(self.project_waited_in(each))
            and (self.scope is None or each.project in self.scope)
        ]

    @cached_property
    def waiting(self) -> list[Work]:
        """Every card, list and series of waiting work counts these."""
        until_ms = {each.cluster: self.known_until_ms(each.cluster) for each in self.cluster_views}
        ahead, found = Counter[tuple[str, str | None]](), []
        for each in self._waiting_shown:
            ahead[line := (each.cluster, each.pool)] += 1
            wait_s = waited_s(to_ms(each.since), until_ms[each.cluster]) if each.since else None
            found.append(self._redacted_work(replace(each, position=ahead[line], waited_s=wait_s)))
        return found

    def _redacted_work(self, work: Work) -> Work:
        if (scope := self.scope) is None:
            return work
        own = tuple(pool for pool in work.other_pools if self._project_of_pool[work.cluster, pool] in scope)
        # The detail of why it waits names other projects' work and nodes.
        return replace(work, detail="", other_pools=own)

    def all_work(self) -> Iterator[Work]:
        yield from self.waiting
        for cluster_view in self.cluster_views:
            yield from (
                each for each in cluster_view.work if each.state != "waiting" and self.shows(each.project)
            )

    def work(self, cluster: str, kind: str, namespace: str, name: str) -> Work:
        for each in self.narrowed(cluster).all_work():
            if each.name == name and (each.cluster, each.kind, each.namespace) == (cluster, kind, namespace):
                return each
        raise NotFoundError(f"there is no such {kind} in cluster {cluster!r}; it may have ended")

    def cluster_view(self, cluster: str) -> ClusterView:
        """The view is unfiltered, so the caller must check what it takes with `shows`."""
        if cluster not in self._all or not (self.scope is None or (self.pool_names() or {})[cluster]):
            raise NotFoundError("there is no such cluster")
        return self._all[cluster]

    def shows_incident(self, incident: Incident) -> bool:
        """An incident that spans projects names the nodes of each, so a scoped caller must have them all."""
        if not self.shows_pool(incident.cluster, incident.pool):
            return False
        if self.scope is None:
            return True
        nodes = self._all[incident.cluster].nodes if incident.cluster in self._all else {}
        names = {*incident.nodes, *(gpu.node for gpu in incident.gpus)}
        own = (nodes[name].node.project in self.scope for name in names if name in nodes)
        return bool(names) and all(own)

    def among(self, incidents: Iterable[PricedIncident]) -> Iterator[PricedIncident]:
        """The visible incidents, redacted. A symptom whose cause is hidden stands by itself."""
        for each in map(self.redacted, filter(self.shows_incident, incidents)):
            if self.scope is not None and each.caused_by and not self.shows_id(each.caused_by):
                yield replace(each, caused_by=None)
            else:
                yield each

    def stands_alone(self, incident: Incident) -> bool:
        """Whether the incident is grouped under no alert that the caller can see."""
        return not (incident.caused_by and self.shows_id(incident.caused_by))

    def redacted(self, incident: PricedIncident) -> PricedIncident:
        """Removes other projects' entries from `faults`. Every incident that is served must pass here."""
        if self.scope is None or not incident.faults:
            return incident
        # Nothing says in whose pool an earlier workload ran.
        shown = (replace(o, earlier_workloads=()) for o in incident.faults if self._shows_fault(incident, o))
        return replace(incident, faults=tuple(shown))

    def _shows_fault(self, incident: Incident, fault: Fault) -> bool:
        if fault.link:
            return self.shows_id(fault.incident_id)
        if not fault.node or (fault.job, fault.team, fault.user) in (
            ("", None, None),
            (incident.job, incident.team, incident.user),
        ):
            return True
        # It hit other work than the incident did, which is another project's if the node has moved since.
        pools = (self.pool_names() or {}).get(incident.cluster, ())
        joined_ms = joined_pools_ms(
            self.database, incident.cluster, [fault.node], lambda _, pool: pool in pools
        )
        return joined_ms[fault.node] <= to_ms(fault.raised_at or fault.started_at)

    def shows_id(self, id: str) -> bool:
        if id not in self._shown_ids:
            found = find_incident(self.database, id)
            self._shown_ids[id] = found is not None and self.shows_incident(found)
        return self._shown_ids[id]

    @cached_property
    def _shown_ids(self) -> dict[str, bool]:
        """Caches `shows_id`. It starts with the open incidents, since an alert may have many members."""
        return {o.id: self.shows_incident(o) for own in self._all.values() for o in own.incidents}

    def open_incidents(self) -> Iterator[PricedIncident]:
        return self.among(each for own in self.cluster_views for each in own.incidents)

    def masked(self, own: _Marked) -> _Marked:
        """Blanks the ids of incidents that the caller can't open. A project still sees that there is one."""
        if self.scope is None or not own.incidents:
            return own
        marks = tuple(o if self.shows_id(o.id) else replace(o, id="") for o in own.incidents)
        gpus = {"gpus": tuple(map(self.masked, own.gpus))} if isinstance(own, Node) else {}
        return replace(own, incidents=marks, **gpus)
