"""The attempts that may still change, and which of them have changed since they were last stored."""

from collections.abc import Callable, Iterable
from typing import Any

from msgspec.structs import replace

from schemas.runs import AFTER_EXIT_MS, Attempt, Exit, RunSource
from schemas.text import digest
from stream_jobs.pipeline.timers import Timers


class Attempts:
    def __init__(self, cluster: str) -> None:
        # Each is called as an attempt ends, with `outcome` set. Where only bindings showed the end, it is
        # called again if the scheduler then says how the attempt exited.
        self.on_end: list[Callable[[Attempt], None]] = []
        self._cluster = cluster
        self.load(())

    def load(self, attempts: Iterable[Attempt]) -> None:
        self.by_id: dict[str, Attempt] = {}
        # Oldest first.
        self._by_run: dict[str, list[Attempt]] = {}
        self._changed: dict[str, Attempt | None] = {}
        self._settling = Timers()
        for attempt in attempts:
            self._add(_copy(attempt))
            if attempt.ended_ms is not None:
                self._settling.set(attempt.id, attempt.ended_ms + AFTER_EXIT_MS)

    def _add(self, attempt: Attempt) -> None:
        self.by_id[attempt.id] = attempt
        self._by_run.setdefault(attempt.run, []).append(attempt)

    def of(self, run: str) -> list[Attempt]:
        return self._by_run.get(run, [])

    def running(self, run: str) -> Attempt | None:
        return next((each for each in self.of(run)[-1:] if each.ended_ms is None), None)

    def begin(self, run: str, source: RunSource, started_ms: int, *apart: object, **fields: Any) -> Attempt:
        """`apart` tells attempts of one run apart that start in the same second."""
        id = digest(self._cluster, run, started_ms, *apart)
        while id in self.by_id:
            id = digest(id)
        attempt = Attempt(
            id=id, cluster=self._cluster, run=run, source=source, started_ms=started_ms, **fields
        )
        self._add(attempt)
        self.touch(attempt)
        return attempt

    def touch(self, attempt: Attempt) -> None:
        self._changed[attempt.id] = attempt

    def end(self, attempt: Attempt, exit: Exit, ended_ms: int) -> None:
        attempt.ended_ms = max(ended_ms, attempt.started_ms)
        attempt.exit = replace(exit, at_ms=max(exit.at_ms, attempt.started_ms))
        self.touch(attempt)
        for listener in self.on_end:
            listener(attempt)
        if exit.outcome == "succeeded":
            self.let_go(attempt)
        else:
            self._settling.set(attempt.id, attempt.ended_ms + AFTER_EXIT_MS)

    def take_settled(self, now_ms: int) -> list[Attempt]:
        """Those that ended so long ago that no later fault would count."""
        return [self.by_id[id] for id, _ in self._settling.take_before(now_ms)]

    def let_go(self, attempt: Attempt) -> None:
        attempt.is_followed = False
        del self.by_id[attempt.id]
        self._settling.cancel(attempt.id)
        if others := [each for each in self._by_run.pop(attempt.run) if each is not attempt]:
            self._by_run[attempt.run] = others
        self.touch(attempt)

    def withdraw(self, attempt: Attempt) -> None:
        """For one that turns out to be another run under an earlier name."""
        self.let_go(attempt)
        self._changed[attempt.id] = None

    def take_changes(self) -> dict[str, Attempt | None]:
        changed, self._changed = self._changed, {}
        return {id: attempt and _copy(attempt) for id, attempt in changed.items()}


def _copy(attempt: Attempt) -> Attempt:
    return replace(
        attempt, gpus=dict(attempt.gpus), pods=dict(attempt.pods), requested_gpus=dict(attempt.requested_gpus)
    )
