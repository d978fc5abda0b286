"""deploy/systemd, as systemd's own tools read it. No unit is started."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.requirements import ROOT, missing

# The most exposure that each may have, of 100. systemd calls up to 49 "OK".
UNITS = {
    "warpvane-collect.service": 22,
    "warpvane-watch.service": 22,
    "warpvane-server@process.service": 15,
    "warpvane-collect-slurm.service": 17,
    "warpvane-repair.service": 20,
}


@pytest.fixture
def units(tmp_path):
    """With the command where it is on this machine, since `verify` looks for it."""
    if not shutil.which("systemd-analyze"):
        missing("systemd-analyze (Debian: apt install systemd)")
    folder = shutil.copytree(ROOT / "deploy/systemd", tmp_path / "units")
    for unit in folder.glob("*.service"):
        unit.write_text(unit.read_text().replace("/opt/warpvane/bin", str(Path(sys.executable).parent)))
    return folder


def analyze(folder, *arguments):
    environment = os.environ | {"SYSTEMD_UNIT_PATH": f"{folder}:"}
    done = subprocess.run(["systemd-analyze", *arguments], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.parametrize("drop_ins", [{}, {"mig": "collect", "slack-bot": "server@notify"}])
def test_systemd_knows_every_line(units, drop_ins):
    for name, unit in drop_ins.items():
        (units / f"warpvane-{unit}.service.d").mkdir()
        shutil.copy(units / f"{name}.conf", units / f"warpvane-{unit}.service.d")
    # It only warns of an unknown key.
    assert "warpvane" not in analyze(units, "verify", *UNITS).stderr


@pytest.mark.parametrize(("unit", "most"), UNITS.items())
def test_the_sandbox_applies(units, unit, most):
    analyze(units, "security", "--offline=true", f"--threshold={most}", unit)


@pytest.mark.parametrize("unit", UNITS)
def test_its_command_has_those_options(unit):
    text = (ROOT / "deploy/systemd" / unit.replace("@process", "@")).read_text()
    command, *options = re.search(r"(?m)^ExecStart=\S+ (.*)", text)[1].replace("%i", "process").split()
    assert run(command, *options, "--help").returncode == 0
