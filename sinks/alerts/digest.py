"""The daily digest of the costliest waste. It is the only notification that has `info` incidents."""

from datetime import UTC, datetime, time, timedelta
from zoneinfo import ZoneInfo

import msgspec
from msgspec.structs import replace
from sqlalchemy import or_, select

from schemas.incidents import PricedIncident, Severity
from schemas.summaries import SummaryEvent
from schemas.text import counted, digest
from sinks.alerts.routes import Routes
from sinks.alerts.summaries import describe_waste, summarize
from sinks.alerts.transaction import AlertTransaction
from sinks.database import tables
from sinks.incidents.losses import loss_between
from sinks.settings import NotifySettings

_DAY = timedelta(days=1)


def last_time(clock: str, timezone: str, now: datetime, weekday: int | None = None) -> datetime:
    """When it was last this time of day, as in "09:00", on that day of the week or on any."""
    zone, at = ZoneInfo(timezone), time(*map(int, clock.split(":")))  # type: ignore[arg-type]
    days = (now.astimezone(zone).date() - number * _DAY for number in range(15))
    times = (datetime.combine(o, at, zone).astimezone(UTC) for o in days if weekday in (None, o.weekday()))
    return next(each for each in times if each <= now)


def last_due(settings: NotifySettings, now: datetime) -> datetime:
    return last_time(settings.digest_at, settings.timezone, now)


def send_digests(transaction: AlertTransaction, routes: Routes) -> None:
    if not routes.settings.digest_at:
        return
    row, delivery = tables.channels.c, tables.deliveries.c
    behind = set(
        transaction.connection.scalars(
            select(row.name).where(row.digest_at < last_due(routes.settings, transaction.now))
        )
    )
    channels = [each for each in routes.channels if each.name in behind and "digest" in each.wanted_reasons]
    wasteful = _waste_of_the_day(transaction) if channels else []
    targets = {each.id: routes.channels_for(each) for each in wasteful}
    for channel in channels:
        transaction.update_channel(channel.name, digest_at=transaction.now)
        unsent = delivery.channel == channel.name, delivery.state == "pending", delivery.reason == "digest"
        transaction.update_deliveries(*unsent, state="dropped")
        if own := [each for each in wasteful if channel in routes.platform or channel in targets[each.id]]:
            key = digest("digest", channel.name, transaction.now)
            data = summarize(key, "digest", _sentence(own), own, routes.settings)
            data = replace(data, severity=Severity.INFO)
            event = SummaryEvent(id=key, type="warpvane.digest", subject=key, time=transaction.now, data=data)
            transaction.send_summary(channel, event, "digest")


def _waste_of_the_day(transaction: AlertTransaction) -> list[PricedIncident]:
    """Costliest first, each with the part of its loss that fell in the last 24 hours."""
    row, since = tables.incidents.c, transaction.now - _DAY
    query = select(row.state).where(
        row.caused_by.is_(None), or_(row.resolved_at.is_(None), row.resolved_at > since)
    )
    found = []
    for state in transaction.connection.scalars(query.execution_options(yield_per=500)):
        incident = msgspec.convert(state, PricedIncident)
        if usd := loss_between(incident, since):
            found.append(replace(incident, wasted_usd=usd, evidence=(), own=None))
    return sorted(found, key=lambda each: (-each.wasted_usd, each.id))


def _sentence(incidents: list[PricedIncident]) -> str:
    text = f"{counted(len(incidents), 'incident')} wasted about {describe_waste(incidents)} in 24 hours"
    if quiet := [each for each in incidents if each.severity is Severity.INFO]:
        return f"{text}. Of that, {describe_waste(quiet)} went on {len(quiet):,} that raised no alert."
    return f"{text}."
