"""Clusters and their objects, incidents, the ledger and the outbox."""

from typing import Any

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    ForeignKeyConstraint,
    Integer,
    LargeBinary,
    PrimaryKeyConstraint,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.schema import SchemaItem

from sinks.column_types import Instant, Json, Serial, Usd

revision = "0001"
down_revision = None


def _create(name: str, /, *constraints: SchemaItem, primary: str, nullable: str = "", **types: Any) -> None:
    columns = [Column(column, kind, nullable=column in nullable.split()) for column, kind in types.items()]
    op.create_table(name, *columns, PrimaryKeyConstraint(*primary.split(), name=f"{name}_pkey"), *constraints)


def _partial_index(name: str, table: str, columns: str, where: str, unique: bool = False) -> None:
    op.create_index(
        name, table, columns.split(), unique=unique, postgresql_where=text(where), sqlite_where=text(where)
    )


def upgrade() -> None:
    _create(
        "clusters",
        primary="name",
        nullable="reset_epoch last_time_ms",
        name=Text,
        epoch=BigInteger,
        reset_epoch=BigInteger,
        next_offset=BigInteger,
        last_time_ms=BigInteger,
        undecodable_messages=BigInteger,
    )
    _create("snapshots", primary="cluster", cluster=Text, next_offset=BigInteger, arrays=LargeBinary)
    _create(
        "baselines",
        primary="cluster key",
        cluster=Text,
        key=Text,
        workload=Text,
        model=Text,
        state=Json,
        digest=Text,
    )
    _create(
        "incidents",
        primary="id",
        nullable="namespace workload team resolved_at caused_by",
        id=Text,
        cluster=Text,
        kind=Text,
        subject=Text,
        severity=Text,
        namespace=Text,
        workload=Text,
        team=Text,
        started_at=Instant,
        opened_at=Instant,
        resolved_at=Instant,
        caused_by=Text,
        summary=Text,
        action=Text,
        wasted_usd=Usd,
        state=Json,
    )
    _partial_index(
        "incidents_one_open", "incidents", "cluster kind subject", "resolved_at IS NULL", unique=True
    )
    op.create_index("incidents_by_time", "incidents", ["opened_at"])
    _partial_index("incidents_by_cause", "incidents", "caused_by", "caused_by IS NOT NULL")
    _create(
        "ledger",
        primary="hour cluster key",
        hour=Instant,
        cluster=Text,
        key=Text,
        model=Text,
        namespace=Text,
        workload=Text,
        team=Text,
        state=Text,
        usd_per_hour=Usd,
        priced=Boolean,
        gpu_ms=BigInteger,
    )
    _create(
        "fleet_objects",
        primary="cluster key",
        nullable="workload",
        cluster=Text,
        key=Text,
        kind=Text,
        namespace=Text,
        name=Text,
        workload=Text,
        state=Text,
        detail=Json,
    )
    _create("ledger_cursors", primary="cluster node", cluster=Text, node=Text, booked_until=Instant)
    _create(
        "dead_letters",
        primary="id",
        id=Serial,
        cluster=Text,
        record_offset=BigInteger,
        reason=Text,
        value=LargeBinary,
    )
    _create(
        "outbox",
        UniqueConstraint("incident_id", "revision", name="outbox_incident_id_revision_key"),
        primary="id",
        nullable="announced",
        id=Serial,
        incident_id=Text,
        revision=Integer,
        event=Text,
        announced=Boolean,
    )
    _partial_index("outbox_unrouted", "outbox", "id", "announced IS NULL")
    _create(
        "deliveries",
        ForeignKeyConstraint(["outbox_id"], ["outbox.id"], name="deliveries_outbox_id_fkey"),
        primary="channel outbox_id",
        nullable="last_error",
        channel=Text,
        outbox_id=BigInteger,
        incident_id=Text,
        state=Text,
        attempts=Integer,
        not_before=Instant,
        last_error=Text,
    )
    _partial_index("deliveries_pending", "deliveries", "channel incident_id outbox_id", "state = 'pending'")
