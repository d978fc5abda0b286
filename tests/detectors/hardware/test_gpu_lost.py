"""A GPU that is lost just as a recording ends."""

import pytest

from tests.support.commands import analyze


@pytest.mark.parametrize("second", ["00", "01"])
def test_one_bad_last_row_claims_no_duration(write, second):
    rows = [
        "timestamp, index, utilization.gpu [%], power.draw [W]",
        *(
            f"2026/03/02 09:0{n // 2}:{n % 2 * 3}0.000, {gpu}, 99 %, 600 W"
            for n in range(20)
            for gpu in (0, 1)
        ),
        f"2026/03/02 09:10:{second}.000, 0, [Unknown Error], [Unknown Error]",
    ]
    (incident,) = analyze(write("\n".join(rows) + "\n"))["incidents"]
    assert "no readings at the end of the recording" in incident["summary"]
