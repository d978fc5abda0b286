"""What `reclaim` may take, and how fast."""

from typing import Annotated

from msgspec import Meta, Struct

DAY_S = 86_400


class ReclaimSettings(Struct, frozen=True):
    account: str = "system:serviceaccount:warpvane:warpvane-reclaim"
    # Long enough for an autoscaler to have brought a node, if it can.
    waited_s: Annotated[int, Meta(ge=0, le=DAY_S)] = 300
    idle_s: Annotated[int, Meta(ge=600, le=30 * DAY_S)] = 1_800
    below_pct: Annotated[int, Meta(ge=0, le=50)] = 20
    # A service is quiet between requests by design, and its last replica may be all that is left of it.
    inference: bool = False
    warning_s: Annotated[int, Meta(ge=60, le=DAY_S)] = 900
    # No longer than the shortest retention of the audit log, from which it is worked out.
    cooldown_s: Annotated[int, Meta(ge=60, le=DAY_S)] = 3_600
    pods_per_hour: Annotated[int, Meta(ge=0, le=1_000)] = 10
    fresh_s: Annotated[int, Meta(ge=30, le=600)] = 180
    cordon: bool = False
    cordons_per_hour: Annotated[int, Meta(ge=0, le=1_000)] = 2
    cordoned_pct: Annotated[int, Meta(ge=0, le=50)] = 5
