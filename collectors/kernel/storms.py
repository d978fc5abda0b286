"""Folds a storm of lines into a few events, without holding back the first line of any kind."""

from dataclasses import dataclass

from collectors.kernel.driver_messages import DriverError
from collectors.kernel.faults.reader import Logged, fold_key
from collectors.kernel.lines import Line

# Lines that are further apart than this are separate events.
_FOLD_MS = 60_000
# Past this many kinds of line in one period, those that differ only in process are one kind.
_MAX_KINDS = 50
# And past this many, those that differ only in process and text.
_MAX_TEXTS = 200


@dataclass
class Fold:
    error: Logged
    first: Line
    last_seq: int
    first_ms: int
    span_ms: int = 0
    count: int = 1


class Storms:
    """Folds come out in the order of their last lines, which is how a reader tells new from repeated."""

    def __init__(self) -> None:
        self._seen_ms: dict[Logged, int] = {}
        self._waiting: dict[Logged, Fold] = {}
        self._epoch = ""

    def add(self, error: Logged, line: Line, now_ms: int) -> list[Fold]:
        key, at_ms = fold_key(error), now_ms - line.age_ms
        if isinstance(key, DriverError):
            if len(self._seen_ms) >= _MAX_KINDS and key not in self._seen_ms:
                key = key._replace(pid=None, process=None)
            if len(self._seen_ms) >= _MAX_TEXTS and key not in self._seen_ms:
                key = key._replace(text="")
        seen_ms = self._seen_ms.get(key)
        if seen_ms is None or abs(at_ms - seen_ms) > _FOLD_MS or line.epoch != self._epoch:
            self._seen_ms[key], self._epoch = at_ms, line.epoch
            return [*self._take(), Fold(error, line, line.seq, at_ms)]
        if fold := self._waiting.get(key):
            fold.count, fold.last_seq, fold.span_ms = fold.count + 1, line.seq, max(at_ms - fold.first_ms, 0)
        else:
            self._waiting[key] = Fold(error, line, line.seq, at_ms)
        return []

    def flush(self, now_ms: int) -> list[Fold]:
        self._seen_ms = {key: at_ms for key, at_ms in self._seen_ms.items() if now_ms - at_ms <= _FOLD_MS}
        return self._take()

    def _take(self) -> list[Fold]:
        folds, self._waiting = sorted(self._waiting.values(), key=lambda fold: fold.last_seq), {}
        return folds
