"""What `status` prints: what the collectors can't see, what work waits, and how the channels fare."""

from collections import Counter
from collections.abc import Iterator, Sequence

from rich.console import Console

from detectors.scheduling.wording import in_short
from schemas.clock import MAX_TIME_MS, to_datetime
from schemas.cluster import (
    PAUSED_PROBLEMS,
    STALE_CLUSTER_MS,
    ClusterNode,
    FleetObject,
    NodeCollector,
    Pod,
    Watcher,
    is_slurm,
)
from schemas.incidents import Incident
from schemas.node_names import reported_name
from schemas.text import counted, duration, listed, qualified
from schemas.usage import FleetUsage
from sinks.alerts.health import ChannelHealth
from warpvane.reports.exported_fields import Exported, MissingFields, exported
from warpvane.reports.terminal import moment, say
from warpvane.reports.waiting import Waiting

_WAITING_SHOWN = 20
# Any other problem keeps something from being seen.
_LABELS = {"earlier_xid": "Xid", **dict.fromkeys(PAUSED_PROBLEMS, "Paused")}
_LIMITS = {
    "exporter": "read through an exporter, which lists no processes",
    "no_kernel_log": "with no kernel log, so only the faults that the exporter shows are seen",
}


def print_status(
    console: Console,
    cluster: str,
    objects: Sequence[FleetObject],
    silences: Sequence[Incident],
    waiting: Waiting,
    received_ms: int | None,
    now_ms: int,
) -> None:
    collectors = {each.name: each for each in objects if isinstance(each, NodeCollector)}
    nodes = [each for each in objects if isinstance(each, ClusterNode)]
    pods = (each for each in objects if isinstance(each, Pod) and each.state == "running")
    running = sum(not each.slurm or each.name == each.run for each in pods)
    counts = [counted(len(collectors), "collector")]
    if len(objects) > len(collectors):
        counts += [
            counted(len(nodes), "GPU node"),
            f"{counted(running, 'job' if is_slurm(objects) else 'pod')} running",
            f"{waiting.count:,} waiting"
            + (f", for {duration(waiting.mean_wait_s)} on average" if waiting.mean_wait_s else ""),
        ]
    say(console, (f"{cluster}: ", "bold"), ", ".join(counts))
    for staleness in _stale(objects, received_ms, now_ms):
        say(console, staleness, indent=2, label="Stale")
    for silence in silences:
        say(console, silence.summary, indent=2, label="Silent")
    for collector in collectors.values():
        for kind, detail in dict.fromkeys((problem.kind, problem.detail) for problem in collector.problems):
            say(console, f"{collector.name}: {kind}: {detail}", indent=2, label=_LABELS.get(kind, "Blind"))
    for limit, count in Counter(limit for each in collectors.values() for limit in each.limits).items():
        say(console, f"{counted(count, 'node')} {_LIMITS[limit]}", indent=2, label="Limit")
    for name in sorted(name for name in collectors if reported_name(name) != name):
        advice = "`nvidia-smi -L` or its boot id tells which it is; give it a name of its own with --node"
        say(
            console,
            f"{name}: several hosts are called {reported_name(name)}; {advice}",
            indent=2,
            label="Name",
        )
    for node in nodes:
        state = node.slurm.in_words if node.slurm else node.state.replace("_", " ")
        notes = [state] * (node.state != "ready")
        notes += ["no collector"] * (node.name not in collectors)
        if notes:
            say(console, f"{node.name}: {', '.join(notes)}", indent=2, label="Node")
    for source in (source for each in objects if isinstance(each, Watcher) for source in each.unread):
        say(console, f"collect-cluster can't read {source}; see its log", indent=2, label="Blind")
    _print_waiting(console, waiting)


def _print_waiting(console: Console, waiting: Waiting) -> None:
    for cause, totals in waiting.by_cause.items():
        line = f"{cause}: {totals.count:,} waiting, for {duration(totals.mean_wait_s)} on average"
        say(console, line, indent=2, label="Cause")
    for work in waiting.items[:_WAITING_SHOWN]:
        wants = (
            listed([f"{amount:g} {name}" for name, amount in work.requests.items() if "/" in name]) or "GPUs"
        )
        since = _moment(work.since_ms)
        name = f"{work.kind} {work.name.removeprefix('slurm/')}" + f", {work.jobs:,} jobs" * (work.jobs > 1)
        line = f"{qualified(work.namespace, work.workload)} ({name}) wants {wants} since {since}"
        said = f' ("{in_short(work.reason)}")' if work.reason else ""
        say(console, line, (f"; {work.cause}: {work.detail}", "bold"), said, indent=2, label="Waiting")
    if more := len(waiting.items[_WAITING_SHOWN:]):
        say(console, f"and {more:,} more, which --json lists", indent=2, label="Waiting")


def reads_an_exporter(found: FleetObject) -> bool:
    return isinstance(found, NodeCollector) and "exporter" in found.limits


def exported_gpus(objects: Sequence[FleetObject], usage: FleetUsage | None) -> list[Exported]:
    if usage is None:
        return []
    nodes = {each.name for each in objects if reads_an_exporter(each) and usage.metrics.get(each.name)}
    return [
        exported(gpu.model, usage.metrics[gpu.node], gpu.slices) for gpu in usage.gpus if gpu.node in nodes
    ]


def print_missing(console: Console, missing: MissingFields) -> None:
    for sentence in missing.sentences():
        say(console, sentence, indent=2, label="Fields")
    if missing.lines:
        say(console, "these lines to dcgm-exporter's counter file, and restart it:", indent=2, label="Add")
        # With no margin, since the exporter takes an indented comment for a field.
        console.print("\n".join(["", *missing.lines, ""]), soft_wrap=True)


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


def _stale(objects: Sequence[FleetObject], received_ms: int | None, now_ms: int) -> Iterator[str]:
    def since(time_ms: int) -> str:
        return f"since {_moment(time_ms)} UTC, {duration((now_ms - time_ms) / 1000)} ago"

    if received_ms is not None and now_ms - received_ms > STALE_CLUSTER_MS:
        yield f"nothing has been stored {since(received_ms)}; check the collectors, Kafka and `process`"
        return
    for each in objects:
        if isinstance(each, Watcher) and now_ms - each.stated_ms > STALE_CLUSTER_MS:
            work = "jobs" if each.scheduler == "slurm" else "pods"
            yield f"{work} and nodes have not been read {since(each.stated_ms)}; see `collect-cluster`'s log"
