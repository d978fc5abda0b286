"""What `notify` costs while nothing happens, and how soon it sends an Xid's alert when much else waits."""

import time
from collections.abc import Iterable
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from itertools import count
from statistics import median

from benchmarks.speed.meters import cpu_s, show
from benchmarks.speed.services import Services
from schemas.incidents import Change, GpuRef, Incident, Severity
from schemas.store import Commit, Output
from schemas.text import digest
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.receivers import receiver
from tests.support.services import pgbouncer, postgres_url

_IDLE_S, _TRIES = 30, 9
_WAITING = (
    "select (select count(*) from outbox where announced is null)"
    " + (select count(*) from deliveries where state = 'pending')"
)


class _Worker:
    """Commits made-up incidents as a worker would."""

    def __init__(self, database: Database, cluster: str) -> None:
        self._store, self._cluster = SqlStore(database, Prices(PriceSettings())), cluster
        self._epoch, self._numbers = self._store.claim(cluster).epoch, count()

    def open(self, severities: Iterable[Severity]) -> str:
        """Returns the last one's id."""
        incidents = [self._incident(each) for each in severities]
        output = Output([Change("opened", each) for each in incidents], {each.id: each for each in incidents})
        self._store.commit(Commit(self._cluster, self._epoch, 0, 0, None, output, [], None))
        return incidents[-1].id

    def _incident(self, severity: Severity) -> Incident:
        node, now = f"node-{next(self._numbers)}", datetime.now(UTC)
        return Incident(
            id=digest(self._cluster, node),
            cluster=self._cluster,
            kind="xid" if severity is Severity.CRITICAL else "throttling",
            subject=node,
            revision=1,
            severity=severity,
            blame="hardware",
            nodes=(node,),
            gpus=(GpuRef(node, 0),),
            summary=f"GPU 0 on {node} is in trouble.",
            action="Drain the node.",
            started_at=now,
            opened_at=now,
            updated_at=now,
        )


def _measure(services: Services, url: str, cluster: str, open_alerts: int) -> list[str]:
    arrived_s: dict[str, float] = {}

    def note(body: dict[str, str], _: object) -> tuple[int, dict[str, str], str]:
        arrived_s.setdefault(body["subject"], time.perf_counter())
        return 200, {}, ""

    with (
        receiver(note) as webhook,
        closing(Database(services.url)) as database,
        # With no summaries, every alert is a message of its own.
        services.warpvane(
            "notify", "--webhook", webhook.url, database_url=url, notify_storm_alerts=0
        ) as notify,
    ):
        worker = _Worker(database, cluster)

        def settle() -> None:
            services.wait(lambda: not services.ask(_WAITING), notify)

        def idle_share() -> str:
            settle()
            time.sleep(_IDLE_S / 2)
            pids = notify.pid, services.postgres.pid
            before_s = list(map(cpu_s, pids))
            time.sleep(_IDLE_S)
            return " + ".join(
                f"{(cpu_s(pid) - each) / _IDLE_S:.2%}" for pid, each in zip(pids, before_s, strict=True)
            )

        def delay_ms(ahead: list[Severity]) -> float:
            id = worker.open([*ahead, Severity.CRITICAL])
            committed_s = time.perf_counter()
            services.wait(lambda: id in arrived_s, notify)
            return 1000 * (arrived_s[id] - committed_s)

        def delays(ahead: list[Severity]) -> str:
            taken_ms = [delay_ms(ahead) for _ in range(_TRIES)]
            return f"{median(taken_ms):,.0f}, {max(taken_ms):,.0f}"

        delay_ms([])
        cells = [idle_share(), delays([])]
        cells.append(delays([Severity.INFO, Severity.WARNING] * (open_alerts // _TRIES)))
        return [*cells, idle_share()]


def run(open_alerts: int) -> None:
    rows = []
    for name in ("Postgres", "PgBouncer"):
        with ExitStack() as stack:
            url = (services := Services(stack)).url
            if name == "PgBouncer":
                url = postgres_url(stack.enter_context(pgbouncer(services.postgres.port, 5)).port, "postgres")
            rows.append([name, *_measure(services, url, "fleet", open_alerts)])
    header = [
        "Through",
        "Idle: share of a core, `notify` + Postgres",
        "Commit to webhook: median and most ms",
        "The same behind a flood",
        f"Idle with {open_alerts:,} open alerts",
    ]
    show("notify", header, rows)
