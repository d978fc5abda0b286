"""Keeps the three records of what GPUs were used for: the ledger, current usage and metric history."""

from detectors.arrays.state import Stateful
from detectors.window import Window
from schemas.store import Output
from stream_jobs.pipeline.accounting.ledger import Ledger
from stream_jobs.pipeline.accounting.metric_history import MetricHistory
from stream_jobs.pipeline.accounting.usage import UsageTracker
from stream_jobs.pipeline.fleet.model import ClusterModel
from stream_jobs.pipeline.snapshot import Clock


class Accounting:
    def __init__(
        self, model: ClusterModel, cursors: dict[str, int], for_store: bool, keeps_history: bool
    ) -> None:
        self.ledger = Ledger(cursors)
        self.usage = UsageTracker(model.fleet, model.cache, model.status, for_store)
        self.history = MetricHistory(model.fleet) if for_store and keeps_history else None

    def add(self, window: Window, now_ms: int) -> None:
        self.usage.step(window, now_ms)
        if self.history:
            self.history.add(window)

    def fill(self, output: Output, clock: Clock) -> None:
        """Adds usage and metric history to the output. The ledger is flushed on a schedule of its own."""
        output.usage = self.usage.take(clock.now_ms, clock.evaluated_until_ms, clock.closed_until_ms)
        output.metric_steps = self.history.take() if self.history else []

    def parts(self) -> dict[str, Stateful]:
        """The parts that have state, by their names in a snapshot."""
        self.usage.recent.grow(self.ledger.capacity)
        return {"usage": self.usage.recent, **({"metrics": self.history} if self.history else {})}
