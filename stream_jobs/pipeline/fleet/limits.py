"""Caps on a cluster's size and rate limits on each node, so that one node can't harm the rest."""

from msgspec import Struct

MAX_NODES = 200_000
MAX_GPUS = 250_000
MAX_SAMPLES_PER_WINDOW = 1_000
# Each rate limit is a burst, and how many more may come each second.
# Each new workload or GPU leaves rows behind for months. A GPU counts as several, as real ones seldom change.
NAMES, NAMES_PER_GPU = (2_048, 1), 8
# A collector folds repeats, so even in a storm it sends under 300 Xids a minute.
REPORTS = (2_000, 20)


class DroppedError(Exception):
    """The event is not taken, for the reason that the error gives. Such events are counted by reason."""


class Allowance(Struct, array_like=True):
    """A leaky bucket on the events' own times, so that a spool that drains at once stays within it."""

    spent: float = 0
    last_ms: int = 0

    def spend(self, amount: float, time_ms: int, at_once: int, per_s: int) -> bool:
        # Time goes back when an old spool drains after a new collector has started sending.
        self.spent = max(self.spent - max(time_ms - self.last_ms, 0) / 1000 * per_s, 0)
        self.last_ms = time_ms
        if self.spent + amount > at_once:
            return False
        self.spent += amount
        return True
