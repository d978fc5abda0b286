"""`doctor kubernetes`, under the accounts of deploy/ on a real API server."""

import json
import uuid
from itertools import product

import pytest
import yaml

from tests.support.doctor import doctor, own_places, said, statuses  # noqa: F401
from tests.support.requirements import ROOT
from tests.support.services import free_ports, wait_for
from warpvane.doctor import rights

NO_LIBRARY = 12


@pytest.mark.parametrize(
    "account", [rights.WATCHER, rights.RECLAIM, rights.CORDON, rights.REPAIR, rights.ACTIONS]
)
def test_it_asks_for_just_the_rights_that_the_manifests_grant(account):
    manifests = yaml.safe_load_all((ROOT / account.manifest).read_text())
    rules = next(each for each in manifests if each["kind"] == "ClusterRole")["rules"]
    granted = {
        each for rule in rules for each in product(rule["verbs"], rule["resources"], rule["apiGroups"])
    }
    assert set(account.needed).union(*account.optional.values()) == granted


@pytest.fixture
def in_pod(kubernetes, node, monkeypatch):
    def in_pod(account):
        for name, value in kubernetes.account_dir(account, node.folder / "account").items():
            monkeypatch.setenv(name, value)

    return in_pod


@pytest.fixture
def new_account(kubernetes):
    name = f"doctor-{uuid.uuid4().hex[:8]}"
    metadata = {"name": name, "namespace": "warpvane"}
    kubernetes.create({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})
    return name


def test_each_pod_is_checked_by_its_own_account_under_shared_settings(
    in_pod, new_account, node, write, monkeypatch
):
    monkeypatch.delenv("WARPVANE_COLLECT_NODE")
    node.set(init_error=NO_LIBRARY)
    settings = (
        'reclaim.cordon = true\nactions = {enabled = true, clusters = [{name = "prod", in_cluster = true}]}'
    )
    monkeypatch.setenv("WARPVANE_CONFIG", str(write(settings, "warpvane.toml")))
    for account, passed in {
        "warpvane-collect-cluster": ["collect-cluster"],
        "warpvane-reclaim": ["reclaim", "reclaim.cordon"],
        "warpvane-repair": ["repair"],
        "warpvane-actions": ["actions in prod"],
        new_account: [],
    }.items():
        in_pod(account)
        found = [each for each in doctor() if each["status"] != "skipped"]
        assert [(each["check"], each["status"]) for each in found] == [(each, "ok") for each in passed]
    assert statuses(doctor("kubernetes")) == {"kubernetes": ["failed"]}
    assert "may not get pods bind the ClusterRole of deploy/actions.yaml" in said(
        doctor("kubernetes", "--for", "serve"), "kubernetes"
    )
    reclaiming = said(doctor("kubernetes", "--for", "reclaim"), "kubernetes")
    assert "--apply runs only as" in reclaiming
    assert "may not patch nodes bind the ClusterRole of deploy/reclaim-cordon.yaml" in reclaiming


def test_a_watcher_fails_without_pods_and_is_warned_without_the_rest(kubernetes, new_account):
    flags = "kubernetes", "--kubeconfig", kubernetes.kubeconfig(new_account)
    assert "may not list pods, watch pods, list nodes and watch nodes" in said(doctor(*flags), "kubernetes")
    common = {"apiVersion": "rbac.authorization.k8s.io/v1", "metadata": {"name": new_account}}
    rule = {"apiGroups": [""], "resources": ["pods", "nodes"], "verbs": ["list", "watch"]}
    kubernetes.create(common | {"kind": "ClusterRole", "rules": [rule]})
    subject = {"kind": "ServiceAccount", "name": new_account, "namespace": "warpvane"}
    role = {"kind": "ClusterRole", "name": new_account}
    kubernetes.create(common | {"kind": "ClusterRoleBinding", "roleRef": role, "subjects": [subject]})
    wait_for(lambda: set(statuses(doctor(*flags))["kubernetes"]) == {"warning"}, "the binding")
    assert "may not list events and watch events, so autoscalers" in said(doctor(*flags), "kubernetes")


def test_a_kubeconfig_that_doesnt_work_says_why_and_not_its_token(kubernetes, write):
    assert "no usable Kubernetes credentials" in said(doctor("kubernetes"), "kubernetes")
    config = json.loads(kubernetes.kubeconfig().read_text())
    config["users"][0]["user"]["token"] = "hunter2"
    found = doctor("kubernetes", "--kubeconfig", write(json.dumps(config)))
    assert "doesn't accept our credentials" in said(found, "kubernetes")
    assert "hunter2" not in str(found)
    config["clusters"][0]["cluster"]["server"] = f"https://127.0.0.1:{free_ports(1)[0]}"
    assert "can't be reached" in said(
        doctor("kubernetes", "--kubeconfig", write(json.dumps(config))), "kubernetes"
    )


def test_a_collector_must_be_able_to_watch_its_own_node(kubernetes, in_pod, new_account):
    made = kubernetes.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": new_account}})
    try:
        in_pod("warpvane-collect")
        assert statuses(doctor("kubernetes", "--node", new_account)) == {"kubernetes": ["ok"]}
        assert "no such node" in said(doctor("kubernetes", "--node", "absent"), "kubernetes")
        in_pod(new_account)
        assert "HTTP 403" in said(doctor("kubernetes", "--node", new_account), "kubernetes")
    finally:
        kubernetes.delete(made)
