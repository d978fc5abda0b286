"""People's actions on incidents, silences, and deliveries that stand for more than one revision."""

import sqlalchemy as sa
from alembic import op

from sinks.column_types import Instant, Json, Serial

revision = "0002"
down_revision = "0001"


def _where(condition: str) -> dict[str, sa.TextClause]:
    return {"postgresql_where": sa.text(condition), "sqlite_where": sa.text(condition)}


def _index(name: str, table: str, columns: list[str], condition: str) -> None:
    op.create_index(name, table, columns, **_where(condition))  # type: ignore[arg-type]


def upgrade() -> None:
    op.add_column("clusters", sa.Column("live", sa.Boolean))
    op.add_column("clusters", sa.Column("polled_at", Instant))
    op.add_column("clusters", sa.Column("lag_records", sa.BigInteger))
    op.add_column("outbox", sa.Column("happened_at", Instant))
    _widen_incidents()
    _create_tables()
    _replace_deliveries()


def _widen_incidents() -> None:
    op.add_column("incidents", sa.Column("blame", sa.Text, nullable=False, server_default="unknown"))
    op.add_column("incidents", sa.Column("revision", sa.Integer, nullable=False, server_default="0"))
    op.add_column("incidents", sa.Column("handled", sa.Text))
    op.add_column("incidents", sa.Column("extra_revisions", sa.Integer, nullable=False, server_default="0"))
    op.add_column("incidents", sa.Column("hidden_state", sa.Text))
    _index("incidents_hidden", "incidents", ["cluster"], "hidden_state IS NOT NULL")
    incidents = sa.table("incidents", sa.column("blame"), sa.column("revision"), sa.column("state", Json))
    state = incidents.c.state
    op.execute(
        incidents.update().values(blame=state["blame"].as_string(), revision=state["revision"].as_integer())
    )


def _create_tables() -> None:
    op.create_table(
        "conversations",
        sa.Column("key", sa.Text),
        sa.Column("channel", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("told_revision", sa.Integer, nullable=False),
        sa.Column("seen_revision", sa.Integer, nullable=False),
        sa.Column("told_at", Instant, nullable=False),
        sa.Column("ended_at", Instant),
        sa.Column("members", sa.Text),
        sa.Column("memo", sa.Text),
        sa.PrimaryKeyConstraint("key", "channel", name="conversations_pkey"),
    )
    op.create_index("conversations_by_end", "conversations", ["channel", "ended_at"])
    op.create_table(
        "channels",
        sa.Column("name", sa.Text),
        sa.Column("not_before", Instant, nullable=False),
        sa.Column("digest_at", Instant, nullable=False),
        sa.Column("sent_at", Instant),
        sa.Column("failing_since", Instant),
        sa.Column("refused", sa.Boolean, nullable=False),
        sa.Column("last_error", sa.Text),
        sa.PrimaryKeyConstraint("name", name="channels_pkey"),
    )
    op.create_table(
        "silences",
        sa.Column("id", Serial),
        sa.Column("matcher", Json, nullable=False),
        sa.Column("starts_at", Instant, nullable=False),
        sa.Column("ends_at", Instant, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("created_by", sa.Text, nullable=False),
        sa.Column("created_at", Instant, nullable=False),
        sa.Column("ended_by", sa.Text),
        sa.PrimaryKeyConstraint("id", name="silences_pkey"),
    )


def _replace_deliveries() -> None:
    op.execute("CREATE TABLE old_deliveries AS SELECT * FROM deliveries")
    op.drop_table("deliveries")
    op.create_table(
        "deliveries",
        sa.Column("id", Serial),
        sa.Column("channel", sa.Text, nullable=False),
        sa.Column("key", sa.Text, nullable=False),
        sa.Column("reason", sa.Text, nullable=False),
        sa.Column("severity", sa.Text),
        sa.Column("revision", sa.Integer),
        sa.Column("body", sa.Text),
        sa.Column("bundle", sa.Text),
        sa.Column("state", sa.Text, nullable=False),
        sa.Column("attempts", sa.Integer, nullable=False),
        sa.Column("created_at", Instant, nullable=False),
        sa.Column("happened_at", Instant, nullable=False),
        sa.Column("not_before", Instant, nullable=False),
        sa.Column("leased_until", Instant),
        sa.Column("last_error", sa.Text),
        sa.PrimaryKeyConstraint("id", name="deliveries_pkey"),
    )
    _index("deliveries_pending", "deliveries", ["channel", "attempts", "id"], "state = 'pending'")
    op.create_index("deliveries_by_key", "deliveries", ["key", "channel", "id"])
    op.create_index("deliveries_by_time", "deliveries", ["created_at"])
    op.execute(
        """
        INSERT INTO deliveries (
            channel, key, reason, severity, revision, state, attempts,
            created_at, happened_at, not_before, last_error
        )
        SELECT d.channel, d.incident_id,
            CASE
                WHEN d.channel = 'anomaly-topic' THEN 'event'
                WHEN i.resolved_at IS NOT NULL AND o.revision = i.revision THEN 'resolved'
                WHEN ROW_NUMBER() OVER (PARTITION BY d.channel, d.incident_id ORDER BY o.id) = 1 THEN 'alert'
                ELSE 'update'
            END,
            i.severity, o.revision, d.state, d.attempts,
            d.not_before, d.not_before, d.not_before, d.last_error
        FROM old_deliveries d JOIN outbox o ON o.id = d.outbox_id JOIN incidents i ON i.id = d.incident_id
        ORDER BY o.id
        """
    )
    # So that nobody is told twice of an open incident, and everyone who was told hears of its end.
    op.execute(
        """
        INSERT INTO conversations (key, channel, state, told_revision, seen_revision, told_at, ended_at)
        SELECT key, channel,
            CASE
                WHEN MAX(CASE WHEN state = 'sent' THEN 1 ELSE 0 END) = 1 THEN 'told'
                WHEN MAX(CASE WHEN state = 'pending' THEN 1 ELSE 0 END) = 1 THEN 'waiting'
                ELSE 'refused'
            END,
            MAX(revision), MAX(revision), MAX(created_at),
            MAX(CASE WHEN reason = 'resolved' THEN created_at END)
        FROM deliveries WHERE reason <> 'event' GROUP BY key, channel
        """
    )
    op.drop_table("old_deliveries")
