"""The node agent: polls the GPUs on a timer, follows the node's logs, and spools the events."""

import asyncio
import contextlib
import logging
import os
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from msgspec.structs import replace

from collectors.bindings.binder import Binder
from collectors.gpus.expected_gpus import ExpectedGpus
from collectors.gpus.host_driver import HostDriver, in_pod
from collectors.gpus.nvml import NvmlSource
from collectors.gpus.reading import Device, GpuSource, NodeReading, as_samples
from collectors.gpus.restarts import ContainerRestarts
from collectors.host import HostLoad, read_ports, read_text
from collectors.kernel.fabric_manager import FabricManagerWatch
from collectors.kernel.xid_gauge import GaugeXids
from collectors.kernel.xids import POLL_S, KernelXids
from collectors.limits import Limits
from collectors.publishing.batching import Batching
from collectors.publishing.sender import Destination
from collectors.publishing.spool import Spool, monotonic_ms
from collectors.settings import CollectSettings
from schemas.cluster import GPU_PROBLEMS, Problem
from schemas.events import Bindings, Boot, Inventory, NodeEvent, Port, Samples, Status
from schemas.text import clean_name, counted

if TYPE_CHECKING:
    from collectors.gpus.operator import OperatorWatch

logger = logging.getLogger(__name__)

# On some adapters every read of a counter writes a line to the kernel log.
_PORTS_EVERY_S = 60
_MAX_PROCESSES = 1024
_MAX_PROBLEMS = 512
# How long the start waits for the operator's labels, and again for the kernel log's backlog.
_START_WAIT_S = 5
_SHED_SHOWN_S = 3600
# A MIG instance's activity takes two readings, so a poll or two without it is normal.
_UNMEASURED_POLLS = 6
_UNMEASURED = (
    "GPU {} shows no activity under MIG, so idle instances go unseen; "
    "before Hopper, that takes --dcgm-url with DCGM_FI_PROF_GR_ENGINE_ACTIVE on"
)


class Poll(NamedTuple):
    at_s: float
    gpus_known: int
    gpus_read: int
    problems: tuple[Problem, ...]


def node_name(settings: CollectSettings) -> str:
    return clean_name(settings.node or socket.gethostname())


def boot_id(settings: CollectSettings) -> str:
    return read_text(Path(settings.proc_dir, "sys/kernel/random/boot_id")) or "unknown"


def _skip_httpx_cli_imports() -> None:
    """Where rich and click are installed, httpx imports them for its command line, which takes 5 MiB."""
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]


def gpu_source(settings: CollectSettings) -> GpuSource:
    if not settings.dcgm_url:
        return NvmlSource(settings.watchdog_s, HostDriver(settings))
    _skip_httpx_cli_imports()
    from collectors.gpus.dcgm import DcgmSource

    return DcgmSource(settings.dcgm_url, settings.watchdog_s, node_name(settings), HostDriver(settings))


async def _wait(event: asyncio.Event, timeout_s: float) -> None:
    # Python 3.11's wait_for can swallow a cancellation that comes as the event is set.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(timeout_s):
            await event.wait()


def _identity(problem: Problem) -> tuple[str, str]:
    """A GPU that broke before the collector started has no id, so only the detail identifies its problem."""
    return problem.kind, problem.gpu or (problem.detail if problem.kind in GPU_PROBLEMS else "")


class Agent:
    def __init__(self, settings: CollectSettings, spool: Spool, destination: Destination) -> None:
        self._settings = settings
        self._spool = spool
        self._destination = destination
        self._node, self._boot_id = node_name(settings), boot_id(settings)
        self._source = gpu_source(settings)
        self._binder = Binder(self._node, Path(settings.proc_dir), Path(settings.kubelet_socket))
        self._kernel = KernelXids(self._node, settings, self._boot_id, spool, self._binder.owners.binding_of)
        self._fabric = FabricManagerWatch(self._node, settings, self._boot_id, spool)
        self.last_poll: Poll | None = None
        self._gauge = GaugeXids(self._node, spool)
        self._limits = Limits(settings)
        self._load = HostLoad(Path(settings.proc_dir))
        self._operator: OperatorWatch | None = None
        self._expected_gpus = ExpectedGpus(self._node, spool)
        self._restarts = ContainerRestarts(HostDriver(settings), spool, self._boot_id) if in_pod() else None
        self._batching = Batching(round(settings.interval_s * 1000), settings.batch_s)
        self._possible_losses = 0
        self._wake = asyncio.Event()
        # The loop's own pool adds a thread now and then, and each keeps memory of its own.
        self._thread = ThreadPoolExecutor(1)
        self._released_until_s = self._ports_due_s = 0.0
        self._shed = 0, 0.0
        self._unmeasured_polls: dict[str, int] = {}
        self._problems: tuple[Problem, ...] = ()

    def release(self) -> None:
        """Let go of the driver for a while, so that a GPU can be reset or the driver unloaded."""
        self._released_until_s = time.monotonic() + self._settings.release_s
        self._wake.set()

    def take_back(self) -> None:
        self._released_until_s = 0
        self._wake.set()

    async def run(self, stop: asyncio.Event) -> None:
        loops: list[asyncio.Task[None]] = []
        try:
            async with asyncio.TaskGroup() as tasks:
                if operator := self._watch_operator():
                    loops.append(tasks.create_task(operator.run()))
                    await _wait(operator.answered, _START_WAIT_S)
                # The first poll comes before the log's backlog, so that old Xids can be tied to their GPUs.
                reading, log_read = await self._poll(), asyncio.Event()
                loops.append(tasks.create_task(self._follow_kernel(log_read)))
                await _wait(log_read, _START_WAIT_S)
                if self._goes_on_after(reading):
                    loops.append(tasks.create_task(self._sample(stop)))
                    await stop.wait()
                for loop in loops:
                    loop.cancel()
            # So that the silence that follows isn't taken for a dead node.
            stopped = Problem("stopped", "the collector was stopped")
            self._spool.add(Status(self._node, (stopped, *self._problems)[:_MAX_PROBLEMS]))
        finally:
            self._kernel.close()
            self._fabric.close()
            self._thread.shutdown(wait=False)
            self._binder.close()
            await self._source.close()

    def _watch_operator(self) -> "OperatorWatch | None":
        account_dir = Path(self._settings.service_account_dir)
        if not self._settings.dcgm_url and in_pod() and os.access(account_dir, os.R_OK):
            _skip_httpx_cli_imports()
            from collectors.gpus.operator import OperatorWatch

            self._operator = OperatorWatch(self._node, account_dir, self._wake.set)
        return self._operator

    async def _follow_kernel(self, log_read: asyncio.Event) -> None:
        while True:
            await self._kernel.poll()
            log_read.set()
            await asyncio.sleep(POLL_S)

    async def _sample(self, stop: asyncio.Event) -> None:
        interval_s, due_s = self._settings.interval_s, time.monotonic()
        while True:
            now_s = time.monotonic()
            due_s += ((now_s - due_s) // interval_s + 1) * interval_s
            await _wait(self._wake, due_s - now_s)
            self._wake.clear()
            if not self._goes_on_after(await self._poll()):
                stop.set()
                return

    def _goes_on_after(self, reading: NodeReading) -> bool:
        """Reports the reading.

        False if the collector should exit, so that a new container gets the driver.
        """
        if self._restarts and self._restarts.is_outdated(reading):
            logger.warning("the driver was upgraded; exiting, so that a new container gets its library")
            return False
        self._report(reading)
        if self._restarts and self._restarts.is_due(reading, time.monotonic()):
            logger.warning("this container can't use the node's driver; exiting, so that a new one gets it")
            return False
        return True

    async def _poll(self) -> NodeReading:
        at_ms = monotonic_ms()
        reading = await self._read_gpus()
        reading.problems = self._expected_gpus.update(reading, time.time())
        known = self._expected_gpus.devices
        bindings = await asyncio.wrap_future(self._thread.submit(self._binder.bind, known))
        ports = await self._ports()
        state: list[NodeEvent] = [Boot(self._node, self._boot_id)]
        if known:
            state.append(Inventory(self._node, tuple(device.info for device in known), self._settings.pool))
            if bindings is not None:
                state.append(Bindings(self._node, bindings))
        with self._spool.together():
            self._send_tick(state, self._samples(reading.devices, ports), at_ms)
            self._kernel.flush()
        await self._fabric.poll_logs()
        self._fabric.check_process(bool(reading.devices), time.monotonic())
        return reading

    def _send_tick(self, state: list[NodeEvent], samples: Samples, at_ms: int) -> None:
        spool = self._spool
        if self._possible_losses != (count := spool.failed_sends + spool.shed):
            self._possible_losses = count
            self._batching.repeat_soon()
        tick = self._batching.tick(state, samples, at_ms / 1000, self._destination.log_at(at_ms))
        for event in tick.events:
            spool.add(event, at_ms, tick.wait_ms)

    async def _read_gpus(self) -> NodeReading:
        reason = self._operator and self._operator.maintenance
        if not reason and time.monotonic() < self._released_until_s:
            reason = "it was asked for with SIGUSR1"
        if not reason:
            return await self._source.poll()
        await self._source.close()
        return NodeReading(problems=[Problem("driver_released", f"the driver is let go, because {reason}")])

    async def _ports(self) -> tuple[Port, ...]:
        if time.monotonic() < self._ports_due_s:
            return ()
        self._ports_due_s = time.monotonic() + _PORTS_EVERY_S
        # Each counter is a command to the adapter's firmware.
        return await asyncio.wrap_future(self._thread.submit(read_ports, Path(self._settings.sys_dir)))

    def _samples(self, devices: list[Device], ports: tuple[Port, ...]) -> Samples:
        processes = [
            replace(process, program=owner.program)
            if (owner := self._binder.owners.get(process.pid))
            else process
            for device in devices
            for process in device.processes
        ]
        samples = as_samples(self._node, round(self._settings.interval_s * 1000), devices)
        return replace(
            samples, processes=tuple(processes[:_MAX_PROCESSES]), host=self._load.read(), ports=ports
        )

    def _report(self, reading: NodeReading) -> None:
        earlier = (
            self._gauge.update(reading.devices, not self._kernel.readable, time.monotonic())
            if self._settings.dcgm_url
            else []
        )
        if self._spool.shed != self._shed[0]:
            self._shed = self._spool.shed, time.monotonic() + _SHED_SHOWN_S
        shed = Problem(
            "spool_full", f"a full spool has shed {counted(self._spool.shed, 'event')}, oldest samples first"
        )
        optional = (
            self._kernel.problem,
            self._fabric.problem,
            self._binder.problem,
            self._operator.problem if self._operator else None,
            self._destination.problem,
            self._spool.problem,
            shed if time.monotonic() < self._shed[1] else None,
        )
        problems = (*reading.problems, *earlier, *self._unmeasured(reading), *filter(None, optional))
        limits = self._limits.update(self._kernel.readable)
        problems = tuple(filterfalse(self._limits.explain, problems))[:_MAX_PROBLEMS]
        before, after = ({_identity(each): each for each in some} for some in (self._problems, problems))
        for key in sorted(after.keys() - before.keys()):
            logger.warning("%s: %s", key[0], after[key].detail)
        for key in sorted(before.keys() - after.keys()):
            logger.info("%s is over: %s", key[0], before[key].detail)
        # A count that grows is not worth a message each tick, least of all in a spool that is full.
        status, has_changed = Status(self._node, problems, limits), after.keys() != before.keys()
        if (wait_ms := self._batching.status_wait_ms(status, has_changed, time.monotonic())) is not None:
            self._spool.add(status, wait_ms=wait_ms)
        self._problems = problems
        self.last_poll = Poll(
            time.monotonic(), len(self._expected_gpus.devices), len(reading.devices), problems
        )

    def _unmeasured(self, reading: NodeReading) -> list[Problem]:
        blind = [
            each.info for each in reading.devices if each.slices and "utilization_pct" not in each.metrics
        ]
        self._unmeasured_polls = {info.id: self._unmeasured_polls.get(info.id, 0) + 1 for info in blind}
        return [
            Problem("utilization_unknown", _UNMEASURED.format(info.index), info.id)
            for info in blind
            if self._unmeasured_polls[info.id] >= _UNMEASURED_POLLS
        ]
