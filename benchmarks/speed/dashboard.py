"""How soon `serve` answers, and how soon its overview can be used, while the fleet keeps changing."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import groupby
from statistics import median, quantiles
from typing import NamedTuple

import httpx

from benchmarks.speed.fleet import INTERVAL_S, simulate
from benchmarks.speed.meters import memory_mib, show
from benchmarks.speed.services import Services
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from tests.support.browser import chromium
from tests.support.services import free_ports

# Long enough for the ten minutes that the cards look back over.
_PAST_MINUTES = 12
_ROUNDS = 30
_ROUNDS_PER_VISIT = 5
# All that the overview asks for.
_ROUTES = (
    "/overview",
    "/clusters",
    "/nodes?limit=60",
    "/pools?limit=24",
    "/work?state=waiting&limit=6",
    "/workloads?state=idle&sort=idle_cost&limit=6",
    "/workloads?state=running&limit=6",
    "/incidents?state=open&symptoms=false&severity=warning&limit=4",
)
# Timed in the page, since Playwright's own waiting looks only twice a second.
_TIME_UNTIL_USABLE = """window.usable = new Promise(function look(done) {
  const isDrawn = [".card", ".node .unit", ".pool"].every((each) => document.querySelector(each));
  const isReady = isDrawn && !document.querySelector("[aria-busy=true]");
  requestAnimationFrame(() => (isReady ? done(performance.now()) : look(done)));
})"""


class _Measured(NamedTuple):
    taken_ms: dict[str, list[float]]
    serve_mib: float


def _commits(database: Database, gpus: int) -> Iterator[None]:
    """Each step stores another sample of every GPU."""
    runner = ClusterRunner("fleet", SqlStore(database, Prices(PriceSettings())), DetectionSettings())
    log = simulate(gpus, _PAST_MINUTES + _ROUNDS * INTERVAL_S / 60)
    for _, records in groupby(log, lambda record: record.time_ms // (1000 * INTERVAL_S)):
        for record in records:
            runner.feed_record(record)
        runner.commit()
        yield


def _ms(act: Callable[..., object], *arguments: object) -> float:
    began_s = time.perf_counter()
    act(*arguments)
    return 1000 * (time.perf_counter() - began_s)


def _measure(gpus: int) -> _Measured:
    with ExitStack() as stack:
        services, (port,) = Services(stack), free_ports(1)
        commits = _commits(stack.enter_context(closing(Database(services.url))), gpus)
        for _ in range(_PAST_MINUTES * 60 // INTERVAL_S):
            next(commits)
        serve = stack.enter_context(services.warpvane("serve", "--port", port))
        client = stack.enter_context(httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60))
        browser = stack.enter_context(chromium())

        def fetch(route: str) -> bool:
            return client.get(f"/api/v1{route}").raise_for_status().is_success

        def is_up() -> bool:
            with suppress(httpx.ConnectError):
                return fetch("/overview")
            return False

        def visit() -> float:
            # A context of its own has nothing cached.
            with closing(browser.new_page(viewport={"width": 1920, "height": 1080})) as page:
                page.add_init_script(_TIME_UNTIL_USABLE)
                page.goto(str(client.base_url))
                return float(page.evaluate("window.usable"))

        services.wait(is_up, serve)
        visit()
        taken_ms: dict[str, list[float]] = {name: [] for name in (*_ROUTES, "The page")}
        for turn, _ in enumerate(commits):
            # The simulator's objects would make this process's pauses look like the server's.
            gc.freeze()
            for route in _ROUTES:
                taken_ms[route].append(_ms(fetch, route))
            if turn % _ROUNDS_PER_VISIT == 0:
                taken_ms["The page"].append(visit())
        return _Measured(taken_ms, memory_mib(serve.pid))


def run(gpus: int) -> None:
    small, large = _measure(few := max(gpus // 100, 100)), _measure(gpus)
    rows = []
    for name, own in large.taken_ms.items():
        least_ms, usual_ms = median(small.taken_ms[name]), median(own)
        figures = (f"{each:,.0f}" for each in (least_ms, usual_ms, max(own)))
        rows.append([name.partition("limit")[0].rstrip("?&"), *figures, f"{usual_ms / least_ms:.1f}"])
    header = ["", f"{few:,} GPUs, median", f"{gpus:,} GPUs, median", "Slowest", "Ratio of medians"]
    show("The overview, in milliseconds", header, rows)
    print(f"\n`serve` held {small.serve_mib:,.0f} and {large.serve_mib:,.0f} MiB")
    api_ms = max(quantiles(large.taken_ms[route], n=20, method="inclusive")[-1] for route in _ROUTES)
    page_ms = max(large.taken_ms["The page"])
    print(f"The slowest route took {api_ms:,.0f} ms at p95, and the page {page_ms / 1000:.1f} s at worst")
