import pytest

from tests.support.commands import alerts, refusal, run, run_json


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_it_finds_each_planted_fault_once_and_stores_it(seed):
    done = run("demo", "--seconds", 0, "--seed", seed)
    assert done.returncode == 0
    assert "simulated" in done.stdout.splitlines()[0]
    stored = run_json("incidents")
    assert sorted(alerts(stored)) == [
        ("idle_holding", [4, 5]),
        ("imbalance", [6]),
        ("memory_leak", [0, 1, 2, 3]),
        ("throttling", [5]),
        ("xid", [1]),
    ]
    assert all(incident["id"] in done.stdout for incident in stored["incidents"])
    assert run_json("cost")["cost"]["gpu_hours"] == 36 * 2


def test_it_replaces_its_own_file_and_no_other(write):
    assert [run("demo", "--seconds", 0).returncode for _ in range(2)] == [0, 0]
    assert run_json("cost")["cost"]["gpu_hours"] == 36 * 2
    precious = write("my thesis", "thesis.txt")
    assert "not a demo's database" in refusal("demo", "--output", precious)
    assert precious.read_text() == "my thesis"
