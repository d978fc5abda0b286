"""GPU nodes in the real cluster, with made-up readings that go through the real pipeline into the database.

Time is moved on, so that pods can idle for an hour and a warning can fall due.
"""

import json
from collections import defaultdict
from itertools import count
from pathlib import Path

from collectors.cluster.api import Api
from collectors.cluster.buckets import into_buckets
from collectors.cluster.nodes import read_node
from collectors.cluster.objects import read_pod
from collectors.cluster.owners import Owners
from collectors.settings import KubernetesSettings
from schemas.clock import MINUTE_MS, to_ms
from schemas.cluster import Watcher
from schemas.events import Binding, Bindings, GpuInfo, Inventory, Message, Record, Samples, Xid
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support.commands import run_json
from tests.support.scenarios import H100, pci
from tests.support.services import wait_for

ACCOUNT = "warpvane-reclaim"
OPTED_IN = {"warpvane/reclaim": "enabled"}
LOW, HIGH = 10, 1000


class ReclaimCluster:
    def __init__(self, kube, fleet, monkeypatch):
        self.kube, self.fleet, self.cluster = kube, fleet, kube.cluster
        self.pods_path = f"/api/v1/namespaces/{kube.name}/pods"
        # Utilisation by pod, where it isn't 0. None leaves the readings out.
        self.load, self.silent = {}, set()
        # Whatever else `collect-cluster` would state.
        self.queued, self.refusals = [], ()
        self._gpus, self._shared, self._seats, self._classes = {}, set(), {}, {}
        self.api = Api(KubernetesSettings(str(self.cluster.kubeconfig())), Path())
        store = SqlStore(fleet.database, Prices(PriceSettings()))
        self._runner = ClusterRunner("prod", store, DetectionSettings(window_s=60))
        self._seq, self._fed_ms = count(), to_ms(fleet.now) // MINUTE_MS * MINUTE_MS
        self._setenv = monkeypatch.setenv
        self._setenv("WARPVANE_KUBERNETES_KUBECONFIG", str(self.cluster.kubeconfig(ACCOUNT)))
        # Real time passes too, and much of it on a busy machine.
        self.set(fresh_s=480)
        self.cluster.patch(kube.namespace, metadata={"labels": OPTED_IN | {"team": "vision"}})

    def set(self, **settings):
        for name, value in settings.items():
            self._setenv(f"WARPVANE_RECLAIM_{name.upper()}", json.dumps(value))

    def node(self, name, gpus=1, labels=None, sharers=1, **spec):
        self._gpus[name] = [f"GPU-{name}-{index}" for index in range(gpus)]
        self._shared |= {name} if sharers > 1 else set()
        labels = {"kubernetes.io/hostname": name, **(labels or {})}
        return self.kube.node(name, {"nvidia.com/gpu": str(gpus * sharers)}, labels, **spec)

    def spec(self, gpus, priority, cpu=1, **more):
        if priority not in self._classes:
            # Or the scheduler's own preemption would do the evicting.
            self._classes[priority] = self.kube.create_cluster_wide(
                "scheduling.k8s.io/v1",
                "PriorityClass",
                {"name": f"{self.kube.name}-{priority}"},
                value=priority,
                preemptionPolicy="Never",
            )["metadata"]["name"]
        spec = self.kube.pod_spec(gpus, priorityClassName=self._classes[priority])
        spec["containers"][0]["resources"]["requests"] = {"cpu": str(cpu)}
        spec["nodeSelector"] |= more.pop("nodeSelector", {})
        return spec | more

    def create(self, name, spec, **metadata):
        manifest = {"metadata": {"name": name, **metadata}, "spec": spec}
        # Admission may not have heard of a new priority class yet.
        wait_for(lambda: self.cluster.http.post(self.pods_path, json=manifest).is_success, name)

    def run(self, name, node, gpus=1, load=0, priority=LOW, labels=None, annotations=None, **spec):
        metadata = {"labels": labels or {}, "annotations": annotations or {}}
        self.create(name, self.spec(gpus, priority, nodeName=node, **spec), **metadata)
        self.start(name, load)

    def start(self, name, load=0):
        self.load[name] = load
        self.kube.report(name, phase="Running", conditions=[{"type": "Ready", "status": "True"}])

    def wait(self, name, gpus=1, priority=HIGH, labels=None, **spec):
        self.create(name, self.spec(gpus, priority, **spec), labels=labels or {})
        wait_for(lambda: self.pod(name)["status"].get("conditions"), f"the scheduler's word on {name}")
        assert not self.pod(name)["spec"].get("nodeName")

    def budget(self, name, labels, allows):
        spec = {"selector": {"matchLabels": labels}, "minAvailable": 0}
        covered = [
            each for each in self.pods() if labels.items() <= each["metadata"].get("labels", {}).items()
        ]
        self.kube.create(
            "policy/v1", "PodDisruptionBudget", name, spec | {"minAvailable": len(covered) - allows}
        )
        path = f"/apis/policy/v1/namespaces/{self.kube.name}/poddisruptionbudgets/{name}"
        wait_for(lambda: self.cluster.call("GET", path)["status"].get("currentHealthy") == len(covered), name)

    def pods(self):
        return self.cluster.call("GET", self.pods_path)["items"]

    def pod(self, name):
        return self.cluster.call("GET", f"{self.pods_path}/{name}")

    def evicted(self):
        """Only the Eviction API leaves this reason. Preemption and deletion leave others, or none."""
        pods = [each for each in self.pods() if "deletionTimestamp" in each["metadata"]]
        for pod in pods:
            assert "EvictionByEvictionAPI" in [each.get("reason") for each in pod["status"]["conditions"]]
        return sorted(each["metadata"]["name"] for each in pods)

    def stop(self, *names):
        for name in names:
            self.cluster.delete(self.pod(name))

    def node_of(self, name):
        return wait_for(lambda: self.pod(name)["spec"].get("nodeName"), f"{name} to be bound")

    def events(self, namespace=None):
        items = self.cluster.call("GET", f"/api/v1/namespaces/{namespace or self.kube.name}/events")["items"]
        ours = (each for each in items if each["source"].get("component") == "warpvane-reclaim")
        return {(each["involvedObject"]["name"], each["reason"]): each["message"] for each in ours}

    def _feed(self, event):
        self._runner.feed_record(Record(self._fed_ms, Message(1, "yard", next(self._seq), 0, event)))

    def xid(self, node, code):
        self._feed(Xid(node, "xid", code, pci(0), ""))

    def pass_minutes(self, minutes, watched=True):
        """Plays both collectors and the worker."""
        owners = Owners(self.api, KubernetesSettings())
        pods = [pod for item in self.pods() if (pod := read_pod(item, owners))]
        listed = self.cluster.call("GET", "/api/v1/nodes")["items"]
        nodes = [read_node(item, KubernetesSettings().pool_label) for item in listed]
        bindings = self._bind([pod for pod in pods if pod.state == "running"])
        self.fleet.skip(60 * minutes)
        watcher = Watcher(
            name="collect-cluster", state="ok", stated_ms=to_ms(self.fleet.now), refusals=self.refusals
        )
        for bucket in into_buckets([*pods, *self.queued, *filter(None, nodes), watcher]) * watched:
            self._feed(bucket)
        while self._fed_ms + 30_000 <= to_ms(self.fleet.now):
            self._fed_ms += 30_000
            for node in self._gpus.keys() - self.silent:
                self._sample(node, bindings[node])
        self._runner.live = True
        self._runner.commit()

    def _bind(self, pods):
        self._seats = {pod.uid: self._seats[pod.uid] for pod in pods if pod.uid in self._seats}
        bindings = defaultdict(list)
        for pod in pods:
            shared = pod.node in self._shared
            free = [
                id for id in self._gpus[pod.node] if shared or not any(id in s for s in self._seats.values())
            ]
            ids = self._seats.setdefault(pod.uid, tuple(free[: int(pod.requests["nvidia.com/gpu"])]))
            # As kubelet, which names no UID.
            where = {"namespace": pod.namespace, "pod": pod.name, "shares": (0.5,) * shared}
            bindings[pod.node].append(Binding(f"{pod.namespace}/{pod.name}", ids, pod.name, **where))
        return bindings

    def _sample(self, node, bindings):
        ids, values = tuple(self._gpus[node]), []
        for id in ids:
            loads = [self.load[each.pod] for each in bindings if id in each.gpus]
            values += [None, None] if None in loads else [sum(loads), 120 + 5 * sum(loads)]
        self._feed(Inventory(node, tuple(GpuInfo(id, n, id, H100, pci(n)) for n, id in enumerate(ids))))
        self._feed(Bindings(node, tuple(bindings)))
        self._feed(Samples(node, 30_000, ids, ("utilization_pct", "power_w"), values))

    def short(self, text):
        return text.replace(f"{self.kube.name}/", "")

    def plan(self, *flags):
        """By waiter, its victims' pods; and by name, why the rest isn't served or taken."""
        plan = run_json("reclaim", *flags)
        taken = {
            each["waiter"]["workload"]: sorted(
                pod["name"] for victim in each["victims"] for pod in victim["pods"]
            )
            for each in plan["evictions"]
        }
        notes = (*plan["unserved"], *plan["spared"])
        return taken, {self.short(each["name"]).split(" (")[0]: self.short(each["why"]) for each in notes}

    def apply(self):
        """The steps that one pass took. Their words are in `said`."""
        done = run_json("reclaim", "--apply")["done"]
        self.said = self.short(" ".join(each["summary"] for each in done))
        return [each["step"] for each in done]
