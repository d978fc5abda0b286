"""Laws that every detector keeps, checked on one fleet that has every kind of incident."""

from collections import Counter
from random import Random

import numpy as np
import pytest
from msgspec.structs import replace

from detectors import registry
from detectors.registry import KINDS
from detectors.rules.settings import Rule
from schemas.clock import to_ms
from schemas.cluster import ClusterNode, ClusterState, Pod
from schemas.events import Binding, Bindings, LoggedFault, Samples, Xid
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import IDLE, WAITING, Scenario, at_minute, pci, records

MINUTES, BLIND_FROM = 150, 135
# These are judged on Xids, runs and pods coming and going, or are themselves about data that is missing.
NOT_FROM_READINGS = {"xid", "logged_fault", "repeat_offender", "crash_loop", "node_silent", "queue_stalled"}

_RULE = Rule(
    name="warm", when="memory_temperature_c > max(baseline(memory_temperature_c), peers(temperature_c)) + 10"
)
SETTINGS = DetectionSettings(rules=(_RULE,))


def every_trouble():
    """Each fault is still there at `BLIND_FROM`, and none has begun by minute 60."""

    def node(name, gpus=4):
        return Scenario(MINUTES, gpus, 60, seed=len(name), node=name).held_by(f"{name}-1")

    def rerun(scenario, starts):
        scenario.held_by(None)
        for number, start in enumerate(starts):
            scenario.held_by(None, start - 1).held_by(f"{scenario.node}-{number}", start)
        return scenario

    left = node("left", 2).held_by(None, 100).set(100, **IDLE)
    left.left_mib = np.array([0, 30_000])
    offender = rerun(node("offender", 2), [1]).held_by("a-1", 61).held_by("b-1", 80).held_by("c-1", 100)
    listed = ClusterNode(name="unlisted", state="ready", advertised={"nvidia.com/gpu": 1})
    names = dict.fromkeys(("name", "uid", "workload", "run"), "big")
    stuck = Pod(**names, state="waiting", requests={"nvidia.com/gpu": 8}, created_ms=at_minute(70))
    unlisted = node("unlisted", 2)
    for minute in range(70, MINUTES, 5):
        unlisted.event(minute, ClusterState(0, 1, (listed, stuck)))
    return [
        node("ecc").set(ecc_uncorrected=0).set(70, gpus=[1], ecc_uncorrected=1),
        node("manager", 2).event(70, LoggedFault("manager", "fabric_manager_down")),
        node("link").set(nvlinks_up=18).set(70, gpus=[2], nvlinks_up=12),
        node("fabric").set(fabric_state=3).set(70, fabric_state=2),
        node("recovery").set(recovery_action=0).set(70, gpus=[1], recovery_action=1),
        node("lost").without_row(70, MINUTES + 1, [3]),
        node("silent").silent(70, MINUTES + 1),
        unlisted,
        node("warm").set(memory_temperature_c=70).set(70, gpus=[1], memory_temperature_c=84),
        node("hot").set(70, gpus=[0], temperature_c=89),
        node("slow").set(90, gpus=[1], sm_clock_mhz=1400, power_w=450),
        offender.xid(65, 31, 1).xid(85, 31, 1).xid(105, 31, 1),
        node("idle", 2).set(70, **IDLE),
        node("low", 1).set(61, sm_activity_pct=5),
        node("leak").set(61, gpus=[2], memory_used_mib=lambda m: 46_000 + 200 * (m - 61)),
        node("spike").set(120, gpus=[3], memory_used_mib=79_000),
        left,
        node("hang").set(100, **WAITING).set(100, gpus=[1], **IDLE),
        node("straggler").set(100, gpus=[0], utilization_pct=50),
        node("shift", 2).set(80, utilization_pct=50),
        rerun(node("outlier", 2), [3, 13, 23, 33, 43, 53]),
        rerun(node("loop", 2).set(61, **IDLE), [1, *range(100, MINUTES, 4)]),
        node("shared", 2).set(gpus=[1], **IDLE, memory_used_mib=0).set(0, 70, [0], utilization_pct=60),
    ]


def rewritten(log, change):
    return [
        each._replace(message=replace(each.message, event=change(each.time_ms, each.message.event)))
        for each in log
    ]


def with_sharers(_, event):
    if isinstance(event, Bindings) and event.node == "shared":
        return replace(
            event, bindings=tuple(Binding(run, ("GPU-shared-0",), run, shares=(0.5,)) for run in "xy")
        )
    return event


def judged(log):
    return MemoryRun("test", SETTINGS).run(log).incidents()


@pytest.fixture(scope="module")
def log():
    return rewritten(records(*every_trouble()), with_sharers)


@pytest.fixture(scope="module")
def incidents(log):
    return judged(log)


def test_the_fleet_has_every_kind_and_each_explains_itself(incidents):
    assert sorted({each.kind for each in incidents}) == list(KINDS)
    for each in incidents:
        assert all((each.summary.endswith("."), each.action, each.reference, each.settings)), each.kind
        assert each.evidence or each.xids or each.kind == "logged_fault", each.kind
        assert " nan" not in each.summary


def blind(log, from_minute, metrics=None):
    def change(time_ms, event):
        if not isinstance(event, Samples) or time_ms < at_minute(from_minute):
            return event
        names = event.metrics * len(event.gpus)
        values = [
            None if name in (metrics or names) else each
            for name, each in zip(names, event.values, strict=True)
        ]
        return replace(event, values=values)

    return rewritten(log, change)


def test_missing_data_never_opens(log):
    opened = [each.kind for each in judged(blind(log, 60)) if to_ms(each.opened_at) > at_minute(61)]
    assert set(opened) <= NOT_FROM_READINGS


@pytest.mark.parametrize(
    "metrics",
    [
        None,
        ["utilization_pct"],
        ["power_w", "sm_clock_mhz"],
        ["memory_used_mib", "temperature_c", "nvlinks_up", "ecc_uncorrected"],
    ],
    ids=str,
)
def test_missing_data_never_clears(log, incidents, metrics):
    still_open = {
        each.id: each.kind
        for each in incidents
        if to_ms(each.opened_at) < at_minute(BLIND_FROM) and not each.resolved_at
    }
    assert set(KINDS) - set(still_open.values()) <= {"xid"}
    after = judged(blind(log, BLIND_FROM, metrics))
    assert [each.kind for each in after if each.id in still_open and each.resolved_at] == []


def test_a_restart_changes_nothing(log, incidents):
    pipeline, latest = Pipeline("test", SETTINGS), {}
    for number, record in enumerate(log):
        pipeline.feed(record)
        if number % 211 == 0:
            saved, rows = pipeline.save(), pipeline.baselines.rows()
            latest |= pipeline.take_output().incidents
            pipeline = Pipeline("test", SETTINGS, baselines=rows)
            assert pipeline.restore(saved) == []
    latest |= pipeline.take_output().incidents
    assert latest == {each.id: each for each in incidents}


@pytest.mark.parametrize("seed", ["reversed", 1])
def test_the_order_of_detectors_changes_nothing(log, monkeypatch, seed):
    def result():
        pipeline = Pipeline("test", SETTINGS)
        for record in log:
            pipeline.feed(record)
        return pipeline.take_output().changes, pipeline.baselines.rows()

    expected = result()
    for name in ("DETECTORS", "STAGES"):
        parts = getattr(registry, name)
        monkeypatch.setattr(
            registry, name, parts[::-1] if seed == "reversed" else Random(seed).sample(parts, len(parts))
        )
    assert result() == expected


def test_a_restart_changes_no_baseline_that_has_yet_to_learn_anything():
    """The run begins just before baselines are swept, and its first window is judged after that."""
    late = Scenario(7, 2).held_by(None).held_by("unnamed", 5)
    steady, restarted = (Pipeline("test", SETTINGS) for _ in range(2))
    for record in records(late):
        steady.feed(record)
        restarted.feed(record)
        saved, rows = restarted.save(), restarted.baselines.rows()
        assert rows == steady.baselines.rows()
        restarted = Pipeline("test", SETTINGS, baselines=rows)
        assert restarted.restore(saved) == []
    assert rows


def test_with_no_snapshot_open_incidents_keep_their_ids_and_nobody_is_paged_twice(log):
    cut = next(number for number, record in enumerate(log) if record.time_ms >= at_minute(115))
    before = MemoryRun("test", SETTINGS).run(log[:cut])
    still_open = [each for each in before.incidents() if not each.resolved_at]
    after = MemoryRun("test", SETTINGS, before.pipeline.baselines.rows())
    after.pipeline.resume(still_open, ())
    troubles = {(each.kind, each.subject): each.id for each in still_open}
    for each in after.run(log[cut:]).incidents():
        assert troubles.get((each.kind, each.subject), each.id) == each.id
        assert (
            each.id not in troubles.values() or each.kind == "xid" or each.resolution in (None, "run_ended")
        ), each.kind


def test_reordering_gpus_changes_only_who_is_blamed(log, incidents):
    sizes = {each.node: each.shape[1] for each in every_trouble()}

    def mirror(_, event):
        """Each GPU takes the place of the one at the node's other end."""
        if not isinstance(event, Samples | Bindings | Xid):
            return event
        last = sizes[event.node] - 1
        if isinstance(event, Xid):
            return replace(event, pci=pci(last - 1))
        names = {f"GPU-{event.node}-{n}": f"GPU-{event.node}-{last - n}" for n in range(last + 1)}
        if isinstance(event, Samples):
            return replace(event, gpus=tuple(map(names.get, event.gpus)))
        return replace(
            event, bindings=tuple(replace(b, gpus=tuple(map(names.get, b.gpus))) for b in event.bindings)
        )

    def told(found, mirrored):
        return Counter(
            (
                *(each.kind, each.severity, each.opened_at, each.alerted_at, each.resolved_at, each.job),
                frozenset((g.node, sizes[g.node] - 1 - g.index if mirrored else g.index) for g in each.gpus),
                round(sum(each.lost_gpu_hours.values()), 4),
            )
            for each in found
        )

    assert told(judged(rewritten(log, mirror)), True) == told(incidents, False)
