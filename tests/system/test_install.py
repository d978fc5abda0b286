"""A plain install, far from the checkout, from a wheel and from a Git URL."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.requirements import ROOT, missing
from tests.support.scenarios import Scenario

RUNBOOKS = """
from warpvane.web import manual
print(b'<h2 id="xid">' in manual.page("detectors").body, manual.MANUAL)
"""


def call(*command, cwd):
    done = subprocess.run([str(part) for part in command], cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def wheel(folder):
    call(sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", folder, cwd=ROOT)
    return next(folder.glob("*.whl"))


def git_url(folder):
    """A repository of the working tree, so that what is tested is what is about to be committed."""
    if not shutil.which("git"):
        missing("Git")
    shutil.copytree(
        ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__")
    )
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        call(*git, *arguments, cwd=folder)
    return f"git+{folder.as_uri()}"


def seed_dependencies(python):
    """Those that pyproject.toml declares, from uv's cache if CI has left one. pip then only checks them."""
    if uv := shutil.which("uv", path=Path(sys.executable).parent):
        wanted = "--requirement", "pyproject.toml", "--constraint", "requirements.lock"
        call(uv, "pip", "install", "--python", python, *wanted, cwd=ROOT)


def pages_in(folder):
    return {each.relative_to(folder) for each in (folder / "warpvane/web/static").rglob("*.*")}


@pytest.mark.timeout(600)
def test_a_plain_install_runs_every_command(tmp_path, write, monkeypatch):
    monkeypatch.delenv("PYTHONPATH", raising=False)
    call(sys.executable, "-m", "venv", "fresh", cwd=tmp_path)
    seed_dependencies(tmp_path / "fresh/bin/python")
    install = "fresh/bin/pip", "install", "--no-compile", "--constraint", ROOT / "requirements.lock"
    table = write(Scenario(10).set(gpus=[1], sm_clock_mhz=1500, power_w=520).csv())
    for package in (
        [git_url(tmp_path / "git")],
        ["--force-reinstall", "--no-deps", wheel(tmp_path / "wheel")],
    ):
        call(*install, *package, cwd=tmp_path)
        assert "1 alert" in call("fresh/bin/warpvane", "analyze", table, cwd=tmp_path)
    assert "CRITICAL xid" in call("fresh/bin/warpvane", "demo", "--seconds", 0, cwd=tmp_path)
    assert "throttling" in call("fresh/bin/warpvane", "incidents", cwd=tmp_path)
    (installed,) = tmp_path.glob("fresh/lib/*/site-packages")
    assert pages_in(installed) == pages_in(ROOT)
    assert call("fresh/bin/python", "-c", RUNBOOKS, cwd=tmp_path).startswith(f"True {installed}")
    assert (installed / "warpvane/docs/detectors.md").read_text() == (ROOT / "docs/detectors.md").read_text()
    services = "collectors.recordings.replay, stream_jobs.worker, sinks.alerts.channels.slack, psycopg"
    check = f"import aiokafka.codec, {services}; print(aiokafka.codec.has_zstd(), sinks.__file__)"
    assert call("fresh/bin/python", "-c", check, cwd=tmp_path).startswith(f"True {tmp_path}")
