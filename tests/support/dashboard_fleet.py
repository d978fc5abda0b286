"""A fleet small enough to count by hand, through the real pipeline, and the dashboard on it.

pool     project  GPUs               held                                              else
train    alpha    9 H100 at $4       4 at 80% SM, 2 idle                               2 free, 1 cordoned
slices   beta     1 A100 at $2, MIG  3/7 at 90%, 2/7 at 99%, 1/7 idle; 60% SM in all   1/7 empty
shared   beta     1 T4 at $0.50      2 of 4 slots, at 50% plain utilisation            2 free
batch    gamma    2 A100 at $2       1 at 70% plain utilisation, under Slurm           1 free
"""

from contextlib import closing, contextmanager
from datetime import UTC, datetime
from decimal import Decimal
from unittest import mock

import httpx

from schemas.clock import MINUTE_MS, to_datetime, to_ms
from schemas.cluster import ClusterNode, ClusterState, Constraints, Pod, Requirement
from schemas.events import (
    Binding,
    Bindings,
    GpuInfo,
    Inventory,
    Process,
    Samples,
    Slice,
    Timed,
    Xid,
    as_recording,
)
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.billing import BillingSettings, PoolRule
from sinks.ledger.prices import PriceSettings
from stream_jobs.runner import ClusterRunner
from warpvane.settings.all import Settings
from warpvane.web.server import dashboard
from warpvane.web.settings import WebSettings

MINUTES = 16
# Fixed, because baselines are learned in blocks of the clock, and costs are summed by its days and months.
END_MS = to_ms(datetime(2026, 3, 18, 14, 22, tzinfo=UTC))
SCRIPT = "<script>document.title='owned'</script><img src=x>"
GPU = "nvidia.com/gpu"
PRICES = PriceSettings({"H100": Decimal(4), "A100": Decimal(2), "T4": Decimal("0.5")})
_PROJECTS = {"train": "alpha", "slices": "beta", "shared": "beta", "batch": "gamma"}
BILLING = BillingSettings(pools=tuple(PoolRule(pool, project=project) for pool, project in _PROJECTS.items()))
# Each slice's profile, holder and activity.
_SLICES = [("3g.40gb", "embed", 90), ("2g.20gb", "rank", 99), ("1g.10gb", "canary", 0), ("1g.10gb", None, 0)]
_MIG = {"nvidia.com/mig-3g.40gb": 1, "nvidia.com/mig-2g.20gb": 1, "nvidia.com/mig-1g.10gb": 2}


def gpu_id(node, index):
    return f"GPU-{node}-{index}"


def a_pod(namespace, workload, node, requests, state="running", minutes_old=MINUTES, name="", **more):
    run = "notebook-0" if workload == SCRIPT else f"{workload}-0"
    name = name or run
    more |= {
        "team": f"{namespace}-team",
        "created_ms": END_MS - minutes_old * MINUTE_MS,
        "owner_kind": "batch/Job",
    }
    names = {"name": name, "namespace": namespace, "uid": f"uid-{name}", "workload": workload, "run": run}
    return Pod(**names, state=state, node=node, requests=requests, **more)


def listed_node(name, pool, advertised, state="ready", **more):
    return ClusterNode(
        name=name, state=state, pool=pool, advertised=advertised, labels={"pool": pool}, **more
    )


def _in_pool(pool):
    return Constraints(((Requirement("pool", "In", (pool,)),),))


_OBJECTS = (
    listed_node("hot-1", "train", {GPU: 4}),
    listed_node("hot-2", "train", {GPU: 4}),
    listed_node("hot-3", "train", {GPU: 1}, "cordoned"),
    listed_node("sliced-1", "slices", _MIG, sharing="mig"),
    listed_node("timed-1", "shared", {GPU: 4}, sharing="time_slicing"),
    a_pod("mlops", "pretrain", "hot-1", {GPU: 4}, workload_class="training"),
    a_pod("mlops", SCRIPT, "hot-2", {GPU: 2}),
    a_pod("mlops", "earlier", "hot-2", {GPU: 1}, "finished", exit_code=137, exit_reason="OOMKilled"),
    a_pod("mlops", "bigger", "", {GPU: 4}, "waiting", 10, constraints=_in_pool("train"), priority=5),
    a_pod("storefront", "extra", "", {"nvidia.com/mig-3g.40gb": 1}, "waiting", 20),
    a_pod("storefront", "scanner", "timed-1", {GPU: 2}, workload_class="inference"),
    *(
        a_pod("storefront", name, "sliced-1", {f"nvidia.com/mig-{profile}": 1}, workload_class="inference")
        for profile, name, _ in _SLICES
        if name
    ),
)


def binding(namespace, pod, node, indexes, **more):
    return Binding(pod, tuple(gpu_id(node, each) for each in indexes), namespace=namespace, pod=pod, **more)


def node_events(name, model, readings, bindings, pool="", domain=None, **more):
    """`readings` has each GPU's utilisation and SM activity."""
    ids = tuple(gpu_id(name, each) for each in range(len(readings)))
    gpus = tuple(
        GpuInfo(
            id, n, id, model, f"0000:1{n}:00", f"SN{name}{n}", memory_total_mib=81_920, nvlink_domain=domain
        )
        for n, id in enumerate(ids)
    )
    metrics = "utilization_pct", "sm_activity_pct", "memory_used_mib", "temperature_c", "power_w"
    held = {id for each in bindings for id in each.gpus}
    values = [
        each
        for id, (used, sm) in zip(ids, readings, strict=True)
        for each in (used, sm, 20_480 * (id in held), 35 + used // 4, 100 + 5 * used)
    ]
    return (
        Inventory(name, gpus, pool),
        Bindings(name, tuple(bindings)),
        Samples(name, 30_000, ids, metrics, values, **more),
    )


def _sliced_node():
    slices, bindings = [], []
    for instance, (profile, allocation, pct) in enumerate(_SLICES):
        share, metrics = (
            int(profile[0]) / 7,
            {"sm_activity_pct": pct, "engine_activity_pct": pct, "memory_used_mib": 1024},
        )
        slices.append(Slice(gpu_id("sliced-1", 0), instance, share, profile, metrics=metrics))
        if allocation:
            place = {"shares": (share,), "instances": ((instance,),)}
            bindings.append(binding("storefront", f"{allocation}-0", "sliced-1", [0], **place))
    return node_events("sliced-1", "NVIDIA A100", [(99, 60)], bindings, slices=tuple(slices))


def _clusters():
    training = binding("mlops", "pretrain-0", "hot-1", range(4))
    process = Process(gpu_id("hot-1", 1), 4242, "torchrun", 20_000)
    job = Binding("slurm/7", (gpu_id("plain-1", 0),), "u1/lattice", "physics", "physics")
    prod = [
        node_events(
            "hot-1", "NVIDIA H100", [(99, 80)] * 4, [training], domain="rack-1", processes=(process,)
        ),
        node_events(
            "hot-2",
            "NVIDIA H100",
            [(0, 0)] * 4,
            [binding("mlops", "notebook-0", "hot-2", [0, 1])],
            domain="rack-1",
        ),
        node_events("hot-3", "NVIDIA H100", [(0, 0)], []),
        _sliced_node(),
        node_events(
            "timed-1",
            "Tesla T4",
            [(50, None)],
            [binding("storefront", "scanner-0", "timed-1", [0], shares=(0.5,))],
        ),
    ]
    faults = [
        Xid(node, "xid", 48, pci, "a double-bit ECC error")
        for node, pci in (("hot-1", "0000:11:00"), ("timed-1", "0000:10:00"))
    ]
    yield "prod", [ClusterState(0, 1, _OBJECTS)], prod, faults
    yield "hpc", [], [node_events("plain-1", "NVIDIA A100", [(70, None), (0, None)], [job], "batch")], []


def play(database, cluster, events):
    settings = Settings(prices=PRICES, billing=BILLING)
    runner = ClusterRunner(cluster, SqlStore(database, settings.price_list()), settings.detection)
    # Without its end, as a live log would be.
    for record in list(as_recording(events, "campus"))[:-1]:
        runner.feed_record(record)
    runner.commit(checkpoint=True)


def steadily(state, nodes, end_ms=END_MS, minutes=MINUTES):
    start_ms = end_ms - minutes * MINUTE_MS
    events = [Timed(start_ms, each) for each in [*state, *(level for node in nodes for level in node[:2])]]
    return events + [Timed(at_ms, node[2]) for at_ms in range(start_ms, end_ms + 1, 30_000) for node in nodes]


def fill(database):
    database.migrate()
    for cluster, state, nodes, faults in _clusters():
        events = steadily(state, nodes) + [Timed(END_MS - 2 * MINUTE_MS, each) for each in faults]
        play(database, cluster, sorted(events, key=lambda each: each.time_ms))


class Served(httpx.Client):
    """The server's clock stands at `now_ms`."""

    now_ms = END_MS

    def api(self, path, **query):
        answer = self.get(f"/api/v1{path}", params=query)
        assert answer.status_code == 200, answer.text
        return answer.json()

    def items(self, path, **query):
        return self.api(path, **query)["items"]

    def xid_on(self, node):
        (found,) = self.items("/incidents", kind="xid", node=node)
        return found["id"]


@contextmanager
def serving(url, **settings):
    """Every caller is an operator, unless `web` says otherwise."""
    settings.setdefault("web", WebSettings(local_role="operator"))
    with (
        closing(Database(url)) as database,
        dashboard(database, Settings(**{"prices": PRICES, "billing": BILLING} | settings), 0) as address,
        Served(base_url=address, timeout=60) as client,
        mock.patch("warpvane.web.api.wall_clock", side_effect=lambda: to_datetime(client.now_ms)),
    ):
        yield client
