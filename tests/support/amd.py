"""Made-up telemetry as AMD's exporter and tools give it."""

from tests.support.exporter_series import Series
from tests.support.scenarios import Scenario, at_minute

MI300X = "AMD Instinct MI300X OAM"
VRAM_MIB = 196_592
NVIDIA_WORDS = r"(?i)nvidia|xid|dcgm|nvml|nvrm|\bmig\b"
_NAMES = {
    "utilization_pct": "gpu_gfx_activity",
    "power_w": "gpu_power_usage",
    "temperature_c": "gpu_junction_temperature",
}


def serial(node, gpu):
    return f"6924{sum(node.encode()):04}{gpu:04}"


def labels(node, gpu, mode="spx", partition=0, **more):
    """The exporter gives every label, even an empty one."""
    return {
        "card_model": "102-G30211-0C",
        "gpu_compute_partition_type": mode,
        "gpu_id": str(gpu * (8 if mode == "cpx" else 1) + partition),
        "gpu_partition_id": str(partition),
        "hostname": node,
        "job_id": "",
        "namespace": "",
        "pod": "",
        "serial_number": serial(node, gpu),
    } | more


def row(name, value, gpu=0, mode="spx", partition=0, **more):
    return f"{Series(name, labels('gpu-1', gpu, mode, partition, **more), {}).title} {value}\n"


def slowed(node="n1", minutes=30):
    """From minute 15, heat holds GPU 2 down. The others are at their power limit, as is usual."""
    scenario = Scenario(minutes, 4, 30, node=node).held_by("train-0")
    scenario.model = MI300X
    scenario.set(power_w=745, sm_clock_mhz=1350, temperature_c=80, memory_total_mib=VRAM_MIB, steady=True)
    return scenario.set(15, gpus=[2], power_w=520, sm_clock_mhz=900, temperature_c=98)


def served(scenario, mode="spx", prefix="", holder=None):
    holder = holder or {"namespace": "ml", "pod": "train-0"}
    ticks = scenario.reported.nonzero()[0]
    times_ms = [at_minute(minute) for minute in scenario.minute[ticks]]
    found = []
    for gpu in range(scenario.shape[1]):
        read = {metric: values[ticks, gpu] for metric, values in scenario.values.items()}
        parts = 8 if mode == "cpx" else 1
        for partition in range(parts):
            own = [
                ("gpu_used_vram", {}, read["memory_used_mib"] / parts),
                ("gpu_total_vram", {}, read["memory_total_mib"] / parts),
                ("gpu_gfx_busy_instantaneous", {"xcc_index": "0"}, read["utilization_pct"]),
            ]
            if partition:
                own.append(("gpu_power_usage", {}, 0 * read["power_w"]))
            else:
                own += [(name, {}, read[metric]) for metric, name in _NAMES.items()]
                own.append(("gpu_clock", {"clock_index": "0", "clock_type": "system"}, read["sm_clock_mhz"]))
                own.append(("gpu_clock", {"clock_index": "8", "clock_type": "memory"}, 0 * ticks + 1300))
            found += [
                Series(
                    prefix + name,
                    labels(scenario.node, gpu, mode, partition, **holder | more),
                    dict(zip(times_ms, values.round().tolist(), strict=True)),
                )
                for name, more, values in own
            ]
    return found


def _rows(scenario):
    for tick, minute in enumerate(scenario.minute):
        gpus = range(scenario.shape[1])
        yield (
            at_minute(minute) // 1000,
            [{name: round(values[tick, gpu]) for name, values in scenario.values.items()} for gpu in gpus],
        )


def monitor_screen(scenario):
    """As `amd-smi monitor --watch` prints it."""
    text = "'CTRL' + 'C' to stop watching output:\n"
    for second, gpus in _rows(scenario):
        text += (
            " TIMESTAMP  GPU  POWER   GPU_T   MEM_T   GFX_CLK   GFX%   MEM%   ENC%   DEC%      VRAM_USAGE\n"
        )
        for gpu, now in enumerate(gpus):
            text += (
                f"{second} {gpu:4} {now['power_w']:4} W {now['temperature_c']:4} °C   50 °C "
                f"{now['sm_clock_mhz']:5} MHz {now['utilization_pct']:4} %   40 %    N/A    0 % "
                f"{now['memory_used_mib'] / 1024:6.1f}/192.0 GB\n"
            )
    return text


def monitor_csv(scenario):
    return "timestamp,gpu,xcp,power_usage,hotspot_temperature,gfx_clk,gfx,vram_used,vram_total\n" + "".join(
        f"{second},{gpu},0,{now['power_w']},{now['temperature_c']},{now['sm_clock_mhz']},"
        f"{now['utilization_pct']},{now['memory_used_mib']},{VRAM_MIB}\n"
        for second, gpus in _rows(scenario)
        for gpu, now in enumerate(gpus)
    )


def metric_csv(scenario):
    """`amd-smi metric --csv`, whose `mem` is a temperature, and some of whose cells are lists."""
    header = "timestamp,gpu,gfx_activity,vcn_activity,socket_power,gfx_0_clk,edge,hotspot,mem,"
    header += "total_vram,used_vram\n"
    return header + "".join(
        f'{second},{gpu},{now["utilization_pct"]},"[0, 0]",{now["power_w"]},{now["sm_clock_mhz"]},N/A,'
        f"{now['temperature_c']},50,{VRAM_MIB},{now['memory_used_mib']}\n"
        for second, gpus in _rows(scenario)
        for gpu, now in enumerate(gpus)
    )


def rocm_smi_csv(scenario):
    """A loop of `rocm-smi --csv`, which has no times."""
    header = (
        "device,Temperature (Sensor junction) (C),sclk clock speed:,sclk clock level:,"
        "Current Socket Graphics Package Power (W),GPU use (%),VRAM Total Memory (B),"
        "VRAM Total Used Memory (B),Card Model\n"
    )
    return "\n".join(
        header
        + "".join(
            f"card{gpu},{now['temperature_c']}.0,({now['sm_clock_mhz']}Mhz),1,{now['power_w']}.0,"
            f"{now['utilization_pct']},{VRAM_MIB << 20},{now['memory_used_mib'] << 20},0x74a1\n"
            for gpu, now in enumerate(gpus)
        )
        for _, gpus in _rows(scenario)
    )
