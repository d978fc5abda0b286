"""A window detector's result for each GPU (`Verdicts`), and its input for describing an incident (`Case`)."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Floats, Ints
from detectors.arrays.period_sums import Figures, PeriodSums
from detectors.cluster import NodeNotes
from detectors.findings import Explanation
from detectors.window import Window
from schemas.incidents import GpuRef, Resolution, Severity, name_gpus
from schemas.vendors import Vendor

# A verdict above CLEAR is a suspicion, and says how severe an incident it could become.
UNKNOWN, CLEAR = -1, 0
INFO, WARNING, CRITICAL = (severity.rank for severity in Severity)
# A clear weight with which one clear window starts the wait anew.
RESTARTS_WAIT = 1e9
# One period does for GPUs whose troubles began within this time, or this share of the period.
_SAME_START_S, _SAME_START_SHARE = 60, 0.05


class PendingPolicy(NamedTuple):
    """How long each GPU's suspicion must last to become an incident, and to be dropped again."""

    hold_s: Floats
    clear_s: Floats
    # Each clear second cancels this many suspect ones, so a fault may flicker but noise can't add up.
    clear_weight: float = 2.0
    # The time after which a suspect GPU is noted as `info` before its pending period is over.
    info_s: Floats | None = None
    # One bad sample must not turn a warning into a page.
    critical_after_s: float = 90
    # Where healthy work often looks suspect for a moment, so the period needs samples as well as time.
    needs_samples: Bools | bool = False


@dataclass(frozen=True)
class Case:
    """The firing GPUs of one run, node or pool, and what is needed to describe their incident."""

    slots: Ints
    # All the subject's GPUs, firing or not, by slot.
    members: dict[int, GpuRef]
    # GPUs that the run gave back as the trouble began.
    released: dict[int, GpuRef]
    job: str
    # Of every GPU, by slot.
    each_suspected_s: Floats
    each_lasted_s: Floats
    sums: PeriodSums
    notes: NodeNotes
    vendor: Vendor

    @property
    def suspected_s(self) -> float:
        """The time spent under suspicion, which leaves out every pause in the trouble."""
        return float(self.each_suspected_s[self.slots].max())

    @property
    def lasted_s(self) -> float:
        """The time on the clock since the first of these GPUs became suspect."""
        return float(self.each_lasted_s[self.slots].max())

    def mean(self, name: str, slots: Ints | int | None = None) -> float:
        """One of `Verdicts.figures` since each GPU became suspect; NaN where none of them had it."""
        chosen = np.atleast_1d(self.slots if slots is None else slots)
        return self.sums.mean(name, chosen[self.each_suspected_s[chosen] > 0])

    def means(self, name: str) -> Floats:
        """Each GPU's own mean, by slot."""
        return self.sums.means(name)

    def distances(self, values: Floats, slot: int) -> Floats:
        """How far each of the firing GPUs is from `slot`."""
        apart: Floats = np.abs(values[self.slots] - values[slot])
        return apart

    def split(self, slot: int, alike: Bools | bool = True) -> tuple["Case", Ints]:
        """The GPUs that are `alike` and as long in trouble as `slot`, to share a sentence; and the rest.

        `alike` has a cell for each of `slots`, or many incidents would each go through the whole cluster.
        """
        if len(self.slots) == 1:
            return self, NO_GPUS
        within_s = max(_SAME_START_S, _SAME_START_SHARE * self.each_lasted_s[slot])
        same = ((self.distances(self.each_lasted_s, slot) <= within_s) & alike) | (self.slots == slot)
        return replace(self, slots=self.slots[same]), self.slots[~same]

    def also(self, state: str, others: Ints) -> str:
        """The end of a sentence, for the GPUs that `split` left out of it."""
        return f"; also {state}: {name_gpus(self.refs(others))}" if len(others) else ""

    @property
    def gpus(self) -> list[GpuRef]:
        return self.refs(self.slots)

    @property
    def member_slots(self) -> Ints:
        return np.array(list(self.members))

    @property
    def names(self) -> str:
        return name_gpus(self.gpus)

    @property
    def node(self) -> str:
        return self.members[int(self.slots[0])].node

    def refs(self, slots: Ints) -> list[GpuRef]:
        return [self.members.get(slot) or self.released[slot] for slot in slots.tolist()]

    def advise(self, template: str, gpus: Iterable[GpuRef] | None = None) -> str:
        """`Vendor.advise`, by default for all the firing GPUs."""
        return self.vendor.advise(template, self.gpus if gpus is None else gpus)

    def verb(self, singular: str, plural: str) -> str:
        return singular if len(self.slots) == 1 else plural

    def whole_job(self) -> str:
        size = len(self.members)
        return f"{'both' if size == 2 else f'all {size:,}'} GPUs of {self.job}"

    def worst(self, scores: Floats | Ints) -> tuple[int, GpuRef]:
        """`scores` has a cell for each of `slots`."""
        slot = int(self.slots[np.fmax(scores, -np.inf).argmax()])
        return slot, self.members[slot]

    def longest(self) -> tuple[int, GpuRef]:
        """The GPU that has been in trouble for longest."""
        return self.worst(self.each_lasted_s[self.slots])

    def peers_of(self, slot: int, window: Window) -> Ints:
        """The run's GPUs of the same model that are not under suspicion."""
        peers, members = window.placement.peers, self.member_slots
        return np.setdiff1d(members[peers[members] == peers[slot]], self.slots)


NO_GPUS: Ints = np.empty(0, np.intp)


@dataclass(frozen=True)
class Verdicts:
    """One detector's evaluation of one window. Each array has a cell for every GPU slot."""

    # UNKNOWN, CLEAR, or the rank of a severity.
    levels: Ints
    # The seconds that each verdict covers.
    covered_s: Floats
    policy: PendingPolicy
    explain: Callable[[Case], Explanation]
    # How many GPUs' work each verdict says is being lost.
    losing_gpus: Floats | None = None
    # The GPUs that are clear only because the change has become their baseline.
    adopted: Bools | None = None
    # A number for each GPU's cause. A new cause is reported once it has lasted the pending period.
    causes: Ints | None = None
    # This window's value of each figure that `Case.mean` is to give, for every GPU. After a cold start, a
    # mean goes on from the incident's fact of the same name, so that fact must be the mean too.
    figures: Figures = field(default_factory=dict)
    # The GPUs that are clear only because nothing is expected of them any more.
    unwatched: Bools | None = None

    def resolution(self, slots: list[int]) -> Resolution:
        """How the incident of these GPUs ends, now that they are clear."""
        if self.unwatched is not None and self.unwatched[slots].any():
            return "unwatched"
        return "new_normal" if self.adopted is not None and self.adopted[slots].any() else "recovered"


def verdict_levels(suspect: Bools, severity: Ints | int, clear: Bools) -> Ints:
    """Suspicion outranks clearance, and a GPU with neither is unknown."""
    return np.where(suspect, severity, np.where(clear, CLEAR, UNKNOWN))
