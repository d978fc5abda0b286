"""Daily peaks from the pipeline, and the requests that they justify."""

import numpy as np
import pytest
from msgspec.structs import replace

from detectors.baselines.table import Baselines
from schemas.events import Binding, Bindings
from schemas.store import DayPeaks
from tests.support.scenarios import H100, IDLE, Scenario, judge
from warpvane.finance.capacity.mig import profiles_of
from warpvane.finance.capacity.sizing import size

DAY_S, GIB = 86_400, 1024
LIGHT = DayPeaks(0, DAY_S, DAY_S, DAY_S, 6 * GIB, 81_559, 20, 10, 1, 1, False)


def peaks_of(scenario):
    rows = judge(scenario).pipeline.baselines.rows()
    assert Baselines(rows).rows() == rows
    return {row.workload: row.peaks for row in rows if row.peaks}


def light(minutes=240, gpus=1):
    return Scenario(minutes, gpus, every_s=30).set(utilization_pct=15, memory_used_mib=6_000)


def test_one_sample_sets_the_memory_peak_and_a_warm_up_does_not_set_the_load():
    scenario = light().set(0, 2, utilization_pct=100).set(90, 90.5, memory_used_mib=30_000)
    (day,) = peaks_of(scenario.set(100, 110, utilization_pct=41))["ml/train"]
    assert (day.memory_mib, day.card_mib, day.utilization_pct, day.load_pct) == (30_000, 81_559, 42, 42)
    assert day.gpu_s == day.run_s == pytest.approx(240 * 60, abs=60)


def test_the_load_is_that_of_the_busiest_replica_by_sm_or_dram_activity():
    scenario = light(20, 4).set(sm_activity_pct=5, dram_activity_pct=3).set(gpus=[3], dram_activity_pct=27)
    for gpu in range(4):
        scenario.held_by(f"serve-{gpu}", gpus=[gpu])
    (day,) = peaks_of(scenario)["ml/serve"]
    assert (day.gpus, day.utilization_pct, day.load_pct) == (1, 16, 28)


def test_a_gpu_is_in_use_if_it_works_or_holds_memory_and_a_blind_one_leaves_its_run_unseen():
    scenario = light(30, 4).set(gpus=[1, 2, 3], **IDLE).set(gpus=[2, 3], memory_used_mib=500)
    (day,) = peaks_of(scenario.set(20, gpus=[3], utilization_pct=np.nan))["ml/train"]
    assert (day.gpus, day.used_gpus) == (4, 2)
    assert day.gpu_s == 4 * day.run_s == pytest.approx(4 * 20 * 60, abs=240)


@pytest.mark.parametrize(("sharers", "divided"), [(["a"], {"ml/a": True}), (["a", "b"], {})])
def test_part_of_a_gpu_is_marked_and_a_shared_one_teaches_nobody(sharers, divided):
    parts = tuple(Binding(name, ("GPU-n1-0",), name, "ml", shares=(3 / 7,)) for name in sharers)
    scenario = light(1.9).held_by(None).event(0.1, Bindings("n1", parts))
    assert {name: day.divided for name, (day,) in peaks_of(scenario).items()} == divided


def test_days_are_kept_apart_for_four_weeks():
    scenario = Scenario(30 * 1440, 1, every_s=3600).set(memory_used_mib=lambda m: 1000 + (m + 540) // 1440)
    scenario.reported &= np.isin(scenario.minute % 1440, (0, 60))
    days = peaks_of(scenario)["ml/train"]
    assert [each.memory_mib for each in days] == list(range(1002, 1031))


def sized(model=H100, days=14, once=None, booked_s=None, **usual):
    """`once` is what was different on the third day."""
    own = [replace(LIGHT, day=day, **usual | (once or {} if day == 2 else {})) for day in range(days)]
    found = size(model, own, {each.day: booked_s or each.gpu_s for each in own}, days - 1)
    if isinstance(found, str):
        return found
    return found.request.profile or found.request.gpus, round(found.saved_share, 2)


T4 = {"model": "Tesla T4", "card_mib": 15_360, "memory_mib": 2 * GIB}
EIGHT = {"gpus": 8, "gpu_s": 8 * DAY_S}


@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ({}, ("1g.10gb", 0.86)),
        ({"once": {"memory_mib": 9 * GIB}}, ("1g.20gb", 0.75)),
        ({"once": {"load_pct": 12}}, ("2g.20gb", 0.71)),
        ({"once": {"memory_mib": 18 * GIB}}, ("3g.40gb", 0.5)),
        ({"once": {"load_pct": 42}}, ("4g.40gb", 0.43)),
        ({"once": {"load_pct": 46}}, "fills_its_gpus"),
        ({"memory_mib": 0.9 * 81_559}, "fills_memory"),
        # Its name says 18, and it holds 16.
        ({"model": "NVIDIA H200", "card_mib": 143_771, "memory_mib": 14 * GIB}, ("1g.35gb", 0.75)),
        ({"days": 8}, ("1g.10gb", 0.86)),
        ({"days": 7}, "too_little_history"),
        ({"worked_s": 60}, "too_little_history"),
        ({"worked_s": 0, "once": {"worked_s": DAY_S}}, "too_little_history"),
        ({"worked_s": 0}, "never_worked"),
        ({"once": {"divided": True}}, "divided"),
        ({"booked_s": 1.2 * DAY_S}, "partly_seen"),
        ({"card_mib": 0}, "partly_seen"),
        (EIGHT | {"used_gpus": 8}, "several_gpus"),
        (EIGHT | {"once": {"used_gpus": 2}}, (2, 0.75)),
        ({"once": {"gpus": 2, "used_gpus": 2}}, "several_gpus"),
        (T4, (0.5, 0.5)),
        (T4 | {"utilization_pct": 18}, (0.25, 0.75)),
        (T4 | {"utilization_pct": 100}, "fills_its_gpus"),
    ],
    ids=str,
)
def test_a_suggestion_holds_the_worst_day(case, expected):
    assert sized(**case) == expected


def test_memory_that_is_still_rising_gets_no_slice():
    days = [replace(LIGHT, day=day, memory_mib=3_000 + 150 * day) for day in range(14)]
    assert size(H100, days, dict.fromkeys(range(14), DAY_S), 13) == "memory_rising"


@pytest.mark.parametrize(
    ("model", "card_mib", "names"),
    [
        ("NVIDIA A30", 24_576, "1g.6gb 2g.12gb"),
        ("NVIDIA A100-SXM4-40GB", 40_960, "1g.5gb 1g.10gb 2g.10gb 3g.20gb 4g.20gb"),
        ("nvidia-a100-80gb", 81_920, "1g.10gb 1g.20gb 2g.20gb 3g.40gb 4g.40gb"),
        ("NVIDIA H100 NVL", 95_830, "1g.12gb 1g.24gb 2g.24gb 3g.47gb 4g.47gb"),
        ("NVIDIA GH200 480GB", 97_871, "1g.12gb 1g.24gb 2g.24gb 3g.48gb 4g.48gb"),
        ("NVIDIA-H200", 143_771, "1g.18gb 1g.35gb 2g.35gb 3g.71gb 4g.71gb"),
        ("NVIDIA B200", 183_359, "1g.23gb 1g.45gb 2g.45gb 3g.90gb 4g.90gb"),
        ("NVIDIA GB200", 189_471, "1g.23gb 1g.47gb 2g.47gb 3g.93gb 4g.93gb"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", 97_887, "1g.24gb 2g.48gb"),
        ("NVIDIA RTX A3000", 24_576, ""),
        ("GRID A100-10C", 10_240, ""),
    ],
)
def test_each_card_has_the_profiles_that_nvidia_lists(model, card_mib, names):
    assert " ".join(each.name for each in profiles_of(model, card_mib)) == names
