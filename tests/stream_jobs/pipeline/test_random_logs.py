"""Laws that hold for any log, checked on seeded random ones."""

import shutil
from contextlib import closing
from decimal import Decimal
from itertools import count

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from schemas.clock import HOUR_MS
from schemas.events import (
    Binding,
    Bindings,
    GpuInfo,
    Inventory,
    Message,
    Record,
    RecordingEnded,
    Samples,
    Xid,
)
from schemas.ledger import Charge, add_up
from schemas.wire import encode_message
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner, MemoryRun
from tests.support.database_check import Undisturbed
from tests.support.scenarios import START_MS, pci, troubled_fleet

FLEET = troubled_fleet()
_databases = count()


def test_the_fleet_for_these_laws_has_every_kind_of_incident():
    incidents = MemoryRun("test", DetectionSettings()).run(FLEET).incidents()
    assert {each.kind for each in incidents} == {
        "throttling",
        "memory_leak",
        "idle_holding",
        "imbalance",
        "xid",
        "node_silent",
    }
    assert {each.resolution for each in incidents} == {None, "recovered", "run_ended"}


@pytest.fixture(scope="module")
def undisturbed():
    return Undisturbed("test", FLEET)


@pytest.mark.parametrize(
    "actions",
    [["commit", "news", "checkpoint"], ["commit", "news", "news", "checkpoint", "restart", "crash"]],
)
@settings(max_examples=6)
@given(data=st.data())
def test_batch_cuts_and_restarts_change_nothing(actions, undisturbed, migrated_file, tmp_path, data):
    cuts = data.draw(
        st.dictionaries(st.integers(1, len(FLEET)), st.sampled_from(actions), min_size=5, max_size=16)
    )
    file = shutil.copy(migrated_file, tmp_path / f"{next(_databases)}.db")
    with closing(Database(f"sqlite:///{file}")) as database:
        store = SqlStore(database, Prices(PriceSettings()))
        runner = ClusterRunner("test", store, DetectionSettings())
        while (offset := runner.read_from) < len(FLEET):
            runner.feed(offset, FLEET[offset].time_ms, encode_message(FLEET[offset].message))
            action = cuts.pop(runner.next_offset, None)
            if action and action != "crash":
                runner.commit(checkpoint=action == "checkpoint", changes_only=action == "news")
            if action in ("restart", "crash"):
                runner = ClusterRunner("test", store, DetectionSettings())
        runner.commit()
        undisturbed.assert_stored_in(database)


MODELS = ["NVIDIA H100 80GB HBM3", "NVIDIA L4", "Tesla T4", "Unheard Of 9000"]
STEPS = st.tuples(
    st.sampled_from([0, 1, 999, 10_000, 10_000, 70_001, HOUR_MS - 1, 5 * HOUR_MS]),
    st.integers(0, len(MODELS) - 1),
    st.sampled_from(["sample", "sample", "sample", "bind", "xid", "repeat", "late"]),
    st.integers(0, 2**32),
)


def random_event(action, node, gpus, random):
    if action == "bind":
        runs = random.integers(0, 3, len(gpus))
        own = {run: tuple(gpu for gpu, its in zip(gpus, runs, strict=True) if its == run) for run in (1, 2)}
        return Bindings(node, tuple(Binding(f"run-{run}", ids, f"job-{run}") for run, ids in own.items()))
    if action == "xid":
        return Xid(node, "xid", int(random.choice([13, 79])), pci(0))
    present = tuple(gpu for gpu in gpus if random.random() < 0.8)
    readings = [random.choice([None, 0, 2, 3, 100, -1, 4294967295]) for _ in present]
    return Samples(node, 10_000, present, ("utilization_pct",), readings)


@settings(max_examples=150)
@given(st.lists(STEPS, min_size=10, max_size=60))
def test_the_ledger_adds_up_to_capacity_times_rate(steps):
    gpus = {node: tuple(f"g{index}" for index in range(node + 1)) for node in range(len(MODELS))}
    seqs, now_ms, log, sampled_ms = count(), START_MS, [], {node: [] for node in gpus}
    for node, ids in gpus.items():
        infos = tuple(GpuInfo(id, n, None, MODELS[node], pci(n)) for n, id in enumerate(ids))
        log.append(Record(now_ms, Message(1, "a", next(seqs), 0, Inventory(f"n{node}", infos))))
    for wait_ms, node, action, seed in steps:
        now_ms += wait_ms
        age_ms = seed % 600_000 if action == "late" else 0
        event = random_event(action, f"n{node}", gpus[node], np.random.default_rng(seed))
        log.append(
            log[seed % len(log)]
            if action == "repeat"
            else Record(now_ms, Message(1, "a", next(seqs), age_ms, event))
        )
        if action in ("sample", "late"):
            sampled_ms[node].append(now_ms - age_ms)
    log.append(Record(now_ms, Message(1, "a", next(seqs), 0, RecordingEnded())))

    ledger = list(MemoryRun("test", DetectionSettings()).run(log).ledger())

    prices, expected_usd = Prices(PriceSettings()), Decimal(0)
    for node, times_ms in sampled_ms.items():
        first_ms, last_ms = (times_ms[0], max(times_ms)) if times_ms else (0, 0)
        own = [delta for delta in ledger if delta.account.model == MODELS[node]]
        for hour_ms in range(START_MS - HOUR_MS, now_ms + HOUR_MS, HOUR_MS):
            known_ms = max(min(last_ms, hour_ms + HOUR_MS) - max(first_ms, hour_ms), 0)
            assert (
                sum(delta.gpu_ms for delta in own if delta.hour_ms == hour_ms) == len(gpus[node]) * known_ms
            )
        expected_usd += (
            len(gpus[node]) * (last_ms - first_ms) * prices.rate(MODELS[node]).usd_per_hour / HOUR_MS
        )
    cost = add_up(Charge(delta.state, delta.gpu_ms, prices.rate(delta.account.model)) for delta in ledger)
    # Each of the five states is rounded to a millionth of a dollar.
    assert abs(cost.total_usd - expected_usd) <= Decimal("0.0000025")
    assert all(delta.gpu_ms > 0 for delta in ledger)
