"""Made-up GPUs on which everything that the readers' rules watch keeps changing, by a seed."""

import numpy as np

from collectors.gpus.dcgm_page import series_of
from collectors.recordings.exporter.histories import History
from schemas.clock import to_datetime
from tests.support.exporter_series import gpu_labels, pod_labels
from tests.support.scenarios import at_minute

_AMD_NAMES = {
    "GPU_UTIL": "gpu_gfx_activity",
    "FB_USED": "gpu_used_vram",
    "FB_FREE": "gpu_total_vram",
    "POWER_USAGE": "gpu_package_power",
    "TOTAL_ENERGY_CONSUMPTION": "gpu_energy_consumed",
    "GPU_TEMP": "gpu_junction_temperature",
    "MEMORY_TEMP": "gpu_edge_temperature",
    "XID_ERRORS": "gpu_health",
}


def _spells(chance, count, choices, mean_length):
    """One of the choices for each step, which lasts for a while."""
    return chance.choice(choices, count)[np.cumsum(chance.random(count) < 1 / mean_length) % count]


def _work(chance, count, pace):
    """A GPU's load and memory."""
    load_pct = _spells(chance, count, [0, 0, 45, 60, 95], pace) * chance.uniform(0.8, 1, count)
    memory_mib = _spells(chance, count, [0, 100, 400, 900, 30_000, 30_200, 33_500, 34_000], pace)
    return load_pct.round(), memory_mib + 0.0


def exporter_histories(seed, count=600, pace=120):
    """One node's series, and the times of its failed scrapes."""
    chance = np.random.default_rng(seed)

    def spells(*choices):
        return _spells(chance, count, choices, pace)

    times_ms = at_minute(0) + 30_000 * np.arange(count)
    scrape, whole_page_moves = spells(*["up"] * 10, "down", "gap"), spells(*[1] * 10, 0)
    is_amd, has_pods, histories = seed % 4 == 3, seed % 3 == 0, []
    for gpu in range(3):
        load_pct, memory_mib = _work(chance, count, pace / 2)
        fields = {
            "GPU_UTIL": load_pct,
            "FB_USED": memory_mib,
            "FB_FREE": spells(80_000, 80_001, 80_000, 40_000) - memory_mib * (not is_amd),
            "POWER_USAGE": spells(70, 500) + chance.random(count) * (not is_amd),
            "GPU_TEMP": spells(0, 60, 61, 62),
            "MEMORY_TEMP": spells(50, 51),
            "GR_ENGINE_ACTIVE": chance.random(count),
            "XID_ERRORS": spells(0, 0, 31, 79),
            "TOTAL_ENERGY_CONSUMPTION": np.cumsum(
                spells(1, 1, 1, 0) * whole_page_moves * chance.integers(0, 3, count)
            )
            % 400
            * 1e7,
        }
        listed, is_blank = (scrape == "up") & spells(*[True] * 6, False), spells(*[False] * 9, True)
        pods = spells("", "", "a", "b") if has_pods else np.full(count, "")
        own = gpu_labels("n1", gpu)
        if is_amd:
            own = {"gpu_id": str(gpu), "card_model": "0x74a1", "serial_number": f"69225100112{gpu}"}
        for pod in np.unique(pods).tolist():
            labels = own | (pod_labels(pod) if pod else {})
            shown = listed & (pods == pod)
            shown_ms = times_ms[shown]
            for field, values in fields.items():
                series = series_of(_AMD_NAMES.get(field, "") if is_amd else f"DCGM_FI_DEV_{field}", labels)
                has = shown & spells(True, False) if field == "XID_ERRORS" else shown
                if series and has.any():
                    read = np.where(is_blank | spells(*[False] * 12, True), np.nan, values)
                    histories.append(History(series, shown_ms if has is shown else times_ms[has], read[has]))
    return histories, times_ms[scrape == "down"].tolist()


def table_lines(seed, count=400, pace=40):
    """Two nodes' rows in order of time, after their header."""
    chance, rows = np.random.default_rng(seed), []
    for node in ("a", "b"):
        together = _work(chance, count, pace)
        for gpu in range(3):
            load_pct, memory_mib = together if gpu < 2 else _work(chance, count, pace)
            state = _spells(chance, count, ["read"] * 12 + ["absent", "lost", "blank"], pace / 2)
            for step in np.flatnonzero(state != "absent").tolist():
                cells = [load_pct[step], memory_mib[step] * (1 + gpu / 3), round(chance.uniform(60, 400), 2)]
                cells = {"read": cells, "lost": ["[GPU is lost]"] * 3, "blank": ["N/A"] * 3}[state[step]]
                time = to_datetime(
                    at_minute(0) + 10_000 * step + int(chance.integers(3 if seed % 2 else 1)) + 2 * gpu
                )
                rows.append(
                    ", ".join(map(str, [f"{time:%Y/%m/%d %H:%M:%S.%f}"[:-3], node, gpu, *cells])) + "\n"
                )
    return ["timestamp, hostname, index, utilization.gpu, memory.used [MiB], power.draw [W]\n", *sorted(rows)]
