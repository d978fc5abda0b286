"""A jump in memory against the workload's earlier peaks."""

from tests.support.repeated_runs import repeat_runs
from tests.support.scenarios import Scenario


def test_a_jump_in_memory_alerts_only_once_the_workload_is_known():
    first = Scenario(60, every_s=60).set(45, 50, memory_used_mib=78_000)
    assert [(each.kind, each.severity) for each in first.incidents()] == [("memory_spike", "info")]
    known = Scenario(150, every_s=60)
    start = repeat_runs(known, 2, 25)
    known.set(start + 15, start + 18, [2], memory_used_mib=78_000)
    assert known.set(start + 60, start + 63, [1], memory_used_mib=78_000).alerts() == [("memory_spike", [2])]
