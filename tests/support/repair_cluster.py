"""Nodes in real Kubernetes or Slurm whose GPUs a test breaks and mends, seen through the real pipeline."""

import asyncio
import json
import os
import signal
import subprocess
import sys
import traceback
import warnings
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from collectors.cluster.api import Api
from collectors.cluster.buckets import into_buckets
from collectors.cluster.nodes import read_node
from collectors.cluster.objects import read_pod
from collectors.cluster.owners import Owners
from collectors.settings import KubernetesSettings
from collectors.slurm.controller import read_controller
from collectors.slurm.watcher import read_objects
from schemas.clock import MINUTE_MS, to_ms
from schemas.cluster import Pod, Watcher
from schemas.events import Binding, Bindings, Boot, GpuInfo, Inventory, Message, Record, Samples, Status, Xid
from sinks.database.queries import open_incidents
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from sinks.nodes.records import find_nodes
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support.commands import run, run_json
from tests.support.scenarios import H100, pci
from tests.support.services import wait_for
from warpvane.control.journal import Journal
from warpvane.control.repair import records, slurm

ACCOUNT = "warpvane-repair"
OPTED_IN = {"warpvane/repair": "enabled"}
GPUS = 4
TAKES, HANDS_OVER = ["cordoning", "draining"], ["handing_over", "repairing"]
EVICTS = ["evicting", "draining"]


class _RepairCluster:
    def __init__(self, fleet, monkeypatch):
        self.fleet, self._monkeypatch = fleet, monkeypatch
        # By node: its boots, the GPUs that have fallen off its bus, and whether it sends nothing.
        self.boots, self.lost, self.silent = {}, set(), set()
        self._runner = ClusterRunner(
            "prod", SqlStore(fleet.database, Prices(PriceSettings())), DetectionSettings(window_s=60)
        )
        self._seq, self._fed_ms = count(), to_ms(fleet.now) // MINUTE_MS * MINUTE_MS
        self._tables, self._settings = (), {}
        self.configure(
            fresh_s=480, clean_s=180, check_s=600, drain_s=600, state_dir=str(Path("state").resolve())
        )

    def configure(self, *tables, **settings):
        self._tables, self._settings = tables or self._tables, self._settings | settings
        own = "".join(f"{key} = {json.dumps(value)}\n" for key, value in self._settings.items())
        self.fleet.configure(*self._tables, f"[repair]\n{own}")

    def _feed(self, event):
        self._runner.feed_record(Record(self._fed_ms, Message(1, "fleet", next(self._seq), 0, event)))

    def xid(self, node, code=79, gpu=0, **fields):
        self._feed(Xid(node, "xid", code, pci(gpu), "", **fields))
        self.lost |= {(node, gpu)} if code == 79 and not fields else set()

    def break_gpu(self, *nodes, code=79):
        """Lets enough time pass for `repair` to act on it."""
        self.pass_minutes(2)
        for node in nodes:
            self.xid(node, code)
        self.pass_minutes(5)

    def reboot(self, node, mends=True):
        self.boots[node] = self.boots.get(node, 0) + 1
        self._feed(Boot(node, f"boot-{self.boots[node]}"))
        self._feed(Status(node, ()))
        self.lost -= {each for each in self.lost if mends and each[0] == node}

    def pass_minutes(self, minutes):
        """Plays both collectors and the worker."""
        objects, scheduler = self._read_objects()
        self.fleet.skip(60 * minutes)
        watcher = Watcher(
            name="collect-cluster", state="ok", stated_ms=to_ms(self.fleet.now), scheduler=scheduler
        )
        for bucket in into_buckets([*objects, watcher]):
            self._feed(bucket)
        pods = [each for each in objects if isinstance(each, Pod) and each.state == "running"]
        while self._fed_ms + 30_000 <= to_ms(self.fleet.now):
            self._fed_ms += 30_000
            for node in self.boots.keys() - self.silent:
                self._sample(node, [each for each in pods if each.node == node.partition(".")[0]])
        self._runner.live = True
        self._runner.commit()

    def _sample(self, node, pods):
        ids = [f"GPU-{node}-{index}" for index in range(GPUS)]
        bindings = tuple(self._binding(pod, ids) for pod in pods)
        held, values = {id for each in bindings for id in each.gpus}, []
        for index, id in enumerate(ids):
            values += [None, None] if (node, index) in self.lost else [95, 650] if id in held else [0, 70]
        self._feed(Inventory(node, tuple(GpuInfo(id, n, id, H100, pci(n)) for n, id in enumerate(ids))))
        self._feed(Bindings(node, bindings))
        self._feed(Samples(node, 30_000, tuple(ids), ("utilization_pct", "power_w"), values))

    def apply(self):
        """The steps that one pass took. Their words are in `said`."""
        done = run_json("repair", "--apply")["done"]
        self.said = " ".join(each["summary"] for each in done)
        return [each["step"] for each in done]

    def apply_after(self, minutes):
        self.pass_minutes(minutes)
        return self.apply()

    def spared(self):
        return {each["name"].removeprefix("node "): each["why"] for each in run_json("repair")["spared"]}

    def steps(self):
        return [each["step"] for each in run_json("repair", "log")["entries"]]

    def state(self, node):
        return find_nodes(self.fleet.database, node=node)[0].state

    def alerts(self):
        """The open ones, by cause."""
        return {each.cause: each for each in open_incidents(self.fleet.database, "prod") if each.is_alert}

    def script(self, task, body=""):
        """The operator's command. Each run adds its variables to `runs`, and ends once `finish` is called."""
        path = Path(f"{task}.sh").resolve()
        path.write_text(
            "#!/bin/sh\n"
            'echo "$REPAIR_NODE $REPAIR_REMEDY $REPAIR_GPU_INDEXES$WARPVANE_DATABASE_URL" >> "$0.runs"\n'
            f"{body}\n"
            'for _ in $(seq 3000); do [ -s "$0.end" ] && exit $(cat "$0.end"); sleep 0.05; done\n'
        )
        path.chmod(0o755)
        self.configure(**{f"{task}_command": [str(path)]})

    def runs(self, task):
        path = Path(f"{task}.sh.runs")
        return wait_for(lambda: path.exists() and path.read_text(), f"the {task} to begin").splitlines()

    def finish(self, task, status=0):
        Path(f"{task}.sh.end").write_text(str(status))
        self.wait_for_end(task)

    def wait_for_end(self, task):
        wait_for(lambda: list(Path("state").glob(f"*-{task}/status")), f"the {task} to end")

    def apply_through_kills(self):
        """Runs a pass in a child, which gets SIGKILL at the first point where none has yet, until one ends.

        The points are before and after each entry in the log, each change of a node's state, and each
        call that changes the cluster or starts a command. Returns those calls.
        """
        points, effects = Path("kill-points"), Path("effects")
        points.touch()
        effects.write_text("")
        while True:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", DeprecationWarning)
                child = os.fork()
            if not child:
                try:
                    _arm_kills(self._monkeypatch, points, effects)
                    done = run("repair", "--apply")
                    Path("child-errors").write_text(done.stderr)
                    os._exit(done.returncode)
                finally:
                    Path("child-errors").write_text(traceback.format_exc())
                    os._exit(1)
            if (status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])) != -signal.SIGKILL:
                assert status == 0, Path("child-errors").read_text()
                return effects.read_text().splitlines()


def _arm_kills(monkeypatch, points, effects):
    def kill_once(point):
        if point not in points.read_text().splitlines():
            with points.open("a") as file:
                print(point, file=file)
            os.kill(os.getpid(), signal.SIGKILL)

    def watch(owner, name, describe, is_effect=True):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            if not (what := describe(*arguments)):
                return original(*arguments, **options)
            kill_once(f"before {what}")
            result = original(*arguments, **options)
            with effects.open("a") as file:
                file.write(f"{what}\n" * is_effect)
            kill_once(f"after {what}")
            return result

        monkeypatch.setattr(owner, name, watched)

    def request(api, method, path, body=None):
        is_dry = "dryRun" in path or (body or {}).get("deleteOptions", {}).get("dryRun")
        if is_dry or path.endswith(("reviews", "events")):
            return ""
        if path.endswith("/eviction"):
            return f"evict {body['metadata']['name']}"
        if path.endswith("/jobs"):
            return f"job {body['metadata']['name'].rpartition('-')[2]}"
        if path.endswith("/status"):
            return f"{len(body['status']['conditions'])} conditions"
        return "cordon" if body["spec"]["unschedulable"] else "uncordon"

    def scontrol(program, *arguments):
        if program == "sinfo" or arguments[0] == "show":
            return ""
        return f"{program} {arguments[2] if arguments[0] == 'update' else arguments[0].partition('=')[0]}"

    writing = Journal.writing

    @contextmanager
    def logging(journal, action, step, account, summary):
        with writing(journal, action, step, account, summary) as transaction:
            yield transaction
            kill_once(f"before the commit of {step}: {summary[:22]}")
        kill_once(f"after the commit of {step}: {summary[:22]}")

    monkeypatch.setattr(Journal, "writing", logging)
    watch(Api, "send", request)
    watch(slurm, "slurm_command", scontrol)
    watch(
        subprocess, "run", lambda line: line[0] == sys.executable and f"run {line[4].name.partition('-')[2]}"
    )
    watch(records, "record_step", lambda *arguments: f"state {arguments[3]}", is_effect=False)


class KubernetesRepairs(_RepairCluster):
    def __init__(self, kube, fleet, monkeypatch):
        super().__init__(fleet, monkeypatch)
        self.kube, self.cluster, self._gpu_of = kube, kube.cluster, {}
        self._pods = f"/api/v1/namespaces/{kube.name}/pods"
        self._api = Api(KubernetesSettings(str(self.cluster.kubeconfig())), Path())
        monkeypatch.setenv("WARPVANE_KUBERNETES_KUBECONFIG", str(self.cluster.kubeconfig(ACCOUNT)))

    def add(self, *names, pool="a", labels=OPTED_IN):
        for name in names:
            self.kube.node(name, {"nvidia.com/gpu": str(GPUS)}, {"karpenter.sh/nodepool": pool, **labels})
            self.reboot(name)

    def reboot(self, node, mends=True):
        super().reboot(node, mends)
        self.patch(node, "/status", status={"nodeInfo": {"bootID": f"boot-{self.boots[node]}"}})

    def node(self, name):
        return self.cluster.call("GET", f"/api/v1/nodes/{name}")

    def patch(self, name, part="", **changes):
        self.cluster.call("PATCH", f"/api/v1/nodes/{name}{part}?fieldManager=kubectl", changes)

    def cordon(self, name, is_on=True):
        self.patch(name, spec={"unschedulable": is_on or None})

    def is_cordoned(self, name):
        return self.node(name)["spec"].get("unschedulable", False)

    def conditions(self, name):
        return {each["type"]: each for each in self.node(name)["status"]["conditions"]}

    def run(self, name, node, gpu=None, **metadata):
        """With no GPU, it is a service's pod. Its grace period is long, since the test's clock runs ahead."""
        spec = self.kube.pod_spec(int(gpu is not None), nodeName=node, terminationGracePeriodSeconds=1_200)
        if gpu is None and "ownerReferences" not in metadata:
            owner = {
                "apiVersion": "example.com/v1",
                "kind": "Service",
                "name": name,
                "uid": name,
                "controller": True,
            }
            metadata["ownerReferences"] = [owner]
        self.kube.create("v1", "Pod", name, spec, **metadata)
        self.kube.report(name, phase="Running", conditions=[{"type": "Ready", "status": "True"}])
        self._gpu_of[name] = gpu

    def pods(self):
        return self.cluster.call("GET", self._pods)["items"]

    def evicted(self):
        return sorted(
            each["metadata"]["name"] for each in self.pods() if "deletionTimestamp" in each["metadata"]
        )

    def stop(self, *names):
        for name in names:
            self.cluster.call("DELETE", f"{self._pods}/{name}?gracePeriodSeconds=0")

    def cron_job(self, task, **metadata):
        """The operator's template for that task, and the right to make Jobs beside it."""
        spec = {"restartPolicy": "OnFailure", "containers": [{"name": "main", "image": "tools"}]}
        template = {"spec": {"backoffLimit": 6, "template": {"spec": spec}}}
        spec = {"suspend": True, "schedule": "0 0 1 1 *", "jobTemplate": template}
        self.kube.create("batch/v1", "CronJob", task, spec, **metadata)
        self.cluster.create(
            {
                "apiVersion": "rbac.authorization.k8s.io/v1",
                "kind": "RoleBinding",
                "metadata": {"name": task, "namespace": self.kube.name},
                "roleRef": {"kind": "ClusterRole", "name": "warpvane-repair-jobs"},
                "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": "warpvane"}],
            }
        )
        self.configure(**{f"{task}_job": f"{self.kube.name}/{task}"})

    def jobs(self):
        items = self.cluster.call("GET", f"/apis/batch/v1/namespaces/{self.kube.name}/jobs")["items"]
        return {each["metadata"]["name"].rpartition("-")[2]: each for each in items}

    def job_pod(self, task):
        return wait_for(
            lambda: [each for each in self.pods() if f"-{task}-" in each["metadata"]["name"]], task
        )[0]

    def end_job(self, task, phase="Succeeded"):
        """Plays kubelet, and waits for the Job controller."""
        self.kube.report(self.job_pod(task)["metadata"]["name"], phase=phase)
        wait_for(lambda: self.jobs()[task]["status"].get("conditions"), f"the end of the {task}")
        if phase == "Succeeded":
            wait_for(lambda: self.jobs()[task]["status"].get("completionTime"), f"the end of the {task}")

    def _read_objects(self):
        owners = Owners(self._api, KubernetesSettings())
        pods = [read_pod(item, owners) for item in self.pods()]
        nodes = map(read_node, self.cluster.call("GET", "/api/v1/nodes")["items"])
        return list(filter(None, [*pods, *nodes])), "kubernetes"

    def _binding(self, pod, ids):
        gpus = (ids[self._gpu_of[pod.name]],)
        return Binding(f"{pod.namespace}/{pod.name}", gpus, pod.name, namespace=pod.namespace, pod=pod.name)


class SlurmRepairs(_RepairCluster):
    """The collectors add a domain to Slurm's names, as hosts often do."""

    NODE = "gpu-1.example.com"

    def __init__(self, slurm, fleet, monkeypatch):
        super().__init__(fleet, monkeypatch)
        self.slurm = slurm
        monkeypatch.setenv("PATH", slurm.path)
        self.configure(partitions=["train"])
        self.wait_for_answer()
        for node in (self.NODE, "gpu-2.example.com"):
            self.reboot(node)

    def shown(self):
        """The first node's state and reason."""
        return self.slurm.paste("sinfo -h -N -n gpu-1 -o '%T %E'").stdout.strip()

    def wait_for_answer(self):
        """Slurm takes a node that was resumed for unresponsive until it has pinged it."""
        wait_for(lambda: "*" not in self.shown().split()[0], self.shown)

    def update(self, words):
        done = self.slurm.paste(f"scontrol update NodeName=gpu-1 {words}")
        assert done.returncode == 0, done.stderr

    def _read_objects(self):
        return read_objects(*asyncio.run(read_controller())), "slurm"

    def _binding(self, pod, ids):
        return Binding(pod.run, tuple(ids[index] for index in pod.slurm.gpus), pod.workload)
