"""The floor, the worker and Prometheus on one fleet: first a backlog, and then live."""

import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import groupby
from tempfile import TemporaryFile
from typing import IO, NamedTuple

from benchmarks.speed import probe
from benchmarks.speed.fleet import INTERVAL_S, simulate
from benchmarks.speed.meters import cpu_s, memory_mib, show
from benchmarks.speed.prometheus import Exporters, samples_scraped
from benchmarks.speed.requests import Collectors, Request, read_requests, write_requests
from benchmarks.speed.services import Services
from schemas.clock import MINUTE_MS
from stream_jobs.settings import WorkerSettings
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
    batch_s: int


class _Sent(NamedTuple):
    requests: int
    records: int
    samples: int
    bytes: int
    most_behind_s: float


def _prepare(load: Load, stack: ExitStack) -> Iterator[IO[bytes]]:
    """A file of requests for the backlog, and one for the live minutes."""
    records = simulate(load.cluster_gpus, load.backlog_minutes + load.minutes)
    live_ms = DEFAULT_START_MS + load.backlog_minutes * MINUTE_MS
    for _, own in groupby(Collectors(load.batch_s).requests(records), lambda each: each.time_ms > live_ms):
        file = stack.enter_context(TemporaryFile())  # noqa: SIM115 - the stack closes it
        write_requests(own, file)
        yield file


def _send_live(
    services: Services,
    topics: list[str],
    requests: Iterable[Request],
    listeners: Iterable[Callable[[Request], None]],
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
        for listener in listeners:
            listener(request)
        count, records = count + 1, records + request.records
        samples, size = samples + request.samples, size + len(request.batch)
    services.producer.settle()
    copies = len(topics)
    return _Sent(count * copies, records * copies, samples * copies, size * copies, most_behind_s)


def _used_since(before: dict[str, float], pids: dict[str, int]) -> dict[str, float]:
    return {name: max(cpu_s(pid) - before.get(name, 0), 0.01) for name, pid in pids.items()}


def run(load: Load) -> None:
    with ExitStack() as stack:
        backlog, live = _prepare(load, stack)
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
        # The live minutes must hold a snapshot of each cluster.
        snapshot_every_s = min(60 * load.minutes, WorkerSettings().snapshot_every_s)
        config.write_text(f"[worker]\nsnapshot_every_s = {snapshot_every_s}\n{probe.WORKER_SETTINGS}")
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
        xids = probe.Probe(services, topics[0])
        notify = stack.enter_context(xids.running())
        pids[_NOTIFY] = notify.pid

        scraped, wal_bytes = address and samples_scraped(address), services.ask(_WAL_BYTES)
        before = _used_since({}, pids)
        with xids.writing():
            sent = _send_live(services, topics, read_requests(live), (exporters.note, xids.note))
        services.wait_until_stored(records + sent.records + xids.fleet_records, worker)
        used_s = _used_since(before, pids)
        rates = {name: sent.samples / s for name, s in used_s.items()}
        if address:
            rates[_PROMETHEUS] = (samples_scraped(address) - float(scraped)) / used_s[_PROMETHEUS]
        title = f"Live for {load.minutes} minutes, with collect.batch_s = {load.batch_s}"
        _show_costs(f"{title}; Prometheus on {exporters.gpus:,} GPUs", load, used_s, rates, pids)
        _show_traffic(sent, 60 * load.minutes, services.ask(_WAL_BYTES) - wal_bytes)
        _show_ratios(rates)
        xids.show_delays(notify)
        _show_tables(services, load.backlog_minutes + load.minutes)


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


def _show_ratios(rates: dict[str, float]) -> None:
    together = 1 / sum(1 / rates[name] for name in (_WORKER, _BROKER, _DATABASE, _NOTIFY))
    rows = [
        (ours, theirs, f"{rate / rates[theirs]:.2f}")
        for ours, rate in ((_WORKER, rates[_WORKER]), ("Worker, broker, Postgres and notify", together))
        for theirs in (_PROMETHEUS, _FLOOR)
        if theirs in rates
    ]
    show("Samples per CPU-second, as ratios", ["Ours", "Against", "Times"], rows)


def _show_tables(services: Services, minutes: int) -> None:
    rows = []
    for table in ("ledger", "incidents", "outbox", "baselines", "snapshots"):
        # Without the dead rows that a vacuum would make room of in time.
        services.execute(f"vacuum full {table}")
        size = services.ask(f"select pg_total_relation_size('{table}')")
        rows.append((table, f"{services.ask(f'select count(*) from {table}'):,.0f}", f"{size / 1e6:,.1f}"))
    show(f"Postgres after {minutes} minutes", ["Table", "Rows", "MB with indexes"], rows)
