"""Which revisions of an incident people should hear of. The anomaly topic gets all of them."""

from collections.abc import Iterable
from datetime import timedelta

from schemas.incidents import Incident

# One fault prints several Xids within moments, and only the last revision has the whole story.
_SAME_MOMENT = timedelta(seconds=5)


def should_announce(incident: Incident, last_announced: Incident | None, later: Iterable[Incident]) -> bool:
    """`later` holds the same incident's newer revisions that are already waiting."""
    if incident.resolved_at:
        return last_announced is not None
    if not incident.is_alert:
        return False
    if any(
        not newer.resolved_at and newer.updated_at - incident.updated_at <= _SAME_MOMENT for newer in later
    ):
        return False
    if last_announced is None or incident.severity.rank > last_announced.severity.rank:
        return True
    if "hang" in incident.symptoms and "hang" not in last_announced.symptoms:
        return True
    own, told = incident.own or incident, last_announced.own or last_announced
    if incident.xids and (own.action, own.gpus) != (told.action, told.gpus):
        return True
    if incident.blocked_gpus >= 2 * last_announced.blocked_gpus > 0:
        return True
    # A fault that spreads GPU by GPU, or node by node, is worth an update, but not one for each.
    return len(incident.gpus) >= max(2 * len(last_announced.gpus), 1) or len(incident.nodes) >= max(
        2 * len(last_announced.nodes), 1
    )
