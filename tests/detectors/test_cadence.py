"""Detectors are evaluated only when that can matter, by the log's time."""

import tomllib
from itertools import pairwise

import msgspec
import pytest

from detectors.hardware.overheating import Overheating
from detectors.hardware.throttling import Throttling
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.scenarios import Scenario, minute_of, records

OFF = '[overheating]\nseverity = "off"\n[throttling]\nseverity = "off"\n'
ON_AGAIN = '[[overrides]]\nnode = "n1"\nset = { overheating = { severity = "auto" } }\n'


@pytest.mark.parametrize(
    ("detector", "text", "absent", "is_evaluated"),
    [
        (Overheating, "", (), True),
        (Overheating, "", ("temperature_c",), False),
        (Overheating, OFF, (), False),
        (Overheating, OFF + ON_AGAIN, (), True),
        (Throttling, OFF, (), True),
    ],
    ids=["as usual", "no inputs", "off", "on for one node", "off, but others read what it learns"],
)
def test_a_detector_is_skipped_only_where_it_could_change_nothing(
    monkeypatch, detector, text, absent, is_evaluated
):
    calls = []
    monkeypatch.setattr(detector, "evaluate", lambda *arguments: calls.append(arguments))
    scenario = Scenario(2, 1).set(temperature_c=60).without(*absent)
    scenario.incidents(msgspec.convert(tomllib.loads(text), DetectionSettings))
    assert bool(calls) == is_evaluated


def minutes_described(severity):
    """For each of six barely used runs, the whole minutes at which its incident got new figures."""
    settings = msgspec.convert({"underutilized": {"severity": severity}}, DetectionSettings)
    scenario = Scenario(72, 6, 30).set(sm_activity_pct=8)
    for gpu in range(6):
        scenario.held_by(f"job{gpu}-1", gpus=[gpu])
    pipeline, minutes = Pipeline("test", settings), {}
    for record in records(scenario):
        pipeline.feed(record)
        for incident in pipeline.take_output(with_usage=False).incidents.values():
            minutes.setdefault(incident.run, set()).add(round(minute_of(incident.last_seen_at)))
    return [sorted(each) for each in minutes.values()]


def gaps(runs):
    """Leaves out each run's opening and the recording's end."""
    return {later - earlier for each in runs for earlier, later in pairwise(each[1:-1])}


def test_slow_trouble_at_info_takes_turns_at_being_refreshed_and_ends_with_fresh_figures():
    runs = minutes_described("auto")
    assert (len(runs), gaps(runs), {each[-1] for each in runs}) == (6, {15}, {72})
    assert len({each[1] for each in runs}) > 1


def test_once_it_alerts_it_is_refreshed_as_often_as_any_incident():
    assert gaps(minutes_described("warning")) == {5}
