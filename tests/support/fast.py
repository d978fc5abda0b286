"""Chooses the tests of `make test-fast`: those that need no server and are not listed as slow."""

import os
from collections import defaultdict

import pytest

from tests.support.requirements import ROOT

SLOW_TESTS = ROOT / "tests/slow.txt"
# For each case of a test, with its fixtures. This keeps the rest under two minutes on two cores.
_SLOW_S = 0.25
_SERVER_FIXTURES = {"kafka", "secured_kafka", "postgres", "kubernetes", "slurm", "browser", "plain_install"}
_NO_SERVERS = bool(os.environ.get("TEST_NO_SERVERS"))


def _function(node_id):
    return node_id.partition("[")[0].partition("@")[0]


def _needs_server(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("database_url") == "postgres" or not _SERVER_FIXTURES.isdisjoint(item.fixturenames)


def choose(config, items):
    slow = set(SLOW_TESTS.read_text().split())
    for item in items:
        if _function(item.nodeid) in slow:
            item.add_marker(pytest.mark.slow)
    if _NO_SERVERS:
        config.hook.pytest_deselected(items=list(filter(_needs_server, items)))
        items[:] = [item for item in items if not _needs_server(item)]


def skip_if_no_servers():
    """For a test that starts a server by itself, which its fixtures don't show."""
    if _NO_SERVERS:
        pytest.skip("needs a server")


def record_slow_tests(reports):
    seconds = defaultdict(lambda: defaultdict(float))
    for report in reports:
        if isinstance(report, pytest.TestReport):
            seconds[_function(report.nodeid)][report.nodeid] += report.duration
    slow = (name for name, cases in seconds.items() if sum(cases.values()) >= _SLOW_S * len(cases))
    SLOW_TESTS.write_text("".join(f"{name}\n" for name in sorted(slow)))
