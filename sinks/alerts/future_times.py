"""Resets the times that were stored while the clock was ahead. Alerts would wait until they came."""

from datetime import datetime, timedelta

from sqlalchemy import Column, ColumnElement, exists, or_, select, update

from sinks.alerts.transaction import AlertTransaction
from sinks.database import tables
from sinks.settings import NotifySettings

# The right clocks of two processes differ by less.
_CLOCK_ERROR = timedelta(minutes=1)
# A Retry-After, a route's wait or a storm's lasts an hour at most, and a summary's ten minutes more.
_LONGEST_WAIT = timedelta(minutes=75)

_channel, _delivery = tables.channels.c, tables.deliveries.c


def pull_back_future_times(
    transaction: AlertTransaction, settings: NotifySettings, was_set_back: bool
) -> None:
    """`was_set_back` is for a step that this process saw. Earlier ones show in what is stored."""
    now, pending = transaction.now, _delivery.state == "pending"
    soon, longest_lease = now + _CLOCK_ERROR, timedelta(seconds=2 * settings.timeout_s)
    past = _channel.sent_at, _channel.failing_since, _channel.digest_at, _channel.report_at
    signs = (
        or_(*(each > soon for each in past), _channel.not_before > now + _LONGEST_WAIT),
        _delivery.created_at > soon,
        pending
        & or_(_delivery.not_before > now + _LONGEST_WAIT, _delivery.leased_until > soon + longest_lease),
    )
    if not (was_set_back or any(transaction.connection.execute(select(*map(exists().where, signs))).one())):
        return
    for column in (*past, _channel.not_before, _delivery.created_at, tables.notification_log.c.told_at):
        _cap(transaction, column, now)
    for column in (_delivery.not_before, _delivery.happened_at):
        _cap(transaction, column, now, pending)
    # Its sender may be at work this moment, so a lease is only shortened.
    _cap(transaction, _delivery.leased_until, now + longest_lease, pending)


def _cap(
    transaction: AlertTransaction,
    column: Column[datetime],
    latest: datetime,
    *conditions: ColumnElement[bool],
) -> None:
    transaction.connection.execute(
        update(column.table).where(column > latest, *conditions).values({column: latest})
    )
