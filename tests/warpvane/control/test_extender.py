"""The scheduler extender: its scores, and a real kube-scheduler that follows them."""

import json
import signal
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import httpx
import pytest
import yaml

from schemas.clock import to_ms
from schemas.incidents import GpuRef, Incident, OwnPart, Severity
from schemas.usage import AllocatedShare, FleetUsage, GpuUsage
from sinks.clock import wall_clock
from tests.support.commands import refusal, service
from tests.support.reclaim_cluster import HIGH
from tests.support.requirements import ROOT
from tests.support.services import free_ports, wait_for
from warpvane.control.extender.route import Extender
from warpvane.control.extender.scores import GpuRequest, Scores
from warpvane.services.monitoring.server import MAX_POSTS


def asking(*names, gpus="1"):
    spec = {"containers": [{"resources": {"limits": {"nvidia.com/gpu": gpus}}}]}
    return {"Pod": {"metadata": {"name": "p"}, "spec": spec}, "Nodes": None, "NodeNames": names}


def test_a_pod_is_steered_off_a_sick_node_and_scheduling_goes_on_without_the_extender(
    reclaim_cluster, tmp_path
):
    # The scheduler by itself prefers the sick node, which is empty.
    reclaim_cluster.node("sick", 4)
    reclaim_cluster.node("well", 4)
    reclaim_cluster.run("hog", "well", load=90, cpu=48)
    reclaim_cluster.pass_minutes(1)
    reclaim_cluster.xid("sick", 79)
    reclaim_cluster.pass_minutes(2)

    (port,), log = free_ports(1), tmp_path / "extender.log"
    config = yaml.safe_load((ROOT / "deploy/scheduler.yaml").read_text().replace(":9480", f":{port}"))
    config["profiles"][0]["schedulerName"] = "steered"

    def placed(name):
        reclaim_cluster.create(name, reclaim_cluster.spec(1, HIGH, schedulerName="steered"))
        return reclaim_cluster.node_of(name)

    with (
        reclaim_cluster.cluster.second_scheduler(config, tmp_path),
        service(log, "extender", "--listen", port) as extender,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=30) as http,
    ):
        wait_for(lambda: "the scores are current" in log.read_text(), log.read_text)
        assert placed("steered") == "well"
        assert 'warpvane_extender_answers_total{outcome="scored"} 1.0' in http.get("/metrics").text
        assert http.get("/readyz").text == "ok\n"
        assert http.post("/extender/filter", json={}).status_code == 404
        assert http.post("/extender/prioritize", content=iter([b"{}"])).status_code == 411
        with closing(HTTPConnection("127.0.0.1", port, timeout=30)) as plain:
            plain.request("POST", "/extender/prioritize", headers={"content-length": str(17 << 20)})
            assert plain.getresponse().read() == b"the limit for a body is 16 MiB\n"
        with ExitStack() as stack:
            unfinished = []

            def is_full():
                """Each try leaves one more call waiting for its body."""
                if len(unfinished) < 2 * MAX_POSTS:
                    unfinished.append(stack.enter_context(closing(HTTPConnection("127.0.0.1", port))))
                    unfinished[-1].request("POST", "/extender/prioritize", headers={"content-length": "2"})
                return http.post("/extender/prioritize").status_code == 503

            wait_for(is_full, "a refusal")
            assert http.get("/healthz").text == "ok\n"
        wait_for(lambda: http.post("/extender/prioritize").status_code == 400, "a free slot")
        assert "can't listen on 127.0.0.1" in refusal("extender", "--listen", port)

        extender.send_signal(signal.SIGSTOP)
        assert placed("while-hung") == "sick"
        extender.send_signal(signal.SIGCONT)
        extender.terminate()
        assert extender.wait(60) == 0
        assert placed("while-down") == "sick"
    assert "hunter2" not in log.read_text()
    assert "Traceback" not in log.read_text()


def test_stale_readings_steer_nothing_and_bad_calls_are_refused(reclaim_cluster):
    reclaim_cluster.node("sick")
    reclaim_cluster.pass_minutes(1)
    reclaim_cluster.xid("sick", 79)
    reclaim_cluster.pass_minutes(2)
    extender = Extender(reclaim_cluster.fleet.database, "prod", fresh_s=300)

    def ask(body):
        status, answer = extender.prioritize(body if isinstance(body, bytes) else json.dumps(body).encode())
        return (
            [each["Score"] for each in json.loads(answer)] if status == 200 else json.loads(answer)["Error"]
        )

    assert ask(asking("sick", "unknown")) == [8, 8]
    extender.refresh()
    assert ask(asking("sick", "unknown")) == [0, 8]
    assert ask(asking() | {"Nodes": {"items": [{"metadata": {"name": "sick"}}]}}) == [0]
    assert ask(asking("sick", gpus="0")) == [8]
    assert ask(b"hunter2").endswith("it is not JSON")
    assert ask({}).endswith("missing required field `Pod`")
    assert ask(asking("sick", gpus="hunter2")) == "the pod's resource requests can't be read"
    assert "length <= 100000" in ask(asking(*[""] * 100_001))
    crowded = {"metadata": {}, "spec": {"initContainers": [{}] * 501}}
    assert "length <= 500" in ask(asking("sick") | {"Pod": crowded})
    reclaim_cluster.fleet.skip(600)
    assert ask(asking("sick", "unknown")) == [8, 8]
    assert extender.unready().endswith("so all nodes score alike")
    assert "listen must be PORT or HOST:PORT" in refusal("extender", "--listen", "nowhere")


def fault(node, severity, blame="hardware", **more):
    times = dict.fromkeys(("started_at", "opened_at", "updated_at"), wall_clock())
    words = dict.fromkeys(("id", "cluster", "kind", "subject", "summary", "action"), node)
    return Incident(severity=severity, blame=blame, **{"nodes": (node,)} | times | words | more)


@pytest.mark.parametrize(
    ("gpu_request", "expected"),
    [
        (
            GpuRequest(1),
            {"rack-a": 8, "rack-b": 8, "split": 8, "plain": 8, "packed": 8, "contended": 4, "calm": 8},
        ),
        (GpuRequest(1), {"broken": 0, "ailing": 2, "bystander": 8, "buggy": 8, "silent": 5, "squatted": 4}),
        (GpuRequest(2), {"rack-a": 10, "rack-b": 10, "split": 7, "plain": 8, "broken": 0}),
        (GpuRequest(2, "ml", "train"), {"rack-a": 8, "rack-b": 10}),
    ],
    ids=["use", "health", "one domain", "the domain of its peers"],
)
def test_scores(gpu_request, expected):
    now_ms = to_ms(wall_clock())

    def gpu(node, domain="", load=0, share=0, heard_ms=now_ms):
        allocations = (AllocatedShare("ml", "train", "run", "pod", share),) if share else ()
        about = {"nvlink_domain": domain, "allocations": allocations, "heard_ms": heard_ms}
        return GpuUsage(node, "id", utilization_pct=(load,) * 10, **about)

    gpus = (
        *[gpu("rack-a", "a"), gpu("rack-b", "b"), gpu("plain"), gpu("broken", "a")] * 2,
        *(gpu("peer", "b", 99, 1), gpu("split", "a"), gpu("split", "b")),
        *(gpu("packed", load=99, share=1), gpu("packed"), gpu("squatted", load=99)),
        *(gpu("contended", load=95, share=0.5), gpu("calm", load=3, share=0.75), gpu("silent", heard_ms=0)),
    )
    own = OwnPart(Severity.WARNING, "", "", ("ailing",), (GpuRef("ailing", 0),), 0, {}, {})
    incidents = [
        fault("broken", Severity.CRITICAL),
        fault("buggy", Severity.CRITICAL, "application"),
        fault("ailing", Severity.CRITICAL, nodes=("ailing", "bystander"), own=own),
    ]
    scores = Scores(FleetUsage("prod", now_ms, now_ms, now_ms, gpus), incidents, 300)
    assert {name: scores.of(name, gpu_request) for name in expected} == expected
