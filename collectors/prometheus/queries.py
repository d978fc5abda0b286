"""The PromQL that reads series on a grid of times."""

import json
import re
from collections.abc import Iterable
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from collectors.gpus.amd_series import amd_matchers, is_amds
from collectors.prometheus.api import PrometheusApi, Result
from collectors.prometheus.read_ahead import answers
from schemas.errors import UserError

_MATCHER = re.compile(
    r'\s*([A-Za-z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*"|\'[^\']*\'|[^,\s"\']+)\s*(?:,|$)'
)
_ALLOCATION_LABEL = re.compile("(?:exported_)?(?:pod|namespace|container|hpc_job|job_(?:id|user|partition))")
# An answer of this size takes the server longer to write than us to read.
_MANY_POINTS = 100_000

_decode_numbers = msgspec.json.Decoder(list[float]).decode
_Points = tuple[NDArray[np.int64], NDArray[np.float64]]


class Stored(NamedTuple):
    """One series. Series share their labels and their arrays, which must not be changed."""

    name: str
    labels: dict[str, str]
    times_ms: NDArray[np.int64]
    values: NDArray[np.float64]


def matchers(texts: Iterable[str]) -> list[str]:
    """As in PromQL, but the braces and quotes may be left out.

    >>> matchers(['{cluster="a"}', "Hostname=~gpu-.*, job!=x"])
    ['cluster="a"', 'Hostname=~"gpu-.*"', 'job!="x"']
    """
    found = []
    for text in texts:
        rest = text.strip().removeprefix("{").removesuffix("}")
        while rest:
            if not (match := _MATCHER.match(rest)):
                raise UserError(f"--match {text!r} must be like cluster=prod or Hostname=~'gpu-.*'")
            if _ALLOCATION_LABEL.fullmatch(match[1]):
                raise UserError(
                    f"--match can't choose by {match[1]}, since a GPU would seem lost while others hold it"
                )
            value = match[3] if match[3][0] == '"' else json.dumps(match[3].strip("'"), ensure_ascii=False)
            found.append(f"{match[1]}{match[2]}{value}")
            rest = rest[match.end() :]
    return found


def one_of(label: str, values: Iterable[str]) -> str:
    return f"{label}=~{json.dumps('|'.join(map(re.escape, sorted(values))), ensure_ascii=False)}"


def grid(since_ms: int, until_ms: int, step_ms: int) -> range:
    """Whole multiples of the step, with both ends. Periods that overlap then give the same samples."""
    return range(-(-since_ms // step_ms) * step_ms, until_ms + 1, step_ms)


def read_series(api: PrometheusApi, names: Iterable[str], match: list[str], stretch: range) -> list[Stored]:
    """Each series's last sample in each step."""
    found: list[Stored] = []
    label_sets: dict[tuple[tuple[str, str], ...], dict[str, str]] = {}
    parser = _PointParser(stretch)

    def ask(name: str) -> list[Result]:
        # A bare selector would repeat a series's last value for five minutes after it has ended.
        query = f"last_over_time({name}{{{','.join([*match, *amd_matchers(name)])}}}[{stretch.step}ms])"
        # In a range, VictoriaMetrics replaces its last 30 s with the values before them.
        if len(stretch) == 1:
            return api.query(query, stretch[0])
        return api.query_range(query, stretch[0], stretch[-1], stretch.step)

    for name, results in answers(names, ask, lambda results: len(results) * len(stretch) >= _MANY_POINTS):
        only_amds = amd_matchers(name)
        if len(stretch) == 1:
            values = np.array([float(each.value[1]) if each.value else np.nan for each in results])
            points = [(parser.grid_ms, row) for row in values.reshape(-1, 1)]
        else:
            points = list(map(parser.parse, results))
        for result, own in zip(results, points, strict=True):
            result.metric.pop("__name__", None)
            # Other exporters use some of AMD's names, and their targets are no GPU nodes.
            if len(own[0]) and (not only_amds or is_amds(result.metric)):
                labels = label_sets.setdefault(tuple(result.metric.items()), result.metric)
                found.append(Stored(name, labels, *own))
    return found


class _PointParser:
    """Series with the same times are given the same array."""

    def __init__(self, stretch: range) -> None:
        self.grid_ms = np.arange(stretch.start, stretch.stop, stretch.step, dtype=np.int64)
        self._whole = len(stretch), stretch[0] / 1000, stretch[-1] / 1000
        self._times_ms: dict[bytes, NDArray[np.int64]] = {}
        self._last: tuple[bytes, _Points] | None = None

    def parse(self, result: Result) -> _Points:
        # Limits, sizes and error counts are mostly the same from one GPU to the next.
        text = bytes(result.values)
        if not self._last or text != self._last[0]:
            self._last = text, self._parse(text)
        return self._last[1]

    def _parse(self, text: bytes) -> _Points:
        try:
            # One flat list takes half as long to decode as pairs with quoted values do.
            numbers = _decode_numbers(b"[%b]" % text.translate(None, b'[]"'))
        except msgspec.DecodeError:
            # NaN and the infinities are not numbers in JSON's own spelling.
            numbers = [float(each) for pair in msgspec.json.decode(text) for each in pair]
        count = len(numbers) // 2
        values = np.fromiter(numbers[1::2], np.float64, count)
        if count and (count, numbers[0], numbers[-2]) == self._whole:
            return self.grid_ms, values
        times_ms = (np.fromiter(numbers[::2], np.float64, count) * 1000).round().astype(np.int64)
        return self._times_ms.setdefault(times_ms.tobytes(), times_ms), values
