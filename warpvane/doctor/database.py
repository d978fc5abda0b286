"""Checks the database: the connection, the schema's version, and the role's rights."""

import os
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from sqlalchemy import Connection, text

from schemas.errors import UserError
from schemas.store import StoreUnavailableError
from schemas.text import listed
from sinks.database import tables
from sinks.database.connection import Database, EncodingError
from warpvane.doctor.findings import Finding, failed, ok, warning
from warpvane.doctor.scope import Scope, Service

_URL = "database.url"
_TLS = (
    f"check sslmode and sslrootcert in {_URL}, or the chart's database.caSecret, "
    "and use the host name that the server's certificate has"
)
# By the words of Postgres and its driver, which give no code for a connection that failed.
_FIXES = {
    "password": f"check the user and password in {_URL}, where @, : and / must be percent-encoded",
    "pg_hba.conf": f"let this host and user in with pg_hba.conf, or add ?sslmode=require to {_URL}",
    'FATAL:  role "': f"create that role with LOGIN, or correct the user in {_URL}",
    'FATAL:  database "': f"`CREATE DATABASE name OWNER role`, or correct the name in {_URL}",
    "certificate": _TLS,
    "not support SSL": _TLS,
    "permission denied": "connect as the role that owns the tables, or make this one a member of it",
    "not a database": f"{_URL} must name a file that Warpvane made, or a new one",
}
_UNREACHED = f"check the host and port in {_URL}, that the server runs, and any firewall or NetworkPolicy"
_WRITING = ("INSERT", "UPDATE", "DELETE")
_MIGRATE = "run `warpvane migrate` as the role that is to own the tables"
_OURS = "unnest(CAST(:tables AS text[])) AS name JOIN pg_class c ON c.oid = to_regclass(name)"
_ABOUT = """
    SELECT quote_ident(current_user), current_setting('server_version'),
        current_setting('transaction_read_only')
"""
_TABLES = {"tables": sorted(tables.metadata.tables)}


def check_database(scope: Scope) -> Iterator[Finding]:
    with closing(Database(scope.settings.database.url)) as database:
        try:
            yield from _sqlite(scope, database) if database.is_sqlite else _postgres(scope, database)
        except StoreUnavailableError as error:
            fix = next((fix for words, fix in _FIXES.items() if words in str(error)), _UNREACHED)
            yield failed("connection", str(error), fix)
        except UserError as error:
            detail, _, advice = str(error).partition("; ")
            yield failed("encoding" if isinstance(error, EncodingError) else "schema", detail, advice)


def _migrates(scope: Scope) -> bool:
    """Whether the service would bring the tables up to date as it starts."""
    if scope.services == {Service.WATCH}:
        return True
    only_opens = scope.services and not scope.services & {Service.PROCESS, Service.NOTIFY}
    return scope.settings.database.auto_migrate and not only_opens


def _outdated(scope: Scope, database: Database, version: str | None, hindrance: str) -> Finding:
    state = f"database {database.name} has " + (f"the older schema {version}" if version else "no tables yet")
    if not _migrates(scope):
        return failed("schema", f"{state}, and the service won't migrate it", _MIGRATE)
    if hindrance:
        return failed("schema", f"{state}, and {hindrance}", _MIGRATE)
    detail = f"{state}; `process`, `notify` and `watch` migrate it as they start, and the rest need that done"
    return warning("schema", detail, "start one of those, or run `warpvane migrate`")


def _sqlite(scope: Scope, database: Database) -> Iterator[Finding]:
    path = Path(database.name)
    exists = os.access(path, os.F_OK)
    # The journal lies beside the file.
    if not all(os.access(each, os.W_OK) for each in [path.absolute().parent, *[path] * exists]):
        yield failed("rights", f"{path} or its folder can't be written", f"allow that, or correct {_URL}")
        return
    # Connecting would create the file.
    version, is_current = database.schema_state() if exists else (None, False)
    if is_current:
        yield ok("schema", f"database {path} is at schema {version}, and can be written")
    else:
        yield _outdated(scope, database, version, "")


def _postgres(scope: Scope, database: Database) -> Iterator[Finding]:
    with database.transaction(write=False) as connection:
        role, release, read_only = connection.execute(text(_ABOUT)).one()
    yield ok("connection", f"Postgres {release.split()[0]} at {database.name} answers {role}")
    version, is_current = database.schema_state()
    with database.transaction(write=False) as connection:
        if is_current:
            yield ok("schema", f"the schema is {version}, as this Warpvane needs")
        if read_only == "on":
            fix = f"point {_URL} at the primary, and turn default_transaction_read_only off"
            yield _reader(scope, "this is a replica, or its transactions are read-only", fix)
        elif is_current:
            yield _rights(scope, connection, role)
        if not is_current:
            yield _outdated(scope, database, version, _why_no_migration(connection, role))


def _why_no_migration(connection: Connection, role: str) -> str:
    if not connection.scalar(text("SELECT has_schema_privilege(current_schema(), 'CREATE')")):
        return f"{role} may not create tables in it"
    others = connection.scalars(
        text(f"SELECT name FROM {_OURS} WHERE NOT pg_has_role(relowner, 'USAGE')"), _TABLES
    )
    return f"{role} doesn't own its tables" if others.all() else ""


def _reader(scope: Scope, why: str, fix: str) -> Finding:
    """Outside a service a read-only role is only a warning, since on a laptop it may be what is meant."""
    finding = failed if scope.services or scope.in_container else warning
    return finding("rights", f"{why}, which does for `incidents` and `cost` but for no service", fix)


def _rights(scope: Scope, connection: Connection, role: str) -> Finding:
    present = connection.scalars(text(f"SELECT name FROM {_OURS}"), _TABLES).all()
    if gone := sorted(set(_TABLES["tables"]).difference(present)):
        return failed("rights", f"the tables {listed(gone)} are missing", "restore them from a backup")
    query = text(f"SELECT name FROM {_OURS} WHERE NOT has_table_privilege(c.oid, :right)")
    lacking = {
        right: list(connection.scalars(query, _TABLES | {"right": right})) for right in ("SELECT", *_WRITING)
    }
    sequences = f"""
        SELECT s.relname FROM {_OURS}
        JOIN pg_depend d ON d.refobjid = c.oid AND d.deptype = 'a' JOIN pg_class s ON s.oid = d.objid
        WHERE CASE s.relkind WHEN 'S' THEN NOT has_sequence_privilege(s.oid, 'USAGE, UPDATE') END
    """
    lacking["USAGE"] = list(connection.scalars(text(sequences), _TABLES))
    schema = connection.scalar(text("SELECT quote_ident(current_schema())"))
    fix = (
        f"as their owner, `GRANT SELECT, INSERT, UPDATE, DELETE ON ALL TABLES IN SCHEMA {schema} TO {role};"
        f" GRANT USAGE ON ALL SEQUENCES IN SCHEMA {schema} TO {role}`"
    )
    if not lacking["SELECT"] and all(len(lacking[right]) == len(present) for right in _WRITING):
        return _reader(scope, f"{role} may only read", fix)
    if missed := [f"{right} on {listed(sorted(names), 2)}" for right, names in lacking.items() if names]:
        return failed("rights", f"{role} lacks {'; '.join(missed)}", fix)
    return ok("rights", f"{role} may read and write all {len(present)} tables")
