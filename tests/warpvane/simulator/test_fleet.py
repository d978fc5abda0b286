"""The simulated fleet: it is repeatable, it speaks as collectors do, and it looks like real GPUs."""

import re
from collections import defaultdict, deque
from itertools import groupby

import numpy as np
import pytest
from msgspec.structs import replace

from detectors import registry
from schemas.cluster import ClusterNode, ClusterState, Pod, QueuedWork, bucket_of
from schemas.events import Bindings, Boot, Inventory, LoggedFault, RecordingEnded, Samples, Status, Xid
from schemas.metrics import BY_DCGM_FIELD
from schemas.wire import decode_record, encode_message
from tests.support.requirements import ROOT, public_data
from warpvane.simulator.faults.catalog import KINDS, VARIANTS, fault_scenario
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.hardware import ALL_METRICS, H100, Kit
from warpvane.simulator.spec import FleetSpec
from warpvane.simulator.workloads import training
from warpvane.simulator.workloads.catalog import HEALTHY
from warpvane.simulator.workloads.serving import Service
from warpvane.simulator.world import Scenario

GPM = Kit(H100, "gpm")
SMALL = FleetSpec(gpus=120, hours=2, interval_s=30, faults=12)


class Watched:
    """One node under one scenario. Indexing gives a metric by sample and GPU."""

    def __init__(self, scenario, **spec):
        fleet = Simulation(FleetSpec(gpus=8, **spec), [scenario._replace(kit=GPM, nodes=(1,))])
        records = list(fleet.records())
        self.events = [record.message.event for record in records]
        whole = [
            (ms, m.event) for ms, m in records if isinstance(m.event, Samples) and len(m.event.gpus) == 8
        ]
        self.time_ms = np.array([time_ms for time_ms, _ in whole])
        self.values = np.array([each.values for _, each in whole], float).reshape(len(whole), 8, -1)
        self.truth = fleet.truth

    def __getitem__(self, metric):
        return self.values[..., GPM.metrics.index(metric)]

    def before_and_during(self, metric):
        """Each GPU's median."""
        (fault,) = self.truth.faults
        during = (self.time_ms > fault.onset_ms) & (self.time_ms < fault.end_ms)
        return (np.nanmedian(self[metric][when], axis=0) for when in (self.time_ms < fault.onset_ms, during))

    @property
    def culprit(self):
        ((_, index),) = self.truth.faults[0].culprit_gpus
        return index


def training_scenario(style, **changes):
    def script(group):
        recipe = training.draw_recipe(group, style)
        vars(recipe).update(changes)
        yield 1
        training.start_training(group, recipe)

    return Scenario(style, script)


def wire(spec):
    return [(time_ms, encode_message(message)) for time_ms, message in Simulation(spec).records()]


def faults_of(spec, scenarios=()):
    fleet = Simulation(spec, scenarios)
    deque(fleet.records(), maxlen=0)
    return fleet.truth.faults


def test_a_seed_gives_the_same_bytes_and_another_does_not():
    spec = replace(SMALL, gpus=40)
    assert wire(spec) == wire(spec) != wire(replace(spec, seed=2))


def test_the_interval_changes_only_the_sampling():
    coarse, fine = (faults_of(replace(SMALL, interval_s=interval_s)) for interval_s in (30, 10))
    assert len(coarse) > 5
    for one, other in zip(coarse, fine, strict=True):
        assert replace(one, onset_ms=0, end_ms=0) == replace(other, onset_ms=0, end_ms=0)
        assert 0 <= one.onset_ms - other.onset_ms < 30_000


@pytest.mark.parametrize("gpus", [1, 3, 13, 100])
def test_the_fleet_is_exactly_as_large_as_asked(gpus):
    events = [record.message.event for record in Simulation(FleetSpec(gpus=gpus, hours=0.01)).records()]
    assert len({gpu.uuid for each in events if isinstance(each, Inventory) for gpu in each.gpus}) == gpus


@pytest.mark.parametrize("kubernetes", [True, False])
def test_every_message_decodes_and_is_in_order(kubernetes):
    records = [
        decode_record(*each) for each in wire(replace(SMALL, gpus=200, faults=24, kubernetes=kubernetes))
    ]
    assert [record.time_ms for record in records] == sorted(record.time_ms for record in records)
    seqs, phases_ms = defaultdict(list), defaultdict(set)
    for time_ms, message in records:
        seqs[message.collector_run].append(message.seq)
        if isinstance(message.event, Samples):
            phases_ms[message.event.node].add(time_ms % 30_000)
    assert all(own == list(range(own[0], own[0] + len(own))) for own in seqs.values())
    assert {len(own) for own in phases_ms.values()} == {1}
    assert len(set.union(*phases_ms.values())) > 20

    events = [record.message.event for record in records]
    expected = {Samples, Inventory, Bindings, Boot, Status, RecordingEnded}
    lines = {Xid, LoggedFault}
    assert lines & set(map(type, events))
    assert set(map(type, events)) - lines == expected | ({ClusterState} if kubernetes else set())
    samples = [each for each in events if isinstance(each, Samples)]
    assert any(None in each.values for each in samples)
    assert any(each.ports for each in samples)
    assert len({each.metrics for each in samples}) > 4
    if kubernetes:
        placed = [(item, each) for each in events if isinstance(each, ClusterState) for item in each.objects]
        assert {type(item) for item, _ in placed} == {Pod, QueuedWork, ClusterNode}
        assert all(bucket_of(item.key, state.buckets) == state.bucket for item, state in placed)
        pods = {item.name for item, _ in placed if isinstance(item, Pod)}
        bound = {binding.pod for each in events if isinstance(each, Bindings) for binding in each.bindings}
        assert bound - {""} <= pods


def test_every_metric_is_one_that_a_collector_sends():
    sources = "".join(path.read_text() for path in (ROOT / "collectors/gpus").glob("*.py"))
    from_dcgm = {each.name for each in BY_DCGM_FIELD.values()}
    assert set(ALL_METRICS) <= from_dcgm | set(re.findall(r'"(\w+)"', sources))


@pytest.mark.parametrize("classes", [True, False])
def test_classes_are_given_only_when_asked(classes):
    events = (
        record.message.event for record in Simulation(replace(SMALL, hours=0.1, classes=classes)).records()
    )
    pods = [
        pod
        for each in events
        if isinstance(each, ClusterState)
        for pod in each.objects
        if isinstance(pod, Pod)
    ]
    assert {(pod.workload_class != "unknown", bool(pod.owner_kind)) for pod in pods} == {(classes, classes)}


def test_capped_training_has_the_recorded_clocks_power_and_heat():
    node = Watched(training_scenario("power-capped"), hours=0.5, interval_s=1, seed=3)
    busy = np.nanmin(node["power_w"], axis=1) > 400
    clock, power = node["sm_clock_mhz"][busy], node["power_w"][busy]
    real = np.loadtxt(
        public_data("recordings/8xh100-healthy.csv"),
        delimiter=",",
        skiprows=1,
        usecols=(2, 3, 4),
        converters=lambda cell: cell.split()[0],
    )
    _, real_clock, real_power = real[real[:, 2] > 600].T
    assert np.nanmedian(power) == pytest.approx(np.median(real_power), rel=0.01)
    assert np.nanmedian(clock) == pytest.approx(np.median(real_clock), rel=0.04)
    assert np.nanstd(clock) == pytest.approx(np.std(real_clock), rel=0.35)
    assert 0.86 <= np.mean(clock < 1980) <= 1
    assert 0.03 <= np.ptp(np.nanmedian(clock, axis=0)) / 1900 <= 0.09
    assert np.nanmin(clock) < 1500
    assert 0.005 <= np.mean(power > 700) <= 0.04
    assert np.nanmax(power) > 800
    assert np.mean(node["clock_reasons"][busy] == 0x4) > 0.86
    assert 7 <= np.ptp(np.nanmedian(node["temperature_c"][busy], axis=0)) <= 14


def test_a_job_starts_in_steps_and_its_checkpoints_look_like_hangs():
    node = Watched(
        training_scenario("dense", checkpoint_every_s=600, evaluation="none"), hours=0.6, interval_s=1
    )
    memory, utilization, power = node["memory_used_mib"], node["utilization_pct"], node["power_w"]
    assert len(set(memory[~np.isnan(memory[:, 1]), 1])) == 5
    assert np.nanmedian(power[memory == 0]) == pytest.approx(70, abs=2)
    resting = (memory > 0) & (utilization == 0)
    assert np.nanmedian(power[resting]) == pytest.approx(117, abs=3)
    assert np.nanmax(node["clock_reasons"][resting]) == 0
    saving = (utilization[:, 0] <= 3) & (utilization[:, 1:] == 100).all(axis=1)
    assert saving.sum() > 30
    assert 118 <= np.nanmin(power[saving, 1:]) <= np.nanmax(power[saving, 1:]) <= 154


def test_serving_follows_the_day_and_the_week():
    def script(group):
        service = Service(group, peak=0.7, swing=0.6, preallocates=True).start()
        service.peak_hour = 12
        yield 0

    node = Watched(Scenario("service", script), hours=96, interval_s=60, seed=2)
    hour = (node.time_ms - node.time_ms[0]) // 3_600_000
    night, noon, saturday = (np.nanmean(node["utilization_pct"][abs(hour - at) < 2]) for at in (24, 36, 84))
    assert (night, noon) == pytest.approx((29, 69), rel=0.15)
    assert night < saturday < noon
    assert np.nanmin(node["memory_used_mib"]) == np.nanmax(node["memory_used_mib"]) == 0.898 * 81_559 // 1


def test_no_healthy_workload_of_unknown_class_idles_for_half_an_hour():
    spec = FleetSpec(gpus=200, hours=8, interval_s=60, faults=0)
    scenarios = [scenario for scenario, _ in HEALTHY if scenario.needs(spec)]
    fleet, runs, idle = Simulation(spec, scenarios), {}, defaultdict(list)
    for _, message in fleet.records():
        if isinstance(event := message.event, Bindings):
            runs[event.node] = {gpu: binding.run for binding in event.bindings for gpu in binding.gpus}
        elif isinstance(event, Samples):
            readings = event.values[event.metrics.index("utilization_pct") :: len(event.metrics)]
            for gpu, utilization_pct in zip(event.gpus, readings, strict=True):
                if gpu in runs[event.node] and utilization_pct is not None:
                    idle[event.node, gpu, runs[event.node][gpu]].append(utilization_pct <= 2)
    stuck = {node for node, about in fleet.truth.about.items() if "utilization_pct is stuck at 0" in about}
    true_readings = (own for (node, _, _), own in idle.items() if node not in stuck)
    periods_min = [len(list(period)) for own in true_readings for is_idle, period in groupby(own) if is_idle]
    assert 15 < max(periods_min) < 30
    assert fleet.truth.faults == []


def test_every_kind_is_simulated():
    # The simulator makes no counters of a workload's own, which are all that shows a KV cache.
    assert sorted([*KINDS, "rule", "kv_cache_full"]) == list(registry.KINDS)


@pytest.mark.parametrize("kubernetes", [True, False])
def test_every_variant_begins_and_ends_within_its_least_hours(kubernetes):
    for hours, alike in groupby(
        sorted(VARIANTS, key=lambda each: each.least_hours), lambda each: each.least_hours
    ):
        spec = FleetSpec(gpus=1, hours=hours, interval_s=60, kubernetes=kubernetes)
        chosen = [each for each in alike if each.scenario.needs(spec)]
        if not chosen:
            continue
        gpus = sum(8 * max(each.scenario.nodes) for each in chosen)
        faults = faults_of(replace(spec, gpus=gpus), [each.scenario for each in chosen])
        assert sorted((each.kind, each.variant) for each in faults) == sorted(
            (each.kind, each.scenario.name) for each in chosen
        )
        for fault in faults:
            assert fault.onset_ms + 9 * 60_000 < fault.end_ms <= spec.start_ms + hours * 3_600_000
            assert set(fault.culprit_gpus) <= set(fault.gpus)


@pytest.mark.parametrize(
    ("cause", "bit"), [("heat", 0x20), ("power cap", 0x4), ("power brake", 0x80), ("locked clock", 0)]
)
def test_a_throttled_rank_loses_the_clock_that_the_truth_says_and_its_peers_wait(cause, bit):
    node = Watched(fault_scenario("throttling", f"{cause}, one rank"), hours=2)
    slow = node.culprit
    before, during = node.before_and_during("sm_clock_mhz")
    assert 100 * (1 - during[slow] / before[slow]) == pytest.approx(node.truth.faults[0].size, abs=2)
    assert int([*node.before_and_during("clock_reasons")][1][slow]) & bit == bit
    before, during = node.before_and_during("temperature_c")
    assert during[slow] == 87 if cause == "heat" else during[slow] < before[slow]
    before, during = node.before_and_during("sm_activity_pct")
    assert np.delete(during < before - 1, slow).all()
    assert [*node.before_and_during("utilization_pct")][1].min() >= 97


def test_a_hang_reads_full_at_idle_power_but_for_its_odd_rank():
    node = Watched(fault_scenario("hang", "odd rank"), hours=2)
    _, utilization = node.before_and_during("utilization_pct")
    assert utilization.tolist() == [0 if index == node.culprit else 100 for index in range(8)]
    assert [*node.before_and_during("power_w")][1].max() < 160


def test_a_gpu_off_the_bus_is_logged_lost_and_waited_for():
    node = Watched(fault_scenario("xid", "79, off the bus"), hours=2)
    first = next(position for position, event in enumerate(node.events) if isinstance(event, Xid))
    xid, later = node.events[first], node.events[first:]
    status, samples = (next(each for each in later if isinstance(each, kind)) for kind in (Status, Samples))
    assert xid.code == 79
    assert [(problem.kind, problem.gpu) for problem in status.problems] == [("gpu_lost", xid.uuid)]
    assert xid.uuid not in samples.gpus
    assert samples.values[:: len(samples.metrics)] == [100] * 7
    assert len({each.boot_id for each in node.events if isinstance(each, Boot)}) == 2
