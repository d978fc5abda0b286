"""Detectors with the mistakes that their authors make."""

from dataclasses import dataclass

import msgspec
import numpy as np
import pytest

from detectors.rules import settings as rule_settings
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.scenarios import Scenario, judge, minute_of, records
from warpvane.plugin import Column, CustomDetector, Result


@pytest.fixture
def settings_with(monkeypatch):
    def make(detector, **keys):
        monkeypatch.setattr(rule_settings, "load_detector", lambda _: detector)
        return msgspec.convert({"rules": [{"name": "mine", "detector": "mine", **keys}]}, DetectionSettings)

    return make


class Jumps(CustomDetector):
    last_c = Column(np.float64, np.nan)

    def __init__(self, capacity=5):
        self.capacity = capacity

    def evaluate(self, gpus):
        rise_c = gpus.metric("temperature_c") - self.last_c
        self.last_c = gpus.metric("temperature_c")
        return Result(rise_c > self.capacity, ~np.isnan(rise_c))

    def reset(self):
        """Like `capacity`, this has a name that the pipeline's own columns use."""


def test_a_column_may_be_assigned_and_starts_anew_with_each_run(settings_with):
    scenario = (
        Scenario(20, 2, 30).held_by("other-1", 5).set(5, temperature_c=65).set(10, gpus=[1], temperature_c=72)
    )
    (incident,) = judge(scenario, settings=settings_with(Jumps, for_s=0, blame="application")).incidents()
    assert (minute_of(incident.started_at), [gpu.index for gpu in incident.gpus]) == (10, [1])


def test_a_column_outlasts_a_restart_only_with_the_same_options(settings_with):
    first = Pipeline("test", settings_with(Jumps))
    for record in records(Scenario(2, 2, 30)):
        first.feed(record)
    assert Pipeline("test", settings_with(Jumps)).restore(first.save()) == []
    assert Pipeline("test", settings_with(Jumps, options={"capacity": 9})).restore(first.save()) == [
        "rule.mine"
    ]


def test_a_frozen_dataclass_works(settings_with):
    @dataclass(frozen=True)
    class Frozen(CustomDetector):
        windows = Column(np.int64)

        def evaluate(self, gpus):
            self.windows[:] += 1
            return Result(self.windows > 2, True)

    (incident,) = Scenario(3, 1, 30).incidents(settings_with(Frozen, for_s=0))
    assert (incident.cause, minute_of(incident.started_at)) == ("mine", 1)


@pytest.mark.parametrize(
    ("declared", "told"),
    [
        ({"reads": "power_w"}, "`reads` is not a tuple"),
        ({"reads": ("power",)}, "did you mean power_w"),
        ({"figures": ("rise",)}, "`figures` is not a dict"),
        ({"count": Column(np.int64, np.nan)}, "the column count can't be filled"),
        ({"names": Column(object, None)}, "the column names holds neither"),
    ],
)
def test_a_wrong_declaration_is_refused_at_the_start(settings_with, declared, told):
    with pytest.raises(msgspec.ValidationError, match=told):
        settings_with(type("Wrong", (Jumps,), declared))


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        (lambda gpus: None, "evaluate returned NoneType in place of a Result."),
        (lambda gpus: Result(True, True), "the Result lacks the figure rise."),
        (lambda gpus: Result([True] * 3, True, {"rise": 1}), "met must be a bool for each GPU."),
        (lambda gpus: gpus.metric("fan"), "there is no metric fan (test_checks.py, line "),
    ],
)
def test_a_failure_says_what_is_wrong_in_the_users_own_code(settings_with, answer, told):
    detector = type(
        "Wrong", (CustomDetector,), {"figures": {"rise": ""}, "evaluate": lambda _, gpus: answer(gpus)}
    )
    (incident,) = Scenario(1, 1, 30).incidents(settings_with(detector))
    assert told in incident.summary


class FailsAtTimes(CustomDetector):
    windows = Column(np.int64)

    def evaluate(self, gpus):
        self.windows[:] += 1
        return Result(1 // int(self.windows[0] % 14) < 0, True)


def test_a_failure_that_comes_and_goes_stays_one_open_alert(settings_with):
    (incident,) = Scenario(40, 1, 30).incidents(settings_with(FailsAtTimes))
    assert (incident.cause, incident.occurrences, incident.resolved_at) == ("mine failed", 5, None)


def test_a_rule_for_another_cluster_is_not_run(settings_with):
    assert Scenario(10, 1, 30).incidents(settings_with(FailsAtTimes, cluster="edge")) == []
