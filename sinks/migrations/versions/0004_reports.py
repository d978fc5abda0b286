"""What reports filter on, as indexed columns, and the ledger's sums by day and by month."""

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa
from alembic import op

from schemas.text import digest
from sinks.column_types import Instant, Usd

revision = "0004"
down_revision = "0003"

_FILL = {
    "postgresql": [
        """
        UPDATE incidents
        SET resolution = state ->> 'resolution', alerted_at = CAST(state ->> 'alerted_at' AS timestamptz)
        """,
        """
        UPDATE outbox SET (changed_at, handled) = (
            SELECT CAST(e ->> 'time' AS timestamptz),
                CASE WHEN e ->> 'time' = e #>> '{data,handling,at}' THEN e #>> '{data,handling,action}' END
            FROM CAST(event AS jsonb) AS e
        )
        """,
    ],
    "sqlite": [
        """
        UPDATE incidents SET resolution = json_extract(state, '$.resolution'),
            alerted_at = strftime('%Y-%m-%d %H:%M:%f000', json_extract(state, '$.alerted_at'))
        """,
        """
        UPDATE outbox SET changed_at = strftime('%Y-%m-%d %H:%M:%f000', json_extract(event, '$.time')),
            handled = CASE WHEN json_extract(event, '$.time') = json_extract(event, '$.data.handling.at')
                THEN json_extract(event, '$.data.handling.action') END
        """,
    ],
}
_DAY = {"postgresql": "CAST(hour AT TIME ZONE 'UTC' AS date)", "sqlite": "date(hour)"}
_MONTH = {
    "postgresql": "CAST(date_trunc('month', CAST(day AS timestamp)) AS date)",
    "sqlite": "date(day, 'start of month')",
}


def _where(condition: str) -> dict[str, Any]:
    return {"postgresql_where": sa.text(condition), "sqlite_where": sa.text(condition)}


def upgrade() -> None:
    dialect = op.get_bind().dialect.name
    op.add_column("incidents", sa.Column("alerted_at", Instant))
    op.add_column("incidents", sa.Column("resolution", sa.Text))
    op.add_column("outbox", sa.Column("changed_at", Instant))
    op.add_column("outbox", sa.Column("handled", sa.Text))
    for statement in _FILL[dialect]:
        op.get_bind().exec_driver_sql(statement)
    op.create_index("incidents_by_end", "incidents", ["resolved_at"])
    for name in ("cluster", "kind", "team", "workload"):
        op.create_index(f"incidents_by_{name}", "incidents", [name, "opened_at"])
    op.create_index("incidents_of_hardware", "incidents", ["opened_at"], **_where("blame = 'hardware'"))
    op.create_index("outbox_by_time", "outbox", ["changed_at"])
    op.create_index("outbox_by_people", "outbox", ["changed_at"], **_where("handled IS NOT NULL"))
    _sum_by_day(dialect)
    _sum_by_month(dialect)


def _create_sums(name: str, period: str, owners: str, *more: sa.Column[Any]) -> sa.Table:
    return op.create_table(
        name,
        sa.Column(period, sa.Date),
        sa.Column("cluster", sa.Text),
        sa.Column("key", sa.Text),
        *(sa.Column(column, sa.Text, nullable=False) for column in owners.split()),
        sa.Column("usd_per_hour", Usd, nullable=False),
        sa.Column("priced", sa.Boolean, nullable=False),
        sa.Column("gpu_ms", sa.BigInteger, nullable=False),
        *more,
        sa.PrimaryKeyConstraint(period, "cluster", "key", name=f"{name}_pkey"),
    )


def _sum_by_day(dialect: str) -> None:
    _create_sums("ledger_days", "day", "model namespace workload team state")
    same = "cluster, key, model, namespace, workload, team, state, usd_per_hour, priced"
    op.execute(
        f"INSERT INTO ledger_days (day, {same}, gpu_ms) "
        f"SELECT {_DAY[dialect]}, {same}, SUM(gpu_ms) FROM ledger GROUP BY 1, {same} ORDER BY 1"
    )
    op.create_index("ledger_days_by_workload", "ledger_days", ["workload", "day"])


def _sum_by_month(dialect: str) -> None:
    stored_at = sa.Column("stored_at", Instant, nullable=False)
    months = _create_sums("ledger_months", "month", "model namespace team state", stored_at)
    same = "cluster, model, namespace, team, state, usd_per_hour, priced"
    sums = sa.text(
        f"SELECT {_MONTH[dialect]} AS month, {same}, SUM(gpu_ms) AS gpu_ms "
        f"FROM ledger_days GROUP BY 1, {same}"
    ).columns(month=sa.Date, usd_per_hour=Usd, priced=sa.Boolean)
    now = datetime.now(UTC)
    rows = [
        row._asdict()
        | {
            "key": digest(
                row.model, row.namespace, "", row.team, row.state, str(row.usd_per_hour), row.priced
            ),
            "gpu_ms": int(row.gpu_ms),
            "stored_at": now,
        }
        for row in op.get_bind().execute(sums)
    ]
    op.bulk_insert(months, rows)
