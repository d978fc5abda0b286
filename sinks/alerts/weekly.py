"""Sends the weekly report to its channels, once each."""

import asyncio
import logging
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

from msgspec.structs import replace
from sqlalchemy import select

from schemas.matching import as_tuple
from schemas.summaries import Summary, SummaryEvent
from schemas.text import digest
from sinks.alerts.digest import last_time
from sinks.alerts.routes import Routes
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.database import tables
from sinks.database.connection import Database
from sinks.settings import WEEKDAYS, NotifySettings

logger = logging.getLogger(__name__)

_WEEK = timedelta(days=7)
_RETRY_S = 600

# Makes the message about the time from one moment to another. Its id is filled in for each channel.
ReportWriter = Callable[[datetime, datetime], Summary]


def last_week(settings: NotifySettings, now: datetime) -> tuple[datetime, datetime]:
    """The week that ended when a report was last due. It has an hour more or less if the clocks changed."""
    day, clock = settings.report_at.split()
    due = last_time(clock, settings.timezone, now, WEEKDAYS.index(day))
    return (due.astimezone(ZoneInfo(settings.timezone)) - _WEEK).astimezone(UTC), due


class WeeklyReports:
    def __init__(self, database: Database, routes: Routes, write: ReportWriter) -> None:
        self._database, self._write, self._settings = database, write, routes.settings
        self._channels = {o.name: o for o in routes.channels if o.name in as_tuple(routes.settings.report_to)}
        self._failed_at_s = -math.inf

    async def step(self) -> bool:
        if self._channels and time.monotonic() - self._failed_at_s > _RETRY_S:
            await asyncio.to_thread(self.send)
        return False

    def send(self) -> None:
        """The report takes seconds in a large fleet, so it is made without the lock that alerts need."""
        with alert_transaction(self._database, write=False) as transaction:
            since, due = last_week(self._settings, transaction.now)
            if not (behind := self._behind(transaction, due)):
                return
        try:
            summary = self._write(since, due) if any(behind.values()) else None
        except Exception:
            # Whatever is wrong with a report, alerts must go on.
            logger.exception("the weekly report could not be made; trying again in %d s", _RETRY_S)
            self._failed_at_s = time.monotonic()
            return
        with alert_transaction(self._database) as transaction:
            for name, is_owed in self._behind(transaction, due).items():
                if not is_owed:
                    transaction.update_channel(name, report_at=transaction.now)
                elif summary:
                    self._enqueue(transaction, name, summary, due)

    def _behind(self, transaction: AlertTransaction, due: datetime) -> dict[str, bool]:
        """By channel, whether it is owed a report. One that is new to reports waits for the next."""
        row = tables.channels.c
        query = select(row.name, row.report_at).where(row.name.in_(self._channels))
        found = transaction.connection.execute(query)
        return {name: at is not None for name, at in found if at is None or at < due}

    def _enqueue(self, transaction: AlertTransaction, name: str, summary: Summary, due: datetime) -> None:
        transaction.update_channel(name, report_at=transaction.now)
        key = digest("report", name, due)
        data = replace(summary, id=key)
        event = SummaryEvent(id=key, type="warpvane.report", subject=key, time=transaction.now, data=data)
        transaction.send_summary(self._channels[name], event, "report")
