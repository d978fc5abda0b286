"""A time is read as it was meant, or refused."""

from datetime import UTC, datetime

import pytest

from collectors.recordings.tables.timestamps import AmbiguousDateError, TimeParser
from schemas.clock import to_ms

SECOND_OF_MARCH_MS = to_ms(datetime(2026, 3, 2, 9, tzinfo=UTC))


@pytest.mark.parametrize(
    "cell",
    [
        "Mon Mar  2 09:00:00 2026",
        "02-MAR-26 09:00:00",
        "MAR-02-2026 09:00:00",
        "2026 03 02 09:00:00",
        "2026.03.02 09:00:00",
        "Mon 02.03.2026 09:00:00",
        "2026-03-02 09:00:00 UTC",
        "2026-03-02 12:00:00 UTC+3",
        "2026-03-02 14:30:00 UTC +05:30",
        "2026-03-02 10:00:00 CET+0100",
        "Mon Mar 02 2026 01:00:00 GMT-0800 (PST)",
        "March 2, 2026 12:00:00 PM GMT+3",
    ],
)
def test_spellings_of_one_time_agree(cell):
    assert TimeParser(UTC)(cell) == SECOND_OF_MARCH_MS


@pytest.mark.parametrize(
    "cell",
    [
        "02/03/2026 09:00:00",
        "02/03/2026T09:00:00",
        "02 03 2026 09:00:00",
        "Mon 02/03/2026 09:00:00",
        "09:00:00 02/03/26",
    ],
)
def test_the_order_of_day_and_month_is_never_guessed(cell):
    with pytest.raises(AmbiguousDateError, match="--date-order"):
        TimeParser(UTC)(cell)
    assert TimeParser(UTC, day_first=True)(cell) == SECOND_OF_MARCH_MS
