"""Watches Fabric Manager's process and its logs, on a node that needs it.

The GPUs' fabric state can't show that it has died, since they keep the state that it last gave them.
"""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from collectors.gpus.host_driver import HostDriver
from collectors.host import read_text
from collectors.kernel.lines import Follower, Position
from collectors.kernel.xids import LogWatch
from collectors.publishing.spool import Spool
from collectors.settings import CollectSettings
from schemas.cluster import Problem
from schemas.events import LoggedFault

# The kernel keeps 15 characters of a program's name.
_PROGRAM = "(nv-fabricmanage)"
# Longer than a restart takes, and than Fabric Manager lives when it can't set the switches up.
_STEADY_S = 120
# At a boot its unit waits for the network.
_FIRST_START_S = 300
_RESEND_S = 300
# A search reads every process's name, so it is rare where there is no sign of a switch.
_SEARCH_EVERY_S, _SEARCH_ELSEWHERE_EVERY_S = 30, 600
_NOTE = "fabric-manager"


class _Seen(Struct):
    """The boot in which Fabric Manager was seen to run."""

    boot_id: str = ""


class _FabricLog(LogWatch):
    def _open(self) -> Follower:
        from collectors.kernel.log_file import FileFollower

        if position := self._spool.recall(self._note, Position):
            return FileFollower(self._path, position)
        # A file that appears later is read from its start. One that is already there goes back over many
        # boots,
        # and its dates name no time zone.
        self._spool.remember(self._note, Position())
        follower = FileFollower(self._path, Position())
        follower.skip_to_end()
        self._spool.remember(self._note, follower.position)
        return follower

    def _as_problem(self, error: OSError) -> Problem | None:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return None
        detail = f"{self._path}: {error.strerror}, so Fabric Manager's errors can't be seen"
        return Problem("fabric_log_unreadable", detail)


class FabricManagerWatch:
    def __init__(self, node: str, settings: CollectSettings, boot_id: str, spool: Spool) -> None:
        self._node, self._boot_id, self._spool = node, boot_id, spool
        self._proc_dir = Path(settings.proc_dir)
        self._has_switches = HostDriver(settings).has_nvswitches()
        # An HGX B200's switches are not on the PCI bus, so there only its having run shows that it is needed.
        self._has_run = spool.recall(_NOTE, _Seen) == _Seen(boot_id)
        self._logs = [
            _FabricLog(node, Path(path), f"fabric-log-{path}", settings, spool)
            for path in filter(None, map(str.strip, settings.fabric_manager_logs.split(",")))
        ]
        self._pid: str | None = None
        self._is_steady = False
        self._found_s = self._search_at_s = self._resend_at_s = 0.0
        self._down_since_s: float | None = None

    @property
    def problem(self) -> Problem | None:
        return next(filter(None, (log.unreadable for log in self._logs)), None)

    @property
    def _is_needed(self) -> bool:
        return self._has_switches or self._has_run

    async def poll_logs(self) -> None:
        # Images that suit many kinds of machine start it everywhere, and it fails where it has no work.
        for log in self._logs if self._is_needed else ():
            await log.poll()
            log.flush()

    def check_process(self, is_driver_up: bool, now_s: float) -> None:
        # With no view of the host's processes, as in a container of its own, absence shows nothing.
        if not (is_driver_up and "(kthreadd)" in read_text(self._proc_dir, "2/stat")):
            self._down_since_s = None
            return
        self._find(now_s)
        if self._is_steady:
            self._down_since_s = None
        elif self._pid and now_s - self._found_s >= _STEADY_S:
            self._is_steady = self._has_run = True
            self._down_since_s, self._resend_at_s = None, 0
            self._spool.remember(_NOTE, _Seen(self._boot_id))
            self._spool.add(LoggedFault(self._node, "fabric_manager_down", over=True))
        elif not self._pid and self._is_needed:
            self._note_absence(now_s)

    def _note_absence(self, now_s: float) -> None:
        if self._down_since_s is None:
            self._down_since_s = now_s
        hold_s = _STEADY_S if self._has_run else _FIRST_START_S
        if now_s >= max(self._down_since_s + hold_s, self._resend_at_s):
            self._resend_at_s = now_s + _RESEND_S
            detail = "there is no nv-fabricmanager process"
            self._spool.add(LoggedFault(self._node, "fabric_manager_down", detail=detail))

    def _find(self, now_s: float) -> None:
        if self._pid and not self._is_alive(self._pid):
            self._pid, self._is_steady, self._search_at_s = None, False, now_s
        if not self._pid and now_s >= self._search_at_s:
            self._search_at_s = now_s + (_SEARCH_EVERY_S if self._is_needed else _SEARCH_ELSEWHERE_EVERY_S)
            with suppress(OSError):
                pids = filter(str.isdecimal, os.listdir(self._proc_dir))  # noqa: PTH208 - thousands of names
                self._pid, self._found_s = next(filter(self._is_alive, pids), None), now_s

    def _is_alive(self, pid: str) -> bool:
        """In the GPU Operator's container a dead one can linger as a zombie."""
        _, named, rest = read_text(self._proc_dir, pid, "stat").partition(f" {_PROGRAM} ")
        return bool(named) and not rest.startswith("Z")

    def close(self) -> None:
        for log in self._logs:
            log.close()
