"""The tables as the newest migration leaves them. A test keeps the two in step."""

from typing import Any

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Date,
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
    # Whether its log keeps the time of day, as a replay's doesn't. Only then does silence mean trouble.
    Column("live", Boolean),
    # When its worker last reached Kafka, and how many records it had yet to read.
    Column("polled_at", Instant),
    Column("lag_records", BigInteger),
    # When it was last claimed or committed to, by the wall clock.
    Column("stored_at", Instant, nullable=False),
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
    Column("blame", Text, nullable=False, server_default="unknown"),
    Column("revision", Integer, nullable=False, server_default="0"),
    Column("handled", Text),
    # The revisions that people made, of which the pipeline knows nothing.
    Column("extra_revisions", Integer, nullable=False, server_default="0"),
    # The pipeline's copy, as JSON, while it still follows an incident that a person has closed.
    Column("hidden_state", Text),
    Column("alerted_at", Instant),
    Column("resolution", Text),
    # When it was last stored as resolved, by the wall clock.
    Column("closed_at", Instant),
    Index("incidents_hidden", "cluster", **_where("hidden_state IS NOT NULL")),
    Index("incidents_one_open", "cluster", "kind", "subject", unique=True, **_where("resolved_at IS NULL")),
    Index("incidents_by_time", "opened_at"),
    Index("incidents_by_cause", "caused_by", **_where("caused_by IS NOT NULL")),
    Index("incidents_by_end", "resolved_at"),
    Index("incidents_by_closing", "closed_at"),
    *(Index(f"incidents_by_{name}", name, "opened_at") for name in ("cluster", "kind", "team", "workload")),
)

# One card's unbroken stay in one slot.
gpu_placements = Table(
    "gpu_placements",
    metadata,
    Column("key", Text, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("gpu_index", Integer),
    Column("pci", Text),
    Column("uuid", Text),
    Column("serial", Text),
    Column("model", Text),
    Column("seen_from", Instant, nullable=False),
    Column("seen_until", Instant),
    # When its end was stored, by the wall clock.
    Column("closed_at", Instant),
    Index("gpu_placements_by_node", "node", "cluster"),
    Index("gpu_placements_by_serial", "serial"),
    Index("gpu_placements_by_uuid", "uuid", "seen_from"),
)

# The GPUs that an incident itself blames, as it names them.
incident_gpus = Table(
    "incident_gpus",
    metadata,
    Column("incident_id", Text, primary_key=True),
    Column("number", Integer, primary_key=True),
    Column("cluster", Text, nullable=False),
    Column("node", Text, nullable=False),
    Column("gpu_index", Integer),
    Column("pci", Text),
    Column("named_uuid", Text),
    # The card that those names turn out to mean.
    Column("uuid", Text),
    Column("placement", Text),
    # Repeated from the incident, so that a question about all cards reads none of those wide rows.
    Column("opened_at", Instant),
    Column("blame", Text),
    Column("adds_up", Boolean),
    Index("incident_gpus_by_blame", "blame", "opened_at"),
    Index("incident_gpus_by_node", "node", "cluster"),
    Index("incident_gpus_by_placement", "placement"),
    Index("incident_gpus_by_uuid", "uuid"),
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


def _booking(owners: str) -> list[Column[Any]]:
    return [
        Column("cluster", Text, primary_key=True),
        # A digest of the columns from `model` to `priced`: a new price or team starts a new row.
        Column("key", Text, primary_key=True),
        *(Column(name, Text, nullable=False) for name in ("model", *owners.split(), "state")),
        Column("usd_per_hour", Usd, nullable=False),
        Column("priced", Boolean, nullable=False),
        Column("gpu_ms", BigInteger, nullable=False),
    ]


ledger = Table(
    "ledger", metadata, Column("hour", Instant, primary_key=True), *_booking("namespace workload team")
)

# These two are sums of `ledger`, in UTC. Whatever writes to it must write to them in the same transaction.
ledger_days = Table(
    "ledger_days",
    metadata,
    Column("day", Date, primary_key=True),
    *_booking("namespace workload team"),
    Index("ledger_days_by_workload", "workload", "day"),
)

ledger_months = Table(
    "ledger_months",
    metadata,
    Column("month", Date, primary_key=True),
    *_booking("namespace team"),
    # When it was last added to, by the wall clock.
    Column("stored_at", Instant, nullable=False),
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
    Column("stored_at", Instant),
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
    # By the wall clock, which for a replay is when it was stored.
    Column("happened_at", Instant),
    # The event's own time, and what a person did if that is what made this revision.
    Column("changed_at", Instant),
    Column("handled", Text),
    UniqueConstraint("incident_id", "revision"),
    Index("outbox_by_time", "changed_at"),
    Index("outbox_by_people", "changed_at", **_where("handled IS NOT NULL")),
    Index("outbox_unrouted", "id", **_where("announced IS NULL")),
)

deliveries = Table(
    "deliveries",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("channel", Text, nullable=False),
    # An incident's or a summary's id. A channel gets the deliveries of one key in order.
    Column("key", Text, nullable=False),
    Column("reason", Text, nullable=False),
    Column("severity", Text),
    # Null for a summary. With no `body`, the outbox's row of this revision is sent.
    Column("revision", Integer),
    Column("body", Text),
    # What it is held back with, to go out as one message.
    Column("bundle", Text),
    Column("state", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("created_at", Instant, nullable=False),
    Column("happened_at", Instant, nullable=False),
    Column("not_before", Instant, nullable=False),
    Column("leased_until", Instant),
    Column("last_error", Text),
    Index("deliveries_pending", "channel", "attempts", "id", **_where("state = 'pending'")),
    Index("deliveries_by_key", "key", "channel", "id"),
    Index("deliveries_by_time", "created_at"),
)

# What one channel knows of one incident or summary.
conversations = Table(
    "conversations",
    metadata,
    Column("key", Text, primary_key=True),
    Column("channel", Text, primary_key=True),
    Column("state", Text, nullable=False),
    # The last revision that was news, and the last that was weighed as such.
    Column("told_revision", Integer, nullable=False),
    Column("seen_revision", Integer, nullable=False),
    Column("told_at", Instant, nullable=False),
    Column("ended_at", Instant),
    # The ids of a summary's incidents, with spaces between.
    Column("members", Text),
    # JSON that the channel keeps for its next message, such as the id of a Slack thread.
    Column("memo", Text),
    Index("conversations_by_end", "channel", "ended_at"),
)

channels = Table(
    "channels",
    metadata,
    Column("name", Text, primary_key=True),
    Column("not_before", Instant, nullable=False),
    Column("digest_at", Instant, nullable=False),
    Column("sent_at", Instant),
    Column("failing_since", Instant),
    Column("refused", Boolean, nullable=False),
    Column("last_error", Text),
    # Since when the senders' settings have lacked it.
    Column("missing_since", Instant),
)

silences = Table(
    "silences",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("matcher", Json, nullable=False),
    Column("starts_at", Instant, nullable=False),
    Column("ends_at", Instant, nullable=False),
    Column("reason", Text, nullable=False),
    Column("created_by", Text, nullable=False),
    Column("created_at", Instant, nullable=False),
    Column("ended_by", Text),
)
