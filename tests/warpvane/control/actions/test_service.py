"""The dashboard's actions, through its API, on a real API server and under their own account."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from playwright.sync_api import expect

from collectors.cluster.api import NO_ANSWER, Api, ApiError
from collectors.cluster.events import read_event
from collectors.cluster.objects import read_kueue_workload, read_pod_group
from collectors.cluster.owners import Owners
from collectors.settings import KubernetesSettings
from tests.support.browser import chromium
from tests.support.kubernetes import path_of
from tests.support.kubernetes_namespace import KubeNamespace, owned_by
from tests.support.operator_session import (
    ACCOUNT,
    CUSTOM,
    SCALE,
    Operator,
    allow_reruns,
    is_leaving,
    kubelet_of,
    now,
    start,
)
from tests.support.services import wait_for
from warpvane.control.actions.events_and_logs import MAX_LOG_BYTES
from warpvane.web.server import dashboard


@pytest.fixture(scope="module", autouse=True)
def _custom_kinds(kubernetes, tmp_path_factory):
    """First of all, since the server delays each creation by two seconds while its kind is new."""
    with (
        closing(KubeNamespace(kubernetes, tmp_path_factory.mktemp("kinds"))) as own,
        ThreadPoolExecutor(10) as pool,
    ):
        scaled = {"LeaderWorkerSet": {"subresources": SCALE}}
        made = list(pool.map(lambda kind: own.define(CUSTOM[kind], kind, **scaled.get(kind, {})), CUSTOM))
        yield
        list(pool.map(own.remove, made))


def test_nothing_changes_without_the_role_the_project_the_name_and_the_uid(reclaim_cluster):
    reclaim_cluster.node("n1", 4, {"warpvane/pool": "a"})
    reclaim_cluster.node("n2", 4, {"warpvane/pool": "b"})
    for name, node in (("seen", "n1"), ("heard", "n2"), ("swapped", "n1")):
        reclaim_cluster.run(name, node)
    reclaim_cluster.pass_minutes(1)
    operator = Operator.of(reclaim_cluster)

    assert [operator.offers("seen", by=each)["permitted"] for each in ("ana", "vic")] == [True, False]
    assert operator.refused("delete", "seen", by="vic", status=403) == "This needs the operator role."
    assert [operator.read(each, "seen", by="vic")[0] for each in ("events", "logs")] == [403, 403]
    assert operator.read("actions", "seen", by="sam")[0] == 404
    assert "There is no pod seen" in operator.refused("delete", "seen", by="sam", status=404)
    assert operator.refused("delete", "seen", confirm="", status=400) == "Confirm by typing seen."
    assert "replaced since the page showed it" in operator.refused("delete", "seen", uid="older")
    assert "can't be changed" in operator.refused("priority", "seen", value="high")
    reclaim_cluster.stop("swapped")
    reclaim_cluster.run("swapped", "n1")
    assert "is not the one that Warpvane knows" in operator.refused("delete", "swapped")
    assert not any(is_leaving(reclaim_cluster, each) for each in ("seen", "heard", "swapped"))

    assert operator.do("cancel", "heard", by="sam") == "Deleted Pod/heard."
    assert is_leaving(reclaim_cluster, "heard")
    (event,) = operator.read("events", "heard", by="sam")[1]["items"]
    assert (event["reason"], event["message"]) == ("OperatorCancel", "By sam: Deleted Pod/heard.")

    assert operator.outcomes() == [
        *(("vic", each, "refused") for each in ("delete", "events", "logs")),
        ("sam", "delete", "refused"),
        *(("ana", each, "refused") for each in ("delete", "delete", "priority", "delete")),
        ("sam", "cancel", "done"),
        ("sam", "events", "done"),
    ]
    assert operator.outcomes(by="sam") == operator.outcomes(pool="b") == operator.outcomes()[-2:]
    assert operator.outcomes(by="sam", pool="a") == operator.outcomes(cluster="other") == []
    page = operator.audit(limit=1, cursor=operator.audit(limit=1)["next"])
    (entry,) = page["items"]
    assert (page["total"], entry.pop("at")[:4]) == (10, f"{reclaim_cluster.fleet.now:%Y}")
    assert entry == {
        "by": "sam",
        "cluster": "prod",
        "pool": "b",
        "action": "cancel",
        "target": f"pod {reclaim_cluster.kube.name}/heard",
        "outcome": "done",
        "detail": "Deleted Pod/heard.",
    }


def test_a_namesake_that_arrives_at_the_last_moment_is_spared_and_a_lost_answer_is_unknown(
    reclaim_cluster, monkeypatch
):
    reclaim_cluster.node("n1", 2)
    reclaim_cluster.run("lone", "n1")
    job = reclaim_cluster.kube.create("batch/v1", "Job", "train", reclaim_cluster.kube.job_spec())
    _, pod = start(reclaim_cluster, 2)
    reclaim_cluster.pass_minutes(1)
    operator, send, before = Operator.of(reclaim_cluster), Api.send, []

    def sending(self, method, path, body=None):
        if method != "GET" and before:
            assert operator.outcomes()[-1][2] == "started"
            before.pop()()
        return send(self, method, path, body)

    def lose():
        raise ApiError(NO_ANSWER, "timed out")

    def replace_job():
        reclaim_cluster.cluster.call("DELETE", f"{path_of(job)[1]}?propagationPolicy=Background")
        reclaim_cluster.kube.create("batch/v1", "Job", "train", reclaim_cluster.kube.job_spec())

    monkeypatch.setattr(Api, "send", sending)
    before.append(lose)
    assert operator.refused("delete", "lone", status=502) == "It may have been done all the same: timed out."
    before.append(lambda: (reclaim_cluster.stop("lone"), reclaim_cluster.run("lone", "n1")))
    assert "UID" in operator.refused("delete", "lone")
    before.append(replace_job)
    assert "uid" in operator.refused("hold", pod).lower()
    assert not is_leaving(reclaim_cluster, "lone")
    assert not now(reclaim_cluster, job)["spec"]["suspend"]
    assert [each[2] for each in operator.outcomes()] == ["unknown", "refused", "refused"]


def test_jobs_are_held_released_cancelled_and_run_again(reclaim_cluster):
    kube = reclaim_cluster.kube
    reclaim_cluster.node("n1", 8)
    reclaim_cluster.run("bare", "n1")
    once = kube.create("batch/v1", "Job", "once", kube.job_spec(), labels={"team": "vision"})
    schedule = {"schedule": "0 0 1 1 *", "suspend": True, "jobTemplate": {"spec": kube.job_spec()}}
    cron = kube.create("batch/v1", "CronJob", "nightly", schedule)
    tonight = kube.create("batch/v1", "Job", "nightly-1", kube.job_spec(), ownerReferences=owned_by(cron))
    train = kube.create("batch/v1", "Job", "train", kube.job_spec())
    _, nightly_pod, once_pod, train_pod = start(reclaim_cluster, 4)
    for each in ("bare", once_pod):
        kube.report(each, phase="Succeeded")
    reclaim_cluster.pass_minutes(1)
    operator = Operator.of(reclaim_cluster)

    assert operator.refused("release", train_pod) == "Job/train is not held."
    assert operator.do("hold", train_pod).endswith(operator.offers(train_pod)["release"]["command"])
    wait_for(lambda: is_leaving(reclaim_cluster, train_pod), "the controller to stop the pod")
    assert operator.do("release", train_pod) == "Released Job/train."
    assert now(reclaim_cluster, train)["spec"]["suspend"] is False

    assert operator.do("cancel", nightly_pod) == "Deleted Job/nightly-1."
    wait_for(lambda: is_leaving(reclaim_cluster, nightly_pod), "its pod to follow")
    assert now(reclaim_cluster, cron)
    assert not now(reclaim_cluster, tonight)

    wait_for(lambda: now(reclaim_cluster, once)["status"].get("completionTime"), "the Job to end")
    assert "cannot create" in operator.refused("rerun", once_pod, status=403)
    allow_reruns(kube)
    name = operator.do("rerun", once_pod).split()[1].rstrip(",")
    assert operator.refused("rerun", once_pod) == f"Job/once has been copied already, as {name}."
    (copy,) = wait_for(
        lambda: [o for o in reclaim_cluster.pods() if o["metadata"]["name"].startswith(name)], "its pod"
    )
    assert copy["spec"]["containers"] == reclaim_cluster.pod(once_pod)["spec"]["containers"]
    assert now(reclaim_cluster, once | {"metadata": once["metadata"] | {"name": name}})["metadata"][
        "labels"
    ] == {"team": "vision"}
    again = operator.do("rerun", "bare").split()[1].rstrip(",")
    assert reclaim_cluster.pod(again)["status"]["phase"] == "Pending"
    operator.do("delete", "bare")
    assert "bare" not in [each["metadata"]["name"] for each in reclaim_cluster.pods()]


def test_a_service_is_scaled_and_never_deleted_nor_changed_for_another_project(reclaim_cluster):
    kube = reclaim_cluster.kube
    reclaim_cluster.node("n1", 2, {"warpvane/pool": "a"})
    api, db = kube.replicated("Deployment", "api"), kube.replicated("StatefulSet", "db")
    start(reclaim_cluster, 2)
    reclaim_cluster.node("n2", 1, {"warpvane/pool": "b"})
    reclaim_cluster.cluster.patch(api, spec={"replicas": 2})
    *_, db_pod = start(reclaim_cluster, 3)
    reclaim_cluster.pass_minutes(1)
    operator = Operator.of(reclaim_cluster)
    (api_pod,) = (
        each["metadata"]["name"] for each in reclaim_cluster.pods() if each["spec"]["nodeName"] == "n2"
    )

    assert "pods in another project" in operator.refused("hold", api_pod, by="sam", status=403)
    assert "is no job" in operator.refused("cancel", api_pod)
    assert operator.do("hold", api_pod).endswith(
        "scale deployments.apps/api --current-replicas=0 --replicas=2"
    )
    assert now(reclaim_cluster, api)["spec"]["replicas"] == 0
    assert "whole number from 1" in operator.refused("release", api_pod, value="0", status=422)
    assert operator.do("release", api_pod, value=3) == "Released Deployment/api with 3 replicas."
    operator.do("hold", db_pod)
    assert [now(reclaim_cluster, each)["spec"]["replicas"] for each in (api, db)] == [3, 0]


def test_events_and_logs_are_bounded_and_plain(reclaim_cluster):
    kube, node = reclaim_cluster.kube, reclaim_cluster.node("n1")
    spec = kube.pod_spec(nodeName="n1")
    reclaim_cluster.create(
        "talker", spec | {"containers": [{"name": "proxy", "image": "proxy"}, *spec["containers"]]}
    )
    reclaim_cluster.start("talker")
    reclaim_cluster.wait("late")
    quota = kube.create("v1", "ResourceQuota", "gpus", {"hard": (hard := {"requests.nvidia.com/gpu": "1"})})
    reclaim_cluster.cluster.patch(quota, "/status", status={"hard": hard, "used": hard})
    probe = {"metadata": {"name": "probe"}, "spec": kube.pod_spec()}
    wait_for(
        lambda: (
            "exceeded"
            in reclaim_cluster.cluster.http.post(f"{reclaim_cluster.pods_path}?dryRun=All", json=probe).text
        ),
        "it",
    )
    greedy = kube.replicated("Deployment", "greedy")

    def events(reason):
        path = f"/api/v1/namespaces/{kube.name}/events?fieldSelector=reason={reason}"
        return wait_for(lambda: reclaim_cluster.cluster.call("GET", path)["items"], reason)

    events("FailedScheduling")
    reclaim_cluster.refusals = (
        read_event(events("FailedCreate")[0], Owners(reclaim_cluster.api, KubernetesSettings())).refusal,
    )
    reclaim_cluster.pass_minutes(1)
    operator = Operator.of(reclaim_cluster)

    (event, *_) = operator.read("events", "late")[1]["items"]
    assert (event["type"], event["reason"], event["count"] >= 1) == ("Warning", "FailedScheduling", True)
    assert "available" in event["message"]
    assert operator.read("logs", "late") == (409, {"detail": "It has no node yet, and so no log."})
    assert "exceeded quota" in str(operator.read("events", "greedy", "refused"))
    operator.do("hold", "greedy", "refused")
    assert now(reclaim_cluster, greedy)["spec"]["replicas"] == 0

    with kubelet_of(reclaim_cluster.cluster, node) as kubelet:
        kubelet.log = b"\x1b[31m<b>loss\x1b[0m\t0.3\r\n10%\r90%\n\xff\x00\n"
        plain = {"text": "<b>loss\t0.3\n90%\n\ufffd\ufffd\n", "truncated": False, "container": "main"}
        assert operator.read("logs", "talker", lines=50) == (200, plain)
        assert "/talker/main?" in kubelet.paths[0]
        assert "tailLines=50" in kubelet.paths[0]
        assert operator.read("logs", "talker", lines=5_001)[0] == 422
        kubelet.log = b"x" * 4 * MAX_LOG_BYTES + b"the end"
        _, log = operator.read("logs", "talker")
        assert (len(log["text"]), log["text"][-7:], log["truncated"]) == (MAX_LOG_BYTES, "the end", True)
    assert operator.audit()["items"][0]["detail"] == "Read 1 line of container main."


def test_reclaim_takes_a_whole_idle_gang_and_nothing_that_its_guards_protect(reclaim_cluster):
    gang = {"training.kubeflow.org/job-name": "ranks"}
    reclaim_cluster.node("n1", 6, {"warpvane/pool": "a"})
    reclaim_cluster.node("n2", 1, {"warpvane/pool": "b"})
    reclaim_cluster.run("busy", "n1", load=95)
    reclaim_cluster.run("exempt", "n1", annotations={"warpvane/reclaim": "exempt"})
    reclaim_cluster.run("guarded", "n1", labels={"app": "guarded"})
    reclaim_cluster.run("rank-1", "n1", labels=gang)
    reclaim_cluster.run("rank-2", "n2", labels=gang)
    reclaim_cluster.run("idle", "n1")
    reclaim_cluster.budget("keep", {"app": "guarded"}, allows=0)
    reclaim_cluster.pass_minutes(33)
    operator = Operator.of(reclaim_cluster)

    assert (
        operator.refused("reclaim", "busy")
        == "Pod/busy is left alone, since it is at work, at 95% utilisation."
    )
    assert "marked exempt" in operator.refused("reclaim", "exempt")
    assert "disruption budget keep allows no eviction" in operator.refused("reclaim", "guarded")
    assert "pods in another project" in operator.refused("reclaim", "rank-2", by="sam")
    assert reclaim_cluster.evicted() == []
    assert operator.do("reclaim", "rank-1").endswith("2 pods, which frees 2 GPUs.")
    assert reclaim_cluster.evicted() == ["rank-1", "rank-2"]
    reclaim_cluster.cluster.patch(
        reclaim_cluster.kube.namespace, metadata={"labels": {"warpvane/reclaim": None}}
    )
    assert "has not opted in" in operator.refused("reclaim", "idle")
    reclaim_cluster.fleet.skip(600)
    assert "reclaim.fresh_s" in operator.refused("reclaim", "idle")
    assert reclaim_cluster.evicted() == ["rank-1", "rank-2"]


def test_the_account_can_do_no_more_than_its_actions_need(kube):
    job = kube.create("batch/v1", "Job", "train", kube.job_spec() | {"suspend": True})
    service, pod = kube.replicated("Deployment", "api"), kube.pod("lone")
    headers = {"authorization": f"Bearer {kube.cluster.token(ACCOUNT)}"}

    def answer(method, path, body=None):
        kind = {"content-type": f"application/{'merge-patch+' * (method == 'PATCH')}json"}
        return kube.cluster.http.request(method, path, json=body, headers=headers | kind).json()["message"]

    for change in ({"spec": {"parallelism": 9}}, {"metadata": {"labels": {"team": "other"}}}):
        assert "only the fields that hold work" in answer("PATCH", path_of(job)[1], change)
    eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "lone"}}
    assert "has not opted in" in answer("POST", f"{path_of(pod)[1]}/eviction", eviction)
    event = {"metadata": {"name": "e"}, "involvedObject": {"namespace": "kube-system"}}
    assert "left alone" in answer("POST", "/api/v1/namespaces/kube-system/events", event)
    assert "cannot delete" in answer("DELETE", path_of(service)[1])
    assert "cannot list" in answer("GET", f"/api/v1/namespaces/{kube.name}/secrets")


def test_each_custom_kind_is_held_in_its_own_way(reclaim_cluster):
    kube, specs = reclaim_cluster.kube, {
        "JobSet": {},
        "PyTorchJob": {"runPolicy": {"backoffLimit": 3}},
        "TrainJob": {"suspend": False},
        "RayJob": {"shutdownAfterJobFinishes": True},
        "Notebook": {},
        "LeaderWorkerSet": {"replicas": 2},
    }  # fmt: skip
    reclaim_cluster.node("n1", 16)

    def make(kind, name, spec, **metadata):
        made = kube.create(CUSTOM[kind], kind, name, spec, **metadata)
        reclaim_cluster.create(name, kube.pod_spec(nodeName="n1"), ownerReferences=owned_by(made))
        reclaim_cluster.start(name)
        return made

    made = {kind: make(kind, kind.lower(), spec) for kind, spec in specs.items()}
    make("RayJob", "lasting", {})
    make("JobSet", "queued", {}, labels={"kueue.x-k8s.io/queue-name": "main"})
    ended = make("PyTorchJob", "ended", {"pytorchReplicaSpecs": {"Master": {}}})
    kube.report("ended", phase="Failed")
    allow_reruns(kube)
    reclaim_cluster.pass_minutes(1)
    operator = Operator.of(reclaim_cluster)

    def states():
        found = {kind: now(reclaim_cluster, each) for kind, each in made.items()}
        return {kind: each["spec"] | each["metadata"].get("annotations", {}) for kind, each in found.items()}

    for kind in specs:
        operator.do("hold", kind.lower())
        assert operator.refused("hold", kind.lower()).endswith("is held already.")
    assert states() == {
        "JobSet": {"suspend": True},
        "PyTorchJob": {"runPolicy": {"backoffLimit": 3, "suspend": True}},
        "TrainJob": {"suspend": True},
        "RayJob": {"shutdownAfterJobFinishes": True, "suspend": True},
        "Notebook": {"kubeflow-resource-stopped": "true"},
        "LeaderWorkerSet": {"replicas": 0},
    }
    for kind in specs:
        operator.do("release", kind.lower(), value="2")
    assert states() == specs | {
        "JobSet": {"suspend": False},
        "PyTorchJob": {"runPolicy": {"backoffLimit": 3, "suspend": False}},
        "RayJob": {"shutdownAfterJobFinishes": True, "suspend": False},
    }
    assert "shutdownAfterJobFinishes" in operator.refused("hold", "lasting")
    assert "act on its Workload" in operator.refused("hold", "queued")
    cancelled = [kind for kind in specs if operator.ask("cancel", kind.lower())[0] == 200]
    assert [kind for kind in specs if not now(reclaim_cluster, made[kind])] == cancelled == list(specs)[:4]

    assert "hasn't ended" in operator.refused("rerun", "ended")
    reclaim_cluster.cluster.patch(ended, status={"conditions": [{"type": "Failed", "status": "True"}]})
    name = operator.do("rerun", "ended").split()[1].rstrip(",")
    copy = reclaim_cluster.cluster.call("GET", f"{path_of(ended)[0]}/{name}")
    assert (copy["spec"], "status" in copy) == (ended["spec"], False)


def test_queued_work_is_held_and_reprioritised_through_its_queue(reclaim_cluster):
    kube, owners = reclaim_cluster.kube, Owners(reclaim_cluster.api, KubernetesSettings())
    reclaim_cluster.node("n1", 4)
    high = reclaim_cluster.spec(1, 1000)["priorityClassName"]
    asks = {"priority": 5, "active": True, "podSets": [{"template": {"spec": kube.pod_spec()}}]}
    tune = kube.create("batch/v1", "Job", "tune", kube.job_spec() | {"suspend": True})
    train = kube.create("batch/v1", "Job", "train", kube.job_spec())
    waiting, admitted = (
        kube.create(
            CUSTOM["Workload"], "Workload", f"job-{name}", asks, status, ownerReferences=owned_by(job)
        )
        for name, job, status in (
            ("tune", tune, None),
            ("train", train, {"conditions": [{"type": "Admitted", "status": "True"}]}),
        )
    )
    gang = kube.create(CUSTOM["Job"], "Job", "gang", {"minAvailable": 2})
    wants = {"minResources": {"nvidia.com/gpu": 2}}
    groups = [
        kube.create(CUSTOM["PodGroup"], "PodGroup", name, wants, ownerReferences=refs)
        for name, refs in (("gang-1", owned_by(gang)), ("loose", []))
    ]
    (train_pod,) = start(reclaim_cluster, 1)

    def state():
        reclaim_cluster.queued = [
            read_kueue_workload(now(reclaim_cluster, each), owners) for each in (waiting, admitted)
        ]
        reclaim_cluster.queued += [read_pod_group(each, owners) for each in groups]
        reclaim_cluster.pass_minutes(1)

    state()
    operator = Operator.of(reclaim_cluster)
    assert "whole number" in operator.refused("priority", "job-tune", "kueue", value="high", status=422)
    assert operator.do("priority", "job-tune", "kueue", value="70").endswith("to 70, from 5.")
    operator.do("hold", "job-tune", "kueue")
    operator.do("hold", train_pod)
    assert [now(reclaim_cluster, each)["spec"] for each in (waiting, admitted)] == [
        asks | {"priority": 70, "active": False},
        asks | {"active": False},
    ]
    assert not now(reclaim_cluster, train)["spec"]["suspend"]
    state()
    operator.do("release", "job-tune", "kueue")
    assert now(reclaim_cluster, waiting)["spec"]["active"]
    assert operator.do("cancel", "job-tune", "kueue") == "Deleted Job/tune."
    assert not now(reclaim_cluster, tune)

    for wrong in ("nothing", "../x", "system-node-critical"):
        operator.refused("priority", "gang-1", "volcano", value=wrong, status=422)
    for name, changed in (("gang-1", gang), ("loose", groups[1])):
        operator.do("priority", name, "volcano", value=high)
        assert now(reclaim_cluster, changed)["spec"]["priorityClassName"] == high
    operator.do("hold", "gang-1", "volcano")
    reclaim_cluster.cluster.patch(gang, status={"state": {"phase": "Aborted"}})
    operator.do("release", "gang-1", "volcano")
    orders = reclaim_cluster.cluster.call(
        "GET", f"/apis/{CUSTOM['Command']}/namespaces/{kube.name}/commands"
    )["items"]
    assert [(each["action"], each["target"]["uid"]) for each in orders] == [
        (action, gang["metadata"]["uid"]) for action in ("AbortJob", "ResumeJob")
    ]
    operator.do("cancel", "gang-1", "volcano")
    assert not now(reclaim_cluster, gang)


def test_the_page_holds_a_job_only_once_that_is_confirmed(reclaim_cluster):
    reclaim_cluster.node("n1", 8)
    train = reclaim_cluster.kube.create("batch/v1", "Job", "train", reclaim_cluster.kube.job_spec())
    (pod,) = start(reclaim_cluster, 1)
    reclaim_cluster.pass_minutes(1)
    operator = Operator.of(reclaim_cluster)
    with dashboard(reclaim_cluster.fleet.database, operator.settings, 0) as address, chromium() as browser:
        page = browser.new_page(extra_http_headers={"authorization": f"Bearer {'ana' * 8}"})
        page.goto(f"{address}/pool")
        page.locator(".work", has_text=pod).click()
        page.get_by_role("button", name="Scheduling events").click()
        expect(page.locator(".output").first).to_contain_text("Scheduled")
        hold = page.get_by_role("button", name="Hold")
        hold.click()
        page.keyboard.press("Escape")
        assert operator.outcomes() == [("ana", "events", "done")]
        hold.click()
        hold.last.click()
        expect(page.locator(".done")).to_contain_text("Job/train")
        assert now(reclaim_cluster, train)["spec"]["suspend"] is True
        page.goto(f"{address}/audit")
        expect(page.locator("tbody tr").first).to_contain_text(re.compile(f"ana.*Hold.*{pod}"))
