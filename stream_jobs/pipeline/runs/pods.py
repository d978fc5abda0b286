"""Makes attempts of Kubernetes's pods. Ranks share an attempt until one fails and something starts anew."""

from collections.abc import Callable

from msgspec.structs import replace

from schemas.clock import MINUTE_MS
from schemas.cluster import Pod, QueuedWork
from schemas.runs import Attempt, Exit, RunPod
from schemas.text import clean_name
from schemas.vendors import is_whole_gpu
from stream_jobs.pipeline.runs.attempts import Attempts
from stream_jobs.pipeline.runs.exits import first_exit, no_later, pod_exit, removal_exit
from stream_jobs.pipeline.runs.owners import set_owner

# Pods that are made this soon after a queue admitted their workload have waited in that queue.
_ADMITTED_WITHIN_MS = 2 * MINUTE_MS
# Kubelet may list a pod's GPUs for a while after the pod has gone.
_LINGERS_MS = 10 * MINUTE_MS


def _is_alive(pod: Pod | None) -> bool:
    return bool(pod and pod.node and pod.state != "finished" and not pod.reason.endswith("CrashLoopBackOff"))


def _queue_key(work: Pod | QueuedWork) -> str:
    return f"{work.namespace}/{work.workload}/{work.cron_run}"


class PodRuns:
    def __init__(self, attempts: Attempts, place: Callable[[Attempt, str], None]) -> None:
        """`place` adds a node to an attempt."""
        self._attempts = attempts
        self._place = place
        # When Kueue or Volcano began to hold a workload back, and when it let it go.
        self.queued_ms: dict[str, tuple[int, int | None]] = {}
        # The pods that have lately been deleted, by namespace and name.
        self.removed_ms: dict[str, int] = {}
        self._exited: dict[str, Attempt] = {}

    def note_queued(self, before: QueuedWork | None, after: QueuedWork | None, now_ms: int) -> None:
        if after is None or after.state == "finished":
            if work := after or before:
                self.queued_ms.pop(_queue_key(work), None)
        elif after.state == "waiting" and before and before.state != "waiting":
            self.queued_ms[_queue_key(after)] = now_ms, None
        elif after.state == "running" and before and before.state == "waiting":
            since_ms, admitted_ms = self.queued_ms.get(_queue_key(after), (after.created_ms, None))
            self.queued_ms[_queue_key(after)] = after.created_ms if admitted_ms else since_ms, now_ms

    def note(self, before: Pod | None, after: Pod | None, now_ms: int) -> None:
        if before and after and before.uid == after.uid and before.run != after.run:
            self._disown(before)
            before = None
        if before and (after is None or after.uid != before.uid):
            if _is_alive(before):
                self._exit(before, removal_exit(before, now_ms))
            self.removed_ms[f"{before.namespace}/{before.name}"] = now_ms
            before = None
        if after is None or not after.node or (before and before.state == "finished"):
            return
        is_new = before is None or not before.node
        has_restarted = before is not None and after.restarts > before.restarts
        if _is_alive(before) and (has_restarted or not _is_alive(after)):
            self._exit(after, pod_exit(after, now_ms))
        elif not _is_alive(after) and (is_new or has_restarted):
            self._begin(after, now_ms, is_new)
            self._exit(after, pod_exit(after, now_ms))
        if _is_alive(after) and (has_restarted or not _is_alive(before)):
            self._begin(after, now_ms, is_new)
        elif before and before.team != after.team and (attempt := self._attempts.running(after.run)):
            set_owner(attempt, after)
            self._attempts.touch(attempt)

    def forget_removed(self, now_ms: int) -> None:
        self.removed_ms = {
            key: at_ms for key, at_ms in self.removed_ms.items() if now_ms - at_ms < _LINGERS_MS
        }

    def adopt(self, pod: Pod, now_ms: int) -> None:
        """For a pod that was stored before its run was."""
        attempt = self._attempts.running(pod.run)
        if _is_alive(pod) and not (attempt and pod.name in attempt.pods):
            self._begin(pod, now_ms, is_new=True)

    def end_exited(self) -> None:
        """Ends each attempt whose last pod has exited. Call it once for many pods, as a job has thousands."""
        exited, self._exited = self._exited, {}
        for attempt in exited.values():
            exits = [each.exit for each in attempt.pods.values() if each.exit]
            if attempt.ended_ms is None and len(exits) == len(attempt.pods):
                self._end(attempt, max(each.at_ms for each in exits))

    def _end(self, attempt: Attempt, ended_ms: int) -> None:
        exit = first_exit(each.exit for each in attempt.pods.values() if each.exit)
        self._attempts.end(attempt, exit or Exit(ended_ms, "unknown"), ended_ms)

    def _disown(self, pod: Pod) -> None:
        if (attempt := self._attempts.running(pod.run)) and attempt.pods.pop(pod.name, None):
            self._attempts.touch(attempt)
            if not attempt.pods:
                self._attempts.withdraw(attempt)

    def _begin(self, pod: Pod, now_ms: int, is_new: bool) -> None:
        attempt, started_ms = self._attempts.running(pod.run), no_later(pod.started_ms, now_ms)
        survivors: dict[str, RunPod] = {}
        requested: dict[str, float] = {}
        if attempt and (attempt.exit or pod.name in attempt.pods):
            survivors = {
                name: replace(each, survived=True)
                for name, each in attempt.pods.items()
                if not each.exit and name != pod.name
            }
            requested = {name: attempt.requested_gpus.get(name, 0) for name in survivors}
            exits_ms = [each.exit.at_ms for each in attempt.pods.values() if each.exit]
            self._end(attempt, max([*exits_ms, *[started_ms] * bool(survivors)], default=started_ms))
            attempt = None
        if attempt is None:
            earlier = self._attempts.of(pod.run)
            started_ms = max([started_ms, *(each.ended_ms or 0 for each in earlier)])
            attempt = self._attempts.begin(
                *(pod.run, "kubernetes", started_ms, pod.uid, pod.restarts),
                restarts=max([pod.restarts, *(each.restarts + 1 for each in earlier)]),
                queued_ms=no_later(self._queued_ms(pod), started_ms)
                if is_new and pod.created_ms and not pod.restarts
                else None,
                batch_job=pod.cron_run or (clean_name(pod.workload) if pod.owner_kind == "batch/Job" else ""),
                pods=survivors,
                requested_gpus=requested,
            )
            set_owner(attempt, pod)
        elif not attempt.restarts:
            attempt.started_ms = min(attempt.started_ms, started_ms)
            attempt.queued_ms = attempt.queued_ms and min(attempt.queued_ms, attempt.started_ms)
        attempt.pods[pod.name] = RunPod(pod.uid, pod.node)
        attempt.requested_gpus[pod.name] = sum(n for name, n in pod.requests.items() if is_whole_gpu(name))
        for node in dict.fromkeys((pod.node, *(each.node for each in survivors.values()))):
            self._place(attempt, node)
        self._attempts.touch(attempt)

    def _queued_ms(self, pod: Pod) -> int:
        since_ms, admitted_ms = self.queued_ms.get(_queue_key(pod), (0, None))
        has_waited = admitted_ms is not None and pod.created_ms <= admitted_ms + _ADMITTED_WITHIN_MS
        return min(since_ms, pod.created_ms) if has_waited else pod.created_ms

    def _exit(self, pod: Pod, exit: Exit) -> None:
        attempt = self._attempts.running(pod.run)
        if attempt is None or (own := attempt.pods.get(pod.name)) is None:
            return
        self._attempts.touch(attempt)
        self._exited[attempt.id] = attempt
        earlier = self._attempts.of(pod.run)[-2:-1]
        if own.survived and earlier and exit.outcome != "succeeded" and len(attempt.pods) > 1:
            # It went down with the rank that failed first, and that is one failure.
            del attempt.pods[pod.name]
            attempt.requested_gpus.pop(pod.name, None)
            if all(each.node != own.node for each in attempt.pods.values()):
                attempt.gpus.pop(own.node, None)
            attempt = earlier[0]
            self._attempts.touch(attempt)
        attempt.pods[pod.name] = replace(own, exit=exit)
        if exit.outcome != "succeeded":
            attempt.exit = first_exit(filter(None, (attempt.exit, exit)))
