"""Reads a Slurm cluster's jobs and nodes at intervals, and reports them."""

import asyncio
import logging
import time
from collections.abc import Iterable, Sequence

from collectors.cluster.buckets import BucketReporter
from collectors.publishing.spool import Spool
from collectors.settings import SlurmSettings
from collectors.slurm.controller import SlurmError, read_controller
from collectors.slurm.jobs import read_jobs
from collectors.slurm.nodes import read_node
from collectors.slurm.records import Job, Node
from schemas.cluster import WATCHER_NAME, ClusterNode, Pod, WatchedObject, Watcher
from schemas.errors import UserError
from schemas.text import counted

logger = logging.getLogger(__name__)

# A controller that answers slowly is asked less often, but soon enough to see each job's end.
_REST_PER_READ = 5
# While the broker is away, so many ended jobs wait to be reported.
_MAX_ENDED = 20_000


def read_objects(jobs: Iterable[Job], nodes: Iterable[Node]) -> list[Pod | ClusterNode]:
    return [*read_jobs(jobs), *filter(None, map(read_node, nodes))]


def summarize(objects: Sequence[Pod | ClusterNode]) -> str:
    jobs = {each.run: each.slurm.jobs for each in objects if isinstance(each, Pod) and each.slurm}
    nodes = sum(isinstance(each, ClusterNode) for each in objects)
    return f"{counted(nodes, 'GPU node')} and {counted(sum(jobs.values()), 'GPU job')}"


class SlurmWatcher:
    def __init__(self, settings: SlurmSettings, spool: Spool) -> None:
        self._interval_s = settings.interval_s
        self._spool = spool
        self._reporter = BucketReporter(spool)
        self._objects: list[Pod | ClusterNode] = []
        # By key, the jobs whose end was read but could not be reported. Slurm forgets them within minutes.
        self._ended: dict[str, Pod] = {}
        self._error = ""

    async def run(self, stop: asyncio.Event) -> None:
        tasks: list[asyncio.Task[object]] = [
            asyncio.create_task(self._follow()),
            asyncio.create_task(stop.wait()),
        ]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        for task in done:
            task.result()
        if not self._reporter.has_reported:
            raise UserError(f"the cluster was never read: {self._error or 'we were stopped too soon'}")

    def problem(self) -> str | None:
        if self._error or not self._reporter.has_reported:
            return f"Slurm can't be read: {self._error or 'no answer has come yet'}"
        return None

    async def _follow(self) -> None:
        while True:
            began_s = time.monotonic()
            await self.poll()
            took_s = time.monotonic() - began_s
            await asyncio.sleep(min(max(_REST_PER_READ * took_s, self._interval_s), 2 * self._interval_s))

    async def poll(self) -> None:
        await self._read()
        # State snapshots need no backlog: while the broker is away, only the ends of jobs are kept.
        if not self._spool.is_empty:
            self._keep_ended()
        elif self._reporter.has_reported or not self._error:
            self._reporter.report(self._known, is_fresh=not self._error)
            self._ended.clear()

    async def _read(self) -> None:
        try:
            self._objects = read_objects(*await read_controller())
        except SlurmError as error:
            if str(error) != self._error:
                logger.warning("Slurm can't be read, so its last answer stands: %s", error)
            self._error = str(error)
            return
        if self._error or not self._reporter.has_reported:
            logger.info("found %s", summarize(self._objects))
        self._error = ""

    def _keep_ended(self) -> None:
        for each in self._objects:
            if isinstance(each, Pod) and each.state == "finished" and len(self._ended) < _MAX_ENDED:
                self._ended[each.key] = each

    def _known(self, stated_ms: int) -> list[WatchedObject]:
        unread = ("slurm",) if self._error else ()
        watcher = Watcher(
            name=WATCHER_NAME, state="ok", stated_ms=stated_ms, unread=unread, scheduler="slurm"
        )
        listed = {each.key for each in self._objects} if self._ended else ()
        forgotten = (job for key, job in self._ended.items() if key not in listed)
        return [*self._objects, *forgotten, watcher]
