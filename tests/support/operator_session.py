"""An operator at the dashboard, whose actions reach the real cluster under the account in deploy/."""

import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from fastapi.testclient import TestClient

from tests.support.kubernetes import path_of
from tests.support.services import wait_for
from warpvane.settings.all import load_settings
from warpvane.web.app import create_app, open_services

ACCOUNT = "warpvane-actions"
# By name, each one's role and project.
PEOPLE = {"ana": ("operator", ""), "vic": ("viewer", ""), "sam": ("operator", "speech")}
SCALE = {"scale": {"specReplicasPath": ".spec.replicas", "statusReplicasPath": ".status.replicas"}}
CUSTOM = {
    "JobSet": "jobset.x-k8s.io/v1alpha2",
    "PyTorchJob": "kubeflow.org/v1",
    "Notebook": "kubeflow.org/v1",
    "TrainJob": "trainer.kubeflow.org/v1alpha1",
    "RayJob": "ray.io/v1",
    "LeaderWorkerSet": "leaderworkerset.x-k8s.io/v1",
    "Job": "batch.volcano.sh/v1alpha1",
    "Command": "bus.volcano.sh/v1alpha1",
    "PodGroup": "scheduling.volcano.sh/v1beta1",
    "Workload": "kueue.x-k8s.io/v1beta1",
}


def now(reclaim_cluster, made):
    answer = reclaim_cluster.cluster.http.get(path_of(made)[1])
    return answer.json() if answer.is_success else None


def is_leaving(reclaim_cluster, name):
    return "deletionTimestamp" in reclaim_cluster.pod(name)["metadata"]


def start(reclaim_cluster, count):
    names = reclaim_cluster.kube.start_pods(count)
    reclaim_cluster.load |= dict.fromkeys(names, 0)
    return names


def reaching(kubeconfig, cluster="prod"):
    return f'[[actions.clusters]]\nname = "{cluster}"\nkubeconfig = "{kubeconfig}"\ncontext = "test"\n'


class Operator:
    def __init__(self, database, namespace, actions=""):
        """Pool `b` is the project `speech`, and every other is `vision`."""
        self.namespace, settings = namespace, f"[actions]\n{actions}\n"
        for pool, project in (("b", "speech"), ("*", "vision")):
            settings += f'[[billing.pools]]\nname = "{pool}"\nproject = "{project}"\n'
        for name, (role, project) in PEOPLE.items():
            Path(name).write_text(name * 8)
            settings += f'[[web.tokens]]\nname = "{name}"\ntoken_file = "{name}"\nrole = "{role}"\n'
            settings += f'project = "{project}"\n' * bool(project)
        Path("serve.toml").write_text(settings)
        self.settings = load_settings(Path("serve.toml"), {}, {("reclaim", "fresh_s"): 480})
        self._http = TestClient(create_app(open_services(database, self.settings)), "http://127.0.0.1")

    @classmethod
    def of(cls, reclaim_cluster, settings=""):
        actions = f"enabled = true\n{settings}\n{reaching(reclaim_cluster.cluster.kubeconfig(ACCOUNT))}"
        return cls(reclaim_cluster.fleet.database, reclaim_cluster.kube.name, actions)

    def _send(self, method, path, by, **more):
        answer = self._http.request(
            method, f"/api/v1{path}", headers={"authorization": f"Bearer {by * 8}"}, **more
        )
        assert "hunter2" not in answer.text
        return answer.status_code, answer.json()

    def _address(self, name, kind):
        return {"cluster": "prod", "kind": kind, "namespace": self.namespace, "name": name}

    def read(self, what, name, kind="pod", by="ana", **more):
        return self._send("GET", f"/work/{what}", by, params=self._address(name, kind) | more)

    def offers(self, name, kind="pod", by="ana"):
        status, found = self.read("actions", name, kind, by)
        assert status == 200, found
        return found | {each["action"]: each for each in found["items"]}

    def ask(self, action, name, kind="pod", by="ana", **changes):
        """As the page does it. Returns the status and the sentence."""
        uid = self.read("actions", name, kind)[1].get("uid", "")
        order = self._address(name, kind) | {"uid": uid, "action": action, "value": "", "confirm": name}
        status, answer = self._send("POST", "/work/actions", by, json=order | changes)
        return status, answer["message" if status == 200 else "detail"].replace(f"{self.namespace}/", "")

    def do(self, action, name, kind="pod", **changes):
        status, said = self.ask(action, name, kind, **changes)
        assert status == 200, said
        return said

    def refused(self, action, name, kind="pod", status=409, **changes):
        got, said = self.ask(action, name, kind, **changes)
        assert got == status, said
        return said

    def audit(self, by="ana", **query):
        status, page = self._send("GET", "/audit", by, params=query)
        assert status == 200, page
        return page

    def outcomes(self, **query):
        return [(each["by"], each["action"], each["outcome"]) for each in self.audit(**query)["items"][::-1]]


def allow_reruns(kube):
    """As docs/dashboard.md says to."""
    binding = {
        "apiVersion": "rbac.authorization.k8s.io/v1",
        "kind": "RoleBinding",
        "metadata": {"name": "warpvane-rerun", "namespace": kube.name},
        "roleRef": {"kind": "ClusterRole", "name": "warpvane-rerun"},
        "subjects": [{"kind": "ServiceAccount", "name": ACCOUNT, "namespace": "warpvane"}],
    }
    kube.cluster.create(binding)
    asked = {"namespace": kube.name, "verb": "create", "resource": "pods"}
    review = {"spec": {"user": f"system:serviceaccount:warpvane:{ACCOUNT}", "resourceAttributes": asked}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    wait_for(lambda: kube.cluster.call("POST", path, review)["status"]["allowed"], "the binding")


class _Logs(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.server.meanwhile()
        self.send_response(200)
        self.send_header("content-length", len(self.server.log))
        self.end_headers()
        self.wfile.write(self.server.log)

    def log_message(self, *_):
        pass


@contextmanager
def kubelet_of(cluster, node):
    """Serves the logs of that node's pods, on loopback."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Logs)
    server.paths, server.log, server.meanwhile = [], b"", lambda: None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(cluster.folder / "server.pem")
    server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
    status = {
        "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": server.server_port}},
    }
    cluster.patch(node, "/status", status=status)
    try:
        yield server
    finally:
        server.shutdown()
        server.server_close()
