"""What `reclaim` may take, and how fast."""

from typing import Annotated

from msgspec import Meta, Struct

DAY_S = 86_400


class ReclaimSettings(Struct, frozen=True):
    account: str = "system:serviceaccount:warpvane:warpvane-reclaim"
    """The only Kubernetes user that may `--apply`."""
    # Long enough for an autoscaler to have brought a node, if it can.
    waited_s: Annotated[int, Meta(ge=0, le=DAY_S)] = 300
    """How long work waits before room is sought. Allow for your autoscaler."""
    idle_s: Annotated[int, Meta(ge=600, le=30 * DAY_S)] = 1_800
    """How long a victim must have been idle or underused; at least 600."""
    below_pct: Annotated[int, Meta(ge=0, le=50)] = 20
    """The utilisation under which work is underused; 0 takes only what is idle."""
    # A service is quiet between requests by design, and its last replica may be all that is left of it.
    inference: bool = False
    """Whether services may be taken."""
    warning_s: Annotated[int, Meta(ge=60, le=DAY_S)] = 900
    """From the warning's delivery to the eviction or cordon; at least 60."""
    # No longer than the shortest retention of the audit log, from which it is worked out.
    cooldown_s: Annotated[int, Meta(ge=60, le=DAY_S)] = 3_600
    """How long a workload or node is then left alone; up to a day."""
    pods_per_hour: Annotated[int, Meta(ge=0, le=1_000)] = 10
    """The most evictions in any hour, in each cluster."""
    fresh_s: Annotated[int, Meta(ge=30, le=600)] = 180
    """The oldest readings that count."""
    cordon: bool = False
    """Whether to cordon."""
    cordons_per_hour: Annotated[int, Meta(ge=0, le=1_000)] = 2
    """The most cordons in any hour."""
    cordoned_pct: Annotated[int, Meta(ge=0, le=50)] = 5
    """The share of GPU nodes out of service that no cordon may exceed."""
