"""A pipeline that begins in mid-log may have a node's samples for five minutes before its bindings."""

from schemas.events import Bindings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.runs import attempts_of
from tests.support.scenarios import IDLE, Scenario, at_minute, records

# A run pauses as its bindings are first repeated, and a second one is seen to begin.
SCENARIO = Scenario(50, 1, 30).set(3, 7, **IDLE).held_by(None, 20).held_by("train-2", 22).held_by(None, 45)
LOG = [
    each
    for each in records(SCENARIO.set(22, 24, **IDLE))
    if each.time_ms >= at_minute(4) or not isinstance(each.message.event, Bindings)
]


def test_a_run_in_the_first_bindings_was_under_way():
    assert {each.run: each.was_under_way for each in attempts_of(LOG)} == {"train-1": True, "train-2": False}


def test_its_length_is_not_learned_and_its_pause_is_no_start_up():
    run = MemoryRun("test", DetectionSettings()).run(LOG)
    learned = {past.duration_s for each in run.pipeline.baselines.rows() for past in each.runs}
    starting = {each.run for each in run.run_times() if each.measure == "start_up" and each.gpu_ms}
    assert (learned, starting) == ({23 * 60}, {"train-2"})
