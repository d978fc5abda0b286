"""Reads, writes and resets the stored baselines of workloads."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from math import nan
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, Connection, bindparam, delete, or_, select, update

from schemas.incidents import encode_json
from schemas.store import Baseline, DayPeaks, FencedError, StoreUnavailableError
from schemas.text import digest
from sinks.database import tables
from sinks.database.account_fences import lock_accounts
from sinks.database.connection import Database

logger = logging.getLogger(__name__)


class BaselinesResetError(StoreUnavailableError, FencedError):
    """The cluster has no other owner, but this one must reload as it does after a failed commit."""


class BaselineScope(NamedTuple):
    """`workload` may leave out its namespace, and `model` is any part of the name."""

    cluster: str | None = None
    workload: str | None = None
    model: str | None = None

    def conditions(self) -> list[ColumnElement[bool]]:
        row, conditions = tables.baselines.c, []
        if self.cluster is not None:
            conditions.append(row.cluster == self.cluster)
        if self.workload is not None:
            conditions.append(
                or_(
                    row.workload == self.workload, row.workload.endswith(f"/{self.workload}", autoescape=True)
                )
            )
        if self.model is not None:
            conditions.append(row.model.icontains(self.model, autoescape=True))
        return conditions


def changed_rows(
    connection: Connection, cluster: str, baselines: Sequence[Baseline]
) -> tuple[list[dict[str, Any]], list[str]]:
    """The rows to write and the keys to delete. Most workloads aren't running, so most rows stay."""
    row = tables.baselines.c
    stored = dict(connection.execute(select(row.key, row.digest).where(row.cluster == cluster)).all())
    rows = []
    for baseline in baselines:
        key, state = digest(baseline.workload, baseline.model), encode_json(baseline)
        if stored.pop(key, None) != (own := digest(state)):
            names = {"cluster": cluster, "key": key, "workload": baseline.workload, "model": baseline.model}
            rows.append(names | {"digest": own, "state": msgspec.Raw(state)})
    return rows, list(stored)


def read_baselines(
    connection: Connection, scope: BaselineScope, limit: int | None = None
) -> list[tuple[str, Baseline]]:
    """Each with its cluster."""
    row, found = tables.baselines.c, []
    query = select(row.cluster, row.state).where(*scope.conditions()).order_by(row.cluster, row.workload)
    for cluster, state in connection.execute(query.limit(limit)):
        try:
            found.append((cluster, msgspec.convert(_with_nan(state), Baseline)))
        except msgspec.ValidationError as error:
            logger.warning("cluster %s: a baseline can't be read, and starts anew: %s", cluster, error)
    return sorted(found, key=lambda entry: (entry[0], entry[1].workload, entry[1].model))


def read_peaks(connection: Connection, cluster: str) -> dict[tuple[str, str], tuple[DayPeaks, ...]]:
    """By workload and model. They are a small part of a row, and the rest stays in the database."""
    row, found = tables.baselines.c, {}
    query = select(row.workload, row.model, row.state["peaks"]).where(row.cluster == cluster)
    for workload, model, peaks in connection.execute(query):
        with suppress(msgspec.ValidationError):
            found[workload, model] = msgspec.convert(peaks, tuple[DayPeaks, ...])
    return found


def _with_nan(state: Any) -> Any:
    """JSON has only null for an hour that has no mean yet."""
    if isinstance(state, dict):
        hours = (level for own in state.get("hours", {}).values() for level in own)
        for level in (*state.get("levels", {}).values(), *hours):
            if None in level.values():
                level.update({name: nan for name, value in level.items() if value is None})
    return state


def find_baselines(database: Database, scope: BaselineScope, limit: int) -> list[tuple[str, Baseline]]:
    with database.transaction(write=False) as connection:
        return read_baselines(connection, scope, limit)


def baseline_names(database: Database, scope: BaselineScope) -> list[tuple[str, str, str]]:
    """Each one's cluster, workload and model."""
    row = tables.baselines.c
    with database.transaction(write=False) as connection:
        found = connection.execute(select(row.cluster, row.workload, row.model).where(*scope.conditions()))
        return sorted((cluster, workload, model) for cluster, workload, model in found)


def reset_baselines(database: Database, names: Sequence[tuple[str, str, str]]) -> None:
    """A new epoch refuses the owner's next commit, so it can't write back what it has in memory."""
    row, cluster_row = tables.baselines.c, tables.clusters.c
    with database.transaction() as connection:
        # The cluster's row comes first, as in a commit, so that the two take turns.
        for cluster in sorted({cluster for cluster, _, _ in names}):
            fence = update(tables.clusters).where(cluster_row.name == cluster)
            connection.execute(fence.values(epoch=cluster_row.epoch + 1, reset_epoch=cluster_row.epoch + 1))
            lock_accounts(connection, cluster)
        connection.execute(
            delete(tables.baselines).where(row.cluster == bindparam("own"), row.key == bindparam("gone")),
            [{"own": cluster, "gone": digest(workload, model)} for cluster, workload, model in names],
        )
