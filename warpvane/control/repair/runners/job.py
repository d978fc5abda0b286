"""Runs a Job that is made from the operator's CronJob. Its fixed name keeps it from being repeated."""

from collections.abc import Mapping

from collectors.cluster.api import CONFLICT, NOT_FOUND, Api, ApiError, Json
from collectors.cluster.objects import conditions_of
from warpvane.control.repair.runners.runner import Outcome
from warpvane.control.repair.scheduler import RefusedError

# On the CronJob, `elsewhere` keeps the Job off the node, as for a power cycle through its BMC.
_RUNS_ON = "warpvane/runs-on"
# Longer than any timeout, or a Job that had ended unseen would look as if it had never begun.
_KEPT_S = 8 * 86_400


class Job:
    def __init__(self, api: Api, cron_job: str, key: str, node: str, variables: Mapping[str, str]) -> None:
        self._api, self._node, self._variables = api, node, variables
        self._namespace, _, self._cron_job = cron_job.partition("/")
        self._own_name, self._base = f"repair-{key}", f"/apis/batch/v1/namespaces/{self._namespace}"

    @property
    def name(self) -> str:
        return f"the Job {self._namespace}/{self._own_name}"

    def _read(self) -> Json | None:
        try:
            return self._api.whole(f"{self._base}/jobs/{self._own_name}")
        except ApiError as error:
            if error.status != NOT_FOUND:
                raise
        return None

    def outcome(self, has_begun: bool) -> Outcome:
        if (job := self._read()) is None:
            return Outcome("failed", "was deleted") if has_begun else Outcome("absent")
        return _outcome_of(job)

    def start(self, timeout_s: int) -> None:
        try:
            cron_job = self._api.whole(f"{self._base}/cronjobs/{self._cron_job}")
            self._api.send("POST", f"{self._base}/jobs", self._manifest(cron_job, timeout_s))
        except ApiError as error:
            if error.is_refusal:
                raise RefusedError(str(error).rstrip(".")) from error
            if error.status != CONFLICT:
                raise

    def _manifest(self, cron_job: Json, timeout_s: int) -> Json:
        template = cron_job["spec"]["jobTemplate"]
        pod = template["spec"]["template"]
        # A remedy that reboots the node ends its own pod, which must not be tried again.
        pod["spec"]["restartPolicy"] = "Never"
        if (cron_job["metadata"].get("annotations") or {}).get(_RUNS_ON) != "elsewhere":
            pod["spec"]["nodeName"] = self._node
        # Kubernetes would expand $(NAME).
        added = [{"name": name, "value": each.replace("$", "$$")} for name, each in self._variables.items()]
        for container in (*pod["spec"].get("initContainers", ()), *pod["spec"]["containers"]):
            own = (each for each in container.get("env", ()) if each["name"] not in self._variables)
            container["env"] = [*added, *own]
        return {
            "metadata": template.get("metadata", {}) | {"name": self._own_name},
            "spec": {
                "template": pod,
                "backoffLimit": 0,
                "activeDeadlineSeconds": timeout_s,
                "ttlSecondsAfterFinished": _KEPT_S,
            },
        }

    def stop(self, is_node_gone: bool = False) -> None:
        if (job := self._read()) is None or _outcome_of(job).state != "running":
            return
        # One that runs elsewhere may be replacing the node. One on the node must not run on its successor.
        if not is_node_gone or job["spec"]["template"]["spec"].get("nodeName") == self._node:
            self._api.send("DELETE", f"{self._base}/jobs/{self._own_name}?propagationPolicy=Background")


def _outcome_of(job: Json) -> Outcome:
    met = {name: each for name, each in conditions_of(job).items() if each.get("status") == "True"}
    if "Complete" in met:
        return Outcome("succeeded")
    # A pod on a node that is down never ends, and until then its Job is only a `FailureTarget`.
    if failure := met.get("Failed") or met.get("FailureTarget"):
        return Outcome("failed", f"failed ({failure.get('reason')})")
    return Outcome("running")
