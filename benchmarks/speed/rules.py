"""What users' own rules add to the pipeline's CPU time."""

import gc
import time
from itertools import islice

from benchmarks.speed.fleet import simulate
from benchmarks.speed.meters import show
from detectors.rules.settings import Rule
from schemas.clock import MINUTE_MS
from schemas.wire import decode_record, encode_message
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.simulator.spec import DEFAULT_START_MS

_COUNTS = (0, 10, 100)
# At first the pipeline is still discovering the fleet.
_WARM_UP_MINUTES, _MINUTES = 2, 22
_RECORDS_AT_ONCE = 500
# Each rule gets a number of its own, and few are met, as in a healthy fleet.
_CONDITIONS = (
    "memory_temperature_c > 95.{} and utilization_pct > 50",
    "temperature_c > peers(temperature_c) + 40.{} and power_w < 1.1 * peers(power_w)",
    "utilization_pct > 50 and sm_activity_pct < 0.1{} * baseline(sm_activity_pct)",
    "memory_used_mib / memory_total_mib > 0.999{}",
)


def _rule(number: int) -> Rule:
    turn, position = divmod(number, len(_CONDITIONS))
    when = _CONDITIONS[position].format(number)
    return Rule(name=f"rule{number}", when=when, blame="application" if turn % 2 else "hardware")


def run(gpus: int) -> None:
    """The pipelines take turns at the same records, so that a busy machine slows them alike."""
    settings = {count: DetectionSettings(rules=tuple(map(_rule, range(count)))) for count in _COUNTS}
    pipelines = {count: Pipeline("fleet", each) for count, each in settings.items()}
    used_s = dict.fromkeys(_COUNTS, 0.0)
    order = list(pipelines.items())
    log = ((time_ms, encode_message(message)) for time_ms, message in simulate(gpus, _MINUTES))
    while some := list(islice(log, _RECORDS_AT_ONCE)):
        # Otherwise the first pipeline would pay for collecting the simulator's garbage, and for a cold cache.
        gc.collect(1)
        order.append(order.pop(0))
        for count, pipeline in order:
            started_s = time.process_time()
            for each in some:
                pipeline.feed(decode_record(*each))
            pipeline.take_output()
            if some[0][0] >= DEFAULT_START_MS + _WARM_UP_MINUTES * MINUTE_MS:
                used_s[count] += time.process_time() - started_s
    rows = (
        [
            str(count),
            f"{used_s[count]:.2f}",
            f"{used_s[count] / used_s[0]:.2f}",
            f"{len(each.save()) / 1e6:.1f}",
        ]
        for count, each in pipelines.items()
    )
    title = f"Rules at {gpus:,} GPUs, for {_MINUTES - _WARM_UP_MINUTES} minutes"
    show(title, ["Rules", "CPU-seconds", "Times no rules", "Snapshot, MB"], rows)
