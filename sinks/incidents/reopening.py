"""Which changes to an incident cancel a person's acknowledgement, or reopen what a person closed."""

from datetime import timedelta

from msgspec.structs import replace

from schemas.incidents import Fault, Incident, PricedIncident
from sinks.incidents.faults import own_faults
from sinks.incidents.notable_changes import needs_notification, new_faults

# Long enough for a repair to show in every detector's figures.
REOPEN_AFTER = timedelta(minutes=30)
# Whoever acknowledges an Xid 79 expects the lost GPU and the hang that follow it this closely.
_FOLLOWS_WITHIN = timedelta(minutes=10)


def drops_acknowledgement(found: Incident, shown: Incident) -> bool:
    return found.severity.rank > shown.severity.rank or not all(
        _is_expected(each, shown) for each in new_faults(found, shown)
    )


def _is_expected(fault: Fault, shown: Incident) -> bool:
    if fault.link != "symptom" or fault.is_raised_by_return:
        return False

    def follows(cause: Fault | Incident) -> bool:
        apart = (fault.raised_at or fault.started_at) - (cause.raised_at or cause.started_at)
        return abs(apart) <= _FOLLOWS_WITHIN

    # Symptoms are left out, or a chain of them would stretch the ten minutes without end.
    causes = [each for each in shown.faults if each.link != "symptom" and follows(each)]
    whole = [shown] if not own_faults(shown) and follows(shown) else []
    jobs = {each.job for each in causes} | {each.job for each in whole}
    if fault.is_in_work and fault.job and fault.job in jobs:
        return True
    named = [gpu for each in causes for gpu in each.gpus] + [gpu for each in whole for gpu in each.gpus]
    return bool(fault.gpus) and all(any(map(gpu.is_same, named)) for gpu in fault.gpus)


def reopens(found: Incident, closed: Incident) -> bool:
    """Whether people see it as open again, now that the pipeline has it open."""
    is_false = closed.resolution == "false_positive"
    if is_false and found.muted:
        return False
    if is_false:
        # Putting the node back is just what someone does who has found nothing wrong with it.
        faults = (
            replace(each, raised_at=None) if each.is_raised_by_return else each for each in found.faults
        )
        found = replace(found, faults=tuple(faults))
    if not is_false and closed.resolution != "manual":
        return True
    if _is_vouched_for(found, closed):
        return False
    if (
        found.occurrences > closed.occurrences
        or needs_notification(found, closed)
        or _has_new_member(found, closed)
    ):
        return True
    if is_false:
        return False
    if found.xids:
        # A line that needs no action is no new sign.
        is_sign = not closed.last_seen_at or found.last_seen_at != closed.last_seen_at
        return is_sign and sum(each.count for each in found.xids) > sum(each.count for each in closed.xids)
    return bool(found.losing_gpus) and found.updated_at - closed.updated_at >= REOPEN_AFTER


def _is_vouched_for(found: Incident, closed: Incident) -> bool:
    """Whether all that is new is the return of a node whose unseen repair a person has reported."""
    handling = closed.handling if isinstance(closed, PricedIncident) else None
    news = new_faults(found, closed)
    return (
        bool(handling and handling.as_repaired and news)
        and all(each.may_be_repaired and each.is_raised_by_return for each in news)
        and found.last_seen_at == closed.last_seen_at
        and not _has_new_member(found, closed)
    )


def _has_new_member(found: Incident, closed: Incident) -> bool:
    known = {each.incident_id for each in closed.faults}
    joined = [each for each in found.faults if each.link and each.incident_id not in known]
    if closed.last_seen_at or closed.faults:
        return bool(joined)
    # A release that listed no members stored it, so those that had begun by then were there to be seen.
    return any(each.started_at > closed.updated_at for each in joined)
