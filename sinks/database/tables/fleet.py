"""The tables of clusters, their state and history, and their incidents."""

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Index,
    Integer,
    LargeBinary,
    Table,
    Text,
)

from sinks.database.column_types import Instant, Json, Serial, Usd
from sinks.database.tables.base import metadata, where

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
    # Whether its log is in real time, as a replay's isn't. Only then does silence mean trouble.
    Column("live", Boolean),
    # When its worker last reached Kafka, and how many records it had yet to read.
    Column("polled_at", Instant),
    Column("lag_records", BigInteger),
    # When it was last claimed or committed to, by the wall clock.
    Column("stored_at", Instant, nullable=False),
    # The billing settings that its worker doesn't leave at their defaults, with spaces between.
    Column("own_settings", Text, nullable=False),
)

# A worker holds this row while it writes the ledger, so that its row in `clusters` stays free for alerts.
account_fences = Table(
    "account_fences",
    metadata,
    Column("cluster", Text, primary_key=True),
    # How many times the present owner has written them.
    Column("commits", BigInteger, nullable=False),
)

snapshots = Table(
    "snapshots",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("next_offset", BigInteger, nullable=False),
    Column("arrays", LargeBinary, nullable=False),
)

# A new cluster whose past is yet to be read from Prometheus. Its row goes when that is done.
backfills = Table(
    "backfills",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("days", Integer, nullable=False),
    # From the first stretch on: where the past ends, how far it is stored, and the pipeline's state there.
    Column("until_ms", BigInteger),
    Column("reached_ms", BigInteger),
    Column("state", LargeBinary),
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
    # When the pipeline resolved it as `recovered`.
    Column("recovered_at", Instant),
    # The pipeline's last copy, however it ended, if a person has closed the incident too.
    Column("recovered_state", Text),
    # The lesson that keeps it quiet.
    Column("quieted_by", BigInteger),
    Index("incidents_quieted", "quieted_by", **where("quieted_by IS NOT NULL")),
    Index("incidents_recovered", "cluster", "recovered_at", **where("recovered_at IS NOT NULL")),
    Index("incidents_hidden", "cluster", **where("hidden_state IS NOT NULL")),
    Index("incidents_one_open", "cluster", "kind", "subject", unique=True, **where("resolved_at IS NULL")),
    Index("incidents_by_time", "opened_at"),
    Index("incidents_by_cause", "caused_by", **where("caused_by IS NOT NULL")),
    Index("incidents_by_end", "resolved_at"),
    Index("incidents_by_closing", "closed_at"),
    *(Index(f"incidents_by_{name}", name, "opened_at") for name in ("cluster", "kind", "team", "workload")),
)

# Each node, workload, team and user that an incident has named, so that a search by one reads no others.
incident_names = Table(
    "incident_names",
    metadata,
    Column("incident_id", Text, primary_key=True),
    Column("field", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("opened_at", Instant, nullable=False),
    Index("incident_names_by_name", "field", "name", "opened_at", "incident_id"),
)

# One card's unbroken time in one slot.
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
    # As last listed. `gpu_id` is how the node's events name it.
    Column("gpu_id", Text),
    Column("driver", Text),
    Column("vbios", Text),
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


def _usage(name: str) -> Table:
    return Table(
        name,
        metadata,
        Column("cluster", Text, primary_key=True),
        # By the log's clock, and by the wall clock.
        Column("as_of", Instant, nullable=False),
        Column("stored_at", Instant, nullable=False),
        Column("packed", LargeBinary, nullable=False),
    )


fleet_use = _usage("fleet_use")
# A large cluster's newer row, if it has one. It is unlogged: a crash empties it, and a replica can't read it.
fleet_use_latest = _usage("fleet_use_latest")

# Some of a cluster's GPUs or workloads, over an hour or, in the newest hour, over one step.
metric_history = Table(
    "metric_history",
    metadata,
    Column("cluster", Text, primary_key=True),
    Column("subject", Text, primary_key=True),
    Column("shard", Integer, primary_key=True),
    Column("start_ms", BigInteger, primary_key=True),
    Column("stored_at", Instant, nullable=False),
    Column("packed", LargeBinary, nullable=False),
    Index("metric_history_by_time", "cluster", "start_ms"),
    Index("metric_history_by_storing", "stored_at"),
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
