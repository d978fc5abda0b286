"""Which rate a pool's GPUs were booked at, from when. Every rate is a row's own, and never an average."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple

from schemas.clock import HOUR_MS, MINUTE_MS

# A model and a kind of capacity.
Kind = tuple[str, str]
# A pool's GPUs after each change.
Steps = Sequence[tuple[int, Counter[Kind]]]


class Price(NamedTuple):
    per_hour: Decimal
    currency: str


class Booking(NamedTuple):
    """The GPU time of one kind at one price, between two minutes of an hour."""

    kind: Kind
    price: Price
    first_minute: int
    end_minute: int
    gpu_ms: int


class _Period(NamedTuple):
    price: Price
    start_ms: int
    end_ms: int
    gpu_ms: int


class BookedRates:
    """`repriced` gives the prices that a repricing wrote into an hour. `ruled` is the settings' capacity."""

    def __init__(
        self,
        hours: dict[int, list[Booking]],
        steps: Steps,
        ruled: str,
        repriced: Callable[[int], Collection[Price]],
    ) -> None:
        self._steps, self._repriced = steps, repriced
        self._steps_ms = [at_ms for at_ms, _ in steps]
        reported = {kind for _, gpus in steps for kind in gpus}
        self.changes: dict[Kind, list[tuple[int, Price]]] = {}
        for kind in reported:
            periods = {}
            for hour_ms, found in sorted(hours.items()):
                alike = [each for each in found if each.kind[0] == kind[0]]
                # The settings may have called its capacity something else than the node did.
                own = [each for each in alike if each.kind == kind] or [
                    each for each in alike if each.kind not in reported or each.kind[1] == ruled
                ]
                periods[hour_ms] = _periods(hour_ms, own)
            self.changes[kind] = list(self._changes(kind, periods))

    def price(self, kind: Kind, at_ms: int) -> Price | None:
        own = self.changes[kind]
        return own[max(bisect_right(own, at_ms, key=lambda each: each[0]) - 1, 0)][1] if own else None

    def _changes(self, kind: Kind, hours: dict[int, list[_Period]]) -> Iterator[tuple[int, Price]]:
        """Rows that overlap hold time that was booked one after the other, as when a worker restarts."""
        price = None
        for hour_ms, own in hours.items():
            if len({each.price for each in own}) > 1:
                own = self._in_order(hour_ms, own, price, hours.get(hour_ms + HOUR_MS, []))
            at_ms = hour_ms
            for earlier, each in zip([None, *own], own, strict=False):
                if earlier:
                    at_ms = min(self._used_up_ms(kind, at_ms, earlier.gpu_ms), earlier.end_ms)
                at_ms = max(at_ms, each.start_ms)
                if each.price != price:
                    yield at_ms, (price := each.price)

    def _in_order(
        self, hour_ms: int, own: list[_Period], before: Price | None, next_hour: list[_Period]
    ) -> list[_Period]:
        """A repricing took all that was booked until then, so what it didn't write came later."""
        repriced, after = self._repriced(hour_ms), {each.price for each in next_hour}
        return sorted(
            own,
            key=lambda o: (
                o.end_ms,
                o.start_ms,
                o.price not in repriced,
                o.price != before,
                o.price in after,
            ),
        )

    def _used_up_ms(self, kind: Kind, at_ms: int, gpu_ms: int) -> int:
        """When the pool's GPUs, counted from `at_ms`, have had that much time."""
        index = bisect_right(self._steps_ms, at_ms)
        gpus = self._steps[index - 1][1][kind] if index else 0
        for next_ms, later in self._steps[index:]:
            if gpus * (next_ms - at_ms) >= gpu_ms:
                break
            gpu_ms, at_ms, gpus = gpu_ms - gpus * (next_ms - at_ms), next_ms, later[kind]
        return at_ms + gpu_ms // gpus if gpus > 0 else at_ms


def _periods(hour_ms: int, bookings: Iterable[Booking]) -> list[_Period]:
    """What is left after reversals, which have the price and the minutes of the row that they reverse."""
    time_ms = Counter[tuple[Price, int, int]]()
    for each in bookings:
        time_ms[each.price, each.first_minute, each.end_minute] += each.gpu_ms
    return [
        _Period(price, hour_ms + first * MINUTE_MS, hour_ms + end * MINUTE_MS, gpu_ms)
        for (price, first, end), gpu_ms in sorted((+time_ms).items())
    ]
