"""The tables of the first release."""

from itertools import chain
from typing import Any

from alembic import op
from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
    Integer,
    LargeBinary,
    PrimaryKeyConstraint,
    Text,
    UniqueConstraint,
    text,
)
from sqlalchemy.schema import SchemaItem

from sinks.database.column_types import Instant, Json, Serial, Usd

revision = "0012"
down_revision = None


def _required(kind: Any, names: str, default: str | None = None) -> list[SchemaItem]:
    return [Column(name, kind, nullable=False, server_default=default) for name in names.split()]


def _optional(kind: Any, names: str) -> list[SchemaItem]:
    return [Column(name, kind) for name in names.split()]


def _table(name: str, key: str, *parts: list[SchemaItem]) -> None:
    op.create_table(name, *chain(*parts), PrimaryKeyConstraint(*key.split(), name=f"{name}_pkey"))


def _index(name: str, table: str, columns: str, where: str = "", unique: bool = False) -> None:
    only = text(where) if where else None
    op.create_index(name, table, columns.split(), unique=unique, postgresql_where=only, sqlite_where=only)


def upgrade() -> None:
    _create_fleet()
    _create_incidents()
    _create_alerts()
    _create_ledger()
    _create_audit_logs()


def _create_fleet() -> None:
    _table(
        "clusters",
        "name",
        _required(Text, "name"),
        _required(BigInteger, "epoch"),
        _optional(BigInteger, "reset_epoch"),
        _required(BigInteger, "next_offset"),
        _optional(BigInteger, "last_time_ms"),
        _required(BigInteger, "undecodable_messages"),
        _optional(Boolean, "live"),
        _optional(Instant, "polled_at"),
        _optional(BigInteger, "lag_records"),
        _required(Instant, "stored_at"),
        _required(Text, "own_settings"),
    )
    _table(
        "snapshots",
        "cluster",
        _required(Text, "cluster"),
        _required(BigInteger, "next_offset"),
        _required(LargeBinary, "arrays"),
    )
    _table(
        "baselines",
        "cluster key",
        _required(Text, "cluster key workload model"),
        _required(Json, "state"),
        _required(Text, "digest"),
    )
    _table(
        "fleet_objects",
        "cluster key",
        _required(Text, "cluster key kind namespace name"),
        _optional(Text, "workload"),
        _required(Text, "state"),
        _required(Json, "detail"),
    )
    _table(
        "fleet_use",
        "cluster",
        _required(Text, "cluster"),
        _required(Instant, "as_of stored_at"),
        _required(LargeBinary, "packed"),
    )
    _table(
        "dead_letters",
        "id",
        _required(Serial, "id"),
        _required(Text, "cluster"),
        _required(BigInteger, "record_offset"),
        _required(Text, "reason"),
        _required(LargeBinary, "value"),
        _optional(Instant, "stored_at"),
    )
    _table(
        "gpu_placements",
        "key",
        _required(Text, "key cluster node"),
        _optional(Integer, "gpu_index"),
        _optional(Text, "pci uuid serial model"),
        _required(Instant, "seen_from"),
        _optional(Instant, "seen_until closed_at"),
        _optional(Text, "gpu_id driver vbios"),
    )
    _index("gpu_placements_by_node", "gpu_placements", "node cluster")
    _index("gpu_placements_by_serial", "gpu_placements", "serial")
    _index("gpu_placements_by_uuid", "gpu_placements", "uuid seen_from")
    _table(
        "metric_history",
        "cluster subject shard start_ms",
        _required(Text, "cluster subject"),
        _required(Integer, "shard"),
        _required(BigInteger, "start_ms"),
        _required(Instant, "stored_at"),
        _required(LargeBinary, "packed"),
    )
    _index("metric_history_by_storing", "metric_history", "stored_at")
    _index("metric_history_by_time", "metric_history", "cluster start_ms")


def _create_incidents() -> None:
    _table(
        "incidents",
        "id",
        _required(Text, "id cluster kind subject severity"),
        _optional(Text, "namespace workload team"),
        _required(Instant, "started_at opened_at"),
        _optional(Instant, "resolved_at"),
        _optional(Text, "caused_by"),
        _required(Text, "summary action"),
        _required(Usd, "wasted_usd"),
        _required(Json, "state"),
        _required(Text, "blame", default="unknown"),
        _required(Integer, "revision", default="0"),
        _optional(Text, "handled"),
        _required(Integer, "extra_revisions", default="0"),
        _optional(Text, "hidden_state"),
        _optional(Instant, "alerted_at"),
        _optional(Text, "resolution"),
        _optional(Instant, "closed_at"),
    )
    _index("incidents_by_cause", "incidents", "caused_by", "caused_by IS NOT NULL")
    _index("incidents_by_closing", "incidents", "closed_at")
    _index("incidents_by_cluster", "incidents", "cluster opened_at")
    _index("incidents_by_end", "incidents", "resolved_at")
    _index("incidents_by_kind", "incidents", "kind opened_at")
    _index("incidents_by_team", "incidents", "team opened_at")
    _index("incidents_by_time", "incidents", "opened_at")
    _index("incidents_by_workload", "incidents", "workload opened_at")
    _index("incidents_hidden", "incidents", "cluster", "hidden_state IS NOT NULL")
    _index("incidents_one_open", "incidents", "cluster kind subject", "resolved_at IS NULL", unique=True)
    _table(
        "incident_gpus",
        "incident_id number",
        _required(Text, "incident_id"),
        _required(Integer, "number"),
        _required(Text, "cluster node"),
        _optional(Integer, "gpu_index"),
        _optional(Text, "pci named_uuid uuid placement"),
        _optional(Instant, "opened_at"),
        _optional(Text, "blame"),
        _optional(Boolean, "adds_up"),
    )
    _index("incident_gpus_by_blame", "incident_gpus", "blame opened_at")
    _index("incident_gpus_by_node", "incident_gpus", "node cluster")
    _index("incident_gpus_by_placement", "incident_gpus", "placement")
    _index("incident_gpus_by_uuid", "incident_gpus", "uuid")
    _table(
        "outbox",
        "id",
        _required(Serial, "id"),
        _required(Text, "incident_id"),
        _required(Integer, "revision"),
        _required(Text, "event"),
        _optional(Boolean, "announced"),
        _optional(Instant, "happened_at changed_at"),
        _optional(Text, "handled"),
        [UniqueConstraint("incident_id", "revision", name="outbox_incident_id_revision_key")],
    )
    _index("outbox_by_people", "outbox", "changed_at", "handled IS NOT NULL")
    _index("outbox_by_time", "outbox", "changed_at")
    _index("outbox_unrouted", "outbox", "id", "announced IS NULL")


def _create_alerts() -> None:
    _table(
        "channels",
        "name",
        _required(Text, "name"),
        _required(Instant, "not_before digest_at"),
        _optional(Instant, "sent_at failing_since"),
        _required(Boolean, "refused"),
        _optional(Text, "last_error"),
        _optional(Instant, "missing_since"),
    )
    _table(
        "conversations",
        "key channel",
        _required(Text, "key channel state"),
        _required(Integer, "told_revision seen_revision"),
        _required(Instant, "told_at"),
        _optional(Instant, "ended_at"),
        _optional(Text, "members memo"),
    )
    _index("conversations_by_end", "conversations", "channel ended_at")
    _table(
        "deliveries",
        "id",
        _required(Serial, "id"),
        _required(Text, "channel key reason"),
        _optional(Text, "severity"),
        _optional(Integer, "revision"),
        _optional(Text, "body bundle"),
        _required(Text, "state"),
        _required(Integer, "attempts"),
        _required(Instant, "created_at happened_at not_before"),
        _optional(Instant, "leased_until"),
        _optional(Text, "last_error"),
    )
    _index("deliveries_by_key", "deliveries", "key channel id")
    _index("deliveries_by_time", "deliveries", "created_at")
    _index("deliveries_pending", "deliveries", "channel attempts id", "state = 'pending'")
    _table(
        "silences",
        "id",
        _required(Serial, "id"),
        _required(Json, "matcher"),
        _required(Instant, "starts_at ends_at"),
        _required(Text, "reason created_by"),
        _required(Instant, "created_at"),
        _optional(Text, "ended_by"),
    )


def _priced_time() -> list[SchemaItem]:
    return [*_required(Usd, "usd_per_hour"), *_required(Boolean, "priced"), *_required(BigInteger, "gpu_ms")]


def _billing(owners: str = "") -> list[SchemaItem]:
    return [
        *_required(Text, f"{owners} pool project capacity for_month", default=""),
        *_required(Text, "currency", default="USD"),
        *_optional(BigInteger, "energy_mj used_us"),
    ]


def _create_ledger() -> None:
    _table(
        "ledger",
        "hour cluster key",
        _required(Instant, "hour"),
        _required(Text, "cluster key model namespace workload team state"),
        _priced_time(),
        _billing("user_name cost_centre"),
        _required(Integer, "minute", default="0"),
        _required(Integer, "minutes", default="60"),
        _required(Text, "adjustment", default=""),
        _optional(Instant, "for_start"),
        _optional(Integer, "for_minutes"),
    )
    _index("ledger_posted_later", "ledger", "for_start", "for_start IS NOT NULL")
    _table(
        "ledger_days",
        "day cluster key",
        _required(Date, "day"),
        _required(Text, "cluster key model namespace workload team state"),
        _priced_time(),
        _billing("user_name cost_centre"),
    )
    _index("ledger_days_by_workload", "ledger_days", "workload day")
    _table(
        "ledger_months",
        "month cluster key",
        _required(Date, "month"),
        _required(Text, "cluster key model namespace team state"),
        _priced_time(),
        _required(Instant, "stored_at"),
        _billing("user_name cost_centre"),
    )
    _table(
        "ledger_pools",
        "hour cluster key",
        _required(Instant, "hour"),
        _required(Text, "cluster key model state"),
        _priced_time(),
        _billing(),
        _required(Integer, "minute", default="0"),
        _required(Integer, "minutes", default="60"),
    )
    _table(
        "ledger_cursors", "cluster node", _required(Text, "cluster node"), _required(Instant, "booked_until")
    )
    _table(
        "pool_changes",
        "cluster node changed_at",
        _required(Text, "cluster node"),
        _required(Instant, "changed_at stored_at"),
        _required(Json, "holdings"),
    )
    _table(
        "settlements",
        "month",
        _required(Text, "month timezone unallocated currency closed_by note"),
        _required(Instant, "starts_at ends_at closed_at"),
        _required(Usd, "total"),
    )
    _table(
        "settled_lines",
        "month cluster key",
        _required(Text, "month cluster key model namespace workload team state"),
        _priced_time(),
        _billing("user_name cost_centre"),
    )
    _table(
        "adjustments",
        "id for_month posted_month currency",
        _required(Text, "id for_month posted_month currency kind made_by reason"),
        _required(BigInteger, "gpu_ms"),
        _required(Usd, "amount"),
        _required(Instant, "made_at"),
    )


def _create_audit_logs() -> None:
    _table(
        "reclaim_log",
        "id",
        _required(Serial, "id"),
        _required(Text, "cluster action_id"),
        _required(Instant, "at"),
        _required(Text, "step account summary"),
        _required(Json, "action"),
    )
    _index("reclaim_log_by_action", "reclaim_log", "cluster action_id id")
    _index("reclaim_log_by_time", "reclaim_log", "at")
    _table(
        "action_log",
        "id",
        _required(Serial, "id"),
        _required(Instant, "at"),
        _required(Text, "person cluster pool project action target uid outcome detail"),
    )
    _index("action_log_by_person", "action_log", "person at")
    _index("action_log_by_time", "action_log", "at")
