"""Makes trouble that comes and goes one incident.

For a day after an incident has recovered, the same trouble reopens it. A workload's warning comes back
quietly. Anything graver notifies again, and its incident then stays open until the trouble has stayed away.
"""

from collections.abc import Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from detectors.findings import MAX_GPUS_LISTED
from detectors.registry import BY_KIND
from schemas.clock import to_ms
from schemas.incidents import CAME_BACK, Incident, Outage, Severity
from stream_jobs.pipeline.incidents import faults
from stream_jobs.pipeline.incidents.lifecycle import Input, State, advance, state_of
from stream_jobs.pipeline.incidents.updates import summed
from stream_jobs.pipeline.timers import Timers

REMEMBERED_FOR = timedelta(days=1)
# In a recording of a lab's servers, hosts whose rows came and went were mostly back within this.
STAYS_OPEN_FOR = timedelta(hours=6)
# Trouble that has come back for this long is no longer coming and going. These are the default reminders.
_BACK_FOR_GOOD = {Severity.WARNING: timedelta(hours=4), Severity.CRITICAL: timedelta(hours=1)}
_NOT_YET_SERIOUS = "it has come back, and is only noted so far"
QUIET_RETURNS = CAME_BACK, _NOT_YET_SERIOUS


class Recent:
    """The last incident of each subject that has recovered within a day."""

    def __init__(self, incidents: Iterable[Incident]) -> None:
        self._by_subject: dict[str, Incident] = {}
        self._timers = Timers()
        for each in sorted(incidents, key=lambda each: (each.updated_at, each.id)):
            self.remember(each)

    def all(self) -> list[Incident]:
        return list(self._by_subject.values())

    def remember(self, own: Incident) -> None:
        if own.resolution == "recovered":
            # Its chart is most of its size, and a return brings a new one.
            self._by_subject[_key(own)] = replace(own, evidence=())
            self._timers.set(_key(own), to_ms(own.updated_at + REMEMBERED_FOR))

    def forget(self, own: Incident) -> None:
        del self._by_subject[_key(own)]
        self._timers.cancel(_key(own))

    def expire(self, now_ms: int) -> None:
        for key, _ in self._timers.take_before(now_ms):
            del self._by_subject[key]

    def find(self, new: Incident, at: datetime) -> Incident | None:
        earlier = self._by_subject.get(_key(new))
        is_recent = earlier and at - earlier.updated_at <= REMEMBERED_FOR
        return earlier if earlier and is_recent and is_same_trouble(earlier, new) else None


def _key(own: Incident) -> str:
    return f"{own.kind} {own.subject}"


def is_same_trouble(earlier: Incident, new: Incident) -> bool:
    """For two incidents of one kind and subject."""
    key = BY_KIND[new.kind].group_key
    if key(earlier) != key(new):
        return False
    if new.xids:
        # With no job to go by, one application's Xid has nothing to do with another's.
        is_owned = new.blame != "application" or new.run is not None
        is_alike = (earlier.cause, earlier.severity) == (new.cause, new.severity)
        return is_owned and is_alike and earlier.xids[-1].injected == new.xids[0].injected
    if not (earlier.gpus and new.gpus and faults.is_hardware_fault(new)):
        return True
    return any(one.is_same(other) for one in earlier.gpus for other in new.gpus)


def returned(earlier: Incident, new: Incident, at: datetime, is_alert_open: bool) -> Incident:
    """The earlier incident, firing again with what the new one has found.

    `is_alert_open` is about the alert that the earlier one was grouped under.
    """
    was_open, earlier = state_of(earlier) is State.CLEARED, advance(earlier, Input.FIRED, at)
    # People who were notified of the end must be notified of each fault again.
    entries = [
        (replace(each, incident_id=earlier.id), not (was_open or is_alert_open)) for each in new.faults
    ]
    # What it lost while it was grouped under an alert went with that alert.
    lost = {} if earlier.caused_by else earlier.lost_gpu_hours
    is_milder = new.severity is Severity.INFO and earlier.severity is not Severity.INFO
    is_known = earlier.raised_at is not None and earlier.severity is not Severity.INFO
    return replace(
        new,
        id=earlier.id,
        revision=earlier.revision,
        severity=earlier.severity if is_milder else new.severity,
        nodes=tuple(sorted({*earlier.nodes, *new.nodes})) if not new.xids else new.nodes,
        gpus=new.gpus if new.xids else tuple(dict.fromkeys([*earlier.gpus, *new.gpus]))[:MAX_GPUS_LISTED],
        faults=faults.merged(earlier, entries, new.boot_id, at),
        xids=(*earlier.xids, *new.xids),
        started_at=earlier.started_at,
        opened_at=earlier.opened_at,
        alerted_at=earlier.alerted_at,
        raised_at=at if was_open else earlier.raised_at,
        occurrences=earlier.occurrences + 1,
        returned_at=new.started_at,
        muted=None if was_open else CAME_BACK if is_known else _NOT_YET_SERIOUS if is_milder else None,
        lost_gpu_hours=summed(lost, new.lost_gpu_hours),
        ended_gpu_hours=earlier.ended_gpu_hours,
        outage=_continued(earlier.outage, new.outage),
        pool=earlier.pool,
        capacity=earlier.capacity,
    )


def _continued(earlier: Outage | None, new: Outage | None) -> Outage | None:
    return replace(earlier, stalled_gpus=new.stalled_gpus if new else {}) if earlier else new


def stays_quiet(own: Incident, severity: Severity, at: datetime) -> bool:
    """Whether a quiet return stays muted, now that it has been found at this severity."""
    if severity is Severity.INFO:
        return True
    is_minor = severity is Severity.WARNING and not faults.is_hardware_fault(own)
    return own.muted == CAME_BACK and is_minor and not is_back_for_good(own, severity, at)


def is_back_for_good(own: Incident, severity: Severity, at: datetime) -> bool:
    """Whether a return that nobody was notified of has lasted long enough to need a notification."""
    if not (own.returned_at and severity in _BACK_FOR_GOOD):
        return False
    was_notified = any(each.raised_at and each.raised_at >= own.returned_at for each in own.faults)
    return at >= own.returned_at + _BACK_FOR_GOOD[severity] and (own.muted == CAME_BACK or not was_notified)


def stays_open(own: Incident) -> bool:
    """Whether an alert whose trouble has cleared stays open in case the trouble returns."""
    is_minor = own.severity is Severity.WARNING and not faults.is_hardware_fault(own)
    return own.occurrences > 1 and not is_minor
