"""Who holds each GPU: by kubelet's word, by the exporter's labels, and by the processes on it."""

import os
from contextlib import closing

import pytest

from collectors.bindings.binder import Binder
from collectors.bindings.inferred_runs import TOGETHER_S, UnnamedRuns
from collectors.gpus.dcgm_page import read_page
from collectors.gpus.reading import Device
from schemas.events import GpuInfo, Process, Slice
from tests.support.commands import run_json, service
from tests.support.node import FakeKubelet, collecting, gpu_uuid, mig_uuid
from tests.support.node import dcgm_row as row
from tests.support.services import wait_for

GPU, A, B = "nvidia.com/gpu", gpu_uuid(0), gpu_uuid(1)
UID = "0d1f7c52-93ab-4c1e-8f00-5e6a7b8c9d0e"
CONTAINER = "c0" * 32


def gpu(index, *pids, **more):
    """Minors run against indexes, as they may on a real node."""
    info = GpuInfo(gpu_uuid(index), index, gpu_uuid(index), "NVIDIA H100 80GB HBM3", minor=1 - index)
    return Device(info, processes=[Process(info.id, pid) for pid in pids], **more)


def sliced(index):
    sizes = [(10, 3), (12, 1)]
    return gpu(
        index, slices=[Slice(gpu_uuid(index), id, size / 7, "", (mig_uuid(index, id),)) for id, size in sizes]
    )


@pytest.fixture
def binder(node):
    with closing(Binder("gpu-1", node.folder / "proc", node.socket)) as made:
        yield made


def shares(bindings):
    return {
        (each.workload, id): pytest.approx(share)
        for each in bindings
        for id, share in zip(each.gpus, each.shares or [1] * len(each.gpus), strict=True)
    }


def replicas(pattern, count):
    return [pattern.format(number) for number in range(count)]


@pytest.mark.parametrize(
    ("resource", "held", "offered", "expected"),
    [
        (GPU, [A, B], [A, B], {A: 1, B: 1}),
        (f"{GPU}.shared", [f"{A}::0", f"{A}::3"], replicas(A + "::{}", 4), {A: 0.5}),
        ("nvidia.com/mig-3g.40gb", [mig_uuid(1, 10)], [mig_uuid(1, 10), mig_uuid(1, 12)], {B: 3 / 7}),
        (GPU, [f"{mig_uuid(1, 12)}::1"], replicas(mig_uuid(1, 12) + "::{}", 2), {B: 1 / 14}),
        (GPU, [f"MIG-{B}/10/0"], [], {B: 3 / 7}),
        (GPU, ["nvidia1"], ["nvidia0", "nvidia1"], {A: 1}),
        (GPU, ["nvidia1/vgpu2"], replicas("nvidia1/vgpu{}", 3), {A: 1 / 3}),
        (GPU, ["nvidia0/gi10/vgpu0"], replicas("nvidia0/gi10/vgpu{}", 2), {B: 3 / 14}),
        (GPU, [f"{A}-7"], replicas(A + "-{}", 10), {A: 0.1}),
        ("volcano.sh/vgpu-number", [f"{A}-0"], replicas(A + "-{}", 10), {A: 0.1}),
        ("nvidia.com/gpumem", [f"{A}-0"], [], {}),
        ("dra", ["gpu-1"], [], {A: 1}),
        ("dra", ["gpu-0-mig-3g40gb-9-4"], [], {B: 3 / 7}),
    ],
)
def test_each_providers_ids_lead_to_a_gpu_and_a_share(binder, kubelet, resource, held, offered, expected):
    kubelet.pods, kubelet.allocatable = (
        {("ml", "job"): (resource, held), ("web", "no-gpu"): (GPU, [])},
        offered,
    )
    assert shares(binder.bind([gpu(0), sliced(1)])) == {("job", id): share for id, share in expected.items()}
    assert binder.problem is None


@pytest.mark.parametrize(
    ("resource", "held", "expected"),
    [
        (GPU, [A, B], ()),
        (GPU, [mig_uuid(1, 12), A, mig_uuid(1, 10)], ((), (10, 12))),
        (GPU, [f"{mig_uuid(1, 12)}::0", f"{mig_uuid(1, 12)}::1"], ((12,),)),
        (GPU, [f"MIG-{B}/10/0"], ((10,),)),
        (GPU, ["nvidia0/gi10/vgpu0"], ((10,),)),
        ("dra", ["gpu-0-mig-3g40gb-9-4"], ()),
    ],
)
def test_a_binding_names_its_mig_instances_where_the_ids_do(binder, kubelet, resource, held, expected):
    kubelet.pods = {("ml", "job"): (resource, held)}
    assert [each.instances for each in binder.bind([gpu(0), sliced(1)])] == [expected]


def test_pods_that_share_a_claim_split_its_slice(binder, kubelet):
    kubelet.pods = {("ml", name): ("dra", ["gpu-0-mig-3g40gb-9-4"]) for name in "ab"}
    assert shares(binder.bind([sliced(1)])) == {("a", B): 3 / 14, ("b", B): 3 / 14}


def test_a_device_that_matches_no_gpu_is_reported(binder, kubelet):
    kubelet.pods = {("ml", "a"): (GPU, [A]), ("ml", "b"): (GPU, ["GPU-elsewhere"])}
    assert shares(binder.bind([gpu(0)])) == {("a", A): 1}
    assert "GPU-elsewhere match no GPU" in binder.problem.detail


def test_kubelets_last_answer_stands_while_it_refuses_or_restarts(node, binder):
    kubelet = FakeKubelet()
    kubelet.pods, kubelet.refusing = {("ml", "first"): (GPU, [A])}, True
    with kubelet.serving(node.socket):
        assert binder.bind([gpu(0)]) is None
        assert "RESOURCE_EXHAUSTED" in binder.problem.detail
        kubelet.refusing = False
        wait_for(lambda: binder.bind([gpu(0)]), "kubelet's answer")
    assert shares(binder.bind([gpu(0)])) == {("first", A): 1}
    assert binder.problem.kind == "bindings_unreadable"
    kubelet.pods = {("ml", "second"): (GPU, [A])}
    with kubelet.serving(node.socket):
        wait_for(lambda: shares(binder.bind([gpu(0)])) == {("second", A): 1}, "the new kubelet")
        assert binder.problem is None


@pytest.mark.parametrize("pattern", [A + "::{}", "nvidia0/vgpu{}"])
def test_kubelet_knows_the_sharers_where_the_exporter_names_one(binder, kubelet, pattern):
    ids = kubelet.allocatable = replicas(pattern, 4)
    kubelet.pods = {("ml", "a"): (GPU, ids[:1]), ("ml", "b"): (GPU, ids[1:2])}
    devices = read_page(row("GPU_UTIL", 50, pod="b", namespace="ml"))
    assert shares(binder.bind(devices)) == {("a", A): 0.25, ("b", A): 0.25}


def test_the_exporters_labels_bind_mig_slices_which_kubelet_alone_cannot(binder, kubelet):
    kubelet.pods = {("ml", "a"): ("nvidia.com/mig-2g.20gb", [mig_uuid(0, 5)])}
    devices = read_page(row("FB_USED", 5, GPU_I_ID=5, GPU_I_PROFILE="2g.20gb", pod="a", namespace="ml"))
    assert (shares(binder.bind(devices)), binder.problem) == ({("a", A): 2 / 7}, None)
    assert binder.bind(devices)[0].instances == ((5,),)


def test_a_page_that_loses_its_pod_labels_frees_only_the_gpus_that_have_stopped(binder):
    page = row("GPU_UTIL", 90, 0, pod="a", namespace="ml") + row("GPU_UTIL", 90, 1, pod="b", namespace="ml")
    assert shares(binder.bind(read_page(page))) == {("a", A): 1, ("b", B): 1}
    assert shares(binder.bind(read_page(row("GPU_UTIL", 90, 0) + row("GPU_UTIL", 0, 1)))) == {("a", A): 1}


@pytest.mark.parametrize(
    "cgroup",
    [
        f"12:pids:/\n11:devices:/kubepods/burstable/pod{UID}/{CONTAINER}",
        f"0::/kubepods/pod{UID}/{CONTAINER}",
        f"0::/kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice/cri-containerd-{CONTAINER}.scope",
        f"0::/../../kubepods-besteffort-pod{UID.replace('-', '_')}.slice/crio-{CONTAINER}.scope/container",
        f"0::/system.slice/containerd.service/kubepods-pod{UID.replace('-', '_')}.slice:cri-containerd:c0",
        f"0::/docker/{CONTAINER}/kubelet/kubepods/pod{UID}/{CONTAINER}",
    ],
)
def test_a_cgroup_names_its_pod_and_a_missing_kubelet_is_then_reported(node, binder, cgroup):
    node.process(40, "python", cgroup=cgroup)
    (binding,) = binder.bind([gpu(0, 40)])
    assert (binding.pod_uid, binding.gpus, binder.problem.kind) == (UID, (A,), "bindings_unreadable")


@pytest.fixture
def squeue(node, monkeypatch):
    """Knows job 77, and notes each call."""
    node.write(
        "bin/squeue",
        '#!/bin/sh\necho "$2" >> "$0.calls"\n[ "$2" = --jobs=77 ] && echo "77|77|physics|ada|fold|v2"\n',
    )
    (node.folder / "bin/squeue").chmod(0o755)
    monkeypatch.setenv("PATH", f"{node.folder / 'bin'}:{os.environ['PATH']}")
    return node.folder / "bin/squeue.calls"


@pytest.mark.parametrize(
    ("cgroup", "run", "workload", "team"),
    [
        ("4:devices:/slurm_gpu-1/uid_1000/job_77/step_0", "slurm/77", "ada/fold|v2", "physics"),
        ("0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_1", "slurm/77", "ada/fold|v2", "physics"),
        (
            "0::/system.slice/gpu-1_slurmstepd.scope/sEKNKTV3WPV500/step_0",
            "slurm/sEKNKTV3WPV500",
            "root/sim",
            "",
        ),
    ],
)
def test_a_cgroup_names_its_slurm_job_and_slurm_is_asked_once(
    node, binder, squeue, cgroup, run, workload, team
):
    for pid in (40, 41):
        node.process(pid, "sim", cgroup=cgroup)
    binder.bind([gpu(0, 40)])
    (binding,) = binder.bind([gpu(0, 40), gpu(1, 41)])
    assert (binding.run, binding.workload, binding.team, binding.gpus) == (run, workload, team, (A, B))
    assert len(squeue.read_text().splitlines()) == 1


def test_the_exporters_job_label_names_a_slurm_job(binder, squeue):
    assert shares(binder.bind(read_page(row("GPU_UTIL", 0, hpc_job=77)))) == {("ada/fold|v2", A): 1}


def test_on_a_plain_server_ranks_are_one_run_and_a_shells_children_are_not(node, binder):
    node.process(10, "bash")
    node.process(20, "torchrun", parent=10)
    for pid, parent in [(21, 20), (22, 20), (31, 10), (32, 10)]:
        node.process(pid, "tr) S 1 (ain", parent=parent, uid=0 if parent == 20 else 54_321)
    found = [(each.namespace, each.workload, each.gpus) for each in binder.bind([gpu(0, 21), gpu(1, 22)])]
    assert found == [("root", "tr) S 1 (ain", (A, B))]
    found = [(each.namespace, each.shares) for each in binder.bind([gpu(0, 31, 32)])]
    assert found == [("uid-54321", (0.5,))] * 2


def test_daemons_and_displays_hold_nothing(node, binder):
    node.process(40, "nvidia-cuda-mps")
    node.process(41, "firefox")
    assert binder.bind([gpu(0, 40, 41, graphics_pids=[41])]) == ()


def test_a_process_that_has_ended_stops_holding_a_gpu_that_no_longer_answers(node, binder):
    node.process(40, "train")
    last_seen = gpu(0, 40, metrics={"memory_used_mib": 40_000})
    assert shares(binder.bind([last_seen])) == {("train", A): 1}
    (node.folder / "proc/40/stat").unlink()
    assert binder.bind([last_seen]) == ()


def test_gpus_in_use_by_nobody_visible_are_held_and_those_that_began_alike_are_one_run():
    memories = [40_000, 41_000, 9_000, 100]
    devices = [
        gpu(index, metrics={"memory_used_mib": mib, "utilization_pct": 90 * (mib > 100)})
        for index, mib in enumerate(memories)
    ]
    runs = UnnamedRuns("gpu-1")
    assert len(set(runs.update(devices, 0).values())) == 3
    first, second, third = runs.update(devices, TOGETHER_S).values()
    assert first == second != third


def test_a_process_on_a_mig_instance_holds_that_instance(node):
    node.process(40, "train")
    node.set(count=1, mig=1, mig_slices0=3, mig_slices2=1, pid0=40, instance0=10)
    with collecting(node):
        (binding,) = node.events("bindings")[0]["bindings"]
    assert binding["shares"] == [pytest.approx(3 / 7)]


def test_shares_reach_the_ledger_and_add_up_to_capacity(node, kubelet):
    node.set(1, mig=1, mig_slices0=3, mig_slices2=1, mig_activity10=90)
    kubelet.allocatable = replicas(A + "::{}", 4)
    kubelet.pods = {
        ("ml", "quarter"): (GPU, [f"{A}::0"]),
        ("ml", "half"): (GPU, [f"{A}::1", f"{A}::2"]),
        ("ml", "slice"): ("nvidia.com/mig-3g.30gb", [mig_uuid(1, 0)]),
    }
    log = node.folder / "watch.log"
    with service(log, "watch", "--price", 3600) as process:
        wait_for(lambda: kubelet.listings >= 6, log.read_text)
        process.terminate()
        assert process.wait(60) == 0
    result = run_json("cost")
    gpu_usd = result["cost"]["total_usd"] / 2
    gpus = {line["group"]["workload"]: line["cost"]["total_usd"] / gpu_usd for line in result["lines"]}
    assert gpus == pytest.approx({"quarter": 0.25, "half": 0.5, "slice": 3 / 7, "": 0.25 + 4 / 7}, abs=0.02)
