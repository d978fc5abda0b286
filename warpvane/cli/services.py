"""`process` and `migrate`, and how a service opens its database."""

import asyncio
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Annotated

import typer

from sinks.database import Database
from sinks.prices import Prices
from sinks.store import SqlStore
from stream_jobs.worker import Worker
from warpvane.cli.options import (
    ConfigOption,
    DatabaseOption,
    KafkaOption,
    PriceOption,
    settings_from,
)
from warpvane.cli.running import log_to_stderr, stop_on_signal
from warpvane.settings import Settings

Drain = Annotated[
    bool, typer.Option("--drain", help="Exit once everything that is waiting has been handled.")
]


def process(
    database: DatabaseOption = None,
    kafka: KafkaOption = None,
    price: PriceOption = None,
    drain: Drain = False,
    config: ConfigOption = None,
) -> None:
    """Run a stream worker: telemetry in, incidents and cost out.

    Example: warpvane process --kafka 127.0.0.1:9092 --database postgresql://localhost/warpvane
    """
    settings = settings_from(config, database=database, kafka=kafka, prices=price)

    async def work(store: SqlStore) -> None:
        await Worker(settings.kafka, settings.worker, settings.detection, store).run(stop_on_signal(), drain)

    with service_database(settings) as opened:
        asyncio.run(work(SqlStore(opened, Prices(settings.prices))))


def migrate(database: DatabaseOption = None, config: ConfigOption = None) -> None:
    """Create the database's tables, or bring them up to date."""
    with closing(Database(settings_from(config, database=database).database.url)) as opened:
        print(f"Database {opened.name} is at schema {opened.migrate()}.")


@contextmanager
def service_database(settings: Settings) -> Iterator[Database]:
    log_to_stderr()
    with closing(Database(settings.database.url)) as database:
        if settings.database.auto_migrate:
            database.migrate()
        database.check_schema()
        yield database
