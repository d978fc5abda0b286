"""Follows a Kubernetes cluster's pods, nodes, queues and events, and reports them."""

import asyncio
import logging
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from collectors.cluster import events, objects
from collectors.cluster.api import FORBIDDEN, UNAUTHORIZED, Api
from collectors.cluster.buckets import BucketReporter
from collectors.cluster.constraints import SelectedLabels
from collectors.cluster.informer import Informer, OptionalInformer
from collectors.cluster.nodes import MAX_NODE_BYTES, read_node
from collectors.cluster.owners import Owners
from collectors.publishing.spool import Spool
from collectors.settings import KubernetesSettings
from schemas.cluster import WATCHER_NAME, Pod, WatchedObject, Watcher
from schemas.errors import UserError
from schemas.text import counted

logger = logging.getLogger(__name__)

_POLL_S = 1.0
_VOLCANO = ["/apis/scheduling.volcano.sh/v1beta1/podgroups"]
_KUEUE = [f"/apis/kueue.x-k8s.io/{version}/workloads" for version in ("v1beta2", "v1beta1")]


class ClusterWatcher:
    def __init__(self, settings: KubernetesSettings, account_dir: Path, spool: Spool) -> None:
        api = Api(settings, account_dir)
        self._spool = spool
        self._pods = Informer(
            api,
            ["/api/v1/pods"],
            partial(objects.read_pod, owners=Owners(api, settings)),
            keeps_departed=True,
        )
        read = partial(read_node, pool_label=settings.pool_label)
        self._nodes = Informer(api, ["/api/v1/nodes"], read, max_bytes=MAX_NODE_BYTES)
        again_s = settings.discover_every_s
        self._queues = {
            name: OptionalInformer(api, paths, partial(read, owners=Owners(api, settings)), again_s)
            for name, paths, read in (
                ("volcano", _VOLCANO, objects.read_pod_group),
                ("kueue", _KUEUE, objects.read_kueue_workload),
            )
        }
        self._events = OptionalInformer(
            *(api, ["/api/v1/events"], partial(events.read_event, owners=Owners(api, settings)), again_s),
            what="autoscalers and quotas are",
            fields=events.FIELDS,
        )
        self._required: list[Informer[Any]] = [self._pods, self._nodes]
        self._optional: dict[str, OptionalInformer[Any]] = {**self._queues, "events": self._events}
        self._informers = [*self._required, *self._optional.values()]
        self._labels = SelectedLabels()
        self._reporter = BucketReporter(spool)

    async def run(self, stop: asyncio.Event) -> None:
        stopping = threading.Event()
        # Daemons, because a thread that is blocked on a watch can't be interrupted.
        threads = [
            threading.Thread(target=informer.run, args=(stopping,), daemon=True)
            for informer in self._informers
        ]
        for thread in threads:
            thread.start()
        try:
            while not stop.is_set():
                await asyncio.sleep(_POLL_S)
                if not all(thread.is_alive() for thread in threads):
                    raise UserError("a watch has crashed, for the reason printed above")
                self._check_rights()
                # State snapshots need no backlog: while the broker is away, the next round is simply put off.
                if self._spool.is_empty and all(informer.usable for informer in self._informers):
                    self._report()
        finally:
            stopping.set()
        if not self._reporter.has_reported:
            errors = (each.error for each in self._required if each.error)
            raise UserError(f"the cluster was never read: {next(errors, 'we were stopped too soon')}")

    def problem(self) -> str | None:
        blind = next((informer for informer in self._informers if not informer.usable), None)
        return f"Kubernetes can't be read: {blind.error or 'no list has come yet'}" if blind else None

    def _check_rights(self) -> None:
        """Only at the start: later, a refusal is more likely an API server that is restarting."""
        for error in (informer.error for informer in self._required if not informer.has_worked):
            if error and error.status == FORBIDDEN:
                raise UserError(f"a right is missing: {error}; deploy/rbac.yaml grants what is needed")
            if error and error.status == UNAUTHORIZED:
                raise UserError(f"Kubernetes doesn't accept our credentials: {error}")

    def _pods_with_departed(self) -> list[Pod]:
        """A deleted pod is reported once more, or its exit would be lost. One of its name waits a round."""
        # Read first, since a pod that is no longer in this list is then among the departed.
        present, departed = self._pods.objects(), self._pods.departed
        last: dict[str, Pod] = {}
        later = []
        for pod in [departed.popleft() for _ in range(len(departed))]:
            if pod.node and last.setdefault(pod.key, pod) is not pod:
                later.append(pod)
        departed.extendleft(reversed(later))
        if last:
            self._pods.changed.set()
        return [*(pod for pod in present if pod.key not in last), *last.values()]

    def _known(self, stated_ms: int) -> list[WatchedObject]:
        pods, notes = self._pods_with_departed(), self._events.objects()
        queued = [each for informer in self._queues.values() for each in informer.objects()]
        watcher = Watcher(
            name=WATCHER_NAME,
            state="ok",
            stated_ms=stated_ms,
            unread=tuple(name for name, informer in self._optional.items() if informer.unread),
            refusals=events.refusals(notes, pods, stated_ms),
        )
        nodes = self._labels.trim(self._nodes.objects(), pods)
        known: list[WatchedObject] = [*events.with_notes(notes, pods, queued, stated_ms), *nodes, watcher]
        if not self._reporter.has_reported:
            kinds = Counter(each.KIND for each in known)
            found = counted(kinds["node"], "GPU node"), counted(kinds["pod"], "GPU pod")
            logger.info("found %s, %s and %s", *found, counted(kinds["queued"], "queued workload"))
        return known

    def _report(self) -> None:
        if not self._reporter.is_due and not any(informer.changed.is_set() for informer in self._informers):
            return
        for informer in self._informers:
            informer.changed.clear()
        self._reporter.report(self._known)
