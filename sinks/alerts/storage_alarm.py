"""Alerts people when the database takes no writes. This one alert is sent without the database."""

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from schemas.incidents import ALL_CLUSTERS, PricedIncident, Severity
from schemas.store import Blindness, StoreUnavailableError
from sinks.alerts.channels.base import Channel, Notice, Reason, RefusedError
from sinks.alerts.routes import Routes
from sinks.alerts.sender import attempt
from sinks.alerts.watchdog import blindness_incident
from sinks.clock import wall_clock
from sinks.incidents.links import linked
from sinks.incidents.rows import as_event
from sinks.incidents.wall_clock import resolved

logger = logging.getLogger(__name__)

# A restart or a failover of the database takes less.
_LONGEST_PENDING_S = 60
_RETRY_S = 10


@dataclass
class _Recipient:
    channel: Channel
    incident: PricedIncident
    # The revision that the channel has, and when the next try or reminder is due.
    revision: int = 0
    due_s: float = 0
    memo: dict[str, Any] = field(default_factory=dict)


class StorageAlarm:
    def __init__(self, routes: Routes) -> None:
        self._routes = routes
        self._pending_s = min(routes.settings.behind_after_s / 2 or _LONGEST_PENDING_S, _LONGEST_PENDING_S)
        # For each writer that is failing: since when, and its last error.
        self._failures: dict[str, tuple[float, str]] = {}
        self._incident: PricedIncident | None = None
        self._recipients: list[_Recipient] = []

    @property
    def problem(self) -> str | None:
        # A copy, since monitoring asks from another thread.
        return min(list(self._failures.values()), default=(0, None))[1]

    def note(self, writer: str, error: str | None) -> None:
        """Each writer is tracked alone, as a nearly full disk takes small writes and refuses large ones."""
        if error is None:
            self._failures.pop(writer, None)
        else:
            since_s, _ = self._failures.get(writer, (time.monotonic(), error))
            self._failures[writer] = since_s, error

    @contextmanager
    def watching(self, writer: str) -> Iterator[None]:
        try:
            yield
        except StoreUnavailableError as error:
            self.note(writer, str(error))
            raise
        self.note(writer, None)

    async def step(self) -> bool:
        now_s = time.monotonic()
        if self._incident and not self._failures:
            ended, self._incident = resolved(self._incident, wall_clock()), None
            for each in self._recipients:
                if each.incident.id == ended.id:
                    each.incident, each.due_s = ended, 0
        elif not self._incident and any(
            now_s - since_s >= self._pending_s for since_s, _ in self._failures.values()
        ):
            self._incident = incident = self._open()
            self._recipients += [_Recipient(each, incident) for each in self._routes.channels_for(incident)]
        await asyncio.gather(*(self._notify(each) for each in self._recipients if now_s >= each.due_s))
        return False

    def _open(self) -> PricedIncident:
        blindness = Blindness(
            Severity.CRITICAL,
            f"Warpvane can't store its findings ({self.problem}), so no fault raises an alert.",
            "Make room on the database's disk, or bring back its primary. "
            "`warpvane doctor database` checks it. Xids from this time are sent afterwards.",
        )
        return blindness_incident(ALL_CLUSTERS, blindness, wall_clock())

    async def _notify(self, recipient: _Recipient) -> None:
        channel, incident, settings = recipient.channel, recipient.incident, self._routes.settings
        reason: Reason = "resolved" if incident.resolved_at else "alert"
        # A channel that never had the alert needs no word of its end.
        is_owed = reason == "alert" or recipient.revision or channel.resolves_blindly
        failure = None
        if is_owed and reason in channel.wanted_reasons:
            event = as_event("resolved" if incident.resolved_at else "opened", incident, incident.updated_at)
            linked_event = linked(event, docsurl=self._routes.runbook_url(incident))
            failure = await attempt(
                channel.send(Notice(reason, *linked_event, recipient.memo)), settings.timeout_s
            )
        if failure:
            logger.warning("%s: the alert about the database wasn't sent: %s", channel.name, failure)
            recipient.due_s = time.monotonic() + max(_RETRY_S, getattr(failure, "wait_s", 0))
        else:
            again_s = channel.resend_s or settings.remind_critical_every_s or float("inf")
            recipient.revision, recipient.due_s = incident.revision, time.monotonic() + again_s
        if incident.resolved_at and (failure is None or isinstance(failure, RefusedError)):
            self._recipients.remove(recipient)
