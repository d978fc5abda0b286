"""Made-up inference servers and training jobs, as the series that Prometheus would have of them."""

from time import monotonic

import numpy as np

from collectors.prometheus.progress import Engines
from collectors.prometheus.queries import Stored, grid
from schemas.events import Binding
from tests.support.exporter_series import Series
from tests.support.scenarios import Scenario, at_minute
from tests.support.scraping import Exporters

# By each level of `Served`: its series, any labels of its own, and whether it counts that level up.
VLLM = {
    "output": [("vllm:generation_tokens_total", {}, True)],
    "input": [("vllm:prompt_tokens_total", {}, True)],
    "running": [("vllm:num_requests_running", {}, False)],
    "waiting": [("vllm:num_requests_waiting", {}, False)],
    "cache": [("vllm:kv_cache_usage_perc", {}, False)],
    "preemptions": [("vllm:num_preemptions_total", {}, True)],
    "awake": [("vllm:engine_sleep_state", {"sleep_state": "awake"}, False)],
}
OLD_VLLM = VLLM | {"cache": [("vllm:gpu_cache_usage_perc", {}, False)], "awake": []}
_SGLANG = {
    "ended": [("sglang:generation_tokens_total", {}, True)],
    "running": [("sglang:num_running_reqs", {"tp_rank": rank}, False) for rank in "01"],
    "waiting": [("sglang:num_queue_reqs", {"tp_rank": rank}, False) for rank in "01"],
}
SGLANG = _SGLANG | {
    "output": [("sglang:realtime_tokens_total", {"mode": "decode", "tp_rank": rank}, True) for rank in "01"],
    "input": [("sglang:realtime_tokens_total", {"mode": "prefill_compute"}, True)],
    "cache": [("sglang:token_usage", {}, False)],
    "preemptions": [("sglang:num_retracted_requests_total", {}, True)],
}
OLD_SGLANG = _SGLANG | {
    "output": [("sglang:num_used_tokens", {}, True)],
    "cache": [("sglang:token_usage", {}, False)],
    "preemptions": [("sglang:num_retracted_reqs", {}, False)],
}
BARE_SGLANG = _SGLANG
TRITON = {
    "output": [("nv_inference_count", {}, True), ("nv_inference_exec_count", {}, True)],
    "waiting": [("nv_inference_pending_request_count", {}, False)],
}
STEPS = {"output": [("train_steps_total", {}, True)]}
# A second's worth, for what is counted.
_HEALTHY = {
    "output": 900,
    "ended": 900,
    "input": 4000,
    "preemptions": 0,
    "running": 12,
    "waiting": 3,
    "cache": 0.4,
    "awake": 1,
}
STUCK = {"output": 0, "ended": 0, "input": 0}
QUIET = STUCK | {"running": 0, "waiting": 0, "cache": 0}


def underscored(server):
    return {level: [(name.replace(":", "_"), *rest) for name, *rest in own] for level, own in server.items()}


class Served:
    """One engine that serves steadily, until `set` says otherwise."""

    def __init__(self, minutes, pod="chat-0", /, server=VLLM, every_s=30, **labels):
        self.minute = np.arange(0, minutes * 60 + 1, every_s) / 60
        self.server, self.every_s = server, every_s
        self.labels = {"job": "models", "instance": f"{pod}:8000", "model_name": "llama"}
        self.labels |= ({"namespace": "ml", "pod": pod} if pod else {}) | labels
        self.levels = {name: np.full(len(self.minute), float(level)) for name, level in _HEALTHY.items()}
        self.scraped, self.restarts = np.ones(len(self.minute), bool), []

    def set(self, start=0, stop=np.inf, **levels):
        """For the scrapes after `start`, up to `stop`. A level is a number, or a function of the minute."""
        chosen = ((self.minute > start) | (start == 0)) & (self.minute <= stop)
        for name, level in levels.items():
            self.levels[name][chosen] = level(self.minute[chosen]) if callable(level) else level
        return self

    def missing(self, start, stop=np.inf):
        self.scraped &= (self.minute <= start) | (self.minute > stop)
        return self

    def restart(self, minute):
        self.restarts.append(minute)
        return self

    def series(self):
        times_ms, found = [at_minute(minute) for minute in self.minute[self.scraped]], []
        for level, own in self.server.items():
            for name, labels, is_counter in own:
                values = self.levels[level]
                if is_counter:
                    values = np.floor(np.cumsum(values * self.every_s) + 1e-6)
                    for minute in self.restarts:
                        values[self.minute > minute] -= values[self.minute <= minute][-1]
                by_time = dict(zip(times_ms, values[self.scraped].tolist(), strict=True))
                found.append(Series(name, self.labels | labels, by_time))
        return found


def progress_events(*served, step_ms=30_000):
    """What a reader of Prometheus would send."""
    series = [each for own in served for each in own.series() if each.values]
    stored = [
        Stored(name, labels, np.array([*own]), np.array([*own.values()])) for name, labels, own in series
    ]
    stretch = grid(at_minute(0), max(max(each.values) for each in series), step_ms)
    return Engines().events(stored, stretch, dict)


class Replica(Scenario):
    """A node whose runs are pods, with the counters of `served`."""

    def __init__(self, minutes, pod="chat-0", *served, gpus=1, every_s=30, **options):
        super().__init__(minutes, gpus, every_s, **{"node": f"node-{pod}"} | options)
        self.held_by(pod)
        self.served = list(served)

    def _binding(self, run, ids, runs):
        binding = super()._binding(run, ids, runs)
        return Binding(run, binding.gpus, binding.workload, "ml", "research", self.workload_class, pod=run)

    def events(self):
        step_ms = max(30, self.every_s) * 1000
        counters = progress_events(*self.served, step_ms=step_ms) if self.served else []
        return sorted(super().events() + counters, key=lambda event: event.time_ms)


class LiveServers(Exporters):
    """Each node's pod also has a vLLM page, whose tokens stop at that node's time in `stuck_s`."""

    def __init__(self, nodes, gpus):
        super().__init__([*nodes, *(f"vllm-{node}" for node in nodes)], gpus)
        self.stuck_s = {}

    def page(self, target):
        if (node := target.removeprefix("vllm-")) == target:
            return super().page(node)
        tokens = round(900 * min(monotonic(), self.stuck_s.get(node, np.inf)))
        values = {"generation_tokens_total": tokens, "prompt_tokens_total": 4 * tokens}
        values |= {"num_requests_running": 12, "num_requests_waiting": 3, "kv_cache_usage_perc": 0.4}
        labels = f'{{engine="0",model_name="llama",namespace="ml",pod="train-{node}"}}'
        return "".join(f"vllm:{name}{labels} {value}\n" for name, value in values.items()).encode()
