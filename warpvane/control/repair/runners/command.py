"""Runs the operator's program on this machine, with no shell."""

import fcntl
import os
import shutil
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from schemas.errors import UserError
from warpvane.control.repair.runners import supervisor
from warpvane.control.repair.runners.runner import Outcome
from warpvane.control.repair.scheduler import RefusedError

# These hold the database's login, and the channels'.
_OWN_VARIABLES = ("WARPVANE_", "PG")


def identify(state_dir: str) -> str:
    """The folder's own random name, by which another machine's folder or an emptied one is told from it."""
    root = Path(state_dir).expanduser()
    try:
        root.mkdir(0o700, parents=True, exist_ok=True)
        # A link gets its text in the same call that makes it.
        with suppress(FileExistsError):
            (root / "id").symlink_to(uuid.uuid4().hex)
        return str((root / "id").readlink())
    except OSError as error:
        raise UserError(f"repair.state_dir, {root}, can't be written: {error.strerror}") from None


class Command:
    def __init__(
        self, state_dir: str, state_id: str, key: str, command: Sequence[str], variables: Mapping[str, str]
    ) -> None:
        self._state_dir, self._state_id = state_dir, state_id
        self._folder, self._command, self._variables = Path(state_dir).expanduser() / key, command, variables

    @property
    def name(self) -> str:
        # Its arguments and its output may hold secrets.
        return f"the command {Path(self._command[0]).name}" if self._command else "the command"

    @property
    def _is_elsewhere(self) -> bool:
        return identify(self._state_dir) != self._state_id

    @contextmanager
    def _lock(self) -> Iterator[int | None]:
        """None while a supervisor holds it."""
        self._folder.mkdir(exist_ok=True)
        with (self._folder / "lock").open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                yield None
            else:
                yield file.fileno()

    def outcome(self, has_begun: bool) -> Outcome:
        if self._is_elsewhere:
            return Outcome("unwatched")
        with self._lock() as lock:
            if (status := self._folder / supervisor.STATUS).exists():
                how = status.read_text()
                where = f"; its output is in {self._folder / supervisor.OUTPUT}"
                return Outcome("failed", how + where) if how else Outcome("succeeded")
            if lock is None:
                return Outcome("running")
            if (self._folder / supervisor.STARTED).exists():
                return Outcome("failed", "was cut short, and isn't run a second time")
        return Outcome("absent")

    def start(self, timeout_s: int) -> None:
        if not (self._command and shutil.which(self._command[0])):
            raise RefusedError("it is not a program that can be run here")
        environment = {name: each for name, each in os.environ.items() if not name.startswith(_OWN_VARIABLES)}
        with self._lock() as lock:
            if lock is None or (self._folder / supervisor.STARTED).exists():
                return
            done = subprocess.run(
                [
                    sys.executable,
                    "-I",
                    "-S",
                    supervisor.__file__,
                    self._folder,
                    str(timeout_s),
                    *self._command,
                ],
                env=environment | dict(self._variables),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[lock],
                start_new_session=True,
                check=False,
            )
        if done.returncode:
            raise RefusedError(f"its start couldn't be recorded in {self._folder}")

    def stop(self, is_node_gone: bool = False) -> None:
        # A command that replaces the node is still needed when the node has gone.
        if not is_node_gone and self._folder.exists():
            (self._folder / supervisor.STOP).touch()
