"""The flags with which `analyze` reads Prometheus."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from datetime import UTC, datetime, timedelta, tzinfo
from typing import Annotated, NamedTuple

import typer

from collectors.recordings.exporter.histories import USUAL_INTERVAL_MS
from collectors.recordings.recording import History
from collectors.settings import PrometheusSettings
from schemas.clock import DAY_MS, to_ms
from schemas.errors import UserError
from warpvane.cli.shared.options import parse_period
from warpvane.cli.shared.progress import Meter

_LONGEST_PERIOD = timedelta(days=400)
# Past this, a pending period has too few samples to tell a fault from a pause.
_MAX_STEP_S = 300

Url = Annotated[
    str | None, typer.Option("--prometheus", metavar="URL", help="Read dcgm-exporter's history from here.")
]
Since = Annotated[
    str | None, typer.Option(metavar="TIME", help="From this time or age, as in 7d. Default: a day's worth.")
]
Until = Annotated[str | None, typer.Option(metavar="TIME", help="Until this time or age. Default: now.")]
Step = Annotated[
    int | None, typer.Option(metavar="SECONDS", help="The time between Prometheus's samples. Default: 30.")
]


class Flags(NamedTuple):
    since: str | None
    until: str | None
    step: int | None
    match: list[str] | None
    token_file: str | None
    user: str | None
    password_file: str | None
    tenant: str | None
    ca_file: str | None


@contextmanager
def open_history(
    url: str | None, flags: Flags, zone: tzinfo, progress_counters: Sequence[str], user_label: str
) -> Iterator[History | None]:
    if not url:
        if given := [name for name, value in flags._asdict().items() if value not in (None, [])]:
            raise UserError(f"--{given[0].replace('_', '-')} goes with --prometheus; files are judged whole")
        yield None
        return
    from collectors.prometheus.api import PrometheusApi
    from collectors.prometheus.history import Period, PrometheusHistory
    from collectors.prometheus.queries import matchers

    period, match = Period(*_period_ms(flags, zone), _step_ms(flags.step)), matchers(flags.match or ())
    access = PrometheusSettings(
        url,
        token_file=flags.token_file or "",
        user=flags.user or "",
        password_file=flags.password_file or "",
        tenant=flags.tenant or "",
        ca_file=flags.ca_file or "",
    )
    meter = Meter("Asking Prometheus", period.until_ms - period.since_ms)
    with PrometheusApi(access, accepts_partial=True) as api, closing(meter):
        yield PrometheusHistory(api, period, match, meter.advance, progress_counters, user_label)


def _period_ms(flags: Flags, zone: tzinfo) -> tuple[int, int]:
    since, until = parse_period(flags.since, flags.until, zone)
    now = datetime.now(UTC)
    until = min(until or now, now)
    if since and since >= until:
        raise UserError("--since is in the future")
    if since and until - since > _LONGEST_PERIOD:
        raise UserError(f"the period is longer than the limit of {_LONGEST_PERIOD.days} days")
    return to_ms(since) if since else to_ms(until) - DAY_MS, to_ms(until)


def _step_ms(step_s: int | None) -> int:
    if step_s is not None and not 1 <= step_s <= _MAX_STEP_S:
        raise UserError(f"--step must be from 1 to {_MAX_STEP_S} seconds")
    return step_s * 1000 if step_s else USUAL_INTERVAL_MS
