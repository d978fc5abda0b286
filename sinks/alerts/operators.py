"""Which channels' readers may act on a fault of a GPU, a driver or a node."""

from schemas.matching import as_tuple
from sinks.settings import PLATFORM, NotifySettings

# A route with only these conditions is about kinds of trouble or parts of the fleet, and not anyone's work.
_OF_THE_FLEET = {"kind", "cause", "severity", "blame", "cluster", "pool", "node", "id"}


def is_for_operators(settings: NotifySettings, name: str) -> bool:
    """A team's channel isn't, whether its own keys make it the team's or the routes that lead to it."""
    if name == PLATFORM:
        return True
    if not any(each.name == name and not each.has_owner for each in settings.channels):
        return False
    leading_there = [each for each in settings.routes if name in as_tuple(each.to)]
    return not leading_there or any(each.conditions().keys() <= _OF_THE_FLEET for each in leading_there)
