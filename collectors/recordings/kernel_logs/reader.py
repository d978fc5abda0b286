"""Finds errors in dmesg, syslog, the journal, Fabric Manager's log or a bug report, and folds storms."""

import re
from collections.abc import Container, Iterator
from copy import copy
from dataclasses import dataclass, field

import msgspec

from collectors.kernel.driver_messages import mentions_driver
from collectors.kernel.faults.amdgpu import AMDGPU_LINE
from collectors.kernel.faults.driver import MISMATCH_GOES_ON
from collectors.kernel.faults.fabric_manager import OWN_LINE
from collectors.kernel.faults.line import FaultLine
from collectors.kernel.faults.reader import Logged, LogReader, fold_key, may_matter, message_start
from collectors.recordings.kernel_logs.timestamps import Stamp, StampReader
from collectors.recordings.text_file import TextFile
from schemas.clock import MAX_TIME_MS, MINUTE_MS
from schemas.text import clean_name

MAX_ENTRIES = 2_000_000

_FOLD_MS = MINUTE_MS
_MISMATCH_CHARS = 1000
_REPEATED = re.compile(r"message repeated (\d{1,9}) times: \[")
_OWN_LINE = re.compile(r"(?:^|\] |kernel: |;)NVRM: ")
_TORN = re.compile(r"NVRM: Xid \(|SXid \(")
# `dmesg -e` dates only the first line of each minute, so its other lines matter too.
_RELATIVE = re.compile(r"\[(?:\s*\+\d|[^\W\d]{3} ?\d\d? \d\d:\d\d\])")
# The journal's pretty, verbose and export forms put each field on its own line.
_JOURNAL_TIME = re.compile(r'\s*"?__REALTIME_TIMESTAMP"?\s*[:=]\s*"?(\d{16})\b')
_MARKS = ("NVIDIA bug report", "-- No entries --")
_DMESG_DATE = re.compile(
    r"(?!.*\[tid \d)(?:kern +:\w+ *: )?"
    r"(?:\[[^\W\d]{3}[^\]]* \d\d:\d\d|\[ *\+\d|[\d-]{10}T[\d:]{8},\d{6})"
)
_FABRIC_MANAGER = re.compile(rf"{OWN_LINE.pattern}|nv-fabricmanager\[|nvidia-fabricmanager\.service")
_KERNEL_TAG = re.compile(r"\d .*\bkernel(?::| - )")


@dataclass(slots=True)
class Entry:
    """`count` like lines. `time_ms` is the wall clock if `dated`, and otherwise the time since boot."""

    host: str
    error: Logged
    dated: bool
    time_ms: int
    count: int
    span_ms: int = 0


@dataclass
class KernelLog:
    file: TextFile
    entries: list[Entry] = field(default_factory=list)
    hosts: set[str] = field(default_factory=set)
    # Each host's starts, and its latest start as worked out from lines that carry both clocks.
    boots: list[tuple[str, int]] = field(default_factory=list)
    booted_ms: dict[str, int] = field(default_factory=dict)
    # Other logs, such as Fabric Manager's, can't show that there was no Xid.
    is_the_kernels: bool = False
    is_fabric_managers: bool = False

    @property
    def recognised(self) -> bool:
        return self.is_the_kernels or self.is_fabric_managers or bool(self.entries)


class _Journal(
    msgspec.Struct,
    rename={"time_us": "__REALTIME_TIMESTAMP", "host": "_HOSTNAME", "boot": "_BOOT_ID", "message": "MESSAGE"},
):
    message: str | list[int] | None
    time_us: str | int = ""
    host: str = ""
    boot: str = ""
    program: str | list[str | int] | None = msgspec.field(default=None, name="SYSLOG_IDENTIFIER")


_decode_journal = msgspec.json.Decoder(_Journal).decode


class KernelLogReader:
    def __init__(self, file: TextFile, stamps: StampReader) -> None:
        self._log = KernelLog(file)
        self._stamps = stamps
        self._messages: dict[str, LogReader] = {}
        self._folds: dict[tuple[object, ...], Entry] = {}
        self._last = Stamp(uptime_ms=0)
        self._boot_ids: dict[str, str] = {}
        self._boot_marked = False
        self._last_uptimes_ms: dict[str, int] = {}
        self._earlier_boots_ms: dict[str, int] = {}

    def read(self, lines_read_elsewhere: Container[int] = ()) -> KernelLog:
        self._inspect_head()
        for number, line in _with_whole_mismatches(self._log.file.lines()):
            if number in lines_read_elsewhere:
                continue
            if self._boot_marked and (stamp := self._stamps.read(line)).wall_ms is not None:
                self._note_boot(stamp)
            self._boot_marked = line.startswith(("-- Boot ", "-- Reboot --"))
            if not self._log.is_the_kernels and " kernel" in line and _KERNEL_TAG.search(line, 0, 200):
                self._log.is_the_kernels = True
            if line[0] == "{" and line[1:].strip():
                self._read_json(number, line)
            elif may_matter(line) or "Linux version" in line:
                start = message_start(line)
                self._read_message(number, self._stamps.read(line[:start]), line, start)
            elif _RELATIVE.match(line):
                self._stamps.read(line[:20])
            elif journal := _JOURNAL_TIME.match(line):
                self._last = Stamp(wall_ms=min(int(journal[1]) // 1000, MAX_TIME_MS))
        return self._log

    def _inspect_head(self) -> None:
        """A log with no Xid in it is good news, and must not be taken for a file of unknown kind."""
        lines = [line for _, line in self._log.file.head]
        stamps = list(map(copy(self._stamps).read, lines))
        self._log.hosts.update(stamp.host for stamp in stamps if stamp.host)
        if any("not seeing messages from other users" in line for line in lines):
            raise self._log.file.error("journalctl was not allowed to read the kernel's messages; use sudo")
        # What `grep -i xid` leaves is a log too, whatever else it has cut away.
        log_like = sum(
            "xid" in line.lower() or stamp.uptime_ms is not None or _DMESG_DATE.match(line) is not None
            for stamp, line in zip(stamps, lines, strict=True)
        )
        self._log.is_fabric_managers = any(map(_FABRIC_MANAGER.search, lines))
        self._log.is_the_kernels = log_like > len(lines) / 2 or any(
            mark in line for line in lines for mark in _MARKS
        )

    def _read_json(self, number: int, line: str) -> None:
        try:
            entry = _decode_journal(line)
            message = entry.message or ""
            text = message if isinstance(message, str) else bytes(message).decode(errors="replace")
        except (ValueError, RecursionError, msgspec.DecodeError):
            if '"__CURSOR"' in line and not line.rstrip().endswith("}"):
                self._log.file.skip(number, "the journal entry is cut short")
            elif may_matter(line):
                # Another program's JSON that quotes the kernel. Go's encoder escapes angle brackets.
                line = line.replace("\\u003c", "<").replace("\\u003e", ">")
                self._read_message(number, self._stamps.read(line), line)
            return
        self._log.is_the_kernels = True
        time_us = str(entry.time_us)
        wall_ms = min(int(time_us) // 1000, MAX_TIME_MS) if re.fullmatch("[0-9]{1,18}", time_us) else None
        if host := clean_name(entry.host):
            self._log.hosts.add(host)
        if self._boot_ids.setdefault(host, entry.boot) != entry.boot:
            self._boot_ids[host] = entry.boot
            self._note_boot(Stamp(host, wall_ms))
        if may_matter(text) or "Linux version" in text:
            # As syslog would have it, which is how the reader knows whose line it is.
            tag = f"{entry.program}[0]: " if isinstance(entry.program, str) else ""
            self._read_message(number, Stamp(host, wall_ms), tag + text, len(tag))

    def _note_boot(self, stamp: Stamp) -> None:
        if stamp.wall_ms is not None:
            self._log.boots.append((stamp.host, stamp.wall_ms))
            self._folds.clear()

    def _read_message(self, number: int, stamp: Stamp, line: str, start: int = 0) -> None:
        log = self._log
        if "Linux version" in line and not mentions_driver(line):
            self._note_boot(stamp)
            return
        if stamp.wall_ms is None and stamp.uptime_ms is None:
            stamp = self._last._replace(host=stamp.host) if stamp.host else self._last
        self._last = stamp
        if stamp.wall_ms is not None and stamp.uptime_ms is not None:
            log.booted_ms[stamp.host] = max(stamp.wall_ms - stamp.uptime_ms, log.booted_ms.get(stamp.host, 0))
        repeats = _REPEATED.search(line, 0, start)
        if (messages := self._messages.get(stamp.host)) is None:
            messages = self._messages[stamp.host] = LogReader()
        errors = messages.read(line, stamp.wall_ms or stamp.uptime_ms or 0, start)
        for error in errors:
            self._fold(stamp, error, max(int(repeats[1]), 1) if repeats else 1)
        if not errors and _TORN.search(line):
            log.file.skip(number, "the Xid message is cut short")
        if not log.is_the_kernels and mentions_driver(line):
            log.is_the_kernels = bool(errors) or _OWN_LINE.search(line) is not None
        log.is_the_kernels = log.is_the_kernels or AMDGPU_LINE.match(line) is not None

    def _fold(self, stamp: Stamp, error: Logged, count: int) -> None:
        dated = stamp.wall_ms is not None
        time_ms = stamp.wall_ms if stamp.wall_ms is not None else self._running_uptime_ms(stamp)
        if isinstance(error, FaultLine) and error.over:
            # A fault that comes again after it has ended is a new entry.
            self._folds.clear()
        key = stamp.host, dated, fold_key(error)
        entry = self._folds.get(key)
        if entry and 0 <= time_ms - entry.time_ms <= _FOLD_MS:
            entry.count += count
            entry.span_ms = max(entry.span_ms, time_ms - entry.time_ms)
            return
        if len(self._log.entries) >= MAX_ENTRIES:
            raise self._log.file.error(f"holds more than the limit of {MAX_ENTRIES:,} different Xid lines")
        self._folds[key] = Entry(stamp.host, error, dated, time_ms, count)
        self._log.entries.append(self._folds[key])
        if stamp.host:
            self._log.hosts.add(stamp.host)

    def _running_uptime_ms(self, stamp: Stamp) -> int:
        """Where dumps of several boots were joined, each goes on from the one before."""
        uptime_ms, last_ms = stamp.uptime_ms or 0, self._last_uptimes_ms.get(stamp.host, 0)
        if uptime_ms < last_ms - _FOLD_MS:
            self._earlier_boots_ms[stamp.host] = self._earlier_boots_ms.get(stamp.host, 0) + last_ms
        self._last_uptimes_ms[stamp.host] = uptime_ms
        return uptime_ms + self._earlier_boots_ms.get(stamp.host, 0)


def _with_whole_mismatches(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[int, str]]:
    """The two versions of an API mismatch are on different lines, where the kernel has one record."""
    held: tuple[int, str] | None = None
    for number, line in lines:
        if held and (more := MISMATCH_GOES_ON.search(line)) and "API mismatch" not in line:
            held = held[0], f"{held[1].rstrip()[:_MISMATCH_CHARS]} {line[more.start() :]}"
            continue
        if held:
            yield held
        held = (number, line) if "NVRM: API mismatch" in line else None
        if not held:
            yield number, line
    if held:
        yield held
