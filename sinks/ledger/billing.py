"""Whom GPU time is charged to, and by which calendar."""

import re
from datetime import date, datetime, time, tzinfo
from fnmatch import fnmatchcase
from typing import Annotated, Literal

from msgspec import Meta, Struct

from schemas.clock import find_zone, next_month, to_ms
from schemas.errors import UserError
from schemas.events import Name
from schemas.ledger import Account, Capacity

MAX_RULES = 2_000
Policy = Literal["apart", "shared"]


class PoolRule(Struct, frozen=True):
    name: str = "*"
    cluster: str = "*"
    project: Name | None = None
    # No label says that a node is owned.
    capacity: Capacity | None = None

    def __post_init__(self) -> None:
        if not (self.project or self.capacity):
            raise ValueError("a pool needs a project or a capacity")

    def covers(self, cluster: str, pool: str) -> bool:
        return fnmatchcase(pool, self.name) and fnmatchcase(cluster, self.cluster)


class TeamRule(Struct, frozen=True):
    name: Name
    cost_centre: Name | None = None
    namespaces: tuple[str, ...] = ()
    accounts: tuple[str, ...] = ()


class BillingSettings(Struct, frozen=True):
    timezone: str = "UTC"
    """Where the [bills'](cost.md#statements) days and months begin."""
    unallocated: Policy = "apart"
    """Whether what nobody held is billed `apart`, or `shared` out."""
    pools: Annotated[tuple[PoolRule, ...], Meta(max_length=MAX_RULES)] = ()
    """Each pool's [project](cost.md#who-pays), and whether it is owned."""
    teams: Annotated[tuple[TeamRule, ...], Meta(max_length=MAX_RULES)] = ()
    """Each team's cost centre, namespaces and Slurm accounts."""

    def __post_init__(self) -> None:
        find_zone(self.timezone)

    @property
    def zone(self) -> tzinfo:
        return find_zone(self.timezone)

    def attribute(self, cluster: str, account: Account) -> Account:
        """Fills in what labels left open. The first rule that says a thing wins."""
        if not (self.teams or self.pools):
            return account
        team = next((rule.name for rule in self.teams if _claims(rule, account)), account.team)
        centres = (rule.cost_centre for rule in self.teams if rule.name == team and rule.cost_centre)
        return account._replace(
            team=team,
            cost_centre=account.cost_centre or next(centres, ""),
            project=self.project_of(cluster, account.pool) or account.project,
            capacity=self.capacity_of(cluster, account.pool) or account.capacity,
        )

    def project_of(self, cluster: str, pool: str) -> str:
        return next((rule.project for rule in self.pools if rule.project and rule.covers(cluster, pool)), "")

    def capacity_of(self, cluster: str, pool: str) -> str:
        return next(
            (rule.capacity for rule in self.pools if rule.capacity and rule.covers(cluster, pool)), ""
        )


def _claims(rule: TeamRule, account: Account) -> bool:
    # A Slurm job comes with its account as both its namespace and its team.
    # A pod with such a label is on a node that Kubernetes lists, and has no user in its workload's name.
    is_slurm = account.team == account.namespace and (not account.capacity or "/" in account.workload)
    patterns = rule.accounts if is_slurm else () if account.team else rule.namespaces
    return bool(account.namespace) and any(fnmatchcase(account.namespace, each) for each in patterns)


def month_of(moment: datetime, zone: tzinfo) -> str:
    return f"{moment.astimezone(zone):%Y-%m}"


def month_span_ms(month: str, zone: tzinfo) -> tuple[int, int]:
    if not re.fullmatch(r"(19[7-9]\d|2[01]\d\d)-(0[1-9]|1[0-2])", month, re.ASCII):
        raise UserError(f"{month!r} is not a month; write it as 2026-04")
    first = date.fromisoformat(f"{month}-01")
    return midnight_ms(first, zone), midnight_ms(next_month(first), zone)


def midnight_ms(day: date, zone: tzinfo) -> int:
    return to_ms(datetime.combine(day, time(), zone))
