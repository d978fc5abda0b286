"""Run it with `make bench-queries`. It needs Postgres's server programs, and about 15 GB of disk."""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Sized
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import partial

import psycopg
from sqlalchemy import Connection, func, select

from benchmarks.queries.filling import DAYS, Size, fill
from benchmarks.queries.page import documented_queries
from schemas.errors import UserError
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import Scope, cluster_names
from sinks.database.retention.settings import RetentionSettings
from sinks.database.retention.sweeper import prune_tables
from sinks.incidents.search import Sought, search_incidents
from sinks.ledger.billing import BillingSettings
from sinks.ledger.charges import find_charges
from sinks.ledger.closing import close_month
from sinks.ledger.pool_history import find_pools
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.services import new_database, postgres_server
from warpvane.services.retention import describe_pruned

_TARGET_S, _RUNS = 1.0, 5
_COUNTED = (
    tables.ledger,
    tables.ledger_days,
    tables.incidents,
    tables.outbox,
    tables.incident_gpus,
    tables.incident_names,
    tables.deliveries,
)


class _TimedDatabase(Database):
    longest_write_s = 0.0

    @contextmanager
    def transaction(self, lock: int | None = None, write: bool = True) -> Iterator[Connection]:
        began_s = time.perf_counter()
        with super().transaction(lock, write) as connection:
            yield connection
        self.longest_write_s = max(self.longest_write_s, (time.perf_counter() - began_s) * write)


def _commands(database: Database) -> dict[str, Callable[[], Sized]]:
    """The calls that the commands make, with their defaults."""

    def since(days: int) -> Scope:
        return Scope(since=wall_clock() - timedelta(days=days))

    listing = partial(search_incidents, database, limit=201)
    with database.transaction(write=False) as connection:
        first_workload = connection.scalar(select(func.min(tables.incidents.c.workload)))
    by_workload = "namespace", "workload"
    return {
        "`incidents`": partial(listing, Sought()),
        "`incidents --open`": partial(listing, Sought("open")),
        "`incidents --since 24h`": partial(listing, Sought(unresolved_at=since(1).since)),
        "`incidents --team T`": partial(listing, Sought(team="team-7")),
        "`incidents --node N`": partial(listing, Sought(node="a100-02")),
        "`incidents --workload W`": partial(listing, Sought(workload=first_workload)),
        "`incidents --kind xid --cluster C`": partial(listing, Sought(kind="xid", cluster="cluster-1")),
        "`cost --since 7d`": partial(find_charges, database, since(7), by_workload),
        "`cost --since 30d`": partial(find_charges, database, since(30), by_workload),
        f"`cost --by team --since {DAYS}d`": partial(find_charges, database, since(DAYS), ["team"]),
        "`cost pools`": partial(find_pools, database, Prices(PriceSettings()), None, None),
    }


def _time(name: str, ask: Callable[[], Sized]) -> bool:
    """Prints a row of the table, and returns whether the query found something within the target."""
    times_s, rows = [], 0
    for _ in range(_RUNS):
        began_s = time.perf_counter()
        rows = len(ask())
        times_s.append(time.perf_counter() - began_s)
    median_s = statistics.median(times_s)
    print(f"| {name} | {rows:,} | {median_s * 1000:,.0f} | {max(times_s) * 1000:,.0f} |", flush=True)
    return rows > 0 and median_s < _TARGET_S


def _describe(database: Database) -> None:
    with database.transaction(write=False) as connection:
        counts = [
            f"{connection.scalar(select(func.count()).select_from(each)):,} in {each.name}"
            for each in _COUNTED
        ]
        size_bytes, version = connection.execute(
            select(func.pg_database_size(func.current_database()), func.current_setting("server_version"))
        ).one()
    print(f"Rows: {', '.join(counts)}. {size_bytes / 1e9:.1f} GB in Postgres {version}.")
    print(f"{os.cpu_count()} cores, with a load average of {os.getloadavg()[0]:.1f}.\n")


def _time_closing(database: Database) -> None:
    month = f"{wall_clock() - timedelta(days=40):%Y-%m}"
    began_s = time.perf_counter()
    close_month(database, BillingSettings("Europe/Berlin"), month, "benchmark", "", force=True)
    print(f"\nClosing {month} took {time.perf_counter() - began_s:.1f} s.")


def _time_pruning(database: _TimedDatabase) -> None:
    for what, days in (("as on any hour", 2 * DAYS), ("the oldest weeks", DAYS - 40)):
        database.longest_write_s, began_s = 0.0, time.perf_counter()
        pruned = prune_tables(database, RetentionSettings(ledger_days=days, incidents_days=days), None)
        print(
            f"\nPruning {what} took {time.perf_counter() - began_s:.1f} s, and its longest write "
            f"{database.longest_write_s * 1000:.0f} ms: {'; '.join(describe_pruned(pruned)) or 'no rows'}."
        )


def _measure(url: str, size: Size, close: bool, prune: bool) -> bool:
    with closing(_TimedDatabase(url)) as database:
        if database.is_sqlite:
            raise UserError("the benchmark needs Postgres")
        database.migrate()
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as session:
            if not (clusters := cluster_names(database)):
                fill(database, size, lambda what: print(f"Making {what}...", file=sys.stderr, flush=True))
                # As autovacuum would have, over a year.
                session.execute("VACUUM ANALYZE")
            elif clusters != [f"cluster-{number}" for number in range(4)]:
                raise UserError(f"database {database.name} is neither empty nor one that this has filled")
            _describe(database)
            print("| Query | Rows | Median, ms | Slowest, ms |\n|---|---|---|---|")

            def run(query: str) -> Sized:
                return session.execute(query.encode()).fetchall()

            asks = {name: partial(run, query) for name, query in documented_queries().items()}
            missed = [name for name, ask in (asks | _commands(database)).items() if not _time(name, ask)]
        if close:
            _time_closing(database)
        if prune:
            _time_pruning(database)
    if missed:
        print(f"\nSlower than {_TARGET_S:.0f} s, or empty: {'; '.join(missed)}")
    return not missed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", metavar="URL", help="an empty database to fill, or one filled before")
    parser.add_argument("--gpus", type=int, default=Size().gpus)
    parser.add_argument("--incidents", type=int, default=Size().incidents)
    parser.add_argument("--close", action="store_true", help="then time the closing of a month")
    parser.add_argument("--prune", action="store_true", help="then time the deletion of the oldest weeks")
    options = parser.parse_args()
    if options.gpus < 400 or options.gpus % 400 or options.incidents < 1_000:
        parser.error("--gpus must be a multiple of 400, and --incidents at least 1,000")
    with ExitStack() as stack:
        url = options.database or new_database(stack.enter_context(postgres_server()).port)
        try:
            return (
                0 if _measure(url, Size(options.gpus, options.incidents), options.close, options.prune) else 1
            )
        except UserError as error:
            parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
