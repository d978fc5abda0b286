"""An incident's evidence as a PNG chart, with a panel for each unit, to show a GPU against its peers."""

import io
from collections.abc import Sequence
from datetime import datetime, timedelta
from itertools import groupby
from math import floor, isfinite, log10

from PIL import Image, ImageDraw, ImageFont

from schemas.incidents import Series

# In pixels of the finished image. It is drawn larger and shrunk, since Pillow doesn't smooth lines.
_WIDTH, _PANEL_HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 900, 250, 80, 30, 46, 34
_SCALE = 2
_MAX_PANELS = 3
# They differ in lightness and width too, for readers who can't tell the hues apart.
_PENS = (("#c8401a", 3), ("#3b8fd0", 2), ("#333333", 1), ("#b8a000", 2))
_INK, _GRID = "#333333", "#e4e4e4"

Point = tuple[datetime, float | None]


def points_of(series: Series) -> list[Point]:
    first = series.until - timedelta(seconds=series.step_s * (len(series.values) - 1))
    return [
        (first + timedelta(seconds=series.step_s * n), value if value is None or isfinite(value) else None)
        for n, value in enumerate(series.values)
    ]


def panels_of(evidence: Sequence[Series], least_readings: int = 2) -> list[list[Series]]:
    """The series to draw, with those together that can share their axes."""
    panels: dict[tuple[str, int], list[Series]] = {}
    for series in evidence:
        if sum(value is not None for _, value in points_of(series)) >= least_readings:
            panels.setdefault((series.unit, series.step_s), []).append(series)
    return [alike[: len(_PENS)] for alike in panels.values()][:_MAX_PANELS]


def draw_chart(evidence: Sequence[Series]) -> bytes | None:
    """A PNG, or None where there is no line to draw."""
    if not (shown := panels_of(evidence)):
        return None
    image = Image.new("RGB", (_WIDTH * _SCALE, _PANEL_HEIGHT * len(shown) * _SCALE), "white")
    for number, alike in enumerate(shown):
        _Panel(ImageDraw.Draw(image), number * _PANEL_HEIGHT, alike).draw()
    png = io.BytesIO()
    image.reduce(_SCALE).save(png, "PNG")
    return png.getvalue()


def value_ticks(values: Sequence[float], unit: str) -> list[float]:
    """Round values that span the range. One under a tenth of its top is stretched, so noise looks flat."""
    low, high = min(values), max(values)
    if unit == "%" and 0 <= low <= high <= 100:
        return [0.0, 25, 50, 75, 100]
    low = min(low, high - abs(high) / 10)
    rough = (high - low) / 4 or 1
    step = next(
        each * 10.0 ** floor(log10(rough))
        for each in (1, 2, 5, 10)
        if each >= rough / 10.0 ** floor(log10(rough))
    )
    return [n * step for n in range(floor(low / step), floor(high / step) + 2)]


def tick_label(tick: float) -> str:
    return f"{tick:,.0f}" if abs(tick) >= 1000 else f"{tick:g}"


class _Panel:
    def __init__(self, canvas: ImageDraw.ImageDraw, top: int, alike: Sequence[Series]) -> None:
        self._canvas, self._top, self._alike = canvas, top, alike
        self._font = ImageFont.load_default(15 * _SCALE)
        points = [point for series in alike for point in points_of(series)]
        values = [value for _, value in points if value is not None]
        self._ticks = value_ticks(values, alike[0].unit)
        self._start, self._end = min(at for at, _ in points), max(at for at, _ in points)

    def _place(self, at: datetime, value: float) -> tuple[float, float]:
        across = (at - self._start) / (self._end - self._start or timedelta(seconds=1))
        up = (value - self._ticks[0]) / (self._ticks[-1] - self._ticks[0])
        return _LEFT + across * (_WIDTH - _LEFT - _RIGHT), _TOP + (1 - up) * (_PANEL_HEIGHT - _TOP - _BOTTOM)

    def _line(self, points: Sequence[tuple[float, float]], colour: str, width: int) -> None:
        scaled = [(x * _SCALE, (self._top + y) * _SCALE) for x, y in points]
        self._canvas.line(scaled, colour, width * _SCALE, joint="curve")

    def _text(self, x: float, y: float, text: str, anchor: str) -> float:
        self._canvas.text((x * _SCALE, (self._top + y) * _SCALE), text, _INK, self._font, anchor)
        return self._canvas.textlength(text, self._font) / _SCALE

    def draw(self) -> None:
        self._draw_axes()
        x = float(_LEFT)
        for series, pen in zip(self._alike, _PENS, strict=False):
            for known, run in groupby(points_of(series), lambda point: point[1] is not None):
                if known:
                    placed = [self._place(at, value) for at, value in run if value is not None]
                    # A lone reading between gaps would otherwise not show.
                    self._line([*placed, (placed[-1][0] + 2, placed[-1][1])], *pen)
            self._line([(x, 22), (x + 22, 22)], *pen)
            label = f"{series.name[:48]} ({series.unit})" if series.unit else series.name[:48]
            x += 52 + self._text(x + 28, 22, label, "lm")

    def _draw_axes(self) -> None:
        for tick in self._ticks:
            left, right = self._place(self._start, tick), self._place(self._end, tick)
            self._line([left, right], _GRID, 1)
            self._text(_LEFT - 8, left[1], tick_label(tick), "rm")
        span = self._end - self._start
        form = "%b %d" if span > timedelta(days=2) else "%H:%M"
        for step, anchor in enumerate(("lm", "mm", "mm", "mm", "rm")):
            at = self._start + span * step / 4
            label = at.strftime(form) + " UTC" * (anchor == "rm")
            self._text(self._place(at, 0)[0], _PANEL_HEIGHT - _BOTTOM + 16, label, anchor)
