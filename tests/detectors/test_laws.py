"""Laws that every detector keeps, checked on one fleet that has every kind of incident."""

from collections import Counter
from random import Random

import pytest
from msgspec.structs import replace

from detectors import registry
from detectors.registry import KINDS
from schemas.clock import to_ms
from schemas.events import Bindings, Progress, Samples, Xid
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.runner import MemoryRun
from tests.support.every_trouble import BLIND_FROM, SETTINGS, every_trouble, rewritten, with_sharers
from tests.support.scenarios import Scenario, at_minute, pci, records

# These go by Xids, runs and pods coming and going, or are themselves about data that is missing.
NOT_FROM_READINGS = {"xid", "logged_fault", "repeat_offender", "crash_loop", "node_silent", "queue_stalled"}


def incidents_in(log):
    return MemoryRun("test", SETTINGS).run(log).incidents()


@pytest.fixture(scope="module")
def log():
    return rewritten(records(*every_trouble()), with_sharers)


@pytest.fixture(scope="module")
def incidents(log):
    return incidents_in(log)


def test_the_fleet_has_every_kind_and_each_explains_itself(incidents):
    assert sorted({each.kind for each in incidents}) == list(KINDS)
    for each in incidents:
        assert all((each.summary.endswith("."), each.action, each.reference, each.settings)), each.kind
        assert each.evidence or each.xids or each.kind == "logged_fault", each.kind
        assert " nan" not in each.summary


def blind(log, from_minute, metrics=None):
    def change(time_ms, event):
        if isinstance(event, Progress) and time_ms >= at_minute(from_minute):
            return Progress(())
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
    opened = [each.kind for each in incidents_in(blind(log, 60)) if to_ms(each.opened_at) > at_minute(61)]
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
    after = incidents_in(blind(log, BLIND_FROM, metrics))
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
    """The run begins just before baselines are swept, and its first window is evaluated after that."""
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

    def outcomes(found, mirrored):
        return Counter(
            (
                *(each.kind, each.severity, each.opened_at, each.alerted_at, each.resolved_at, each.job),
                frozenset((g.node, sizes[g.node] - 1 - g.index if mirrored else g.index) for g in each.gpus),
                round(sum(each.lost_gpu_hours.values()), 4),
            )
            for each in found
        )

    assert outcomes(incidents_in(rewritten(log, mirror)), True) == outcomes(incidents, False)
