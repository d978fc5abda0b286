"""The work that waits for each pool, which is the part of hidden demand that can be seen."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from msgspec import Struct

from detectors.scheduling.causes import Cause
from detectors.scheduling.work import gpu_units
from schemas.cluster import STALE_CLUSTER_MS
from sinks.database.connection import Database
from sinks.database.queries import Scope, find_objects
from sinks.history.usage import read_usage
from warpvane.reports.waiting import Queued, explain_queue, last_reported_ms


class Backlog(Struct, frozen=True):
    """Work that could go to several pools counts in each."""

    count: int
    # By resource, since slices and shares don't add up to GPUs.
    requests: dict[str, float]
    causes: dict[Cause, int]

    @property
    def is_at_maximum(self) -> bool:
        """No label gives an autoscaler's maximum, but it says so when it turns work away."""
        return "autoscaler_max" in self.causes


# By pool and model.
Backlogs = dict[tuple[str, str], Backlog]


def find_backlogs(database: Database, cluster: str) -> Backlogs:
    objects, usage = find_objects(database, Scope(cluster)).get(cluster, []), read_usage(database, cluster)
    return backlogs_of(
        explain_queue(objects, usage), last_reported_ms(objects), usage.at_ms if usage else None
    )


def backlogs_of(queue: Iterable[Queued], reported_ms: int | None, usage_ms: int | None) -> Backlogs:
    """Empty if `collect-cluster` had stopped reporting by the time that the usage was last stored."""
    if reported_ms is not None and (usage_ms or 0) - reported_ms > STALE_CLUSTER_MS:
        return {}
    by_pool = defaultdict(list)
    for each in queue:
        for pool in each.fitting_nodes:
            by_pool[pool].append(each)
    return {pool: _add_up(own) for pool, own in by_pool.items()}


def _add_up(queue: list[Queued]) -> Backlog:
    requests: dict[str, float] = defaultdict(float)
    causes = Counter[Cause]()
    for each in queue:
        causes[each.why.cause] += each.work.jobs
        for name, amount in gpu_units(each.work.requests).items():
            requests[name] += amount
    return Backlog(causes.total(), dict(requests), dict(causes.most_common()))
