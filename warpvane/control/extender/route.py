"""kube-scheduler's `prioritize` call, from bytes to bytes, so that any server can mount it.

Scores come from memory. A database that is slow or away must not hold up the scheduling of pods.
"""

import logging
from collections import Counter
from collections.abc import Iterator
from threading import Lock
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from schemas.clock import to_ms
from schemas.store import StoreUnavailableError
from schemas.text import duration
from sinks.clock import wall_clock
from sinks.database.connection import Database
from sinks.database.queries import open_incidents
from sinks.history.usage import read_usage
from warpvane.control.extender.scores import NEUTRAL, GpuRequest, Scores
from warpvane.control.live_objects import gpu_count
from warpvane.services.monitoring.probe import Metric, Values

logger = logging.getLogger(__name__)

PATH = "/extender/prioritize"
# The labels under which operators name a pod's job, as `collect-cluster` names its workload.
_JOB_LABELS = (
    "jobset.sigs.k8s.io/jobset-name",
    "training.kubeflow.org/job-name",
    "volcano.sh/job-name",
    "leaderworkerset.sigs.k8s.io/name",
    "batch.kubernetes.io/job-name",
)
# Far beyond any real call. Without them, one body could take gigabytes or hours.
MAX_NODES, MAX_CONTAINERS = 100_000, 500
_Containers = Annotated[list[dict[str, Any]], Meta(max_length=MAX_CONTAINERS)]


class _Metadata(Struct):
    name: str = ""
    namespace: str = ""
    labels: dict[str, str] | None = None


class _Node(Struct):
    metadata: _Metadata


class _Nodes(Struct):
    items: Annotated[list[_Node], Meta(max_length=MAX_NODES)] | None = None


class _Spec(Struct, rename="camel"):
    containers: _Containers | None = None
    init_containers: _Containers | None = None
    resource_claims: list[msgspec.Raw] | None = None


class _Pod(Struct):
    metadata: _Metadata
    spec: _Spec


class _Arguments(Struct, rename="pascal"):
    """Nodes come by name where the scheduler's configuration says `nodeCacheCapable`, and else whole."""

    pod: _Pod
    nodes: _Nodes | None = None
    node_names: Annotated[list[str], Meta(max_length=MAX_NODES)] | None = None


class Extender:
    def __init__(self, database: Database, cluster: str, fresh_s: int) -> None:
        self._database, self._cluster, self._fresh_s = database, cluster, fresh_s
        self._scores: Scores | None = None
        self._failure, self._logged = "", "it is starting"
        self._answers: Counter[str] = Counter()
        self._counting = Lock()

    def refresh(self) -> None:
        try:
            usage = read_usage(self._database, self._cluster)
            incidents = open_incidents(self._database, self._cluster)
            self._scores, self._failure = Scores(usage, incidents, self._fresh_s) if usage else None, ""
        except StoreUnavailableError as error:
            self._failure = str(error)
        problem = self._failure or self.unready() or ""
        # The problem's text has an age that keeps changing, and one log line for each outage is enough.
        if bool(problem) != bool(self._logged) or self._logged == "it is starting":
            logger.log(
                logging.WARNING if problem else logging.INFO, "%s", problem or "the scores are current"
            )
        self._logged = problem

    def prioritize(self, body: bytes) -> tuple[int, bytes]:
        """The status and JSON to answer with. A pod's spec can hold secrets, so no error quotes it."""
        try:
            asked = msgspec.json.decode(body, type=_Arguments)
        except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
            why = error if isinstance(error, msgspec.ValidationError) else "it is not JSON"
            return self._answer(
                "refused", 400, {"Error": f"the body must be a scheduler's ExtenderArgs: {why}"}
            )
        try:
            request = _gpu_request(asked.pod)
        except (ArithmeticError, AttributeError, TypeError, ValueError):
            return self._answer("refused", 400, {"Error": "the pod's resource requests can't be read"})
        names = asked.node_names or [node.metadata.name for node in (asked.nodes and asked.nodes.items) or ()]
        scores = None if self.unready() or not request.gpus else self._scores
        hosts = [{"Host": name, "Score": scores.of(name, request) if scores else NEUTRAL} for name in names]
        return self._answer("scored" if scores else "neutral", 200, hosts)

    def _answer(self, outcome: str, status: int, body: object) -> tuple[int, bytes]:
        with self._counting:
            self._answers[outcome] += 1
        return status, msgspec.json.encode(body)

    def stuck(self) -> str | None:
        return None

    def unready(self) -> str | None:
        if (scores := self._scores) is None:
            why = f"no readings of cluster {self._cluster} have been read"
        elif abs(age_s := (to_ms(wall_clock()) - scores.at_ms) / 1000) > self._fresh_s:
            why = f"the readings of cluster {self._cluster} are {duration(abs(age_s))} from now"
        else:
            return None
        return f"{self._failure or why}, so all nodes score alike"

    def metrics(self) -> Iterator[Metric]:
        counts: Values = {(name,): float(self._answers[name]) for name in ("scored", "neutral", "refused")}
        yield Metric("extender_answers_total", "The scheduler's calls.", ("outcome",), counts)


def _gpu_request(pod: _Pod) -> GpuRequest:
    spec, labels = pod.spec, pod.metadata.labels or {}
    gpus = gpu_count({"containers": spec.containers or [], "initContainers": spec.init_containers or []})
    job = next((labels[name] for name in _JOB_LABELS if labels.get(name)), "")
    return GpuRequest(gpus or float(bool(spec.resource_claims)), pod.metadata.namespace, job)
