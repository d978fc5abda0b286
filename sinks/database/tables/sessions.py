"""The dashboard's sessions that were signed out of."""

from sqlalchemy import Column, Table, Text

from sinks.database.column_types import Instant
from sinks.database.tables.base import metadata

# Open sessions are only in their cookies, so that people can sign in while nothing can be written.
ended_sessions = Table(
    "ended_sessions",
    metadata,
    Column("id", Text, primary_key=True),
    Column("expires_at", Instant, nullable=False),
)
