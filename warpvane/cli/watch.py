"""`watch`: collector, pipeline, store, dashboard and alerts in one process, for a machine or a fleet."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from collectors.agent import gpu_source
from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.follower import Pace
from collectors.prometheus.queries import matchers
from collectors.publishing.sender import UnavailableError
from collectors.settings import CollectSettings
from schemas.errors import UserError
from schemas.store import FencedError, Store, StoreUnavailableError
from schemas.text import counted, digest
from sinks.alerts.channels.shadow import SHADOW_NOTICE
from sinks.alerts.routes import Routes
from sinks.alerts.storage_alarm import StorageAlarm
from sinks.database.connection import Database
from sinks.database.store import SqlStore, has_clusters
from sinks.history.baselines import BaselinesResetError
from sinks.incidents.lessons import why_quieted
from stream_jobs.runner import ClusterRunner
from warpvane.cli.shared.collectors import (
    Cluster,
    DcgmUrl,
    Duration,
    Interval,
    KernelLog,
    Node,
    StateDir,
    collect_flags,
    run_agent,
)
from warpvane.cli.shared.options import (
    WATCH_FILE,
    ConfigOption,
    ContextOption,
    DatabaseOption,
    KubeconfigOption,
    ListenOption,
    PortOption,
    PriceOption,
    ShadowOption,
    SlackOption,
    WebhookOption,
    settings_from,
    warn,
)
from warpvane.cli.shared.prometheus_options import (
    CaFile,
    LiveUrl,
    Match,
    PasswordFile,
    SourceFlags,
    Tenant,
    TokenFile,
    User,
    check_flags,
)
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.links import with_links
from warpvane.reports import terminal
from warpvane.services.alerting import make_routes, open_notifier
from warpvane.services.backfill import backfilling
from warpvane.services.fleet_watch import FleetWatch
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.retention import noting_channels, pruning
from warpvane.services.slack_buttons import answering_buttons
from warpvane.services.watcher_queue import WatcherQueue
from warpvane.settings.all import Settings
from warpvane.web.sign_in_link import SignInLink

# With no log to replay, this is the most that a crash can leave unmeasured.
_CHECKPOINT_S = 60


def watch(
    database: DatabaseOption = None,
    webhook: WebhookOption = None,
    slack: SlackOption = None,
    shadow: ShadowOption = False,
    price: PriceOption = None,
    dcgm_url: DcgmUrl = None,
    node: Node = None,
    interval: Interval = None,
    kernel_log: KernelLog = None,
    state_dir: StateDir = None,
    prometheus: LiveUrl = None,
    match: Match = None,
    token_file: TokenFile = None,
    user: User = None,
    password_file: PasswordFile = None,
    tenant: Tenant = None,
    ca_file: CaFile = None,
    cluster: Cluster = None,
    kubernetes: Annotated[
        bool, typer.Option("--kubernetes", help="With --prometheus, run the Kubernetes watcher too.")
    ] = False,
    kubeconfig: KubeconfigOption = None,
    context: ContextOption = None,
    duration: Duration = None,
    listen: ListenOption = None,
    port: PortOption = None,
    no_dashboard: Annotated[bool, typer.Option("--no-dashboard", help="Serve no dashboard.")] = False,
    config: ConfigOption = None,
) -> None:
    """Watch this machine's GPUs, or a whole fleet from Prometheus, with no Kafka.

    Incidents print as they open, show on the dashboard, and are kept with the ledger in ./warpvane.db.

    Example: warpvane watch --price 2.50  # Read the driver, at $2.50 for a GPU-hour
    Example: warpvane watch --dcgm-url http://127.0.0.1:9400  # Read dcgm-exporter instead
    Example: warpvane watch --prometheus http://prometheus:9090  # Every GPU that it scrapes
    """
    flags = collect_flags(
        cluster=cluster,
        dcgm_url=dcgm_url,
        node=node,
        interval_s=interval,
        kernel_log=kernel_log,
        state_dir=state_dir,
    )
    source = SourceFlags(match, token_file, user, password_file, tenant, ca_file)
    flags |= source.as_settings(prometheus)
    flags |= {("kubernetes", "kubeconfig"): kubeconfig, ("kubernetes", "context"): context}
    flags |= {("notify", "shadow"): shadow or None}
    settings = settings_from(
        config, database=database, prices=price, webhook=webhook, slack=slack, listen=listen, more=flags
    )
    for_watcher = {"kubernetes": kubernetes, "kubeconfig": kubeconfig, "context": context}
    for_node = {"dcgm_url": dcgm_url, "node": node, "interval": interval, "kernel_log": kernel_log}
    check_flags(settings.prometheus.url, source._asdict() | for_watcher, for_node)
    if no_dashboard and port is not None:
        raise UserError("--port is the dashboard's, so it can't go with --no-dashboard")
    # A wrong route is refused before anything is started.
    make_routes(settings.notify)
    url = settings.database.url or f"sqlite:///{WATCH_FILE}"
    with ExitStack() as stack:
        api = stack.enter_context(_open_prometheus(settings)) if settings.prometheus.url else None
        what = (
            f"the GPUs in {api.name}" if api else counted(asyncio.run(_count_gpus(settings.collect)), "GPU")
        )
        log_to_stderr(settings.service.log_format)
        opened = stack.enter_context(closing(Database(url)))
        opened.migrate()
        # At a later start, a Prometheus that fails is an outage to alert on.
        if api and not has_clusters(opened):
            api.check()
        stack.enter_context(opened.beside_readers())
        address, link = None, SignInLink()
        if not no_dashboard:
            address = stack.enter_context(_dashboard_if_possible(opened, settings, port, link))
        print(f"Watching {what}, and storing in {opened.name}. Stop with Ctrl-C.", flush=True)
        if settings.notify.shadow:
            print(SHADOW_NOTICE, flush=True)
        if address:
            print(f"The dashboard is at {address}", flush=True)
            link.announce(partial(print, flush=True))
        routes = make_routes(with_links(settings, address))
        with (
            noting_channels(opened, routes),
            pruning(opened, settings, settings.collect.cluster),
            backfilling(opened, settings) if api else nullcontext(),
        ):
            asyncio.run(_watch(settings, opened, routes, duration, api, any(for_watcher.values())))


def _open_prometheus(settings: Settings) -> PrometheusApi:
    # A wrong --match is refused before anything is started.
    matchers(settings.prometheus.match)
    return PrometheusApi(settings.prometheus)


@contextmanager
def _dashboard_if_possible(
    database: Database, settings: Settings, port: int | None, link: SignInLink
) -> Iterator[str | None]:
    """A dashboard that can't start doesn't stop `watch`, unless a port was asked for."""
    # The web stack takes a second to load, which --help should not pay.
    from warpvane.web.server import dashboard

    # The probes start later, and would find their port taken.
    is_the_probes = settings.service.listen and settings.service.address()[1] == settings.web.port
    address = None
    with ExitStack() as stack:
        try:
            address = stack.enter_context(
                dashboard(database, settings, 0 if is_the_probes and port is None else port, link=link)
            )
        except UserError as error:
            if port is not None:
                raise
            warn(f"there is no dashboard: {error}")
        yield address


async def _count_gpus(settings: CollectSettings) -> int:
    source = gpu_source(settings)
    survey = await source.poll()
    await source.close()
    broken = [problem for problem in survey.problems if problem.kind.startswith("gpu_")]
    if not survey.devices and not broken:
        raise UserError(
            f"no GPU to watch ({survey.problems[0].detail}); `warpvane demo` shows a simulated fleet"
        )
    return len(survey.devices) + len(broken)


async def _watch(
    settings: Settings,
    database: Database,
    routes: Routes,
    duration_s: float | None,
    api: PrometheusApi | None,
    with_kubernetes: bool,
) -> None:
    prices, stop = settings.price_list(), stop_on_signal(duration_s)
    feed = terminal.IncidentFeed(terminal.new_console(), prices, partial(why_quieted, database))
    async with (
        open_notifier(database, routes, settings=settings) as notifier,
        notifier.in_background(),
        answering_buttons(database, routes, settings),
    ):
        if api:
            store = SqlStore(database, prices, settings.prometheus.history_days)
            queue = WatcherQueue(settings.collect.cluster)
            fleet = FleetWatch(api, settings, store, notifier.storage, feed.show, queue, Pace())
            async with (
                monitored(settings.service, fleet),
                queue.filled(settings, stop) if with_kubernetes else nullcontext(),
            ):
                await fleet.run(stop)
            return
        pipeline = _InProcess(settings, SqlStore(database, prices), feed, notifier.storage)
        spool_name = f"watch-{digest(str(Path(database.name).absolute()))}"
        await run_agent(settings.collect, settings.service, spool_name, pipeline, stop)


class _InProcess:
    """The pipeline as a collector's destination. This machine's clock stands in for the broker's."""

    problem = None

    def __init__(
        self, settings: Settings, store: Store, feed: terminal.IncidentFeed, alarm: StorageAlarm
    ) -> None:
        self._settings = settings
        self._store = store
        self._feed = feed
        self._alarm = alarm
        self._runner: ClusterRunner | None = None
        self._checkpoint_at_s = time.monotonic() + _CHECKPOINT_S

    def log_at(self, mono_ms: int) -> None:
        """With no broker, nothing is gained if events wait."""

    async def connect(self) -> None:
        with self._guarded():
            if self._runner is None:
                arguments = self._settings.collect.cluster, self._store, self._settings.detection
                self._runner = await asyncio.to_thread(ClusterRunner, *arguments)
                self._runner.skip_warming()

    async def send(self, messages: list[bytes]) -> None:
        assert self._runner is not None
        now_ms = time.time_ns() // 10**6
        for message in messages:
            self._runner.feed(self._runner.next_offset, now_ms, message, by_broker=True)
        due = time.monotonic() >= self._checkpoint_at_s
        with self._guarded():
            for change in self._runner.commit(checkpoint=due, only_if_output=True):
                self._feed.show(change)
        if due:
            self._checkpoint_at_s = time.monotonic() + _CHECKPOINT_S
            self._alarm.note("pipeline", None)

    async def close(self) -> None:
        if self._runner:
            with suppress(BaselinesResetError):
                self._runner.commit(checkpoint=True)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except StoreUnavailableError as error:
            # Until a snapshot fits again, events must stay in the spool and the alarm must stand.
            self._runner, self._checkpoint_at_s = None, 0
            self._alarm.note("pipeline", str(error))
            raise UnavailableError(str(error)) from error
        except FencedError as error:
            self._runner = None
            raise UserError("another process has taken over this database's cluster") from error
