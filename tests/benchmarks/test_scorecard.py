"""The scorecard's own arithmetic: the matcher, the static rules and the report."""

import json
import subprocess
import sys

import pytest
from msgspec.structs import replace

from benchmarks.scorecard.matching import Alert, match
from benchmarks.scorecard.plan import HELD_OUT_FROM, PRESETS, preset_fleets
from benchmarks.scorecard.report import poisson_upper_bound, scorecard
from benchmarks.scorecard.splicing import spliced_trial
from benchmarks.scorecard.static_rules import StaticRules
from benchmarks.scorecard.trials import OURS, Contenders, Trial
from schemas.clock import MINUTE_MS
from schemas.cluster import ClusterNode, ClusterState
from schemas.events import Binding, Bindings, GpuInfo, Inventory, Samples, Timed, Xid, as_recording
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.requirements import ROOT, public_data
from warpvane.settings.all import load_settings
from warpvane.simulator.truth import Fault, Truth, Undecidable

A0, A1, A2, B0 = ("a", 0), ("a", 1), ("a", 2), ("b", 0)
HOT = Fault(
    kind="throttling",
    variant="heat",
    accepted=("throttling", "overheating"),
    size=20,
    unit="%",
    onset_ms=10 * MINUTE_MS,
    end_ms=40 * MINUTE_MS,
    workload="job",
    nodes=("a",),
    gpus=(A0, A1),
    culprit_gpus=(A1,),
)


def alert(kind="throttling", minute=15, gpus=(A1,), **more):
    return Alert(kind, minute * MINUTE_MS, gpus=gpus, **more)


@pytest.mark.parametrize(
    ("given", "found", "culprit", "false"),
    [
        ([], False, None, []),
        ([alert()], True, True, []),
        ([alert("overheating")], True, True, []),
        ([alert(gpus=(A0,))], True, False, []),
        ([alert(gpus=(A0, A1))], True, False, []),
        ([alert(gpus=(), workload="job")], True, False, []),
        ([alert(gpus=(), nodes=("a",))], True, False, []),
        ([alert(minute=45)], True, True, []),
        ([alert(minute=46)], False, None, ["healthy"]),
        ([alert(minute=9)], False, None, ["healthy"]),
        ([alert(gpus=(B0,))], False, None, ["healthy"]),
        ([alert(gpus=(A2,), nodes=("a",))], False, None, ["healthy"]),
        ([alert(gpus=(), nodes=("a",), workload="neighbour")], False, None, ["healthy"]),
        ([alert("imbalance")], False, None, ["wrong kind"]),
        ([alert(minute=20), alert("overheating", gpus=(A0,))], True, False, ["duplicate"]),
    ],
)
def test_one_alert_matches_one_fault_by_kind_target_and_time(given, found, culprit, false):
    outcome = match(given, Truth([HOT]))
    assert (outcome.found[0].alert is not None, outcome.found[0].right_culprit) == (found, culprit)
    assert [each.why for each in outcome.false] == false


def test_what_is_undecidable_is_set_apart_only_for_its_kind_workload_and_time():
    open_questions = [
        Undecidable(kind=kind, why="", from_ms=0, until_ms=20 * MINUTE_MS, workload="job", gpus=(A1,))
        for kind in ("hang", "underutilized")
    ]
    excused = [alert("hang", workload="job"), alert("underutilized", pages=False)]
    false = [alert("hang", workload="other"), alert("imbalance"), alert("underutilized"), alert("hang", 21)]
    outcome = match(excused + false, Truth(undecidable=open_questions))
    assert (outcome.undecidable, [each.alert for each in outcome.false]) == (excused, false)


def test_the_upper_bound_is_poisson():
    assert [poisson_upper_bound(count) for count in (0, 1, 10)] == pytest.approx(
        [2.996, 4.744, 16.962], abs=1e-3
    )


def test_the_report_gives_the_counted_figures():
    truth = Truth([HOT, HOT], sampled_gpu_s=500 * 86_400 + 7200)
    outcome = match([alert(minute=16), alert("hang", gpus=(B0,)), alert(gpus=(B0,))], truth)
    text = "\n".join(scorecard([Trial("one", 30, False, truth, {OURS: outcome}, [])]))
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()]
    assert ["30 s", OURS, "2", "0.33", "0.50", "1.00", "2 + 0 + 0", "500", "4.0", "12.6", "0"] in rows
    assert ["throttling", "2", "0.50", "0.50", "1.00", "6.0 / 6.0", "10", "1 (2.0)"] in rows


WELL = {
    "utilization_pct": 99,
    "memory_used_mib": 40_000,
    "temperature_c": 60,
    "temperature_margin_c": 27,
    "power_w": 600,
    "sm_clock_mhz": 1980,
    "clock_reasons": 0,
    "pcie_replays": 3,
    "pcie_generation": 5,
    "ecc_uncorrected": 0,
}
IDS = tuple("wxyz")


def static_alerts(change, held=True, extra=(), until_min=120):
    """Four GPUs of one job, the first of which changes at minute 60. Gives each alert's minutes from then."""
    gpus = tuple(
        GpuInfo(id, n, model="H100", pci=f"0000:0{n}:00", memory_total_mib=80_000) for n, id in enumerate(IDS)
    )
    events = [
        Timed(1, Inventory("a", gpus)),
        Timed(1, ClusterState(0, 1, (ClusterNode(name="a", state="ready"),))),
        Timed(1, Bindings("a", (Binding("run", IDS, "job"),) * held)),
        Timed(120 * MINUTE_MS, Inventory("a", gpus)),
        *(Timed(60 * MINUTE_MS, event) for event in extra),
    ]
    for tick in range(2 * until_min):
        first = WELL | (change(tick / 2 - 60) if tick >= 120 else {})
        values = [*first.values(), *[*WELL.values()] * 3]
        events.append(Timed(tick * 30_000 + 2, Samples("a", 30_000, IDS, tuple(WELL), values)))
    rules = StaticRules(4).run(as_recording(sorted(events, key=lambda each: each.time_ms), "test"))
    return [{each.kind: each.at_ms // MINUTE_MS - 60 for each in own} for own in rules.alerts.values()]


@pytest.mark.parametrize(
    ("change", "common", "careful"),
    [
        (lambda minute: {}, {}, {}),
        (lambda minute: {"clock_reasons": 0x4}, {"throttling": 5}, {}),
        (lambda minute: {"clock_reasons": 0x88}, {"throttling": 5}, {"throttling": 5}),
        (lambda minute: {"clock_reasons": 0x88 * (minute < 4)}, {}, {}),
        (lambda minute: {"temperature_c": 86, "temperature_margin_c": 1}, {"overheating": 5}, {}),
        (
            lambda minute: {"temperature_c": 87, "temperature_margin_c": 0},
            {"overheating": 5},
            {"overheating": 0},
        ),
        (lambda minute: {"ecc_uncorrected": 1}, {"memory_errors": 0}, {"memory_errors": 0}),
        (lambda minute: {"pcie_replays": 4}, {"link_errors": 0}, {}),
        (lambda minute: {"pcie_replays": 3 + 40 * minute}, {"link_errors": 1}, {"link_errors": 1}),
        (lambda minute: {"memory_used_mib": 40_000 + 100 * minute}, {}, {}),
        (lambda minute: {"memory_used_mib": 40_000 + 650 * minute}, {}, {"memory_leak": 49}),
        (lambda minute: {"utilization_pct": 70}, {}, {"imbalance": 10}),
        (lambda minute: {"utilization_pct": 0}, {"idle_holding": 15}, {"imbalance": 10, "idle_holding": 30}),
        (lambda minute: {"power_w": 140}, {}, {"hang": 2}),
    ],
)
def test_each_static_rule_fires_as_published(change, common, careful):
    assert static_alerts(change) == [pytest.approx(common, abs=0.5), pytest.approx(careful, abs=0.5)]


def test_static_rules_on_allocation_xids_and_silence():
    assert static_alerts(lambda minute: {"utilization_pct": 0}, held=False) == [{"idle_holding": 15}, {}]
    assert static_alerts(lambda minute: {}, extra=[Xid("a", "xid", 31, "0000:01:00")]) == [{"xid": 0}, {}]
    assert static_alerts(lambda minute: {}, extra=[Xid("a", "xid", 79, "0000:01:00")]) == [{"xid": 0}] * 2
    assert static_alerts(None, until_min=60) == [{"node_silent": 5}] * 2
    assert static_alerts(None, until_min=60, extra=[ClusterState(0, 1, ())]) == [{}, {}]


@pytest.mark.parametrize("preset", [name for name, fleets in PRESETS.items() if fleets])
def test_tuning_and_held_out_seeds_never_meet(preset):
    tuning, held_out = ([fleet.seed for fleet in preset_fleets(preset, each)] for each in (False, True))
    assert max(tuning) < HELD_OUT_FROM <= min(held_out)
    assert len(set(held_out)) == len(held_out)


def test_each_ablation_changes_settings_that_exist():
    files = ROOT.glob("benchmarks/scorecard/ablations/*.toml")
    assert [load_settings(file, {}, {}).detection != DetectionSettings() for file in files] == [True, True]


def test_a_node_is_blamed_by_name_or_by_its_gpus():
    dead = replace(HOT, nodes=("a", "b"), gpus=(A0, B0), culprit_gpus=(), culprit_nodes=("b",))
    given = (
        alert(gpus=(), nodes=("b",)),
        alert(gpus=(B0,), nodes=("a", "b")),
        alert(gpus=(), nodes=("a", "b")),
    )
    assert [match([each], Truth([dead])).found[0].right_culprit for each in given] == [True, True, False]


def test_a_spliced_fault_is_found_and_the_recording_alone_is_quiet():
    path = public_data("recordings/4xh100-healthy.csv")
    healthy, locked = (
        spliced_trial(path, kind, 1, 30, Contenders({OURS: DetectionSettings()}, False)).outcomes[OURS]
        for kind in ("healthy", "throttling")
    )
    assert (healthy.found, healthy.false, locked.false) == ([], [], [])
    assert locked.found[0].right_culprit


def call(*arguments):
    command = [sys.executable, "-m", "benchmarks.scorecard", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240)


def test_the_command_scores_other_settings_beside_the_defaults(write):
    small = "--gpus", 40, "--hours", 2, "--jobs", 2
    done = call("--fleet", "wide:1-2:30", *small, "-v", "--settings", write("[detection]", "same.toml"))
    assert done.returncode == 0, done.stderr
    totals = {
        row[2].strip(): row[3:]
        for line in done.stdout.splitlines()
        if (row := line.split("|"))[1:2] == [" 30 s     "]
    }
    assert list(totals) == [OURS, "same", "common", "careful", "random"]
    assert totals[OURS] == totals["same"]
    assert "kept for reporting" in call("--fleet", f"wide:{HELD_OUT_FROM}:30").stderr


def test_the_real_set_is_scored_alone_and_each_mistake_is_named(tmp_path):
    """The judges are the real ones. The labels are made up, so that there is one mistake of each sort."""
    real, reports = tmp_path / "real", tmp_path / "reports"
    for folder, script in ((real, "real/score.py"), (reports, "reports/check.py")):
        folder.mkdir()
        (tmp_path / script).symlink_to(public_data(script))
        (folder / "slow.csv").symlink_to(public_data("recordings/4xh100-slow-gpu.csv"))
    (real / "mislabelled.csv").symlink_to(real / "slow.csv")
    recording = {"gpu_days": 2, "flags": [], "unjudged": [], "one_process": True}
    manifest = [
        recording | {"file": file, "faults": [{"kind": kind, "gpus": [0]}]}
        for file, kind in (("slow.csv", "throttling"), ("mislabelled.csv", "hang"))
    ]
    report = {"files": ["slow.csv"], "flags": [], "right_result_in_words": "No alert."}
    cases = [
        report | {"name": name, "expect": {"alerts": alerts, "other": {}}}
        for name, alerts in (("right", [{"kind": "throttling"}]), ("mislabelled", []))
    ]
    (real / "manifest.json").write_text(json.dumps(manifest))
    (reports / "expected.json").write_text(json.dumps(cases))

    done = call("--preset", "real", "--data", tmp_path)
    assert done.returncode == 0, done.stderr
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in done.stdout.splitlines()]
    assert [row for row in rows if row][2:] == [
        ["hang", "1", "0", "0", "0.0"],
        ["throttling", "1", "1", "1", "250.0"],
        ["all", "2", "1", "1", "250.0"],
    ]
    assert [line for line in done.stdout.splitlines() if line.startswith("- ")] == [
        "- mislabelled.csv: 1 missed hang, 1 false throttling",
        "- mislabelled: wrong alerts. Right: No alert.",
    ]
    assert "GPU-days: 4.0" in done.stdout
    assert "Passed: 1 of 2" in done.stdout


def test_the_real_set_needs_its_data(tmp_path):
    assert "need --data" in call("--preset", "real").stderr
    assert f"there is no {tmp_path}/real/score.py" in call("--preset", "real", "--data", tmp_path).stderr
