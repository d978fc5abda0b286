"""Remembers sign-outs for every dashboard on the database."""

from datetime import datetime

from sqlalchemy import select

from sinks.database.connection import Database
from sinks.database.tables import ended_sessions


def end_session(database: Database, id: str, expires_at: datetime) -> None:
    with database.transaction() as connection:
        database.upsert(connection, ended_sessions, [{"id": id, "expires_at": expires_at}])


def has_ended(database: Database, id: str) -> bool:
    with database.transaction(write=False) as connection:
        return connection.scalar(select(ended_sessions.c.id).where(ended_sessions.c.id == id)) is not None
