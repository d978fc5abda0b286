"""The contract between a detector, which judges, and the lifecycle, which decides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from detectors.baselines import Baselines
from detectors.columns import Bools, Columns, Floats, Ints
from detectors.settings import DetectorSettings
from detectors.window import Window
from schemas.cluster import Problem
from schemas.events import Process
from schemas.incidents import Blame, GpuRef, Incident, Series, Severity, name_gpus

# A verdict above CLEAR is a suspicion, and says how severe an incident it could become.
UNKNOWN, CLEAR = -1, 0
INFO, WARNING, CRITICAL = (severity.rank for severity in Severity)
# A clear weight with which one clear window starts the wait anew.
RESTARTS_WAIT = 1e9


class Tuned:
    """One detector's settings with the overrides applied: each is an array with a cell for every GPU."""

    def __init__(self, choices: Sequence[DetectorSettings], chosen: Ints) -> None:
        self._choices, self._chosen = choices, chosen

    def __getattr__(self, name: str) -> Floats:
        cells: Floats = np.array([getattr(each, name) for each in self._choices], np.float64)[self._chosen]
        setattr(self, name, cells)
        return cells


class HoldPolicy(NamedTuple):
    """How long each GPU's suspicion must last to become an incident, and to be dropped again."""

    hold_s: Floats
    clear_s: Floats
    # Each clear second cancels this many suspect ones, so a fault may flicker but noise can't add up.
    clear_weight: float = 2.0
    # Where it is noted as `info` before its hold is up.
    info_s: Floats | None = None
    # One bad sample must not turn a warning into a page.
    critical_after_s: float = 90
    # Where healthy work often looks suspect for a moment, so that a hold needs samples as well as time.
    needs_samples: Bools | bool = False


class NodeNotes(NamedTuple):
    """What else a node has said, for the words of an incident."""

    problems: Sequence[Problem]
    processes: Sequence[Process]
    # By what is wrong with them.
    ports: dict[str, list[str]]
    pool: str


@dataclass(frozen=True)
class Case:
    """The GPUs of one subject that the lifecycle has confirmed. `members` holds all that it has."""

    slots: Ints
    members: dict[int, GpuRef]
    # GPUs that its run gave back as the trouble began.
    leavers: dict[int, GpuRef]
    job: str
    # Of every GPU, by slot.
    each_held_s: Floats
    notes: NodeNotes

    @property
    def held_s(self) -> float:
        return float(self.each_held_s[self.slots].max())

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
        return [self.members.get(slot) or self.leavers[slot] for slot in slots.tolist()]

    def verb(self, singular: str, plural: str) -> str:
        return singular if len(self.slots) == 1 else plural

    def whole_job(self) -> str:
        size = len(self.members)
        return f"{'both' if size == 2 else f'all {size:,}'} GPUs of {self.job}"

    def worst(self, scores: Floats | Ints) -> tuple[int, GpuRef]:
        slot = int(self.slots[np.argmax(np.nan_to_num(scores[self.slots], nan=-np.inf))])
        return slot, self.members[slot]

    def peers_of(self, slot: int, window: Window) -> Ints:
        """The run's GPUs of the same model that are not under suspicion."""
        peers, members = window.placement.peers, self.member_slots
        return np.setdiff1d(members[peers[members] == peers[slot]], self.slots)


@dataclass(frozen=True)
class Finding:
    summary: str
    action: str
    blame: Blame
    # What the readings were compared with.
    reference: str
    cause: str | None = None
    facts: dict[str, float] = field(default_factory=dict)
    evidence: Sequence[Series] = ()
    # Set where the detector can see further back than its first suspicion.
    started_ms: int | None = None
    # The slots to blame, where those aren't the suspects. Empty where the data can't say which.
    culprits: Ints | None = None
    # Whether the runs on the suspects are stopped or slowed as a whole.
    blocks_job: bool = False


NOBODY: Ints = np.empty(0, np.intp)


@dataclass(frozen=True)
class Verdicts:
    levels: Ints
    # The seconds that each verdict speaks for.
    covered_s: Floats
    policy: HoldPolicy
    explain: Callable[[Case], Finding]
    # How many GPUs' work each verdict says is being lost.
    losing_gpus: Floats | None = None
    # Those that are clear only because the change has become their new normal.
    adopted: Bools | None = None


def verdict_levels(suspect: Bools, severity: Ints | int, clear: Bools) -> Ints:
    """Suspicion outranks clearance, and a GPU with neither is unknown."""
    return np.where(suspect, severity, np.where(clear, CLEAR, UNKNOWN))


class Detector(Columns, ABC):
    """Its columns have one slot per GPU."""

    kind: ClassVar[str]
    # Its section of the settings, where that isn't its kind.
    section: ClassVar[str] = ""
    # What has one incident. A run's detector forgets all that it knew of a GPU that changes hands.
    scope: ClassVar[Literal["run", "node", "pool"]] = "run"
    # It can say nothing without one metric from each of these groups.
    needs: ClassVar[tuple[tuple[str, ...], ...]] = ()
    also_reads: ClassVar[tuple[str, ...]] = ()
    # Whether a severity in the settings also applies to what it would leave at `info`.
    info_can_be_raised: ClassVar[bool] = False

    # Kept by the lifecycle: whether any GPU has an incident, or part of a hold, for a clear verdict to end.
    has_suspects = True

    @classmethod
    def name(cls) -> str:
        return cls.section or cls.kind

    @classmethod
    def reads(cls) -> tuple[str, ...]:
        return *(metric for group in cls.needs for metric in group), *cls.also_reads

    def is_quiet(self, suspect: Bools) -> bool:
        """No verdict could change anything, so `judge` may stop once it has learned. Most windows are so."""
        return not (self.has_suspects or np.count_nonzero(suspect))

    def recall(self, slots: list[int], incident: Incident) -> None:
        """Its state was lost while this incident was open: take back what it needs to keep that true."""

    @abstractmethod
    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        """Judge every GPU, then learn from those that look healthy. None leaves all of them unknown."""
