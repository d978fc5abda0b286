"""Which rows have expired. Ages count from when a row was stored, so a replay of last year is new today."""

from collections.abc import Callable, Collection, Iterator, Sequence
from datetime import UTC, datetime, time, timedelta
from functools import partial
from typing import Any, NamedTuple

from sqlalchemy import (
    Column,
    ColumnElement,
    Connection,
    Row,
    Select,
    Table,
    Text,
    cast,
    exists,
    func,
    or_,
    select,
    true,
)

from schemas.clock import next_month, to_datetime
from sinks.database import tables
from sinks.database.reclaim_log import RECLAIM_LOG
from sinks.database.repair_log import REPAIR_LOG
from sinks.database.retention.settings import RetentionSettings
from sinks.database.step_logs import StepLog
from sinks.nodes.following import end_histories

_incident, _delivery, _log_entry = tables.incidents.c, tables.deliveries.c, tables.notification_log.c
_cluster, _month, _placement = tables.clusters.c, tables.ledger_months.c, tables.gpu_placements.c


class Sweep(NamedTuple):
    """Rows to delete or, with `values`, to change so that they no longer match."""

    table: Table
    conditions: tuple[ColumnElement[bool], ...]
    # An indexed column by which batches find their rows without reading the table.
    order: Column[Any] | None = None
    values: dict[str, Any] | None = None
    # Other tables' columns that hold these rows' `id`. Their rows go in the same transaction.
    dependents: tuple[Column[Any], ...] = ()
    # Whether `notify` and people's actions must be kept out meanwhile.
    locks_routing: bool = False
    # What earlier sweeps must have brought about. A dry run takes it for granted.
    after: tuple[ColumnElement[bool], ...] = ()
    # Is given each batch of deleted rows, in the same transaction.
    on_deleted: Callable[[Connection, Sequence[Row[Any]]], None] | None = None


class Rules:
    def __init__(
        self, settings: RetentionSettings, now: datetime, with_topics: Collection[str] | None
    ) -> None:
        """`with_topics` are the clusters that may yet be read. None is unknown, so that none is gone."""
        self._settings = settings
        self._now = now
        self._with_topics = with_topics

    def _before(self, days: int) -> datetime:
        return self._now - timedelta(days=days)

    def sweeps(self, connection: Connection) -> list[Sweep]:
        """In order: each comes after those that can free its rows."""
        settings = self._settings
        by_setting: list[tuple[int, Callable[[datetime], Iterator[Sweep]]]] = [
            (settings.removed_channel_days, self._removed_channels),
            (settings.deliveries_days, self._messages),
            (settings.incidents_days, self._incidents),
            (settings.gpu_history_days, self._placements),
            (settings.gpu_history_days, self._node_changes),
            (settings.metric_history_days, self._metric_history),
            (settings.runs_days, self._runs),
            (settings.goodput_days, self._goodput),
            (settings.silences_days, self._silences),
            (settings.reclaim_days, partial(self._step_log, RECLAIM_LOG)),
            (settings.reclaim_days, partial(self._step_log, REPAIR_LOG)),
            (settings.actions_days, self._action_log),
            (settings.actions_days, self._ended_sessions),
            (settings.dead_letters_days, self._dead_letters),
            (settings.ledger_days, partial(self._ledger, connection)),
            (settings.ledger_days, self._pool_changes),
            (settings.closed_months_days, self._closed_months),
        ]
        expired = [sweep for days, rule in by_setting if days for sweep in rule(self._before(days))]
        return [*expired, *self._gone_clusters(connection)]

    def _removed_channels(self, before: datetime) -> Iterator[Sweep]:
        removed = tables.channels.c.missing_since < before
        names = select(tables.channels.c.name).where(removed)
        dropped = {"state": "dropped", "not_before": self._now, "last_error": "its channel was removed"}
        waiting = _delivery.channel.in_(names), _delivery.state == "pending"
        yield Sweep(tables.deliveries, waiting, values=dropped, locks_routing=True)
        going_on = _log_entry.channel.in_(names), _log_entry.ended_at.is_(None)
        yield Sweep(tables.notification_log, going_on, values={"ended_at": self._now}, locks_routing=True)
        yield Sweep(tables.channels, (removed,), locks_routing=True)

    def _messages(self, before: datetime) -> Iterator[Sweep]:
        # Once a delivery is finished, `not_before` is when that happened.
        finished = _delivery.state != "pending", _delivery.created_at < before, _delivery.not_before < before
        yield Sweep(tables.deliveries, (*finished, ~_is_followed(_delivery.key)), _delivery.created_at)
        key = _log_entry.key
        yield Sweep(
            tables.notification_log, (_log_entry.ended_at < before, ~_is_awaited(key), ~_is_followed(key))
        )

    def _incidents(self, before: datetime) -> Iterator[Sweep]:
        outbox, symptom = tables.outbox.c, tables.incidents.alias("symptom").c
        # The pipeline follows what a person has closed until it ends, which in a gone cluster is never.
        is_unfollowed: ColumnElement[bool] = _incident.hidden_state.is_(None)
        if is_gone := self._is_gone():
            is_unfollowed |= _incident.cluster.in_(select(_cluster.name).where(*is_gone))
        over = (
            _incident.closed_at < before,
            _incident.resolved_at.is_not(None),
            is_unfollowed,
            ~exists().where(outbox.incident_id == _incident.id, outbox.announced.is_(None)),
            ~_is_awaited(_incident.id),
            ~exists().where(_log_entry.key == _incident.id, _log_entry.ended_at.is_(None)),
            ~exists().where(symptom.caused_by == _incident.id, symptom.resolved_at.is_(None)),
        )
        dependents = (
            outbox.incident_id,
            tables.incident_gpus.c.incident_id,
            tables.incident_names.c.incident_id,
        )
        yield Sweep(tables.incidents, over, _incident.closed_at, dependents=dependents, locks_routing=True)

    def _placements(self, before: datetime) -> Iterator[Sweep]:
        blamed = exists().where(tables.incident_gpus.c.placement == _placement.key)
        # An earlier placement that is still open shows as ended only because of this one.
        earlier = tables.gpu_placements.alias("earlier").c
        ends_another = exists().where(
            earlier.uuid == _placement.uuid,
            earlier.seen_from < _placement.seen_from,
            earlier.seen_until.is_(None),
        )
        yield Sweep(tables.gpu_placements, (_placement.closed_at < before, ~blamed, ~ends_another))

    def _node_changes(self, before: datetime) -> Iterator[Sweep]:
        """A node's last old entry stays while it gives the state in which the kept period begins."""
        change, other = tables.node_changes.c, tables.node_changes.alias("other").c
        same_node, is_old = (
            (other.node == change.node, other.cluster == change.cluster),
            change.stored_at < before,
        )
        outdated = exists().where(*same_node, other.id > change.id, other.stored_at < before)
        yield Sweep(tables.node_changes, (is_old, outdated), change.stored_at)
        is_first = ~exists().where(*same_node, other.id < change.id)
        yield Sweep(tables.node_changes, (is_old, change.state.is_(None), ~outdated), after=(is_first,))

    def _metric_history(self, before: datetime) -> Iterator[Sweep]:
        stored_at = tables.metric_history.c.stored_at
        yield Sweep(tables.metric_history, (stored_at < before,), stored_at)

    def _runs(self, before: datetime) -> Iterator[Sweep]:
        attempt, names = tables.run_attempts.c, (tables.attempt_names.c.attempt_id,)
        over = attempt.stored_at < before, ~attempt.is_followed
        yield Sweep(tables.run_attempts, over, attempt.stored_at, dependents=names)

    def _goodput(self, before: datetime) -> Iterator[Sweep]:
        for table in (tables.goodput_hours, tables.goodput_days):
            yield Sweep(table, (table.c.stored_at < before,), table.c.stored_at)

    def _silences(self, before: datetime) -> Iterator[Sweep]:
        silence = tables.silences.c
        yield Sweep(tables.silences, (silence.ends_at < before, silence.created_at < before))
        yield Sweep(tables.lessons, (tables.lessons.c.ends_at < before,))

    def _step_log(self, log: StepLog[Any], before: datetime) -> Iterator[Sweep]:
        """An action's last row goes last, or it would look as if it went on."""
        entry, last = log.table.c, log.table.alias("last").c
        same = last.cluster == entry.cluster, last.action_id == entry.action_id
        ended = exists().where(*same, last.step.in_(log.last_steps), last.at < before)
        yield Sweep(log.table, (entry.at < before, entry.step.not_in(log.last_steps), ended))
        alone = ~exists().where(*same, last.step.not_in(log.last_steps))
        yield Sweep(log.table, (entry.at < before, entry.step.in_(log.last_steps)), after=(alone,))

    def _action_log(self, before: datetime) -> Iterator[Sweep]:
        at = tables.action_log.c.at
        yield Sweep(tables.action_log, (at < before,), at)

    def _ended_sessions(self, before: datetime) -> Iterator[Sweep]:
        yield Sweep(tables.ended_sessions, (tables.ended_sessions.c.expires_at < before,))

    def _dead_letters(self, before: datetime) -> Iterator[Sweep]:
        yield Sweep(tables.dead_letters, (tables.dead_letters.c.stored_at < before,))

    def _ledger(self, connection: Connection, before: datetime) -> Iterator[Sweep]:
        """By whole months, so that none looks cheaper than it was. The rows with its age go last."""
        expired = (
            select(_month.month, _month.cluster)
            .group_by(_month.month, _month.cluster)
            .having(func.max(_month.stored_at) < before)
            .order_by(_month.month, _month.cluster)
        )
        fresh = tables.ledger_months.alias("fresh").c
        for month, cluster in connection.execute(expired).all():
            days = month, next_month(month)
            # With a short setting, a cluster that has paused would lose a month that it may yet add to.
            if month <= self._now.date() < days[1]:
                continue
            hours = tuple(datetime.combine(day, time(), UTC) for day in days)
            untouched = ~exists().where(
                fresh.month == month, fresh.cluster == cluster, fresh.stored_at >= before
            )
            emptied = []
            hourly = ((table.c.hour, hours) for table in (tables.ledger, tables.ledger_pools))
            for column, (start, end) in (*hourly, (tables.ledger_days.c.day, days)):
                own = (column >= start) & (column < end) & (column.table.c.cluster == cluster)
                yield Sweep(column.table, (own, untouched), column)
                emptied.append(~exists().where(own))
            total = _month.month == month, _month.cluster == cluster, untouched
            yield Sweep(tables.ledger_months, total, after=tuple(emptied))

    def _pool_changes(self, before: datetime) -> Iterator[Sweep]:
        """A node's last old change stays while it says that the node is there."""
        change, other = tables.pool_changes.c, tables.pool_changes.alias("other").c
        same_node = other.cluster == change.cluster, other.node == change.node
        outdated = exists().where(*same_node, other.changed_at > change.changed_at, other.stored_at < before)
        yield Sweep(tables.pool_changes, (change.stored_at < before, outdated))
        is_first = ~exists().where(*same_node, other.changed_at < change.changed_at)
        has_left = cast(change.holdings, Text) == "[]"
        yield Sweep(tables.pool_changes, (change.stored_at < before, has_left), after=(is_first,))

    def _closed_months(self, before: datetime) -> Iterator[Sweep]:
        """The settlement goes first, so that no month is ever read from a part of its lines."""
        settled, adjustment = tables.settlements.c, tables.adjustments.c
        yield Sweep(tables.settlements, (settled.closed_at < before,))
        kept = select(settled.month).where(settled.closed_at >= before)
        yield Sweep(tables.settled_lines, (tables.settled_lines.c.month.not_in(kept),))
        yield Sweep(tables.adjustments, (adjustment.made_at < before, adjustment.posted_month.not_in(kept)))

    def _is_gone(self) -> tuple[ColumnElement[bool], ...]:
        """The conditions on a cluster's row, or none where no cluster can count as gone."""
        if self._with_topics is None or not self._settings.gone_cluster_days:
            return ()
        before = self._before(self._settings.gone_cluster_days)
        return (
            _cluster.stored_at < before,
            or_(_cluster.polled_at.is_(None), _cluster.polled_at < before),
            _cluster.name.not_in(list(self._with_topics)),
        )

    def _gone_clusters(self, connection: Connection) -> Iterator[Sweep]:
        if not (is_gone := self._is_gone()):
            return
        gone = select(_cluster.name).where(*is_gone)
        for table in (
            tables.backfills,
            tables.baselines,
            tables.fleet_objects,
            tables.fleet_use,
            tables.fleet_use_latest,
        ):
            yield Sweep(table, (table.c.cluster.in_(gone),))
        yield Sweep(tables.node_states, (tables.node_states.c.cluster.in_(gone),), on_deleted=end_histories)
        attempt = tables.run_attempts.c
        unended = attempt.cluster.in_(gone), attempt.is_followed == true(), attempt.ended_at.is_(None)
        yield Sweep(tables.run_attempts, unended, dependents=(tables.attempt_names.c.attempt_id,))
        settling = attempt.cluster.in_(gone), attempt.is_followed == true(), attempt.ended_at.is_not(None)
        yield Sweep(tables.run_attempts, settling, values={"is_followed": False})
        # Its offset stays. From 0 a worker would replay nodes whose cursors are gone, and book them again.
        snapshot = tables.snapshots.c
        filled = snapshot.cluster.in_(gone), func.length(snapshot.arrays) > 0
        yield Sweep(tables.snapshots, filled, values={"arrays": b""})
        for name, last_ms in connection.execute(
            select(_cluster.name, _cluster.last_time_ms).where(*is_gone)
        ).all():
            present = (
                _placement.cluster == name,
                _placement.cluster.in_(gone),
                _placement.seen_until.is_(None),
            )
            ended = {"seen_until": to_datetime(last_ms) if last_ms else self._now, "closed_at": self._now}
            yield Sweep(tables.gpu_placements, present, values=ended)
        yield from _last_rows(is_gone)


def _last_rows(is_gone: tuple[ColumnElement[bool], ...]) -> Iterator[Sweep]:
    """We may be blind to a topic, so its offset and cursors stay while anything could be booked twice."""
    history_tables = tables.ledger_months, tables.incidents, tables.gpu_placements, tables.dead_letters
    is_empty = tuple(~exists().where(table.c.cluster == _cluster.name) for table in history_tables)
    empty: Select[str] = select(_cluster.name).where(*is_gone, *is_empty)
    for table in (
        tables.ledger_cursors,
        tables.goodput_cursors,
        tables.pool_changes,
        tables.node_changes,
        tables.snapshots,
        tables.account_fences,
    ):
        yield Sweep(table, (table.c.cluster.in_(empty),))
    yield Sweep(tables.clusters, (*is_gone, *is_empty))


def _is_followed(incident_id: Column[str]) -> ColumnElement[bool]:
    is_open = or_(_incident.resolved_at.is_(None), _incident.hidden_state.is_not(None))
    return exists().where(_incident.id == incident_id, is_open)


def _is_awaited(key: Column[str]) -> ColumnElement[bool]:
    return exists().where(_delivery.key == key, _delivery.state == "pending")
