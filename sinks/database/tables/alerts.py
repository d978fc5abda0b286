"""The tables of alerting: the outbox, deliveries, the notification log, channels and silences."""

from sqlalchemy import (
    Boolean,
    Column,
    Index,
    Integer,
    Table,
    Text,
    UniqueConstraint,
)

from sinks.database.column_types import Instant, Json, Serial
from sinks.database.tables.base import metadata, where

outbox = Table(
    "outbox",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("incident_id", Text, nullable=False),
    Column("revision", Integer, nullable=False),
    # The exact bytes to send, so that every try sends the same.
    Column("event", Text, nullable=False),
    # Null until `notify` has decided whether people should be notified of it.
    Column("announced", Boolean),
    # By the wall clock, which for a replay is when it was stored.
    Column("happened_at", Instant),
    # The event's own time, and what a person did if that is what made this revision.
    Column("changed_at", Instant),
    Column("handled", Text),
    UniqueConstraint("incident_id", "revision"),
    Index("outbox_by_time", "changed_at"),
    Index("outbox_by_people", "changed_at", **where("handled IS NOT NULL")),
    Index("outbox_unrouted", "id", **where("announced IS NULL")),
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
    # The group that it is held back in, to go out as one message.
    Column("bundle", Text),
    Column("state", Text, nullable=False),
    Column("attempts", Integer, nullable=False),
    Column("created_at", Instant, nullable=False),
    Column("happened_at", Instant, nullable=False),
    Column("not_before", Instant, nullable=False),
    Column("leased_until", Instant),
    Column("last_error", Text),
    Index("deliveries_pending", "channel", "attempts", "id", **where("state = 'pending'")),
    Index("deliveries_by_key", "key", "channel", "id"),
    Index("deliveries_by_time", "created_at"),
)

# What one channel has been sent about one incident or summary. `told` means notified.
notification_log = Table(
    "conversations",
    metadata,
    Column("key", Text, primary_key=True),
    Column("channel", Text, primary_key=True),
    Column("state", Text, nullable=False),
    # The last revision that was worth a notification, and the last that was considered for one.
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
    # When it was last sent the weekly report, or began to wait for its first.
    Column("report_at", Instant),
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
