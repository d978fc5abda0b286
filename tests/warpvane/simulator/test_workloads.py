"""The simulator's look-alikes and hangs read as the real recordings and bug reports of them do."""

from collections import defaultdict
from itertools import groupby

import numpy as np
import pytest

from schemas.events import Bindings, Samples
from warpvane.simulator.faults.catalog import fault_scenario
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.hardware import GB10, H100, RTX_2080_TI, RTX_3090, Kit
from warpvane.simulator.spec import FleetSpec
from warpvane.simulator.workloads.catalog import HEALTHY

SCENARIOS = {scenario.name: scenario for scenario, _ in HEALTHY}
CONSUMER, SMALL = Kit(RTX_3090, "nvml"), Kit(RTX_2080_TI, "wide_smi")
SAMPLES_PER_MINUTE = 2
every_seed = pytest.mark.parametrize("seed", range(1, 5))


class Recorded:
    """One whole node under one scenario. Indexing gives a metric by sample and GPU, with no holes."""

    def __init__(self, scenario, seed, kit=CONSUMER, hours=1.6):
        size = kit.model.per_node
        spec = FleetSpec(seed=seed, gpus=size, hours=hours, interval_s=30, kubernetes=False)
        fleet = Simulation(spec, [scenario._replace(kit=kit, gpus=())])
        timed = [(time_ms, message.event) for time_ms, message in fleet.records()]
        whole = [(ms, each) for ms, each in timed if isinstance(each, Samples) and None not in each.values]
        self.time_ms, self.samples = np.array([ms for ms, _ in whole]), [each for _, each in whole]
        self.bindings = [each.bindings for _, each in timed if isinstance(each, Bindings)]
        self.values = np.array([each.values for each in self.samples]).reshape(len(whole), size, -1)
        self.metrics, self.truth = kit.metrics, fleet.truth

    def __getitem__(self, metric):
        return self.values[..., self.metrics.index(metric)]

    def before_and_during(self, metric):
        (fault,) = self.truth.faults
        during = (self.time_ms >= fault.onset_ms) & (self.time_ms < fault.end_ms)
        return self[metric][self.time_ms < fault.onset_ms], self[metric][during]


def periods_min(mask):
    return [len(list(period)) / SAMPLES_PER_MINUTE for holds, period in groupby(mask) if holds]


@pytest.mark.parametrize("seed", range(1, 13))
def test_a_sparse_job_mostly_reads_zero_and_never_averages_as_idle(seed):
    utilization = Recorded(SCENARIOS["sparse bursts"], seed, SMALL)["utilization_pct"][:, 0]
    assert 2.5 < utilization.mean() < 20
    assert 0.55 < np.mean(utilization == 0) < 0.9
    half_hour = 30 * SAMPLES_PER_MINUTE
    assert np.convolve(utilization, np.ones(half_hour), "valid").min() / half_hour > 2


@every_seed
def test_the_saving_rank_shows_activity_throughout_a_long_checkpoint(seed):
    node = Recorded(SCENARIOS["long checkpoints"], seed, hours=6)
    waiting = (node["utilization_pct"][:, 1:] == 100).all(axis=1) & (node["memory_activity_pct"][:, 1] == 0)
    assert 4.5 <= np.median(periods_min(waiting)) <= 14.5
    saving = node["utilization_pct"][:, 0]
    assert 0.12 <= np.mean(saving[waiting] > 0) <= 0.42
    assert max(periods_min(waiting & (saving == 0))) <= 4
    assert node.truth.undecidable == []


@every_seed
def test_memory_that_climbs_levels_off_within_half_an_hour(seed):
    memory = Recorded(SCENARIOS["memory that levels off"], seed)["memory_used_mib"][:, 0]
    (rises,) = np.diff(memory).nonzero()
    assert memory[-1] - memory[0] > 0.14 * RTX_3090.memory_mib
    assert len(rises) > 3
    assert np.ptp(rises) <= 30 * SAMPLES_PER_MINUTE


@every_seed
def test_memory_that_climbs_back_never_passes_its_earlier_high(seed):
    memory = Recorded(SCENARIOS["memory that returns to a high"], seed)["memory_used_mib"][:, 0]
    assert memory[0] == memory.max()
    assert memory[-1] > memory.min() or np.sum(np.diff(memory) > 0) > 3


@every_seed
def test_memory_is_flat_between_the_steps_of_its_phases(seed):
    memory = Recorded(SCENARIOS["memory that steps up"], seed, hours=6)["memory_used_mib"][:, 0]
    first_job = memory[: np.argmin(np.append(memory, 0))]
    levels = [(level, len(list(period))) for level, period in groupby(first_job)]
    assert len(levels) > 1
    assert levels == sorted(levels)
    assert min(samples for _, samples in levels[:-1]) > 16 * SAMPLES_PER_MINUTE


@every_seed
def test_one_process_lives_through_every_dip_of_its_memory(seed):
    node = Recorded(SCENARIOS["memory that dips"], seed)
    assert len(periods_min(node["memory_used_mib"][:, 0] < 2048)) >= 3
    assert len({process.pid for each in node.samples for process in each.processes}) == 1


@every_seed
def test_unrelated_jobs_begin_together_and_only_guesses_say_who_holds_what(seed):
    node = Recorded(SCENARIOS["unrelated jobs"], seed, SMALL, hours=0.24)
    loads = node["utilization_pct"].mean(axis=0)
    assert loads.max() - loads.min() > 14
    assert (node["memory_used_mib"][0] > 0).all()
    assert {binding.workload for bindings in node.bindings for binding in bindings} == {""}


@every_seed
@pytest.mark.parametrize(
    ("name", "metric"), [("utilisation stuck at 0", "utilization_pct"), ("frozen power", "power_w")]
)
def test_one_reading_of_one_working_gpu_stops_moving(name, metric, seed):
    node = Recorded(SCENARIOS[name], seed, hours=3)
    late = slice(95 * SAMPLES_PER_MINUTE, None)
    (stuck,) = np.flatnonzero(np.ptp(node[metric][late], axis=0) == 0)
    assert np.median(node["memory_activity_pct"][late, stuck]) > 10
    by_gpu = defaultdict(list)
    for process in (process for each in node.samples[late] for process in each.processes):
        by_gpu[process.gpu].append(process.utilization_pct)
    assert min(map(np.median, by_gpu.values())) > 50


@every_seed
def test_an_empty_gpu_reads_full(seed):
    node = Recorded(SCENARIOS["utilisation stuck at 100"], seed)
    assert sorted(node["utilization_pct"][-1]) == [0, 0, 0, 100]
    assert (node["memory_used_mib"][-1].max(), node.samples[-1].processes) == (0, ())
    assert node["power_w"][-1] == pytest.approx(RTX_3090.empty_w, abs=2)


@every_seed
def test_a_gb10_works_with_no_memory_figures(seed):
    node = Recorded(SCENARIOS["GB10"], seed, Kit(GB10, "wide_smi"))
    assert "memory_used_mib" not in node.metrics
    assert (node["memory_activity_pct"].max(), np.median(node["utilization_pct"])) == (0, 96)
    assert np.percentile(node["power_w"], (5, 95)) == pytest.approx((45, 80), rel=0.2)


@every_seed
@pytest.mark.parametrize("kit", [CONSUMER, Kit(H100, "dcgm")], ids=str)
def test_memory_traffic_stops_while_power_barely_falls(kit, seed):
    node = Recorded(fault_scenario("hang", "power barely falls"), seed, kit)
    before, during = map(np.median, node.before_and_during("power_w"))
    assert 100 * (1 - during / before) == pytest.approx(node.truth.faults[0].size, abs=2)
    before, during = node.before_and_during("memory_activity_pct")
    assert (5 < np.median(before) < 15, during.max()) == (True, 0)
    assert [*node.before_and_during("utilization_pct")][1].min() == 100


@every_seed
def test_a_hang_at_start_up_holds_little_and_follows_no_work(seed):
    node = Recorded(fault_scenario("hang", "at start-up"), seed, SMALL)
    before, during = node.before_and_during("utilization_pct")
    assert (before.max(), during.min()) == (0, 100)
    assert 0 < [*node.before_and_during("memory_used_mib")][1].max() < 2048


@pytest.mark.parametrize("when", ["at start-up", "after work"])
def test_one_gpu_of_a_hung_process_spins_and_the_others_read_zero(when):
    node = Recorded(fault_scenario("hang", f"one process, {when}"), 1)
    (fault,) = node.truth.faults
    ((_, culprit),) = fault.culprit_gpus
    _, during = node.before_and_during("utilization_pct")
    assert (during == [100 * (index == culprit) for index in range(4)]).all()
    processes = node.samples[np.searchsorted(node.time_ms, fault.onset_ms)].processes
    assert (len(processes), len({process.pid for process in processes})) == (4, 1)
