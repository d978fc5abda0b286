"""What one incident adds to its team's totals. No Kafka and no Faust."""

from collections.abc import Iterable
from decimal import Decimal
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from schemas.ledger import round_usd
from schemas.summaries import Loss
from schemas.team_totals import TeamTotals

# Low enough that sums of millionths stay exact in a Decimal's 28 digits.
_MAX_USD = 10**12
_NOTHING = Decimal(0)

_Name = Annotated[str, Meta(max_length=1000)]


class _Incident(Struct):
    """Only the fields that we use, with strings for enums, so that a newer event still decodes."""

    id: _Name
    revision: Annotated[int, Meta(ge=0, lt=2**62)]
    wasted_usd: Decimal
    usd_per_hour: Decimal
    currency: Annotated[str, Meta(max_length=3)] = "USD"
    team: _Name | None = None
    caused_by: str | None = None
    resolved_at: str | None = None
    resolution: str | None = None

    def __post_init__(self) -> None:
        if not all(usd.is_finite() and 0 <= usd < _MAX_USD for usd in (self.wasted_usd, self.usd_per_hour)):
            raise ValueError(f"money must be from 0 to {_MAX_USD:,}")


class _Event(Struct):
    type: Annotated[str, Meta(pattern=r"^warpvane\.incident\.")]
    data: _Incident


class Share(Struct, frozen=True):
    incident_id: str
    revision: int
    adds: TeamTotals


def share_of(event: bytes) -> Share:
    """Raises ValueError for anything but an incident's event."""
    try:
        incident = msgspec.json.decode(event, type=_Event).data
    except (msgspec.DecodeError, RecursionError) as error:
        raise ValueError(str(error)) from error
    # A symptom's loss is already in its cause's.
    counts = incident.caused_by is None and incident.resolution != "false_positive"
    is_open = counts and incident.resolved_at is None
    adds = TeamTotals(
        team=incident.team or None,
        open_incidents=int(is_open),
        wasted_usd=round_usd(incident.wasted_usd if counts else _NOTHING),
        usd_per_hour=round_usd(incident.usd_per_hour if is_open else _NOTHING),
        currency=incident.currency,
    )
    return Share(incident.id, incident.revision, adds)


class TotalsByTeam:
    """The sum of each incident's latest share, by team."""

    def __init__(self, shares: Iterable[Share] = ()) -> None:
        self.teams: dict[str | None, TeamTotals] = {}
        for share in shares:
            self.teams |= self.after(None, share)

    def after(self, old: Share | None, new: Share) -> dict[str | None, TeamTotals]:
        """The totals that `new` changes by replacing `old`. There are two if the incident changed team."""
        changed: dict[str | None, TeamTotals] = {}
        for share, sign in ((old, -1), (new, 1)):
            if share:
                team = share.adds.team
                totals = changed.get(team) or self.teams.get(team) or TeamTotals(team, 0, _NOTHING, _NOTHING)
                changed[team] = _plus(totals, share.adds, sign)
        return {team: totals for team, totals in changed.items() if totals != self.teams.get(team)}


def _plus(totals: TeamTotals, adds: TeamTotals, sign: int) -> TeamTotals:
    """Currencies are kept in the order of their codes, so that the order of events decides nothing."""
    known = Loss(totals.currency, totals.wasted_usd, totals.usd_per_hour), *totals.other_currencies
    losses = {each.currency: each for each in known}
    old = losses.get(adds.currency, Loss(adds.currency, _NOTHING, _NOTHING))
    losses[adds.currency] = Loss(
        adds.currency, old.wasted_usd + sign * adds.wasted_usd, old.usd_per_hour + sign * adds.usd_per_hour
    )
    nonzero = [each for _, each in sorted(losses.items()) if each.wasted_usd or each.usd_per_hour]
    first, *others = nonzero or [losses[adds.currency]]
    open_incidents = totals.open_incidents + sign * adds.open_incidents
    return TeamTotals(
        totals.team, open_incidents, first.wasted_usd, first.usd_per_hour, first.currency, tuple(others)
    )
