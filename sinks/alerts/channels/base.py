"""The interface of a channel, and the two ways in which a send can fail. Errors are logged and stored."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from schemas.incidents import Fault, LinkedEvent
from schemas.summaries import SummaryEvent

CLOUD_EVENT_TYPE = "application/cloudevents+json"

# Why something is sent. An `update` notifies people and an `edit` doesn't.
# An `event` is any revision, for programs.
Reason = Literal[
    "alert", "update", "edit", "reminder", "acknowledged", "resolved", "digest", "report", "event"
]
# Those that tell of something new, and those that tell of an open alert at all.
NEWS: tuple[Reason, ...] = ("alert", "update")
ANNOUNCING: tuple[Reason, ...] = (*NEWS, "reminder")
FOR_PEOPLE: frozenset[Reason] = frozenset(
    ("alert", "update", "reminder", "acknowledged", "resolved", "digest", "report")
)
# These come at set times, and are never too late or held in a group.
SCHEDULED: tuple[Reason, ...] = ("digest", "report")
Direct = Literal["instead", "as_well"]


class TryLaterError(Exception):
    def __init__(self, reason: str, wait_s: float = 0) -> None:
        super().__init__(reason)
        self.wait_s = wait_s


class RefusedError(Exception):
    """Sending it again would get the same answer."""


async def _nowhere() -> None:
    """A notice that came from no queue has no memo to store."""


@dataclass
class Notice:
    reason: Reason
    event: LinkedEvent | SummaryEvent
    # The event as JSON.
    body: bytes
    # What the channel noted when it last sent about this subject. It is stored after each try.
    memo: dict[str, Any] = field(default_factory=dict)
    # Stores the memo at once, after a step that a crash must not repeat.
    remember: Callable[[], Awaitable[None]] = _nowhere
    # In an alert, an update or an end, the faults that no earlier message to this channel has named.
    unsent_faults: Sequence[Fault] = ()
    # Whether the channel should write to the work's user, and whether its own message is then needed.
    direct: Direct | None = None
    # Set by the channel on the copy that it words for that user.
    to_owner: bool = False
    # For a channel with buttons: whether its readers may act on hardware faults, and who last pressed one.
    is_for_operators: bool = False
    remark: str = ""
    # For a pager: the audit log's number for the last acknowledgement that a person made there.
    last_acknowledgement: int | None = None


class Channel(ABC):
    wanted_reasons: frozenset[Reason] = FOR_PEOPLE
    # What becomes of deliveries that are too many or too late.
    backlog: Literal["summary", "latest", "all"] = "summary"
    # Whether it shows each alert as open until the alert's own end is sent, so that a summary won't do.
    keeps_state = False
    # Whether a failed send may have left an alert open there, and a needless resolve does no harm.
    resolves_blindly = False
    has_buttons = False
    # Whether people can acknowledge there, after which it pages nobody under the same key.
    takes_acknowledgements = False
    # The least time between two messages, and how many may be in flight.
    gap_s = 0.0
    batch = 1
    # How often open alerts must be sent again.
    resend_s: int | None = None

    def __init__(self, name: str) -> None:
        self.name = name

    @abstractmethod
    async def send(self, notice: Notice) -> None: ...

    async def resend(self, notices: Sequence[Notice]) -> None:
        raise NotImplementedError

    @abstractmethod
    async def close(self) -> None: ...
