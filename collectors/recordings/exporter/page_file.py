"""Reads saved exporter pages: one to a file, one after another, or with a time on each line.

A page's time is the first of these that there is: a time on each line, a line with a date above the page,
`--interval`, a time in the file's name, and when the file was saved.
"""

import re
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from math import nan

from collectors.gpus.dcgm_page import MAX_LINE_CHARS, metric_of, read_labels
from collectors.recordings.exporter.saved_series import Saved, SavedSeries
from collectors.recordings.identity import REAL_UUID
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.explanation import not_used
from collectors.recordings.tables.timestamps import TimeParser, time_in_name
from collectors.recordings.text_file import NoMetricError, TextFile
from schemas.errors import UserError

# `promtool tsdb dump` has the name among the labels.
_SERIES = re.compile(r"\s*([A-Za-z_:][\w:]*)?(?:\{(.*)\}\s+|(?<=\w)\s+(?=[-+\d.N]))(\S.*)")
_DCGM = re.compile(r'\s*(?:DCGM_\w+\{|\{__name__="DCGM_).*\}\s+[-+\d.NE]')
_AMD = re.compile(r'\s*(?:\{__name__=")?(?:amd_)?(?:gpu|pcie)_\w+[{"](?=.*\bgpu_id=").*\}\s+[-+\d.N]')
_TYPES = ("# HELP", "# TYPE", "# EOF", "# UNIT")
_SAME_MOMENT_MS = 1000


def is_page(file: TextFile) -> bool:
    lines = [line[:MAX_LINE_CHARS] for _, line in file.head]
    return any(map(_DCGM.match, lines)) or any(map(_AMD.match, lines))


@dataclass
class _Page:
    time_ms: int
    first_metric: str
    last_metric: str = ""
    series: set[int] = field(default_factory=set)
    first_gpus: set[str] = field(default_factory=set)

    def take(self, saved: Saved) -> bool:
        """False where the next page has begun. A page has each series once, and a metric's side by side."""
        gpu, metric, _, _ = saved.series
        back_at_top = metric == self.first_metric != self.last_metric and gpu in self.first_gpus
        if id(saved) in self.series or (back_at_top and self.last_metric):
            return False
        self.series.add(id(saved))
        self.first_gpus |= {gpu} if metric == self.first_metric else set()
        self.last_metric = metric
        return True


class PageReader:
    """One instance reads all files, since a node's pages may be spread over them."""

    def __init__(self, saved: SavedSeries, options: ReadOptions) -> None:
        self._saved = saved
        self._options = options
        self._page_counts: Counter[str] = Counter()
        self._saved_at: set[tuple[str, int]] = set()
        self._timelines: dict[str, str] = {}

    def read(self, file: TextFile, host: str, say: Callable[[str], None]) -> None:
        self._file, self._say, self._times = file, say, TimeParser.of(self._options)
        self._pages: dict[str, _Page] = {}
        self._timelines_by_name: dict[str, str] = {}
        self._dated_ms: int | None = None
        known: dict[tuple[str, str], Saved | None] = {}
        readings, ignored = 0, dict[str, None]()
        for number, line in file.lines():
            match = _SERIES.fullmatch(line.rstrip()) if len(line) <= MAX_LINE_CHARS else None
            if not match or (match[2] is None and len(match[3].split()) > 2):
                self._read_odd_line(number, line)
                continue
            key = match[1] or "", match[2] or ""
            if key not in known:
                labels = read_labels(key[1])
                name = key[0] or labels.get("__name__", "")
                known[key] = self._saved.find(name, labels, host, file.path)
                if not metric_of(name):
                    ignored[name] = None
            if saved := known[key]:
                try:
                    self._add(saved, *match[3].split())
                    readings += 1
                except ValueError as problem:
                    file.skip(number, str(problem))
        if not readings:
            raise NoMetricError(f"{file.name}: none of its series is a GPU metric that Warpvane reads")
        if dcgm := [name for name in ignored if name.startswith("DCGM_")]:
            self._say(not_used("metrics", dcgm))

    def _add(self, saved: Saved, text: str, *rest: str) -> None:
        try:
            value = float(text)
        except ValueError:
            if text != "ERROR":
                raise ValueError(f"{text[:40]!r} is not a number") from None
            # The exporter's own words for a reading that failed.
            value, rest = nan, ()
        self._saved.add(saved, self._times(rest[0]) if rest else self._page_time_ms(saved), value)

    def _read_odd_line(self, number: int, line: str) -> None:
        text = line.strip()
        if text.startswith(_TYPES):
            return
        with suppress(ValueError):
            self._dated_ms = self._times(text.strip("#=- "))
            self._pages.clear()
            return
        if not text.startswith(("#", "```")):
            self._file.skip(number, f"{text[:40]!r} is neither a series nor a time in English or ISO 8601")

    def _timeline(self, saved: Saved) -> str:
        """A key for the pages that follow one another. A UUID outranks a name, which may be shared or new."""
        gpu = saved.series.gpu if REAL_UUID.fullmatch(saved.series.gpu) else saved.node
        in_this_file = self._timelines_by_name.setdefault(saved.node, self._timelines.get(gpu, gpu))
        return self._timelines.setdefault(gpu, in_this_file)

    def _page_time_ms(self, saved: Saved) -> int:
        timeline = self._timeline(saved)
        page = self._pages.get(timeline)
        if not (page and page.take(saved)):
            page = self._pages[timeline] = _Page(self._next_ms(timeline, page), saved.series.metric)
            page.take(saved)
        return page.time_ms

    def _next_ms(self, timeline: str, before: _Page | None) -> int:
        interval_ms = (self._options.interval_s or 0) * 1000
        if self._dated_ms is not None and not before:
            return self._dated_ms
        if interval_ms:
            self._page_counts[timeline] += 1
            first_ms = (
                before.time_ms + interval_ms if before else (self._page_counts[timeline] - 1) * interval_ms
            )
            return round(first_ms)
        if before:
            unread = f" ({self._file.first_skip})" if self._file.first_skip else ""
            raise UserError(
                f"it holds several pages with no times{unread}; pass --interval SECONDS to space them"
            )
        if (named_ms := time_in_name(self._file.path.name, self._times)) is not None:
            self._say("timed by the file's name")
            return named_ms
        moment = timeline, self._file.modified_ms // _SAME_MOMENT_MS
        if moment in self._saved_at:
            raise UserError(
                "its page has no time, and was saved in the same second as another of that node; "
                "pass --interval SECONDS to space the files in order of name"
            )
        self._saved_at.add(moment)
        self._say("timed by when the file was saved; --interval SECONDS spaces pages evenly instead")
        return self._file.modified_ms
