"""One test's namespace, nodes and custom resources in the shared cluster, and a watcher's view of them."""

import json
import uuid
from contextlib import contextmanager

import msgspec

from schemas.cluster import ClusterState
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from tests.support.commands import service
from tests.support.kubernetes import RBAC, path_of
from tests.support.services import wait_for

WATCHER = "warpvane-collect-cluster"
READY = {"conditions": [{"type": "Ready", "status": "True"}]}


def owned_by(made):
    named = {key: made["metadata"][key] for key in ("name", "uid")}
    return [{"apiVersion": made["apiVersion"], "kind": made["kind"], "controller": True, **named}]


class KubeNamespace:
    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.name = cluster, folder, f"test-{uuid.uuid4().hex[:8]}"
        self._cluster_wide = []
        self.namespace = self.create_cluster_wide("v1", "Namespace", {"name": self.name})

    def close(self):
        self.cluster.delete(self.namespace)
        # Until the namespace refuses new pods, controllers would replace the ones that we delete.
        pods = f"/api/v1/namespaces/{self.name}/pods"
        probe = {"metadata": {"name": "probe"}, "spec": self.pod_spec()}
        wait_for(
            lambda: self.cluster.http.post(f"{pods}?dryRun=All", json=probe).is_client_error, "a refusal"
        )
        self.cluster.call("DELETE", f"{pods}?gracePeriodSeconds=0")
        self.cluster.call("DELETE", f"/api/v1/namespaces/{self.name}/events")
        for made in self._cluster_wide[1:]:
            self.remove(made)

    def remove(self, made):
        self.cluster.delete(made)
        _, path = path_of(made)
        wait_for(lambda: self.cluster.http.get(path).status_code == 404, f"the end of {path}")

    def create_cluster_wide(self, version, kind, metadata, **fields):
        made = self.cluster.create({"apiVersion": version, "kind": kind, "metadata": metadata, **fields})
        self._cluster_wide.append(made)
        return made

    def create(self, version, kind, name, spec, status=None, **metadata):
        metadata |= {"name": name, "namespace": self.name}
        manifest = {"apiVersion": version, "kind": kind, "metadata": metadata, "spec": spec}
        return self.cluster.create(manifest | ({"status": status} if status else {}))

    def node(self, name, offers, labels=None, **spec):
        room = {"cpu": "64", "memory": "512Gi", "pods": "110", **offers}
        metadata = {"name": name, "labels": {"tenant": self.name, **(labels or {})}}
        status = {"capacity": room, "allocatable": room, **READY}
        return self.create_cluster_wide("v1", "Node", metadata, spec=spec, status=status)

    def pod_spec(self, gpus=1, **more):
        container = {
            "name": "main",
            "image": "model",
            "args": ["--token=hunter2"],
            "env": [{"name": "PASSWORD", "value": "hunter2"}],
            "resources": {"limits": {"nvidia.com/gpu": gpus}},
        }
        return {"containers": [container], "nodeSelector": {"tenant": self.name}, **more}

    def pod(self, name, gpus=1, **metadata):
        return self.create("v1", "Pod", name, self.pod_spec(gpus), **metadata)

    def replicated(self, kind, name, **metadata):
        template = {"metadata": {"labels": {"app": name}}, "spec": self.pod_spec()}
        spec = {"selector": {"matchLabels": {"app": name}}, "template": template}
        return self.create("apps/v1", kind, name, spec, **metadata)

    def job_spec(self):
        return {"template": {"spec": self.pod_spec(restartPolicy="OnFailure")}}

    def start_pods(self, count):
        """Waits for the scheduler, and then plays kubelet. Returns the pods' names."""

        def bound():
            pods = self.cluster.call("GET", f"/api/v1/namespaces/{self.name}/pods")["items"]
            names = [pod["metadata"]["name"] for pod in pods if pod["spec"].get("nodeName")]
            return len(names) == count and names

        names = wait_for(bound, f"{count} scheduled pods")
        for name in names:
            self.report(name, phase="Running")
        return names

    def report(self, pod, **status):
        self.cluster.call("PATCH", f"/api/v1/namespaces/{self.name}/pods/{pod}/status", {"status": status})

    def define(self, version, kind, **more):
        """A custom resource that takes any content, as if its operator were installed."""
        (group, name), plural = version.split("/"), f"{kind.lower()}s"
        schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
        spec = {
            "group": group,
            "scope": "Namespaced",
            "names": {"plural": plural, "kind": kind},
            "versions": [{"name": name, "served": True, "storage": True, "schema": schema, **more}],
        }
        metadata = {"name": f"{plural}.{group}", "annotations": {"api-approved.kubernetes.io": "unapproved"}}
        made = self.create_cluster_wide(
            "apiextensions.k8s.io/v1", "CustomResourceDefinition", metadata, spec=spec
        )
        wait_for(lambda: self.cluster.http.get(f"/apis/{version}/{plural}").is_success, kind)
        return made

    def account_without(self, verb, resource):
        """One that has every other right of the watcher's."""
        (role,) = (
            each for each in RBAC if (each["kind"], each["metadata"]["name"]) == ("ClusterRole", WATCHER)
        )
        rules = [
            rule | {"resources": [name], "verbs": [right]}
            for rule in role["rules"]
            for name in rule["resources"]
            for right in rule["verbs"]
            if (right, name) != (verb, resource)
        ]
        metadata, rbac = {"name": self.name}, "rbac.authorization.k8s.io/v1"
        account = {"kind": "ServiceAccount", "name": self.name, "namespace": "warpvane"}
        self.create_cluster_wide("v1", "ServiceAccount", metadata | {"namespace": "warpvane"})
        self.create_cluster_wide(rbac, "ClusterRole", metadata, rules=rules)
        role_ref = {"kind": "ClusterRole", **metadata}
        self.create_cluster_wide(rbac, "ClusterRoleBinding", metadata, roleRef=role_ref, subjects=[account])
        as_it = {"authorization": f"Bearer {self.cluster.token(self.name)}"}
        granted = f"/api/v1/{'nodes' if resource == 'pods' else 'pods'}"
        wait_for(lambda: self.cluster.http.get(granted, headers=as_it).is_success, "the role")
        return self.name

    @contextmanager
    def watching(self, *flags, account=WATCHER):
        """`collect-cluster`, with no more rights than deploy/rbac.yaml gives it."""
        view = View(self.folder / "cluster.jsonl", self.folder / "cluster.log", self.name)
        credentials = ["--kubeconfig", self.cluster.kubeconfig(account)] if account else []
        command = "collect-cluster", "--output", view.output, *credentials, *flags
        with service(view.log, *command) as view.process:
            wait_for(lambda: view.states(), view.log.read_text)
            yield view
            assert view.process.poll() is None, view.log.read_text()
        assert "Traceback" not in view.log.read_text()
        assert "hunter2" not in view.log.read_text() + view.output.read_text()


class View:
    def __init__(self, output, log, namespace):
        self.output, self.log, self._namespace = output, log, namespace

    def states(self):
        lines = self.output.read_text().split("\n")[:-1] if self.output.exists() else []
        return [msgspec.convert(json.loads(line)["message"]["event"], ClusterState) for line in lines]

    def objects(self, kind):
        """By name, as the pipeline would have them."""
        directory = ClusterCache()
        for state in self.states():
            directory.apply(state)
        ours = (each for each in directory.all() if each.namespace in ("", self._namespace))
        return {each.name: each for each in ours if kind == each.KIND}

    def until(self, kind, name, **wanted):
        def matching():
            found = self.objects(kind).get(name)
            return found and all(getattr(found, field) == value for field, value in wanted.items()) and found

        return wait_for(matching, lambda: f"{name} {wanted} in {self.objects(kind)}\n{self.log.read_text()}")

    def until_only(self, kind, *names):
        wait_for(
            lambda: self.objects(kind).keys() == set(names),
            lambda: f"just {names} in {self.objects(kind)}\n{self.log.read_text()}",
        )

    def until_logged(self, text):
        wait_for(lambda: text in self.log.read_text(), lambda: f"{text!r} in {self.log.read_text()}")
