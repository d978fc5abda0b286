import tomllib

import msgspec
import pytest

from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.commands import analyze, refusal
from tests.support.scenarios import IDLE, Scenario, judge, minute_of


def settings(text):
    return msgspec.convert(tomllib.loads(text), DetectionSettings)


def idle(minutes=40, **fields):
    return Scenario(minutes, 1, 30, **fields).set(**IDLE)


@pytest.mark.parametrize(
    ("match", "applies"),
    [
        ('cluster = "te*"', True),
        ('cluster = "prod"', False),
        ('gpu_model = "h100"', True),
        ('gpu_model = "H10"', False),
        ('namespace = "ml"\nworkload = "train"', True),
        ('namespace = "ml"\nworkload = "other"', False),
        ('workload = "ml/tr*"', True),
        ('class = "batch"', True),
        ('class = "training"', False),
    ],
)
def test_an_override_applies_where_all_that_it_names_match(match, applies):
    chosen = settings(f"[[overrides]]\n{match}\nset.idle_holding.warning_after_s = 900")
    (incident,) = idle(workload_class="batch").incidents(chosen)
    assert minute_of(incident.alerted_at) == (15.5 if applies else 30.5)
    assert (incident.settings["warning_after_s"], len(incident.overrides)) == (
        (900, 1) if applies else (1800, 0)
    )


def test_gpus_of_one_node_follow_their_own_settings_and_the_later_override_wins():
    chosen = settings("""
        [[overrides]]
        set.throttling = { min_shortfall = 0.5, hold_s = 120 }
        [[overrides]]
        workload = "strict"
        set.throttling.min_shortfall = 0.1
    """)
    scenario = (
        Scenario(20, every_s=30)
        .held_by("strict-1", gpus=[2, 3])
        .set(10, gpus=[0, 2], sm_clock_mhz=1400, power_w=450)
    )
    (incident,) = scenario.incidents(chosen)
    assert (incident.workload, minute_of(incident.alerted_at)) == ("strict", 12)


@pytest.mark.parametrize(
    ("severity", "workload_class", "expected"),
    [
        ("off", "unknown", []),
        ("info", "unknown", [("info", None)]),
        ("critical", "unknown", [("critical", 30.5)]),
        ("warning", "inference", [("warning", 30.5)]),
    ],
)
def test_severities(severity, workload_class, expected):
    incidents = idle(workload_class=workload_class).incidents(
        settings(f'idle_holding.severity = "{severity}"')
    )
    assert [(each.severity, each.alerted_at and minute_of(each.alerted_at)) for each in incidents] == expected


def test_the_symptom_of_a_quietened_fault_does_not_page_in_its_place():
    scenario = (
        Scenario(30)
        .set(10, utilization_pct=65)
        .set(10, gpus=[1], utilization_pct=99, sm_clock_mhz=1200, power_w=380)
    )
    assert scenario.alerts(settings('throttling.severity = "info"')) == []


def test_a_quietened_cause_does_not_hide_a_breakdown():
    scenario = Scenario(20).xid(5, 79, 1).without_row(5, 21, [1])
    assert scenario.alerts(RULES) == [("gpu_lost", [1])]


def test_an_exemption_still_bills_and_expires():
    chosen = settings('[[exemptions]]\nworkload = "train"\nuntil = 2026-03-02T09:47:00Z\nreason = "a demo"')
    (exempt,) = idle().incidents(chosen)
    assert (exempt.severity, exempt.muted) == ("info", "it is exempt until 2026-03-02 09:47 UTC")
    assert exempt.overrides == ("exemption for workload train: a demo",)
    assert list(judge(idle(), settings=chosen).ledger()) == list(judge(idle()).ledger())
    assert exempt.lost_gpu_hours == idle().incidents()[0].lost_gpu_hours
    (expired,) = idle(60).incidents(chosen)
    assert (minute_of(expired.alerted_at), expired.muted) == (47, None)


RULES = settings("""xid.rules = [
    { code = 13, severity = "info" },
    { code = 13, severity = "critical", count = 3, within_s = 300 },
    { code = 79, severity = "info" },
    { code = 31, severity = "off" },
    { code = 92, severity = "warning" },
]""")


@pytest.mark.parametrize(
    ("lines", "severities"),
    [
        ([(1, 13), (2, 13)], ["info"]),
        ([(1, 13), (2, 13), (3, 13)], ["critical"]),
        ([(1, 13), (5, 13), (9, 13)], ["info"]),
        ([(1, 13), (1, 48)], ["critical"]),
        ([(1, 31)], []),
        ([(1, 92)], ["warning"]),
    ],
)
def test_xid_rules(lines, severities):
    scenario = Scenario(10, 1, 30)
    for minute, code in lines:
        scenario.xid(minute, code)
    assert [each.severity for each in scenario.incidents(RULES)] == severities


def test_a_quietened_xid_still_books_its_gpu_as_broken():
    run = judge(Scenario(10, 1, 30).xid(1, 79).set(1, **IDLE), settings=RULES)
    assert [each.severity for each in run.incidents()] == ["info"]
    assert any(each.state == "unavailable" for each in run.ledger())


def test_the_settings_file_reaches_analyze(write):
    file = write('[[detection.exemptions]]\ngpu_model = "H100"\nuntil = 2026-03-02', "warpvane.toml")
    (incident,) = analyze(write(idle().csv()), "--config", file)["incidents"]
    assert (incident["severity"], incident["wasted_usd"] > 4) == ("info", True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (
            "[[detection.overrides]]\nset.hangs.hold_s = 5",
            "override 1: unknown detector, hangs; did you mean hang?",
        ),
        ("[[detection.overrides]]\nset.hang.hold = 5", "did you mean hold_s?"),
        ("[[detection.overrides]]\nset.hang.hold_s = 0", "hang: Expected `int` >= 1 for `hold_s`"),
        ("[[detection.overrides]]\nnamspace = 'a'\nset = {}", "did you mean namespace?"),
        ("[[detection.overrides]]\nhang.hold_s = 5", "did you mean set.hang?"),
        ("[[detection.exemptions]]\nworkload = 'a'", "missing required field `until`"),
        ("[[detection.exemptions]]\nuntil = 'soon'", "until must be a date or a time"),
        (
            "[[detection.exemptions]]\nuntil = 2027-01-01\nkinds = ['idle-holding']",
            "did you mean idle_holding?",
        ),
    ],
)
def test_a_wrong_rule_is_refused_at_the_start(text, cause, write):
    assert cause in refusal("process", "--config", write(text, "bad.toml"))
