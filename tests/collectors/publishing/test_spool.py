"""The spool: its order, its bound, and what it keeps through kill -9, damage and a disk that is full."""

import json
import resource
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from collectors.publishing import spool as spool_module
from collectors.publishing.spool import Spool, monotonic_ms
from schemas.errors import UserError
from schemas.events import Boot, Samples, Xid
from schemas.wire import decode_record
from tests.support.services import wait_for

MIB = 1 << 20
PATH = Path("state/test.spool")
# Adds pairs until it is killed, and prints each number once it is safe.
WRITER = """
import pathlib, signal, sys
from collectors.publishing.spool import Spool
from schemas.events import Boot
spool = Spool(pathlib.Path(sys.argv[1]), 64 << 20, "boot-1")
for number in range(int(sys.argv[2])):
    with spool.together():
        spool.add(Boot("n", f"{number}a"))
        spool.add(Boot("n", f"{number}b"))
        spool.remember("place", number)
    print(number, flush=True)
signal.pause()
"""


def opened(max_bytes=MIB, boot_id="boot-1", path=PATH):
    return closing(Spool(path, max_bytes, boot_id))


def sample(number):
    """About as large as a real one of 8 GPUs."""
    return Samples("n", number + 1, ("g" * 2100,), ("utilization_pct",), [50])


def xid(number):
    return Xid("n", "xid", number, "0000:1a:00", "x" * 300)


def drain(spool):
    messages = []
    while not spool.is_empty:
        batch = spool.peek()
        messages += [decode_record(0, message).message for message in batch.messages]
        spool.acknowledge(batch)
    return messages


def events(spool):
    return [message.event for message in drain(spool)]


def bytes_on_disk():
    return sum(file.stat().st_size for file in PATH.parent.iterdir())


@contextmanager
def full_disk():
    """No file of this process can be written, which needs no privileges, unlike a small file system."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_it_drains_in_order_across_restarts_and_repeats_only_what_was_not_acknowledged():
    added = [xid(number) if number % 7 == 0 else sample(number) for number in range(1200)]
    with opened(16 * MIB) as spool:
        for event in added[:1000]:
            spool.add(event)
        spool.acknowledge(taken := spool.peek())
        spool.peek()
    with opened(16 * MIB) as spool:
        for event in added[1000:]:
            spool.add(event)
        messages = drain(spool)
    assert 0 < len(taken.messages) < 500
    assert [message.event for message in messages] == added[len(taken.messages) :]
    assert [message.seq for message in messages] == list(range(len(taken.messages) + 1, 1201))
    assert bytes_on_disk() < 20_000
    with opened() as spool:
        assert spool.is_empty


def test_an_age_is_worked_out_anew_and_needs_the_wall_clock_only_across_a_reboot(monkeypatch):
    def age_ms(spool):
        return json.loads(spool.peek().messages[0])["age_ms"]

    clocks = {"mono_ms": 500_000, "wall_ms": 1_800_000_000_000}
    monkeypatch.setattr(spool_module, "monotonic_ms", lambda: clocks["mono_ms"])
    monkeypatch.setattr(time, "time_ns", lambda: clocks["wall_ms"] * 10**6)
    with opened() as spool:
        spool.add(sample(0), 499_000)
        assert age_ms(spool) == 1_000
        clocks.update(mono_ms=560_000, wall_ms=5)
        assert age_ms(spool) == 61_000
    clocks.update(mono_ms=20_000, wall_ms=1_800_000_300_000)
    with opened(boot_id="boot-2") as spool:
        assert age_ms(spool) == 301_000


@pytest.mark.parametrize("path", [PATH, None], ids=["disk", "memory"])
def test_a_full_spool_sheds_the_oldest_samples_before_any_snapshot_or_xid(path):
    added = [
        xid(number) if number % 50 == 0 else Boot("n", str(number)) if number % 50 == 1 else sample(number)
        for number in range(3000)
    ]
    with opened(path=path) as spool:
        for event in added:
            spool.add(event)
            # The write-ahead log comes on top.
            assert not path or bytes_on_disk() < 2 * MIB
        kept = events(spool)
    shed = [event for event in added if isinstance(event, Samples)][: spool.shed]
    numbers = {event.interval_ms for event in shed}
    assert kept == [event for event in added if getattr(event, "interval_ms", None) not in numbers]
    assert 0.7 * MIB < 2200 * sum(isinstance(event, Samples) for event in kept) < 1.05 * MIB


def test_a_spool_full_of_xids_is_bounded_too():
    with opened(100_000) as spool:
        for number in range(1000):
            spool.add(xid(number))
        spool.add(sample(0))
        assert events(spool) == [xid(number) for number in range(spool.shed - 1, 1000)]
        assert 700 < spool.shed < 900


def test_shedding_while_a_batch_is_in_flight_loses_nothing_newer():
    with opened(100_000) as spool:
        spool.add(sample(0))
        in_flight = spool.peek()
        for number in range(1, 100):
            spool.add(sample(number))
        spool.acknowledge(in_flight)
        assert events(spool) == [sample(number) for number in range(spool.shed, 100)]


# A record is torn by hand only while the write-ahead log is short, and so holds the only copy of it.
@pytest.mark.parametrize(("pairs", "torn_bytes"), [(100_000, 0), (20, 1), (20, 700)])
def test_kill_9_loses_nothing_and_a_torn_last_record_only_itself(pairs, torn_bytes):
    writer = subprocess.Popen([sys.executable, "-c", WRITER, PATH, str(pairs)], stdout=subprocess.PIPE)
    with writer.stdout:
        confirmed = [int(writer.stdout.readline()) for _ in range(20)]
        writer.kill()
        writer.wait()
        confirmed += map(int, writer.stdout)
    with Path(f"{PATH}-wal").open("r+b") as log:
        log.truncate(log.seek(0, 2) - torn_bytes)

    with opened(64 * MIB) as spool:
        place = spool.recall("place", int)
        assert place >= confirmed[-1] - bool(torn_bytes)
        assert events(spool) == [Boot("n", f"{number}{half}") for number in range(place + 1) for half in "ab"]


@pytest.mark.parametrize("start", [0, 100_000], ids=["header", "middle"])
def test_a_damaged_spool_is_set_aside_and_holds_nothing_up(start, caplog):
    with opened() as spool:
        for number in range(100):
            spool.add(sample(number))
    with PATH.open("r+b") as file:
        file.seek(start)
        file.write(b"\xa5" * 30_000)

    with opened() as spool:
        drain(spool)
        spool.add(xid(79))
    with opened() as spool:
        assert events(spool) == [xid(79)]
    assert "damaged" in caplog.text
    assert Path(f"{PATH}.damaged").exists()


def test_two_collectors_never_share_a_spool():
    with opened(), pytest.raises(UserError, match="another collector is using"):
        Spool(PATH, MIB, "boot-1")


def test_with_a_full_disk_events_still_flow_in_order_and_return_to_it_later():
    with opened() as spool:
        spool.add(sample(0))
        with full_disk():
            spool.add(xid(1))
            assert events(spool) == [sample(0), xid(1)]
            with spool.together():
                spool.add(xid(2))
                spool.remember("place", 2)
        assert spool.problem.kind == "spool_unwritable"
        wait_for(lambda: spool.remember("place", 2) or not spool.problem, "the disk")
    with opened() as spool:
        assert (events(spool), spool.recall("place", int)) == ([xid(2)], 2)


def test_memory_is_bounded_while_the_disk_is_full():
    with opened(256 * MIB) as spool, full_disk():
        spool.add(xid(79))
        for number in range(5000):
            spool.add(sample(number), monotonic_ms())
        assert events(spool) == [xid(79), *map(sample, range(spool.shed, 5000))]
    assert 1000 < spool.shed < 1500


def test_with_nowhere_to_write_it_says_so_and_works_in_memory(write):
    with opened(path=write("", "a-file") / "test.spool") as spool:
        spool.add(xid(79))
        spool.remember("place", 1)
        assert (events(spool), spool.recall("place", int)) == ([xid(79)], 1)
    assert "events wait in memory; see --state-dir" in spool.problem.detail
