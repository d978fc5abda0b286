"""The public bug reports, and a quick part of the real recordings. `make scorecard` judges all of those."""

import pytest

from benchmarks.scorecard.real import BugReports, Recordings
from tests.support.requirements import public_data

# The names are listed here so that each is a test of its own, even where the data is missing.
REPORTS = (
    *("corrected-ecc-storm", "volatile-ecc-already-set", "hbm-fails-again-after-reboot"),
    *("xid45-names-its-cause", "xid94-contained-with-counter", "recovery-action-reset"),
    *("rminitadapter-failed", "aer-fatal-no-xid", "api-mismatch-log"),
    *("fabric-in-progress", "fabric-unhealthy", "fabric-manager-log"),
    *("mig-util-reads-zero", "gb10-healthy-dead-counters", "tp-hang-at-start"),
    *("stuck-210mhz-bogus-power", "stuck-idle-clock-power-cap"),
    *("smi-plain-table", "smi-q-text"),
    *("amd-uncorrectable-log", "rocm-smi-csv"),
)

FAULTY_RECORDINGS = {
    "llava_new-vy5c6et7": "a hang of one process, in which one GPU spins",
    "multi_3D-9s3pihxt": "a hang in which power falls 11%",
    "multi_3D-iod5dhsu": "a hang after a minute's work",
    "tmp-qamc5n2v": "a starved rank",
    "balance_budget-kmem2lwr": "an idle spell",
    "multi_3D-ifxvpbog": "an idle spell",
    "ters_gen-18fk1lzj": "an idle spell beside sparse work",
    "ters_gen-7ap9y12t": "an idle spell beside sparse work",
    "ters_gen-e5pgvqxr": "an idle spell beside sparse work",
}
HEALTHY_RECORDINGS = {
    "ters_gen-goldsolp": "sparse work",
    "KnowledgeUpdatePlaygroun-fvpr07wt": "sparse work",
    "KnowledgeUpdatePlaygroun-7fbw3utc": "a long checkpoint",
    "KnowledgeUpdatePlaygroun-fucdtmg8": "a long checkpoint",
    "SHeRLoc-tudfq1if": "memory that dips",
    "vision_robustness_using_-pzljxzb9": "memory that dips",
    "LongND_FL_Parallel_Compu-2s0ej479": "memory that dips",
    "Action_R1-sqg98qkg": "unrelated jobs with unlike loads",
}


@pytest.fixture(scope="module")
def reports():
    return BugReports(public_data("reports"))


@pytest.fixture(scope="module")
def recordings():
    return Recordings(public_data("real"))


@pytest.mark.parametrize("name", REPORTS)
def test_a_bug_report_comes_out_right(reports, name):
    assert reports.mistake(name) is None


@pytest.mark.parametrize("name", FAULTY_RECORDINGS | HEALTHY_RECORDINGS)
def test_a_recording_has_no_missed_fault_and_no_false_alert(recordings, name):
    score = recordings.score(f"{name}.csv.gz")
    assert (score.missed, score.false) == ({}, {}), (FAULTY_RECORDINGS | HEALTHY_RECORDINGS)[name]
    assert bool(score.faults) == (name in FAULTY_RECORDINGS)


def test_every_report_and_every_labelled_fault_is_listed(reports, recordings):
    assert sorted(reports.cases) == sorted(REPORTS)
    labelled = {file.removesuffix(".csv.gz") for file, entry in recordings.entries.items() if entry["faults"]}
    assert labelled <= FAULTY_RECORDINGS.keys()
