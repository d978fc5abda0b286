"""The law that every figure in a sentence is true of the period and the GPUs that the sentence names."""

import re

import numpy as np
import pytest
from msgspec.structs import replace

from detectors.registry import KINDS
from sinks.alerts.channels.wording import blocked
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.every_trouble import MINUTES, every_trouble, rewritten, with_sharers
from tests.support.figures import Sentence
from tests.support.scenarios import TRAINING, Scenario, at_minute, records


def ramp(start, first, last):
    return lambda minute: np.interp(minute, (start, MINUTES), (first, last))


def rising(start, first, last):
    """A counter whose rate a minute moves from `first` to `last`."""
    return lambda minute: np.cumsum(ramp(start, first, last)(minute) * (minute >= start))


def varied_fleet():
    """The fleet of the other laws, with readings that move through each fault, and some more causes."""
    fleet = {each.node: each for each in every_trouble()}

    def node(name, gpus=2):
        return fleet.setdefault(name, Scenario(MINUTES, gpus, 60, node=name).held_by(f"{name}-1"))

    node("hot").set(70, gpus=[0], temperature_c=ramp(70, 95, 88)).set(110, gpus=[2], temperature_c=92)
    node("slow").set(90, gpus=[1], sm_clock_mhz=ramp(90, 1000, 1600))
    node("low").set(61, sm_activity_pct=ramp(61, 17, 3))
    node("spike").set(120, gpus=[3], memory_used_mib=ramp(120, 79_000, 62_000))
    node("leak").set(61, gpus=[2], memory_used_mib=lambda minute: 46_000 + rising(61, 170, 230)(minute))
    node("hang").set(100, gpus=[0, 2, 3], power_w=ramp(100, 130, 170))
    node("straggler").set(100, gpus=[0], utilization_pct=ramp(100, 25, 55))
    node("shift").set(80, utilization_pct=ramp(80, 30, 55))
    node("shared").set(70, gpus=[0], utilization_pct=ramp(70, 91, 100)).held_by(None, gpus=[1])
    node("capped").set(power_limit_w=700, power_w=ramp(0, 680, 715), steady=True)
    node("sagging").set(
        70, 130, sm_clock_mhz=ramp(70, 1200, 1600), power_w=540, temperature_c=ramp(70, 83, 86)
    )
    node("stuck", 1).set(max_sm_clock_mhz=1980, power_limit_w=700, sm_clock_mhz=ramp(0, 210, 400))
    node("stuck").set(power_w=ramp(0, 1500, 2000))
    node("storm").set(ecc_corrected=0).set(70, gpus=[1], ecc_corrected=rising(70, 9000, 3000))
    node("replays").set(pcie_replays=0).set(70, gpus=[1], pcie_replays=rising(70, 9000, 3000))
    node("cycling", 4).set(70, gpus=[1], sm_clock_mhz=1200, power_w=420)
    for minute in range(78, MINUTES, 6):
        node("cycling").set(minute, minute + 2, [1], **TRAINING)
    return fleet


@pytest.fixture(scope="module")
def fleet():
    return varied_fleet()


@pytest.fixture(scope="module")
def sentences(fleet):
    """Every wording that any incident has had, from its opening to its end."""
    pipeline, found = Pipeline("test", DetectionSettings()), {}
    for record in rewritten(records(*fleet.values()), with_sharers):
        pipeline.feed(record)
        for each in pipeline.take_output().incidents.values():
            found.setdefault((each.id, (each.own or each).summary, each.resolved_at), each)
    return [Sentence(each, fleet) for each in found.values()]


# A rule's figures are whichever its condition names, and tests/detectors/rules checks those.
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "rule"])
def test_every_figure_is_true_of_the_period_that_it_names(sentences, kind):
    own = [each for each in sentences if each.incident.kind == kind]
    assert own
    assert [mistake for each in own for mistake in each.mistakes()] == []


@pytest.mark.parametrize("kind", KINDS)
def test_no_sentence_says_now_for_it_is_also_read_when_the_trouble_is_over(sentences, kind):
    assert [
        each.text for each in sentences if each.incident.kind == kind and re.search(r"\bnow\b", each.text)
    ] == []


def test_the_gpus_that_are_called_blocked_are_those_that_are_priced(sentences):
    priced = [each.incident for each in sentences if each.incident.blocked_gpus and each.incident.losing_gpus]
    for each in priced:
        ((label, text),) = blocked(each).items()
        count, percent = re.fullmatch(r"(\d+) GPUs?(?:, by (\d+)%)?", text).groups(default=100)
        assert int(count) * int(percent) / 100 == pytest.approx(sum(each.losing_gpus.values()), abs=0.03), (
            label
        )
    assert {"gpu_lost", "node_silent", "hang", "throttling"} <= {each.kind for each in priced}


def test_the_law_catches_the_last_reading_and_an_unknown_figure(sentences, fleet):
    *_, said = (each for each in sentences if each.incident.nodes == ("slow",) and "MHz" in each.text)

    def mistakes(summary):
        return " ".join(Sentence(replace(said.incident, summary=summary, own=None), fleet).mistakes())

    assert "1600 in 'at 1600 MHz" in mistakes(re.sub(r"at [\d,]+ MHz", "at 1600 MHz", said.text))
    assert "checks 42" in mistakes(f"{said.text} Its fan is at 42%.")


def test_a_mean_goes_on_after_a_cold_start(fleet):
    log = records(fleet["slow"])
    cut = next(number for number, record in enumerate(log) if record.time_ms >= at_minute(121))
    after = MemoryRun("test", DetectionSettings())
    after.pipeline.resume(MemoryRun("test", DetectionSettings()).run(log[:cut]).incidents(), ())
    (incident,) = after.run(log[cut:]).incidents()
    assert ("for 1 h" in incident.summary, list(Sentence(incident, fleet).mistakes())) == (True, [])
