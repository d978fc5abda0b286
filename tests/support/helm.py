"""A release of the Helm chart in the shared cluster, and kubelet's part for its pods."""

import base64
import json
import os
import subprocess

import yaml

from tests.support.conda import deploy_tool
from tests.support.containers import ENTRYPOINT, Container
from tests.support.requirements import ROOT
from tests.support.services import free_ports, wait_for

CHART = ROOT / "deploy/helm/warpvane"


def helm(folder, *arguments, values=None, chart=CHART):
    command = [deploy_tool("helm"), *arguments, chart]
    if values is not None:
        (folder / "values.json").write_text(json.dumps(values))
        command += ["--values", folder / "values.json"]
    bare = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    return subprocess.Popen(command, env=bare, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def outcome(process, expect=0):
    out, err = process.communicate(timeout=120)
    assert process.returncode == expect, out + err
    return err if expect else out


def render(folder, values, *flags, release="warpvane", namespace="warpvane", chart=CHART):
    """By kind and name."""
    shown = outcome(helm(folder, "template", "-n", namespace, *flags, release, values=values, chart=chart))
    return {(each["kind"], each["metadata"]["name"]): each for each in yaml.safe_load_all(shown) if each}


class Release:
    """It is named after the tenant's namespace, as are its objects."""

    def __init__(self, kube):
        self._kube, self._cluster, self._folder = kube, kube.cluster, kube.folder
        self.name = f"{kube.name}-warpvane"
        self._flags = ["--kubeconfig", self._cluster.kubeconfig(), "-n", kube.name]

    def secret(self, name, **keys):
        metadata = {"name": name, "namespace": self._kube.name}
        self._cluster.create({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": keys})

    def get(self, plural, name=""):
        group = "apis/apps/v1" if plural in ("deployments", "daemonsets") else "api/v1"
        return self._cluster.call("GET", f"/{group}/namespaces/{self._kube.name}/{plural}/{name}")

    def apply(self, values, migrates=True):
        """Installs or upgrades. Returns what the migration printed."""
        process = helm(self._folder, "upgrade", "--install", *self._flags, self.name, values=values)
        try:
            printed = self._run_hook(process) if migrates else ""
            outcome(process)
        finally:
            process.kill()
        return printed

    def _run_hook(self, process):
        def waiting():
            assert process.poll() is None, process.communicate()
            pods = self.get("pods")["items"]
            return [
                pod
                for pod in pods
                if "job-name" in pod["metadata"].get("labels", {}) and pod["status"]["phase"] == "Pending"
            ]

        (pod,) = wait_for(waiting, "the migration's pod")
        printed = self.container(pod["spec"]).run()
        self._kube.report(pod["metadata"]["name"], phase="Succeeded")
        return printed

    def uninstall(self):
        command = [deploy_tool("helm"), "uninstall", "--ignore-not-found", *self._flags, self.name]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"HOME": str(self._folder)})

    def template(self, part):
        return self.get("daemonsets" if part == "collector" else "deployments", f"{self.name}-{part}")[
            "spec"
        ]["template"]

    def container(self, spec, node="gpu-1", **places):
        """With its Secrets, ConfigMap and token as the API server has them. Its `ports` go by name."""
        (main,) = spec["containers"]
        declared = main.get("ports", ())
        ports = dict(zip((each["name"] for each in declared), free_ports(len(declared)), strict=True))
        folder = self._folder / main["name"]
        places = {str(each["containerPort"]): ports[each["name"]] for each in declared} | places
        mounts = {each["name"]: each["mountPath"] for each in main["volumeMounts"]}
        places = {path: folder / name for name, path in mounts.items() if name != "tmp"} | places
        fields, variables = {"spec.nodeName": node, "status.hostIP": "127.0.0.1"}, {}
        for each in main["env"]:
            source = each.get("valueFrom", {})
            if key := source.get("secretKeyRef"):
                held = self._secret(key["name"])
                if key["key"] in held or not key.get("optional"):
                    variables[each["name"]] = held[key["key"]]
            elif field := source.get("fieldRef"):
                variables[each["name"]] = fields[field["fieldPath"]]
            else:
                variables[each["name"]] = each["value"].replace("$(NODE_IP)", variables.get("NODE_IP", ""))
        made = Container(folder, [*ENTRYPOINT, *main["args"]], variables, places)
        made.ports = ports
        for volume in spec["volumes"]:
            (folder / volume["name"]).mkdir(exist_ok=True)
            for name, text in self._files(volume).items():
                (folder / volume["name"] / name).write_text(made.moved(text))
        if spec["automountServiceAccountToken"]:
            account = spec["serviceAccountName"]
            made.environment |= self._cluster.account_dir(account, folder / "account", self._kube.name)
        return made

    def _secret(self, name):
        data = self.get("secrets", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def _files(self, volume):
        if "configMap" in volume:
            return self.get("configmaps", volume["configMap"]["name"])["data"]
        return self._secret(volume["secret"]["secretName"]) if "secret" in volume else {}
