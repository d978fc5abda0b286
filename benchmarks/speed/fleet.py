"""The simulated fleets that every part runs on."""

from collections.abc import Iterator, Mapping
from itertools import cycle, islice

from schemas.events import Record, RecordingEnded
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.hardware import A100, H100, KITS, Kit
from warpvane.simulator.spec import FleetSpec
from warpvane.simulator.workloads.catalog import HEALTHY
from warpvane.simulator.workloads.jobs import jobs
from warpvane.simulator.world import Scenario

INTERVAL_S = 10
# Enough to keep every detector at work, with dcgm-exporter's name for each.
FIELDS = {
    "utilization_pct": "DCGM_FI_DEV_GPU_UTIL",
    "sm_activity_pct": "DCGM_FI_PROF_SM_ACTIVE",
    "memory_activity_pct": "DCGM_FI_DEV_MEM_COPY_UTIL",
    "memory_used_mib": "DCGM_FI_DEV_FB_USED",
    "memory_total_mib": "DCGM_FI_DEV_FB_TOTAL",
    "temperature_c": "DCGM_FI_DEV_GPU_TEMP",
    "memory_temperature_c": "DCGM_FI_DEV_MEMORY_TEMP",
    "slowdown_temperature_c": "DCGM_FI_DEV_SLOWDOWN_TEMP",
    "power_w": "DCGM_FI_DEV_POWER_USAGE",
    "power_limit_w": "DCGM_FI_DEV_ENFORCED_POWER_LIMIT",
    "sm_clock_mhz": "DCGM_FI_DEV_SM_CLOCK",
    "clock_reasons": "DCGM_FI_DEV_CLOCKS_EVENT_REASONS",
    "pcie_tx_mib_s": "DCGM_FI_PROF_PCIE_TX_BYTES",
    "pcie_rx_mib_s": "DCGM_FI_PROF_PCIE_RX_BYTES",
    "pcie_width": "DCGM_FI_DEV_PCIE_LINK_WIDTH",
    "pcie_generation": "DCGM_FI_DEV_PCIE_LINK_GEN",
    "pcie_replays": "DCGM_FI_DEV_PCIE_REPLAY_COUNTER",
    "ecc_uncorrected": "DCGM_FI_DEV_ECC_DBE_VOL_TOTAL",
    "remap_pending": "DCGM_FI_DEV_ROW_REMAP_PENDING",
    "remap_failed": "DCGM_FI_DEV_ROW_REMAP_FAILURE",
}
_GPUS_PER_FAULT = 500


class _Exported(Kit):
    """A node whose collector reads the same exporter page that Prometheus would scrape."""

    @property
    def metrics(self) -> tuple[str, ...]:
        return tuple(FIELDS)


DEFAULT_SHAPE, ONE_GPU_SHAPE = "8-GPU nodes", "1-GPU nodes"
SHAPES: dict[str, Mapping[Kit, int]] = {
    DEFAULT_SHAPE: {_Exported(H100, "dcgm"): 2, _Exported(A100, "dcgm"): 1},
    # Such a node has no InfiniBand, which the simulator ties to NVLink.
    ONE_GPU_SHAPE: {_Exported(H100._replace(per_node=1, nvlinks=0), "dcgm"): 1},
    # Mostly NVML, with up to 38 metrics and every process.
    "mixed sources": KITS,
}


def simulate(
    gpus: int, minutes: float, shape: str = DEFAULT_SHAPE, interval_s: int = INTERVAL_S
) -> Iterator[Record]:
    """A Kubernetes cluster's log, cut off after `minutes` as a live one would be."""
    # Faults are spread over the whole span, and most need hours.
    spec = FleetSpec(
        gpus=gpus, hours=max(minutes / 60, 4), interval_s=interval_s, faults=gpus // _GPUS_PER_FAULT
    )
    end_ms = spec.start_ms + minutes * 60_000
    # The other scenarios need a node with several GPUs.
    scenarios = cycle(
        scenario._replace(gpus=(1,)) for scenario, _ in HEALTHY if 1 in scenario.gpus and scenario.needs(spec)
    )
    chosen = list(islice(scenarios, gpus)) if shape == ONE_GPU_SHAPE else []
    for record in Simulation(spec, chosen, SHAPES[shape]).records():
        if record.time_ms >= end_ms or isinstance(record.message.event, RecordingEnded):
            return
        yield record


def one_node(hours: float, interval_s: int) -> Iterator[Record]:
    """Eight H100s that run one training job after another."""
    spec = FleetSpec(gpus=8, hours=hours, interval_s=interval_s, kubernetes=False)
    return Simulation(spec, [Scenario("training", jobs, kit=Kit(H100, "smi"))]).records()
