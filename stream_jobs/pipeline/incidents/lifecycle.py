"""The states of an incident, and what moves it between them.

A detector's findings make it fire, recover or end. It is `SETTLED` once nothing keeps it open: no fault
that is grouped under it goes on, and trouble that keeps coming back has stayed away for long enough.

The state is read from the incident itself, so that the stored row is all that a new owner needs.
"""

from datetime import datetime
from enum import Enum, auto

from msgspec.structs import replace

from schemas.incidents import Incident, Resolution

# The database allows a subject one open incident, so one that has ended gives its subject up.
_RELEASED = "(elsewhere) "


class State(Enum):
    FIRING = auto()
    # Its trouble has gone, and may come back.
    CLEARED = auto()
    # Its trouble can't come back, as when the run is over or the card replaced.
    ENDED = auto()
    RESOLVED = auto()


class Input(Enum):
    FIRED = auto()
    RECOVERED = auto()
    FINISHED = auto()
    SETTLED = auto()


TRANSITIONS = {
    (State.FIRING, Input.RECOVERED): State.CLEARED,
    (State.FIRING, Input.FINISHED): State.ENDED,
    (State.CLEARED, Input.FIRED): State.FIRING,
    (State.CLEARED, Input.FINISHED): State.ENDED,
    (State.CLEARED, Input.SETTLED): State.RESOLVED,
    (State.ENDED, Input.SETTLED): State.RESOLVED,
    (State.RESOLVED, Input.FIRED): State.FIRING,
}


def state_of(own: Incident) -> State:
    if own.resolved_at:
        return State.RESOLVED
    if own.subject.startswith(_RELEASED):
        return State.ENDED
    return State.CLEARED if own.cleared_at else State.FIRING


def advance(own: Incident, input: Input, at: datetime, resolution: Resolution | None = None) -> Incident:
    """`resolution` says how it finished. An incident that has only cleared has `recovered`."""
    match TRANSITIONS[state_of(own), input]:
        case State.FIRING:
            return replace(own, cleared_at=None, resolved_at=None, resolution=None)
        case State.CLEARED:
            return replace(_without_trouble(own, at), cleared_at=at)
        case State.ENDED:
            subject = f"{_RELEASED}{own.id} {own.subject}"
            return replace(_without_trouble(own, at), subject=subject, cleared_at=None, resolution=resolution)
        case State.RESOLVED:
            subject = own.subject.removeprefix(f"{_RELEASED}{own.id} ")
            return replace(
                own,
                subject=subject,
                cleared_at=None,
                resolved_at=at,
                resolution=own.resolution or "recovered",
            )


def _without_trouble(own: Incident, at: datetime) -> Incident:
    faults = tuple(replace(each, resolved_at=each.resolved_at or at) for each in own.faults)
    return replace(own, faults=faults, losing_gpus={})
