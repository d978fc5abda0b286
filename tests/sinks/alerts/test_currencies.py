"""Incidents that were priced in different currencies are never summed."""

from decimal import Decimal

from msgspec.structs import replace

from schemas.incidents import encode_json
from schemas.summaries import Loss
from sinks.alerts.summaries import summary_event
from sinks.settings import NotifySettings
from stream_jobs.team_totals.shares import TotalsByTeam, share_of
from tests.support.multi_fault_alert import BEGAN, alert


def priced(id, currency, wasted, per_hour):
    return replace(
        alert(), id=id, currency=currency, wasted_usd=Decimal(wasted), usd_per_hour=Decimal(per_hour)
    )


INCIDENTS = priced("a", "EUR", 10, 4), priced("b", "USD", 7, 2), priced("c", "EUR", 1, 1)


def test_a_summary_has_a_sum_for_each_currency():
    summary = summary_event("opened", "storm", "key", INCIDENTS, NotifySettings(), BEGAN).data
    assert summary.summary.endswith("at about 5.00 EUR and $2.00 an hour.")
    assert (summary.currency, summary.wasted_usd, summary.usd_per_hour) == ("EUR", 11, 5)
    assert summary.other_currencies == (Loss("USD", 7, 2),)
    ended = summary_event("resolved", "storm", "key", INCIDENTS, NotifySettings(), BEGAN).data
    assert ended.summary.endswith("They cost about 11.00 EUR and $7.00.")


def test_a_teams_totals_follow_an_incident_into_another_currency():
    def share(incident):
        return share_of(encode_json({"type": "warpvane.incident.changed", "data": incident}))

    by_team = TotalsByTeam(map(share, INCIDENTS))
    (totals,) = by_team.teams.values()
    assert (totals.currency, totals.wasted_usd, totals.other_currencies) == ("EUR", 11, (Loss("USD", 7, 2),))
    (totals,) = by_team.after(share(INCIDENTS[1]), share(priced("b", "EUR", 6, 2))).values()
    assert (totals.currency, totals.wasted_usd, totals.other_currencies) == ("EUR", 17, ())
