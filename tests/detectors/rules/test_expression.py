"""A rule's `when`: what it works out, and how a mistake in it is reported."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from detectors.rules.expression import Expression, ExpressionError

NAN = np.nan


class Readings:
    def __init__(self, **metrics):
        self.metric = lambda name: np.array(metrics[name], float)


def answers(text, **metrics):
    with np.errstate(all="ignore"):
        result = Expression(text).evaluate(Readings(**metrics))
    return [met if known else None for met, known in zip(result.met.tolist(), result.known, strict=True)]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("power_w > 200", [False, False, True, None]),
        ("power_w >= 200", [False, True, True, None]),
        ("power_w != 200", [True, False, True, None]),
        ("100 < power_w <= 200", [False, True, False, None]),
        ("not power_w == 200", [True, False, True, None]),
        ("-power_w + 2 * 100 > 0", [True, False, False, None]),
        ("abs(power_w - 200) > 50", [True, False, True, None]),
        ("min(power_w, 250, 900) == 250", [False, False, True, None]),
        ("max(power_w, 200) == 200", [True, True, False, None]),
        ("1 / (power_w - 200) > 0", [False, None, True, None]),
        ("power_w\n  > 200\r\n", [False, False, True, None]),
    ],
)
def test_a_condition_is_worked_out_for_each_gpu(text, expected):
    assert answers(text, power_w=[100, 200, 300, NAN]) == expected


def test_a_missing_metric_matters_only_where_it_could_change_the_answer():
    metrics = {"power_w": [100, 300], "temperature_c": [NAN, NAN]}
    assert answers("power_w > 200 and temperature_c > 80", **metrics) == [False, None]
    assert answers("power_w > 200 or temperature_c > 80", **metrics) == [None, True]


def test_the_bits_of_a_mask_can_be_tested():
    assert answers("clock_reasons & 0x80 > 0", clock_reasons=[0x88, 0x08, NAN]) == [True, False, None]


@pytest.mark.parametrize(
    ("text", "told"),
    [
        (
            "power_w > 1 and temprature_c > 80",
            "17 (`temprature_c > 80`), there is no metric temprature_c; did you mean temperature_c?",
        ),
        ("power_w > 1 && temperature_c > 80", "character 13 (`&& temperature_c > 80`), write `and`"),
        ("power_w > 1 & temperature_c > 80", "character 13 (`& temperature_c > 80`), write `and`"),
        ("power_w > 1 OR power_w < 0", "write `or`"),
        ("power_w = 1", "write `==`"),
        ("power_w => 1", "write `<=` or `>=`"),
        ("utilization_pct > 50%", "character 21 (`%`), write numbers with no unit"),
        ("power_w > 300 # or 400", "can't have this character"),
        ("power_w >", "at its end"),
        ("(power_w > 1", "character 1 "),
        ("power_w > 80,5", "character 11 (`80,5`), write a number with no comma"),
        ("min(memory_used_mib, 40,000) > 3", "write a number with no comma"),
        ("memory_used_mib > 40GiB", "character 19 (`40GiB`), write numbers with no unit"),
        ('DCGM_FI_DEV_GPU_TEMP{gpu="0"} > 80', "there are no labels or ranges"),
        ("gpu_model == 'H100'", "text can't be compared"),
        ("remap_pending == true", "write 1 or 0"),
        (
            "remap_pending and power_w > 1",
            "character 1 (`remap_pending and power_w > 1`), a comparison is needed",
        ),
        ("(power_w > 1) + 1 > 1", "a number, a metric, or arithmetic"),
        ("power_w > True", "a number, a metric, or arithmetic"),
        ("avg(power_w) > 1", "there is no function avg"),
        ("baseline(power_w + 1) > 1", "baseline() takes one metric's name"),
        ("1 > 0", "it reads no metric"),
        ("power_w > 1e999", "too large"),
        ("power_w > " + "9" * 400, "too large"),
        ("power_w > " + "-" * 900 + "1", "nested deeper than the limit of 32"),
        ("power_w > 1 " + "or power_w > 1 " * 70, "longer than the limit of 1,000"),
    ],
    ids=lambda value: value[:40],
)
def test_a_mistake_is_refused_with_its_place(text, told):
    with pytest.raises(ExpressionError) as refused:
        Expression(text)
    assert told in str(refused.value)


@pytest.mark.parametrize(
    "text",
    [
        "__import__(os).system(ls) > 0",
        "power_w.__class__ > 0",
        "exec(power_w) > 0",
        "abs(*power_w) > 0",
        "(power_w for power_w in power_w) > 0",
        "(power_w if power_w else 1) > 0",
        "power_w ** 9 ** 9 ** 9 > 0",
        "1 << 999999999999 > power_w",
        "power_w in power_w",
    ],
)
def test_nothing_but_arithmetic_and_comparisons_is_accepted(text):
    with pytest.raises(ExpressionError):
        Expression(text)


_TOKENS = "power_w clock_reasons 1 0 .5 1e308 ( ) , + - * / & < > == and or not abs min max if . lambda"


@given(
    st.lists(st.sampled_from(_TOKENS.split()), max_size=5),
    st.sampled_from(["", "power_w >", "power_w > 1 and"]),
)
def test_any_text_is_either_refused_or_answers_for_every_gpu(words, start):
    try:
        found = answers(" ".join([start, *words]), power_w=[1, NAN], clock_reasons=[4, NAN])
    except ExpressionError:
        return
    assert len(found) == 2
