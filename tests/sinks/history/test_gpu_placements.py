"""Cards are followed through moves and swaps, and blamed for their own faults only."""

import pytest
from sqlalchemy import delete, event, update

from schemas.events import Boot, Timed
from schemas.store import NodeGpus
from sinks.database import tables
from sinks.database.column_types import Instant
from sinks.history.gpu_placements import MAX_PLACEMENTS_A_DAY, write_placements
from tests.support.database_check import play, rows
from tests.support.gpu_moves import ask, card, lists, log_of, xid
from tests.support.scenarios import at_minute, heartbeat, minute_of

A, B, C = card("a"), card("b", 1), card("c")
NAMELESS = {"id": "0", "uuid": None, "serial": None}


def boots(minute, node):
    return Timed(at_minute(minute), Boot(node, f"boot-{minute}"))


def placements(database):
    query = "SELECT serial, node, seen_from, seen_until FROM report_gpu_placements ORDER BY 3, 2, pci, 4, 1"
    found = ask(database, query, seen_from=Instant, seen_until=Instant)
    return [
        (serial, node, minute_of(since), until and minute_of(until)) for serial, node, since, until in found
    ]


def blamed(database):
    return ask(database, "SELECT serial, uuid, node FROM report_gpu_incidents ORDER BY opened_at, node")


@pytest.fixture
def sqlite(one_database):
    return one_database


PLACEMENTS = {
    "repeated, with a new driver and a new spelling": (
        [lists(0, "n", A), lists(2, "n", A), lists(4, "n", card("a", driver="590", model="H100"))],
        [("a", "n", 0, None)],
    ),
    "replaced": ([lists(0, "n", A), lists(5, "n", C)], [("a", "n", 0, 5), ("c", "n", 5, None)]),
    "moved to another slot": (
        [lists(0, "n", A), lists(5, "n", card("a", 3))],
        [("a", "n", 0, 5), ("a", "n", 5, None)],
    ),
    "renumbered when its neighbour is lost": (
        [lists(0, "n", A, B), lists(5, "n", card("b", 1, index=0))],
        [("a", "n", 0, 5), ("b", "n", 0, None)],
    ),
    "named late": ([lists(0, "n", card("a", **NAMELESS)), lists(5, "n", A)], [("a", "n", 0, None)]),
    "nameless, and swapped for another model": (
        [lists(0, "n", card("a", **NAMELESS)), lists(5, "n", card("a", model="T4", **NAMELESS))],
        [(None, "n", 0, 5), (None, "n", 5, None)],
    ),
    "taken from a node that stays off": (
        [lists(0, "n", A), lists(5, "other", A)],
        [("a", "n", 0, 5), ("a", "other", 5, None)],
    ),
    "tried in another node while its own is off": (
        [boots(0, "n"), lists(0, "n", A), lists(5, "other", A), boots(8, "n"), lists(9, "n", A)],
        [("a", "n", 0, 5), ("a", "other", 5, 8), ("a", "n", 8, None)],
    ),
    "out and in again at one moment": (
        [lists(0, "n", A), lists(0, "n", C), lists(0, "n", A), lists(1, "n", C)],
        [("a", "n", 0, 0), ("c", "n", 0, 0), ("a", "n", 0, 1), ("c", "n", 1, None)],
    ),
    "rebooted": ([boots(0, "n"), lists(0, "n", A), boots(8, "n"), lists(9, "n", A)], [("a", "n", 0, None)]),
}


@pytest.mark.parametrize(("events", "expected"), PLACEMENTS.values(), ids=PLACEMENTS)
def test_a_card_is_followed(sqlite, events, expected):
    play(sqlite, log_of(*events))
    assert placements(sqlite) == expected


BLAME = {
    "a listed card": ([lists(0, "n", A, B), xid(1, "n", 79, 1)], [("b", "GPU-b", "n")]),
    "an address that is listed a moment later": ([xid(0, "n", 79), lists(1, "n", A)], [("a", "GPU-a", "n")]),
    "not the replacement of one that never answered": (
        [xid(0, "n", 79), lists(30, "n", C)],
        [(None, None, "n")],
    ),
    "not the replacement of a listed one": (
        [lists(0, "n", A), xid(1, "n", 79), lists(3, "n", C)],
        [("a", "GPU-a", "n")],
    ),
    "a UUID, however late it is listed": (
        [xid(0, "n", 79, uuid="GPU-a"), lists(30, "n", A)],
        [("a", "GPU-a", "n")],
    ),
    "not the same address on another node": ([lists(0, "other", A), xid(1, "n", 79)], [(None, None, "n")]),
}


@pytest.mark.parametrize(("events", "expected"), BLAME.values(), ids=BLAME)
def test_an_xid_blames(sqlite, events, expected):
    play(sqlite, log_of(*events))
    assert blamed(sqlite) == expected


def test_a_node_that_invents_cards_is_cut_off_for_a_day(sqlite):
    flood = [(minute, "n", tuple(card(f"{minute}-{n}", n) for n in range(100))) for minute in range(4)]
    with sqlite.transaction() as connection:
        for minute, node, cards in [*flood, (5, "other", (B,)), (1445, "n", (A,))]:
            write_placements(sqlite, connection, "test", [NodeGpus(node, at_minute(minute), cards, None)])
    periods = placements(sqlite)
    assert len(periods) == MAX_PLACEMENTS_A_DAY + 2
    assert [each for each in periods if each[3] is None] == [("b", "other", 5, None), ("a", "n", 1445, None)]


def test_a_placement_ends_when_a_departed_node_was_last_seen(sqlite):
    log = log_of(lists(0, "n", A), lists(4, "n", A))[:-1]
    log += [heartbeat("other", at_minute(minute), minute) for minute in range(10, 7 * 1440 + 60, 10)]
    play(sqlite, log)
    assert placements(sqlite) == [("a", "n", 0, 4)]


@pytest.mark.parametrize("database_url", ["postgres"], indirect=True)
def test_restarts_at_every_record_give_the_rows_of_one_pass(database, sqlite):
    log = log_of(
        *(xid(0, "n", 48), boots(0, "n"), lists(1, "n", A, B), lists(3, "n", C, B), lists(5, "other", A, B)),
        *(xid(6, "other", 79), boots(8, "n"), lists(9, "n", C, B), lists(11, "n", C, B)),
    )
    play(sqlite, log)
    for end in range(1, len(log) + 1):
        play(database, log[:end], checkpoint=end == 3)

    assert blamed(database) == [("a", "GPU-a", "n"), ("a", "GPU-a", "other")]
    assert rows(database, tables.incident_gpus) == rows(sqlite, tables.incident_gpus)
    # All but the last column, which is the wall clock's.
    restarted, undisturbed = (
        [row[:-1] for row in rows(each, tables.gpu_placements)] for each in (database, sqlite)
    )
    assert restarted == undisturbed
    assert len(restarted) == 6


def test_a_cold_start_writes_nothing_again_and_a_warm_one_fills_a_gap(sqlite):
    log = log_of(lists(0, "n", A), xid(1, "n", 79), lists(2, "n", A), xid(2.5, "n", 79), lists(4, "n", A))
    play(sqlite, log[:2], checkpoint=True)
    with sqlite.transaction() as connection:
        connection.execute(update(tables.snapshots).values(arrays=b"rubbish"))
    statements = []
    event.listen(sqlite._engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    play(sqlite, log[:4], checkpoint=True)
    about_cards = [each for each in statements if "gpu_placements" in each or "incident_gpus" in each]
    assert {each.split()[0] for each in about_cards} == {"SELECT"}

    with sqlite.transaction() as connection:
        connection.execute(delete(tables.gpu_placements))
    play(sqlite, log)
    assert (placements(sqlite), blamed(sqlite)) == ([("a", "n", 4, None)], [("a", "GPU-a", "n")])
