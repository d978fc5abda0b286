"""Turns each tick's readings into the messages that the nodes' collectors would send."""

from collections.abc import Iterator

import numpy as np

from collectors.bindings.exporter_labels import as_bindings, unnamed_allocations
from collectors.bindings.inferred_runs import UnnamedRuns
from collectors.gpus.reading import Device
from schemas.events import Binding, Bindings, Boot, Event, Message, Port, Process, Record, Samples, Status
from warpvane.simulator.gpus import Column
from warpvane.simulator.hardware import ALL_METRICS
from warpvane.simulator.nodes import Node
from warpvane.simulator.world import World

_RESEND_MS = 60_000
_LOST_SAMPLES = 0.002
_SAMPLES_WITH_A_HOLE = 0.005
_HOST_MEMORY_MIB = 1_031_000
_NVLINK = ALL_METRICS.index("nvlink_tx_mib_s")


class Collector:
    """One node's collector. It samples at its own phase of the interval."""

    def __init__(self, node: Node, phase_ms: int, interval_ms: int) -> None:
        self.node, self.phase_ms, self._interval_ms = node, phase_ms, interval_ms
        self._metrics = node.kit.metrics
        self._has_agent, self._has_processes = node.kit.has_agent, node.kit.has_processes
        self._rows = slice(node.first_slot, node.first_slot + len(node.slots))
        columns = [ALL_METRICS.index(name) for name in self._metrics]
        self._cells = (np.arange(len(node.slots))[:, None] * len(ALL_METRICS) + columns).ravel()
        self._utilization = self._metrics.index("utilization_pct")
        self._unnamed = UnnamedRuns(node.name)
        self._guessed: tuple[Binding, ...] = ()
        self._last_sent: dict[type, Event] = {}
        self._run = ""
        self._resend_at_ms = 0

    def events(self, time_ms: int, readings: Column, chance: float) -> list[Event]:
        node = self.node
        due = time_ms >= self._resend_at_ms or node.collector_run != self._run
        samples = self._samples(readings[self._rows], chance, due) if chance >= _LOST_SAMPLES else None
        if samples and not node.has_bindings:
            self._guess_bindings(samples, time_ms)
        events = self._snapshots(due) if due or node.changed else []
        if due:
            self._resend_at_ms, self._run = time_ms + _RESEND_MS, node.collector_run
        return [*events, samples] if samples else events

    def _guess_bindings(self, samples: Samples, time_ms: int) -> None:
        """With the real collector's code, since a wrong guess leads to false alerts."""
        infos, width = {gpu.id: gpu for gpu in self.node.inventory.gpus}, len(samples.metrics)
        devices = []
        for row, id in enumerate(samples.gpus):
            cells = zip(samples.metrics, samples.values[row * width : (row + 1) * width], strict=True)
            devices.append(Device(infos[id], {name: value for name, value in cells if value is not None}))
        self._guessed = as_bindings(unnamed_allocations(self._unnamed.update(devices, time_ms / 1000)))
        self.node.changed = True

    def _snapshots(self, due: bool) -> list[Event]:
        node = self.node
        bindings = tuple(node.bindings.values()) if node.has_bindings else self._guessed
        snapshots: list[Event] = [node.inventory, Bindings(node.name, bindings)]
        if self._has_agent:
            snapshots = [Boot(node.name, node.boot_id), *snapshots, Status(node.name, node.problems)]
        changed = (
            snapshots
            if due
            else [snapshot for snapshot in snapshots if self._last_sent[type(snapshot)] != snapshot]
        )
        self._last_sent, node.changed = {type(snapshot): snapshot for snapshot in snapshots}, False
        return changed

    def _samples(self, own: Column, chance: float, with_ports: bool) -> Samples:
        node, width = self.node, len(self._metrics)
        ids, values = node.ids, own.take(self._cells).tolist()
        processes = self._processes(values) if self._has_processes else ()
        cpu_busy_pct = round(3 + 0.3 * values[self._utilization] + 4 * chance, 1)
        for (index, metric), stuck_at in node.stuck_readings.items():
            values[index * width + self._metrics.index(metric)] = stuck_at
        if chance > 1 - _SAMPLES_WITH_A_HOLE:
            values[int(chance * 1e9) % len(values)] = None
        if node.unreadable:
            ids = tuple(id for index, id in enumerate(ids) if index not in node.unreadable)
            values = [value for cell, value in enumerate(values) if cell // width not in node.unreadable]
        metrics = self._metrics if ids else ()
        if not self._has_agent:
            return Samples(node.name, self._interval_ms, ids, metrics, values)
        host = {"cpu_busy_pct": cpu_busy_pct, "memory_total_mib": _HOST_MEMORY_MIB}
        ports = self._ports(own.item(0, _NVLINK)) if with_ports else ()
        return Samples(
            node.name, self._interval_ms, ids, metrics, values, processes, node.slices, host, ports
        )

    def _processes(self, values: list[float]) -> tuple[Process, ...]:
        node, width, utilization = self.node, len(self._metrics), self._utilization
        memory = self._metrics.index("memory_used_mib")
        return tuple(
            [
                Process(
                    node.ids[index],
                    pid,
                    program,
                    values[index * width + memory] * part // 1,
                    values[index * width + utilization] * part // 1,
                )
                for processes in node.processes.values()
                for index, pid, program, part in processes
                if index not in node.unreadable
            ]
        )

    def _ports(self, nvlink_mib_s: float) -> tuple[Port, ...]:
        # About a tenth of a collective's traffic leaves the node.
        moved_bytes = int(nvlink_mib_s * 2**20 * _RESEND_MS / 1000 / 10)
        for port in self.node.ports:
            if moved_bytes and port.state == "active":
                port.counters["sent_bytes"] += moved_bytes
                port.counters["received_bytes"] += moved_bytes
                port.counters["port_xmit_wait"] += moved_bytes >> 22
        return tuple([port.reading() for port in self.node.ports])


def records(world: World) -> Iterator[Record]:
    """The cluster's log, in the order of time."""
    spec, interval_ms = world.spec, world.spec.interval_s * 1000
    phases_ms = (world.noise.random(len(world.nodes)) * interval_ms).astype(int).tolist()
    collectors = [Collector(*each, interval_ms) for each in zip(world.nodes, phases_ms, strict=True)]
    collectors.sort(key=lambda collector: collector.phase_ms)
    name, watcher_seq = spec.name, 0

    def sent(node: Node, time_ms: int, event: Event) -> Record:
        node.seq += 1
        run = f"{name}/{node.collector_run}"
        return Record(time_ms, Message(1, run, node.seq, 0, event, time_ms - spec.start_ms))

    for tick_ms in range(spec.start_ms, world.end_ms, interval_ms):
        world.tick_ms = tick_ms
        world.timeline.run_until((tick_ms - spec.start_ms) / 1000)
        for state in world.kubernetes.states(tick_ms):
            yield Record(tick_ms, Message(1, f"{name}/watcher", watcher_seq, 0, state))
            watcher_seq += 1
        for node, xid in world.xids:
            yield sent(node, tick_ms, xid)
        world.xids.clear()
        readings = world.gpus.read(tick_ms / 1000, spec.interval_s)
        world.progress.advance(spec.interval_s)
        for collector, chance in zip(collectors, world.noise.random(len(collectors)).tolist(), strict=True):
            node, time_ms = collector.node, tick_ms + collector.phase_ms
            if node.up and node.collecting:
                world.truth.sampled_gpu_s += len(node.ids) * spec.interval_s
                for event in collector.events(time_ms, readings, chance):
                    yield sent(node, time_ms, event)
    world.progress.end_all()
