"""The commands that the page shows with actions off, pasted into a shell beside a real API server."""

import os
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.commands import run
from tests.support.kubernetes import kubectl, path_of
from tests.support.kubernetes_namespace import KubeNamespace, owned_by
from tests.support.operator_session import CUSTOM, Operator, allow_reruns, is_leaving, kubelet_of, now, start
from tests.support.requirements import missing
from tests.support.services import wait_for
from warpvane.control.reclaim import wording
from warpvane.web.server import dashboard

KUEUE = "kueue.x-k8s.io/"
FAILED = {"conditions": [{"type": "Failed", "status": "True"}]}


@pytest.fixture(scope="module")
def paste(kubernetes, tmp_path_factory):
    if not shutil.which("jq"):
        missing("jq")
    programs, job_domains = (
        kubectl().parent,
        tmp_path_factory.mktemp("home"),
    )
    path = os.pathsep.join([os.environ["PATH"], str(programs)])
    environment = {"PATH": path, "HOME": str(job_domains), "KUBECONFIG": str(kubernetes.kubeconfig())}

    def paste(command, works=True):
        done = subprocess.run(
            ["sh", "-c", command], env=environment, capture_output=True, text=True, timeout=90
        )
        assert (done.returncode == 0) == works, done.stderr
        return done.stdout + done.stderr

    kinds = "PyTorchJob", "TrainJob", "RayJob"
    with closing(KubeNamespace(kubernetes, job_domains)) as own, ThreadPoolExecutor(3) as pool:
        made = list(pool.map(lambda kind: own.define(CUSTOM[kind], kind), kinds))
        yield paste
        list(pool.map(own.remove, made))


def commands(reclaim_cluster, name):
    offers = Operator(reclaim_cluster.fleet.database, reclaim_cluster.kube.name).offers(name)
    return {each["action"]: each["command"] for each in offers["items"]}


def owning_a_pod(reclaim_cluster, kind, name, spec, status=None, **metadata):
    made = reclaim_cluster.kube.create(CUSTOM[kind], kind, name, spec, status, **metadata)
    reclaim_cluster.create(name, reclaim_cluster.kube.pod_spec(nodeName="n1"), ownerReferences=owned_by(made))
    reclaim_cluster.start(name)
    return made


def test_the_reclaim_command_takes_only_what_the_button_would(reclaim_cluster, paste):
    gang = {"training.kubeflow.org/job-name": "ranks"}
    reclaim_cluster.node("n1", 8)
    reclaim_cluster.run("busy", "n1", load=95)
    reclaim_cluster.run("exempt", "n1", annotations={"warpvane/reclaim": "enabled"})
    for name, labels in (("swapped", None), ("rank-1", gang), ("rank-2", gang)):
        reclaim_cluster.run(name, "n1", labels=labels)
    reclaim_cluster.pass_minutes(33)
    victim = SimpleNamespace(
        namespace=reclaim_cluster.kube.name, pods=[SimpleNamespace(name="exempt")], comes_back=False
    )
    paste(wording.eviction_advice(victim).split("`")[1])

    def reclaim(name, *more):
        program, *arguments = shlex.split(commands(reclaim_cluster, name)["reclaim"])
        done = run(*arguments, "--by", "ana", *more)
        assert program == "warpvane"
        return done.returncode, done.stdout + done.stderr

    assert reclaim("busy") == (
        2,
        "warpvane: Pod/busy is left alone, since it is at work, at 95% utilisation.\n",
    )
    assert "marked exempt" in reclaim("exempt")[1]
    assert "has been replaced" in reclaim("swapped", "--uid=older")[1]
    assert "there is no cluster 'other'" in reclaim("swapped", "--cluster=other")[1]
    assert "There is no pod" in run("reclaim", "evict", "ml/nothing").stderr
    assert "as in vision/notebook" in run("reclaim", "evict", "busy").stderr
    assert reclaim_cluster.evicted() == []
    assert reclaim("rank-1")[1].endswith("2 pods, which frees 2 GPUs.\n")
    assert reclaim_cluster.evicted() == ["rank-1", "rank-2"]
    assert Operator(reclaim_cluster.fleet.database, reclaim_cluster.kube.name).outcomes()[-1] == (
        "ana",
        "reclaim",
        "done",
    )


def test_each_change_does_what_its_sentence_says_and_spares_a_namesake(reclaim_cluster, paste):
    kube = reclaim_cluster.kube
    node = reclaim_cluster.node("n1", 8)
    reclaim_cluster.run("lone", "n1")
    service, job = (
        kube.replicated("Deployment", "api"),
        kube.create("batch/v1", "Job", "train", kube.job_spec()),
    )
    api_pod, _, train_pod = start(reclaim_cluster, 3)
    lasting = owning_a_pod(reclaim_cluster, "RayJob", "lasting", {})
    ray = owning_a_pod(reclaim_cluster, "RayJob", "ray", {"shutdownAfterJobFinishes": True})
    reclaim_cluster.pass_minutes(1)
    api, lone, train = (commands(reclaim_cluster, each) for each in (api_pod, "lone", train_pod))

    reclaim_cluster.stop("lone")
    reclaim_cluster.run("lone", "n1")
    paste(lone["cancel"], works=False)
    assert not is_leaving(reclaim_cluster, "lone")

    events = paste(train["events"])
    assert ("Scheduled" in events, "SuccessfulCreate" in events) == (True, True)
    with kubelet_of(reclaim_cluster.cluster, node) as kubelet:
        kubelet.log = b"loss 0.3\n"
        assert paste(train["logs"]) == f"[pod/{train_pod}/main] loss 0.3\n"
    paste(train["hold"])
    wait_for(lambda: is_leaving(reclaim_cluster, train_pod), "the controller to stop the pod")
    paste(train["cancel"])
    assert not now(reclaim_cluster, job)

    paste(api["release"].replace("REPLICAS", "5"), works=False)
    paste(api["hold"])
    wait_for(lambda: is_leaving(reclaim_cluster, api_pod), "the controller to stop the pod")
    reclaim_cluster.stop(api_pod)
    paste(api["release"].replace("REPLICAS", "2"))
    assert now(reclaim_cluster, service)["spec"]["replicas"] == 2

    assert "shutdownAfterJobFinishes" in paste(commands(reclaim_cluster, "lasting")["hold"], works=False)
    paste(commands(reclaim_cluster, "ray")["hold"])
    assert [now(reclaim_cluster, each)["spec"].get("suspend") for each in (lasting, ray)] == [None, True]


def test_a_copy_has_nothing_that_a_controller_stamped_whether_pasted_or_clicked(reclaim_cluster, paste):
    kube, queue = reclaim_cluster.kube, {f"{KUEUE}queue-name": "main"}
    reclaim_cluster.node("n1", 8)
    allow_reruns(kube)

    def template(stamped):
        """As Kueue leaves a template that it has admitted."""
        labels = {f"{KUEUE}{each}": "main" for each in ("podset", "cluster-queue-name", "local-queue-name")}
        annotations = {
            f"{KUEUE}workload": "job-1",
            "autoscaling.x-k8s.io/consume-provisioning-request": "job-1",
        }
        own = {f"{KUEUE}podset-required-topology": "rack", "scheduling.k8s.io/group-name": "ours"}
        gates = [{"name": "example.com/data"}, *[{"name": f"{KUEUE}topology"}] * stamped]
        metadata = {
            "labels": {"app": "a"} | (labels if stamped else {}),
            "annotations": own | (annotations if stamped else {}),
        }
        return {"metadata": metadata, "spec": kube.pod_spec(restartPolicy="Never", schedulingGates=gates)}

    def specs(stamped):
        patches = [{"manager": "ana"}, *[{"manager": f"{KUEUE}manager"}] * stamped]
        return {
            "PyTorchJob": {"pytorchReplicaSpecs": {"Worker": {"template": template(stamped)}}},
            "RayJob": {"rayClusterSpec": {"workerGroupSpecs": [{"template": template(stamped)}]}}
            | ({"jobId": "once"} if stamped else {}),
            "TrainJob": {"runtimePatches": patches} | ({"suspend": True} if stamped else {}),
        }

    ended = FAILED | {"jobDeploymentStatus": "Failed"}
    made = {
        kind.lower(): owning_a_pod(reclaim_cluster, kind, kind.lower(), spec, ended, labels=queue)
        for kind, spec in specs(True).items()
    }
    job_spec = kube.job_spec()
    job_spec["template"]["metadata"] = template(True)["metadata"]
    job = kube.create("batch/v1", "Job", "once", job_spec, labels=queue)
    (job_pod,) = (each for each in start(reclaim_cluster, 4) if each.startswith("once"))
    made[job_pod] = job
    stamps = {
        "scheduling.k8s.io/group-name": "podgroup-1",
        "cni.projectcalico.org/podIP": "10.0.0.1",
        "a": "b",
    }
    reclaim_cluster.run("bare", "n1", labels=queue | {f"{KUEUE}managed": "true"}, annotations=stamps)
    made["bare"] = reclaim_cluster.pod("bare")
    reclaim_cluster.run("grouped", "n1", labels={f"{KUEUE}pod-group-name": "all"})
    owning_a_pod(reclaim_cluster, "PyTorchJob", "going", {})
    for name in (*made, "grouped", "going"):
        kube.report(name, phase="Succeeded")
    wait_for(lambda: now(reclaim_cluster, job)["status"].get("completionTime"), "the Job to end")
    reclaim_cluster.pass_minutes(1)
    operator, copies = Operator.of(reclaim_cluster), {}

    def take(original, name):
        """Returns what the copy was made of, and removes it."""
        path = f"{path_of(original)[0]}/{name}"
        copy = reclaim_cluster.cluster.call("GET", path)
        reclaim_cluster.cluster.call("DELETE", f"{path}?gracePeriodSeconds=0&propagationPolicy=Background")
        wait_for(lambda: reclaim_cluster.cluster.http.get(path).status_code == 404, "the copy to go")
        assert copy["metadata"]["labels"] == queue
        spec = copy["spec"]
        if original["kind"] == "Job":
            marks = spec["template"]["metadata"]
            spec = marks | {
                "labels": {
                    key: text
                    for key, text in marks["labels"].items()
                    if text not in (name, copy["metadata"]["uid"])
                }
            }
        return copy["metadata"].get("annotations") if original["kind"] == "Pod" else spec

    for pod, original in made.items():
        said = operator.do("rerun", pod)
        assert said.startswith("Created ")
        name = said.split()[1].rstrip(",")
        copies[original["kind"]] = take(original, name)
        paste(operator.offers(pod)["rerun"]["command"])
        assert take(original, name) == copies[original["kind"]]
    assert copies == specs(False) | {"Job": template(False)["metadata"], "Pod": {"a": "b"}}
    for pod, why in (("going", "hasn't ended"), ("grouped", "is in a Kueue pod group")):
        assert why in operator.refused("rerun", pod)
        assert why in paste(operator.offers(pod)["rerun"]["command"], works=False)


def test_the_page_shows_the_commands_that_the_api_gives(reclaim_cluster):
    reclaim_cluster.node("n1", 8)
    reclaim_cluster.kube.replicated("StatefulSet", "db")
    (pod,) = start(reclaim_cluster, 1)
    reclaim_cluster.pass_minutes(1)
    operator = Operator(reclaim_cluster.fleet.database, reclaim_cluster.kube.name)
    with dashboard(reclaim_cluster.fleet.database, operator.settings, 0) as address, chromium() as browser:
        page = browser.new_page(extra_http_headers={"authorization": f"Bearer {'ana' * 8}"})
        page.goto(f"{address}/pool")
        page.locator(".work", has_text=pod).click()
        expect(page.locator(".offer code")).to_have_text(
            [each for each in commands(reclaim_cluster, pod).values() if each]
        )
        expect(page.locator(".offer", has_text="from no replicas")).to_contain_text("Replace REPLICAS")
