"""Puts many incidents into one message."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from decimal import Decimal
from typing import Literal

from msgspec.structs import replace

from schemas.endings import is_recovery
from schemas.incidents import Fault, PricedIncident, Severity
from schemas.summaries import Brief, Loss, Occasion, Summary, SummaryEvent
from schemas.text import counted, listed
from sinks.incidents.fault_groups import group_faults
from sinks.incidents.links import incident_url
from sinks.incidents.trouble_names import kind_name
from sinks.ledger.prices import moneys
from sinks.settings import NotifySettings

MAX_BRIEFS = 100

Stage = Literal["opened", "reminder", "resolved"]


def summary_event(
    stage: Stage,
    occasion: Occasion,
    key: str,
    incidents: Sequence[PricedIncident],
    settings: NotifySettings,
    now: datetime,
) -> SummaryEvent:
    pressing = sorted(
        incidents,
        key=lambda each: (bool(each.resolved_at), -each.severity.rank, -each.usd_per_hour, -each.wasted_usd),
    )
    data = summarize(key, occasion, _sentence(stage, occasion, pressing), pressing, settings)
    if stage != "resolved":
        data = replace(data, faults=tuple(group_faults(_faults_to_name(pressing, stage))))
    id = f"{key}-{stage}-{now.timestamp() * 1000:.0f}"
    return SummaryEvent(id=id, type=f"warpvane.summary.{stage}", subject=key, time=now, data=data)  # type: ignore[arg-type]


def _faults_to_name(incidents: Sequence[PricedIncident], stage: Stage) -> Iterator[tuple[str, Fault]]:
    for incident in incidents:
        for fault in incident.faults:
            ended_at = fault.resolved_at or incident.resolved_at
            is_wanted = not fault.is_in_work and fault.severity is not Severity.INFO
            if is_wanted and (stage == "opened" or not ended_at):
                yield incident.cluster, replace(fault, resolved_at=ended_at)


def summarize(
    key: str, occasion: Occasion, text: str, incidents: Sequence[PricedIncident], settings: NotifySettings
) -> Summary:
    still_open = [each for each in incidents if not each.resolved_at]
    shared = set(Brief.__struct_fields__) - {"url", "node"}
    briefs = (
        Brief(
            **{name: getattr(each, name) for name in shared},
            url=incident_url(settings, each.id),
            node=each.nodes[0] if len(each.nodes) == 1 else None,
        )
        for each in incidents[:MAX_BRIEFS]
    )
    severities = (each.severity for each in still_open or incidents)
    loss, *others = losses(incidents)
    return Summary(
        id=key,
        occasion=occasion,
        severity=max(severities, key=lambda each: each.rank, default=Severity.INFO),
        summary=text,
        open_count=len(still_open),
        ended_count=len(incidents) - len(still_open),
        blocked_gpus=sum(each.blocked_gpus for each in still_open),
        wasted_usd=loss.wasted_usd,
        usd_per_hour=loss.usd_per_hour,
        incidents=tuple(briefs),
        incident_ids=tuple(each.id for each in incidents),
        currency=loss.currency,
        other_currencies=tuple(others),
    )


def losses(incidents: Sequence[PricedIncident]) -> list[Loss]:
    """At least one. An incident that carries no money has no say in the currency."""

    def loss(currency: str) -> Loss:
        own = [each for each in incidents if each.currency == currency]
        wasted = sum((each.wasted_usd for each in own if each.resolution != "false_positive"), Decimal(0))
        return Loss(currency, wasted, sum((o.usd_per_hour for o in own if not o.resolved_at), Decimal(0)))

    currencies = dict.fromkeys(each.currency for each in incidents if each.wasted_usd or each.usd_per_hour)
    return [loss(each) for each in currencies or ["USD"]]


def describe_waste(incidents: Sequence[PricedIncident]) -> str:
    """Empty if it is under a cent in every currency."""
    return moneys({o.currency: o.wasted_usd for o in losses(incidents) if o.wasted_usd >= Decimal("0.01")})


def _sentence(stage: Stage, occasion: Occasion, incidents: Sequence[PricedIncident]) -> str:
    kinds = Counter(kind_name(each.kind) for each in incidents).most_common()
    what = f"{counted(len(incidents), 'alert')} in {listed(sorted({each.cluster for each in incidents}))}"
    what += f" ({listed([f'{count:,} for {kind}' for kind, count in kinds])})"
    lost = f" They cost about {amounts}." if (amounts := describe_waste(incidents)) else ""
    still_open = [each for each in incidents if not each.resolved_at]
    if stage == "resolved":
        unhealed = sum(not is_recovery(each.resolution) for each in incidents)
        caveat = f" Of those, {unhealed:,} ended with no sign of a recovery." * bool(unhealed)
        return f"Nothing is left open of {what}.{caveat}{lost}"
    what += {"backlog": " couldn't be sent in time", "reminder": " that nobody has acknowledged"}.get(
        occasion, ""
    )
    if not still_open:
        return f"{what}. None is still open.{lost}"
    state = f"{len(still_open):,} still open"
    if blocked := sum(each.blocked_gpus for each in still_open):
        state += f", stopping or slowing {counted(blocked, 'GPU')}"
    if rates := {each.currency: each.usd_per_hour for each in losses(still_open) if each.usd_per_hour}:
        state += f", at about {moneys(rates)} an hour"
    return f"{what}: {state}."
