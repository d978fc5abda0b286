"""On GH200 and GB200, memory that stays in use after its process is no job and no leftover."""

import pytest
from msgspec.structs import replace

from collectors.bindings.exporter_labels import LabelledAllocations, pod_allocation
from collectors.bindings.inferred_runs import PAUSE_S, UnnamedRuns
from collectors.gpus.reading import Consumer, Device
from schemas.events import GpuInfo, Process, Samples, Timed, as_recording
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.commands import run_json
from tests.support.scenarios import H100, IDLE, Scenario, at_minute

GH200 = "NVIDIA GH200 480GB"
MODELS = pytest.mark.parametrize(
    ("model", "is_held"),
    [
        (GH200, False),
        ("NVIDIA GB200", False),
        ("NVIDIA-GB300", False),
        ("NVIDIA H200", True),
        ("NVIDIA B200", True),
    ],
)


def gpu(model, utilization_pct, **more):
    metrics = {"memory_used_mib": 60_000, "utilization_pct": utilization_pct}
    return Device(GpuInfo("GPU-0", 0, model=model), metrics, **more)


@MODELS
def test_live_a_run_outlasts_a_pause_and_ends_with_its_work(model, is_held):
    runs = UnnamedRuns("n1")
    assert bool(runs.update([gpu(model, 0)], 0)) == is_held
    at_work = runs.update([gpu(model, 95)], 10)
    assert runs.update([gpu(model, 0)], 10 + PAUSE_S) == at_work != {}
    assert bool(runs.update([gpu(model, 0)], 20 + PAUSE_S)) == is_held


def test_an_idle_process_of_another_container_still_holds_its_gpu():
    device = gpu(GH200, 0, processes=[Process("GPU-0", 40, memory_mib=30_000)])
    assert list(UnnamedRuns("n1").update([device], 0)) == ["GPU-0"]


@MODELS
def test_a_pod_that_the_exporter_no_longer_names_is_not_kept_for_the_page_cache(model, is_held):
    allocations = LabelledAllocations(lambda consumer: pod_allocation(consumer.namespace, consumer.pod))
    assert allocations.update([gpu(model, 95, consumers=[Consumer(None, "ml", "train")])], only_source=True)
    assert bool(allocations.update([gpu(model, 0)], only_source=True)) == is_held


@MODELS
def test_a_table_has_no_idle_job_after_the_work(write, model, is_held):
    table = write(Scenario(60, 2, 30).set(10, **IDLE).csv().replace(H100, model))
    kinds = [each["kind"] for each in run_json("analyze", table)["incidents"]]
    assert kinds == ["idle_holding"] * is_held


@pytest.mark.parametrize(("works_min", "rests_min"), [(1, 3), (3, 3), (5, 1)])
def test_work_that_comes_and_goes_in_a_table_is_no_crash_loop(write, works_min, rests_min):
    scenario = Scenario(60, 2, 10)
    for start in range(works_min, 60, works_min + rests_min):
        scenario.set(start, start + rests_min, **IDLE)
    assert run_json("analyze", write(scenario.csv().replace(H100, GH200)))["incidents"] == []


def after_its_job(model, **levels):
    scenario = Scenario(30, 2, 30).held_by(None, 10).set(10, **IDLE | levels)
    scenario.model, scenario.left_mib = model, 60_000
    return scenario


@MODELS
def test_the_page_cache_is_no_memory_left_behind(model, is_held):
    assert after_its_job(model).alerts() == [("memory_left_behind", [0, 1])] * is_held


def test_a_leftover_that_still_works_is_one():
    assert after_its_job(GH200, utilization_pct=100).alerts() == [("memory_left_behind", [0, 1])]


def test_a_listed_process_is_one_with_its_own_memory():
    left = (Process("GPU-n1-1", 40, "python", 10_240),)
    events = [
        Timed(each.time_ms, replace(each.event, processes=left))
        if isinstance(each.event, Samples) and each.time_ms > at_minute(5)
        else each
        for each in after_its_job(GH200).events()
    ]
    (incident,) = MemoryRun("test", DetectionSettings()).run(as_recording(events, "test")).incidents()
    assert [each.index for each in incident.gpus] == [1]
    assert "10.0 GiB in use by python (pid 40)" in incident.summary
