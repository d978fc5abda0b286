"""The scorecard as Markdown tables."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from scipy.special import gammaincinv

from benchmarks.scorecard.matching import Found, Outcome
from benchmarks.scorecard.trials import OURS, Trial
from warpvane.simulator.faults.catalog import KINDS

TARGET_DELAY_MIN = {
    "xid": 0,
    "logged_fault": 0,
    "gpu_lost": 2,
    "hang": 6,
    "throttling": 10,
    "imbalance": 10,
    "idle_holding": 30,
    "memory_leak": 60,
}
_SIZE_BANDS = 3


def poisson_upper_bound(count: int, confidence: float = 0.95) -> float:
    """The highest mean under which so few events are not surprising."""
    return float(gammaincinv(count + 1, confidence))


def table(head: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(head), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in cells)


def _share(hits: Iterable[bool | None]) -> str:
    known = [hit for hit in hits if hit is not None]
    return f"{sum(known) / len(known):.2f}" if known else "-"


def _pooled(trials: Sequence[Trial], contender: str) -> Outcome:
    outcomes = [trial.outcomes[contender] for trial in trials]
    return Outcome(
        [each for outcome in outcomes for each in outcome.found],
        [each for outcome in outcomes for each in outcome.false],
        [each for outcome in outcomes for each in outcome.undecidable],
    )


def _precision(outcome: Outcome, kind: str | None = None) -> str:
    """By the alert's kind, where recall goes by the fault's."""
    alerts = [(each.alert, True) for each in outcome.found if each.alert]
    alerts += [(each.alert, False) for each in outcome.false]
    return _share(right for alert, right in alerts if kind in (None, alert.kind))


def _recall(found: Iterable[Found], kind: str | None = None) -> str:
    return _share(each.alert is not None for each in found if kind in (None, each.fault.kind))


def _by_interval(trials: Sequence[Trial]) -> Iterator[tuple[str, Sequence[Trial]]]:
    intervals_s = sorted({trial.interval_s for trial in trials})
    for interval_s in intervals_s:
        yield f"{interval_s} s", [trial for trial in trials if trial.interval_s == interval_s]
    if len(intervals_s) > 1:
        yield "all", trials


def _totals(trials: Sequence[Trial]) -> str:
    rows = []
    for sampling, own in _by_interval(trials):
        days = sum(trial.truth.healthy_gpu_days for trial in own)
        for contender in trials[0].outcomes:
            outcome = _pooled(own, contender)
            whys = Counter(each.why for each in outcome.false if each.alert.pages)
            rows.append(
                (
                    *(sampling, contender, len(outcome.found), _precision(outcome), _recall(outcome.found)),
                    _share(each.right_culprit for each in outcome.found),
                    f"{whys['healthy']} + {whys['duplicate']} + {whys['wrong kind']}",
                    f"{days:,.0f}",
                    f"{1000 * whys.total() / days:,.1f}",
                    f"{1000 * poisson_upper_bound(whys.total()) / days:,.1f}",
                    sum(alert.pages for alert in outcome.undecidable),
                )
            )
    head = (
        *("Sampling", "Detector", "Faults", "Precision", "Recall", "Culprit"),
        *("False: healthy + duplicate + wrong kind", "Healthy GPU-days", "False per 1,000", "At most (95%)"),
        "Undecidable",
    )
    return table(head, rows)


def _kinds(trials: Sequence[Trial]) -> str:
    others = {name: _pooled(trials, name) for name in trials[0].outcomes if name not in (OURS, "random")}
    ours, rows = _pooled(trials, OURS), []
    days = sum(trial.truth.healthy_gpu_days for trial in trials)
    for kind in dict.fromkeys([*KINDS, *(each.alert.kind for each in ours.false)]):
        found = [each for each in ours.found if each.fault.kind == kind]
        false = sum(each.alert.kind == kind for each in ours.false)
        delays_min = [each.delay_min for each in found if each.delay_min is not None]
        if found or false:
            rows.append(
                (
                    *(kind, len(found), _precision(ours, kind), _recall(found)),
                    _share(each.right_culprit for each in found),
                    "{:.1f} / {:.1f}".format(*np.percentile(delays_min, (50, 95))) if delays_min else "-",
                    TARGET_DELAY_MIN.get(kind, ""),
                    f"{false} ({1000 * false / days:,.1f})",
                    *(f"{_precision(each, kind)} / {_recall(each.found, kind)}" for each in others.values()),
                )
            )
    head = ("Kind", "Faults", "Precision", "Recall", "Culprit", "Delay, min: median / p95", "Target")
    return table((*head, "False (per 1,000)", *(f"{name} P / R" for name in others)), rows)


def _sizes(trials: Sequence[Trial]) -> str:
    groups: dict[tuple[str, str], list[tuple[float, bool]]] = defaultdict(list)
    for each in _pooled(trials, OURS).found:
        if each.fault.size is not None:
            groups[each.fault.kind, each.fault.unit].append((each.fault.size, each.alert is not None))
    rows = []
    for (kind, unit), sized in sorted(groups.items()):
        bands = np.array_split(np.array(sorted(sized, key=lambda each: each[0])), _SIZE_BANDS)
        cells = (
            f"{band[0, 0]:,.1f}-{band[-1, 0]:,.1f}: {band[:, 1].sum():.0f}/{len(band)}" if len(band) else ""
            for band in bands
        )
        rows.append((kind, unit, *cells))
    return table(("Kind", "Size in", "Lowest third: found", "Middle third", "Highest third"), rows)


def scorecard(trials: Sequence[Trial]) -> Iterator[str]:
    for title, spliced in (("Simulated fleets", False), ("Faults spliced into real recordings", True)):
        if own := [trial for trial in trials if trial.spliced == spliced]:
            yield from (f"## {title}", _totals(own))
            for sampling, some in [("all", own)] if spliced else _by_interval(own):
                yield from (f"### By kind, sampling: {sampling}", _kinds(some))
            yield from ("### Recall against size", _sizes(own))
