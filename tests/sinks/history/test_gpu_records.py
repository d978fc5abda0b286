"""A card's record has its own past, wherever it sat, and none of its neighbours' or its predecessor's."""

from sqlalchemy import update

from sinks.database import tables
from sinks.history import gpu_records
from sinks.history.gpu_records import find_gpu_record
from tests.support.database_check import play
from tests.support.gpu_moves import card, lists, log_of, xid
from tests.support.scenarios import H100, minute_of, pci


def periods(record):
    return [
        (each.cluster, each.node, minute_of(each.seen_from), each.seen_until and minute_of(each.seen_until))
        for each in record.placements
    ]


def codes(record):
    return [(each.code, minute_of(each.last_at)) for each in record.xids]


def test_a_card_is_followed_to_another_cluster_and_found_where_it_has_left(database, monkeypatch):
    old, new = (card("a", driver=driver, vbios="96.00") for driver in ("570", "580"))
    neighbour = card("b", 1)
    faults = xid(2, "n", 48), xid(2.1, "n", 63), xid(2.2, "n", 79, 1), xid(9, "n", 74)
    listed = lists(0, "n", old, neighbour), lists(1, "n", new, neighbour), lists(5, "n", card("c"), neighbour)
    play(database, log_of(*listed, *faults))
    play(database, log_of(lists(20, "m", card("a", 3)), xid(21, "m", 79, 3)), cluster="lab")
    record = find_gpu_record(database, "test", "n", "GPU-a")

    identity = record.uuid, record.serial, record.model, record.pci, record.index, record.driver, record.vbios
    assert identity == ("GPU-a", "a", H100, pci(0), 0, "580", "96.00")
    assert periods(record) == [("lab", "m", 20, None), ("test", "n", 0, 5)]
    assert [(each.cluster, each.kind) for each in record.incidents] == [("lab", "xid"), ("test", "xid")]
    assert codes(record) == [(79, 21), (63, 2.1), (48, 2)]
    assert [each.incident_id for each in record.xids[:2]] == [each.id for each in record.incidents]
    assert codes(find_gpu_record(database, "test", "n", "GPU-b")) == [(79, 2.2)]
    assert codes(find_gpu_record(database, "test", "n", "GPU-c")) == [(74, 9)]
    for unknown in (("test", "m", "GPU-a"), ("test", "n", "0"), ("test", "n\0", "GPU-a")):
        assert find_gpu_record(database, *unknown) is None

    monkeypatch.setattr(gpu_records, "MAX_INCIDENTS", 1)
    assert find_gpu_record(database, "test", "n", "GPU-a").incidents == record.incidents[:1]


def test_an_id_that_is_no_uuid_means_the_last_card_that_had_it(database):
    first, second = (card(name, id="0", uuid=None) for name in "ab")
    nameless = card("x", 1, id="1", uuid=None, serial=None)
    listed = lists(0, "n", first, nameless), lists(15, "n", second, nameless), lists(0, "m", nameless)
    faults = xid(2, "n", 31), xid(90, "n", 79), xid(99, "n", 74, 1), xid(100, "m", 79, 1)
    play(database, log_of(*listed, *faults))

    record = find_gpu_record(database, "test", "n", "0")
    assert (record.serial, codes(record), len(record.incidents)) == ("b", [(79, 90)], 1)
    assert [each[:3] for each in periods(record)] == [("test", "n", 15)]
    assert codes(find_gpu_record(database, "test", "n", "1")) == [(74, 99)]


def test_placements_from_before_ids_were_stored_are_found(one_database):
    play(one_database, log_of(lists(0, "n", card("a"), card("b", 1, id="1", uuid=None))))
    with one_database.transaction() as connection:
        connection.execute(update(tables.gpu_placements).values(gpu_id=None))
    assert [find_gpu_record(one_database, "test", "n", id).serial for id in ("GPU-a", "1")] == ["a", "b"]


def test_a_placement_on_a_node_that_is_off_ends_when_the_card_turns_up_elsewhere(one_database):
    play(one_database, log_of(lists(0, "n", card("a")), lists(5, "m", card("a"))))
    record = find_gpu_record(one_database, "test", "n", "GPU-a")
    assert periods(record) == [("test", "m", 5, None), ("test", "n", 0, 5)]
