"""Makes the weekly report's message for `notify` and `watch`."""

from datetime import datetime
from decimal import Decimal
from functools import partial

from schemas.incidents import Severity
from schemas.summaries import Loss, Summary
from sinks.database.connection import Database
from warpvane.reliability.lemons import find_ranking
from warpvane.reports.fleet import wording
from warpvane.reports.fleet.report import Audience, make_report
from warpvane.settings.all import Settings


def weekly_message(database: Database, settings: Settings, since: datetime, until: datetime) -> Summary:
    rank = partial(find_ranking, database, settings=settings.detection)
    report = make_report(database, settings.price_list(), rank, Audience(), since, until)
    others = report.lost_in_other_currencies.items()
    return Summary(
        id="",
        occasion="report",
        severity=Severity.INFO,
        summary=f"{wording.period(report)}. {report.headline}",
        open_count=0,
        ended_count=0,
        blocked_gpus=0,
        wasted_usd=report.lost_usd,
        usd_per_hour=Decimal(0),
        incidents=(),
        incident_ids=(),
        currency=report.currency,
        other_currencies=tuple(Loss(code, amount, Decimal(0)) for code, amount in others),
        goodput=report.goodput,
        sections=tuple(wording.sections(report)),
    )
