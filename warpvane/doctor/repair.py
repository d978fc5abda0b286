"""Checks that `repair` could run the operator's commands. None is run."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from warpvane.control.repair.settings import RepairSettings
from warpvane.doctor.findings import Finding, failed, ok


def check_repair_commands(settings: RepairSettings) -> Iterator[Finding]:
    commands = {"remedy": settings.remedy_command, "diagnostic": settings.diagnostic_command}
    for task, command in commands.items():
        if not command:
            continue
        if found := shutil.which(command[0]):
            yield ok(f"repair.{task}_command", f"{found} can be run")
        else:
            fix = 'give the program and each argument apart, as in ["/etc/warpvane/remedy", "--quick"]'
            yield failed(
                f"repair.{task}_command", "its first item is not a program that can be run here", fix
            )
    folder = Path(settings.state_dir).expanduser().absolute()
    nearest = next(each for each in (folder, *folder.parents) if os.access(each, os.F_OK))
    if any(commands.values()) and not os.access(nearest, os.W_OK):
        yield failed("repair.state_dir", f"{folder} can't be written", "name a folder that this user owns")
