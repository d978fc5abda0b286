"""Made-up telemetry as plain `nvidia-smi` and `nvidia-smi -q` print it."""

import numpy as np

from schemas.clock import to_datetime
from tests.support.exporter_series import uuid
from tests.support.scenarios import at_minute, pci

TOP = """{time:%a %b %e %H:%M:%S %Y}\x20\x20\x20\x20\x20\x20\x20
+-----------------------------------------------------------------------------------------+
| NVIDIA-SMI 580.65.06              Driver Version: 580.65.06      CUDA Version: 13.0     |
+-----------------------------------------+------------------------+----------------------+
| GPU  Name                 Persistence-M | Bus-Id          Disp.A | Volatile Uncorr. ECC |
| Fan  Temp   Perf          Pwr:Usage/Cap |           Memory-Usage | GPU-Util  Compute M. |
|                                         |                        |               MIG M. |
|=========================================+========================+======================|
"""
_ROW = """| {index:3}  {model:30} On  |   0000{pci}.0 Off |                    0 |
| N/A {temperature_c:4g}C    P0 {power_w:14g}W /  700W |{memory_used_mib:8g}MiB /{memory_total_mib:7g}MiB |\
{utilization_pct:7g}%      Default |
|                                         |                        |             Disabled |
+-----------------------------------------+------------------------+----------------------+
"""
_BOTTOM = """
+-----------------------------------------------------------------------------------------+
| MIG devices:                                                                            |
|==================+==================================+===========+=======================|
|  0    2   0   0  |              26MiB / 40448MiB    | 60      0 |  3   0    3    0    3 |
|                  |               0MiB / 24739MiB    |           |                       |
+-----------------------------------------------------------------------------------------+
| Processes:                                                                              |
|  GPU   GI   CI              PID   Type   Process name                        GPU Memory |
|=========================================================================================|
|    0   N/A  N/A            4242      C   ...envs/train/bin/python              45990MiB |
+-----------------------------------------------------------------------------------------+
"""
QUERY_TOP = """
==============NVSMI LOG==============

Timestamp                                 : {time:%a %b %e %H:%M:%S %Y}
Driver Version                            : 580.65.06
CUDA Version                              : 13.0

Attached GPUs                             : 4
"""
_QUERY_GPU = """GPU 0000{pci}.0
    Product Name                          : {model}
    GPU UUID                              : {uuid}
    FB Memory Usage
        Total                             : {memory_total_mib:g} MiB
        Used                              : {memory_used_mib:g} MiB
    BAR1 Memory Usage
        Total                             : 131072 MiB
        Used                              : 1 MiB
    Utilization
        Gpu                               : {utilization_pct:g} %
    Temperature
        GPU Current Temp                  : {temperature_c:g} C
    GPU Power Readings
        Power Draw                        : {power_w:.2f} W
    Module Power Readings
        Power Draw                        : N/A
    Clocks
        SM                                : {sm_clock_mhz:g} MHz
    Processes
        Process ID                        : 4242
            Name                          : sh -c a | b : c

"""


def _printed(scenario, top, form, bottom=""):
    def gpu(tick, number):
        readings = {metric: values[tick, number] for metric, values in scenario.values.items()}
        return form.format(
            index=number, pci=pci(number), model=scenario.model, uuid=uuid(scenario.node, number), **readings
        )

    return [
        top.format(time=to_datetime(at_minute(scenario.minute[tick])))
        + "".join(gpu(tick, number) for number in np.flatnonzero(scenario.listed[tick]).tolist())
        + bottom
        for tick in np.flatnonzero(scenario.reported)
    ]


def screens(scenario):
    return _printed(scenario, TOP, _ROW, _BOTTOM)


def queries(scenario):
    return _printed(scenario, QUERY_TOP, _QUERY_GPU)
