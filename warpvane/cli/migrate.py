"""`migrate`: creates or upgrades the database's tables and views."""

from contextlib import closing
from typing import Annotated

import typer

from sinks.database.connection import Database
from warpvane.cli.shared.options import (
    ConfigOption,
    DatabaseOption,
    common_settings_from,
)

Readers = Annotated[
    list[str] | None,
    typer.Option(
        "--reader",
        metavar="ROLE",
        help="Let this Postgres role read the report_* views, creating it if need be. Repeatable.",
    ),
]


def migrate(readers: Readers = None, database: DatabaseOption = None, config: ConfigOption = None) -> None:
    """Create the database's tables and views, or bring them up to date.

    Example: warpvane migrate --database postgresql://localhost/warpvane
    Example: warpvane migrate --reader warpvane_reader
    """
    with closing(Database(common_settings_from(config, database=database).database.url)) as opened:
        version = opened.migrate()
        created = {role: opened.add_reader(role) for role in dict.fromkeys(readers or ())}
    print(f"Database {opened.name} is at schema {version}.")
    for role, is_new in created.items():
        hint = " It is new and can't log in; grant it to the users who should read." if is_new else ""
        print(f"Role {role} may read the report_* views.{hint}")
