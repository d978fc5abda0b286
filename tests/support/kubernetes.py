"""A real API server, controller manager and scheduler. No kubelet runs, so tests play its part."""

import json
import os
import shutil
import signal
import ssl
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain

import httpx
import trustme
import yaml

from tests.support.conda import programs_folder
from tests.support.requirements import ROOT
from tests.support.services import Server, free_ports, scratch_folder

_VERSION = "1.34"
_PROGRAMS = ("etcd", "kube-apiserver", "kube-controller-manager", "kube-scheduler")
_CONTROLLERS = (
    "deployment,replicaset,statefulset,job,cronjob,disruption,garbagecollector,serviceaccount,namespace"
)
RBAC, *_ACTORS = (
    list(yaml.safe_load_all((ROOT / f"deploy/{name}.yaml").read_text()))
    for name in ("rbac", "reclaim", "reclaim-cordon", "repair", "actions")
)


def _programs():
    return programs_folder(f"kubernetes-{_VERSION}", _PROGRAMS, f"kubernetes-server={_VERSION}", "etcd")


def kubectl():
    return programs_folder(f"kubectl-{_VERSION}", ["kubectl"], f"kubernetes-client={_VERSION}") / "kubectl"


def path_of(manifest):
    """Of the collection that it belongs to, and then of itself."""
    version, kind, metadata = manifest["apiVersion"], manifest["kind"].lower(), manifest["metadata"]
    scope = f"namespaces/{metadata['namespace']}/" if "namespace" in metadata else ""
    plural = f"{kind[:-1]}ies" if kind[-1] == "y" else f"{kind}{'es' if kind[-1] == 's' else 's'}"
    collection = f"/{'apis' if '/' in version else 'api'}/{version}/{scope}{plural}"
    return collection, f"{collection}/{metadata['name']}"


class Cluster:
    def __init__(self, folder, port):
        self.folder, self.port, self.url = folder, port, f"https://127.0.0.1:{port}"
        authority = trustme.CA(key_type=trustme.KeyType.RSA)
        authority.cert_pem.write_to_path(folder / "ca.crt")
        authority.private_key_pem.write_to_path(folder / "accounts.key")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "tokens").write_text("admin-token,admin,1,system:masters\n")
        trust = ssl.create_default_context(cafile=folder / "ca.crt")
        headers = {"authorization": "Bearer admin-token"}
        self.http = httpx.Client(
            base_url=self.url, verify=trust, headers=headers, trust_env=False, timeout=30
        )

    def is_ready(self, _):
        with suppress(httpx.HTTPError):
            return self.http.get("/readyz").is_success
        return False

    def call(self, method, path, body=None):
        headers = {"content-type": "application/merge-patch+json"} if method == "PATCH" else {}
        response = self.http.request(method, path, json=body, headers=headers)
        assert response.is_success, response.text
        return response.json()

    def create(self, manifest):
        return self.call("POST", path_of(manifest)[0], manifest)

    def patch(self, made, part="", **changes):
        return self.call("PATCH", path_of(made)[1] + part, changes)

    def delete(self, made):
        """At once, as kubelet would when the pod has stopped."""
        response = self.http.delete(path_of(made)[1], params={"gracePeriodSeconds": 0})
        assert response.is_success or response.status_code == 404, response.text

    def token(self, account, namespace="warpvane"):
        path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
        return self.call("POST", path, {"spec": {}})["status"]["token"]

    def kubeconfig(self, account=None):
        config = {
            "current-context": "test",
            "clusters": [
                {
                    "name": "test",
                    "cluster": {"server": self.url, "certificate-authority": str(self.folder / "ca.crt")},
                }
            ],
            "users": [{"name": "test", "user": {"token": self.token(account) if account else "admin-token"}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        }
        path = self.folder / f"{account or 'admin'}.kubeconfig"
        path.write_text(json.dumps(config))
        return path

    @contextmanager
    def second_scheduler(self, config, folder):
        """One with that KubeSchedulerConfiguration, whose profile needs a name of its own."""
        own = {
            "clientConnection": {"kubeconfig": str(self.kubeconfig())},
            "leaderElection": {"leaderElect": False},
        }
        (folder / "scheduler.json").write_text(json.dumps(config | own))
        command = [_programs() / "kube-scheduler", "--config=scheduler.json", "--secure-port=0"]
        server = Server(command, folder, lambda _: True, signal.SIGKILL, env=os.environ | {"GOMAXPROCS": "2"})
        try:
            yield server
        finally:
            server.stop()

    def account_dir(self, account, folder, namespace="warpvane"):
        """As a pod finds it. Returns the variables that go with it."""
        folder.mkdir(exist_ok=True)
        (folder / "token").write_text(self.token(account, namespace))
        shutil.copy(self.folder / "ca.crt", folder)
        return {
            "KUBERNETES_SERVICE_HOST": "127.0.0.1",
            "KUBERNETES_SERVICE_PORT": str(self.port),
            "WARPVANE_COLLECT_SERVICE_ACCOUNT_DIR": str(folder),
        }


@contextmanager
def kubernetes_cluster():
    programs, (etcd_port, peer_port, port) = _programs(), free_ports(3)
    etcd_url, peer_url = f"http://127.0.0.1:{etcd_port}", f"http://127.0.0.1:{peer_port}"
    with scratch_folder() as folder, ExitStack() as stack:
        cluster = Cluster(folder, port)

        def start(name, is_ready, **flags):
            (folder / name).mkdir()
            command = [
                programs / name,
                *(f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()),
            ]
            server = Server(
                command, folder / name, is_ready, signal.SIGKILL, env=os.environ | {"GOMAXPROCS": "2"}
            )
            stack.callback(server.stop)
            return server

        start(
            "etcd", lambda server: "ready to serve" in server.log(), data_dir="data", unsafe_no_fsync="true",
            listen_client_urls=etcd_url, advertise_client_urls=etcd_url, listen_peer_urls=peer_url,
        )  # fmt: skip
        cluster.api_server = start(
            "kube-apiserver", cluster.is_ready, etcd_servers=etcd_url, bind_address="127.0.0.1",
            advertise_address="127.0.0.1", endpoint_reconciler_type="none", secure_port=port,
            tls_cert_file=folder / "server.pem", tls_private_key_file=folder / "server.pem",
            token_auth_file=folder / "tokens", authorization_mode="RBAC", allow_privileged="true",
            service_cluster_ip_range="10.96.0.0/24",
            service_account_key_file=folder / "accounts.key", service_account_issuer="https://localhost",
            service_account_signing_key_file=folder / "accounts.key",
            disable_admission_plugins="ServiceAccount,StorageObjectInUseProtection,TaintNodesByCondition",
        )  # fmt: skip
        member = {"kubeconfig": cluster.kubeconfig(), "leader_elect": "false", "secure_port": 0}
        start("kube-scheduler", lambda _: True, **member)
        start("kube-controller-manager", lambda _: True, controllers=_CONTROLLERS, **member)
        for manifest in chain(RBAC, *_ACTORS):
            cluster.create(manifest)
        yield cluster
