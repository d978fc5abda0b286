"""Books a pool's hourly history to the ledger, for tests of the capacity plan."""

from datetime import UTC, datetime

from schemas.clock import HOUR_MS, to_ms
from schemas.ledger import Account, LedgerDelta
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from sinks.ledger.rows import write_ledger
from tests.support.scenarios import H100

START_MS = to_ms(datetime(2026, 3, 2, tzinfo=UTC))
HOURS = 16 * 24


def book(database, pool, gpus_by_state, hours=range(HOURS), cluster="prod", model=H100):
    """`blind` is time that a workload held, with no reading."""
    prices, deltas = Prices(PriceSettings()), []
    for hour in hours:
        for state, gpus in gpus_by_state(hour).items():
            account = Account(model, workload="job" * (state in ("busy", "idle", "blind")), pool=pool)
            state = state.replace("blind", "unmeasured")
            deltas.append(LedgerDelta(START_MS + hour * HOUR_MS, account, state, round(gpus * HOUR_MS)))
    SqlStore(database, prices).claim(cluster)
    with database.transaction() as connection:
        write_ledger(database, connection, prices, cluster, deltas)


def steady(_):
    return {"busy": 4, "idle": 2, "unallocated": 4}
