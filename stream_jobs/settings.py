"""The worker's settings, apart from the worker so that reading them loads no Kafka client."""

from typing import Annotated

from msgspec import Meta, Struct


class WorkerSettings(Struct, frozen=True):
    group_id: Annotated[str, Meta(min_length=1)] = "warpvane-process"
    session_timeout_s: Annotated[int, Meta(ge=3, le=300)] = 15
    # How soon a new cluster's topic is noticed.
    discover_every_s: Annotated[int, Meta(ge=1, le=3600)] = 5
    commit_every_s: Annotated[int, Meta(ge=1, le=300)] = 5
    snapshot_every_s: Annotated[int, Meta(ge=1, le=86_400)] = 900
