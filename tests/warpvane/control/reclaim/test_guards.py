"""Refusals that take an autoscaler, Volcano, MIG or a given date, on a snapshot that is made by hand."""

import io
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from rich.console import Console

from schemas.clock import to_ms
from schemas.cluster import ClusterNode, Pod, QueuedWork, Scaling
from schemas.incidents import GpuRef, Incident, Severity
from schemas.usage import AllocatedShare, GpuUsage
from sinks.database.reclaim_log import Cordon, Entry
from warpvane.control.live_objects import read_live_node, read_live_pod
from warpvane.control.printing import print_entries
from warpvane.control.reclaim.cluster_state import ClusterSnapshot
from warpvane.control.reclaim.cordons import CordonPlanner
from warpvane.control.reclaim.plan import Planner
from warpvane.control.reclaim.settings import ReclaimSettings
from warpvane.settings.all import Settings

NOW = datetime(2026, 3, 2, 9, tzinfo=UTC)
GPU = "nvidia.com/gpu"


def ago(minutes):
    return NOW - timedelta(minutes=minutes)


class Sketch(ClusterSnapshot):
    """One node, on which every GPU that is held has idled for an hour."""

    def __init__(self, gpus=1, joined_at=None):
        self.cluster, self.now, self._fresh_s, self.opted_in = "prod", NOW, 180, {"ml"}
        self.journal, self.repairs = SimpleNamespace(states=[]), []
        self.pods, self.stored_pods, self.budgets = {}, {}, {}
        self.gangs, self.gpus, self.incidents, self.queued, self.lessons = [], [], [], [], []
        labels = {"warpvane/reclaim": "enabled", "host": "n1"}
        made = {"name": "n1", "uid": "n1", "creationTimestamp": (joined_at or ago(999)).isoformat()}
        status = {
            "allocatable": {GPU: str(gpus), "cpu": "1", "pods": "9"},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        self.nodes = {"n1": read_live_node({"metadata": made | {"labels": labels}, "status": status})}
        self.stored_nodes = {"n1": ClusterNode(name="n1", uid="n1", state="ready")}

    def _add(self, name, requests, metadata, spec, status):
        made = {"name": name, "uid": name, "namespace": "ml", "creationTimestamp": ago(99).isoformat()}
        spec = {"containers": [{"resources": {"requests": requests}}], **spec}
        pod = read_live_pod({"metadata": made | metadata, "spec": spec, "status": status})
        self.pods[name] = pod
        self.gangs.append([pod])
        self.stored_pods[name] = Pod(
            name=name,
            namespace="ml",
            uid=name,
            state=pod.state.replace("leaving", "running"),
            workload=name,
            run=name,
        )

    def run(self, name, metadata=None, spec=None, requests=None, held=1, **use):
        spec = {"nodeName": "n1", **(spec or {})}
        self._add(name, requests or {GPU: "1"}, metadata or {}, spec, {"phase": "Running"})
        allocations, now_ms = (AllocatedShare("ml", name, name, name, 1),), to_ms(NOW)
        gpu = GpuUsage("n1", name, model="H100", allocations=allocations, heard_ms=now_ms, measured_ms=now_ms)
        self.gpus += [
            replace(gpu, utilization_pct=(0,) * 10, **{"idle_since_ms": to_ms(ago(60))} | use)
        ] * held
        return self

    def wait(self, name="urgent", requests=None, message="", **spec):
        verdict = {"type": "PodScheduled", "reason": "Unschedulable", "message": message}
        self._add(name, requests or {GPU: "1"}, {}, {"priority": 9, **spec}, {"conditions": [verdict]})
        return self

    def amend(self, name, **changes):
        self.stored_pods[name] = replace(self.stored_pods[name], **changes)

    def plan(self, **changes):
        settings = Settings(reclaim=ReclaimSettings(**changes))
        planner = Planner(self, settings, settings.price_list())
        planner.review()
        planner.plan()
        return planner


def stored(kind, **fields):
    times = dict.fromkeys(("started_at", "opened_at", "updated_at"), ago(600))
    words = dict.fromkeys(("id", "cluster", "kind", "subject", "summary", "action"), kind)
    return Incident(**{"severity": Severity.WARNING} | times | words | fields)


def owned_by(kind):
    return {"metadata": {"ownerReferences": [{"kind": kind, "uid": "owner", "controller": True}]}}


@pytest.mark.parametrize(
    ("victim", "why"),
    [
        ({"sliced": True}, "it has a MIG slice"),
        (owned_by("DaemonSet"), "it belongs to its node"),
        (owned_by("Node"), "it belongs to its node"),
        ({"metadata": {"labels": {"ray.io/node-type": "head"}}}, "it is the head of a Ray cluster"),
        ({"spec": {"priority": 2_000_000_000}}, "it is critical to the system"),
        ({"allocations_known": False}, "its GPU's readings are stale"),
        ({"held": 0}, "not all of its GPUs have readings"),
        ({"idle_since_ms": to_ms(ago(20))}, "it hasn't been idle for 30 min"),
    ],
)
def test_idle_work_that_is_never_taken(victim, why):
    planner = Sketch().run("idle", **victim).wait().plan(below_pct=0)
    assert not planner.evictions
    assert planner.spared[0].why.startswith(why)


@pytest.mark.parametrize("is_warned", [False, True])
@pytest.mark.parametrize("obstacle", ["autoscaler", "pod's quota", "group's quota"])
def test_nothing_is_evicted_for_work_that_waits_for_something_else(obstacle, is_warned):
    (planned,) = Sketch().run("idle").wait().plan().evictions
    sketch = Sketch().run("idle").wait(message="the queue is overused" * (obstacle == "pod's quota"))
    if obstacle == "autoscaler":
        sketch.amend("urgent", scaling=Scaling("adding", ""))
    elif obstacle == "group's quota":
        sketch.amend("urgent", pod_group="group")
        names = {"name": "group", "namespace": "ml", "workload": "urgent", "scheduler": "volcano"}
        sketch.queued = [QueuedWork(**names, state="waiting", reason="queue resource quota insufficient")]
    if is_warned:
        sketch.journal.states = [
            Entry(1, "prod", ago(20), "told", "", "", replace(planned, warned_at=ago(20)))
        ]
    planner = sketch.plan()
    assert not planner.evictions
    (why,) = [each.why_not for each in planner.reviews] + [each.why for each in planner.unserved]
    assert obstacle.split()[-1] in why


@pytest.mark.parametrize("is_said_of_group", [False, True])
@pytest.mark.parametrize(
    "verdict",
    [
        "pre-filter pod a cannot find enough sibling pods, current pods number: 1, minMember of group: 2.",
        "1/1 tasks in gang unschedulable: pod group is not ready, 1 Pending, 2 minAvailable",
        "pod group is not ready, 1 Pending, 1 Succeeded, 3 minAvailable",
        "Not enough valid tasks for gang-scheduling, valid: 1, min: 2",
    ],
)
def test_nothing_is_evicted_for_a_gang_until_it_has_all_its_members(verdict, is_said_of_group):
    sketch = Sketch(2).run("idle").run("idler").wait("rank-0", message="" if is_said_of_group else verdict)
    if is_said_of_group:
        sketch.amend("rank-0", pod_group="group")
        names = {"name": "group", "namespace": "ml", "workload": "rank-0", "scheduler": "volcano"}
        sketch.queued = [QueuedWork(**names, state="waiting", reason=verdict)]
    planner = sketch.plan()
    assert not planner.evictions
    assert [each.why for each in planner.unserved] == [
        "its gang has 1 of the 2 pods that it needs in order to start"
    ]
    sketch.wait("rank-1")
    sketch.gangs[-2:] = [sketch.gangs[-2] + sketch.gangs[-1]]
    assert [each.pod_count for each in sketch.plan().evictions] == [2]


@pytest.mark.parametrize(("overdue_minutes", "evictions"), [(-600, 0), (0, 1), (30, 0)])
def test_the_gpu_of_a_pod_that_is_slow_to_end_is_not_counted_on(overdue_minutes, evictions):
    sketch = Sketch(2).run("idle").run("ending", {"deletionTimestamp": ago(overdue_minutes).isoformat()})
    assert len(sketch.wait(requests={GPU: "2"}).plan().evictions) == evictions


def test_one_pods_anti_affinity_is_not_held_against_the_next():
    apart = [{"labelSelector": {}, "topologyKey": "host"}]
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": apart}}
    planner = Sketch().run("idle").wait("aloof", affinity=affinity).wait("easy").plan()
    assert [each.waiter.workload for each in planner.evictions] == ["easy"]


def test_the_saving_on_claimed_gpus_goes_no_further_than_the_waiters_need():
    sketch = Sketch().run("idle", spec={"resourceClaims": [{}]}, requests={"cpu": "1"}, held=4)
    (eviction,) = sketch.wait(requests={GPU: "1", "cpu": "1"}).plan().evictions
    assert (eviction.frees_gpus, eviction.saves_per_hour) == (4, Decimal("6.88"))


@pytest.mark.parametrize(("joined_minutes_ago", "cordons"), [(40, 1), (20, 0)])
def test_a_new_node_is_not_cordoned_for_its_namesakes_fault(joined_minutes_ago, cordons):
    sketch = Sketch(joined_at=ago(joined_minutes_ago)).run("idle")
    sketch.nodes["n2"], sketch.stored_nodes["n2"] = Sketch().nodes["n1"], sketch.stored_nodes["n1"]
    times = dict.fromkeys(("started_at", "opened_at", "updated_at"), ago(30))
    words = dict.fromkeys(("id", "cluster", "kind", "subject", "summary", "action"), "xid")
    sketch.incidents = [
        Incident(severity=Severity.CRITICAL, blame="hardware", nodes=("n1",), **times, **words)
    ]
    planner = CordonPlanner(sketch, ReclaimSettings(cordon=True, cordoned_pct=50))
    planner.run()
    assert len(planner.cordons) == cordons


@pytest.mark.parametrize(
    ("changes", "cordons"),
    [({}, 0), ({"returned_at": ago(5)}, 1), ({"returned_at": ago(5), "cleared_at": ago(1)}, 0)],
)
def test_a_node_that_was_uncordoned_is_cordoned_again_only_while_its_fault_is_back(changes, cordons):
    sketch = Sketch().run("idle")
    sketch.incidents = [stored("xid", severity=Severity.CRITICAL, blame="hardware", nodes=("n1",), **changes)]
    before = Cordon(id="a", node="n1", node_uid="n1", incident_ids=("xid",), fault="")
    sketch.journal.states = [Entry(1, "prod", ago(500), "cordoned", "", "", before)]
    planner = CordonPlanner(sketch, ReclaimSettings(cordon=True, cordoned_pct=100, cooldown_s=3_600))
    planner.run()
    assert len(planner.cordons) == cordons


@pytest.mark.parametrize(
    ("changes", "is_spared"), [({}, False), ({"returned_at": ago(2)}, True), ({"cleared_at": ago(2)}, True)]
)
def test_underuse_that_comes_and_goes_counts_from_its_latest_return(changes, is_spared):
    sketch = Sketch().run("slow", idle_since_ms=None, index=0).wait()
    sketch.incidents = [stored("underutilized", run="slow", gpus=(GpuRef("n1", 0),), **changes)]
    assert bool(sketch.plan().evictions) != is_spared


def test_on_a_narrow_screen_only_times_begin_a_line_of_the_log():
    action = Cordon(id="479e194040cc", node="n1", node_uid="n1", incident_ids=(), fault="")
    console = Console(file=io.StringIO(), width=80)
    print_entries(console, [Entry(1, "prod", NOW, "cordoned", "", "word " * 30, action)])
    first, *rest = console.file.getvalue().splitlines()
    assert first == "2026-03-02 09:00:00  479e194040cc  cordoned"
    assert [line[:6] for line in rest] == ["  word"] * 2
