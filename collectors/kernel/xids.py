"""Turns the kernel log into Xid events, and keeps its place in the same transaction as they are spooled."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path

from collectors.driver_messages import DriverMessages
from collectors.kernel.lines import Follower, Position, open_follower
from collectors.kernel.storms import Fold, Storms
from collectors.publishing.spool import Spool, monotonic_ms
from schemas.cluster import Problem
from schemas.events import Binding, Xid

POLL_S = 0.2
_RETRY_S = 10
_OVERRUN_SHOWN_S = 3600
_YIELD_EVERY_LINES = 1000
_POSITION = "kernel-log"


class KernelXids:
    def __init__(
        self,
        node: str,
        path: Path,
        boot_id: str,
        spool: Spool,
        owner_of: Callable[[int | None], Binding | None],
    ) -> None:
        self.problem: Problem | None = None
        self._node = node
        self._path = path
        self._boot_id = boot_id
        self._spool = spool
        self._owner_of = owner_of
        self._messages = DriverMessages()
        self._storms = Storms()
        self._follower: Follower | None = None
        self._retry_at_s = 0.0
        self._overrun_until_s = 0.0

    @property
    def readable(self) -> bool:
        return self._follower is not None

    async def poll(self) -> None:
        if self._follower is None and time.monotonic() < self._retry_at_s:
            return
        try:
            if self._follower is None:
                position = self._spool.recall(_POSITION, Position) or Position()
                self._follower = open_follower(self._path, position, self._boot_id)
            await self._read(self._follower)
        except OSError as error:
            self.close()
            self._retry_at_s = time.monotonic() + _RETRY_S
            self.problem = Problem(
                "kernel_log_unreadable", f"{self._path}: {error.strerror}, so Xids can't be seen"
            )

    async def _read(self, follower: Follower) -> None:
        for count, line in enumerate(follower.read(), 1):
            for error in self._messages.read(line.text):
                if folds := self._storms.add(error, line, monotonic_ms()):
                    self._spool_folds(folds, follower.position)
            if count % _YIELD_EVERY_LINES == 0:
                # A long storm must not hold up sampling and sending.
                await asyncio.sleep(0)
        if follower.lost_lines:
            self.problem = Problem(
                "kernel_log_overrun", f"{follower.lost_lines:,} kernel lines were overwritten unread"
            )
            follower.lost_lines, self._overrun_until_s = 0, time.monotonic() + _OVERRUN_SHOWN_S
        elif time.monotonic() >= self._overrun_until_s:
            self.problem = None

    def flush(self) -> None:
        """Send the repeats that are waiting, and note how far the log has been read."""
        if self._follower:
            self._spool_folds(self._storms.flush(monotonic_ms()), self._follower.position)

    def _spool_folds(self, folds: list[Fold], position: Position) -> None:
        with self._spool.together():
            for fold in folds:
                event = Xid(
                    self._node,
                    **fold.error._asdict(),
                    count=fold.count,
                    span_ms=fold.span_ms,
                    boot_id=fold.first.epoch,
                    log_seq=fold.last_seq,
                    injected=fold.first.injected,
                    # A pid from before we were watching may have been anyone's.
                    binding=None if fold.first.age_ms else self._owner_of(fold.error.pid),
                )
                self._spool.add(event, fold.first_ms)
            self._spool.remember(_POSITION, position)

    def close(self) -> None:
        self.flush()
        follower, self._follower = self._follower, None
        if follower:
            follower.close()
