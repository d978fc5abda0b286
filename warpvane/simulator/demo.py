"""The small fleet that `warpvane demo` shows."""

from warpvane.simulator.faults.catalog import fault_scenario
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.hardware import A100, H100, L40S, Kit
from warpvane.simulator.spec import FleetSpec
from warpvane.simulator.timeline import Script
from warpvane.simulator.workloads import serving, training
from warpvane.simulator.world import GpuGroup, Scenario

HOURS = 2
_H100, _A100, _L40S = Kit(H100, "gpm"), Kit(A100, "nvml"), Kit(L40S, "nvml")


def _plain_training(group: GpuGroup) -> Script:
    yield group.minutes(1, 5)
    training.start_training(group)


def demo_fleet(seed: int, start_ms: int) -> Simulation:
    scenarios = (
        fault_scenario("throttling", "heat, one rank")._replace(kit=_H100, nodes=(1,)),
        fault_scenario("memory_leak", "smooth, all ranks")._replace(kit=_A100, gpus=(4,)),
        fault_scenario("idle_holding", "after work")._replace(kit=_A100, gpus=(2,)),
        Scenario("service", serving.steady_service, kit=_A100, gpus=(2,)),
        fault_scenario("imbalance", "busiest rank, peers sleep")._replace(kit=_H100, gpus=(4,)),
        Scenario("training", _plain_training, kit=_H100, gpus=(4,)),
        fault_scenario("xid", "79, off the bus")._replace(kit=_H100, nodes=(1,)),
        Scenario("service", serving.steady_service, kit=_L40S),
    )
    return Simulation(FleetSpec(seed=seed, gpus=36, hours=HOURS, start_ms=start_ms), scenarios)
