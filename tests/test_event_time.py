"""When an event happened, for requests that come on time, late, or after a clock has jumped."""

import pytest

from schemas.events import Boot, Message, Record
from stream_jobs.pipeline.event_time import event_time_ms
from stream_jobs.pipeline.fleet import Node

# Each record is the broker's time, the stated age, and the node's monotonic clock, in seconds.
CASES = {
    "on time": ([(1000, 0, 10), (1010, 0, 20)], [1000, 1010]),
    "from the spool": ([(1000, 0, 10), (1100, 90, 20), (1100, 80, 30)], [1000, 1010, 1020]),
    "taken late by a frozen broker": (
        [(1000, 0, 10), (1070, 1, 19), (1070, 0, 20), (1071, 51, 30)],
        [1000, 1009, 1010, 1020],
    ),
    "frozen twice": ([(1000, 0, 10), (1070, 0, 20), (1071, 51, 30), (1200, 0, 40)], [1000, 1010, 1020, 1030]),
    "the broker's clock jumps": ([(1000, 0, 10), (4610, 0, 20), (4620, 0, 30)], [1000, 1010, 4620]),
    "no monotonic clock": ([(1000, 0, None), (1070, 5, None)], [1000, 1065]),
    "older than time": ([(10, 50, None)], [0]),
}


@pytest.mark.parametrize("case", CASES)
def test_an_event_gets_its_true_time(case):
    node, (records, expected_s) = Node("n", 0, 0), CASES[case]
    for seq, ((time_s, age_s, mono_s), true_s) in enumerate(zip(records, expected_s, strict=True)):
        message = Message(1, "run", seq, age_s * 1000, Boot("n", "b"), mono_s and mono_s * 1000)
        assert event_time_ms(node, Record(time_s * 1000, message)) == true_s * 1000
