"""Finds a user's direct conversation. Whoever makes a pod can name any user, so little is trusted."""

from collections import deque
from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from typing import Any

from schemas.matching import as_tuple
from sinks.alerts.channels.base import RefusedError
from sinks.clock import wall_clock
from sinks.settings import EMAIL, SLACK_MEMBER, ChannelSettings

# More than this in an hour is a flood, or somebody's prank. The rest go to the channel, where all can see.
MOST_THREADS_AN_HOUR = 5
_HOUR = timedelta(hours=1)
# A deactivated account, a program, a guest, or a member of another organisation.
_NO_COLLEAGUE = ("deleted", "is_bot", "is_restricted", "is_ultra_restricted", "is_stranger")

Call = Callable[[str, dict[str, Any]], Awaitable[dict[str, Any]]]


class SlackUsers:
    def __init__(self, settings: ChannelSettings, call: Call) -> None:
        self._users = settings.users
        self._domains = [each.lower() for each in as_tuple(settings.email_domains)]
        self._call = call
        # When each thread of the last hour began, and with which member.
        self._begun: deque[tuple[datetime, str]] = deque()

    async def open_conversation(self, user: str) -> str:
        """Returns its id, for one new thread. Raises RefusedError with the reason why there is none."""
        member, now = await self._member(user), wall_clock()
        while self._begun and now - self._begun[0][0] >= _HOUR:
            self._begun.popleft()
        if sum(each == member for _, each in self._begun) >= MOST_THREADS_AN_HOUR:
            raise RefusedError(f"they have had {MOST_THREADS_AN_HOUR} alerts within an hour")
        conversation = _object(await self._call("conversations.open", {"users": member}), "channel")
        self._begun.append((now, member))
        return str(conversation["id"])

    async def _member(self, user: str) -> str:
        known_as = self._users.get(user) or self._address(user)
        if SLACK_MEMBER.fullmatch(known_as):
            return known_as
        found = _object(await self._call("users.lookupByEmail", {"email": known_as}), "user")
        if any(map(found.get, _NO_COLLEAGUE)):
            raise RefusedError("their account is deactivated, or is no full member's")
        return str(found["id"])

    def _address(self, user: str) -> str:
        address = user if "@" in user or not self._domains else f"{user}@{self._domains[0]}"
        if not ((parts := EMAIL.fullmatch(address)) and parts[1].lower() in self._domains):
            raise RefusedError("they are in neither users nor email_domains")
        return address


def _object(answer: dict[str, Any], name: str) -> dict[str, Any]:
    if not (isinstance(found := answer.get(name), dict) and found.get("id")):
        raise RefusedError(f"Slack's answer has no {name}")
    return found
