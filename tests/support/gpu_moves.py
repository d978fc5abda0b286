"""Short made-up logs of cards that are listed, moved and blamed."""

from sqlalchemy import text

from schemas.events import GpuInfo, Inventory, Timed, Xid, as_recording
from tests.support.scenarios import H100, at_minute, pci


def card(name, slot=0, **changes):
    known = {"index": slot, "uuid": f"GPU-{name}", "model": H100, "pci": pci(slot), "serial": name}
    return GpuInfo(changes.pop("id", f"GPU-{name}"), **known | changes)


def lists(minute, node, *cards):
    return Timed(at_minute(minute), Inventory(node, cards))


def xid(minute, node, code, slot=0, **fields):
    return Timed(at_minute(minute), Xid(node, "xid", code, pci(slot), **fields))


def log_of(*events):
    return list(as_recording(sorted(events, key=lambda event: event.time_ms), "test"))


def ask(database, query, **types):
    with database.transaction(write=False) as connection:
        return [tuple(row) for row in connection.execute(text(query).columns(**types))]
