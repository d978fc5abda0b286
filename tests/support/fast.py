"""Chooses the tests of `make test-fast`, which sets TEST_NO_SERVERS."""

import os

import pytest

_SERVER_FIXTURES = {"kafka", "secured_kafka", "postgres", "kubernetes", "browser", "plain_install"}
_NO_SERVERS = bool(os.environ.get("TEST_NO_SERVERS"))


def _needs_server(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return parameters.get("database_url") == "postgres" or not _SERVER_FIXTURES.isdisjoint(item.fixturenames)


def deselect(config, items):
    if _NO_SERVERS:
        config.hook.pytest_deselected(items=list(filter(_needs_server, items)))
        items[:] = [item for item in items if not _needs_server(item)]


def skip_if_no_servers():
    """For a test that starts a server by itself, which its fixtures don't show."""
    if _NO_SERVERS:
        pytest.skip("needs a server")
