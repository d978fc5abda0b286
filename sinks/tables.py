"""The tables as the newest migration leaves them. A test keeps the two in step."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKey,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    UniqueConstraint,
    text,
)

from sinks.column_types import Instant, Json, Serial, Usd

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pkey",
        "fk": "%(table_name)s_%(column_0_name)s_fkey",
        "uq": "%(table_name)s_%(column_0_N_name)s_key",
    }
)


def _where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": text(condition), "sqlite_where": text(condition)}


clusters = Table(
    "clusters",
    metadata,
    Column("name", Text, primary_key=True),
    # Raised by each new owner. A commit names the epoch and offset that it expects to find.
    Column("epoch", BigInteger, nullable=False),
    # The last epoch that was raised by a reset of baselines, and so has no owner.
    Column("reset_epoch", BigInteger),
    Column("next_offset", BigInteger, nullable=False),
    Column("last_time_ms", BigInteger),
    Column("undecodable_messages", BigInteger, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("next_offset", BigInteger, nullable=False),
    Column("arrays", LargeBinary, nullable=False),
)

baselines = Table(
    "baselines",
    metadata,
    Column("cluster", Text, primary_key=True),
    # A digest of the workload and model, whose names together may be too long for an index.
    Column("key", Text, primary_key=True),
    Column("workload", Text, nullable=False),
    Column("model", Text, nullable=False),
    # The whole baseline, and a digest by which a checkpoint sees that it hasn't changed.
    Column("state", Json, nullable=False),
    Column("digest", Text, nullable=False),
)

incidents = Table(
    "incidents",
    metadata,
    Column("id", Text, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("kind", Text, nullable=False),
    Column("subject", Text, nullable=False),
    Column("severity", Text, nullable=False),
    Column("namespace", Text),
    Column("workload", Text),
    Column("team", Text),
    Column("started_at", Instant, nullable=False),
    Column("opened_at", Instant, nullable=False),
    Column("resolved_at", Instant),
    Column("caused_by", Text),
    Column("summary", Text, nullable=False),
    Column("action", Text, nullable=False),
    Column("wasted_usd", Usd, nullable=False),
    # The whole incident. The columns above repeat its main fields for queries.
    Column("state", Json, nullable=False),
    Index("incidents_one_open", "cluster", "kind", "subject", unique=True, **_where("resolved_at IS NULL")),
    Index("incidents_by_time", "opened_at"),
    Index("incidents_by_cause", "caused_by", **_where("caused_by IS NOT NULL")),
)

fleet_objects = Table(
    "fleet_objects",
    metadata,
    Column("cluster", Text, primary_key=True),
    # A digest of the kind, namespace and name.
    Column("key", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("name", Text, nullable=False),
    Column("workload", Text),
    Column("state", Text, nullable=False),
    Column("detail", Json, nullable=False),
)

ledger = Table(
    "ledger",
    metadata,
    Column("hour", Instant, primary_key=True),
    Column("cluster", Text, primary_key=True),
    # A digest of the columns from `model` to `priced`: a new price or team starts a new row.
    Column("key", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("namespace", Text, nullable=False),
    Column("workload", Text, nullable=False),
    Column("team", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("usd_per_hour", Usd, nullable=False),
    Column("priced", Boolean, nullable=False),
    Column("gpu_ms", BigInteger, nullable=False),
)

ledger_cursors = Table(
    "ledger_cursors",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("node", Text, primary_key=True),
    Column("booked_until", Instant, nullable=False),
)

dead_letters = Table(
    "dead_letters",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("record_offset", BigInteger, nullable=False),
    Column("reason", Text, nullable=False),
    Column("value", LargeBinary, nullable=False),
)

outbox = Table(
    "outbox",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("incident_id", Text, nullable=False),
    Column("revision", Integer, nullable=False),
    # The exact bytes to send, so that every try sends the same.
    Column("event", Text, nullable=False),
    # Null until `notify` has decided whether people should hear of it.
    Column("announced", Boolean),
    UniqueConstraint("incident_id", "revision"),
    Index("outbox_unrouted", "id", **_where("announced IS NULL")),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("channel", Text, primary_key=True),
    Column("outbox_id", BigInteger, ForeignKey("outbox.id"), primary_key=True),
    Column("incident_id", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("not_before", Instant, nullable=False),
    Column("last_error", Text),
    Index("deliveries_pending", "channel", "incident_id", "outbox_id", **_where("state = 'pending'")),
)
