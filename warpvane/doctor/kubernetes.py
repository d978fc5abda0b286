"""Checks Kubernetes accounts, by asking the API server who we are and what we may do. Nothing is stored."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from collectors.cluster.api import NOT_FOUND, UNAUTHORIZED, Api, ApiError
from collectors.settings import KubernetesSettings
from schemas.errors import UserError
from schemas.text import listed
from warpvane.control.actions.settings import ActionCluster
from warpvane.control.repair.settings import RepairSettings
from warpvane.doctor.findings import Finding, failed, ok, skipped, warning
from warpvane.doctor.repair import check_repair_commands
from warpvane.doctor.rights import ACTIONS, CORDON, RECLAIM, REPAIR, REPAIR_JOBS, WATCHER, Account, Right
from warpvane.doctor.scope import ANSWER_S, Part, Scope, Service

_MOST_LISTED = 8


class _Login:
    def __init__(self, scope: Scope, place: KubernetesSettings) -> None:
        self._api = Api(place, Path(scope.settings.collect.service_account_dir), ANSWER_S)
        self._groups = {"", *(each["name"] for each in self._api.send("GET", "/apis").get("groups", ()))}
        try:
            answer = self._api.send(
                "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {"metadata": {}}
            )
            self.name: str = answer["status"]["userInfo"]["username"]
        except ApiError as error:
            # Kubernetes has answered this since 1.28.
            if error.status != NOT_FOUND:
                raise
            self.name = "this account"

    def may(self, right: Right, namespace: str = "") -> bool:
        resource, _, part = right.resource.partition("/")
        asked = {"verb": right.verb, "group": right.group, "resource": resource, "subresource": part}
        asked |= {"namespace": namespace}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        return bool(
            self._api.send("POST", path, {"spec": {"resourceAttributes": asked}})["status"]["allowed"]
        )

    def _lacking(self, rights: list[Right], namespace: str = "") -> str:
        """A right to what this cluster hasn't installed is not missed."""
        return listed(
            [str(each) for each in rights if each.group in self._groups and not self.may(each, namespace)],
            _MOST_LISTED,
        )

    def check_account(self, check: str, account: Account) -> list[Finding]:
        fix = f"bind the ClusterRole of {account.manifest} to this account, or run as that file's own"
        if lacking := self._lacking(account.needed):
            return [failed(check, f"{check} can't work, since {self.name} may not {lacking}", fix)]
        found = [
            warning(check, f"{self.name} may not {lacking}, so {loss}", fix)
            for loss, rights in account.optional.items()
            if (lacking := self._lacking(rights))
        ]
        return found or [ok(check, f"{self.name} has the rights for {check}")]

    def check_cron_job(self, setting: str, cron_job: str) -> Finding:
        namespace, _, name = cron_job.partition("/")
        if lacking := self._lacking(REPAIR_JOBS, namespace):
            fix = (
                f"bind the ClusterRole for Jobs of {REPAIR.manifest} to this account, in that namespace alone"
            )
            return failed(setting, f"{self.name} may not {lacking} in {namespace}", fix)
        try:
            found = self._api.whole(f"/apis/batch/v1/namespaces/{namespace}/cronjobs/{name}")
        except ApiError as error:
            return failed(setting, str(error), f"make that CronJob, or correct {setting}")
        if not found["spec"].get("suspend"):
            return warning(setting, f"CronJob {cron_job} also runs on its schedule", "set its spec.suspend")
        return ok(setting, f"{self.name} may make Jobs from CronJob {cron_job}")


@contextmanager
def _noting_failure(found: list[Finding], check: str, where: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        found.append(failed(check, str(error).partition("; see")[0], f"check {where}"))
    except ApiError as error:
        if error.status == UNAUTHORIZED:
            detail = f"Kubernetes doesn't accept our credentials: {error}"
            found.append(failed(check, detail, f"renew the token or certificate in {where}"))
        else:
            fix = f"check the server's address and authority in {where}, and any NetworkPolicy on the way"
            found.append(failed(check, str(error), fix))


def check_accounts(scope: Scope, as_collector: Callable[[], Iterator[Finding]]) -> Iterator[Finding]:
    settings, found = scope.settings, list[Finding]()
    if scope.services:
        has_own = scope.has_own_account
    else:
        is_asked = scope.needs(Part.KUBERNETES) and not settings.actions.enabled
        has_own = scope.has_kubeconfig or scope.has_pods_token or is_asked
    is_the_pods = scope.in_pod and not scope.has_kubeconfig
    if has_own:
        where = (
            "the pod's service account" if is_the_pods else "the kubeconfig, or --kubeconfig and --context"
        )
        with _noting_failure(found, "connection", where):
            found += _own_rights(scope, _Login(scope, settings.kubernetes), is_the_pods)
            if is_the_pods and not found:
                found += as_collector()
    if settings.actions.enabled and (Service.SERVE in scope.services or not scope.services):
        for cluster in filter(lambda each: each.has_credentials, settings.actions.clusters):
            check = f"actions in {cluster.name}"
            with _noting_failure(found, check, f"cluster {cluster.name} of actions.clusters"):
                found += _actions(scope, cluster, check)
    fix = "pass --for SERVICE to see which rights it lacks"
    yield from found or [
        skipped("account", "this pod's account is not that of a service which needs rights", fix)
    ]


def _own_rights(scope: Scope, login: _Login, is_the_pods: bool) -> Iterator[Finding]:
    reclaim, repair = scope.settings.reclaim, scope.settings.repair
    if Service.REPAIR in scope.services or (not scope.services and login.name == repair.account):
        yield from _repair_rights(login, repair)
        if not scope.services:
            return
    if scope.services:
        reclaims, watches = Service.RECLAIM in scope.services, scope.runs_the_watcher
    elif is_the_pods:
        watches = login.name.endswith(Service.COLLECT_CLUSTER) or login.may(WATCHER.telling)
        reclaims = login.name == reclaim.account or (not watches and login.may(RECLAIM.telling))
    else:
        reclaims = login.name == reclaim.account
        watches = not reclaims
    if watches:
        yield from login.check_account(Service.COLLECT_CLUSTER, WATCHER)
    if reclaims:
        yield from _check_name(login, Service.RECLAIM, reclaim.account)
        yield from login.check_account(Service.RECLAIM, RECLAIM)
        if reclaim.cordon:
            yield from login.check_account("reclaim.cordon", CORDON)


def _check_name(login: _Login, service: Service, wanted: str) -> Iterator[Finding]:
    if login.name != wanted:
        detail = f"--apply runs only as {wanted}, and these credentials are those of {login.name}"
        yield failed(service, detail, f"run as that account, or change {service}.account")


def _repair_rights(login: _Login, settings: RepairSettings) -> Iterator[Finding]:
    yield from _check_name(login, Service.REPAIR, settings.account)
    yield from login.check_account(Service.REPAIR, REPAIR)
    for task, cron_job in (("remedy", settings.remedy_job), ("diagnostic", settings.diagnostic_job)):
        if cron_job:
            yield login.check_cron_job(f"repair.{task}_job", cron_job)
    yield from check_repair_commands(settings)


def _actions(scope: Scope, cluster: ActionCluster, check: str) -> list[Finding]:
    """The settings may be shared with services that have no business with these credentials."""
    is_asked = Service.SERVE in scope.services
    if not cluster.in_cluster:
        if not is_asked and scope.in_container and not Path(cluster.kubeconfig).expanduser().exists():
            return [skipped(check, f"the kubeconfig for {check} is not mounted in this container")]
        return _Login(scope, KubernetesSettings(cluster.kubeconfig, cluster.context)).check_account(
            check, ACTIONS
        )
    if not scope.in_pod:
        finding = failed if is_asked else skipped
        return [
            finding(
                check, f"in_cluster is set for {check}, but this is no pod", "run `serve` in that cluster"
            )
        ]
    if is_asked or scope.has_pods_token:
        login = _Login(scope, KubernetesSettings())
        if is_asked or login.name.endswith("actions") or login.may(ACTIONS.telling):
            return login.check_account(check, ACTIONS)
    return [
        skipped(
            check, f"this pod's account is not the one for {check}", "pass --for serve to see what it lacks"
        )
    ]
