"""What `status` prints: what the collectors can't see, what work waits, and how the channels fare."""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace
from rich.console import Console

from schemas.clock import MAX_TIME_MS, MINUTE_MS, to_datetime
from schemas.cluster import (
    RESTATE_CLUSTER_MS,
    ClusterNode,
    FleetObject,
    NodeCollector,
    Pod,
    QueuedWork,
    Watcher,
)
from schemas.incidents import Incident
from schemas.text import counted, duration, listed
from sinks.alerts.health import ChannelHealth
from warpvane.reports import moment, say

# The longest that a healthy sender is quiet, with time for the worker to store what it says.
_STALE_MS = RESTATE_CLUSTER_MS + 2 * MINUTE_MS


def print_status(
    console: Console,
    cluster: str,
    objects: Sequence[FleetObject],
    silences: Sequence[Incident],
    heard_ms: int | None,
    now_ms: int,
) -> None:
    collectors = {each.name: each for each in objects if isinstance(each, NodeCollector)}
    nodes = [each for each in objects if isinstance(each, ClusterNode)]
    running = sum(isinstance(each, Pod) and each.state == "running" for each in objects)
    waiting = _waiting(objects)
    counts = [counted(len(collectors), "collector")]
    if len(objects) > len(collectors):
        counts += [
            counted(len(nodes), "GPU node"),
            f"{counted(running, 'pod')} running",
            f"{len(waiting):,} waiting",
        ]
    say(console, (f"{cluster}: ", "bold"), ", ".join(counts))
    for staleness in _stale(objects, heard_ms, now_ms):
        say(console, staleness, indent=2, label="Stale")
    for silence in silences:
        say(console, silence.summary, indent=2, label="Silent")
    for collector in collectors.values():
        for problem in collector.problems:
            say(console, f"{collector.name}: {problem.kind}: {problem.detail}", indent=2, label="Blind")
    for node in nodes:
        notes = [node.state.replace("_", " ")] * (node.state != "ready")
        notes += ["no collector"] * (node.name not in collectors)
        if notes:
            say(console, f"{node.name}: {', '.join(notes)}", indent=2, label="Node")
    for work in waiting:
        wants = (
            listed([f"{amount:g} {name}" for name, amount in work.requests.items() if "/" in name]) or "GPUs"
        )
        kind, since = work.key.partition("/")[0], _moment(work.created_ms)
        line = f"{work.namespace}/{work.workload} ({kind} {work.name}) wants {wants} since {since}"
        say(console, line, f": {work.reason}" if work.reason else "", indent=2, label="Waiting")


def print_channels(console: Console, channels: Sequence[ChannelHealth]) -> None:
    if channels:
        say(console, ("Channels", "bold"))
    for each in channels:
        notes = [f"last sent {moment(each.sent_at)} UTC" if each.sent_at else "nothing sent yet"]
        if each.failing_since:
            notes.append(f"failing since {moment(each.failing_since)} UTC ({each.last_error})")
        notes += [
            f"{count:,} {what}"
            for what, count in (("waiting", each.waiting), ("refused", each.refused))
            if count
        ]
        say(
            console,
            f"{each.name}: {', '.join(notes)}",
            indent=2,
            label="Failing" if each.failing_since else "Ok",
        )


def _moment(time_ms: int) -> str:
    return moment(to_datetime(min(max(time_ms, 0), MAX_TIME_MS)))


def _stale(objects: Sequence[FleetObject], heard_ms: int | None, now_ms: int) -> Iterator[str]:
    def since(time_ms: int) -> str:
        return f"since {_moment(time_ms)} UTC, {duration((now_ms - time_ms) / 1000)} ago"

    if heard_ms is not None and now_ms - heard_ms > _STALE_MS:
        yield f"nothing has been stored {since(heard_ms)}; check the collectors, Kafka and `process`"
        return
    for each in objects:
        if isinstance(each, Watcher) and now_ms - each.stated_ms > _STALE_MS:
            yield f"pods and nodes have not been read {since(each.stated_ms)}; see `collect-cluster`'s log"


def _waiting(objects: Sequence[FleetObject]) -> list[Pod | QueuedWork]:
    """Oldest first. A queue's entry stands for its pods, and takes their reason if it has none."""
    queued = [each for each in objects if isinstance(each, QueuedWork) and each.state == "waiting"]
    by_name = {(each.namespace, each.name): each for each in queued}
    by_workload = {(each.namespace, each.workload): each for each in queued}
    waiting: dict[str, Pod | QueuedWork] = {each.key: each for each in queued}
    for pod in objects:
        if isinstance(pod, Pod) and pod.state == "waiting":
            known, name = (by_name, pod.pod_group) if pod.pod_group else (by_workload, pod.workload)
            if (entry := known.get((pod.namespace, name))) is None:
                waiting[pod.key] = pod
            elif not waiting[entry.key].reason:
                waiting[entry.key] = replace(entry, reason=pod.reason)
    return sorted(waiting.values(), key=lambda work: work.created_ms)
