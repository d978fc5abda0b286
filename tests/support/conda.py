"""Programs that Debian doesn't package, fetched once from conda-forge."""

import fcntl
import shutil
from pathlib import Path

from tests.support.requirements import missing
from tests.support.services import CACHE, run_checked


def _create(prefix, packages, what):
    if not shutil.which("micromamba"):
        missing(f"micromamba, to fetch {what}")
    CACHE.mkdir(parents=True, exist_ok=True)
    # Test processes start together, and one must not run what another is still unpacking.
    with (CACHE / "conda.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "complete").exists():
            shutil.rmtree(prefix, ignore_errors=True)
            run_checked(["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", *packages])
            (prefix / "complete").touch()


def newest_python(prefix):
    """Fetched anew each time, since a kept one would not stay the newest."""
    _create(prefix, ["python"], "the newest Python from conda-forge")
    return prefix / "bin/python"


def programs_folder(name, programs, *packages):
    """Joined with a program's name, it gives the command. Those on PATH are preferred."""
    if all(map(shutil.which, programs)):
        return Path()
    prefix = CACHE / name
    if not (prefix / "complete").exists():
        _create(prefix, packages, f"{name} from conda-forge, or {', '.join(programs)} on PATH")
    return prefix / "bin"


def deploy_tool(program):
    """`helm` or `docker-compose`. They are fetched together, since most of the time goes on the index."""
    packages = "kubernetes-helm=4", "docker-compose=5"
    return programs_folder("helm-4-compose-5", ("helm", "docker-compose"), *packages) / program
