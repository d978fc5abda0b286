"""The worker's settings, apart from the worker so that reading them loads no Kafka client."""

from typing import Annotated

from msgspec import Meta, Struct


class WorkerSettings(Struct, frozen=True):
    group_id: Annotated[str, Meta(min_length=1)] = "warpvane-process"
    """The consumer group."""
    session_timeout_s: Annotated[int, Meta(ge=3, le=300)] = 10
    """How long a dead worker keeps its clusters, and a dead `team-totals` its partitions."""
    discover_every_s: Annotated[int, Meta(ge=1, le=3600)] = 5
    """How soon a new cluster is noticed."""
    commit_every_s: Annotated[int, Meta(ge=1, le=300)] = 5
    """How often the offset is stored when there is nothing else to write."""
    snapshot_every_s: Annotated[int, Meta(ge=1, le=86_400)] = 900
    """The most that a new owner has to replay. A multiple of 300 saves writing the ledger once more."""
