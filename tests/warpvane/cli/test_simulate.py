import json

import pytest

from tests.support.commands import analyze, refusal, run, run_json, spawn

SMALL = ("--gpus", 24, "--hours", 1.5, "--interval", 30)


def test_analyze_reads_its_output_and_finds_what_the_truth_says(tmp_path):
    fleet, truth = tmp_path / "fleet.jsonl", tmp_path / "truth.json"
    done = run(
        "simulate", *SMALL, "--faults", 1, "--kind", "xid", "--seed", 2, "--output", fleet, "--truth", truth
    )
    assert (done.returncode, done.stdout) == (0, "")
    assert "simulated 24 GPUs" in done.stderr
    (fault,) = json.loads(truth.read_text())["faults"]
    result = analyze(fleet)
    assert (len(result["gpus"]), result["skipped_lines"]) == (24, 0)
    (found,) = [
        each for each in result["incidents"] if each["alerted_at"] and each["workload"] == fault["workload"]
    ]
    assert found["kind"] in fault["accepted"]


def test_it_replaces_its_own_files_and_no_other(tmp_path, write):
    files = "--output", tmp_path / "fleet.jsonl", "--truth", tmp_path / "truth.json"
    assert [run("simulate", "--hours", 0.01, *files).returncode for _ in range(2)] == [0, 0]
    assert run("simulate", "--hours", 0.01, "--output", "-").stdout == files[1].read_text()
    precious = write("my thesis", "thesis.txt")
    assert "not from an earlier simulation" in refusal("simulate", "--output", precious)
    assert "not from an earlier simulation" in refusal("simulate", *files[:3], precious)
    assert precious.read_text() == "my thesis"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((), "either --output"),
        (("--output", "a", "--cluster", "b"), "either --output"),
        (("--output", "a", "--truth", "a"), "different files"),
        (("--output", "no/such/folder"), "No such file"),
        (("--output", "a", "--gpus", 0), "from 1 to 200,000 GPUs"),
        (("--output", "a", "--hours", "nan"), "hours"),
        (("--output", "a", "--interval", 0), "from 1 to 60 seconds"),
        (("--output", "a", "--seed", -1), "negative"),
        (("--output", "a", "--start", "2300-01-01"), "between 1970 and 2200"),
        (("--output", "a", "--kind", "hnag"), "not a simulated kind"),
        (("--output", "a", "--kind", "baseline_shift"), "needs at least 68 hours"),
        (("--output", "a", "--kind", "hotspot", "--no-kubernetes"), "needs Kubernetes"),
    ],
)
def test_bad_options_are_refused_by_name(arguments, cause):
    assert cause in refusal("simulate", *arguments)


def test_through_kafka_it_gives_what_the_file_gives(deployment, tmp_path):
    fleet = "simulate", *SMALL, "--faults", 1, "--kind", "xid", "--seed", 2
    assert run(*fleet, "--output", tmp_path / "fleet.jsonl").returncode == 0
    expected = analyze(tmp_path / "fleet.jsonl", "--cluster", "made-up")
    for _ in range(2):
        spawn(*fleet, "--cluster", "made-up")
    spawn("process", "--drain")
    assert run_json("incidents")["incidents"] == expected["incidents"] != []
    assert run_json("cost")["cost"] == expected["cost"]
    assert "another recording" in spawn(*fleet, "--seed", 3, "--cluster", "made-up", expect=2).stderr
