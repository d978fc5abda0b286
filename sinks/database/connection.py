"""Connections, transactions and migrations, for Postgres (also behind PgBouncer) and SQLite."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, TypeVar

import msgspec
from sqlalchemy import (
    JSON,
    URL,
    Connection,
    Insert,
    Table,
    Text,
    bindparam,
    cast,
    create_engine,
    event,
    func,
    inspect,
    literal_column,
    make_url,
    select,
    text,
)
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.engine import ExceptionContext
from sqlalchemy.exc import ArgumentError, DBAPIError, DisconnectionError
from sqlalchemy.pool import ConnectionPoolEntry

from schemas.errors import UserError
from schemas.store import StoreUnavailableError
from sinks.database import read_only_roles, views

# Postgres advisory locks, held to the end of a transaction.
MIGRATION_LOCK, ROUTING_LOCK, TOPIC_LOCK, _WRITER_MARK = 0x57560001, 0x57560002, 0x57560003, 0x575600FF
CLOSING_LOCK, REPRICING_LOCK, SUMS_LOCK, ACTIONS_LOCK = 0x57560010, 0x57560011, 0x57560012, 0x57560020
_MIGRATIONS = Path(__file__).with_name("migrations")
VERSION_TABLE = "warpvane_schema_version"

# How long a process may stand still in a transaction, and keep others waiting.
FROZEN_MS = 30_000
_BEGIN_WRITING = text(
    "SELECT current_setting('transaction_read_only'),"
    " set_config('idle_in_transaction_session_timeout', :idle_ms, true),"
    f" set_config('lock_timeout', :wait_ms, true), pg_advisory_xact_lock_shared({_WRITER_MARK})"
)
_LOCK = text("SELECT pg_advisory_xact_lock(:lock)")
# Postgres's own time-out misses a client that froze within a batch of statements, or within an answer.
_END_FROZEN_WRITERS = text(
    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity JOIN pg_locks USING (pid)"
    f" WHERE locktype = 'advisory' AND objid = {_WRITER_MARK} AND datname = current_database()"
    " AND wait_event_type = 'Client' AND state_change < now() - :frozen_ms * interval '1 ms'"
)
_Id = TypeVar("_Id", str, int)
_Merge = Callable[[Any, Any], Any]
_IDS_PER_QUERY = 1_000
# The driver takes several times as long over a row as Postgres does, so this many go as one document.
_FEWEST_AS_DOCUMENT, _MOST_AS_DOCUMENT = 20, 5_000
# A server that vanishes with no goodbye, as in a failover, would otherwise hold a commit for hours.
_DEADLINES = {
    "connect_timeout": 10,
    "keepalives_idle": 20,
    "keepalives_interval": 10,
    "tcp_user_timeout": 60_000,
}
_LOCK_NOT_AVAILABLE = "55P03"
# Reports may read a replica on purpose. But an address that led to one only during a failover must be
# looked up again, so such a connection is kept no longer than this.
_READ_ONLY_KEPT_S = 2
_URL_HELP = "database.url must look like postgresql://user:password@host/name or sqlite:///file.db"


class EncodingError(UserError):
    """The database can't hold every name."""


class Database:
    def __init__(self, url: str) -> None:
        parsed = _parse(url)
        self.url = url
        self.is_sqlite = parsed.get_backend_name() == "sqlite"
        # Without the user and the query, either of which can hold a password.
        server = "" if self.is_sqlite else f"{parsed.host or ''}:{parsed.port or 5432}/"
        self.name = f"{server}{parsed.database or ''}"
        # PgBouncer hands each transaction any connection, so nothing may be prepared on one.
        # The client's encoding would otherwise follow PGCLIENTENCODING, the URL or the role's default.
        postgres = {"prepare_threshold": None, "client_encoding": "UTF8", **_DEADLINES}
        self._options = options = {"timeout": 30} if self.is_sqlite else postgres
        self._engine = create_engine(
            parsed, connect_args=options, pool_pre_ping=True, hide_parameters=True, json_serializer=_to_json
        )
        if self.is_sqlite:
            event.listen(self._engine, "connect", _take_over_transactions)
        else:
            event.listen(self._engine, "connect", _note_read_only)
            event.listen(self._engine, "checkout", _drop_if_read_only)
            event.listen(self._engine, "handle_error", _drop_if_cut_in_a_batch)

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, lock: int | None = None, write: bool = True) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                if self.is_sqlite:
                    # A reader that turns into a writer fails at once instead of waiting its turn.
                    connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                elif write:
                    self._begin_writing(connection, lock)
                yield connection
        except DBAPIError as error:
            if getattr(error.orig, "sqlstate", None) == _LOCK_NOT_AVAILABLE:
                with suppress(DBAPIError), self._engine.begin() as connection:
                    connection.execute(_END_FROZEN_WRITERS, {"frozen_ms": FROZEN_MS})
            raise self._unavailable(error.orig or error) from error

    def _unavailable(self, error: BaseException) -> StoreUnavailableError:
        cause = (str(error).strip() or type(error).__name__).splitlines()[0]
        return StoreUnavailableError(f"database {self.name}: {cause}")

    def connect_driver(self) -> Any:
        """The driver's own connection, outside the pool and any transaction. The caller closes it."""
        arguments, options = self._engine.dialect.create_connect_args(self._engine.url)
        autocommit = {"isolation_level": None} if self.is_sqlite else {"autocommit": True}
        return self._engine.dialect.connect(*arguments, **{**options, **self._options, **autocommit})

    @contextmanager
    def driver_errors(self) -> Iterator[None]:
        """For the code that uses `connect_driver`."""
        try:
            yield
        except self._engine.dialect.loaded_dbapi.Error as error:
            raise self._unavailable(error) from error

    def _begin_writing(self, connection: Connection, lock: int | None) -> None:
        # Another service's migration may take any time.
        wait_ms = 0 if lock == MIGRATION_LOCK else FROZEN_MS + FROZEN_MS // 10
        # A writer that happens to have nothing to write must still learn that it couldn't.
        if connection.scalar(_BEGIN_WRITING, {"idle_ms": str(FROZEN_MS), "wait_ms": str(wait_ms)}) == "on":
            connection.invalidate()
            self._engine.dispose()
            raise StoreUnavailableError(f"database {self.name}: it is a standby, or is set to read-only")
        if lock:
            connection.execute(_LOCK, {"lock": lock})

    @contextmanager
    def beside_readers(self) -> Iterator[None]:
        """Lets SQLite commit while others read. Afterwards it is one file again, which is easier to share."""
        self.try_journal("WAL")
        try:
            yield
        finally:
            self.try_journal("DELETE")

    def try_journal(self, mode: Literal["WAL", "DELETE"]) -> bool:
        """False if SQLite can't change to it, as when another process has the file open."""
        if not self.is_sqlite:
            return True
        self._engine.dispose()
        with suppress(DBAPIError), self._engine.connect() as connection:
            return bool(connection.exec_driver_sql(f"PRAGMA journal_mode={mode}").scalar() == mode.lower())
        return False

    def insert(self, table: Table) -> postgresql.Insert | sqlite.Insert:
        """An INSERT that can take ON CONFLICT."""
        return _insert(self.is_sqlite, table)

    def upsert(
        self,
        connection: Connection,
        table: Table,
        rows: Sequence[dict[str, Any]],
        merge: _Merge = lambda old, new: new,
    ) -> None:
        """`merge` makes a column's value from the stored one and the new. No two rows may have one key."""
        if not rows:
            return
        names = tuple(rows[0])
        if self.is_sqlite or len(rows) < _FEWEST_AS_DOCUMENT:
            connection.execute(_upsert(self.is_sqlite, table, names, merge), rows)
            return
        for first in range(0, len(rows), _MOST_AS_DOCUMENT):
            document = _to_json(rows[first : first + _MOST_AS_DOCUMENT])
            connection.execute(_upsert_document(table, names, merge), {"document": document})

    def migrate(self) -> str:
        """Bring the schema up to date, and return its version. Several services may do so at once."""
        with self.transaction(MIGRATION_LOCK) as connection:
            if not self._is_current(connection):
                self._upgrade(connection)
            return str(_version(connection))

    def _upgrade(self, connection: Connection) -> None:
        if self.is_sqlite:
            # It can neither replace a view nor rebuild a table that one reads.
            views.drop_views(connection)
            upgrade_tables(connection, "head")
            views.create_views(connection)
        else:
            grants = read_only_roles.read_grants(connection)
            upgrade_tables(connection, "head")
            views.create_views(connection)
            read_only_roles.restore_grants(connection, grants)

    def add_reader(self, role: str) -> bool:
        """Let a role read the views. Returns whether it had to be created."""
        if self.is_sqlite:
            raise UserError("SQLite has no roles; whoever can read the file can read its views")
        with self.transaction(MIGRATION_LOCK) as connection:
            return read_only_roles.add_reader(connection, role)

    def check_schema(self) -> None:
        # Connecting to SQLite would create the file.
        if self.is_sqlite and not Path(self.name).exists():
            raise UserError(f"database {self.name} doesn't exist")
        with self.transaction(write=False) as connection:
            if not self._is_current(connection):
                flag = f" --database sqlite:///{self.name}" if self.is_sqlite else ""
                raise UserError(
                    f"database {self.name} has no up-to-date Warpvane tables; run `warpvane migrate{flag}`"
                )

    def schema_state(self) -> tuple[str | None, bool]:
        """Its version, which is None before the first migration, and whether that is ours."""
        with self.transaction(write=False) as connection:
            return _version(connection), self._is_current(connection)

    def _check_encoding(self, connection: Connection) -> None:
        if self.is_sqlite or (encoding := connection.scalar(text("SHOW server_encoding"))) == "UTF8":
            return
        raise EncodingError(
            f"database {self.name} has the encoding {encoding}, and names in other scripts need UTF8; "
            "make a new one with `createdb --encoding=UTF8 --locale=C --template=template0 NAME`, "
            "and move any data there with pg_dump"
        )

    def _is_current(self, connection: Connection) -> bool:
        self._check_encoding(connection)
        # Each file's name starts with its revision. Asking Alembic would slow every command's start.
        known = {each.name[:4] for each in _MIGRATIONS.glob("versions/[0-9]*.py")}
        if (version := _version(connection)) and version not in known:
            raise UserError(
                f"database {self.name} has schema {version}, from a newer Warpvane; upgrade this one"
            )
        return version == max(known)


def _insert(is_sqlite: bool, table: Table) -> postgresql.Insert | sqlite.Insert:
    return sqlite.insert(table) if is_sqlite else postgresql.insert(table)


# Building a statement takes longer than running it for a few rows.
@lru_cache(256)
def _upsert(is_sqlite: bool, table: Table, names: tuple[str, ...], merge: _Merge) -> Insert:
    plain = _insert(is_sqlite, table)
    changes = {
        name: merge(table.c[name], plain.excluded[name]) for name in names if not table.c[name].primary_key
    }
    return plain.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)


@lru_cache(256)
def _upsert_document(table: Table, names: tuple[str, ...], merge: _Merge) -> Insert:
    document = cast(bindparam("document", type_=Text), JSON)
    unpacked = func.json_populate_recordset(literal_column(f"NULL::{table.name}"), document)
    return _upsert(False, table, names, merge).from_select(names, select(unpacked.table_valued(*names)))


def _to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def in_chunks(ids: Iterable[_Id]) -> Iterator[list[_Id]]:
    """A statement takes only so many parameters."""
    ordered = sorted(ids)
    return (ordered[start : start + _IDS_PER_QUERY] for start in range(0, len(ordered), _IDS_PER_QUERY))


def _version(connection: Connection) -> str | None:
    if not inspect(connection).has_table(VERSION_TABLE):
        return None
    version: str | None = connection.scalar(text(f"SELECT version_num FROM {VERSION_TABLE}"))
    return version


def upgrade_tables(connection: Connection, version: str) -> None:
    from alembic import command
    from alembic.config import Config

    config = Config()
    config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
    config.attributes["connection"] = connection
    command.upgrade(config, version)


def _parse(url: str) -> URL:
    if not url:
        raise UserError("no database is set; pass --database URL or set WARPVANE_DATABASE_URL")
    try:
        parsed = make_url(url)
    except (ArgumentError, ValueError):
        raise UserError(_URL_HELP) from None
    if not url.startswith("sqlite") and url.count("@") > 1:
        raise UserError("database.url has more than one @; write those in a name or password as %40")
    backend = parsed.get_backend_name()
    if backend in ("postgresql", "postgres"):
        return parsed.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and parsed.database and not parsed.host:
        return parsed.set(drivername="sqlite")
    raise UserError(_URL_HELP)


def _note_read_only(connection: Any, record: ConnectionPoolEntry) -> None:
    record.info["read_only"] = connection.execute("SHOW transaction_read_only").fetchone()[0] == "on"
    connection.rollback()


def _drop_if_read_only(connection: Any, record: ConnectionPoolEntry, proxy: object) -> None:
    """The pool answers this error by connecting anew, and a new connection always gets its first use."""
    now_s = time.monotonic()
    if record.info["read_only"] and now_s - record.info.setdefault("first_used_s", now_s) > _READ_ONLY_KEPT_S:
        raise DisconnectionError


def _drop_if_cut_in_a_batch(context: ExceptionContext) -> None:
    """A server that stops in mid-batch leaves the driver in pipeline mode, where it can't even roll back."""
    if context.connection and not context.connection.invalidated and not context.connection.closed:
        driver: Any = context.connection.connection.driver_connection
        if driver.pgconn.pipeline_status:
            context.is_disconnect = True


def _take_over_transactions(connection: Any, record: object) -> None:
    """Left to itself, Python's driver starts no transaction before a read or a schema change."""
    connection.isolation_level = None
