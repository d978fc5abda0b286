"""The table reader's fast path gives what its slow path does."""

from collectors.recordings.tables import reader as table
from tests.support.commands import analyze


def test_a_table_reads_the_same_in_blocks_as_line_by_line(write, monkeypatch):
    lines = [
        f"2026/03/02 10:{second // 60:02}:{second % 60:02}.00{gpu}, {gpu}, {(second + gpu) % 101} %, 300 W\n"
        for second in range(600)
        for gpu in range(2)
    ]
    lines[300], lines[601] = lines[300].replace("03/02", "13/45"), lines[601].replace(" W", " MHz")
    lost = ["Unable to determine the device handle for GPU1: Unknown Error\n"] * 200
    path = write("".join(["timestamp, index, utilization.gpu, power.draw\n", *lines[:-176], *lost]))
    in_blocks = analyze(path)
    monkeypatch.setattr(table.TableReader, "_read_plain", lambda *_: False)
    assert analyze(path) == in_blocks
    assert (in_blocks["skipped_lines"], [each["kind"] for each in in_blocks["incidents"]]) == (
        2,
        ["gpu_lost"],
    )
