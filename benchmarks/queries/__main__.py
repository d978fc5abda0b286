"""Run it with `make bench-queries`. It needs Postgres's server programs, and about 20 GB of disk."""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta

import psycopg
from sqlalchemy import Connection, func, select

from benchmarks.queries.filling import DAYS, Size, fill
from benchmarks.queries.page import INCIDENT_ID
from benchmarks.queries.timing import Timer
from schemas.errors import UserError
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.queries import cluster_names
from sinks.database.retention.settings import RetentionSettings
from sinks.database.retention.sweeper import prune_tables
from sinks.ledger.billing import BillingSettings
from sinks.ledger.closing import close_month
from tests.support.services import new_database, postgres_server
from warpvane.services.retention import describe_pruned

_COUNTED = (
    tables.ledger,
    tables.ledger_days,
    tables.incidents,
    tables.outbox,
    tables.incident_gpus,
    tables.incident_names,
    tables.deliveries,
    tables.goodput_hours,
    tables.run_attempts,
    tables.node_changes,
)


class _TimedDatabase(Database):
    longest_write_s = 0.0

    @contextmanager
    def transaction(self, lock: int | None = None, write: bool = True) -> Iterator[Connection]:
        began_s = time.perf_counter()
        with super().transaction(lock, write) as connection:
            yield connection
        self.longest_write_s = max(self.longest_write_s, (time.perf_counter() - began_s) * write)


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


def _measure(url: str, options: argparse.Namespace) -> bool:
    size = Size(options.gpus, options.incidents)
    with closing(_TimedDatabase(url)) as database:
        if database.is_sqlite:
            raise UserError("the benchmark needs Postgres")
        database.migrate()
        with psycopg.connect(url, autocommit=True, prepare_threshold=None) as session:
            if not cluster_names(database):
                fill(database, size, lambda what: print(f"Making {what}...", file=sys.stderr, flush=True))
                # As autovacuum would have, over a year.
                session.execute("VACUUM ANALYZE")
            elif not session.execute("SELECT FROM incidents WHERE id = %s", [INCIDENT_ID]).rowcount:
                raise UserError(f"database {database.name} is neither empty nor one that this has filled")
            _describe(database)
            timer = Timer(url, session, options.runs, options.only)
            timer.time_queries()
            timer.time_commands()
            timer.time_routes()
        if options.close:
            _time_closing(database)
        if options.prune:
            _time_pruning(database)
    for failure in timer.failures:
        print(f"\nFailed: {failure}")
    return not timer.failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database", metavar="URL", help="an empty database to fill, or one filled before")
    parser.add_argument("--gpus", type=int, default=Size().gpus)
    parser.add_argument("--incidents", type=int, default=Size().incidents)
    parser.add_argument("--runs", type=int, default=3, help="how often each is timed")
    parser.add_argument("--only", metavar="PATTERN", default="", help="time only the lines that match")
    parser.add_argument("--close", action="store_true", help="then time the closing of a month")
    parser.add_argument("--prune", action="store_true", help="then time the deletion of the oldest weeks")
    options = parser.parse_args()
    if options.gpus < 400 or options.gpus % 400 or options.incidents < 1_000 or options.runs < 1:
        parser.error("--gpus must be a multiple of 400, --incidents at least 1,000, and --runs at least 1")
    with ExitStack() as stack:
        url = options.database or new_database(stack.enter_context(postgres_server()).port)
        try:
            return 0 if _measure(url, options) else 1
        except UserError as error:
            parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main())
