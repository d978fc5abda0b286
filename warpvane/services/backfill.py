"""Has the past of each new cluster read from Prometheus beside `watch`.

The reading is done by a child process, where it holds no GIL that an alert needs, and whose memory
is given back when it ends.
"""

import logging
import pickle
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from schemas.store import StoreUnavailableError
from schemas.text import duration
from sinks.database.backfills import Backfill, due_backfills
from sinks.database.connection import Database
from warpvane.settings.all import Settings

logger = logging.getLogger(__name__)

_LOOK_EVERY_S = 1.0
# After a failure. The wait doubles with each one that has stored nothing.
_FIRST_WAIT_S, _LONGEST_WAIT_S = 5.0, 300.0
# With -P, no file in the working folder is taken for a module.
_CHILD = sys.executable, "-P", "-m", "warpvane.services.backfill_process"


@contextmanager
def backfilling(database: Database, settings: Settings) -> Iterator[None]:
    """For the clusters that were first claimed by a store with `history_days`, now or before a restart."""
    stop = Event()
    thread = Thread(target=_supervise, args=(database, settings, stop), name="backfill", daemon=True)
    if settings.prometheus.history_days:
        thread.start()
    try:
        yield
    finally:
        stop.set()
        if thread.is_alive():
            thread.join()


def _supervise(database: Database, settings: Settings, stop: Event) -> None:
    seen: list[Backfill] = []
    failed: list[Backfill] = []
    wait_s = _FIRST_WAIT_S
    while not stop.wait(_LOOK_EVERY_S):
        # The live side reports a database that is away.
        with suppress(StoreUnavailableError):
            before, seen = seen, due_backfills(database)
            # Clusters that were found together are booked one after another, and should share one pass.
            if seen and seen == before and not _read_in_child(database, settings, seen, stop):
                wait_s = min(2 * wait_s, _LONGEST_WAIT_S) if seen == failed else _FIRST_WAIT_S
                failed = seen
                logger.warning("reading the past goes on in %s, from where it stopped", duration(wait_s))
                stop.wait(wait_s)


def _read_in_child(database: Database, settings: Settings, due: list[Backfill], stop: Event) -> bool:
    """Returns False if it failed. Secrets go by its standard input, whose end tells it that we have died."""
    try:
        # In a session of its own, Ctrl-C doesn't reach it.
        with subprocess.Popen(_CHILD, stdin=subprocess.PIPE, start_new_session=True) as child:
            assert child.stdin
            pickle.dump((database.url, settings, due), child.stdin)
            child.stdin.flush()
            while child.poll() is None:
                if stop.wait(0.1):
                    child.kill()
                    return True
            return child.returncode == 0
    except OSError as error:
        logger.warning("can't start a process to read the past: %s", error)
        return False
