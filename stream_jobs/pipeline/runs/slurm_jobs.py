"""Makes attempts of Slurm's jobs. Each start of a job is one, and the job's first part says how it ends."""

from collections import defaultdict
from collections.abc import Callable

from schemas.cluster import SLURM_GPU, Pod, SlurmJob
from schemas.runs import REQUEUED, Attempt, Exit
from schemas.text import clean_name
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.runs.attempts import Attempts
from stream_jobs.pipeline.runs.exits import no_later, outcome_of
from stream_jobs.pipeline.runs.owners import set_owner

_LOST_STATES = ("DOWN", "NOT_RESPONDING")
# A preemptor starts once its victim has stopped, which Slurm allows 30 s for by default.
_DISPLACED_WITHIN_MS = 90_000


class SlurmRuns:
    def __init__(
        self, attempts: Attempts, cache: ClusterCache, place: Callable[[Attempt, str], None]
    ) -> None:
        self._attempts = attempts
        self._cache = cache
        self._place = place
        self._has_news = False

    def note(self, before: Pod | None, after: Pod | None, now_ms: int) -> None:
        if after is None or after.slurm is None:
            if before and before.name == before.run and (attempt := self._started(before.run)):
                self._attempts.end(attempt, Exit(now_ms, "unknown"), now_ms)
        elif after.state == "waiting":
            self._requeue(after, now_ms, before.exit_reason if before else "")
        elif after.state == "finished":
            if not (before and before.state == "finished"):
                self._finish(after, after.slurm, now_ms)
        # While a job is cleaned up, its start and its nodes are no longer those of its attempt.
        elif "COMPLETING" not in after.reason:
            self._run(after, after.slurm, now_ms)
        elif (attempt := self._started(after.run)) and after.restarts > attempt.restarts:
            self._requeue(after, now_ms, after.exit_reason)

    def adopt(self, job: Pod, now_ms: int) -> None:
        """For a job that was stored before its run was."""
        attempt = self._started(job.run)
        if attempt is None or job.node not in attempt.gpus:
            self.note(None, job, now_ms)

    def _started(self, run: str) -> Attempt | None:
        attempt = self._attempts.running(run)
        return attempt if attempt and attempt.source == "slurm" else None

    def _run(self, job: Pod, slurm: SlurmJob, now_ms: int) -> Attempt:
        if (attempt := self._started(job.run)) and job.restarts > attempt.restarts:
            self._requeue(job, no_later(slurm.started_ms, now_ms))
        attempt = self._started(job.run) or self._begin(job, slurm, now_ms)
        if job.node and job.state != "finished":
            attempt.requested_gpus[job.node] = job.requests.get(SLURM_GPU, 0)
        for node in filter(None, (job.node, *map(self._cache.collectors_name, map(clean_name, slurm.nodes)))):
            self._place(attempt, node)
        if not attempt.requested_gpus:
            attempt.requested_gpus[job.node] = job.requests.get(SLURM_GPU, 0)
        self._attempts.touch(attempt)
        return attempt

    def _begin(self, job: Pod, slurm: SlurmJob, now_ms: int) -> Attempt:
        started_ms, self._has_news = no_later(slurm.started_ms, now_ms), True
        # Its node may have seen it start, or even end, before the controller was asked.
        seen = [each for each in self._attempts.of(job.run) if each.source == "bindings"]
        seen = [each for each in seen if each.ended_ms is None or each.ended_ms >= started_ms]
        for each in seen:
            self._attempts.withdraw(each)
        attempt = self._attempts.begin(
            *(job.run, "slurm", started_ms, job.restarts),
            restarts=job.restarts,
            queued_ms=no_later(slurm.queued_ms, started_ms) if slurm.queued_ms else None,
            gpus={node: gpus for each in seen for node, gpus in each.gpus.items()},
            full_gpu=next((each.full_gpu for each in seen if each.full_gpu), None),
        )
        set_owner(attempt, job)
        return attempt

    def _finish(self, job: Pod, slurm: SlurmJob, now_ms: int) -> None:
        earlier = [each for each in self._attempts.of(job.run) if each.source == "slurm"]
        if not self._started(job.run) and any(each.started_ms >= slurm.started_ms for each in earlier):
            return
        attempt, at_ms = self._run(job, slurm, now_ms), no_later(slurm.ended_ms, now_ms)
        node = self._cache.collectors_name(slurm.failed_node)
        if job.exit_reason == "NODE_FAIL":
            node = node or self._lost_node(attempt)
        outcome = outcome_of(job.exit_reason, job.exit_code)
        self._attempts.end(attempt, Exit(at_ms, outcome, job.exit_reason, job.exit_code, node=node), at_ms)

    def _requeue(self, job: Pod, now_ms: int, reason: str = "") -> None:
        """Slurm shows a preemption only until the job has stopped, and a lost node only by its state."""
        if attempt := self._started(job.run):
            node, self._has_news = self._lost_node(attempt), True
            reason = reason or ("NODE_FAIL" if node else REQUEUED)
            at_ms = job.exited_ms if attempt.started_ms < job.exited_ms < now_ms else now_ms
            self._attempts.end(attempt, Exit(at_ms, "failed", reason, job.exit_code, node=node), at_ms)

    def find_displaced(self) -> None:
        """Once a preempted job has stopped, only the job that took its place shows why it was requeued."""
        if not self._has_news:
            return
        self._has_news = False
        requeued = {
            each.run: each
            for each in self._attempts.by_id.values()
            if each.exit and each.exit.reason == REQUEUED and not each.displaced_by
        }
        if not requeued:
            return
        jobs = [(each, each.slurm) for each in self._cache.all() if isinstance(each, Pod) and each.slurm]
        # Slurm preempts only between partitions or between QOS.
        queues = {job.run: (slurm.partition, slurm.qos) for job, slurm in jobs if job.run in requeued}
        on_node = defaultdict(list)
        for job, slurm in jobs:
            on_node[job.node].append((slurm.started_ms, job.run, (slurm.partition, slurm.qos)))
        for run, own_queue in queues.items():
            attempt = requeued[run]
            for started_ms, other, queue in sorted(each for node in attempt.gpus for each in on_node[node]):
                after_ms = started_ms - (attempt.ended_ms or 0)
                if other != run and queue != own_queue and 0 <= after_ms <= _DISPLACED_WITHIN_MS:
                    attempt.displaced_by = clean_name(other)
                    self._attempts.touch(attempt)
                    break

    def _lost_node(self, attempt: Attempt) -> str:
        listed = filter(None, map(self._cache.node, attempt.nodes))
        lost = (
            each.name for each in listed if each.slurm and any(o in each.slurm.state for o in _LOST_STATES)
        )
        return next(lost, "")

    def note_node_change(self, name: str) -> None:
        """A node's state may be in a later bucket than its job's."""
        for attempt in self._attempts.by_id.values():
            exit = attempt.exit
            if not (exit and exit.reason in (REQUEUED, "NODE_FAIL") and not exit.node):
                continue
            if name in attempt.gpus and (node := self._lost_node(attempt)):
                attempt.exit = Exit(exit.at_ms, "failed", "NODE_FAIL", exit.code, node=node)
                self._attempts.touch(attempt)
