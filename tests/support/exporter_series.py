"""Made-up telemetry as dcgm-exporter's series, and the forms in which people save those."""

import csv
import io
import time
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from schemas.clock import to_datetime
from tests.support.scenarios import H100, at_minute, pci

DCGM_NAMES = {
    "utilization_pct": "DCGM_FI_DEV_GPU_UTIL",
    "power_w": "DCGM_FI_DEV_POWER_USAGE",
    "sm_clock_mhz": "DCGM_FI_DEV_SM_CLOCK",
    "temperature_c": "DCGM_FI_DEV_GPU_TEMP",
    "memory_used_mib": "DCGM_FI_DEV_FB_USED",
    "memory_total_mib": "DCGM_FI_DEV_FB_TOTAL",
}


class Series(NamedTuple):
    name: str
    labels: dict
    # By time in milliseconds.
    values: dict

    @property
    def title(self):
        labels = ",".join(f'{name}="{value}"' for name, value in self.labels.items())
        return f"{self.name}{{{labels}}}"


def uuid(node, gpu):
    return f"GPU-a{sum(node.encode()):07x}-aaaa-bbbb-cccc-{gpu:012x}"


def gpu_labels(node, gpu, model=H100):
    return {
        "gpu": str(gpu),
        "UUID": uuid(node, gpu),
        "pci_bus_id": f"0000{pci(gpu)}.0",
        "modelName": model,
        "Hostname": node,
    }


def pod_labels(pod):
    return {"container": "main", "namespace": "ml", "pod": pod}


def steady(name, labels, value, minutes, every_s=30):
    return Series(name, labels, {at_minute(s / 60): value for s in range(0, minutes * 60, every_s)})


def served(scenario):
    """A scenario's runs are taken as the names of pods."""
    found = []
    for gpu in range(scenario.shape[1]):
        runs = scenario.run_ids[:, gpu]
        for run in dict.fromkeys(runs):
            labels = gpu_labels(scenario.node, gpu, scenario.model) | (pod_labels(run) if run else {})
            ticks = np.flatnonzero((runs == run) & scenario.reported & scenario.listed[:, gpu])
            times_ms = [at_minute(minute) for minute in scenario.minute[ticks]]
            for metric, values in scenario.values.items():
                own = values[ticks, gpu] * (bool(run) or metric != "memory_used_mib")
                found.append(
                    Series(DCGM_NAMES[metric], labels, dict(zip(times_ms, own.tolist(), strict=True)))
                )
    return found


def target_labels(node):
    return {"job": "gpus", "instance": f"{node}:9400", "namespace": "gpu-operator", "pod": f"metrics-{node}"}


def scraped(some):
    """As the Prometheus Operator stores them: its own labels win, and the exporter's get a prefix."""
    found = []
    for name, labels, values in some:
        own = target_labels(labels["Hostname"])
        moved = {f"exported_{label}" if label in own else label: value for label, value in labels.items()}
        found.append(Series(name, moved | own, values))
    return found


def pages(some):
    """By time in milliseconds."""
    lines = defaultdict(list)
    for series in sorted(some, key=lambda each: each.name):
        for time_ms, value in series.values.items():
            lines[time_ms].append(f"{series.title} {value:g}\n")
    return {
        time_ms: "# HELP DCGM_FI_DEV_FB_TOTAL Memory.\n" + "".join(lines[time_ms])
        for time_ms in sorted(lines)
    }


def stamped_lines(some, per_ms=1):
    return "".join(
        f"{series.title} {value:g} {time_ms // per_ms}\n"
        for series in sorted(some, key=lambda each: each.name)
        for time_ms, value in series.values.items()
    )


def _csv(rows):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(rows)
    return text.getvalue()


def one_metric_a_row(some):
    titles = list(dict.fromkeys(label for series in some for label in series.labels))
    rows = [
        [time_ms // 1000, name, *(labels.get(title, "") for title in titles), value]
        for name, labels, values in some
        for time_ms, value in values.items()
    ]
    return _csv([["timestamp", "__name__", *titles, "value"], *rows])


def one_series_a_column(some):
    """As Grafana's panel inspector saves it."""
    times_ms = sorted({time_ms for series in some for time_ms in series.values})
    rows = [
        [f"{to_datetime(time_ms):%Y-%m-%d %H:%M:%S}", *(series.values.get(time_ms, "") for series in some)]
        for time_ms in times_ms
    ]
    return _csv([["Time", *(series.title for series in some)], *rows])


def around_now(cluster, model, every_s, days, **labels):
    """Two GPUs' series. They go on into the future, so that they are fresh however long the tests take."""
    fields = {"GPU_UTIL": 90, "POWER_USAGE": 300, "GPU_TEMP": 60, "FB_USED": 900, "FB_FREE": 100}
    now_s = int(time.time())
    times_s = [*range(now_s - days * 86_400, now_s - 3600, 1800), *range(now_s - 900, now_s + 900, every_s)]
    up = Series("up", target_labels(f"{cluster}-1") | {"cluster": cluster}, {s * 1000: 1 for s in times_s})
    found = scraped(
        Series(
            f"DCGM_FI_DEV_{field}",
            gpu_labels(f"{cluster}-1", gpu, model) | {"cluster": cluster} | labels,
            {at_s * 1000: value for at_s in times_s},
        )
        for gpu in range(2)
        for field, value in fields.items()
    )
    return [up, *found]
