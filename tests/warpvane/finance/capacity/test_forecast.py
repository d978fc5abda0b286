"""The forecaster, on demand that is made up hour by hour."""

from datetime import UTC, timedelta

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.capacity.__main__ import Score, score
from benchmarks.capacity.demand import SHAPES, simulate
from tests.support.demand import NEW_YORK, START, WEEK, history, noisy, office
from warpvane.finance.capacity.idle import idle_spans
from warpvane.finance.capacity.outlook import look_ahead


def likely(outlook):
    return np.array([hour.gpus.likely for hour in outlook.hours])


def test_it_beats_last_week_and_its_interval_holds_about_as_often_as_it_says():
    scores = [score(simulate(shape, seed, (4, 8), 2 * WEEK)) for shape in SHAPES for seed in (500, 501, 502)]
    mean = Score(*np.mean(scores, axis=(0, 2)))
    assert mean.error < 0.9 * mean.last_week_error
    assert 0.7 < mean.held < 0.9


@pytest.mark.parametrize("weeks", [4, 6], ids=["ahead", "behind"])
def test_office_hours_keep_to_the_local_clock_across_daylight_saving(weeks):
    demand = office((weeks + 2) * WEEK, NEW_YORK)
    past = history(noisy(demand[: weeks * WEEK]))
    assert likely(look_ahead(past, NEW_YORK, 14)) == pytest.approx(demand[weeks * WEEK :], abs=5)
    spans = [(span.day, span.from_hour, span.until_hour) for span in idle_spans(past, NEW_YORK)]
    nights = [(day, *hours) for day in ("Mon", "Tue", "Wed", "Thu", "Fri") for hours in ((0, 9), (18, 24))]
    assert spans == [*nights, ("Sat", 0, 24), ("Sun", 0, 24)]


def test_one_busy_weekend_in_four_leaves_it_usually_idle_and_two_do_not():
    demand = office(4 * WEEK)
    for week, days in enumerate([{"Sat", "Sun"}, set()]):
        demand[week * WEEK + 120 : (week + 1) * WEEK] = 90
        assert {span.day for span in idle_spans(history(demand), UTC)} & {"Sat", "Sun"} == days


def test_growth_runs_out_when_its_peaks_reach_the_pool():
    demand = office(16 * WEEK) * 1.04 ** (np.arange(16 * WEEK) / WEEK)
    outlook = look_ahead(history(noisy(demand[: 8 * WEEK], 0.01)), UTC, 56)
    truth = START + timedelta(hours=int(np.argmax(demand >= 95)))
    assert outlook.verdict == "runs_out"
    assert abs(outlook.run_out.likely_at - truth) < timedelta(days=7)
    assert outlook.run_out.earliest_at <= truth
    assert outlook.needed_gpus > demand.max()


def test_a_step_is_the_new_level_and_neither_growth_nor_a_passing_burst():
    demand = noisy(office(8 * WEEK) + 25 * (np.arange(8 * WEEK) > 6.5 * WEEK))
    outlook = look_ahead(history(demand, 130), UTC, 28)
    assert outlook.verdict == "enough"
    assert likely(outlook)[-WEEK:] == pytest.approx(office(WEEK) + 25, rel=0.12)


def test_a_holiday_last_week_is_not_expected_again():
    demand = office(6 * WEEK)
    demand[5 * WEEK + 72 :] = 20
    assert likely(look_ahead(history(noisy(demand)), UTC, 7)) == pytest.approx(office(WEEK), rel=0.15)


def test_a_pool_that_is_empty_but_for_one_job_a_week():
    demand = 8.0 * (np.arange(4 * WEEK) % WEEK // 6 == 20)
    assert likely(look_ahead(history(demand, 16), UTC, 7)) == pytest.approx(demand[:WEEK], abs=0.5)


def test_a_full_pool_says_so_until_it_is_added_to():
    demand = np.minimum(noisy(office(4 * WEEK)), 50)
    full = look_ahead(history(demand, 50), UTC, 28)
    assert (full.verdict, full.last_week_full_hours) == ("full", 45)
    grown = look_ahead(history(demand, np.where(np.arange(4 * WEEK) < 4 * WEEK - 3, 50, 100)), UTC, 28)
    assert (grown.verdict, grown.gpus, grown.last_week_full_hours) == ("enough", 100, 45)


def test_broken_gpus_are_no_capacity():
    outlook = look_ahead(history(office(3 * WEEK), 70, unavailable=8), UTC, 28)
    assert (outlook.verdict, outlook.gpus) == ("full", 62)


def test_an_autoscaled_pool_runs_out_only_at_its_maximum():
    demand = noisy(office(4 * WEEK))
    scaled = history(demand, np.ceil(demand / 4) * 4)
    outlook = look_ahead(scaled, UTC, 28)
    assert (outlook.verdict, outlook.run_out, outlook.last_week_full_hours) == ("autoscaled", None, 0)
    assert [look_ahead(scaled, UTC, 28, most).verdict for most in (60, 120)] == ["full", "enough"]


def test_a_full_pool_that_loses_spot_nodes_is_not_autoscaled():
    size = 64.0 - 8 * (np.arange(3 * WEEK) % 40 < 2)
    assert look_ahead(history(size, size), UTC, 28).verdict == "full"


def test_too_little_history_says_how_much_more_it_takes():
    demand = office(2 * WEEK)
    outlook = look_ahead(history(demand), UTC, 91)
    assert (outlook.weeks[-1].ends_at - outlook.as_of).days == 28
    demand[100:130] = np.nan
    outlook = look_ahead(history(demand), UTC, 28)
    assert (outlook.verdict, outlook.lacking_hours, outlook.weeks) == ("too_little_history", 30, ())
    assert look_ahead(history([*office(3 * WEEK), *[np.nan] * WEEK]), UTC, 28).verdict == "unmeasured"


@given(
    st.lists(
        st.tuples(st.sampled_from([np.nan, 0, 0, 1e-4, 1 / 7, 8, 200_000]), st.integers(1, 500)), max_size=8
    ),
    st.sampled_from([0, 1, 8]),
    st.sampled_from([1, 2, 5, 24]),
    st.integers(1, 91),
)
def test_any_history_gives_ordered_figures_that_are_not_negative(stretches, last, every, horizon_days):
    demand = np.concatenate([*(np.full(hours, gpus) for gpus, hours in stretches), np.full(700, last)])[
        -2016:
    ]
    demand = np.where(np.arange(len(demand)) % every == 1, np.nan, demand)
    outlook = look_ahead(history(demand, 200_000), NEW_YORK, horizon_days)
    assert outlook.hours
    assert all(0 <= hour.gpus.low <= hour.gpus.likely <= hour.gpus.high < 1e8 for hour in outlook.hours)
