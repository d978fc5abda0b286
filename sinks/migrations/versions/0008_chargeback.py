"""Pools, users, cost centres, currency and energy in the ledger; closed months and adjustments."""

from typing import Any

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant, Json, Usd

revision = "0008"
down_revision = "0007"


def _required(kind: Any, names: str, default: str | None = None) -> list[sa.Column[Any]]:
    return [sa.Column(name, kind, nullable=False, server_default=default) for name in names.split()]


def _new_in_booking(owners: str) -> list[sa.Column[Any]]:
    return [
        *_required(sa.Text, f"{owners} pool project capacity for_month", ""),
        *_required(sa.Text, "currency", "USD"),
        sa.Column("energy_mj", sa.BigInteger),
        sa.Column("used_us", sa.BigInteger),
    ]


def _booking(owners: str, new_owners: str) -> list[sa.Column[Any]]:
    return [
        *_required(sa.Text, f"cluster key model {owners} state"),
        *_required(Usd, "usd_per_hour"),
        *_required(sa.Boolean, "priced"),
        *_required(sa.BigInteger, "gpu_ms"),
        *_new_in_booking(new_owners),
    ]


def _part_of_hour() -> list[sa.Column[Any]]:
    return [*_required(sa.Integer, "minute", "0"), *_required(sa.Integer, "minutes", "60")]


def _create(name: str, key: str, *columns: sa.Column[Any]) -> None:
    op.create_table(name, *columns, sa.PrimaryKeyConstraint(*key.split(), name=f"{name}_pkey"))


def upgrade() -> None:
    # An older worker would leave `ledger_pools` short and write into closed months. It can no longer claim.
    op.execute("UPDATE clusters SET epoch = epoch + 1")
    op.add_column("clusters", sa.Column("own_settings", sa.Text))
    op.execute("UPDATE clusters SET own_settings = ''")
    with op.batch_alter_table("clusters") as clusters:
        clusters.alter_column("own_settings", existing_type=sa.Text, nullable=False)

    for table in ("ledger", "ledger_days", "ledger_months"):
        for column in _new_in_booking("user_name cost_centre"):
            op.add_column(table, column)
    posted = sa.Column("for_start", Instant), sa.Column("for_minutes", sa.Integer)
    for column in (*_part_of_hour(), *_required(sa.Text, "adjustment", ""), *posted):
        op.add_column("ledger", column)
    later = sa.text("for_start IS NOT NULL")
    op.create_index(
        "ledger_posted_later", "ledger", ["for_start"], postgresql_where=later, sqlite_where=later
    )

    _create(
        "ledger_pools", "hour cluster key", *_required(Instant, "hour"), *_booking("", ""), *_part_of_hour()
    )
    same = "hour, cluster, model, state, usd_per_hour, priced"
    op.execute(
        f"INSERT INTO ledger_pools ({same}, key, gpu_ms) "
        f"SELECT {same}, MIN(key), SUM(gpu_ms) FROM ledger GROUP BY {same}"
    )
    _create(
        "pool_changes",
        "cluster node changed_at",
        *_required(sa.Text, "cluster node"),
        *_required(Instant, "changed_at stored_at"),
        *_required(Json, "holdings"),
    )
    _create(
        "settlements",
        "month",
        *_required(sa.Text, "month timezone unallocated currency closed_by note"),
        *_required(Instant, "starts_at ends_at closed_at"),
        *_required(Usd, "total"),
    )
    lines = _booking("namespace workload team", "user_name cost_centre")
    _create("settled_lines", "month cluster key", *_required(sa.Text, "month"), *lines)
    _create(
        "adjustments",
        "id for_month posted_month currency",
        *_required(sa.Text, "id for_month posted_month currency kind made_by reason"),
        *_required(sa.BigInteger, "gpu_ms"),
        *_required(Usd, "amount"),
        *_required(Instant, "made_at"),
    )
