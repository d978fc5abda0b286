"""Rules as a user meets them: in a settings file, in commands, and in the package of docs/rules.md."""

import json
import re
import subprocess
import sys

import pytest

from detectors.rules import settings as rule_settings
from tests.support.commands import analyze, refusal, run, run_json, spawn
from tests.support.requirements import ROOT
from tests.support.scenarios import Scenario
from warpvane.plugin import CustomDetector, Result

PAGE = (ROOT / "docs/rules.md").read_text()
FIRST, COMPARING, MODULE, PROJECT, WITH_DETECTOR = re.findall(r"(?s)```(?:toml|python)\n(.*?)```", PAGE)


def table(title, value_at, minutes=12):
    rows = (
        f"2026/03/02 09:{minute:02}:{second:02}, {gpu}, 99, {value_at(minute, gpu)}\n"
        for minute in range(minutes)
        for second in (0, 30)
        for gpu in range(2)
    )
    return f"timestamp, index, utilization.gpu [%], {title}\n" + "".join(rows)


WARM = table("temperature.memory", lambda _, gpu: 70 + 15 * gpu)


def test_analyze_shows_a_rules_incident_and_says_which_rules_it_could_not_check(write):
    arguments = write(WARM), "--config", write(FIRST + COMPARING, "warpvane.toml")
    result = analyze(*arguments)
    assert [(each["kind"], each["cause"]) for each in result["incidents"]] == [("rule", "warm_memory")]
    assert result["not_checked"]["rule hotter_than_peers"] == "temperature.gpu and power.draw"
    assert "rule warm_memory" not in result["not_checked"]
    assert "WARNING rule warm_memory" in run("analyze", *arguments).stdout


def test_backtest_shows_what_a_new_rule_and_a_renamed_one_would_do(write):
    recording, after = write(WARM), write(FIRST, "after.toml")
    added = run_json("backtest", recording, "--after", after)
    assert [each["after"]["cause"] for each in added["appeared"]] == ["warm_memory"]
    assert [each["key"] for each in added["settings"]] == ["detection.rules.warm_memory"]
    before = write(FIRST.replace("warm_memory", "other"), "before.toml")
    renamed = run_json("backtest", recording, "--before", before, "--after", after)
    assert (len(renamed["appeared"]), len(renamed["vanished"]), renamed["unchanged"]) == (1, 1, 0)


def test_the_manuals_mistake_is_reported_as_it_says(write):
    write(
        FIRST.replace("memory_temperature_c > 80 and utilization_pct > 50", "memory_temp_c > 80"),
        "warpvane.toml",
    )
    line = refusal("analyze", write(WARM), "--config", "warpvane.toml")
    assert line[line.index("warpvane.toml") :] in PAGE


@pytest.mark.parametrize(
    ("rule", "told"),
    [
        ('name = "warm_memory"\nwhen = "power_w > 1"', "rule 2: a detector or an earlier rule has the name"),
        ('name = "hang"\nwhen = "power_w > 1"', "has the name hang"),
        ('name = "a: b"\nwhen = "power_w > 1"', "line 7: detection.rules, number 2: name must"),
        ('name = "b"', "line 6: detection.rules, number 2: the rule b needs either"),
        ('name = "b"\nwhen = "power_w >"', "line 8: detection.rules, number 2: when must"),
        (
            'name = "b"\nwhen = "power_w > 1"\nfor = "5m"',
            "line 9: detection.rules, number 2: unknown key for; did you mean for_s?",
        ),
        ('name = "b"\nwhen = "power_w > 1"\nseverity = "page"', "must be one of"),
        (
            'name = "b"\ndetector = "absent"',
            "line 8: detection.rules, number 2: detector must name an installed",
        ),
    ],
)
def test_a_wrong_rule_is_refused_with_its_place(write, rule, told):
    config = write(f"{FIRST}[[detection.rules]]\n{rule}\n", "warpvane.toml")
    assert told in refusal("analyze", write(WARM), "--config", config)


def test_the_manuals_package_installs_and_finds_its_fault(write, tmp_path, monkeypatch):
    write(MODULE, "remapped_rows.py")
    write(PROJECT, "pyproject.toml")
    install = "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", "installed", "."
    subprocess.run([sys.executable, "-m", "pip", *install], check=True, capture_output=True)
    (tmp_path / "remapped_rows.py").unlink()
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "installed"))
    recording = write(table("remapped_rows.correctable", lambda minute, gpu: 20 + gpu * minute))
    config = write(WITH_DETECTOR, "warpvane.toml")
    (incident,) = json.loads(spawn("analyze", recording, "--config", config, "--json").stdout)["incidents"]
    assert (incident["cause"], incident["gpus"][0]["index"], incident["facts"]) == (
        "losing_rows",
        1,
        {"new_rows": 8},
    )
    write(WITH_DETECTOR.replace("most_rows", "most"), "warpvane.toml")
    assert "line 4: " in spawn("analyze", recording, "--config", config, expect=2).stderr


class Raises(CustomDetector):
    def evaluate(self, gpus):
        return Result(gpus.metric("fan_speed") > 1, gpus.allocated)


class WritesToItsInput(CustomDetector):
    def evaluate(self, gpus):
        gpus.metric("power_w")[:] = 0


class AnswersWrongly(CustomDetector):
    def evaluate(self, gpus):
        return Result(gpus.metric("power_w"), gpus.allocated)


@pytest.mark.parametrize(
    ("detector", "told"),
    [(Raises, "no metric fan_speed"), (WritesToItsInput, "read-only"), (AnswersWrongly, "bool")],
)
def test_a_detector_that_fails_is_an_alert_and_stops_no_other(write, monkeypatch, detector, told):
    monkeypatch.setattr(rule_settings, "load_detector", lambda _: detector)
    recording = write(Scenario(10).set(gpus=[1], sm_clock_mhz=1500, power_w=520).csv())
    config = write('[[detection.rules]]\nname = "mine"\ndetector = "mine"', "warpvane.toml")
    failed, slow = analyze(recording, "--config", config)["incidents"]
    assert (failed["cause"], failed["severity"], slow["kind"]) == ("mine failed", "warning", "throttling")
    assert told in failed["summary"]
