import pytest

from detectors.scheduling.causes import MAX_SHAPES, Causes
from detectors.scheduling.fit import Room
from detectors.scheduling.work import waiting_work
from schemas.cluster import NODE_NAME_KEY, Constraints, Refusal, Scaling, Taint, Toleration, Watcher
from tests.support.queues import GPU, NO_QUOTA, entry, node, pod, selecting

MIG, SHARED, VGPU = "nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared", "volcano.sh/vgpu-number"
FULL = [node("a"), pod("busy-1", 8, "a")]
EMPTY = [node("a")]
HALVES = [node("a"), node("b"), pod("busy-1", 4, "a"), pod("busy-2", 4, "b")]
TAINTED = [node("t", taints=(Taint("team", "vision"),))]
TIME_SLICED = node("t", 32, sharing="time_slicing", labels={"zone": "b"})
DRAINED = node("c", state="cordoned", taints=(Taint("node.kubernetes.io/unschedulable"),))
SMALL_HOST = [node("a", allocatable={"cpu": 16}), pod("busy-1", 1, "a", more={"cpu": 12})]
VIRTUAL = node("v", advertised={VGPU: 10, "volcano.sh/vgpu-memory": 80_000}, sharing="vgpu")
AT_MAX = Scaling("at_max", "pod didn't trigger scale-up: 1 max node group size reached")


def me(gpus=1, **fields):
    return [pod("me-1", gpus, **fields)]


def tolerating(*fields):
    return Constraints(tolerations=(Toleration(*fields),))


def gang(pods, gpus, least=None):
    return [
        entry("volcano", "me-0", least or pods * gpus),
        *(pod(f"me-{n}", gpus, pod_group="me-0") for n in range(pods)),
    ]


def part(memory_mib):
    return {"resource": VGPU, "more": {"volcano.sh/vgpu-memory": memory_mib}}


CASES = {
    "full": (FULL + me(), "capacity", "no fitting GPU is free, of 8"),
    "a finished pod holds nothing": (
        [*EMPTY, pod("old", 8, "a", state="finished"), *me()],
        "other",
        "8 fitting",
    ),
    "free behind a taint": (FULL + TAINTED + me(), "capacity", "8 more free on nodes that it can't use"),
    "vacant but cordoned": (
        [*FULL, node("c", state="cordoned"), *me()],
        *("capacity", "of 8 (8 more on nodes that are cordoned or not ready)"),
    ),
    "free as slices": ([*FULL, node("m", 56, MIG), node("s", 32, SHARED), *me()], "capacity", "of 8"),
    "only time slices are free elsewhere": (
        [
            *FULL,
            node("z", labels={"zone": "b"}),
            TIME_SLICED,
            *me(constraints=selecting("zone", "NotIn", "b")),
        ],
        *("capacity", "no fitting GPU is free, of 8 (8 more free on nodes that it can't use)"),
    ),
    "time slices are full": (
        [*EMPTY, TIME_SLICED, pod("busy-1", 32, "t"), *me(constraints=selecting("zone", "In", "b"))],
        *("capacity", "no fitting time slice is free, of 32"),
    ),
    "MIG slices are full": (
        [node("m", 2, MIG), pod("busy-1", 2, "m", MIG), *me(resource=MIG)],
        *("capacity", "slice is free, of 2"),
    ),
    "free in another zone": (
        [*FULL, node("z", labels={"zone": "b"}), *me(constraints=selecting("zone", "NotIn", "b"))],
        *("capacity", "8 more free"),
    ),
    "pinned": ([*FULL, node("b"), *me(constraints=selecting(NODE_NAME_KEY, "In", "a"))], "capacity", "of 8"),
    "no such slices": (EMPTY + me(resource=MIG), "no_fitting_node", f"no node offers {MIG}"),
    "no such label": (
        EMPTY + me(constraints=selecting("ssd", "Exists")),
        "no_fitting_node",
        "affinity (ssd Exists)",
    ),
    "labels unknown": (
        [node("a", labels=None), *me(constraints=selecting("ssd", "Exists"))],
        "other",
        "free",
    ),
    "tainted": (TAINTED + me(constraints=tolerating("team", "speech")), "no_fitting_node", "the taint team"),
    "tolerated": (TAINTED + me(constraints=tolerating("team")), "other", "no scheduler has placed it"),
    "all cordoned": ([node("c", state="cordoned"), *me()], "no_fitting_node", "cordoned or not ready (c)"),
    "drained, and the rest tainted": ([*TAINTED, DRAINED, *me()], "no_fitting_node", "not ready (c)"),
    "drained, and the rest small": ([node("a", 4), DRAINED, *me(8)], "no_fitting_node", "not ready (c)"),
    "too large": (HALVES + me(16), "no_fitting_node", "more GPUs, CPU or memory than any"),
    "scattered": (HALVES + me(8), "fragmentation", "8 fitting GPUs are free, but at most 4 on one node"),
    "a few free": ([*EMPTY, pod("busy-1", 5, "a"), *me(8)], "fragmentation", "only 3 fitting GPUs"),
    "a gang is whole or nothing": (HALVES + gang(3, 4), "fragmentation", "too few"),
    "a gang beyond the cluster": (HALVES + gang(4, 8), "no_fitting_node", "empty nodes, which have 16"),
    "a gang that packs badly": (HALVES + gang(3, 5), "no_fitting_node", "even on empty nodes"),
    "a gang during a drain": ([*EMPTY, DRAINED, *gang(2, 8)], "fragmentation", "too few"),
    "an elastic gang": (FULL + gang(4, 8, least=8), "capacity", "of 8"),
    "beyond its quota and the cluster": (
        [*EMPTY, entry("kueue", "me-1", 32, reason=NO_QUOTA)],
        "quota",
        "even on empty nodes",
    ),
    "a gang that fits": (HALVES + gang(2, 4), "other", "8 fitting GPUs are free"),
    "CPU, by sums": (SMALL_HOST + me(more={"cpu": 8}), "cpu_memory", "too little CPU left"),
    "memory, by the scheduler": (EMPTY + me(reason="1 Insufficient memory."), "cpu_memory", "little memory"),
    "CPU is short only where there are no GPUs": (
        EMPTY + me(reason="1 node(s) didn't match pod anti-affinity rules, 3 Insufficient cpu."),
        *("other", "no scheduler"),
    ),
    "CPU and GPUs both short": (FULL + me(reason="1 Insufficient cpu"), "capacity", "no fitting GPU"),
    "idle": ([*EMPTY, pod("idle-1", 8, "a"), *me(4)], "idle_gpus", "ml/idle holds 8 fitting GPUs idle"),
    "idle, but too few": ([*EMPTY, pod("idle-1", 1, "a"), pod("busy-1", 7, "a"), *me(4)], "capacity", "of 8"),
    "not preempting": (FULL + me(priority=5), "priority", "lower priority holds"),
    "kept for another": ([*HALVES, pod("vip-1", 8, priority=9), *me()], "priority", "higher priority waits"),
    "adding": (me(scaling=Scaling("adding", "")), "scale_up", "is adding a node"),
    "out of stock": (FULL + me(scaling=Scaling("failed", "")), "scale_up", "failed to add"),
    "at its maximum": (FULL + me(scaling=AT_MAX), "autoscaler_max", "at its maximum"),
    "another pool's maximum": (TAINTED + me(scaling=AT_MAX), "no_fitting_node", "taint"),
    "gated": (FULL + me(gated=True), "other", "scheduling gate"),
    "virtual memory taken": (
        [VIRTUAL, pod("busy-1", 2, "v", **part(35_000)), *me(**part(20_000))],
        *("capacity", "enough memory or cores"),
    ),
    "cards full": (
        [VIRTUAL, *me(**part(1), reason="1 nodes CardInsufficientMemory")],
        "capacity",
        "memory or",
    ),
    "a share of a whole GPU": (
        EMPTY + me(more={"nvidia.com/gpumem": 1}),
        "no_fitting_node",
        "no node offers",
    ),
    "Kueue": (
        [*EMPTY, entry("kueue", "me-1", reason=NO_QUOTA)],
        "quota",
        "ml/lab has no quota left for it, while 8",
    ),
    "Kueue, full": (
        [*FULL, entry("kueue", "me-1", reason=NO_QUOTA)],
        "quota",
        "no fitting GPU is free either",
    ),
    "behind the head": (
        [entry("kueue", "vip-1", priority=9, reason=NO_QUOTA), entry("kueue", "me-1", priority=0)],
        *("priority", "ahead of it"),
    ),
    "no such queue": (
        [entry("kueue", "me-1", reason="LocalQueue lab doesn't exist")],
        "other",
        "not admitted",
    ),
    "Volcano": ([entry("volcano", "me-1", reason="queue resource quota insufficient")], "quota", "queue lab"),
    "Volcano, with no pods yet": ([*FULL, entry("volcano", "me-1")], "capacity", "of 8"),
    "a claim": (EMPTY + me(0), "unknown", "doesn't say"),
}


@pytest.mark.parametrize(("objects", "cause", "words"), CASES.values(), ids=CASES)
def test_the_cause(objects, cause, words):
    waiting = waiting_work(objects)
    (mine,) = (work for work in waiting if work.workload == "me")
    why = Causes(Room(objects), waiting, {("a", "idle-1")}).of(mine)
    assert (why.cause, words in why.detail) == (cause, True), why.detail


def test_past_the_limit_a_cause_is_unknown():
    pods = [pod(f"job-{n}", more={"cpu": n}, created_ms=n) for n in range(MAX_SHAPES + 1)]
    waiting = waiting_work(pods)
    causes = Causes(Room(FULL), waiting, ())
    assert [causes.of(work).cause for work in waiting] == ["capacity"] * MAX_SHAPES + ["unknown"]


def test_nothing_is_counted_twice_or_lost():
    refusals = tuple(Refusal("ml", name, 0, {GPU: 1}, "exceeded quota") for name in ("gang", "capped"))
    objects = [
        Watcher(name="collect-cluster", state="ok", stated_ms=0, refusals=refusals),
        *(entry("volcano", "gang-0"), pod("gang-1", pod_group="gang-0"), pod("gang-2", pod_group="gang-0")),
        *(entry("volcano", "elastic-0", state="running"), pod("elastic-9", pod_group="elastic-0")),
        *(entry("kueue", "cron-1", state="running"), entry("kueue", "cron-2"), pod("cron-1a")),
        *(entry("kueue", "pod-web", workload="web-5d"), pod("web-5d", gated=True)),
    ]
    assert sorted((work.source, work.name) for work in waiting_work(objects)) == [
        ("kueue", "cron-2"),
        ("kueue", "pod-web"),
        ("pod", "cron-1a"),
        ("pod", "elastic-9"),
        ("refused", "capped"),
        ("volcano", "gang-0"),
    ]
