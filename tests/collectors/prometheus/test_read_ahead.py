from threading import Barrier, current_thread

import pytest

from collectors.prometheus.api import TooMuchError
from collectors.prometheus.read_ahead import answers


def test_small_answers_are_asked_for_one_at_a_time():
    found = answers("abc", lambda _: current_thread(), lambda _: False)
    assert list(found) == [(name, current_thread()) for name in "abc"]


def test_after_a_large_answer_two_queries_run_together_and_an_error_comes_in_its_turn():
    together, found = Barrier(2, timeout=60), []

    def ask(name):
        if name in "bc":
            together.wait()
        if name == "d":
            raise TooMuchError("too many samples")
        return name.upper()

    with pytest.raises(TooMuchError):
        found.extend(answers("abcde", ask, lambda _: True))
    assert found == [("a", "A"), ("b", "B"), ("c", "C")]
