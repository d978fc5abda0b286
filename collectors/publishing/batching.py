"""Decides what a node sends at each tick, and what may wait: a broker's cost goes mostly by requests."""

from collections.abc import Iterable
from typing import NamedTuple, cast

from schemas.events import NodeEvent, Samples, Status

# A state snapshot that hasn't changed is sent again, in case it was lost or refused.
_REPEAT_SOON_S = 60
# A worker that starts cold reads back further than this.
_REPEAT_SELDOM_S = 300
# A GPU that was never listed alerts when its problem is repeated a full minute later, as the log sees it.
_CONFIRM_AFTER_S = 62
# A worker's clock is its log, so windows close on time only if records keep coming between the batches.
# In a log with fewer records a second than this nothing waits. In a busier one, a few nodes don't.
_SPARSE_RECORDS_PER_S = 2
# Traffic is measured over this long, which covers both the busy and the quiet part of a batch.
_TRAFFIC_PERIOD_S = 55


class LogState(NamedTuple):
    # By the clock that cuts the windows.
    time_ms: int
    records_per_s: float


class Traffic:
    """Measures a whole cluster's records a second, from the offsets that one sender's requests get."""

    def __init__(self) -> None:
        self.records_per_s = 0.0
        self._since: tuple[int, float] | None = None

    def note(self, offset: int, now_s: float) -> None:
        first_offset, since_s = self._since = self._since or (offset, now_s)
        if now_s - since_s >= _TRAFFIC_PERIOD_S:
            self.records_per_s = max(offset - first_offset, 0) / (now_s - since_s)
            self._since = offset, now_s


def _goes_at_once(log: LogState) -> bool:
    """True for the first few ticks of each second, which keep the worker's clock moving."""
    return log.time_ms % 1000 * log.records_per_s < 1000 * _SPARSE_RECORDS_PER_S


class _Sent(NamedTuple):
    snapshot: NodeEvent
    at_s: float
    is_repeat: bool


class Tick(NamedTuple):
    events: list[NodeEvent]
    # How long they may wait for a later tick's.
    wait_ms: int


class Batching:
    def __init__(self, interval_ms: int, batch_s: int) -> None:
        self._interval_ms, self._batch_ms = interval_ms, 1000 * batch_s
        self._sent: dict[type, _Sent] = {}
        self._is_batching = self._ends_batch = False

    def tick(self, state: Iterable[NodeEvent], samples: Samples, now_s: float, log: LogState | None) -> Tick:
        """Nothing waits while the log's state is unknown."""
        self._is_batching = log is not None and self._batch_ms > 0
        left_ms = self._batch_ms - log.time_ms % self._batch_ms if log and self._is_batching else 0
        self._ends_batch = left_ms <= self._interval_ms
        news, repeats = [], []
        for snapshot in state:
            if (sent := self._sent.get(type(snapshot))) is None or sent.snapshot != snapshot:
                self._sent[type(snapshot)] = _Sent(snapshot, now_s, False)
                news.append(snapshot)
            elif self._repeats(snapshot, now_s):
                repeats.append(snapshot)
        # Samples are packed together only if nothing comes between them.
        events = [*news, samples, *repeats] if self._is_batching else [*news, *repeats, samples]
        return Tick(events, 0 if news or self._ends_batch or (log and _goes_at_once(log)) else left_ms)

    def status_wait_ms(self, status: Status, problems_changed: bool, now_s: float) -> int | None:
        """Call after each tick. None if the status isn't to be sent, and otherwise how long it may wait."""
        sent = self._sent.get(Status)
        if sent is None or problems_changed or cast(Status, sent.snapshot).limits != status.limits:
            self._sent[Status] = _Sent(status, now_s, False)
            return 0
        if status.problems and not sent.is_repeat:
            if now_s - sent.at_s < _CONFIRM_AFTER_S:
                return None
            self._sent[Status] = _Sent(status, now_s, True)
            return 0
        # A repeat that has missed its tick's request goes with the next.
        return 2 * self._batch_ms * self._is_batching if self._repeats(status, now_s) else None

    def repeat_soon(self) -> None:
        """For when what was sent may be gone, as with a topic that has been made anew."""
        self._sent = {kind: sent._replace(is_repeat=False) for kind, sent in self._sent.items()}

    def _repeats(self, snapshot: NodeEvent, now_s: float) -> bool:
        sent = self._sent[type(snapshot)]
        # Detectors time a problem by its repeats.
        is_settled = (
            self._is_batching and sent.is_repeat and not (isinstance(snapshot, Status) and snapshot.problems)
        )
        # Half a tick's grace, or jitter would put a repeat off by a whole batch.
        age_s = now_s - sent.at_s + self._interval_ms / 2000
        if is_due := self._ends_batch and age_s >= (_REPEAT_SELDOM_S if is_settled else _REPEAT_SOON_S):
            self._sent[type(snapshot)] = _Sent(snapshot, now_s, True)
        return is_due
