"""Which channels' readers may act on a fault of a GPU, a driver or a node."""

from schemas.matching import WORK_FIELDS, as_tuple
from sinks.settings import PLATFORM, NotifySettings, Route


def _is_about_work(route: Route) -> bool:
    return any(getattr(route, each) for each in WORK_FIELDS) or as_tuple(route.blame) == ("application",)


def is_for_operators(settings: NotifySettings, name: str) -> bool:
    """A team's channel isn't, whether its own keys make it the team's or the routes that lead to it."""
    if name == PLATFORM:
        return True

    def is_a_teams(channel: str) -> bool:
        leading_there = [each for each in settings.routes if channel in as_tuple(each.to)]
        return channel != PLATFORM and bool(leading_there) and all(map(_is_about_work, leading_there))

    common = [each.name for each in settings.all_channels() if not each.has_owner or each.name == PLATFORM]
    # Where every one of them would be a team's, they are also where the platform's alerts go.
    return name in common and (not is_a_teams(name) or all(map(is_a_teams, common)))
