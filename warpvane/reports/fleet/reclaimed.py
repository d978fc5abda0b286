"""What `reclaim` freed in a period."""

from collections import defaultdict
from collections.abc import Callable
from decimal import Decimal

from sinks.database.connection import Database
from sinks.database.queries import Scope
from sinks.database.reclaim_log import RECLAIM_LOG, Cordon, Eviction
from warpvane.reports.fleet.models import Reclaimed

# Reclaim has an hourly cap, and so never comes near this.
_MOST_ENTRIES = 1_000_000


def find_reclaimed(database: Database, scope: Scope, shows_node: Callable[[str, str], bool]) -> Reclaimed:
    """Only what was done counts, and no warning that was withdrawn."""
    evictions: dict[tuple[str, str], Eviction] = {}
    placed, cordons = set(), set()
    for entry in RECLAIM_LOG.find(database, scope, _MOST_ENTRIES):
        action, key = entry.action, (entry.cluster, entry.action.id)
        if isinstance(action, Cordon):
            if entry.step == "cordoned" and shows_node(entry.cluster, action.node):
                cordons.add(key)
        elif entry.step == "placed":
            placed.add(key)
        elif entry.step == "evicted" and all(
            shows_node(entry.cluster, pod.node) for victim in action.victims for pod in victim.pods
        ):
            evictions[key] = action
    per_hour: dict[str, Decimal] = defaultdict(Decimal)
    for each in evictions.values():
        per_hour[each.currency] += each.saves_per_hour
    return Reclaimed(
        evictions=len(evictions),
        freed_gpus=round(sum(each.frees_gpus for each in evictions.values()), 3),
        placed=len(placed & evictions.keys()),
        idle_per_hour=dict(sorted(per_hour.items())),
        cordons=len(cordons),
    )
