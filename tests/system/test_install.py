"""A plain install, far from the checkout: the newest Python, and the versions that pip picks by itself."""

import shutil
import subprocess
import sys

import pytest

from tests.support import commands
from tests.support.conda import newest_python
from tests.support.end_to_end import assert_services_give_what_analyze_gives
from tests.support.requirements import ROOT, missing
from tests.support.scenarios import Scenario

pytestmark = pytest.mark.timeout(600)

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


def pages_in(folder):
    return {each.relative_to(folder) for each in (folder / "warpvane/web/static").rglob("*.*")}


@pytest.fixture(scope="module")
def plain_install(tmp_path_factory):
    """The folder of a virtual environment."""
    folder = tmp_path_factory.mktemp("plain")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        call(newest_python(folder / "python"), "-m", "venv", "venv", cwd=folder)
        call("venv/bin/pip", "install", "--no-compile", git_url(folder / "git"), cwd=folder)
        yield folder / "venv"


def test_a_plain_install_runs_the_services_end_to_end(
    plain_install, deployment, write, webhook, slack, monkeypatch
):
    monkeypatch.setattr(commands, "COMMAND", [plain_install / "bin/warpvane"])
    assert_services_give_what_analyze_gives(deployment, write, webhook, slack)


def test_a_plain_install_runs_every_command_from_git_and_from_a_wheel(plain_install, tmp_path, write):
    def run(program, *arguments):
        return call(plain_install / "bin" / program, *arguments, cwd=tmp_path)

    table = write(Scenario(10).set(gpus=[1], sm_clock_mhz=1500, power_w=520).csv())
    assert "1 alert" in run("warpvane", "analyze", table)
    run("pip", "install", "--no-compile", "--force-reinstall", "--no-deps", wheel(tmp_path / "wheel"))
    assert "1 alert" in run("warpvane", "analyze", table, "--html", "report.html")
    assert "CRITICAL xid" in run("warpvane", "demo", "--seconds", 0)
    assert "throttling" in run("warpvane", "incidents")
    (installed,) = plain_install.glob("lib/*/site-packages")
    assert pages_in(installed) == pages_in(ROOT)
    assert run("python", "-c", RUNBOOKS).startswith(f"True {installed}")
    assert (installed / "warpvane/docs/detectors.md").read_text() == (ROOT / "docs/detectors.md").read_text()
    assert run("python", "-c", "import aiokafka.codec; print(aiokafka.codec.has_zstd())") == "True\n"
