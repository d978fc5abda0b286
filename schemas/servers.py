"""The one table of inference servers' metrics: what each says, and what each server calls it."""

from typing import Literal, NamedTuple

# What an engine's progress is counted in, and so how soon its absence means anything:
# "tokens" rise all through a request, "requests" with each execution, and "ended_tokens" when a request ends.
# "named" is a counter from the settings, such as training steps.
Counted = Literal["tokens", "requests", "ended_tokens", "named"]
Role = Literal[
    # Counters.
    "output",
    "input",
    "activity",
    "preemptions",
    # Gauges.
    "running",
    "waiting",
    "cache_share",
    "cache_tokens",
    "recent_speed",
    "recent_preemptions",
    "awake",
]


class ServerMetric(NamedTuple):
    server: str
    role: Role
    # For a metric whose movement is proof of progress, and whose stillness is proof of none.
    counted: Counted | None = None
    # The label and value of the only series that have this role.
    only: tuple[str, str] | None = None


def _spellings(server: str, prefix: str, *rows: tuple[str, ServerMetric]) -> list[tuple[str, ServerMetric]]:
    """OpenTelemetry's collector, and some releases, put an underscore for the colon."""
    prefixes = dict.fromkeys((prefix, prefix.replace(":", "_")))
    return [(each + name, metric._replace(server=server)) for each in prefixes for name, metric in rows]


def _row(
    name: str, role: Role, counted: Counted | None = None, only: tuple[str, str] | None = None
) -> tuple[str, ServerMetric]:
    return name, ServerMetric("", role, counted, only)


_ROWS = [
    *_spellings(
        "vLLM",
        "vllm:",
        _row("generation_tokens_total", "output", "tokens"),
        # A prompt is counted when its last chunk is done. Until then only the cache grows.
        _row("prompt_tokens_total", "input", "tokens"),
        _row("num_requests_running", "running"),
        _row("num_requests_waiting", "waiting"),
        _row("kv_cache_usage_perc", "cache_share"),
        # Its name before 0.9.2.
        _row("gpu_cache_usage_perc", "cache_share"),
        _row("num_preemptions_total", "preemptions"),
        _row("engine_sleep_state", "awake", only=("sleep_state", "awake")),
    ),
    *_spellings(
        "SGLang",
        "sglang:",
        _row("realtime_tokens_total", "output", "tokens", ("mode", "decode")),
        _row("realtime_tokens_total", "input", "tokens", ("mode", "prefill_compute")),
        _row("realtime_tokens_total", "activity", "tokens"),
        _row("generation_tokens_total", "output", "ended_tokens"),
        _row("prompt_tokens_total", "input", "ended_tokens"),
        # Older releases have no counter that moves during a request, but their scheduler keeps setting these.
        _row("num_used_tokens", "cache_tokens", "tokens"),
        _row("gen_throughput", "recent_speed"),
        _row("num_running_reqs", "running"),
        _row("num_queue_reqs", "waiting"),
        _row("token_usage", "cache_share"),
        _row("num_retracted_requests_total", "preemptions"),
        _row("num_retracted_reqs", "recent_preemptions"),
    ),
    *_spellings(
        "Triton",
        "nv_inference_",
        _row("count", "output", "requests"),
        _row("exec_count", "activity", "requests"),
        # An answer from the response cache is counted only here.
        _row("request_success", "activity", "requests"),
        _row("pending_request_count", "waiting"),
    ),
]

SERVER_METRICS: dict[str, list[ServerMetric]] = {
    name: [metric for other, metric in _ROWS if other == name] for name, _ in _ROWS
}
NAMED_COUNTER = ServerMetric("", "activity", "named")
# The labels that tell one target's engines apart, and how each is said. Other labels, such as a
# tensor-parallel rank's, only repeat an engine's figures.
ENGINE_LABELS = {
    "model_name": "model",
    "model": "model",
    "version": "version",
    "engine": "engine",
    "dp_rank": "engine",
}
