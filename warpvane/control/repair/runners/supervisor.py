"""Runs one command in the background and records its end, so that both outlast `repair` itself.

This is a script with no imports of ours. Its arguments are a folder, a timeout in seconds and the command.
It inherits a lock on the folder, which shows that it is alive.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

STARTED, STOP, STATUS, OUTPUT = "started", "stop", "status", "output.log"
_GRACE_S = 30


def _write(path: Path, text: str) -> None:
    """It must be on the disk before the command can reboot this very machine."""
    draft = path.with_suffix(".new")
    with draft.open("w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
    folder = os.open(path.parent, os.O_RDONLY)
    os.fsync(folder)
    os.close(folder)


def _run(folder: Path, timeout_s: float, command: list[str]) -> str:
    """Returns how it failed, if it did."""
    with (folder / OUTPUT).open("wb") as output:
        try:
            process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
        except OSError as error:
            return f"couldn't be run: {error.strerror}"
    deadline_s = time.monotonic() + timeout_s
    while time.monotonic() < deadline_s and not (folder / STOP).exists():
        with suppress(subprocess.TimeoutExpired):
            status = process.wait(0.2)
            return f"was ended by signal {-status}" if status < 0 else f"exited with {status}" * bool(status)
    for each in (signal.SIGTERM, signal.SIGKILL):
        with suppress(ProcessLookupError, PermissionError, subprocess.TimeoutExpired):
            os.killpg(process.pid, each)
            process.wait(_GRACE_S)
    return "was stopped before it had ended"


def main() -> None:
    folder = Path(sys.argv[1])
    _write(folder / STARTED, "")
    if not os.fork():
        _write(folder / STATUS, _run(folder, float(sys.argv[2]), sys.argv[3:]))


if __name__ == "__main__":
    main()
