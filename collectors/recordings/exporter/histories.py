"""Turns series, each with its own times, into what the exporter's page showed at each time."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from collectors.gpus.dcgm_card import Card, Series, card_of
from collectors.gpus.dcgm_page import blank_from
from collectors.gpus.reading import Device

# dcgm-exporter's default.
USUAL_INTERVAL_MS = 30_000
# A script that stamps each reading itself spreads one scrape over a moment.
_SAME_SCRAPE = 0.1


class History(NamedTuple):
    """Times rise. Values are as DCGM gave them, and may be blank or NaN.

    Series may share their arrays, and those that share `times_ms` are handled together.
    """

    series: Series
    times_ms: NDArray[np.int64]
    values: NDArray[np.float64]


class Span(NamedTuple):
    """Consecutive pages on which one GPU has the same series. `readings` is by series and page."""

    start: int
    stop: int
    card: Card
    readings: NDArray[np.float64]


def distinct_times(histories: Iterable[History]) -> list[NDArray[np.int64]]:
    return list({id(each.times_ms): each.times_ms for each in histories}.values())


def span_ms(histories: Iterable[History]) -> tuple[int, int]:
    distinct = distinct_times(histories)
    return min(each.item(0) for each in distinct), max(each.item(-1) for each in distinct)


def all_times_ms(histories: Iterable[History]) -> NDArray[np.int64]:
    times_ms = np.sort(np.concatenate(distinct_times(histories)), kind="stable")
    return times_ms if len(times_ms) == 1 else times_ms[np.append(True, times_ms[1:] > times_ms[:-1])]


class Pages:
    """One node's pages, numbered in order of time."""

    def __init__(self, histories: Sequence[History], every_ms: int) -> None:
        all_ms = all_times_ms(histories)
        self.times_ms = all_ms[np.append(True, np.diff(all_ms) > _SAME_SCRAPE * every_ms)]
        self._places = {id(each): self._place(each) for each in distinct_times(histories)}
        by_gpu: dict[str, list[History]] = defaultdict(list)
        for history in histories:
            by_gpu[history.series.gpu].append(history)
        self.spans = {gpu: list(self._spans(own)) for gpu, own in by_gpu.items()}
        self._starts = [[span.start for span in own] for own in self.spans.values()]

    @property
    def rows(self) -> int:
        return sum(span.stop - span.start for own in self.spans.values() for span in own)

    def devices(self, page: int) -> list[Device]:
        found = []
        for spans, starts in zip(self.spans.values(), self._starts, strict=True):
            start, stop, card, readings = spans[bisect_right(starts, page) - 1]
            if start <= page < stop:
                found.append(card.device(readings[:, page - start].tolist()))
        return sorted(found, key=lambda device: device.info.index or 0)

    def _place(self, times_ms: NDArray[np.int64]) -> tuple[NDArray[np.intp], list[range]]:
        """The page of each time, and those pages as unbroken ranges."""
        pages = np.searchsorted(self.times_ms, times_ms, side="right") - 1
        breaks = np.flatnonzero(np.diff(pages) > 1)
        firsts, lasts = [pages[0], *pages[breaks + 1]], [*pages[breaks], pages[-1]]
        return pages, [range(first, last + 1) for first, last in zip(firsts, lasts, strict=True)]

    def _spans(self, histories: list[History]) -> Iterator[Span]:
        """Of one GPU."""
        together: dict[int, list[int]] = defaultdict(list)
        for at, each in enumerate(histories):
            together[id(each.times_ms)].append(at)
        begin: dict[int, list[tuple[list[int], range, NDArray[np.float64]]]] = defaultdict(list)
        for key, members in together.items():
            pages, ranges = self._places[key]
            readings = _readings([histories[at] for at in members])
            if len(pages) > sum(map(len, ranges)):
                readings = _last_of_each_page(readings, pages)
            first = 0
            for own in ranges:
                begin[own.start].append((members, own, readings[:, first : first + len(own)]))
                begin.setdefault(own.stop, [])
                first += len(own)
        shown: list[tuple[list[int], range, NDArray[np.float64]]] = []
        cards: dict[tuple[int, ...], Card] = {}
        for start, stop in pairwise(sorted(begin)):
            if not (shown := [each for each in shown if start in each[1]] + begin[start]):
                continue
            members = [at for own, _, _ in shown for at in own]
            parts = [values[:, start - own.start : stop - own.start] for _, own, values in shown]
            # In the order of the histories, since the first of two values for a metric counts.
            readings = parts[0] if len(parts) == 1 else np.concatenate(parts)[np.argsort(members)]
            if (ordered := tuple(sorted(members))) not in cards:
                cards[ordered] = card_of([histories[at].series for at in ordered])
            yield Span(start, stop, cards[ordered], readings)


def _readings(histories: Sequence[History]) -> NDArray[np.float64]:
    """In our units, with NaN for blanks."""
    values = np.array([each.values for each in histories])
    blanks = np.array([blank_from(each.series.metric) for each in histories], np.float64)
    values[np.abs(values) >= blanks[:, None]] = np.nan
    values *= np.array([each.series.factor for each in histories])[:, None]
    return values.round(2, out=values)


def _last_of_each_page(readings: NDArray[np.float64], pages: NDArray[np.intp]) -> NDArray[np.float64]:
    """A blank doesn't replace a reading."""
    distinct, places = np.unique(pages, return_inverse=True)
    kept = np.full((len(readings), len(distinct)), np.nan)
    for own, values in zip(kept, readings, strict=True):
        known = ~np.isnan(values)
        own[places[known]] = values[known]
    return kept
