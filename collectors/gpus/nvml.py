"""Samples through NVML in a child process under a watchdog, since a stuck driver call can't be cancelled."""

import asyncio
import contextlib
import sys
import time
from asyncio.subprocess import PIPE, Process
from typing import NamedTuple

import msgspec

from collectors.gpus.host_driver import HostDriver
from collectors.gpus.nvml_protocol import Answer, Failed, Read, Started
from collectors.gpus.reading import NodeReading
from schemas.cluster import Problem
from schemas.events import GpuInfo

# Without persistence mode, starting NVML and opening a GPU take seconds each.
_START_FACTOR = 6
# A GPU in trouble is tried ever less often, up to this many watchdog periods apart. Each try costs a
# new sampler, and so costs the healthy GPUs one tick of the metrics that need two readings.
_RETRY_FACTOR = 60
# A process that is stuck in the driver can't be killed. Making more would only fill the node.
_MAX_STUCK_CHILDREN = 4
_MAX_ANSWER_BYTES = 1 << 22
_HUNG = Failed("gpu_hung", "an NVML call doesn't return", whole_driver=False)
_decode_answer = msgspec.json.Decoder(Answer).decode


class _SetAside(NamedTuple):
    failure: Failed
    periods: int
    until_s: float
    child: Process


class NvmlSource:
    def __init__(self, watchdog_s: float, driver: HostDriver) -> None:
        self._driver = driver
        self._watchdog_s = watchdog_s
        self._child: Process | None = None
        self._killed: list[Process] = []
        self._count = 0
        self._opened: set[int] = set()
        # A lost GPU can't give its id.
        self._known: dict[int, GpuInfo] = {}
        self._aside: dict[int, _SetAside] = {}

    async def poll(self) -> NodeReading:
        reading, index, let_go = NodeReading(), 0, False
        while self._child or not (problem := await self._start()):
            if index >= self._count:
                break
            backing_off = self._backing_off(index)
            answer = backing_off or await self._read(index)
            if isinstance(answer, Read):
                self._known[index] = answer.device.info
                reading.devices.append(answer.device)
                let_go |= answer.mig_change_pending
            elif answer.whole_driver:
                reading.problems.append(Problem(answer.kind, answer.detail))
                let_go = True
                break
            else:
                known = self._known.get(index)
                reading.problems.append(
                    Problem(answer.kind, f"GPU {index}: {answer.detail}", known.id if known else "")
                )
                # Otherwise an operator who comes to reset a broken GPU would find it in use by the collector.
                let_go |= not backing_off and self._child is not None
            index += 1
        else:
            reading.problems.append(problem)
        if let_go:
            await self._end_child()
        return reading

    async def _start(self) -> Problem | None:
        self._killed = [child for child in self._killed if child.returncode is None]
        if len(self._killed) >= _MAX_STUCK_CHILDREN:
            return Problem("driver_hung", f"{len(self._killed)} sampler processes are stuck in the driver")
        # -P keeps a folder named like one of our packages, in the working directory, from being imported.
        command = sys.executable, "-P", "-m", "collectors.gpus.nvml_sampler"
        self._child = await asyncio.create_subprocess_exec(
            *command, stdin=PIPE, stdout=PIPE, limit=_MAX_ANSWER_BYTES
        )
        self._opened.clear()
        answer = await self._receive(_START_FACTOR * self._watchdog_s)
        if isinstance(answer, Started) and answer.gpus:
            if answer.gpus != self._count:
                # The indexes have shifted, so what we knew by index no longer holds.
                self._count, self._known, self._aside = answer.gpus, {}, {}
            return None
        await self._end_child()
        if isinstance(answer, Failed):
            kind = "driver_hung" if answer.kind == "gpu_hung" else answer.kind
            return self._driver.explain(Problem(kind, answer.detail))
        return Problem("no_gpus", "the driver is loaded but has no GPU")

    def _backing_off(self, index: int) -> Failed | None:
        """A GPU is not retried while its last sampler is stuck on it, since a new one would stick too."""
        aside = self._aside.get(index)
        if aside and (time.monotonic() < aside.until_s or aside.child.returncode is None):
            return aside.failure
        return None

    async def _read(self, index: int) -> Read | Failed:
        child = self._child
        assert child is not None
        assert child.stdin is not None
        child.stdin.write(b"%d\n" % index)
        before = self._aside.pop(index, None)
        answer = await self._receive(self._watchdog_s * (1 if before or index in self._opened else 2))
        assert not isinstance(answer, Started)
        self._opened.add(index)
        if isinstance(answer, Failed) and not answer.whole_driver:
            periods = min(2 * before.periods, _RETRY_FACTOR) if before else 1
            until_s = time.monotonic() + periods * self._watchdog_s
            self._aside[index] = _SetAside(answer, periods, until_s, child)
        return answer

    async def _receive(self, timeout_s: float) -> Answer:
        assert self._child is not None
        assert self._child.stdout is not None
        try:
            async with asyncio.timeout(timeout_s):
                return _decode_answer(await self._child.stdout.readline())
        except TimeoutError:
            failure = _HUNG
        except (ValueError, msgspec.DecodeError):
            failure = Failed("gpu_unreadable", "the sampler process crashed", whole_driver=False)
        await self._end_child()
        return failure

    async def close(self) -> None:
        # The driver is let go for a repair, after which every GPU deserves a try at once.
        self._aside = {index: aside._replace(until_s=0) for index, aside in self._aside.items()}
        await self._end_child()

    async def _end_child(self) -> None:
        """The library stays loaded after its shutdown call, so only ending the process frees the driver."""
        child, self._child = self._child, None
        if child is None:
            return
        self._killed.append(child)
        with contextlib.suppress(ProcessLookupError, TimeoutError):
            child.kill()
            async with asyncio.timeout(1):
                await child.wait()
