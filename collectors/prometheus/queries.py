"""The PromQL that reads series on a grid of times."""

import json
import re
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from collectors.gpus.amd_series import amd_matchers, is_amds
from collectors.prometheus.api import PrometheusApi, Result
from schemas.errors import UserError

_MATCHER = re.compile(
    r'\s*([A-Za-z_]\w*)\s*(=~|!~|!=|=)\s*("(?:[^"\\]|\\.)*"|\'[^\']*\'|[^,\s"\']+)\s*(?:,|$)'
)
_ALLOCATION_LABEL = re.compile("(?:exported_)?(?:pod|namespace|container|hpc_job|job_(?:id|user|partition))")

_decode_points = msgspec.json.Decoder(list[tuple[float, float]], strict=False).decode


class Stored(NamedTuple):
    """One series. The series of one GPU share their `labels`, which must not be changed."""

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
    for name in names:
        only_amds = amd_matchers(name)
        # A bare selector would repeat a series's last value for five minutes after it has ended.
        query = f"last_over_time({name}{{{','.join([*match, *only_amds])}}}[{stretch.step}ms])"
        # In a range, VictoriaMetrics replaces its last 30 s with the values before them.
        if len(stretch) == 1:
            results = api.query(query, stretch[0])
            times_ms = np.array(stretch, np.int64)
            values = np.array([float(each.value[1]) if each.value else np.nan for each in results])
            points = [(times_ms, row) for row in values.reshape(-1, 1)]
        else:
            results = api.query_range(query, stretch[0], stretch[-1], stretch.step)
            points = list(map(_points, results))
        for result, own in zip(results, points, strict=True):
            result.metric.pop("__name__", None)
            # Other exporters use some of AMD's names, and their targets are no GPU nodes.
            if len(own[0]) and (not only_amds or is_amds(result.metric)):
                labels = label_sets.setdefault(tuple(result.metric.items()), result.metric)
                found.append(Stored(name, labels, *own))
    return found


def _points(result: Result) -> tuple[NDArray[np.int64], NDArray[np.float64]]:
    try:
        pairs = _decode_points(result.values)
    except msgspec.DecodeError:
        # The only values that are not numbers in JSON's own spelling.
        pairs = [(seconds, float(value)) for seconds, value in msgspec.json.decode(result.values)]
    points = np.fromiter(chain.from_iterable(pairs), np.float64, 2 * len(pairs))
    return (points[::2] * 1000).round().astype(np.int64), points[1::2].copy()
