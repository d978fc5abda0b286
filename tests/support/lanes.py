"""Deals the tests to xdist's processes so that a costly server starts once, and waiting overlaps computing.

A lane is run whole by one process. Lanes are handed out in the order of the tests.
"""

import pytest

# Fixtures that take seconds to start. The tests of each share a lane, and those lanes are the longest.
SERVERS = ("kubernetes", "secured_kafka", "kafka")
# Every other lane is a file. Left to the end, one of these would keep a single core busy, or none.
LONG_FILES = (
    "test_real_set",
    *("test_chaos", "test_compose", "test_install", "test_dashboard", "test_served_demo"),
    *("test_collect_nvml", "test_collect_kernel", "test_collect_bindings", "test_collect_dcgm"),
    *("test_public_data", "test_simulator", "test_store", "test_tables", "test_throttling"),
)
_RANKS = {lane: rank for rank, lane in enumerate((*SERVERS, *LONG_FILES))}


def _lane(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else ()
    servers = (each for each in SERVERS if each in item.fixturenames and each not in parameters)
    return next(servers, item.path.stem)


def deal(items):
    items.sort(key=lambda item: _RANKS.get(_lane(item), len(_RANKS)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_lane(item)))
