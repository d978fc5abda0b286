"""The floor, the worker and Prometheus on one fleet: first a backlog, and then live."""

import math
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from itertools import groupby
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from benchmarks.speed import probe
from benchmarks.speed.fleet import INTERVAL_S, simulate
from benchmarks.speed.meters import cpu_s, memory_mib, show, show_targets
from benchmarks.speed.prometheus import Exporters, samples_scraped
from benchmarks.speed.requests import Collectors, Request, read_requests, write_requests
from benchmarks.speed.services import Services
from schemas.clock import MINUTE_MS
from warpvane.simulator.spec import DEFAULT_START_MS

_DAY_S = 86_400
_FLOOR, _WORKER, _BROKER, _DATABASE, _NOTIFY, _PROMETHEUS = (
    *("Floor", "Worker", "Broker", "Postgres", "Notify", "Prometheus"),
)
_WAL_BYTES = "select pg_current_wal_lsn() - '0/0'"


class Load(NamedTuple):
    gpus: int
    cluster_gpus: int
    prometheus_gpus: int
    backlog_minutes: int
    minutes: int
    # A live phase for each of these values of `collect.batch_s`.
    batches_s: Sequence[int]


class _Sent(NamedTuple):
    requests: int
    records: int
    samples: int
    bytes: int
    most_behind_s: float


def _prepare(load: Load, stack: ExitStack) -> Iterator[IO[bytes]]:
    """A file of requests for the backlog, and one for each live phase."""
    records = simulate(load.cluster_gpus, load.backlog_minutes + load.minutes * len(load.batches_s))
    live_ms, collectors = DEFAULT_START_MS + load.backlog_minutes * MINUTE_MS, Collectors()
    phases = groupby(records, lambda each: max((each.time_ms - live_ms) // (load.minutes * MINUTE_MS), -1))
    for batch_s, (_, own) in zip((0, *load.batches_s), phases, strict=True):
        file = stack.enter_context(TemporaryFile())  # noqa: SIM115 - the stack closes it
        write_requests(collectors.requests(own, batch_s), file)
        yield file


def _send_live(
    services: Services, topics: list[str], requests: Iterable[Request], on_each: Callable[[Request], None]
) -> _Sent:
    count = records = samples = size = 0
    offset_s, most_behind_s = None, 0.0
    for request in requests:
        offset_s = offset_s or time.monotonic() - request.time_ms / 1000
        if (early_s := request.time_ms / 1000 + offset_s - time.monotonic()) > 0:
            time.sleep(early_s)
        most_behind_s = max(most_behind_s, -early_s)
        for number, topic in enumerate(topics):
            services.producer.send(request.sender * len(topics) + number, [topic], request.batch)
        on_each(request)
        count, records = count + 1, records + request.records
        samples, size = samples + request.samples, size + len(request.batch)
    services.producer.settle()
    copies = len(topics)
    return _Sent(count * copies, records * copies, samples * copies, size * copies, most_behind_s)


def _used_since(before: dict[str, float], pids: dict[str, int]) -> dict[str, float]:
    return {name: max(cpu_s(pid) - before.get(name, 0), 0.01) for name, pid in pids.items()}


def run(load: Load) -> None:
    with ExitStack() as stack:
        backlog, *phases = _prepare(load, stack)
        services = Services(stack)
        topics = services.make_topics(f"fleet-{n}" for n in range(load.gpus // load.cluster_gpus))
        records, samples = services.fill(topics, read_requests(backlog))
        pids = {_BROKER: services.broker.pid, _DATABASE: services.postgres.pid}

        progress, config = services.folder / "floor", services.folder / "worker.toml"
        progress.touch()
        arguments = "benchmarks.speed.floor", services.broker.address, progress, *topics
        floor = stack.enter_context(services.start(sys.executable, "-m", *arguments))
        services.wait(lambda: progress.read_text() == str(records), floor)
        before = _used_since({}, pids)
        # Each phase must hold one snapshot of each cluster, which at 15 minutes is the default.
        config.write_text(f"[worker]\nsnapshot_every_s = {60 * load.minutes}\n{probe.WORKER_SETTINGS}")
        worker = stack.enter_context(services.warpvane("process", "--config", config))
        services.wait_until_stored(records, worker)
        pids = {_FLOOR: floor.pid, _WORKER: worker.pid} | pids
        show(
            f"A backlog of {load.backlog_minutes} minutes, from a cold start",
            ["Process", "CPU-seconds", "Samples per CPU-second"],
            [(name, f"{s:.1f}", f"{samples / s:,.0f}") for name, s in _used_since(before, pids).items()],
        )

        exporters, address = Exporters(read_requests(backlog), load.prometheus_gpus), ""
        if exporters.gpus:
            prometheus, address = stack.enter_context(exporters.scraped(services))
            pids[_PROMETHEUS] = prometheus.pid
            # Its first scrapes make every series, which is no part of running.
            time.sleep(3 * INTERVAL_S)
        xids = probe.Probe(services)
        notify = stack.enter_context(xids.running())
        pids[_NOTIFY] = notify.pid

        for batch_s, phase in zip(load.batches_s, phases, strict=True):
            scraped, wal_bytes = address and samples_scraped(address), services.ask(_WAL_BYTES)
            before = _used_since({}, pids)
            with xids.writing():
                sent = _send_live(services, topics, read_requests(phase), exporters.note)
            services.wait_until_stored(records := records + sent.records, worker)
            used_s = _used_since(before, pids)
            rates = {name: sent.samples / s for name, s in used_s.items()}
            if address:
                rates[_PROMETHEUS] = (samples_scraped(address) - float(scraped)) / used_s[_PROMETHEUS]
            title = f"Live for {load.minutes} minutes, with collect.batch_s = {batch_s}"
            _show_costs(f"{title}; Prometheus on {exporters.gpus:,} GPUs", load, used_s, rates, pids)
            _show_traffic(sent, 60 * load.minutes, services.ask(_WAL_BYTES) - wal_bytes)
            _show_targets(rates, memory_mib(worker.pid), xids.take_delays_s(notify))
        _show_tables(services, load.backlog_minutes + load.minutes * len(phases))


def _show_costs(
    title: str, load: Load, used_s: dict[str, float], rates: dict[str, float], pids: dict[str, int]
) -> None:
    rows = [
        (name, f"{s / 60 / load.minutes:.3f}", f"{rates[name]:,.0f}", f"{memory_mib(pids[name]):,.0f}")
        for name, s in used_s.items()
    ]
    show(title, ["Process", "Cores", "Samples per CPU-second", "Peak MiB"], rows)


def _show_traffic(sent: _Sent, span_s: int, wal_bytes: float) -> None:
    print(
        f"\n{sent.requests / span_s:,.0f} requests and {sent.samples / span_s:,.0f} samples a second, "
        f"sent at most {sent.most_behind_s:.1f} s late.\n"
        f"A day of it is {sent.bytes * _DAY_S / span_s / 1e9:.2f} GB in Kafka "
        f"and {wal_bytes * _DAY_S / span_s / 1e9:.2f} GB of Postgres's WAL."
    )


def _show_targets(rates: dict[str, float], worker_mib: float, delays_s: list[float]) -> None:
    ours, together = rates[_WORKER], 1 / sum(1 / rates[name] for name in (_WORKER, _BROKER, _DATABASE))
    p50_s, p90_s, p99_s = (delays_s[math.ceil(share * len(delays_s)) - 1] for share in (0.5, 0.9, 0.99))
    delays = (
        f"{p99_s:.2f} s (median {p50_s:.2f}, p90 {p90_s:.2f}, longest {delays_s[-1]:.2f}, of {len(delays_s)})"
    )
    targets = [
        ("100,000 samples per CPU-second", f"{ours:,.0f}", ours >= 100_000),
        ("half of the floor", f"{ours / rates[_FLOOR]:.2f}", 2 * ours >= rates[_FLOOR]),
        ("under 1,536 MiB", f"{worker_mib:,.0f}", worker_mib < 1536),
        ("Xid line to webhook in under 1 s at p99", delays, p99_s < 1),
    ]
    if theirs := rates.get(_PROMETHEUS):
        targets += [
            ("20 times Prometheus", f"{ours / theirs:.1f}", ours >= 20 * theirs),
            (
                "5 times Prometheus with broker and database",
                f"{together / theirs:.1f}",
                together >= 5 * theirs,
            ),
        ]
    show_targets(*targets)


def _show_tables(services: Services, minutes: int) -> None:
    rows = []
    for table in ("ledger", "incidents", "outbox", "baselines", "snapshots"):
        # Without the dead rows that a vacuum would make room of in time.
        services.execute(f"vacuum full {table}")
        size = services.ask(f"select pg_total_relation_size('{table}')")
        rows.append((table, f"{services.ask(f'select count(*) from {table}'):,.0f}", f"{size / 1e6:,.1f}"))
    show(f"Postgres after {minutes} minutes", ["Table", "Rows", "MB with indexes"], rows)
