"""Deals the tests to xdist's processes so that a costly server starts once, and waiting overlaps computing.

A lane is run whole by one process. Lanes are handed out in the order of the tests.
"""

import pytest

# Fixtures that take seconds to start. The tests of each share a lane, and those lanes are the longest.
SERVERS = ("kubernetes", "plain_install", "secured_kafka", "kafka")
# Every other lane is a file. Left to the end, one of these would keep a single core busy, or none.
LONG_FILES = (
    *("system/test_no_fault_goes_unheard", "warpvane/web/test_api_fuzzed"),
    *("warpvane/services/test_backfill", "warpvane/services/test_fleet_watch"),
    *("system/test_real_recordings", "system/test_chaos_schedule", "deploy/test_compose"),
    *("warpvane/web/test_dashboard", "warpvane/cli/test_demo_server"),
    *("collectors/gpus/test_nvml", "collectors/kernel/test_following", "collectors/bindings/test_binder"),
    *("collectors/gpus/test_dcgm", "system/test_public_data", "warpvane/simulator/test_fleet"),
    *("sinks/database/test_store", "collectors/recordings/tables/test_reader"),
    "detectors/hardware/test_throttling",
)
_RANKS = {lane: rank for rank, lane in enumerate((*SERVERS, *LONG_FILES))}


def _lane(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else ()
    servers = (each for each in SERVERS if each in item.fixturenames and each not in parameters)
    return next(servers, item.nodeid.partition(".py")[0].removeprefix("tests/"))


def deal(items):
    items.sort(key=lambda item: _RANKS.get(_lane(item), len(_RANKS)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(_lane(item)))
