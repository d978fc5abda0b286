"""Checks Prometheus as a source: the login, its scrapes and retention, and what each cluster's series say."""

import time
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from statistics import median

import msgspec

from collectors.gpus.dcgm_page import metric_of
from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.fleet import FleetReader
from collectors.prometheus.queries import matchers
from collectors.recordings.exporter.histories import USUAL_INTERVAL_MS
from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS
from schemas.errors import UserError
from schemas.events import Bindings, Inventory, Samples, Timed
from schemas.text import counted, duration, listed
from warpvane.doctor.fields import check_fields
from warpvane.doctor.findings import Finding, failed, ok, skipped, warning
from warpvane.doctor.progress import check_progress
from warpvane.doctor.scope import Scope
from warpvane.reports.exported_fields import Exported, exported

_RECENT_MS = 15 * MINUTE_MS
# Past this, a pending period has too few samples to tell a fault from a pause.
_SLOWEST_MS = MINUTE_MS
_UNREACHED = "check the URL and the login, and any firewall or NetworkPolicy on the way"
_NO_SERIES = "have it scrape the GPUs' exporter, and see on its Targets page that those scrapes succeed"
_NO_OWNERS = "install kube-state-metrics and have it scraped, or run the Kubernetes watcher"


def check_prometheus(scope: Scope) -> Iterator[Finding]:
    try:
        with PrometheusApi(scope.settings.prometheus) as api:
            yield from _SourceCheck(scope, api).findings()
    except UserError as error:
        detail, _, advice = str(error).partition("; ")
        yield failed("connection", detail, advice or _UNREACHED)


class _SourceCheck:
    def __init__(self, scope: Scope, api: PrometheusApi) -> None:
        self._scope, self._api = scope, api
        self._settings = scope.settings.prometheus
        self._match = ",".join(matchers(self._settings.match))
        self._now_ms = time.time_ns() // 10**6

    def findings(self) -> Iterator[Finding]:
        api, now_ms = self._api, self._now_ms
        offered = api.metric_names(now_ms - _RECENT_MS, now_ms)
        yield ok("connection", f"{api.name} answers")
        # The Xid gauge comes and goes.
        names = [name for name in offered if (metric := metric_of(name)) and not metric[0].startswith("xid")]
        selectors = (f"{name}{{{self._match}}}" for name in names)
        if not (selector := next((each for each in selectors if self._has(each, now_ms, _RECENT_MS)), None)):
            narrowed = " that --match allows" * bool(names and self._match)
            detail = f"it has no GPU series{narrowed} from the last {duration(_RECENT_MS / 1000)}"
            yield failed("series", detail, "correct --match" if narrowed else _NO_SERIES)
            return
        interval_ms = self._interval_ms(selector)
        yield _scrapes(interval_ms)
        yield from self._retention(selector)
        step_ms = max(interval_ms or 0, USUAL_INTERVAL_MS)
        reader = FleetReader(api, self._settings, self._scope.settings.collect.cluster, step_ms)
        # The step under way counts too, since it alone has a target that was added a moment ago.
        recent = reader.read(now_ms - 3 * step_ms, now_ms + step_ms - 1)
        clusters = {name: _Cluster(own) for name, own in recent.items()}
        if not any(each.gpus for each in clusters.values()):
            if interval_ms:
                yield failed("series", "no GPU has been scraped in the last three intervals", _NO_SERIES)
            return
        for name, cluster in sorted(clusters.items()):
            yield cluster.summary(name)
            yield from check_fields(self._scope, name, cluster.gpus, f" in {name}" * (len(clusters) > 1))
        yield _owners(sum(each.pods for each in clusters.values()), "kube_pod_owner" in offered)
        events = (each.event for own in recent.values() for each in own)
        yield from check_progress(events, self._settings.progress_counters, offered)

    def _has(self, selector: str, at_ms: int, span_ms: int) -> bool:
        return bool(self._api.query(f"count(last_over_time({selector}[{span_ms}ms]))", at_ms))

    def _interval_ms(self, selector: str) -> int | None:
        """From the samples' own times, since only Prometheus itself has an API for its targets."""
        fullest = self._api.query(f"topk(1, count_over_time({selector}[{_RECENT_MS}ms]))", self._now_ms)
        labels = [
            f"{name}={_quoted(value)}" for name, value in fullest[0].metric.items() if name != "__name__"
        ]
        query = f"{selector.partition('{')[0]}{{{','.join(labels)}}}[{_RECENT_MS}ms]"
        gaps_s = [
            after[0] - before[0]
            for series in self._api.query(query, self._now_ms)
            for before, after in pairwise(msgspec.json.decode(series.values))
        ]
        return max(round(median(gaps_s)), 1) * 1000 if gaps_s else None

    def _retention(self, selector: str) -> Iterator[Finding]:
        if not (wanted := self._settings.history_days):
            return
        kept = next(
            (
                days
                for days in range(wanted, 0, -1)
                if self._has(selector, self._now_ms - days * DAY_MS + HOUR_MS, HOUR_MS)
            ),
            0,
        )
        if kept == wanted:
            yield ok(
                "retention", f"it has the {counted(wanted, 'day')} that `watch` reads at its first start"
            )
        else:
            detail = (
                f"its series go back under {counted(kept + 1, 'day')}, "
                f"so `watch` starts with less history than the {counted(wanted, 'day')} that it asks for"
            )
            fix = (
                "nothing, if the exporter is new; else raise the retention, or lower prometheus.history_days"
            )
            yield warning("retention", detail, fix)


class _Cluster:
    """What the last events of each node say."""

    def __init__(self, events: list[Timed]) -> None:
        models: dict[tuple[str, str], str | None] = {}
        samples: dict[str, Samples] = {}
        pods: set[tuple[str, str]] = set()
        for event in (each.event for each in events):
            match event:
                case Inventory():
                    models |= {(event.node, gpu.id): gpu.model for gpu in event.gpus}
                case Samples():
                    samples[event.node] = event
                case Bindings():
                    pods |= {(each.namespace, each.pod) for each in event.bindings if each.pod}
        self.pods = len(pods)
        self._nodes = sum(bool(each.gpus) for each in samples.values())
        self._down = sorted(node for node, each in samples.items() if not each.gpus)
        self.gpus: list[Exported] = [
            exported(models.get((node, gpu)), own.metrics, [each for each in own.slices if each.gpu == gpu])
            for node, own in samples.items()
            for gpu in own.gpus
        ]

    def summary(self, name: str) -> Finding:
        models = Counter(gpu.model or "unnamed" for gpu in self.gpus)
        which = listed([f"{count:,} {model}" for model, count in models.most_common()]) or "no GPU"
        detail = f"cluster {name} has {which} on {counted(self._nodes, 'node')}"
        if self._down:
            fix = "see why on Prometheus's Targets page"
            return warning(f"cluster {name}", f"{detail}, and {listed(self._down)} can't be scraped", fix)
        return ok(f"cluster {name}", detail)


def _quoted(text: str) -> str:
    return msgspec.json.encode(text).decode()


def _scrapes(interval_ms: int | None) -> Finding:
    if interval_ms is None:
        return warning("interval", "no series has two recent samples", "try again after a few more scrapes")
    detail = f"the exporter is scraped every {interval_ms / 1000:g} s"
    if interval_ms <= _SLOWEST_MS:
        return ok("interval", detail)
    fix = f"scrape it every {USUAL_INTERVAL_MS // 1000} s"
    return warning("interval", f"{detail}, so faults are found late, and short ones not at all", fix)


def _owners(pods: int, has_owners: bool) -> Finding:
    check = "kube-state-metrics"
    if not pods:
        fix = "under Kubernetes, turn on the exporter's pod labels"
        return skipped(
            check, "no series names a pod that holds a GPU, so kube-state-metrics is not needed", fix
        )
    if has_owners:
        return ok(check, "kube-state-metrics names the pods' owners")
    detail = "there is no kube_pod_owner, so pods' names tell their workloads, and none are ranks of one job"
    return warning(check, detail, _NO_OWNERS)
