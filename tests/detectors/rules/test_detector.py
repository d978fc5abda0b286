"""A rule's incidents, from made-up telemetry."""

import msgspec
import numpy as np
import pytest

from schemas.incidents import Severity
from schemas.metrics import METRICS
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import IDLE, Scenario, at_minute, judge, minute_of, records

WARM = {"name": "warm_memory", "when": "memory_temperature_c > 80 and utilization_pct > 50"}


def settings(*rules, **more):
    return msgspec.convert({"rules": rules, **more}, DetectionSettings)


def warm(minutes=30, start=10, stop=np.inf, gpus=(1,), node="n1"):
    scenario = Scenario(minutes, every_s=30, node=node).set(memory_temperature_c=70)
    return scenario.set(start, stop, list(gpus), memory_temperature_c=84)


def met(scenario, rule=WARM, **more):
    return scenario.of_kind("rule", settings(rule, **more))


def test_a_rule_opens_an_incident_that_names_the_gpu_and_its_readings():
    (incident,) = met(warm(), WARM | {"summary": "HBM is warm", "action": "Run `nvidia-smi -i {gpu} -q`"})
    assert (incident.cause, incident.severity, incident.is_alert) == ("warm_memory", Severity.WARNING, True)
    assert (minute_of(incident.started_at), minute_of(incident.alerted_at)) == (10, 15)
    assert incident.summary == (
        "HBM is warm. GPU 1 on n1 has met the rule warm_memory "
        "(`memory_temperature_c > 80 and utilization_pct > 50`) "
        "for 20 min under ml/train, with memory_temperature_c at 84 °C and utilization_pct at 99% on average."
    )
    assert incident.action == "Run `nvidia-smi -i 1 -q`."
    assert (incident.job, incident.team) == ("ml/train", "research")
    assert incident.facts == {"memory_temperature_c": 84, "utilization_pct": 99}
    assert [(each.unit, each.values[-1]) for each in incident.evidence] == [("°C", 84), ("%", 99)]
    assert incident.coverage == {"memory_temperature_c": 1, "utilization_pct": 1}
    assert incident.lost_gpu_hours == {}


def test_the_condition_must_hold_without_a_break():
    scenario = warm()
    for minute in range(14, 30, 4):
        scenario.set(minute, minute + 0.5, memory_temperature_c=70)
    assert met(scenario) == []
    assert len(met(scenario, WARM | {"for_s": 180})) == 1


def test_one_sparse_sample_does_not_fill_the_pending_period():
    def sampled_every_five_minutes(stop):
        return Scenario(40, 1, 300).set(memory_temperature_c=70).set(20, stop, memory_temperature_c=84)

    assert met(sampled_every_five_minutes(21)) == []
    (incident,) = met(sampled_every_five_minutes(np.inf))
    assert minute_of(incident.alerted_at) == 25.5
    assert "for 20 min under" in incident.summary


def test_figures_are_of_the_time_in_which_the_rule_was_met():
    (incident,) = met(warm().set(20, 22, memory_temperature_c=30))
    assert "for 18 min of the last 20 min" in incident.summary
    assert incident.facts["memory_temperature_c"] == 84


def test_it_resolves_once_the_condition_is_false_and_not_when_data_is_missing():
    (recovered,) = met(warm(stop=20))
    assert (recovered.resolution, minute_of(recovered.resolved_at)) == ("recovered", 25)
    (blind,) = met(warm().set(20, memory_temperature_c=np.nan))
    assert blind.resolved_at is None


@pytest.mark.parametrize("severity", list(Severity))
def test_one_window_is_enough_where_the_rule_says_so(severity):
    (incident,) = met(warm(stop=10.5), WARM | {"for_s": 0, "severity": severity})
    assert (incident.severity, minute_of(incident.opened_at)) == (severity, 10.5)


def test_every_metric_can_be_read():
    values = {name: max(each.minimum, 1) for name, each in METRICS.items()} | {"utilization_pct": 99}
    values["memory_used_mib"] = 900
    rules = [
        {"name": f"r-{name}", "when": f"{name} == {value}", "for_s": 0} for name, value in values.items()
    ]
    found = Scenario(1, 1).set(steady=True, **values).of_kind("rule", settings(*rules))
    assert {each.cause for each in found} == {rule["name"] for rule in rules}


def test_a_window_has_a_gauges_mean_a_counters_highest_and_every_bit_of_a_mask():
    scenario = Scenario(1, 1).set(pcie_replays=lambda m: 6 * m, clock_reasons=0x80, temperature_c=60)
    scenario.set(0.1, 0.2, clock_reasons=0x04, temperature_c=30)
    rule = {"name": "all", "when": "pcie_replays == 2 and clock_reasons == 0x84 and temperature_c == 50"}
    assert len(met(scenario, rule | {"for_s": 0})) == 1


def test_a_gpu_is_compared_with_its_runs_other_gpus_on_all_nodes():
    rule = {"name": "hotter", "when": "temperature_c > peers(temperature_c) + 10"}
    hot, cool = Scenario(10, 1, node="a").set(temperature_c=72), Scenario(10, 1, node="b")
    other_run = Scenario(10, 2, node="c").held_by("other-1").set(temperature_c=72)
    alone = Scenario(10, 1, node="d").held_by("alone-1").set(temperature_c=80)
    (incident,) = judge(hot, cool, other_run, alone, settings=settings(rule)).incidents()
    assert (incident.nodes, incident.facts) == (("a",), {"temperature_c": 72, "peers(temperature_c)": 58})


WARMER = {"name": "warmer", "when": "temperature_c > baseline(temperature_c) + 10"}


def test_a_baseline_learns_neither_from_start_up_nor_from_the_trouble():
    scenario = Scenario(200, 2, 60).set(0, 25, **IDLE).set(70, gpus=[1], temperature_c=72)
    (incident,) = met(scenario, WARMER)
    assert (minute_of(incident.started_at), incident.resolved_at) == (70, None)
    assert incident.facts["baseline(temperature_c)"] == 58


def test_a_baseline_is_stored_with_its_workload_until_its_rule_is_removed():
    rows = judge(Scenario(35, 1, 60), settings=settings(WARMER)).pipeline.baselines.rows()
    later = records(Scenario(10, 1, 60).held_by("train-2").set(temperature_c=72))
    assert [each.cause for each in MemoryRun("test", settings(WARMER), rows).run(later).incidents()] == [
        "warmer"
    ]
    (kept,) = MemoryRun("test", settings(), rows).pipeline.baselines.rows()
    assert rows[0].levels.keys() - kept.levels.keys() == {"warmer: temperature_c"}


@pytest.mark.parametrize(
    ("selector", "count"),
    [
        ({"namespace": "ml", "workload": "tr*", "gpu_model": "H100", "cluster": "test"}, 1),
        ({"namespace": "other"}, 0),
        ({"gpu_model": "A100"}, 0),
        ({"cluster": "edge-*"}, 0),
        ({"class": "inference"}, 0),
    ],
)
def test_selectors_limit_a_rule(selector, count):
    assert len(met(warm(), WARM | selector)) == count


def test_an_incident_ends_when_its_gpu_goes_to_work_that_the_rule_leaves_out():
    (incident,) = met(warm().held_by("other-1", 20, gpus=[1]), WARM | {"workload": "train"})
    assert incident.resolution == "recovered"


def test_an_override_and_an_exemption_name_the_rule():
    (slower,) = met(warm(), overrides=[{"namespace": "ml", "set": {"warm_memory": {"for_s": 600}}}])
    assert (minute_of(slower.alerted_at), slower.overrides) == (20, ("override for namespace ml",))
    assert met(warm(), overrides=[{"set": {"warm_memory": {"severity": "off"}}}]) == []
    (exempt,) = met(warm(), exemptions=[{"kinds": ["warm_memory"], "until": "2099-01-01"}])
    assert (exempt.severity, exempt.is_alert) == (Severity.INFO, False)


def test_only_a_rule_that_blames_no_application_checks_free_gpus():
    free, rule = warm().held_by(None), {"name": "warm", "when": "memory_temperature_c > 80"}
    assert [each.job for each in met(free, rule)] == [""]
    assert met(free, rule | {"blame": "application"}) == []


def test_an_applications_trouble_is_one_incident_that_ends_with_its_run():
    nodes = [warm(node=name).held_by(None, 25) for name in "ab"]
    (incident,) = judge(*nodes, settings=settings(WARM | {"blame": "application"})).incidents()
    assert (incident.nodes, incident.resolution) == (("a", "b"), "run_ended")


@pytest.mark.parametrize("blame", ["unknown", "application"])
def test_one_rule_on_many_nodes_is_one_alert_and_another_rule_is_another(blame):
    nodes = [warm(node=f"n{number}").held_by(f"train-{number}") for number in range(6)]
    rules = WARM | {"blame": blame}, WARM | {"name": "twin", "blame": blame}
    alerts = [each for each in judge(*nodes, settings=settings(*rules)).incidents() if each.is_alert]
    assert sorted((each.cause, len(each.nodes)) for each in alerts) == [("twin", 6), ("warm_memory", 6)]


def test_a_critical_rule_neither_prices_a_run_nor_hides_a_fault():
    rule = {"name": "quiet", "when": "power_w < 200", "severity": "critical", "blame": "hardware", "for_s": 0}
    found = Scenario(20, 2, 30).set(5, **IDLE).xid(8, 79).incidents(settings(rule))
    own = next(each for each in found if each.kind == "rule")
    assert (own.lost_gpu_hours, own.blocked_gpus) == ({}, 0)
    assert {"rule", "xid"} <= {each.kind for each in found if each.is_alert}


def restarted(log, minute, before, after):
    """The incidents of a worker that is restarted with other settings."""
    cut = next(number for number, record in enumerate(log) if record.time_ms >= at_minute(minute))
    first = Pipeline("test", before)
    for record in log[:cut]:
        first.feed(record)
    second = MemoryRun("test", after)
    second.pipeline.restore(first.save())
    second.pipeline.resume(*first.open_state())
    return second.run(log[cut:]).incidents()


@pytest.mark.parametrize("rules", [[], [WARM | {"cluster": "edge"}]], ids=["removed", "moved"])
def test_a_removed_rules_incident_is_resolved(rules):
    (incident,) = restarted(records(warm()), 20, settings(WARM), settings(*rules))
    assert (incident.cause, incident.resolution) == ("warm_memory", "superseded")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"when": "memory_temperature_c > 82"}),
        ({"blame": "application"}, {"blame": "hardware"}),
        ({"blame": "hardware"}, {"blame": "application"}),
        ({"severity": "critical"}, {"severity": "warning"}),
    ],
)
def test_a_changed_rules_incident_makes_way_for_one_that_is_true_of_the_new_rule(before, after):
    old, new = restarted(records(warm()), 20, settings(WARM | before), settings(WARM | after))
    assert (old.resolution, new.resolution) == ("superseded", None)
    assert minute_of(new.started_at) >= 19
    assert (new.severity, new.blame) == (Severity.WARNING, after.get("blame", "unknown"))


def test_an_incident_ends_even_if_the_new_condition_cannot_be_checked():
    blind = WARM | {"when": "tensor_activity_pct > 90"}
    (incident,) = restarted(records(warm()), 20, settings(WARM), settings(blind))
    assert incident.resolution == "superseded"


@pytest.mark.parametrize("change", [{"summary": "New words"}, {"for_s": 60}, {"severity": "critical"}])
def test_an_incident_goes_on_through_other_changes(change):
    (incident,) = restarted(records(warm()), 20, settings(WARM), settings(WARM | change))
    assert (minute_of(incident.started_at), incident.resolution) == (10, None)


def test_an_info_rule_that_an_override_raises_keeps_its_one_incident():
    raised = [{"set": {"warm_memory": {"severity": "critical"}}}]
    (incident,) = met(warm(), WARM | {"severity": "info"}, overrides=raised)
    assert (incident.severity, incident.resolution) == (Severity.CRITICAL, None)


def test_a_restart_keeps_the_time_served_only_for_the_same_condition():
    log, changed = records(warm()), WARM | {"when": "memory_temperature_c > 81"}
    (same,), (anew,) = (restarted(log, 14, settings(WARM), settings(rule)) for rule in (WARM, changed))
    assert minute_of(same.alerted_at) == 15
    assert minute_of(anew.alerted_at) >= 18
