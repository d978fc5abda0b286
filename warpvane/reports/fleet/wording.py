"""The report's sentences and figures, which the terminal, the page and a channel's message share."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple
from zoneinfo import ZoneInfo

from schemas.goodput import CAUSE_NAMES, Cause, Goodput
from schemas.summaries import Section
from schemas.text import counted, duration
from sinks.ledger.prices import money, moneys
from warpvane.finance.cost import lost_time
from warpvane.finance.cost.lost_time import in_percent, losses_in_cents
from warpvane.finance.cost.statement import cents_of
from warpvane.reliability import wording as lemon_wording
from warpvane.reliability.wording import about, usual_time
from warpvane.reports.fleet.models import CostlyIncident, FleetReport, Reclaimed, Response
from warpvane.reports.html.wording import in_words

# From week to week, a fleet's goodput moves by less than a point.
_DECIMALS = 1
NO_TEAM = "(no team)"
_MOST_TEAMS, _MOST_LEMONS = 10, 5
# Less unmeasured time than this share is the ordinary gaps between samples.
_NOTABLE_SHARE = 0.02


class Loss(NamedTuple):
    """A cause's or a team's line. Its amount is rounded so that the lines add up to the total."""

    name: str
    amount: Decimal
    # The amount in every currency.
    text: str
    gpu_hours: float
    cause: Cause | None = None
    goodput: float | None = None


def percent(share: float | None) -> str:
    return lost_time.percent(share, _DECIMALS, "unknown")


def period(report: FleetReport) -> str:
    since, until = (each.astimezone(ZoneInfo(report.timezone)) for each in (report.since, report.until))
    return f"{since:%Y-%m-%d %H:%M} to {until:%Y-%m-%d %H:%M}, {report.timezone}"


def _amounts(amount: Decimal, currency: str, others: dict[str, Decimal]) -> str:
    others = {code: own for code, own in others.items() if own}
    return moneys(({currency: amount} if amount or not others else {}) | others)


def lost_money(goodput: Goodput) -> str:
    return _amounts(goodput.lost_usd, goodput.currency, goodput.lost_in_other_currencies)


def trend(report: FleetReport) -> str:
    """Empty where there is nothing to compare."""
    if report.goodput is None or report.previous is None or report.previous.goodput is None:
        return ""
    # Of the figures as they are printed, so that a reader's own subtraction agrees.
    points = in_percent(report.goodput, _DECIMALS) - in_percent(report.previous.goodput, _DECIMALS)
    length = duration(round((report.until - report.since).total_seconds() / 3600) * 3600 or 3600)
    change = f"{'up' if points > 0 else 'down'} {abs(points):.1f} points on" if round(points, 1) else "as in"
    return f"{change} the {length} before"


def headline(report: FleetReport) -> str:
    if report.goodput is None:
        return "No GPU time was measured in this period, so goodput is unknown."
    text = f"Goodput was {', '.join(filter(None, [percent(report.goodput), trend(report)]))}."
    if not report.lost_gpu_hours:
        return f"{text} No held GPU time was lost."
    hours = f"{about(report.lost_gpu_hours)} of {about(report.held_gpu_hours)} held GPU-hours"
    return f"{text} {hours[0].upper()}{hours[1:]} were lost, which cost {lost_money(report)}."


def caveats(report: FleetReport) -> Iterator[str]:
    if report.lost_in_other_currencies:
        yield "Each currency is shown apart, since Warpvane knows no exchange rate."
    if report.unpriced:
        yield "Some of the lost time has no listed price, and costs the fallback."
    if report.unmeasured_gpu_hours > _NOTABLE_SHARE * report.held_gpu_hours:
        hours = about(report.unmeasured_gpu_hours)
        yield f"{hours} held GPU-hours had no reading, and count as neither useful nor lost."


def by_cause(report: FleetReport) -> list[Loss]:
    """Costliest first."""
    lines = []
    for cause, amount in losses_in_cents(report).items():
        others = {code: own[cause] for code, own in report.other_currencies_by_cause.items()}
        text, hours = _amounts(amount, report.currency, others), report.lost_gpu_hours_by_cause[cause]
        lines.append(Loss(CAUSE_NAMES[cause], amount, text, hours, cause))
    return sorted(lines, key=lambda each: (-each.amount, -each.gpu_hours))


def by_team(report: FleetReport) -> list[Loss]:
    """Costliest first, and then the rest as one."""
    cents = cents_of(report.lost_usd, [each.lost_usd for each in report.teams])
    lines = [
        Loss(
            team.group["team"] or NO_TEAM,
            amount,
            _amounts(amount, report.currency, team.lost_in_other_currencies),
            team.lost_gpu_hours,
            goodput=team.goodput,
        )
        for team, amount in zip(report.teams[:_MOST_TEAMS], cents, strict=False)
    ]
    if rest := report.teams[_MOST_TEAMS:]:
        amount, lost = sum(cents[_MOST_TEAMS:], Decimal(0)), sum(each.lost_gpu_hours for each in rest)
        useful = sum(each.useful_gpu_hours for each in rest)
        others = {
            code: sum((each.lost_in_other_currencies.get(code, Decimal(0)) for each in rest), Decimal(0))
            for code in report.lost_in_other_currencies
        }
        text, goodput = (
            _amounts(amount, report.currency, others),
            useful / (useful + lost) if useful + lost else None,
        )
        lines.append(Loss(counted(len(rest), "other team"), amount, text, lost, goodput=goodput))
    return lines


def incident_heading(incident: CostlyIncident) -> str:
    whose = [incident.workload or incident.cluster, incident.team and f"team {incident.team}"]
    state = [] if incident.resolved_at else ["still open"]
    return ", ".join(filter(None, [f"{in_words(incident.kind)} in {whose[0]}", whose[1], *state]))


def time_to_acknowledge(response: Response) -> str:
    if not response.alerts:
        return "There was no alert."
    if not (count := response.to_acknowledge.count):
        return f"Of {counted(response.alerts, 'alert')}, none was acknowledged."
    taken = usual_time(response.to_acknowledge)
    return f"People acknowledged {count:,} of {counted(response.alerts, 'alert')}, in {taken}."


def time_to_resolve(response: Response) -> str:
    still_open = f" {response.still_open:,} had not ended." * bool(response.still_open)
    if not (count := response.to_resolve.count):
        return "No alert ended." * bool(response.alerts)
    return f"{counted(count, 'alert')} ended, in {usual_time(response.to_resolve)}.{still_open}"


def response_lines(report: FleetReport) -> list[str]:
    response, repair = report.response, lemon_wording.time_to_repair(report.repair)
    return list(filter(None, [time_to_acknowledge(response), time_to_resolve(response), repair]))


def reclaimed(done: Reclaimed) -> str:
    cordons = f" It cordoned {counted(done.cordons, 'faulty node')}." * bool(done.cordons)
    if not done.evictions:
        return f"Reclaim freed no GPU.{cordons}"
    return (
        f"Reclaim freed {done.freed_gpus:,g} GPU{'s' * (done.freed_gpus != 1)} in "
        f"{counted(done.evictions, 'eviction')}, whose unused time had cost {moneys(done.idle_per_hour)} "
        f"an hour. Waiting work started after {done.placed:,} of them.{cordons}"
    )


def sections(report: FleetReport) -> Iterator[Section]:
    """The report in lines of plain text, for a channel."""
    lemons = report.reliability.lemons
    named = [f"{lemon_wording.place(o)} ({o.cluster}): {o.evidence[0]}" for o in lemons[:_MOST_LEMONS]]
    found = {
        "Lost by cause": [f"{each.name}: {each.text}" for each in by_cause(report)],
        "Lost by team": [
            f"{o.name}: {o.text}, at a goodput of {percent(o.goodput)}" for o in by_team(report)
        ],
        "Costliest incidents": [
            f"{money(each.lost_usd, each.currency)}: {incident_heading(each)} ({each.id[:6]})"
            for each in report.incidents
        ],
        "Lemons": [lemon_wording.verdict(report.reliability), *named, *report.reliability.notes],
        "Response": response_lines(report),
        "Reclaimed": [reclaimed(report.reclaimed)],
        "Notes": report.notes,
    }
    return (Section(title, tuple(lines)) for title, lines in found.items() if lines)
