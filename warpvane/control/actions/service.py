"""Runs every action: checks who asks, logs the request, carries it out, and logs the outcome."""

import logging
import os
import threading
from collections.abc import Callable, Collection, Mapping
from http import HTTPStatus
from pathlib import Path
from typing import NamedTuple, TypeVar

from collectors.cluster.api import FORBIDDEN, NO_ANSWER, UNAUTHORIZED, Api, ApiError
from collectors.settings import KubernetesSettings
from schemas.errors import UserError
from schemas.store import StoreUnavailableError
from schemas.text import counted
from sinks.database import action_log
from sinks.database.action_log import Attempt, Cap, CapError, Outcome
from sinks.database.connection import Database
from warpvane.control.actions.errors import ActionError
from warpvane.control.actions.events_and_logs import Log, WorkEvent, read_events, read_log
from warpvane.control.actions.kubectl import Kubectl
from warpvane.control.actions.live import LiveTarget
from warpvane.control.actions.offers import ACTIONS, READS, Action, Offer, change_for, offer
from warpvane.control.actions.reclaiming import reclaim
from warpvane.control.actions.settings import ActionCluster
from warpvane.control.actions.targets import Address, Target
from warpvane.settings.all import Settings

logger = logging.getLogger(__name__)

# For each cluster. An API server that hangs must not take every thread that the dashboard has.
MAX_AT_ONCE = 4
_CHANGES = tuple(each for each in ACTIONS if each not in READS)
_Result = TypeVar("_Result")


class Request(NamedTuple):
    by: str
    is_operator: bool
    address: Address
    # None if there is no such work, or none that this person may see.
    target: Target | None
    pool: str = ""
    project: str = ""
    # The pods of its namespace that run in projects which this person may not operate, and their workloads.
    foreign_pods: Collection[str] = ()
    foreign_workloads: Collection[str] = ()

    def found(self) -> Target:
        if self.target is None:
            why = f"there is no {self.address} in cluster {self.address.cluster}; it may have ended"
            raise ActionError(why, HTTPStatus.NOT_FOUND)
        return self.target


class Actions:
    def __init__(self, database: Database, settings: Settings, own: Mapping[str, Api] | None = None) -> None:
        """`own` has, by cluster, the credentials of someone who acts from a terminal."""
        self._database, self._settings = database, settings
        self._apis = dict(own or {})
        configured = [each.name for each in settings.actions.clusters if settings.actions.is_on(each.name)]
        self._semaphores = {name: threading.Semaphore(MAX_AT_ONCE) for name in (*configured, *self._apis)}

    def is_on(self, address: Address) -> bool:
        return address.kind != "run" and address.cluster in self._semaphores

    def offers(self, target: Target) -> list[Offer]:
        return [self._offer(target, action) for action in ACTIONS]

    def _offer(self, target: Target, action: Action) -> Offer:
        return offer(target, action, self._kubectl(target.address), self._settings.reclaim)

    def _kubectl(self, address: Address) -> Kubectl:
        own = self._settings.actions.of(address.cluster)
        return Kubectl(own.context if own else "", address.namespace)

    def events(self, request: Request) -> list[WorkEvent]:
        return self._audited(
            request, "events", read_events, lambda got: f"Read {counted(len(got), 'event')}."
        )

    def log(self, request: Request, lines: int) -> Log:
        return self._audited(
            request,
            "logs",
            lambda live: read_log(live, lines, self._settings.actions.timeout_s),
            lambda got: f"Read {counted(len(got.text.splitlines()), 'line')} of container {got.container}.",
        )

    def change(self, request: Request, action: Action, uid: str, value: str, confirm: str) -> str:
        def check(target: Target) -> None:
            if action in READS:
                raise ActionError(f"{action} are read with GET", HTTPStatus.UNPROCESSABLE_ENTITY)
            if confirm != request.address.name:
                raise ActionError(f"confirm by typing {request.address.name}", HTTPStatus.BAD_REQUEST)
            if uid != target.start.uid:
                raise ActionError(f"{target.start} has been replaced since the page showed it, so look again")
            if target.workload in request.foreign_workloads and action not in ("delete", "reclaim"):
                raise ActionError(f"{target.owner} also has pods in another project", HTTPStatus.FORBIDDEN)

        def do(live: LiveTarget) -> str:
            if action == "reclaim":
                return reclaim(live, self._database, self._settings, request.foreign_pods)
            change = change_for(live.target, action)
            found = live.find(change.ref)
            message = change.apply(live, found, value.strip(), self._kubectl(request.address))
            live.announce(found.ref, found.body["apiVersion"], action, message)
            return message

        return self._audited(request, action, do, str, check)

    def _admit(self, request: Request, action: Action) -> Target:
        address, target = request.address, request.found()
        if not request.is_operator:
            raise ActionError("this needs the operator role", HTTPStatus.FORBIDDEN)
        if not self.is_on(address):
            where = "outside Kubernetes" if address.kind == "run" else f"for cluster {address.cluster}"
            raise ActionError(f"actions are off {where}, so run the command yourself", HTTPStatus.FORBIDDEN)
        if why_not := self._offer(target, action).why_not:
            raise ActionError(why_not)
        if not target.start.uid:
            raise ActionError(f"collect-cluster doesn't state the UID of {target.start}, so upgrade it")
        return target

    def _audited(
        self,
        request: Request,
        action: Action,
        do: Callable[[LiveTarget], _Result],
        summarize: Callable[[_Result], str],
        check: Callable[[Target], None] = lambda target: None,
    ) -> _Result:
        try:
            check(target := self._admit(request, action))
        except ActionError as error:
            self._begin(request, action, str(error), is_refused=True)
            raise
        id, live = self._begin(request, action, self._offer(target, action).effect), None
        semaphore = self._semaphores[request.address.cluster]
        is_acquired = semaphore.acquire(blocking=False)
        try:
            if not is_acquired:
                why = f"{MAX_AT_ONCE} actions are waiting for this cluster already, so try again"
                raise ActionError(why, HTTPStatus.SERVICE_UNAVAILABLE)
            result = do(live := LiveTarget(self._api(request.address.cluster), target, request.by))
        except (ActionError, ApiError) as cause:
            failure, outcome = _explained(cause, bool(live and live.has_written))
            self._finish(id, outcome, str(failure))
            raise failure from cause
        finally:
            if is_acquired:
                semaphore.release()
        self._finish(id, "done", summarize(result))
        return result

    def _begin(self, request: Request, action: Action, detail: str, is_refused: bool = False) -> int:
        address, limits = request.address, self._settings.actions
        uid = request.target.start.uid if request.target else ""
        attempt = Attempt(
            request.by, address.cluster, request.pool, request.project, action, str(address), uid
        )
        cap = Cap(READS, limits.reads_per_hour) if action in READS else Cap(_CHANGES, limits.changes_per_hour)
        try:
            return action_log.begin(self._database, attempt, cap, detail, is_refused)
        except CapError as error:
            raise ActionError(str(error), HTTPStatus.TOO_MANY_REQUESTS) from error

    def _finish(self, id: int, outcome: Outcome, detail: str) -> None:
        """The caller must get the outcome even if it can't be stored, or they would repeat the action."""
        try:
            action_log.finish(self._database, id, outcome, detail)
        except StoreUnavailableError as error:
            logger.warning("action %d ended as %s, which couldn't be recorded: %s", id, outcome, error)

    def _api(self, cluster: str) -> Api:
        """Made on first use, so that one cluster's broken credentials don't keep the dashboard down."""
        if cluster not in self._apis and (own := self._settings.actions.of(cluster)):
            try:
                self._apis[cluster] = self._connect(own)
            except UserError as error:
                why = f"{str(error).partition('; see')[0]}; see cluster {cluster} in actions.clusters"
                raise ActionError(why, HTTPStatus.SERVICE_UNAVAILABLE) from error
        return self._apis[cluster]

    def _connect(self, own: ActionCluster) -> Api:
        # Or the client would fall back on whichever kubeconfig it finds.
        if own.in_cluster and "KUBERNETES_SERVICE_HOST" not in os.environ:
            raise UserError("in_cluster is set, but this is no pod")
        place = KubernetesSettings() if own.in_cluster else KubernetesSettings(own.kubeconfig, own.context)
        return Api(place, Path(self._settings.collect.service_account_dir), self._settings.actions.timeout_s)


def _explained(cause: ActionError | ApiError, has_written: bool) -> tuple[ActionError, Outcome]:
    if isinstance(cause, ActionError):
        return ActionError(str(cause), cause.status), "failed" if cause.status >= 500 else "refused"
    said = str(cause).rstrip(".")
    if cause.status in (NO_ANSWER, UNAUTHORIZED) or cause.status >= 500:
        if has_written and cause.status != UNAUTHORIZED:
            return ActionError(
                f"it may have been done all the same: {said}", HTTPStatus.BAD_GATEWAY
            ), "unknown"
        return ActionError(f"the cluster failed: {said}", HTTPStatus.BAD_GATEWAY), "failed"
    status = HTTPStatus.FORBIDDEN if cause.status == FORBIDDEN else HTTPStatus.CONFLICT
    return ActionError(f"Kubernetes refused: {said}", status), "refused"
