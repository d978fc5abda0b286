"""A recording is read and played a part at a time, and where the parts end changes nothing."""

import random
import tracemalloc
from collections import deque

import msgspec
import pytest

from collectors.recordings import disk_array, text_file, timeline
from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import Recording
from collectors.recordings.tables import events, row_writer
from schemas.clock import to_datetime
from schemas.events import Boot, SampleBlock, Timed, Xid, as_recording, as_version_1
from tests.support.restless import table_lines
from tests.support.scenarios import Scenario, at_minute
from warpvane.reports.analysis import analyze
from warpvane.settings.all import Settings


def _use_parts_of(monkeypatch, rows):
    monkeypatch.setattr(text_file, "_PASSAGE_BYTES", 30 * rows)
    monkeypatch.setattr(row_writer, "_BLOCK_ROWS", 4 * rows)
    monkeypatch.setattr(disk_array, "ROWS_AT_ONCE", rows)
    monkeypatch.setattr(events, "_ROWS_AT_ONCE", 1)
    monkeypatch.setattr(events, "_LEAST_ROWS_AT_ONCE", rows // 2)
    monkeypatch.setattr(timeline, "_SORTED_BYTES", 300 * rows)
    monkeypatch.setattr(timeline, "_PAGE_BYTES", 30 * rows)


def _events(*paths, window_s=None):
    records = Recording(paths, ReadOptions()).records(window_s)
    single = (each for record in records for each in as_version_1(record))
    return [(time_ms - message.age_ms, message.event) for time_ms, message in single]


@pytest.mark.parametrize("seed", range(2))
def test_a_table_gives_the_same_events_in_small_parts_and_in_overlapping_files(write, monkeypatch, seed):
    header, *lines = table_lines(seed, pace=(40, 8, 150)[seed % 3])
    whole = _events(path := write("".join([header, *lines])))
    _use_parts_of(monkeypatch, 7)
    assert _events(path) == whole
    copies = write("".join([header, *lines[:900], *lines[500:]]), "copies.csv")
    assert _events(copies) == whole


def test_blocks_hold_the_same_readings_and_give_the_same_report(write):
    path = write("".join(table_lines(2, count=150)))
    by_node = lambda timed: getattr(timed[1], "node", "")  # noqa: E731
    assert sorted(_events(path, window_s=30), key=by_node) == sorted(_events(path), key=by_node)
    recording = Recording([path], ReadOptions())
    single, in_blocks = (
        analyze(recording, recording.records(each, 10), "c", Settings()) for each in (None, 30)
    )
    assert single[0].incidents
    assert in_blocks == single


def test_a_block_ends_with_its_window_and_before_an_evaluation_or_a_log_line(write):
    times = [f"{to_datetime(at_minute(0) + 5000 * step):%Y-%m-%dT%H:%M:%S}" for step in range(13)]
    table = "timestamp, hostname, index, utilization.gpu\n" + "".join(f"{at}, n1, 0, 50\n" for at in times)
    log = f"{times[9]}+0000 n1 kernel: NVRM: Xid (PCI:0000:10:00): 79, GPU has fallen off the bus.\n"
    played = Recording([write(table), write(log, "kern.log")], ReadOptions()).records(30, 10)
    assert [
        len(event.ages_ms) if type(event) is SampleBlock else "xid"
        for event in (record.message.event for record in played)
        if isinstance(event, SampleBlock | Xid)
    ] == [2, 4, 2, 2, "xid", 2, 1]


def test_events_in_any_order_are_played_by_time_and_then_by_number(monkeypatch):
    _use_parts_of(monkeypatch, 7)
    chance, kept = random.Random(1), timeline.Timeline()
    keys = [(chance.randrange(50), chance.randrange(3), number) for number in range(500)]
    for time_ms, seq, number in keys:
        kept.add(Timed(time_ms, Boot("n1", str(number))), seq)
    kept.flush()
    assert [int(each.event.boot_id) for each in kept.events(None)] == [key[2] for key in sorted(keys)]


def _json_lines(scenario):
    records = as_recording(sorted(scenario.events(), key=lambda each: each.time_ms), "run")
    return "".join(msgspec.json.encode(record._asdict()).decode() + "\n" for record in records)


@pytest.mark.parametrize("text_of", [Scenario.csv, _json_lines])
def test_memory_does_not_grow_with_the_rows(write, monkeypatch, text_of):
    def peak_bytes(minutes):
        path = write(text_of(Scenario(minutes, 4).set(power_w=300)))
        tracemalloc.start()
        try:
            deque(Recording([path], ReadOptions()).records(30), 0)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    _use_parts_of(monkeypatch, 200)
    _, short = map(peak_bytes, (10, 120))
    # The trace is of the whole process, whose other threads and tables now and then add to one peak.
    assert any(peak_bytes(360) < 1.3 * short for _ in range(3))
