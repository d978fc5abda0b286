"""The audit log of `reclaim` or `repair`. It is also their only state, and keeps two of a kind apart."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Generic

import msgspec
from sqlalchemy import func, insert, select

from schemas.text import printable
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.database.connection import Database
from sinks.database.step_logs import EntryT, Logged, StepLog


class OvertakenError(Exception):
    """Another process has written since this one read, so what this one knows is out of date."""


class Journal(Generic[EntryT]):
    """One cluster's log as it stood at one moment. It takes no entry once another has been made since.

    That needs no lock while the cluster is called, and none that a crash could leave behind.
    """

    def __init__(self, database: Database, log: StepLog[EntryT], cluster: str) -> None:
        self._database, self._log, self._cluster = database, log, cluster
        self.written: list[EntryT] = []
        self._own_ids: list[int] = []
        row = log.table.c
        with database.transaction(write=False) as connection:
            self._seen_id = connection.scalar(select(func.max(row.id)).where(row.cluster == cluster)) or 0
            self.states = log.states(connection, cluster, row.id <= self._seen_id)

    @contextmanager
    def writing(
        self, action: Logged, step: str, account: str, summary: str, is_done: bool = False
    ) -> Iterator[AlertTransaction]:
        """What `is_done` already is recorded whatever others have done to other actions."""
        table, row = self._log.table, self._log.table.c
        others = select(row.id).where(
            row.cluster == self._cluster, row.id > self._seen_id, row.id.not_in(self._own_ids)
        )
        others = others.where(row.action_id == action.id) if is_done else others
        with alert_transaction(self._database) as transaction:
            if transaction.connection.scalar(others.limit(1)) is not None:
                raise OvertakenError(
                    f"another {self._log.writer} is at work on this cluster, so this pass has stopped"
                )
            values = {
                "cluster": self._cluster,
                "at": transaction.now,
                "step": step,
                "account": account,
                "summary": printable(summary),
                "action": msgspec.to_builtins(action),
            }
            statement = insert(table).values(action_id=action.id, **values)
            id = transaction.connection.execute(statement.returning(row.id)).scalar_one()
            yield transaction
        self._own_ids.append(id)
        self.written.append(msgspec.convert(values | {"id": id}, self._log.entry_type))
