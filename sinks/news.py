"""Which changes to an incident are worth a person's attention."""

from schemas.incidents import Incident


def is_news(incident: Incident, told: Incident) -> bool:
    """To someone who knows it as it was in `told`."""
    if incident.severity.rank > told.severity.rank:
        return True
    if "hang" in incident.symptoms and "hang" not in told.symptoms:
        return True
    own, told_own = incident.own or incident, told.own or told
    if incident.xids and (own.action, own.gpus) != (told_own.action, told_own.gpus):
        return True
    if incident.blocked_gpus >= 2 * told.blocked_gpus > 0:
        return True
    # A fault that spreads GPU by GPU, or node by node, is worth an update, but not one for each.
    return len(incident.gpus) >= max(2 * len(told.gpus), 1) or len(incident.nodes) >= max(
        2 * len(told.nodes), 1
    )
