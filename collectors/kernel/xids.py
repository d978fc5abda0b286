"""Turns the kernel log into Xid events, and keeps its place in the same transaction as they are spooled."""

import asyncio
import stat
import time
from collections.abc import Callable
from pathlib import Path

from collectors.driver_messages import DriverMessages
from collectors.kernel.kmsg import KmsgFollower
from collectors.kernel.lines import Follower, Position
from collectors.kernel.storms import Fold, Storms
from collectors.publishing.spool import Spool, monotonic_ms
from collectors.settings import CollectSettings
from schemas.cluster import Problem
from schemas.events import Binding, Xid

POLL_S = 0.2
_OVERRUN_SHOWN_S = 3600
_YIELD_EVERY_LINES = 1000
_POSITION = "kernel-log"


class KernelXids:
    def __init__(
        self,
        node: str,
        settings: CollectSettings,
        boot_id: str,
        spool: Spool,
        owner_of: Callable[[int], Binding | None],
    ) -> None:
        self._node = node
        self._path = Path(settings.kernel_log)
        self._retry_s = settings.interval_s
        self._boot_id = boot_id
        self._spool = spool
        self._owner_of = owner_of
        self._messages = DriverMessages()
        self._storms = Storms()
        self._follower: Follower | None = None
        self._retry_at_s = 0.0
        self._unreadable: Problem | None = None
        self._overrun: tuple[Problem | None, float] = None, 0.0

    @property
    def problem(self) -> Problem | None:
        overrun, until_s = self._overrun
        return self._unreadable or (overrun if time.monotonic() < until_s else None)

    @property
    def readable(self) -> bool:
        return self._follower is not None

    async def poll(self) -> None:
        if self._follower is None and time.monotonic() < self._retry_at_s:
            return
        try:
            self._follower = self._follower or self._open()
            await self._read(self._follower)
            self._unreadable = None
        except OSError as error:
            self.close()
            self._retry_at_s = time.monotonic() + self._retry_s
            self._unreadable = Problem(
                "kernel_log_unreadable", f"{self._path}: {error.strerror}, so Xids can't be seen"
            )

    def _open(self) -> Follower:
        position = self._spool.recall(_POSITION, Position) or Position()
        if stat.S_ISREG(self._path.stat().st_mode):
            # Its time zones take memory that a reader of /dev/kmsg has no use for.
            from collectors.kernel.log_file import FileFollower

            return FileFollower(self._path, position)
        return KmsgFollower(self._path, position, self._boot_id)

    async def _read(self, follower: Follower) -> None:
        for count, line in enumerate(follower.read(), 1):
            if line:
                errors = self._messages.read(line.text)
                if folds := [
                    fold for error in errors for fold in self._storms.add(error, line, monotonic_ms())
                ]:
                    self._spool_folds(folds, follower.position)
            if count % _YIELD_EVERY_LINES == 0:
                # A long log must not hold up sampling and sending.
                await asyncio.sleep(0)
        if loss := follower.take_loss():
            self._overrun = Problem("kernel_log_overrun", loss), time.monotonic() + _OVERRUN_SHOWN_S

    def flush(self) -> None:
        """Send the repeats that are waiting, and note how far the log has been read."""
        if self._follower:
            self._spool_folds(self._storms.flush(monotonic_ms()), self._follower.position)

    def _spool_folds(self, folds: list[Fold], position: Position) -> None:
        with self._spool.together():
            for fold in folds:
                # A pid from before we were watching may have been anyone's.
                pid = None if fold.first.age_ms else fold.error.pid
                event = Xid(
                    self._node,
                    **fold.error._asdict(),
                    count=fold.count,
                    span_ms=fold.span_ms,
                    boot_id=fold.first.epoch,
                    log_seq=fold.last_seq,
                    injected=fold.first.injected,
                    binding=self._owner_of(pid) if pid else None,
                )
                self._spool.add(event, fold.first_ms)
            self._spool.remember(_POSITION, position)

    def close(self) -> None:
        self.flush()
        follower, self._follower = self._follower, None
        if follower:
            follower.close()
