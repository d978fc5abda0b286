"""A node, as its collector sees it."""

import uuid
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

import numpy as np

from schemas.cluster import Problem
from schemas.events import Binding, GpuInfo, Inventory, Port, Slice
from warpvane.simulator.hardware import Kit

_BUSES = (0x18, 0x2A, 0x3A, 0x5D, 0x9A, 0xAB, 0xBA, 0xDB)
_PORTS = 4
_PORT_ERRORS = {
    "local_link_integrity_errors": 4,
    "excessive_buffer_overrun_errors": 4,
    "link_downed": 8,
    "link_error_recovery": 8,
    "symbol_error": 16,
    "port_rcv_errors": 16,
    "port_xmit_discards": 16,
    "port_xmit_wait": 32,
    "rnr_nak_retry_err": 32,
    "sent_bytes": 62,
    "received_bytes": 62,
}


class GpuProcess(NamedTuple):
    """A process, with its part of the GPU's memory and work."""

    gpu_index: int
    pid: int
    program: str
    part: float = 1


@dataclass
class NetworkPort:
    name: str
    state: str = "active"
    counters: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_PORT_ERRORS, 0))

    def reading(self) -> Port:
        readable = {
            name: count for name, count in self.counters.items() if count < 2 ** _PORT_ERRORS[name] - 1
        }
        return Port(self.name, "InfiniBand", self.state, 400 if self.state == "active" else 10, readable)


class Node:
    def __init__(self, name: str, kit: Kit, first_slot: int, size: int, pool: str, rng: Random) -> None:
        self.kit, self.pool, self._rng = kit, pool, rng
        self.first_slot = first_slot
        self.slots = np.arange(first_slot, first_slot + size)
        self.bindings: dict[str, Binding] = {}
        self.processes: dict[str, list[GpuProcess]] = {}
        self.slices: tuple[Slice, ...] = ()
        self.problems: tuple[Problem, ...] = ()
        # By index.
        self.unreadable: set[int] = set()
        # Readings that stay at one value whatever the GPU does, by index and metric.
        self.stuck_readings: dict[tuple[int, str], float] = {}
        # Without bindings nothing says whose a GPU is, and the collector guesses from the readings.
        self.has_bindings = True
        self.up = self.collecting = True
        # Whether a state snapshot has changed since it was last sent.
        self.changed = True
        self.has_failed_a_job = False
        self.ports = [NetworkPort(f"mlx5_{number}/1") for number in range(_PORTS if kit.model.nvlinks else 0)]
        for port in self.ports:
            port.counters |= {
                "link_downed": rng.choice((0, 0, 0, 1, 2)),
                "symbol_error": rng.choice((0, 0, 7)),
            }
        self.become(name)

    def become(self, name: str) -> None:
        """Another machine takes this one's place."""
        self.name, model = name, self.kit.model
        self.ids = tuple(f"GPU-{self._new_id()}" for _ in self.slots)
        total_mib = model.memory_mib if "memory_used_mib" in self.kit.metrics else None
        gpus = (
            GpuInfo(id, index, id, model.name, f"0000:{bus:02x}:00", memory_total_mib=total_mib)
            for index, (id, bus) in enumerate(zip(self.ids, _BUSES, strict=False))
        )
        self.inventory = Inventory(name, tuple(gpus))
        self.boot()

    def boot(self) -> None:
        self.boot_id, self.log_seq = self._new_id(), 2000
        self.problems, self.unreadable, self.up = (), set(), True
        self.restart_collector()

    def restart_collector(self) -> None:
        self.collector_run, self.seq = self._new_id()[:13], 0
        self.collecting = self.changed = True

    def _new_id(self) -> str:
        return str(uuid.UUID(int=self._rng.getrandbits(128)))
