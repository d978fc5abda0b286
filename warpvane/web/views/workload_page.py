"""One workload's page: its current allocations, its cost and its baselines."""

from datetime import datetime

from msgspec import Struct

from detectors.baselines.table import split_rule_key, with_hours
from schemas.clock import DAY_MS, to_datetime
from schemas.ledger import Cost, add_up
from schemas.store import Baseline, PastRun
from schemas.text import qualified
from sinks.history.baselines import BaselineScope, find_baselines
from sinks.ledger.charges import find_workload_charges
from sinks.runs.search import WorkloadKey
from warpvane.finance.cost.statement import CostLine, statements
from warpvane.web.views.fleet import FleetView, NotFoundError
from warpvane.web.views.models import Workload
from warpvane.web.views.runs import runs_of

_COST_DAYS = 30
_MAX_BASELINES = 50


# One metric's built-in baseline. The name is published in /openapi.json.
class Usual(Struct):
    metric: str
    mean: float | None
    deviation: float | None
    learned_s: float
    # 24 weekday hours and then 24 weekend hours in UTC, or none.
    hours: list[float | None]


class RuleBaseline(Struct):
    """What one of the user's rules has learned for `baseline(metric)`."""

    rule: str
    metric: str
    mean: float
    learned_s: float


class WorkloadBaseline(Struct):
    model: str
    used_at: datetime
    usual: list[Usual]
    # Oldest first.
    runs: tuple[PastRun, ...]
    of_rules: list[RuleBaseline]


class WorkloadDetail(Struct):
    cluster: str
    namespace: str
    workload: str
    # One for each pool in which it has GPUs now.
    holdings: list[Workload]
    # In the present currency, if any was booked in it. `costs_30_days` has every currency.
    cost_30_days: Cost
    costs_30_days: list[CostLine]
    baselines: list[WorkloadBaseline]


def workload_detail(view: FleetView, cluster: str, namespace: str, workload: str) -> WorkloadDetail:
    name, prices = (namespace, workload), view.prices
    holdings = [o for pool in view.pools for o in pool.workloads if (o.namespace, o.workload) == name]
    since = to_datetime(max((view.cluster_view(cluster).at_ms or view.now_ms) - (_COST_DAYS - 1) * DAY_MS, 0))
    by_project = find_workload_charges(view.database, cluster, *name, since.date())
    charges = {key: own for key, own in by_project.items() if view.shows(key[0])}
    is_known: object = holdings or charges or any((o.namespace, o.workload) == name for o in view.all_work())
    is_known = is_known or runs_of(view, cluster, WorkloadKey(cluster, *name).condition, most=1)
    full_name, baselines = qualified(*name), []
    if full_name and (is_known or view.scope is None):
        found = find_baselines(view.database, BaselineScope(cluster, full_name), _MAX_BASELINES)
        # A baseline for a model that the project lacks was learned from another project's work.
        models = {model for pool in view.pools for model in pool.card.models}
        baselines = [
            _baseline(with_hours(each))
            for _, each in found
            if each.workload == full_name and (view.scope is None or each.model in models)
        ]
    if not (is_known or baselines):
        raise NotFoundError(f"nothing is known of that workload in the last {_COST_DAYS} days")
    costs = [each.total for each in statements(charges, ["project"], prices.currency)]
    costs = costs or [CostLine({}, add_up((), prices.currency))]
    return WorkloadDetail(cluster, *name, holdings, costs[0].cost, costs, baselines)


def _baseline(stored: Baseline) -> WorkloadBaseline:
    built_in, of_rules = [], []
    for key in sorted(stored.levels | stored.hours):
        (rule, metric), level = split_rule_key(key), stored.levels.get(key)
        if rule and level:
            of_rules.append(RuleBaseline(rule, metric, level.mean, level.learned_s))
            continue
        hours = [round(each.mean, 1) if each.learned_s else None for each in stored.hours.get(metric, ())]
        mean, deviation, learned_s = (
            (level.mean, level.deviation, level.learned_s) if level else (None, None, 0)
        )
        is_seasonal = any(each is not None for each in hours)
        built_in.append(Usual(metric, mean, deviation, learned_s, hours if is_seasonal else []))
    return WorkloadBaseline(stored.model, to_datetime(stored.used_ms), built_in, stored.runs, of_rules)
