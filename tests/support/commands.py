"""Runs `warpvane` as a user would."""

import contextlib
import io
import json
import subprocess
import sys
from unittest import mock

from warpvane.cli import main

COMMAND = [sys.executable, "-m", "warpvane"]


def run(*arguments):
    """In this process, which spares each call the start of an interpreter."""
    out, err = (io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2))
    argv = ["warpvane", *map(str, arguments)]
    with (
        mock.patch.object(sys, "argv", argv),
        contextlib.redirect_stdout(out),
        contextlib.redirect_stderr(err),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code or 0
    return subprocess.CompletedProcess(
        argv, status, out.buffer.getvalue().decode(), err.buffer.getvalue().decode()
    )


def run_json(*arguments):
    done = run(*arguments, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def analyze(*arguments):
    return run_json("analyze", *arguments)


def refusal(*arguments):
    """The one line that a command prints when it can't go on."""
    done = run(*arguments)
    assert (done.returncode, done.stdout) == (2, "")
    (line,) = done.stderr.splitlines()
    return line


def spawn(*arguments, expect=0):
    done = subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert done.returncode == expect, done.stderr
    assert "Traceback" not in done.stderr
    return done


@contextlib.contextmanager
def service(log, *arguments):
    with log.open("a") as output:
        process = subprocess.Popen([*COMMAND, *map(str, arguments)], stdout=output, stderr=output)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def alerts(result):
    """Each alert's kind and the indexes of the GPUs that it blames."""
    loud = [each for each in result["incidents"] if each["severity"] != "info" and not each["caused_by"]]
    return [(each["kind"], [gpu["index"] for gpu in each["gpus"]]) for each in loud]
