"""Evicts the gang that an operator picked, if `reclaim` itself would be free to take it."""

from collections.abc import Collection

from collectors.cluster.api import NO_ANSWER, ApiError
from schemas.errors import UserError
from schemas.text import counted
from sinks.database.connection import Database
from sinks.database.reclaim_log import Eviction
from warpvane.control.actions.errors import ActionError
from warpvane.control.actions.kinds import POD
from warpvane.control.actions.live import LiveTarget
from warpvane.control.actions.targets import Ref
from warpvane.control.evictions import evict_unless_gone, send_eviction
from warpvane.control.reclaim import wording
from warpvane.control.reclaim.cluster_state import ClusterSnapshot
from warpvane.control.reclaim.victims import NotEvictableError, VictimChecker
from warpvane.control.stored_cluster import ACT_WITHIN_S
from warpvane.settings.all import Settings


def reclaim(live: LiveTarget, database: Database, settings: Settings, foreign_pods: Collection[str]) -> str:
    # The snapshot finds the pod by its UID, so `reclaim`'s own account, which can only list pods, will do.
    pod = live.target.start
    try:
        snapshot = ClusterSnapshot(database, live.api, live.target.address.cluster, settings.reclaim.fresh_s)
        if snapshot.staleness:
            raise NotEvictableError(snapshot.staleness)
        gang = next((each for each in snapshot.gangs if any(one.uid == pod.uid for one in each)), None)
        if gang is None:
            raise NotEvictableError("it has ended or been replaced")
        if any(each.name in foreign_pods for each in gang):
            raise NotEvictableError("its gang has pods in another project")
        victim = VictimChecker(snapshot, settings, settings.price_list()).candidate(gang).victim
        for entry in snapshot.journal.states:
            begun = entry.action.victims if isinstance(entry.action, Eviction) and not entry.is_last else ()
            if any(each.uids & victim.uids for each in begun):
                raise NotEvictableError("`warpvane reclaim` has warned its owner, and keeps to that deadline")
        for each in gang:
            send_eviction(live.api, each.namespace, each.name, each.uid, dry_run=True)
        if snapshot.age_s > ACT_WITHIN_S:
            raise NotEvictableError("the cluster took too long to read")
    except (NotEvictableError, UserError) as why:
        raise ActionError(f"{pod} is left alone, since {why}") from why
    live.has_written = True
    for done, each in enumerate(gang):
        try:
            evict_unless_gone(live.api, each.namespace, each.name, each.uid)
        except ApiError as error:
            # A partial eviction is neither a refusal nor a success.
            status = NO_ANSWER if done else error.status
            raise ApiError(status, f"stopped with {done} of {len(gang)} pods evicted: {error}") from error
    for each in gang:
        note = f"Evicted, as it {wording.disuse(victim)}."
        live.announce(Ref(POD, each.name, each.uid), "v1", "reclaim", note)
    pods, gpus = counted(len(gang), "pod"), wording.gpus(victim.gpus)
    return f"Evicted {wording.named(victim)}: {pods}, which frees {gpus}."
