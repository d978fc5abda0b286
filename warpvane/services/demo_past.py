"""Stores the demo's past incidents as if people had answered their alerts, and what reclaim had freed."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from decimal import Decimal

from msgspec import to_builtins
from msgspec.structs import asdict, replace
from sqlalchemy import update

from schemas.clock import to_datetime
from schemas.incidents import AnomalyEvent, Handling, Incident, PricedIncident
from schemas.ledger import Account, round_usd
from schemas.text import digest
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.reclaim_log import Eviction, PodRef, Victim, Work
from sinks.incidents.rows import add_to_outbox, as_event, write_past_incidents
from sinks.ledger.entries import Pricer
from sinks.ledger.prices import Prices
from warpvane.control.reclaim import wording
from warpvane.simulator.demo_fleet.past_troubles import PastEviction


def _timeline(ended: PricedIncident, answer_minutes: int | None) -> Iterator[AnomalyEvent]:
    faults = tuple(replace(each, resolved_at=None) for each in ended.faults)
    opened = replace(
        ended, revision=1, resolved_at=None, resolution=None, faults=faults, updated_at=ended.opened_at
    )
    yield as_event("opened", opened, ended.opened_at)
    if answer_minutes is not None:
        handling = Handling("acknowledged", "on-call", ended.opened_at + timedelta(minutes=answer_minutes))
        yield as_event("changed", replace(opened, revision=2, handling=handling), handling.at)
        ended = replace(ended, revision=3, handling=handling)
    yield as_event("resolved", ended, ended.updated_at)


def write_answered(
    database: Database, prices: Prices, incidents: Sequence[tuple[Incident, int | None]]
) -> None:
    """Each comes with the minutes until it was acknowledged. Nobody is notified of them."""
    timelines = [list(_timeline(prices.apply(each), minutes)) for each, minutes in incidents]
    with database.transaction() as connection:
        write_past_incidents(database, connection, [own[-1].data for own in timelines])
        add_to_outbox(database, connection, [(event, event.time) for own in timelines for event in own])
        connection.execute(update(tables.outbox).values(announced=False))


def _eviction(past: PastEviction, pricer: Pricer) -> Eviction:
    at, gpus = to_datetime(past.at_ms), len(past.gpus)

    def work(account: Account) -> Work:
        pod = PodRef(f"{account.workload}-0", digest(account.workload), past.gpus[0].node)
        names = {name: getattr(account, name) for name in ("namespace", "workload", "team")}
        return Work(**names, priority=0, pods=(pod,), gpus=gpus, since=at - timedelta(hours=1))

    booked = pricer.entry(past.at_ms, 60, past.victim, "idle")
    unused = round_usd(booked.rate.usd_per_hour * gpus * Decimal(past.idle_share))
    victim = Victim(
        **asdict(work(past.victim)),
        use="idle" if past.idle_share == 1 else "underused",
        utilization_pct=round(50 * (1 - past.idle_share)),
        unused_per_hour=unused,
        priced=booked.rate.priced,
        comes_back=False,
    )
    return Eviction(
        id=digest(past.victim.workload, past.at_ms),
        acted_at=at,
        waiter=work(past.waiter),
        victims=(victim,),
        frees_gpus=gpus,
        saves_per_hour=unused,
        currency=booked.currency,
    )


def write_evictions(database: Database, prices: Prices, cluster: str, past: Sequence[PastEviction]) -> None:
    with database.transaction() as connection:
        for each in past:
            eviction = _eviction(each, Pricer(prices, cluster))
            row = {"cluster": cluster, "action_id": eviction.id, "at": eviction.acted_at, "account": "demo"}
            placed = f"{eviction.waiter.job} was bound to {each.gpus[0].node}."
            for step, summary in (("evicted", wording.evicted(eviction)), ("placed", placed)):
                own = {"step": step, "summary": summary, "action": to_builtins(eviction)}
                connection.execute(tables.reclaim_log.insert().values(row | own))
