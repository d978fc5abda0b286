"""Rules that read the same metrics."""

import msgspec

from stream_jobs.pipeline import snapshot
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.scenarios import Scenario, judge, records


def settings(**conditions):
    rules = [{"name": name, "when": when, "for_s": 60} for name, when in conditions.items()]
    return msgspec.convert({"rules": rules}, DetectionSettings)


def charts_in_snapshot(pipeline):
    return len(snapshot.unpack(pipeline.save())["rule_figures"])


def test_a_figure_is_kept_once_for_all_rules_and_only_while_one_reads_it():
    log = records(Scenario(4, 2, 30))
    first = Pipeline("test", settings(**{f"r{n}": f"power_w > peers(power_w) + 10{n}" for n in range(5)}))
    for record in log[: len(log) // 2]:
        first.feed(record)
    assert charts_in_snapshot(first) == 2
    second = Pipeline("test", settings(r0="power_w > 900"))
    second.restore(first.save())
    for record in log[len(log) // 2 :]:
        second.feed(record)
    assert charts_in_snapshot(second) == 1


def test_a_rules_incident_is_the_same_with_other_rules_beside_it():
    def own(**others):
        early, late = Scenario(50, 2, 30).set(44, gpus=[1], temperature_c=75), Scenario(50, 16, 30, node="n2")
        both = "temperature_c > peers(temperature_c) + 9 and temperature_c > baseline(temperature_c) + 9"
        found = judge(early, late.silent(0, 40), settings=settings(**others, own=both)).incidents()
        return [each for each in found if each.cause == "own"]

    (alone,) = own()
    assert [each.values[-1] for each in alone.evidence] == [75, 58, 58]
    assert [each.values[0] for each in alone.evidence] == [58, 58, 58]
    assert own(other="baseline(temperature_c) > 99 or peers(temperature_c + 1) > peers(temperature_c)") == [
        alone
    ]
