"""Made-up telemetry as `nvidia-smi -q -x -l` prints it."""

import numpy as np

from schemas.clock import to_datetime
from tests.support.exporter_series import uuid
from tests.support.scenarios import at_minute, pci

_REPORT = """<?xml version="1.0" ?>
<!DOCTYPE nvidia_smi_log SYSTEM "nvsmi_device_v12.dtd">
<nvidia_smi_log>
\t<timestamp>{time:%a %b %e %H:%M:%S %Y}</timestamp>
\t<driver_version>580.65.06</driver_version>
{gpus}</nvidia_smi_log>
"""
_GPU = """\t<gpu id="0000{pci}.0">
\t\t<product_name>{model}</product_name>
\t\t<uuid>{uuid}</uuid>
\t\t<fb_memory_usage>
\t\t\t<total>{memory_total_mib:g} MiB</total>
\t\t\t<used>{memory_used_mib:g} MiB</used>
\t\t</fb_memory_usage>
\t\t<utilization><gpu_util>{utilization_pct:g} %</gpu_util></utilization>
\t\t<temperature><gpu_temp>{temperature_c:g} C</gpu_temp><memory_temp>N/A</memory_temp></temperature>
\t\t<gpu_power_readings><instant_power_draw>{power_w:.2f} W</instant_power_draw></gpu_power_readings>
\t\t<clocks><sm_clock>{sm_clock_mhz:g} MHz</sm_clock></clocks>
\t\t<processes>
\t\t\t<process_info><process_name>sh -c a && b <in</process_name></process_info>
\t\t</processes>
\t</gpu>
"""


def reports(scenario):
    def gpu(tick, number):
        readings = {metric: values[tick, number] for metric, values in scenario.values.items()}
        return _GPU.format(
            pci=pci(number), model=scenario.model, uuid=uuid(scenario.node, number), **readings
        )

    return [
        _REPORT.format(
            time=to_datetime(at_minute(scenario.minute[tick])),
            gpus="".join(gpu(tick, number) for number in np.flatnonzero(scenario.listed[tick])),
        )
        for tick in np.flatnonzero(scenario.reported)
    ]
