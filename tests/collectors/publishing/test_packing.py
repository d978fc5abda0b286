"""Samples are packed on their way to Kafka, and the pipeline makes the same of them as of JSON."""

import json
from collections import Counter
from math import inf, nan

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from collectors import host
from collectors.publishing.packing import pack_samples
from schemas.events import (
    Bindings,
    Message,
    Port,
    Process,
    Record,
    RecordingEnded,
    Samples,
    Slice,
    Xid,
    as_version_1,
)
from schemas.wire import UndecodableError, decode_record, encode_message
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun

START_MS = 1_800_000_000_000
UUIDS = "GPU-3ad9141c-0fdb-611e-1000-63233bfad7dd", "GPU-a315d334-0084-4f1c-d68a-96a6016e7a5f"
METRICS = "utilization_pct", "power_w", "ecc_corrected"
PORT = Port("mlx5_0/1", "InfiniBand", "active", 400, {"link_downed": 2, "sent_bytes": 2**60})
# Written by the first release that packs, so every later one must read it.
STORED = bytes.fromhex(
    "029fa372756e0200cd4e20a26e31cd2710cd753092cd271000c4203ad9141c0fdb611e100063233bfad7dda315d33400844f"
    "1cd68a96a6016e7a5fc403000f25c460000000000000f03f0000000000000040000000000000f87f000000000000f87f0000"
    "000000c872400000000000c8724000000000008051400000000000805140c0ffffffffffdf42c0ffffffffffdf4200000000"
    "000000000000000000000000909096c0c0c0c0c0cb40000000000000009195a86d6c78355f302f31aa496e66696e6942616e"
    "64a6616374697665cb40790000000000009dc0c002c0c0c0c0c0c0cf1000000000000000c0c0c0"
)


def samples(pct=50, **more):
    return replace(Samples("n1", 10_000, UUIDS, METRICS, [pct, 300.5, 2**47 - 1, None, 70, 0]), **more)


def request(*events, first_seq=1):
    """Ten seconds apart, by their ages and by a monotonic clock that goes with their numbers."""
    ages_ms = range(10_000 * len(events) - 10_000, -1, -10_000)
    return [
        encode_message(Message(1, "run", seq, age_ms, event, 10_000 * seq))
        for seq, (age_ms, event) in enumerate(zip(ages_ms, events, strict=True), first_seq)
    ]


def unpacked(values):
    return [each.message for value in values for each in as_version_1(decode_record(0, value))]


@pytest.mark.parametrize(
    "event",
    [
        samples(),
        samples(gpus=("0", "GPU-3AD9141C-0fdb-611e-1000-63233bfad7dd")),
        samples(metrics=("utilization_pct", "a_later_metric", "ünit")),
        samples(host={"cpu_busy_pct": 3.5}, processes=(Process(UUIDS[0], 7, "python", 900),)),
        samples(host={"a_later_figure": 1}),
        Samples("n1", 10_000, (), (), []),
    ],
)
def test_a_windows_readings_become_one_record_and_come_back_whole(event):
    sent = request(event, event, replace(event, ports=(PORT, replace(PORT, counters={"later": 1}))))
    assert len(packed := pack_samples(sent, 30)) == 1
    assert unpacked(packed) == unpacked(sent)


def test_a_record_of_the_first_release_that_packs_is_still_read():
    sent = request(
        samples(1, host={"io_pressure_pct": 2}), samples(2, host={"io_pressure_pct": 2}, ports=(PORT,))
    )
    assert unpacked([STORED]) == unpacked(sent)


def test_no_counter_that_a_collector_reads_is_spelt_out():
    names = *host._COUNTER_BITS, *host._DATA_COUNTERS.values(), *host._HARDWARE_COUNTERS
    [packed] = pack_samples(request(samples(ports=(replace(PORT, counters=dict.fromkeys(names, 1)),))), 30)
    assert [name for name in names if name.encode() in packed] == []


def test_fractions_are_rounded_to_a_128th_but_never_to_zero():
    [message] = unpacked(pack_samples(request(samples(values=[1e-6, 683.79, 5, None, 0, 1e300])), 30))
    assert message.event.values == [1e-6, 683.7890625, 5, None, 0, 1e300]


@pytest.mark.parametrize(
    "other",
    [
        Xid("n1", "xid", 79, "0000:1a:00"),
        samples(node="n2"),
        samples(gpus=UUIDS[::-1]),
        samples(slices=(Slice(UUIDS[0], 1, 0.5),)),
    ],
)
def test_what_differs_is_not_joined_and_keeps_its_place(other):
    sent = request(samples(1), other, samples(3))
    assert len(packed := pack_samples(sent, 30)) == 3
    assert unpacked(packed) == unpacked(sent)


def test_faults_stay_json_and_so_does_what_the_worker_would_refuse():
    [xid], refused = request(Xid("n1", "xid", 79, "0000:1a:00")), request(samples(node=""))[0]
    assert pack_samples([xid, refused], 30) == [xid, refused]
    assert json.loads(xid)["event"]["code"] == 79


def test_a_draining_spool_is_packed_a_batch_at_a_time():
    assert len(pack_samples(request(*[samples()] * 9), 30)) == 3


def test_a_later_version_is_named():
    with pytest.raises(UndecodableError, match="packed version 3, and this worker reads version 2"):
        decode_record(0, b"\3" + STORED[1:])


@pytest.mark.parametrize(
    "extra",
    [
        {"slices": (Slice(UUIDS[0], 1, nan),)},
        {"slices": (Slice(UUIDS[0], 1, 0.5, metrics={"memory_used_mib": -inf}),)},
        {"ports": (replace(PORT, rate_gbit_s=inf),)},
    ],
)
def test_a_number_that_would_spoil_the_whole_snapshot_is_refused(extra):
    [value] = request(samples(**extra).as_block())
    with pytest.raises(UndecodableError, match="isn't finite"):
        decode_record(0, value)


def booked(*requests):
    """Each request is its time, in seconds from the start, and its values."""
    records = [decode_record(START_MS + 1000 * at_s, value) for at_s, values in requests for value in values]
    end = Record(records[-1].time_ms, Message(1, "run", 10**6, 0, RecordingEnded()))
    run = MemoryRun("lab", DetectionSettings()).run([*records, end])
    return sorted(run.slices()), run.pipeline.dropped


@pytest.mark.parametrize("first_s", [275, 280, 285, 295, 300, 305])
@pytest.mark.parametrize("silent_s", [0, 700])
def test_the_ledger_is_the_same_wherever_a_block_lies_among_windows_and_slices(first_s, silent_s):
    lost_one = samples(90, gpus=UUIDS[:1], values=[90, 300, 0])
    sent = [
        (first_s - 30 - silent_s, request(Bindings("n1", ()), samples(0), samples(50))),
        (first_s, request(samples(0), samples(80), samples(1), first_seq=4 + silent_s // 10)),
        (first_s + 30, request(lost_one, lost_one, lost_one, first_seq=7 + silent_s // 10)),
    ]
    packed = [(at_s, pack_samples(values, 30)) for at_s, values in sent]
    assert booked(*packed)[0] == booked(*sent)[0]
    assert sum(each.gpu_ms for each in booked(*packed)[0]) == 2 * 1000 * (70 + silent_s)


def test_readings_that_are_sent_again_with_later_ones_count_once():
    first, again = request(samples(), samples()), request(samples(), samples(), samples(0))
    twice = booked(
        (11, pack_samples(first, 30)), (21, pack_samples(again, 30)), (21, pack_samples(again, 30))
    )
    assert twice == (booked((21, again))[0], Counter(repeated=1))


@settings(max_examples=300, deadline=None)
@given(st.integers(0, len(STORED) - 1), st.binary(max_size=9), st.integers(0, 9))
def test_a_damaged_record_is_refused_or_taken_and_never_crashes_the_worker(at, new, cut):
    try:
        record = decode_record(START_MS, STORED[:at] + new + STORED[at + cut :])
    except UndecodableError:
        return
    slices, _ = booked((0, [encode_message(record.message)]))
    assert all(each.gpu_ms >= 0 for each in slices)
