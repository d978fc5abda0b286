"""Which fleets are run."""

from typing import NamedTuple

from warpvane.simulator.faults.catalog import HISTORY_KINDS
from warpvane.simulator.spec import FleetSpec

# Seeds from here on are for reporting. Nothing may be tuned on them.
HELD_OUT_FROM = 5000

SHAPES = {
    "wide": FleetSpec(gpus=400, hours=4, faults=36),
    # From a Wednesday to the next Monday night.
    "long": FleetSpec(gpus=384, hours=144, faults=48, kinds=HISTORY_KINDS),
    # Just long enough for every kind that needs history.
    "brief": FleetSpec(gpus=96, hours=70, faults=16, kinds=HISTORY_KINDS),
}
REAL = "real"


class Fleet(NamedTuple):
    """A shape or `REAL`, with a seed and an interval. Its text is what `--fleet` takes."""

    shape: str
    seed: int
    interval_s: int

    def __str__(self) -> str:
        return f"{self.shape}:{self.seed}:{self.interval_s}"


# How many seeds, by shape and interval.
PRESETS = {
    "quick": {("wide", 30): 3, ("wide", 10): 1},
    "history": {("brief", 30): 1},
    # The slowest first, so that the processes finish together.
    "full": {
        ("long", 30): 1,
        ("brief", 10): 1,
        ("wide", 1): 3,
        ("wide", 10): 8,
        ("wide", 30): 12,
        (REAL, 1): 1,
        (REAL, 10): 1,
        (REAL, 30): 1,
    },
    "real": {},
}
# These begin with the real recordings and the bug reports.
PRESETS_WITH_REAL_SET = ("full", "real")


def preset_fleets(preset: str, held_out: bool) -> list[Fleet]:
    """No two fleets have the same seed, so that no fault is counted twice."""
    cells = [cell for cell, seeds in PRESETS[preset].items() for _ in range(seeds)]
    first = HELD_OUT_FROM if held_out else 1
    return [Fleet(shape, seed, interval_s) for seed, (shape, interval_s) in enumerate(cells, first)]
