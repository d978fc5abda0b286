"""Finds the news that a channel has refused, so that it arrives soon after the channel is mended."""

from collections import defaultdict
from datetime import datetime, timedelta
from typing import Any

from sqlalchemy import Row, exists, select

from sinks.alerts.channels.base import ANNOUNCING
from sinks.alerts.transaction import AlertTransaction
from sinks.database import tables

_OFFER_EVERY = timedelta(minutes=5)
# The query reads the deliveries of every open alert, which is too much for each review.
_LOOK_EVERY = timedelta(minutes=1)

_delivery, _log_entry, _later = tables.deliveries.c, tables.notification_log.c, tables.deliveries.alias().c
_IS_MADE_UP_FOR = exists().where(
    _later.key == _delivery.key,
    _later.channel == _delivery.channel,
    _later.id > _delivery.id,
    _later.reason.in_(ANNOUNCING),
    _later.state.in_(("pending", "sent", "folded")),
)
_REFUSED = (
    select(_delivery.id, _delivery.key, _delivery.channel, _delivery.reason, _delivery.created_at)
    .where(_log_entry.key == _delivery.key, _log_entry.channel == _delivery.channel)
    .where(_log_entry.ended_at.is_(None), _delivery.state == "refused", _delivery.reason.in_(ANNOUNCING))
    .where(~_IS_MADE_UP_FOR)
    .order_by(_delivery.id)
)


class Refusals:
    def __init__(self) -> None:
        self._looked_at: datetime | None = None

    def due_again(self, transaction: AlertTransaction) -> set[tuple[str, str]]:
        """The keys and channels whose refused alert or update should be offered again now."""
        now = transaction.now
        if self._looked_at and abs(now - self._looked_at) < _LOOK_EVERY:
            return set()
        self._looked_at = now
        refused: dict[tuple[str, str], list[Row[*tuple[Any, ...]]]] = defaultdict(list)
        for row in transaction.connection.execute(_REFUSED):
            refused[row.key, row.channel].append(row)
        return {
            key
            for key, rows in refused.items()
            if any(each.reason != "reminder" for each in rows)
            and now - rows[-1].created_at >= _OFFER_EVERY
            and not _took_others(transaction, rows[-2:])
        }


def _took_others(transaction: AlertTransaction, last_refusals: list[Row[*tuple[Any, ...]]]) -> bool:
    """Whether the channel accepted other messages meanwhile, which shows that this one is at fault."""
    first, last = last_refusals[0], last_refusals[-1]
    sent = select(_delivery.id).where(
        _delivery.channel == last.channel, _delivery.state == "sent", _delivery.id.between(first.id, last.id)
    )
    return transaction.connection.scalar(sent.limit(1)) is not None
