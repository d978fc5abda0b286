"""What differs between the makers of GPUs."""

from enum import IntFlag


class ClockReason(IntFlag):
    """The bits of the metric `clock_reasons`, which are NVML's. Their names are nvidia-smi's."""

    GPU_IDLE = 0x01
    APPLICATIONS_CLOCKS_SETTING = 0x02
    SW_POWER_CAP = 0x04
    HW_SLOWDOWN = 0x08
    SW_THERMAL_SLOWDOWN = 0x20
    HW_THERMAL_SLOWDOWN = 0x40
    HW_POWER_BRAKE_SLOWDOWN = 0x80


# Those that hold a working GPU's clock down.
SLOWDOWN_REASONS = {
    name.lower(): int(bit) for name, bit in ClockReason.__members__.items() if bit != ClockReason.GPU_IDLE
}
