"""Which channels an incident goes to, and on what terms."""

from collections.abc import Mapping
from datetime import timedelta

from schemas.incidents import Incident, Severity
from schemas.matching import as_tuple, is_among
from schemas.text import digest
from sinks.alerts.channels.base import Channel, Direct
from sinks.incidents.faults import as_incident, is_on_hardware, open_faults
from sinks.incidents.links import docs_url
from sinks.incidents.matching import names_of
from sinks.settings import OWNER, PLATFORM, NotifySettings, Route

_GROUP_WAIT_S = 30
_TO_OWNER, _TO_PLATFORM = Route(to=OWNER), Route(to=PLATFORM)


class Routes:
    def __init__(self, settings: NotifySettings, channels: Mapping[str, Channel]) -> None:
        """`channels` are those that people read, by their names in the settings."""
        self.settings = settings
        self.channels = list(channels.values())
        self._by_name = channels
        declared = settings.all_channels()
        self._owned = [each for each in declared if each.has_owner]
        self._writes_to_users = {channels[each.name] for each in declared if each.writes_to_users}
        named = {name for route in settings.routes for name in as_tuple(route.to)} - {PLATFORM}
        common = [each.name for each in declared if not each.has_owner or each.name == PLATFORM]
        self._common = [channels[name] for name in common]
        # An alert that no route takes must still reach someone.
        self.platform = (
            [channels[name] for name in common if name not in named] or self._common or self.channels
        )

    def route(self, incident: Incident) -> Route:
        """The route whose terms apply."""
        return self._routes_taken(incident)[-1]

    def _routes_taken(self, incident: Incident) -> list[Route]:
        """The first that matches. If a hardware fault matched it only by whose work it hit, one more."""
        taken: list[Route] = []
        for route in (each for each in self.settings.routes if each.matches(incident)):
            if not is_on_hardware(incident) or route.means_hardware(incident):
                return [*taken, route]
            taken = taken or [route]
        return [*taken, _TO_OWNER if incident.blame == "application" else _TO_PLATFORM]

    def _names(self, incident: Incident) -> list[str]:
        return [name for route in self._routes_taken(incident) for name in as_tuple(route.to)]

    def channels_for(self, incident: Incident) -> list[Channel]:
        return list(self.targets(incident))

    def targets(self, incident: Incident) -> dict[Channel, Incident]:
        """Each channel, with what matched its route: the alert, or a hardware or driver fault in it."""
        faults = (each for each in open_faults(incident) if not each.is_in_work)
        found: dict[Channel, Incident] = {}
        for part in (incident, *(as_incident(each, incident) for each in faults)):
            for channel in self._own_channels(part):
                found.setdefault(channel, part)
        return found

    def _own_channels(self, incident: Incident) -> list[Channel]:
        found = [each for name in self._names(incident) for each in self._named(name, incident)]
        if incident.kind == "channel_failing" and found:
            # It can't carry the news of its own failure.
            others = [each for each in self._common if each.name != incident.subject]
            found = [each for each in found if each.name != incident.subject] or others
        return found

    def _named(self, name: str, incident: Incident) -> list[Channel]:
        if name == OWNER:
            return self._owners(incident) or self.platform
        return self.platform if name == PLATFORM else [self._by_name[name]]

    def _owners(self, incident: Incident) -> list[Channel]:
        return [
            self._by_name[each.name]
            for each in self._owned
            if is_among(incident.team, as_tuple(each.teams))
            or is_among(incident.namespace, as_tuple(each.namespaces))
        ]

    def direct(self, incident: Incident, channel: Channel) -> Direct | None:
        """Whether the channel is the one to write to the incident's user, and if that is all it has to do."""
        if not (
            incident.user and channel in self._writes_to_users and OWNER in (names := self._names(incident))
        ):
            return None
        owners = self._owners(incident) or self.platform
        if channel is not next((each for each in owners if each in self._writes_to_users), None):
            return None
        is_named = any(channel in self._named(name, incident) for name in names if name != OWNER)
        is_all_theirs = not is_on_hardware(incident) and all(
            not is_on_hardware(each) and each.user == incident.user for each in open_faults(incident)
        )
        # That job has ended, and only someone on the node can clear up after it.
        needs_node = incident.kind == "memory_left_behind"
        # Only a reminder takes a message that nobody reads to the channel.
        is_enough = is_all_theirs and self.remind_every(incident) and not (is_named or needs_node)
        return "instead" if is_enough else "as_well"

    def group(self, incident: Incident) -> tuple[str, timedelta] | None:
        """The key of the group in which the incident's first alert waits, and for how long."""
        route = self.route(incident)
        fields = as_tuple(route.group_by)
        wait_s = _GROUP_WAIT_S * bool(fields) if route.group_wait_s is None else route.group_wait_s
        if not wait_s:
            return None
        return digest(route, *(names_of(incident, name) for name in fields)), timedelta(seconds=wait_s)

    def remind_every(self, incident: Incident) -> timedelta | None:
        every_s, settings = self.route(incident).remind_every_s, self.settings
        if every_s is None:
            critical = incident.severity is Severity.CRITICAL
            every_s = settings.remind_critical_every_s if critical else settings.remind_warning_every_s
        return timedelta(seconds=every_s) if every_s else None

    def runbook_url(self, incident: Incident) -> str:
        own = self.route(incident).runbook_url.replace("{kind}", incident.kind)
        return own or docs_url(self.settings.detectors_url, incident.kind)
