"""The overview's four summary cards, and the tables that they open."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from datetime import date, datetime
from typing import Literal, get_args

from msgspec import Struct

from schemas.clock import to_datetime
from schemas.incidents import SEVERITIES
from warpvane.web.views.fleet import FleetView
from warpvane.web.views.models import Basis, UnitKind
from warpvane.web.views.pools import Mean, PoolView

Unused = Literal["free", "idle"]


class Allocated(Struct):
    units: int
    total_units: int
    free_units: int
    # What the free units cost.
    free_usd_per_hour: float


class Utilization(Struct):
    """Means over physical GPUs. Plain utilisation is of those alone that report no SM activity."""

    sm_activity_pct: float | None
    sm_activity_gpus: int
    utilization_pct: float | None
    utilization_gpus: int
    unmeasured_gpus: int


class Idle(Struct):
    units: int
    usd_per_hour: float
    workloads: int


class Waiting(Struct):
    count: int
    mean_wait_s: float | None
    # The commonest first.
    causes: dict[str, int]


class NotFree(Struct):
    """The units that are neither allocated nor free."""

    # Their node is cordoned, not ready or silent, or their GPU is lost.
    unavailable: int
    # Their collector can't tell whether they are allocated.
    unknown: int
    # They were free when their cluster went stale.
    stale: int


class LastKnown(Struct):
    """How much of each card is from stale clusters, while others are fresh. `/metrics` leaves it out."""

    allocated_units: int
    idle_units: int
    waiting: int


class Overview(Struct):
    now: datetime
    currency: str
    allocated: Allocated
    utilization: Utilization
    idle: Idle
    waiting: Waiting
    nodes: int
    # Physical GPUs, by how they are divided.
    gpus: dict[UnitKind, int]
    unpriced_gpus: int
    # By severity. A symptom counts with its cause, unless the project filter hides that.
    open_incidents: dict[str, int]
    not_free: NotFree
    last_known: LastKnown


# A pool's free units of one model and kind. The name is published in /openapi.json.
class FreeStock(Struct):
    cluster: str
    pool: str
    project: str
    model: str
    kind: UnitKind
    profile: str
    units: int
    gpus: float
    usd_per_hour: float


class Loss(Struct):
    name: str
    units: int = 0
    gpus: float = 0
    usd_per_hour: float = 0


class Price(Struct):
    cluster: str
    pool: str
    model: str
    capacity: str
    gpus: int
    usd_per_hour: float
    priced: bool
    is_default: bool
    # Of the default prices.
    dated: date | None
    cloud: str | None


def _pools_with(view: FleetView, state: Unused) -> list[PoolView]:
    """What was free when its cluster went stale can't be promised to anyone."""
    return view.current_pools if state == "free" else view.pools


def overview(view: FleetView) -> Overview:
    sums, current = [each.sums for each in view.pools], [each.sums for each in view.current_pools]
    gpus = {kind: sum(each.physical[kind] for each in sums) for kind in get_args(UnitKind)}

    def mean(basis: Basis) -> tuple[float | None, int]:
        own = sum((each.activity[basis] for each in current), Mean())
        return own.pct, own.gpus

    def loss(state: Unused) -> tuple[int, float]:
        own = [each.sums for each in _pools_with(view, state)]
        return sum(o.count(state) for o in own), round(sum(o.loss_per_hour(state) for o in own), 4)

    by_sm, plain, cards = mean("sm_activity"), mean("utilization"), [each.card for each in view.pools]
    severities = Counter(each.severity for each in view.open_incidents() if view.stands_alone(each))
    stale_clusters = {each.cluster for each in cards} - {each.card.cluster for each in view.current_pools}
    stale = [each for each in view.pools if each.card.cluster in stale_clusters]
    return Overview(
        to_datetime(view.now_ms),
        view.prices.currency,
        Allocated(sum(o.allocated_units for o in cards), sum(o.units for o in cards), *loss("free")),
        Utilization(*by_sm, *plain, sum(gpus.values()) - by_sm[1] - plain[1]),
        Idle(*loss("idle"), sum(each.idle_units > 0 for pool in view.pools for each in pool.workloads)),
        _waiting(view),
        sum(each.nodes for each in cards),
        gpus,
        sum(each.unpriced_gpus for each in sums),
        {each.value: severities[each] for each in reversed(SEVERITIES)},
        NotFree(
            sum(each.count("unavailable") for each in sums),
            sum(each.count("unknown") for each in sums),
            sum(each.sums.count("free") for each in stale),
        ),
        LastKnown(
            sum(each.card.allocated_units for each in stale),
            sum(each.card.idle_units for each in stale),
            sum(each.jobs for each in view.waiting if each.cluster in stale_clusters),
        ),
    )


def _waiting(view: FleetView) -> Waiting:
    causes, timed, waited_s = Counter[str](), 0, 0.0
    for each in view.waiting:
        causes[each.cause] += each.jobs
        if each.waited_s is not None:
            timed, waited_s = timed + each.jobs, waited_s + each.waited_s * each.jobs
    return Waiting(causes.total(), round(waited_s / timed, 1) if timed else None, dict(causes.most_common()))


def free_units(view: FleetView) -> list[FreeStock]:
    found = [
        FreeStock(
            *(card.cluster, card.name, card.project, group.model, group.kind, group.profile),
            *(count, round(sums.gpus[group], 2), round(sums.usd_per_hour[group], 4)),
        )
        for card, _, _, sums in _pools_with(view, "free")
        for group, count in sums.units.items()
        if group.state == "free"
    ]
    return sorted(found, key=lambda each: -each.usd_per_hour)


def losses(view: FleetView, state: Unused, by: Literal["model", "project"]) -> list[Loss]:
    found: dict[str, Loss] = {}
    for card, _, _, sums in _pools_with(view, state):
        for group, count in sums.units.items():
            if group.state == state:
                name = group.model if by == "model" else card.project
                loss = found.setdefault(name, Loss(name))
                loss.units += count
                loss.gpus = round(loss.gpus + sums.gpus[group], 4)
                loss.usd_per_hour = round(loss.usd_per_hour + sums.usd_per_hour[group], 4)
    return sorted(found.values(), key=lambda each: -each.usd_per_hour)


def price_table(view: FleetView) -> Iterator[Price]:
    """The rate of each kind of GPU that the fleet has."""
    for pool in view.pools:
        counts: dict[tuple[str, str], int] = defaultdict(int)
        for placed in pool.nodes:
            for gpu in placed.node.gpus:
                counts[gpu.model, placed.node.capacity] += 1
        place = pool.card.cluster, pool.card.name
        for (model, capacity), count in sorted(counts.items()):
            rate = view.prices.rate(model, *place, capacity)
            listing = view.prices.listing(model, *place, capacity, view.now_ms)
            is_default = bool(listing and listing.is_default)
            kind = view.prices.billing.capacity_of(*place) or capacity
            cloud, dated = (listing and listing.source) or (None, None)
            yield Price(
                *place, model, kind, count, float(rate.usd_per_hour), rate.priced, is_default, dated, cloud
            )
