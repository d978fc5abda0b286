"""Tells `notify` at once of new rows in the outbox. It is only a hint: `notify` also looks every second."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, text

from schemas.store import StoreUnavailableError
from sinks.database.connection import Database

_CHANNEL = "warpvane_outbox"
_NOTIFY = text(f"NOTIFY {_CHANNEL}")
_FIRST_UNROUTED = "SELECT min(id) FROM outbox WHERE announced IS NULL"
_POLL_S, _RETRY_S = 0.1, 3
# After a failover, the old server may go on answering and never have news.
_LISTEN_FOR_S = 300


def notify_listeners(database: Database, connection: Connection) -> None:
    """Listeners hear it when the transaction commits."""
    if not database.is_sqlite:
        connection.execute(_NOTIFY)


async def watch_outbox(database: Database, on_news: Callable[[], None]) -> None:
    """Runs until it is cancelled. If the database fails, whoever does the work will find out and say so."""
    while True:
        try:
            with database.driver_errors(), contextlib.ExitStack() as stack:
                driver = await _in_thread(_connect, database, stack)
                is_listening = not database.is_sqlite and await _in_thread(_listen, driver)
                await (_hear if is_listening else _poll)(driver, on_news)
        except StoreUnavailableError:
            await asyncio.sleep(_RETRY_S)


def _connect(database: Database, stack: contextlib.ExitStack) -> Any:
    return stack.enter_context(contextlib.closing(database.connect_driver()))


async def _in_thread(use: Callable[..., Any], *arguments: Any) -> Any:
    """A cancellation waits for it, since a connection must not be closed while a thread uses it."""
    using = asyncio.get_running_loop().run_in_executor(None, use, *arguments)
    try:
        return await asyncio.shield(using)
    except asyncio.CancelledError:
        await asyncio.gather(using, return_exceptions=True)
        raise


def _listen(driver: Any) -> bool:
    """False behind a pooler, which makes up the process's id and would hand our session to other clients."""
    if driver.execute("SELECT pg_backend_pid()").fetchone()[0] != driver.info.backend_pid:
        return False
    driver.execute(f"LISTEN {_CHANNEL}")
    return True


async def _hear(driver: Any, on_news: Callable[[], None]) -> None:
    loop, readable, socket = asyncio.get_running_loop(), asyncio.Event(), driver.fileno()
    loop.add_reader(socket, readable.set)
    try:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LISTEN_FOR_S):
                while True:
                    # The first call covers what came while nobody listened.
                    on_news()
                    await readable.wait()
                    readable.clear()
                    driver.pgconn.consume_input()
                    while driver.pgconn.notifies():
                        pass
    finally:
        loop.remove_reader(socket)


async def _poll(driver: Any, on_news: Callable[[], None]) -> None:
    while True:
        if await _in_thread(_has_unrouted, driver):
            on_news()
        await asyncio.sleep(_POLL_S)


def _has_unrouted(driver: Any) -> bool:
    return driver.execute(_FIRST_UNROUTED).fetchall()[0][0] is not None
