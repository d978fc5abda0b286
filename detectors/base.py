"""The one way to be a detector: listen to events, and return findings."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from datetime import timedelta
from typing import ClassVar, Generic, TypeVar

from detectors.arrays.columns import Columns
from detectors.causes import Test
from detectors.cluster import Cluster
from detectors.events import Event
from detectors.findings import Finding
from detectors.settings import DetectorSettings
from detectors.window import Window
from schemas.clock import to_ms
from schemas.incidents import Incident

_Result = TypeVar("_Result", covariant=True)


class Detector(Columns, ABC):
    """A detector opens no incident and changes no input. Its state is its own, with a slot for each GPU."""

    kind: ClassVar[str]
    # Where several detectors share a kind, all but the one that declares the kind have another name.
    other_name: ClassVar[str] = ""
    settings: ClassVar[type[DetectorSettings]]
    listens_to: ClassVar[tuple[type[Event], ...]]
    # The detector needs one metric from each of these groups.
    needs: ClassVar[tuple[tuple[str, ...], ...]] = ()

    # How another alert names this kind, as in "It has caused a hang".
    noun: ClassVar[str]
    # See `Incident.first_command`. A vendor's command goes by its purpose, as in "{list_processes}".
    first_command: ClassVar[str] = ""

    # Each kind of incident that could explain this one, and when it does.
    causes: ClassVar[Mapping[str, Test]] = {}
    # For a kind that can be the cause of others that don't list it.
    explains: ClassVar[Test | None] = None
    # Of incidents that open together and could explain each other, the lowest becomes the alert.
    precedence: ClassVar[int]
    # Whether the kind is about GPUs, drivers or nodes. Each fault is notified, unless it is an application's.
    finds_hardware_faults: ClassVar[bool] = False
    # Whether a critical fault of this kind is priced together with the run that it may have stopped.
    can_stop_a_run: ClassVar[bool] = True
    # Whether a critical incident makes its GPUs' time `unavailable` in the ledger.
    breaks_gpus: ClassVar[bool] = False
    # Whether an open incident is proof enough that the trouble is still there, as when a mute is lifted.
    is_persistent: ClassVar[bool] = False
    # Whether the kind is often a side effect of other trouble, so that even a muted cause may inhibit it.
    is_side_effect: ClassVar[bool] = False
    # Replicas meet one bug at different times, as their traffic and their age differ.
    same_bug_within: ClassVar[timedelta] = timedelta(hours=2)

    def __init__(self, cluster: Cluster) -> None:
        super().__init__()
        self.cluster = cluster

    @classmethod
    def name(cls) -> str:
        return cls.other_name or cls.kind

    @classmethod
    def section(cls) -> str:
        """Its table in the settings."""
        return cls.name()

    @abstractmethod
    def observe(self, event: Event) -> Sequence[Finding]: ...

    @classmethod
    def group_key(cls, incident: Incident) -> Hashable | None:
        """Equal for incidents that could be one workload's bug, or one hardware or driver fault."""
        if incident.blame == "application":
            return (cls.kind, "in", incident.job) if incident.job else None
        return (cls.kind, incident.cause) if cls.finds_hardware_faults else None

    @classmethod
    def lists_faults(cls, incident: Incident) -> bool:
        """Whether the findings of such an incident say what is wrong with each GPU."""
        return cls.finds_hardware_faults

    def expires_ms(self, incident: Incident) -> int | None:
        """When the incident recovers if nothing more is found. None where only a finding can end it."""
        return None

    def has_lost_subject(self, incident: Incident) -> bool:
        """Whether trouble that has cleared can no longer come back."""
        return False

    def pending_nodes(self) -> set[str]:
        """The nodes that look faulty, but haven't yet for long enough."""
        return set()


def quiet_after_ms(incident: Incident) -> int:
    """For trouble that is over once its setting `within_s` has passed with no sign of it."""
    return to_ms(incident.last_seen_at or incident.updated_at) + 1000 * int(incident.settings["within_s"])


class Stage(Columns, ABC, Generic[_Result]):
    """Works out, before any detector runs, something that several need. `Window.of` gives its result.

    A stage forgets a GPU that is reallocated.
    """

    name: ClassVar[str]

    @abstractmethod
    def run(self, window: Window, cluster: Cluster, refresh: bool) -> _Result: ...
