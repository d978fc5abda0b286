"""Turns a log into events, and saves its position in the same transaction that spools them."""

import asyncio
import stat
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path

from collectors.gpus.host_driver import HostDriver
from collectors.kernel.faults.line import FaultLine
from collectors.kernel.faults.reader import LogReader
from collectors.kernel.kmsg import KmsgFollower
from collectors.kernel.lines import Follower, Position
from collectors.kernel.storms import Fold, Storms
from collectors.publishing.spool import Spool, monotonic_ms
from collectors.settings import CollectSettings
from schemas.cluster import Problem
from schemas.events import Binding, LoggedFault, LogLine, Xid

POLL_S = 0.2
_OVERRUN_SHOWN_S = 3600
_YIELD_EVERY_LINES = 1000


class LogWatch(ABC):
    def __init__(self, node: str, path: Path, note: str, settings: CollectSettings, spool: Spool) -> None:
        """`note` is the name under which the spool keeps the position in the log."""
        self.unreadable: Problem | None = None
        self._node = node
        self._path = path
        self._note = note
        self._retry_s = settings.interval_s
        self._spool = spool
        host = HostDriver(settings)
        self._reader = LogReader(host.bridges_above_gpus())
        self._watched = host.logged_errors()
        self._storms = Storms()
        self._follower: Follower | None = None
        self._retry_at_s = 0.0

    @abstractmethod
    def _open(self) -> Follower: ...

    @abstractmethod
    def _as_problem(self, error: OSError) -> Problem | None: ...

    def _owner_of(self, pid: int) -> Binding | None:
        return None

    async def poll(self) -> None:
        if self._follower is None and time.monotonic() < self._retry_at_s:
            return
        try:
            self._follower = self._follower or self._open()
            await self._read(self._follower)
            self.unreadable = None
        except OSError as error:
            self.close()
            self._retry_at_s = time.monotonic() + self._retry_s
            self.unreadable = self._as_problem(error)

    async def _read(self, follower: Follower) -> None:
        for count, line in enumerate(follower.read(), 1):
            if line:
                errors = self._reader.read(line.text, monotonic_ms() - line.age_ms)
                if folds := [
                    fold for error in errors for fold in self._storms.add(error, line, monotonic_ms())
                ]:
                    self._spool_folds(folds, follower.position)
            if count % _YIELD_EVERY_LINES == 0:
                # A long log must not hold up sampling and sending.
                await asyncio.sleep(0)

    def flush(self) -> None:
        """Send the repeats that are waiting, and note how far the log has been read."""
        if self._follower:
            self._spool_folds(self._storms.flush(monotonic_ms()), self._follower.position)

    def _spool_folds(self, folds: list[Fold], position: Position) -> None:
        with self._spool.together():
            for fold in folds:
                self._spool.add(self._event(fold), fold.first_ms)
            self._spool.remember(self._note, position)

    def _event(self, fold: Fold) -> LogLine:
        error, fields = fold.error, fold.error._asdict()
        fields |= {"count": fold.count, "span_ms": fold.span_ms, "injected": fold.first.injected}
        fields |= {"boot_id": fold.first.epoch, "log_seq": fold.last_seq}
        if isinstance(error, FaultLine):
            return LoggedFault(self._node, **fields)
        # A pid from before we were watching may have been anyone's.
        owner = self._owner_of(error.pid) if error.pid and not fold.first.age_ms else None
        return Xid(self._node, **fields, binding=owner)

    def close(self) -> None:
        self.flush()
        follower, self._follower = self._follower, None
        if follower:
            follower.close()


class KernelXids(LogWatch):
    def __init__(
        self,
        node: str,
        settings: CollectSettings,
        boot_id: str,
        spool: Spool,
        owner_of: Callable[[int], Binding | None],
    ) -> None:
        super().__init__(node, Path(settings.kernel_log), "kernel-log", settings, spool)
        self._boot_id = boot_id
        self._find_owner = owner_of
        self._overrun: tuple[Problem | None, float] = None, 0.0

    @property
    def problem(self) -> Problem | None:
        overrun, until_s = self._overrun
        return self.unreadable or (overrun if time.monotonic() < until_s else None)

    @property
    def readable(self) -> bool:
        return self._follower is not None

    def _open(self) -> Follower:
        position = self._spool.recall(self._note, Position) or Position()
        if stat.S_ISREG(self._path.stat().st_mode):
            # Its time zones take memory that a reader of /dev/kmsg has no use for.
            from collectors.kernel.log_file import FileFollower

            return FileFollower(self._path, position)
        return KmsgFollower(self._path, position, self._boot_id)

    def _as_problem(self, error: OSError) -> Problem:
        return Problem(
            "kernel_log_unreadable", f"{self._path}: {error.strerror}, so {self._watched} can't be seen"
        )

    def _owner_of(self, pid: int) -> Binding | None:
        return self._find_owner(pid)

    async def _read(self, follower: Follower) -> None:
        await super()._read(follower)
        if loss := follower.take_loss():
            self._overrun = Problem("kernel_log_overrun", loss), time.monotonic() + _OVERRUN_SHOWN_S
