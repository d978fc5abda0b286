"""Opens the database for a command: as it is for one that queries it, and migrated for a service."""

import gc
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from sinks.database.connection import Database
from sinks.database.queries import Scope, cluster_names
from warpvane.cli.shared.options import DEMO_FILE, WATCH_FILE, common_settings_from, parse_period, warn
from warpvane.cli.shared.service import log_to_stderr
from warpvane.names import check_known
from warpvane.settings.common import CommonSettings

# A query makes many objects and no cycles, which the default would scan again and again.
_GC_THRESHOLD = 100_000


@contextmanager
def open_database(
    config: Path | None,
    url: str | None,
    cluster: str | None = None,
    since: str | None = None,
    until: str | None = None,
) -> Iterator[tuple[Database, Scope]]:
    gc.set_threshold(_GC_THRESHOLD)
    scope = Scope(cluster, *parse_period(since, until))
    url = common_settings_from(config, database=url).database.url
    if not url and WATCH_FILE.exists():
        url = f"sqlite:///{WATCH_FILE}"
    if not url and DEMO_FILE.exists():
        warn(f"no database is set, so this is the demo's simulated fleet, from {DEMO_FILE}")
        url = f"sqlite:///{DEMO_FILE}"
    with closing(Database(url)) as database:
        database.check_schema()
        check_known("cluster", cluster, cluster_names(database))
        yield database, scope


@contextmanager
def service_database(settings: CommonSettings) -> Iterator[Database]:
    log_to_stderr(settings.service.log_format)
    with closing(Database(settings.database.url)) as database:
        if settings.database.auto_migrate:
            database.migrate()
        database.check_schema()
        yield database
