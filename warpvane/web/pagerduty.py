"""Takes acknowledgements from PagerDuty's v3 webhooks. Their signature is their only credential."""

import hmac
import logging
import re
from datetime import datetime, timedelta
from typing import Annotated

import msgspec
from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse
from msgspec import Meta, Struct
from starlette.concurrency import run_in_threadpool

from schemas.errors import UserError
from schemas.secret_files import read_secret
from schemas.text import clean_name, printable
from sinks.alerts.channels.pagerduty import REQUEST_PREFIX, key_in_title, was_paged_after
from sinks.alerts.silences import Silences
from sinks.alerts.transaction import AlertTransaction, alert_transaction
from sinks.database.connection import Database
from sinks.incidents import remote_actions
from warpvane.settings.all import Settings

logger = logging.getLogger(__name__)

PATH = "/webhooks/pagerduty"
# PagerDuty promises to deliver those of up to 55 KB.
MAX_BODY_BYTES = 65_536
_MIN_SECRET_CHARS = 20
# The audit log remembers an event for at least a day, so an older one can't be told from a replay.
_OLDEST = timedelta(hours=12)

_Id = Annotated[str, Meta(min_length=1, max_length=200)]


class _Agent(Struct):
    id: _Id
    type: str
    summary: str | None = None


class _Incident(Struct):
    # The `dedup_key`. It is null where PagerDuty keeps that only on the incident's alerts.
    incident_key: str | None = None
    title: str | None = None


class _Event(Struct):
    id: _Id
    event_type: str
    occurred_at: Annotated[datetime, Meta(tz=True)]
    agent: _Agent | None = None
    data: msgspec.Raw = msgspec.Raw(b"{}")


class _Body(Struct):
    event: _Event


def _secrets(settings: Settings) -> list[bytes]:
    web = settings.web
    name = "web.pagerduty_secret" + "_file" * bool(web.pagerduty_secret_file)
    text = read_secret(name, web.pagerduty_secret_file) if web.pagerduty_secret_file else web.pagerduty_secret
    if any(len(each) < _MIN_SECRET_CHARS or not each.isascii() for each in text.split()):
        raise UserError(f"{name} must be the secret that PagerDuty showed when the webhook was made")
    return [each.encode() for each in text.split()]


class PagerDutyWebhook:
    def __init__(self, database: Database, settings: Settings, project_of: remote_actions.ProjectOf) -> None:
        self._database, self._project_of = database, project_of
        self._secrets = _secrets(settings)
        self._channels = [each.name for each in settings.notify.channels if each.type == "pagerduty"]
        if self._secrets and not self._channels:
            logger.warning("no acknowledgement can carry back, as these settings have no pagerduty channel")

    async def receive(self, request: Request) -> Response:
        if not self._secrets:
            raise HTTPException(404, "set web.pagerduty_secret to take PagerDuty's webhooks")
        body = await request.body()
        if not self._is_signed(body, ",".join(request.headers.getlist("x-pagerduty-signature"))):
            raise HTTPException(401, "no signature in X-PagerDuty-Signature fits web.pagerduty_secret")
        changed, message = await run_in_threadpool(self._take, body)
        # PagerDuty turns a webhook off after three refusals, so whatever it has signed is accepted.
        return JSONResponse({"changed": changed, "message": message}, 202)

    def _is_signed(self, body: bytes, header: str) -> bool:
        """There are several signatures while PagerDuty rotates a secret."""
        given = re.findall(r"(?:^|,)\s*v1=([0-9a-f]{64})\s*(?=,|$)", header)
        expected = [hmac.new(secret, body, "sha256").hexdigest() for secret in self._secrets]
        return any(hmac.compare_digest(one, other) for one in expected for other in given)

    def _take(self, body: bytes) -> remote_actions.Answer:
        try:
            event = msgspec.json.decode(body, type=_Body).event
            if event.event_type != "incident.acknowledged":
                return _ignored("it is no acknowledgement")
            incident = msgspec.json.decode(event.data, type=_Incident)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            logger.warning("PagerDuty sent something that is no v3 webhook")
            return _ignored("it is no v3 webhook")
        # Warpvane's own acknowledgements come back under the name of the integration or the service.
        if not (agent := event.agent) or agent.type not in ("user_reference", "user"):
            return _ignored("no person made it")
        if not (key := incident.incident_key or key_in_title(incident.title or "")):
            return _ignored("its incident is not Warpvane's")
        request = remote_actions.Request(
            id=REQUEST_PREFIX + printable(event.id),
            by=f"{clean_name(agent.summary or agent.id)} (PagerDuty {printable(agent.id)})",
            action="acknowledged",
            key=printable(key),
            revision=None,
            channels=self._channels,
            seen_at=event.occurred_at,
            is_operator=True,
        )
        with alert_transaction(self._database) as transaction:
            if event.occurred_at < transaction.now - _OLDEST:
                return _ignored("it is too old")
            answer = remote_actions.carry_out(transaction, request, self._project_of)
            if answer and not answer.changed:
                _page_again(transaction, request)
        return answer or _ignored("it has been taken before")


def _page_again(transaction: AlertTransaction, refused: remote_actions.Request) -> None:
    """PagerDuty has stopped paging, for trouble that whoever acknowledged it didn't know of."""
    incident, now = transaction.incidents([refused.key]).get(refused.key), transaction.now
    if not (incident and incident.is_alert) or incident.handling or incident.resolved_at:
        return
    # The update that follows a silence's end pages by itself.
    if Silences.unended(transaction.connection, now).cover(incident, now, now):
        return
    for entry in transaction.log_entries_on([refused.key]).values():
        is_open_there = entry.channel in refused.channels and entry.may_be_open_there and not entry.ended_at
        if is_open_there and not was_paged_after(entry.memo, refused.seen_at):
            transaction.send_current(entry.channel, incident, "update")


def _ignored(why: str) -> remote_actions.Answer:
    return remote_actions.Answer(False, f"Nothing to do, as {why}.")
