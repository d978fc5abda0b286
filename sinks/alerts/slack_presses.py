"""Carries out the press of a button in Slack, and has its message show who did what."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping
from datetime import timedelta
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from sqlalchemy import select

from schemas.clock import to_datetime
from schemas.errors import UserError
from schemas.matching import as_tuple
from schemas.store import StoreUnavailableError
from schemas.summaries import SummaryEvent
from schemas.text import clean_name
from sinks.alerts.channels.slack_bot import SlackBot
from sinks.alerts.channels.slack_buttons import Ticket
from sinks.alerts.operators import is_for_operators
from sinks.alerts.sender import attempt
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.database import tables
from sinks.database.connection import Database
from sinks.incidents.remote_actions import ProjectOf, RemoteAction, Request, carry_out
from sinks.settings import NotifySettings

logger = logging.getLogger(__name__)

_Id = Annotated[str, Meta(pattern=r"^[A-Za-z0-9.]{1,64}(?!\n)$")]
_NOT_OURS = (
    "Nothing was done. This button is from another Warpvane, or from before the bot's token was changed."
    " Use the dashboard or `warpvane incidents`."
)


class _User(Struct):
    id: _Id
    username: str = ""


class _Container(Struct):
    channel_id: _Id


class _Action(Struct):
    action_id: RemoteAction
    block_id: str
    action_ts: _Id


class _Press(Struct):
    """The part of a `block_actions` payload that matters here."""

    user: _User
    container: _Container
    actions: tuple[_Action]


class Presses:
    def __init__(
        self,
        database: Database,
        settings: NotifySettings,
        bots: Mapping[str, SlackBot],
        project_of: ProjectOf,
    ) -> None:
        """`bots` are the channels that have buttons, by name."""
        self._database, self._settings, self._bots, self._project_of = database, settings, bots, project_of

    async def answer(self, payload: dict[str, Any], confirm_receipt: Callable[[], Awaitable[None]]) -> None:
        """Receipt is confirmed once the outcome is stored, so Slack shows a press that was lost as failed."""
        try:
            press = msgspec.convert(payload, _Press)
        except msgspec.ValidationError:
            await confirm_receipt()
            return
        text = press.actions[0].block_id
        ticket = Ticket.read(text)
        bot = self._bots.get(ticket.channel) if ticket else None
        message: str | None = _NOT_OURS
        try:
            if ticket and bot and ticket.is_signed_in(text, bot.signing_secret):
                message = await asyncio.to_thread(self._carry_out, press, ticket, bot)
            else:
                logger.warning("ignored a button that %s pressed, as we didn't sign it", press.user.id)
        except UserError as error:
            logger.warning("a button's press was not stored: %s", error)
            is_away = isinstance(error, StoreUnavailableError)
            message = f"Nothing was done, as {'the database is away; try again' if is_away else error}."
        else:
            await confirm_receipt()
        if message:
            bot = bot or next(iter(self._bots.values()))
            telling = bot.tell(press.container.channel_id, press.user.id, message)
            if failure := await attempt(telling, self._settings.timeout_s):
                logger.warning("%s: couldn't answer %s: %s", bot.name, press.user.id, failure)

    def _is_operator(self, press: _Press, channel: str) -> bool:
        declared = next(each for each in self._settings.channels if each.name == channel)
        # The ids of direct messages begin with D.
        if press.container.channel_id.startswith("D") or not is_for_operators(self._settings, channel):
            return False
        return not declared.operators or press.user.id in as_tuple(declared.operators)

    def _carry_out(self, press: _Press, ticket: Ticket, bot: SlackBot) -> str | None:
        user, (action,) = press.user, press.actions
        if ticket.is_summary and action.action_id == "false_positive":
            return _NOT_OURS
        request = Request(
            id=f"slack {user.id} {action.action_ts}",
            # People can change their names, but not their ids.
            by=f"{clean_name(user.username) or user.id} (Slack {user.id})",
            action=action.action_id,
            key=ticket.key,
            revision=None if ticket.is_summary else ticket.version,
            channels=[bot.name],
            seen_at=to_datetime(0) + timedelta(microseconds=ticket.version),
            is_operator=self._is_operator(press, bot.name),
        )
        with alert_transaction(self._database) as transaction:
            answer = carry_out(transaction, request, self._project_of)
            # Any other action is a revision, which edits the message by itself.
            if answer and answer.changed and (ticket.is_summary or request.action == "snoozed"):
                self._edit_messages(transaction, ticket.key)
        if answer:
            logger.info(
                "%s: %s pressed %s on %s: %s",
                bot.name,
                request.by,
                request.action,
                ticket.key,
                answer.message,
            )
        return answer.message if answer else None

    def _edit_messages(self, transaction: AlertTransaction, key: str) -> None:
        delivery = tables.deliveries.c
        for entry in transaction.log_entries_on([key]).values():
            if entry.ended_at or (bot := self._bots.get(entry.channel)) is None:
                continue
            if not entry.members:
                transaction.send_current(bot, transaction.incidents([key])[key], "edit")
                continue
            sent = select(delivery.body).where(delivery.key == key, delivery.reason == "alert")
            if body := transaction.connection.scalar(sent.order_by(delivery.id.desc()).limit(1)):
                event = msgspec.json.decode(body, type=SummaryEvent)
                id = f"{event.id}-edit-{transaction.now.timestamp() * 1000:.0f}"
                transaction.send_summary(bot, replace(event, id=id), "edit")
