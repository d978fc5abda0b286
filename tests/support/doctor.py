"""Runs `warpvane doctor`, with every default that names a place pointed at the test's own."""

import json

import pytest

from tests.support.commands import run


@pytest.fixture(autouse=True)
def own_places(node, monkeypatch):
    monkeypatch.setenv("WARPVANE_COLLECT_SERVICE_ACCOUNT_DIR", str(node.folder / "account"))
    monkeypatch.setenv("KUBECONFIG", str(node.folder / "kubeconfig"))


def doctor(*arguments):
    """Its checks. Whatever they are, the exit status must agree, and each problem must come with a fix."""
    done = run("doctor", "--json", *arguments)
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    checks = report["checks"]
    assert report["passed"] == (done.returncode == 0) == all(each["status"] != "failed" for each in checks)
    assert all(each["fix"] for each in checks if each["status"] in ("failed", "warning"))
    return checks


def statuses(checks):
    parts = dict.fromkeys(each["part"] for each in checks)
    return {part: [each["status"] for each in checks if each["part"] == part] for part in parts}


def said(checks, part):
    return "\n".join(f"{each['detail']} {each['fix']}" for each in checks if each["part"] == part)
