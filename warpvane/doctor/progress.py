"""Checks the workloads' own counters: which there are, and whether they can be tied to GPUs."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator

from schemas.events import Bindings, Engine, Event, Progress, Samples
from schemas.text import counted, duration, listed
from warpvane.doctor.findings import Finding, ok, skipped, warning

_CHECK = "workload counters"
# One late scrape in 30 s makes a span this long.
_SLOWEST_MS = 60_000


def check_progress(
    events: Iterable[Event], named: Collection[str], offered: Collection[str]
) -> Iterator[Finding]:
    engines: dict[object, Engine] = {}
    pods: set[str] = set()
    nodes: set[str] = set()
    for event in events:
        match event:
            case Progress():
                engines |= {(each.target, each.instance, each.name): each for each in event.engines}
            case Bindings():
                pods |= {each.pod for each in event.bindings}
            case Samples():
                nodes.add(event.node.partition(".")[0])
    if unknown := [name for name in named if name not in offered]:
        detail = f"it has no recent {listed(unknown)}, which prometheus.progress_counters names"
        yield warning(
            "named counters", detail, "nothing, if no such job runs; else correct the name or the scrape"
        )
    if not engines:
        fix = "have it scrape vLLM, SGLang or Triton, or name a counter in prometheus.progress_counters"
        yield skipped(_CHECK, "no workload has counters of its own, so hangs are found from GPUs alone", fix)
        return
    sources = Counter(
        name for name, _ in {(each.server or each.name, each.target) for each in engines.values()}
    )
    yield ok(
        _CHECK, ", ".join(f"{name} on {counted(count, 'target')}" for name, count in sorted(sources.items()))
    )
    if strays := sorted({each.replica for each in engines.values() if not _has_gpus(each, pods, nodes)}):
        fix = "give their series the labels namespace and pod, or slurm_job_id, or their node's name in node"
        yield warning("counters' owners", f"no GPU is known to belong to {listed(strays)}", fix)
    servers = [each for each in engines.values() if each.counted != "named"]
    if blind := sorted(
        {each.replica for each in servers} - {each.replica for each in servers if each.requests is not None}
    ):
        detail = f"{listed(blind)} can't be seen to hang, with no gauge of running or waiting requests"
        yield warning(
            "requests", detail, "keep those gauges in the scrape's relabelling, or upgrade the server"
        )
    if (span_ms := max((each.span_ms for each in servers), default=0)) > _SLOWEST_MS:
        detail = f"a server is scraped only every {duration(span_ms / 1000)}, so its hang is found late"
        yield warning("counters' interval", detail, "scrape it every 15 s")


def _has_gpus(engine: Engine, pods: set[str], nodes: set[str]) -> bool:
    target = engine.target
    if target.pod:
        # Ray's head often has none of its own.
        return target.pod in pods or "-head" in target.pod
    return bool(target.slurm_job) or target.node.partition(".")[0] in nodes
