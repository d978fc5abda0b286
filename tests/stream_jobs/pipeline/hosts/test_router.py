"""A host is known by its GPUs: namesakes are kept apart, and a renamed host stays one."""

from collections import Counter

import pytest
from sqlalchemy import update

from schemas.cluster import NodeCollector
from schemas.events import Boot, Message, Record, Xid
from sinks.database import tables
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.commands import run
from tests.support.database_check import assert_stored_as_in_memory, play, stored_incidents, stored_ledger
from tests.support.machines import Machine, log_of
from tests.support.scenarios import at_minute, pci


def namesakes():
    """Each restarts its collector, and the second reboots and later drains its spool."""
    first = Machine("ab").collect("localhost", 0, 8, {3: 79}).collect("localhost", 8.5, 20)
    second = Machine("cd").collect("localhost", 1, 9).reboot(9.5)
    return first, second.collect("localhost", 11, 20, {14: 48}, held_up=(13, 15))


def clones():
    return [Machine(card).collect("localhost", 0, 20, {5: 79} if card == "c" else {}) for card in "abcd"]


def namesakes_reboot_together():
    """They come up in the other order, and one has no driver at first."""
    first = Machine("ab").collect("n", 0, 5).reboot(5.5)
    second = Machine("cd").collect("n", 0, 5).reboot(5.5).collect("n", 6, 20)
    return first.collect("n", 7, 7.5, sees="").collect("n", 8, 20), second


def namesake_drains_first():
    first = Machine("ab").collect("n", 0, 20, {2: 79}, held_up=(4, 7.5))
    return first, Machine("cd").reboot(4.5).collect("n", 5, 20, held_up=(4, 7))


def namesake_of_a_host_that_is_down():
    first = Machine("ab").collect("n", 0, 3, {2: 79}).collect("n", 6, 20)
    return first, Machine("cd", up_since=-600).collect("n", 5, 20)


def namesake_without_a_driver():
    return Machine("ab").collect("n", 0, 20, {2: 79}), Machine("cd").collect("n", 5, 20, sees="")


def namesake_gets_its_own_name():
    first = Machine("ab").collect("n", 0, 10).collect("gpu-1", 10.5, 20)
    return first, Machine("cd").collect("n", 1, 20, {4: 79})


def renamed():
    return [Machine("ab").collect("old", 0, 6, {3: 79}).collect("new", 6.5, 20)]


def renamed_at_a_boot_that_leaves_it_without_a_driver():
    machine = Machine("ab").collect("old", 0, 6, {3: 64}).reboot(6.5).collect("new", 7, 8, sees="")
    return [machine.reboot(8.5).collect("new", 9, 20)]


def renamed_and_back():
    machine = (
        Machine("ab").collect("old", 0, 5, {3: 79}, is_killed=True).collect("new", 5.5, 12, is_killed=True)
    )
    return [machine.collect("old", 12.5, 20)]


def old_spool_drains_after_the_rename():
    machine = Machine("ab").collect("old", 0, 6, {5: 79}, held_up=(4, 10))
    return [machine.collect("new", 6.5, 20)]


def renamed_at_a_boot_with_a_late_driver():
    machine = Machine("ab").collect("old", 0, 6, {3: 64}).reboot(6.5)
    return [machine.collect("new", 7, 8, sees="").collect("new", 8.5, 20)]


def names_swapped():
    first = Machine("ab").collect("n1", 0, 6, {3: 79}).collect("n2", 6.5, 20)
    return first, Machine("cd").collect("n2", 0, 7).collect("n1", 7.5, 20)


def cards_replaced():
    return [Machine("ab").collect("n", 0, 6, {3: 79}).reboot(6, "cd").collect("n", 6.5, 20)]


def recreated():
    return Machine("ab").collect("n", 0, 6, {3: 79}), Machine("cd", up_since=6.2).collect("n", 6.5, 20)


def one_card_replaced():
    return [Machine("ab").collect("n", 0, 6, {3: 79}).reboot(6, "cb").collect("n", 6.5, 20)]


def namesake_has_a_card_replaced():
    second = Machine("cd").collect("n", 1, 6, {3: 79}).reboot(6, "ed").collect("n", 7, 20)
    return Machine("ab").collect("n", 0, 20), second


def new_clone_while_another_is_down():
    second = Machine("cd").collect("n", 1, 4, {3: 64}).reboot(8).collect("n", 9, 20)
    return Machine("ab").collect("n", 0, 20), second, Machine("ef", up_since=6).collect("n", 7, 20)


def card_moved():
    first = Machine("a").collect("n1", 0, 6).reboot(6.5, "c").collect("n1", 8, 20)
    return first, Machine("b").collect("n2", 0, 6).reboot(6.5, "a").collect("n2", 7, 20)


def two_collectors():
    return [Machine("ab").collect("n", 0, 20, {8: 79}).collect("n", 2, 14, {8: 79}, sees="a")]


def two_collectors_with_two_names():
    return [Machine("ab").collect("n", 0, 20, {8: 79}).collect("n.example", 2, 20, {8: 79})]


def guests_of_one_card():
    first, second = Machine("x").reboot(-2, "a"), Machine("y").reboot(-1, "a")
    return first.collect("vm1", 0, 20), second.collect("vm2", 2, 20)


def no_uuids():
    machine = Machine("ab").collect("n", 0, 6, has_uuids=False).reboot(6)
    return [machine.collect("n", 6.5, 20, has_uuids=False)]


OPEN = None
# The nodes at the end, each incident's node, cause and resolution, and the GPU-minutes that are billed.
CASES = {
    namesakes: (
        ["localhost", "localhost~GPU-c"],
        [("localhost", "Xid 79", OPEN), ("localhost~GPU-c", "Xid 48", OPEN)],
        78,
    ),
    clones: (
        ["localhost", "localhost~GPU-b", "localhost~GPU-c", "localhost~GPU-d"],
        [("localhost~GPU-c", "Xid 79", OPEN)],
        80,
    ),
    namesakes_reboot_together: (["n", "n~GPU-c"], [], 80),
    namesake_drains_first: (["n", "n~GPU-c"], [("n", "Xid 79", OPEN)], 70),
    namesake_of_a_host_that_is_down: (["n", "n~GPU-c"], [("n", "Xid 79", OPEN)], 70),
    namesake_without_a_driver: (["n", "n~boot-cd-1"], [("n", "Xid 79", OPEN)], 40),
    namesake_gets_its_own_name: (["gpu-1", "n"], [("n", "Xid 79", OPEN)], 78),
    renamed: (["new"], [("new", "Xid 79", OPEN)], 40),
    renamed_and_back: (["old"], [("old", "Xid 79", OPEN)], 40),
    old_spool_drains_after_the_rename: (["new"], [("new", "Xid 79", OPEN)], 40),
    renamed_at_a_boot_with_a_late_driver: (["new"], [("new", "Xid 64", OPEN)], 40),
    renamed_at_a_boot_that_leaves_it_without_a_driver: (["new"], [("new", "Xid 64", OPEN)], 40),
    names_swapped: (["n1", "n2"], [("n2", "Xid 79", OPEN)], 80),
    cards_replaced: (["n"], [("n", "Xid 79", "replaced")], 40),
    recreated: (["n"], [("n", "Xid 79", "replaced")], 40),
    one_card_replaced: (["n"], [("n", "Xid 79", "replaced")], 40),
    namesake_has_a_card_replaced: (["n", "n~GPU-c"], [("n~GPU-c", "Xid 79", "replaced")], 78),
    new_clone_while_another_is_down: (["n", "n~GPU-c", "n~GPU-e"], [("n~GPU-c", "Xid 64", OPEN)], 104),
    card_moved: (["n1", "n2"], [], 40),
    two_collectors: (["n"], [("n", "Xid 79", OPEN)], 40),
    two_collectors_with_two_names: (["n"], [("n", "Xid 79", OPEN)], 40),
    guests_of_one_card: (["vm1", "vm2"], [], 38),
    no_uuids: (["n"], [], 40),
}


def outcomes(incidents):
    return [(*each.nodes, each.cause, each.resolution) for each in incidents]


def gpu_minutes(ledger):
    return sum(each.gpu_ms for each in ledger) / 60_000


def first_at(log, minute):
    return next(n for n, each in enumerate(log) if each.time_ms >= at_minute(minute))


def output_of(log):
    pipeline = Pipeline("test", DetectionSettings())
    for record in log:
        pipeline.feed(record)
    return pipeline.take_output()


@pytest.mark.parametrize("case", CASES)
def test_each_machine_is_one_node(case):
    output = output_of(log_of(*case()))
    nodes = sorted(each.name for each in output.objects.values() if isinstance(each, NodeCollector))
    assert (nodes, outcomes(output.incidents.values()), gpu_minutes(output.ledger)) == CASES[case]


@pytest.mark.parametrize("case", [namesake_drains_first, renamed_and_back, recreated, two_collectors])
def test_restarts_with_snapshots_change_nothing(case, one_database):
    """They fall while a collector waits to be placed, and a rename is replayed."""
    log = log_of(*case())
    for minute, checkpoint in ((2.5, True), (6, False), (7.5, True), (13, True), (15, False)):
        play(one_database, log[: first_at(log, minute)], checkpoint)
    play(one_database, log)
    assert_stored_as_in_memory(one_database, "test", log)


@pytest.mark.parametrize(
    ("case", "replays"),
    [(namesakes, False), (clones, True), (renamed_and_back, True), (namesake_gets_its_own_name, False)],
)
def test_names_faults_and_bills_outlast_a_lost_snapshot(case, replays, one_database):
    machines = case()
    before, after = log_of(*machines), log_of(*reversed(machines))
    third, half = first_at(before, 4), first_at(before, 10)
    # From here on, the host that has the plain name is the last to speak.
    log = before[:half] + after[half:]
    play(one_database, log[: third if replays else half], checkpoint=True)
    play(one_database, log[:half])
    with one_database.transaction() as connection:
        connection.execute(update(tables.snapshots).values(arrays=b"rubbish"))
    play(one_database, log)
    assert (outcomes(stored_incidents(one_database)), gpu_minutes(stored_ledger(one_database))) == CASES[
        case
    ][1:]


def test_namesakes_keep_their_own_work():
    by_team = Counter()
    for row in MemoryRun("test", DetectionSettings()).run(log_of(*clones())).ledger():
        by_team[row.account.team] += row.gpu_ms / 60_000
    assert by_team == dict.fromkeys("abcd", 20)
    xids = [each for each in output_of(log_of(*clones())).incidents.values() if each.kind == "xid"]
    assert [(each.run, each.team) for each in xids] == [("localhost~GPU-c/812@40", "c")]


def test_a_fault_follows_its_host_and_ends_with_its_repair():
    machine = Machine("ab").collect("old", 0, 6, {3: 79}).collect("new", 6.5, 10, {8: 79})
    changes = output_of(log_of(machine.reboot(10.5).collect("new", 11, 15))).changes
    assert len({each.incident.id for each in changes}) == 1
    moved, last = (
        next(each.incident for each in changes if each.incident.nodes == ("new",)),
        changes[-1].incident,
    )
    assert "GPU 0 on new" in moved.summary
    assert "old" not in repr((moved.subject, moved.gpus, moved.faults, moved.xids))
    assert (last.resolution, sum(line.count for line in last.xids)) == ("rebooted", 2)


def test_no_sample_goes_unevaluated_when_a_collector_is_restarted_under_a_new_name():
    assert not MemoryRun("test", DetectionSettings()).run(log_of(*renamed())).pipeline.dropped


def test_a_host_that_is_renamed_while_it_is_down_is_back():
    machine = Machine("ab").collect("old", 0, 3, is_killed=True).reboot(12).collect("new", 13, 20)
    output = output_of(log_of(machine, Machine("c").collect("other", 0, 20)))
    assert outcomes(output.incidents.values()) == [("new", "node down", "recovered")]


def test_status_says_that_hosts_share_a_name(one_database, tmp_path, monkeypatch):
    play(one_database, log_of(*namesakes()))
    monkeypatch.setenv("WARPVANE_DATABASE_URL", f"sqlite:///{tmp_path}/test.db")
    assert "localhost~GPU-c: several hosts are called localhost" in " ".join(run("status").stdout.split())


def test_an_xid_waits_for_no_inventory_from_a_collector_whose_driver_hangs():
    machine = Machine("ab").collect("n1", 0, 5)
    starting = Boot("n1", "ab-1"), Xid("n1", "xid", 119, pci(0))
    late = [
        Record(at_minute(5.1), Message(1, "hung", seq, 0, each, 366_000)) for seq, each in enumerate(starting)
    ]
    (incident,) = MemoryRun("test", DetectionSettings()).run([*machine.records, *late]).incidents()
    assert (incident.nodes, incident.is_alert) == (("n1",), True)


def test_namesakes_are_each_billed_in_full_though_one_has_a_wrong_clock():
    machines = [
        Machine(cards, -100 * n - 1).collect(name, 0, 20)
        for n, (cards, name) in enumerate([("ab", "n1"), ("cd", "n2"), ("ef", "twin"), ("gh", "twin")])
    ]
    ahead = [
        each._replace(time_ms=each.time_ms + 300_000 * each.message.collector_run.startswith("gh"))
        for each in log_of(*machines)
    ]
    run = MemoryRun("test", DetectionSettings()).run(ahead)
    assert (run.incidents(), dict(run.pipeline.dropped)) == ([], {})
    assert sum(each.gpu_ms for each in run.ledger()) == pytest.approx(8 * 20 * 60_000, rel=0.01)
