"""The contract between a detector, which judges, and the lifecycle, which decides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from detectors.baselines import Baselines
from detectors.columns import Bools, Columns, Floats, Ints
from detectors.window import Window
from schemas.incidents import Blame, GpuRef, Series, Severity, name_gpus

# A verdict above CLEAR is a suspicion, and says how severe an incident it could become.
UNKNOWN, CLEAR = -1, 0
INFO, WARNING, CRITICAL = (severity.rank for severity in Severity)


@dataclass(frozen=True)
class HoldPolicy:
    """How long a suspicion must last to reach each severity, and to be dropped again."""

    info_s: int
    warning_s: int
    clear_s: int
    # Each clear second cancels this many suspect ones, so a fault may flicker but noise can't add up.
    clear_weight: float = 2.0


@dataclass(frozen=True)
class Case:
    """The GPUs of one run that the lifecycle has confirmed."""

    slots: Ints
    gpus: Sequence[GpuRef]
    run_slots: Ints
    job: str
    held_s: float

    @property
    def names(self) -> str:
        return name_gpus(self.gpus)

    def verb(self, singular: str, plural: str) -> str:
        return singular if len(self.slots) == 1 else plural

    def worst(self, scores: Floats) -> tuple[int, GpuRef]:
        position = int(np.argmax(scores[self.slots]))
        return int(self.slots[position]), self.gpus[position]

    def peers_of(self, slot: int, window: Window) -> Ints:
        """The run's GPUs of the same model that are not under suspicion."""
        peers = window.placement.peers
        return np.setdiff1d(self.run_slots[peers[self.run_slots] == peers[slot]], self.slots)


@dataclass(frozen=True)
class Finding:
    summary: str
    action: str
    blame: Blame
    cause: str | None = None
    facts: dict[str, float] = field(default_factory=dict)
    evidence: Sequence[Series] = ()
    # Set where the detector can see further back than its first suspicion.
    started_ms: int | None = None
    names_culprit: bool = True


@dataclass(frozen=True)
class Verdicts:
    levels: Ints
    # The seconds that each verdict speaks for, and how many GPUs' work it says are being lost.
    covered_s: Floats
    losing_gpus: Floats
    explain: Callable[[Case], Finding]


def verdict_levels(suspect: Bools, severity: Ints | int, clear: Bools) -> Ints:
    """Suspicion outranks clearance, and a GPU with neither is unknown."""
    return np.where(suspect, severity, np.where(clear, CLEAR, UNKNOWN))


class Detector(Columns, ABC):
    """Its columns have one slot per GPU, and are reset whenever that GPU changes hands."""

    kind: ClassVar[str]
    # The metrics without which every verdict is unknown.
    needs: ClassVar[tuple[str, ...]]
    policy: HoldPolicy

    @abstractmethod
    def judge(self, window: Window, baselines: Baselines) -> Verdicts:
        """Judge every GPU, then learn from those that look healthy."""
