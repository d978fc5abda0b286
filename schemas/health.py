"""The codes in which a GPU reports its own health. Every source is converted to these."""

from enum import IntEnum


class FabricState(IntEnum):
    """DCGM's numbers, which split NVML's "completed" by its status."""

    NOT_STARTED = 1
    IN_PROGRESS = 2
    JOINED = 3
    FAILED = 4


class FabricSummary(IntEnum):
    HEALTHY = 1
    UNHEALTHY = 2
    LIMITED = 3


class FabricField(IntEnum):
    """The first bit of each field of NVML's health mask, in which 0x1AA is healthy and 0 is unsupported."""

    # Two bits each, with 1 for a fault and 2 for none.
    DEGRADED_BANDWIDTH = 0
    ROUTE_RECOVERY = 2
    UNHEALTHY_ROUTE = 4
    ACCESS_TIMEOUT_RECOVERY = 6
    # Four bits, with 1 for none and a higher number for each kind of mistake.
    MISCONFIGURATION = 8


# nvidia-smi's name for each field of the fabric's health mask.
FABRIC_PARTS = {
    "bandwidth": FabricField.DEGRADED_BANDWIDTH,
    "route_recovery_in_progress": FabricField.ROUTE_RECOVERY,
    "route_unhealthy": FabricField.UNHEALTHY_ROUTE,
    "access_timeout_recovery": FabricField.ACCESS_TIMEOUT_RECOVERY,
    "incorrect_configuration": FabricField.MISCONFIGURATION,
}

# NVML's recovery actions that stand for an older driver's two reset flags.
RESET, DRAIN_AND_RESET = 1, 4
# Not one of NVML's. AMD's exporter says only that a GPU is unhealthy.
MARKED_UNHEALTHY = 200
