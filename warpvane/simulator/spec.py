"""What to simulate."""

from msgspec import Struct

from schemas.clock import HOUR_MS, MAX_TIME_MS
from schemas.errors import UserError
from schemas.text import digest
from warpvane.simulator.hardware import KITS_BY_VENDOR

MAX_GPUS = 200_000
MAX_HOURS = 24 * 366
# A Wednesday's first moment, so that a long fleet has working days behind it before its first weekend.
DEFAULT_START_MS = 1_767_744_000_000


class FleetSpec(Struct, frozen=True, kw_only=True):
    """The same seed gives the same events at every interval; only the sampling differs."""

    seed: int = 1
    gpus: int = 256
    hours: float = 4
    interval_s: int = 10
    # At most: a fault needs room, time, and a fleet in which it can be seen.
    faults: int = 16
    # Empty means every kind.
    kinds: tuple[str, ...] = ()
    kubernetes: bool = True
    classes: bool = False
    start_ms: int = DEFAULT_START_MS
    vendor: str = "nvidia"

    @property
    def name(self) -> str:
        """What each collector's run id begins with. It differs if anything in the spec does."""
        # The default vendor is left out, so that a seed's bytes stay the same from one release to the next.
        described = repr(self).replace(", vendor='nvidia'", "")
        return f"simulation-{digest(described)[:8]}"

    def __post_init__(self) -> None:
        if not 1 <= self.gpus <= MAX_GPUS:
            raise UserError(f"a simulated fleet has from 1 to {MAX_GPUS:,} GPUs")
        if not 0 < self.hours <= MAX_HOURS:
            raise UserError(f"a simulation lasts more than 0 and at most {MAX_HOURS:,} hours")
        if not 1 <= self.interval_s <= 60:
            raise UserError("the simulated interval is from 1 to 60 seconds")
        if self.vendor not in KITS_BY_VENDOR:
            raise UserError(f"the simulated vendor is one of {', '.join(KITS_BY_VENDOR)}")
        if self.seed < 0 or self.faults < 0:
            raise UserError("the seed and the number of faults can't be negative")
        if not 0 <= self.start_ms <= MAX_TIME_MS - self.hours * HOUR_MS:
            raise UserError("a simulation must lie between 1970 and 2200")
