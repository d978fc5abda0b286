"""A short schedule of `make chaos`."""

import pytest

from tests.chaos import check, faults
from tests.chaos.run import run

# The broker's faults take longest, and tests/system/test_kafka_outages.py has them.
SHORT = (
    faults.kill_a_worker_in_mid_commit,
    faults.freeze_a_worker_past_its_session,
    faults.remove_a_worker,
    faults.restart_postgres,
    faults.kill_notify,
)


@pytest.mark.timeout(600)
def test_faults_change_no_row_and_lose_no_alert():
    outcome = run(1, faults=SHORT)
    assert outcome.problems == []
    assert outcome.alerts > 0


def test_the_comparison_notices_a_changed_or_a_doubled_row():
    calm = {name: [{"gpu_ms": 1}] for name in check.COMPARED}
    for wrong in ([{"gpu_ms": 2}], [{"gpu_ms": 1}] * 2, []):
        (said,) = check.differences(calm | {"ledger": wrong}, calm)
        assert said.startswith("ledger differs")
