"""A database that the first release filled must end up as if today's code had filled it."""

from collections import Counter
from contextlib import closing

from sqlalchemy import column, insert, inspect, table

from sinks import tables
from sinks.database import Database, upgrade_tables
from tests.support.scenarios import IDLE, WAITING, Scenario, at_minute, records
from tests.support.stored import play, rows

# The wall clock's, and a stay's key: the first schema doesn't say since when a card has been there.
INCOMPARABLE = {"stored_at", "closed_at", "happened_at", "placement"}
# The ledger crosses the end of a month.
SHIFT_MS = at_minute(29 * 1440 + 14.5 * 60) - at_minute(0)


def logged(database, kept):
    return [
        {name: value for name, value in row._asdict().items() if name not in INCOMPARABLE}
        for row in rows(database, kept)
    ]


def booked(database, kept):
    """The first schema measured neither energy nor use, and its rows stay apart from those that do."""
    sums = Counter()
    for row in logged(database, kept):
        gpu_ms, *_ = map(row.pop, ("gpu_ms", "key", "energy_mj", "used_us"))
        sums[tuple(row.items())] += gpu_ms
    return sums


def test_a_filled_first_schema_is_carried_into_every_new_table_and_column(database_url, tmp_path):
    broken = Scenario(42, 2, every_s=30).xid(5, 31, 1).xid(20, 79).set(20, **WAITING)
    idle = Scenario(42, 1, every_s=30, node="n2").held_by("notebook-1").set(**IDLE).held_by(None, 33)
    log = [each._replace(time_ms=each.time_ms + SHIFT_MS) for each in records(broken, idle)][:-1]
    middle = next(offset for offset, each in enumerate(log) if each.time_ms > at_minute(36) + SHIFT_MS)

    with closing(Database(f"sqlite:///{tmp_path}/new.db")) as new, closing(Database(database_url)) as old:
        new.migrate()
        play(new, log[:middle], checkpoint=True)
        with old.transaction() as connection:
            upgrade_tables(connection, "0001")
            schema = inspect(connection)
            for name in tables.metadata.tables.keys() & schema.get_table_names():
                today = tables.metadata.tables[name]
                names = {each["name"] for each in schema.get_columns(name)} & set(today.c.keys())
                first = table(name, *(column(each, today.c[each].type) for each in names))
                if found := [{each: getattr(row, each) for each in names} for row in rows(new, today)]:
                    connection.execute(insert(first), found)
        old.migrate()
        assert len(rows(old, tables.incident_gpus)) == len(rows(new, tables.incident_gpus)) >= 3
        assert len({row.month for row in rows(old, tables.ledger_months)}) == 2

        # The worker's next inventories say which cards the old incidents meant.
        for database in (old, new):
            play(database, log, checkpoint=True)
        for kept in (tables.incidents, tables.outbox):
            assert logged(old, kept) == logged(new, kept), kept.name
        for kept in (tables.ledger, tables.ledger_days, tables.ledger_months, tables.ledger_pools):
            assert booked(old, kept) == booked(new, kept), kept.name
        assert logged(old, tables.incident_gpus) == logged(new, tables.incident_gpus)
        assert all(row.placement for row in rows(old, tables.incident_gpus))
