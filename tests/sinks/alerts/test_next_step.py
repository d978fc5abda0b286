"""The command that an alert says to run first does no harm if it is run first."""

from datetime import UTC, datetime

import pytest

from schemas.incidents import GpuRef, Incident, Severity
from sinks.alerts.channels.next_step import next_step

AT = datetime(2026, 3, 2, tzinfo=UTC)
ONE, TWO_NODES = (GpuRef("a", 3),), (GpuRef("a", 3), GpuRef("b", 5))
READ = "On a: nvidia-smi -i 3 -q"


@pytest.mark.parametrize(
    ("action", "gpus", "expected"),
    [
        ("Drain the node, then reset the GPU (`nvidia-smi -r -i 3`).", ONE, READ),
        ("Drain the node and reset its GPUs together (`nvidia-smi -r`).", ONE, READ),
        ("Run `dcgmi diag -r 3` when the GPU is free.", ONE, READ),
        ("Check that `warpvane process` is running.", ONE, READ),
        ("Ask the owner of ada/`touch x` or `nvidia-smi -q; touch x`.", ONE, READ),
        (
            "Unlock it with `nvidia-smi -i 3 --reset-gpu-clocks`.",
            ONE,
            "On a: nvidia-smi -i 3 --reset-gpu-clocks",
        ),
        ("Unlock them with `nvidia-smi -i 3,5 --reset-gpu-clocks`.", TWO_NODES, READ),
        (
            "Read the log (`journalctl -u nvidia-fabricmanager`).",
            TWO_NODES,
            "On a: journalctl -u nvidia-fabricmanager",
        ),
        ("Read it (`nvidia-smi -i '?' -q`).", (GpuRef("a"),), "On a: nvidia-smi -q"),
        ("Run `warpvane doctor` where the collector runs.", ONE, "On a: warpvane doctor"),
        ("`warpvane reclaim` plans which to evict.", (), "warpvane reclaim --cluster prod"),
    ],
)
def test_the_first_command(action, gpus, expected):
    incident = Incident(
        id="1", cluster="prod", kind="xid", subject="a", severity=Severity.CRITICAL, gpus=gpus, summary="",
        started_at=AT, opened_at=AT, updated_at=AT, action=action, first_command="nvidia-smi{gpus} -q",
    )  # fmt: skip
    assert str(next_step(incident)) == expected
