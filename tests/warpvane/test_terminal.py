"""No name steers the terminal, and no command is broken across lines."""

import json
import logging
import re

import pytest

from tests.support.commands import run, spawn
from tests.support.scenarios import Scenario
from warpvane.cli.shared.service import log_to_stderr
from warpvane.reports.terminal import new_console, say

NAME = "gpu\x1b]0;title\x07\x1b[2J\x9b2J\r\u202e\u2066\u200f\x7f7"
STEERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202e\u2066\u200f]")
OWN_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


@pytest.fixture
def incident_id(fleet):
    place = {"nodes": (NAME,), "team": NAME, "summary": f"GPU 3 on {NAME} is slow.", "cause": NAME}
    return fleet.open(NAME, **place)


@pytest.mark.parametrize("in_colour", [False, True])
def test_no_command_passes_a_control_character_on(incident_id, monkeypatch, in_colour):
    if in_colour:
        monkeypatch.setenv("FORCE_COLOR", "1")
    for arguments in (
        ["incidents"],
        ["incidents", "explain", incident_id],
        ["incidents", f"--{NAME}"],
        ["analyze", NAME],
    ):
        done = run(*arguments)
        shown = (done.stdout + done.stderr).replace("\r\n", "\n")
        assert "gpu" in shown
        assert not STEERS.search(OWN_COLOURS.sub("", shown)), arguments
    assert bool(OWN_COLOURS.search(run("incidents").stdout)) == in_colour


def test_json_keeps_a_name_as_escapes(incident_id):
    shown = run("incidents", "--json").stdout
    assert not STEERS.search(shown)
    assert json.loads(shown)["incidents"][0]["nodes"] == [NAME]


def test_a_name_forges_no_line_of_a_log(capsys, monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logging.root, "level", logging.root.level)
    log_to_stderr()
    logging.warning("node %s is quiet", f"{NAME}\nERROR forged")
    (line,) = capsys.readouterr().err.splitlines()
    assert not STEERS.search(line)


@pytest.mark.parametrize("width", range(30, 80, 7))
def test_a_command_is_never_wrapped(capsys, width):
    console, command = new_console(), "`nvidia-smi -r -i GPU-0a1b2c3d-0000-1111-2222-333344445555`"
    console.width, sentence = (
        width,
        f"Drain the node, then reset the GPU ({command}), and wait for a stray ` here.",
    )
    say(console, sentence, indent=2, label="Do")
    shown = capsys.readouterr().out
    assert command in shown
    assert len(shown.splitlines()) > 1
    assert "".join(shown.split()) == "".join(f"Do {sentence}".split())


def test_a_character_that_the_locale_lacks_is_escaped(write, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    recording = write(Scenario(10, 2, 30).set(gpus=[0], temperature_c=89).csv())
    assert r"89 \xb0C" in spawn("analyze", recording).stdout
