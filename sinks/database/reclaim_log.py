"""The audit log of `reclaim`. It is also reclaim's only state, and keeps two reclaimers apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime, timedelta
from decimal import Decimal
from typing import Literal

import msgspec
from msgspec import Struct
from sqlalchemy import ColumnElement, Connection, func, insert, or_, select

from schemas.text import printable, qualified
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope

Step = Literal[
    "warned",
    "told",
    "evicting",
    "evicted",
    "cordoning",
    "withdrawn",
    "placed",
    "unplaced",
    "incomplete",
    "cordoned",
]
LAST_STEPS: tuple[Step, ...] = ("withdrawn", "placed", "unplaced", "incomplete", "cordoned")
# The longest cool-down.
_REMEMBERED = timedelta(days=1)

_row = tables.reclaim_log.c


class PodRef(Struct, frozen=True):
    """`node` is where it runs or, for a pod that waits, where it is to go."""

    name: str
    uid: str
    node: str


class Work(Struct, frozen=True, kw_only=True):
    """A pod, or a gang of them. It has waited, idled or been underused `since` then."""

    namespace: str
    workload: str
    team: str
    priority: int
    pods: tuple[PodRef, ...]
    gpus: float
    since: datetime
    user: str = ""

    @property
    def job(self) -> str:
        return qualified(self.namespace, self.workload)

    @property
    def uids(self) -> frozenset[str]:
        return frozenset(pod.uid for pod in self.pods)


class Victim(Work, frozen=True, kw_only=True):
    use: Literal["idle", "underused"]
    utilization_pct: float
    # What the unused part of its GPUs costs.
    unused_per_hour: Decimal
    priced: bool
    # Whether a controller will make its pods again.
    comes_back: bool


class _Action(Struct, frozen=True, kw_only=True, tag_field="kind"):
    # All are empty in a plan that nobody has applied.
    id: str = ""
    warned_at: datetime | None = None
    due_at: datetime | None = None
    acted_at: datetime | None = None


class Eviction(_Action, frozen=True, kw_only=True, tag="eviction"):
    waiter: Work
    victims: tuple[Victim, ...]
    frees_gpus: float
    saves_per_hour: Decimal
    currency: str

    @property
    def pod_count(self) -> int:
        return sum(len(victim.pods) for victim in self.victims)


class Cordon(_Action, frozen=True, kw_only=True, tag="cordon"):
    node: str
    node_uid: str
    incident_ids: tuple[str, ...]
    fault: str


Action = Eviction | Cordon


class Entry(Struct, frozen=True):
    id: int
    cluster: str
    at: datetime
    step: Step
    account: str
    summary: str
    action: Action

    @property
    def is_last(self) -> bool:
        return self.step in LAST_STEPS


class OvertakenError(Exception):
    """Another reclaimer has written since this one read, so what this one knows is out of date."""


def _read(connection: Connection, *conditions: ColumnElement[bool], limit: int | None = None) -> list[Entry]:
    query = select(tables.reclaim_log).where(*conditions).order_by(_row.id.desc()).limit(limit)
    return [msgspec.convert(row, Entry, from_attributes=True) for row in connection.execute(query)][::-1]


def find_entries(database: Database, scope: Scope, limit: int) -> list[Entry]:
    """The newest `limit`, oldest first."""
    conditions = [_row.cluster == scope.cluster] if scope.cluster else []
    conditions += [_row.at >= scope.since] if scope.since else []
    conditions += [_row.at < scope.until] if scope.until else []
    with database.transaction(write=False) as connection:
        return _read(connection, *conditions, limit=limit)


class Journal:
    """One cluster's log as it stood at one moment. It takes no entry once another has been made since.

    That needs no lock while Kubernetes is called, and none that a crash could leave behind.
    """

    def __init__(self, database: Database, cluster: str) -> None:
        self._database, self._cluster = database, cluster
        self.written: list[Entry] = []
        own = _row.cluster == cluster
        with database.transaction(write=False) as connection:
            self._seen_id = connection.scalar(select(func.max(_row.id)).where(own)) or 0
            newest = select(func.max(_row.id)).where(own, _row.id <= self._seen_id).group_by(_row.action_id)
            matters = or_(
                _row.step.not_in(LAST_STEPS), _row.step == "cordoned", _row.at > wall_clock() - _REMEMBERED
            )
            # The state of each action that goes on, has ended lately, or has ever cordoned a node.
            self.states = _read(connection, _row.id.in_(newest), matters)

    @contextmanager
    def writing(
        self, action: Action, step: Step, account: str, summary: str, is_done: bool = False
    ) -> Iterator[AlertTransaction]:
        """What `is_done` already is recorded whatever others have done to other actions."""
        others = select(_row.id).where(
            _row.cluster == self._cluster,
            _row.id > self._seen_id,
            _row.id.not_in([e.id for e in self.written]),
        )
        others = others.where(_row.action_id == action.id) if is_done else others
        with alert_transaction(self._database) as transaction:
            if transaction.connection.scalar(others.limit(1)) is not None:
                raise OvertakenError("another reclaimer is at work on this cluster, so this pass has stopped")
            statement = insert(tables.reclaim_log).values(
                cluster=self._cluster,
                action_id=action.id,
                at=transaction.now,
                step=step,
                account=account,
                summary=printable(summary),
                action=msgspec.to_builtins(action),
            )
            id = transaction.connection.execute(statement.returning(_row.id)).scalar_one()
            yield transaction
        self.written.append(
            Entry(id, self._cluster, transaction.now, step, account, printable(summary), action)
        )
