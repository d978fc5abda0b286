"""Following the kernel log. /dev/kmsg is played by a pipe."""

import asyncio
import gzip
import os
import shutil
import time
from contextlib import closing
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import msgspec
import pytest

from collectors.kernel import kmsg, log_file
from collectors.kernel.xids import KernelXids
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from schemas.events import Message
from tests.support.commands import analyze
from tests.support.node import collecting, gpu_uuid
from tests.support.services import wait_for


def xid(code, rest="channel 2"):
    return f"NVRM: Xid (PCI:0000:1b:00): {code}, {rest}"


class Reader:
    """The kernel log's part of a collector, with its spool on disk."""

    def __init__(self, path):
        self.path, self._spool, self.messages = path, None, []
        self.restart()

    def restart(self, boot_id="boot-1"):
        """As after kill -9: nothing is flushed."""
        if self._spool:
            self._spool.close()
        self._spool = Spool(self.path.with_name("spool"), 1 << 24, boot_id)
        settings = CollectSettings(kernel_log=str(self.path), interval_s=0.01)
        self.kernel = KernelXids("gpu-1", settings, boot_id, self._spool, lambda pid: None)

    def poll(self, flush=True):
        asyncio.run(self.kernel.poll())
        if flush:
            self.kernel.flush()
        new = []
        while (batch := self._spool.peek()).messages:
            new += [msgspec.json.decode(each, type=Message) for each in batch.messages]
            self._spool.acknowledge(batch)
        self.messages += new
        return [message.event for message in new]

    def codes(self):
        return [event.code for event in self.poll()]

    def close(self):
        self.kernel.close()
        self._spool.close()


@pytest.fixture
def file(node):
    with closing(Reader(node.kernel_log)) as reader:
        yield reader
    # The pipeline drops a line that isn't past the last one of its epoch.
    places = [(each.event.boot_id, each.event.log_seq) for each in reader.messages]
    for epoch, _ in places:
        seqs = [seq for other, seq in places if other == epoch]
        assert seqs == sorted(set(seqs))


@pytest.fixture
def pipe(tmp_path):
    os.mkfifo(tmp_path / "kmsg")
    with closing(Reader(tmp_path / "kmsg")) as reader, reader.path.open("r+b", buffering=0) as writer:
        reader.write = lambda *lines: writer.write("".join(f"{line}\n" for line in lines).encode())
        yield reader


def record(seq, text, prefix=4, more=""):
    return f"{prefix},{seq},{time.monotonic_ns() // 1000},-{more};{text}"


def test_records_are_read_as_the_kernel_writes_them(pipe):
    pipe.write(
        record(1, f"NVRM: GPU at PCI:0000:1b:00: {gpu_uuid(1)}"),
        record(2, xid(31, r"pid=77, name=caf\xc3\xa9, a; b"), more=",caller=T77"),
        f" DEVICE={xid(99)}",
        record(3, "nvidia-nvswitch0: SXid (PCI:0000:c1:00.0): 12028, Non-fatal, Link 32", prefix=3),
        record(4, xid(48), prefix=12),
        r"4,5,100;NVRM: The NVIDIA GPU 0000:1a:00.0\x0aNVRM: (PCI ID) has\x0aNVRM: fallen off the bus",
    )
    first, *_ = events = pipe.poll()
    assert [(each.kind, each.code, each.pci, each.injected, each.log_seq) for each in events] == [
        ("xid", 31, "0000:1b:00", False, 2),
        ("sxid", 12028, "0000:c1:00", False, 3),
        ("xid", 48, "0000:1b:00", True, 4),
        ("xid", 79, "0000:1a:00", False, 5),
    ]
    assert (first.pid, first.process, first.text, first.uuid) == (77, "café", "a; b", gpu_uuid(1))
    assert pipe.kernel.problem is None


def test_an_old_record_is_dated_by_its_stamp_and_a_live_one_by_its_arrival(pipe, monkeypatch):
    monkeypatch.setattr(kmsg, "since_uptime_ms", lambda uptime_ms: 9_000_000 - uptime_ms)
    for seq in (1, 2):
        pipe.write(f"4,{seq},1800000000,-;{xid(seq)}")
        pipe.poll()
    assert [message.age_ms // 3_600_000 for message in pipe.messages] == [2, 0]


def test_a_restart_skips_what_was_handled_and_a_reboot_starts_afresh(pipe):
    ring = [record(seq, xid(seq)) for seq in (1, 2, 3)]
    pipe.write(*ring[:2])
    assert pipe.codes() == [1, 2]
    pipe.restart()
    pipe.write(*ring)
    assert pipe.codes() == [3]
    pipe.restart("boot-2")
    pipe.write(*ring[:1])
    assert [(each.code, each.boot_id) for each in pipe.poll()] == [(1, "boot-2")]


def test_records_that_were_overwritten_are_counted(pipe, monkeypatch):
    pipe.write(record(1, "usb 1-1: new device"))
    pipe.poll()
    answers = [BrokenPipeError(), f"{record(502, xid(48))}\n".encode(), BlockingIOError()]

    def read(*_):
        if isinstance(answer := answers.pop(0), OSError):
            raise answer
        return answer

    monkeypatch.setattr(kmsg, "os", SimpleNamespace(read=read, close=os.close))
    assert pipe.codes() == [48]
    assert (pipe.kernel.problem.kind, "500 lines" in pipe.kernel.problem.detail) == (
        "kernel_log_overrun",
        True,
    )


def rename(path, to):
    path.rename(to)
    path.touch()


def copytruncate(path, to):
    shutil.copy(path, to)
    os.truncate(path, 0)


@pytest.mark.parametrize("away", [False, True], ids=["running", "stopped"])
@pytest.mark.parametrize("rotate", [rename, copytruncate])
def test_rotations_lose_and_repeat_nothing(node, file, rotate, away):
    node.log(xid(1))
    assert file.codes() == [1]
    for code, suffix in [(2, ".2"), (3, ".1")]:
        node.log(xid(code))
        rotate(file.path, f"{file.path}{suffix}")
        os.utime(f"{file.path}{suffix}", (code, code))
    if away:
        file.restart()
    assert file.codes() == [2, 3]
    node.log(xid(4))
    assert (file.codes(), file.codes(), file.kernel.problem) == ([4], [], None)
    file.restart()
    assert file.codes() == []


def test_a_writer_may_add_to_the_old_file_after_its_rename(node, file):
    file.poll()
    with file.path.open("a") as old:
        rename(file.path, f"{file.path}-20260101")
        file.poll()
        old.write(f"{xid(1)}\n")
    node.log(xid(2))
    assert file.codes() == [1, 2]


def test_a_new_file_that_starts_like_the_old_one_is_read_from_its_start(node, file):
    node.log(xid(1))
    file.poll()
    os.truncate(file.path, 0)
    node.log("Linux version 6.8.0", xid(2), xid(3))
    assert file.codes() == [2, 3]


def test_a_file_that_was_compressed_while_we_were_away_is_reported(node, file):
    file.poll()
    file.path.with_suffix(".log.1.gz").write_bytes(gzip.compress(file.path.read_bytes()))
    file.path.write_text(f"{xid(1)}\n")
    file.restart()
    assert (file.codes(), file.kernel.problem.kind) == ([1], "kernel_log_overrun")


def test_half_a_line_waits_for_its_end_and_old_lines_keep_their_time(node, file):
    node.log(f"{(datetime.now(UTC) - timedelta(hours=5)).isoformat()} gpu-1 kernel: {xid(48)}")
    with file.path.open("a") as log:
        log.write("NVRM: Xid (PCI:0000:1b:00): 7")
    assert file.codes() == [48]
    node.log("9, GPU has fallen off the bus.")
    assert file.codes() == [79]
    assert [round(message.age_ms / 3_600_000) for message in file.messages] == [5, 0]


@pytest.mark.parametrize(
    ("line", "most"),
    [
        (xid(13, "pid=7, name=a, ESR 0x{:x}"), 2),
        (xid(31, "pid={}, name=a, fault"), 52),
        (xid(74, "0x{:x}"), 202),
    ],
    ids=["one process", "a crash loop", "registers that differ"],
)
def test_a_storm_is_folded_and_counted_and_holds_back_no_other_code(node, file, line, most):
    node.log(*(line.format(number + 1) for number in range(20_000)), xid(79))
    *storm, last = file.poll(flush=False)
    assert (sum(each.count for each in storm), last.code) == (20_000, 79)
    assert len(storm) <= most


def test_repeats_that_were_waiting_at_a_crash_are_read_again(node, file):
    node.log(*[xid(13)] * 5)
    assert [each.count for each in file.poll(flush=False)] == [1]
    file.restart()
    assert sum(each.count for each in file.poll()) == 4


def test_a_log_that_is_unreadable_or_goes_away_is_reported_until_it_is_back(node, file, monkeypatch):
    monkeypatch.setattr(log_file, "_MISSING_GRACE_S", -1)
    file.poll()
    file.path.unlink()
    file.poll()
    assert (file.kernel.problem.kind, file.kernel.readable) == ("kernel_log_unreadable", False)
    node.log(xid(48))
    assert wait_for(file.codes, "the log's return") == [48]
    assert file.kernel.problem.kind == "kernel_log_overrun"


@pytest.mark.parametrize("target", [os.devnull, "."])
def test_what_is_no_log_is_never_taken_for_a_quiet_one(tmp_path, target):
    (tmp_path / "kmsg").symlink_to(target)
    with closing(Reader(tmp_path / "kmsg")) as reader:
        reader.poll()
        assert reader.kernel.problem.kind == "kernel_log_unreadable"


def test_the_log_that_reading_would_empty_is_refused():
    with pytest.raises(ValueError, match="use /dev/kmsg"):
        CollectSettings(kernel_log="/proc/kmsg")


def test_kill_9_in_a_storm_loses_and_repeats_nothing(node):
    for turn in range(3):
        with collecting(node):
            node.log(*(xid(13 + number % 3) for number in range(3000)))
            wait_for(
                lambda turn=turn: sum(each.get("count", 1) for each in node.events("xid")) > 3000 * turn,
                "Xids",
            )
    with collecting(node):
        node.log(xid(79))
        wait_for(lambda: node.events("xid")[-1]["code"] == 79, "the last Xid")
    assert sum(each["count"] for each in analyze(node.output)["xids"]) == 9001


def test_an_xid_names_a_job_that_faulted_before_any_sample_saw_it(node):
    node.set(used_mib=0, utilization=0)
    node.process(4021, "sim", cgroup="0::/system.slice/slurmstepd.scope/job_77/step_0")
    with collecting(node):
        node.log(xid(31, "pid=4021, name=sim, MMU fault"))
        wait_for(lambda: node.events("xid"), "the Xid")
    (incident,) = analyze(node.output)["incidents"]
    assert (incident["workload"], incident["gpus"][0]["uuid"]) == ("root/sim", gpu_uuid(1))
