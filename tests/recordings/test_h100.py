"""A real H100 under a staged load, as five tools recorded it. h100/README.md has the phases."""

from pathlib import Path

import pytest

from tests.support.commands import analyze

FOLDER = Path(__file__).parent / "h100"
# The reports' samples drift late, so their hang ends a few seconds before it has lasted long enough.
SHOW_THE_HANG = ("collector.jsonl.gz", "query.csv.gz", "screen.log.gz")
FILES = (*SHOW_THE_HANG, "report.txt.gz", "report.xml.gz")


@pytest.fixture(scope="module")
def reports():
    return {name: analyze(FOLDER / name) for name in FILES}


@pytest.mark.parametrize("name", SHOW_THE_HANG)
def test_the_spinning_kernel_is_a_hang_within_five_minutes(reports, name):
    (hang,) = reports[name]["incidents"]
    assert (hang["kind"], hang["resolution"]) == ("hang", "run_ended")
    assert hang["alerted_at"] == "2027-01-02T12:36:30Z"
    assert (hang["facts"]["power_w"], hang["facts"]["working_power_w"]) == pytest.approx((129, 688), rel=0.02)


@pytest.mark.parametrize("name", FILES)
def test_every_source_gives_the_same_bill_and_no_other_incident(reports, name):
    report = reports[name]
    assert {each["kind"] for each in report["incidents"]} <= {"hang"}
    assert (report["skipped_lines"], report["gpus"][0]["model"]) == (0, "NVIDIA H100 80GB HBM3")
    # It worked or spun for 439 s, at $6.88 an hour.
    assert report["cost"]["busy_usd"] == pytest.approx(0.84, abs=0.03)


def test_the_collector_names_the_program(reports):
    (hang,) = reports["collector.jsonl.gz"]["incidents"]
    assert (hang["namespace"], hang["workload"]) == ("root", "python3")
