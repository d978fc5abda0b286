"""Recorded hosts are known by their GPUs, in files and in a real Prometheus."""

from pathlib import Path

import pytest

from collectors.prometheus import history as reader
from schemas.clock import to_datetime
from tests.support import exporter_series
from tests.support.commands import alerts, analyze, run
from tests.support.exporter_series import Series, served
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.scenarios import Scenario, at_minute

PODS = "nvidia-dcgm-exporter-x2k4q", "nvidia-dcgm-exporter-b7fzw"


def host(machine, name, start=0, stop=21, gpus=2, **labels):
    """`machine` decides the UUIDs."""
    scenario = Scenario(40, gpus, 30, node=machine).silent(0, start).silent(stop, 41)
    return [each._replace(labels=each.labels | {"Hostname": name} | labels) for each in served(scenario)]


def target(number):
    return {"job": "gpus", "instance": f"10.0.0.{number}:9400"}


def card(some, index, machine):
    """The same series, with that machine's card at that index."""
    other = {"UUID": exporter_series.uuid(machine, index)}
    return [
        each._replace(labels=each.labels | other) if each.labels["gpu"] == str(index) else each
        for each in some
    ]


def table(some):
    loads = (each for each in some if each.name.endswith("UTIL"))
    rows = (
        f"{time_ms // 1000},{labels['Hostname']},{labels['gpu']},{labels['UUID']},{value}\n"
        for _, labels, values in loads
        for time_ms, value in values.items()
    )
    return "timestamp,hostname,index,uuid,utilization.gpu\n" + "".join(rows)


def machines(result):
    """Each node's GPUs, as the machines that they came from."""
    names = {exporter_series.uuid(machine, 0)[:12]: machine for machine in "abc"}
    found = {}
    for gpu in result["gpus"]:
        found.setdefault(gpu["node"], []).append(names[gpu["uuid"][:12]])
    return {node: "".join(sorted(own)) for node, own in found.items()}


# Each host's series, and the GPUs of each node that should come of them.
CASES = {
    "localhost": ([host("a", "localhost"), host("b", "localhost")], ["aa", "bb"]),
    "namesakes": ([host("a", "ubuntu"), host("b", "ubuntu", 5, gpus=3)], ["aa", "bbb"]),
    "localhost-in-turn": ([host("a", "localhost", 0, 10), host("b", "localhost", 10)], ["aa", "bb"]),
    "new-pod": ([host("a", PODS[0], 0, 10), host("a", PODS[1], 9.5)], ["aa"]),
    "new-pod-later": ([host("a", PODS[0], 0, 3), host("a", PODS[1], 18)], ["aa"]),
    "renamed-and-back": ([host("a", "n1", 0, 7), host("a", "n2", 7, 14), host("a", "n1", 14)], ["aa"]),
    "another-vm-later": ([host("a", "vm-1", 0, 3), host("a", "vm-2", 18)], ["aa", "aa"]),
    "swapped-card": ([host("a", "n1", 0, 10), card(host("a", "n1", 10), 1, "c")], ["aac"]),
    "moved-card": ([host("a", "n1", 0, 10), card(host("b", "n2", 10), 1, "a")], ["aa", "ab"]),
}
FORMS = {"lines": exporter_series.stamped_lines, "table": table}


@pytest.mark.parametrize("apart", [False, True], ids=["one file", "a file each"])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("case", CASES)
def test_files(write, case, form, apart):
    hosts, expected = CASES[case]
    parts = hosts if apart else [[each for own in hosts for each in own]]
    result = analyze(*(write(FORMS[form](own), f"{n}.txt") for n, own in enumerate(parts)))
    assert sorted(machines(result).values()) == expected


@pytest.fixture(scope="module")
def url():
    series = [
        Series(name, labels | target(1 if case == "swapped-card" else number) | {"cluster": case}, values)
        for case, (hosts, _) in CASES.items()
        for number, own in enumerate(hosts)
        for name, labels, values in own
    ]
    with prometheus_with(series) as address:
        yield address


@pytest.mark.parametrize("steps", [720, 8], ids=["at once", "in stretches"])
@pytest.mark.parametrize("case", CASES)
def test_history(url, write, monkeypatch, case, steps):
    monkeypatch.setattr(reader, "_FIRST_STEPS", steps)
    monkeypatch.setattr("collectors.prometheus.stretches._MAX_STEPS", steps)
    since, until = (to_datetime(at_minute(minute)).isoformat() for minute in (0, 20))
    login = "--user", USER, "--password-file", write(PASSWORD, "password")
    flags = "--since", since, "--until", until, "--match", f"cluster={case}"
    result = analyze("--prometheus", url, *login, *flags)
    assert (sorted(machines(result).values()), alerts(result)) == (CASES[case][1], [])


def test_a_host_whose_exporter_is_replaced_is_billed_once_and_the_user_is_warned(write):
    renamed = write(
        exporter_series.stamped_lines([each for own in CASES["new-pod"][0] for each in own]), "a.prom"
    )
    steady = write(exporter_series.stamped_lines(host("a", PODS[0])), "b.prom")
    assert analyze(renamed)["cost"] == analyze(steady)["cost"]
    assert f"has the same GPUs under the name {PODS[1]}" in run("analyze", renamed).stderr


def test_an_export_of_one_metric_a_row_groups_namesakes_by_their_target(write):
    mixed = host("a", "ubuntu", **target(1)) + host("b", "ubuntu", **target(2))
    export = exporter_series.one_metric_a_row(sorted(mixed, key=lambda each: each.labels["gpu"]))
    assert machines(analyze(write(export))) == {"ubuntu@10.0.0.1:9400": "aa", "ubuntu@10.0.0.2:9400": "bb"}


def test_untimed_pages_of_namesakes_run_side_by_side_and_a_log_goes_to_the_host_beside_it(write):
    for machine in "ab":
        Path("saved", machine).mkdir(parents=True)
        for number, page in enumerate(exporter_series.pages(host(machine, "ubuntu", stop=2)).values()):
            Path("saved", machine, f"{number}.prom").write_text(page)
    Path("saved/b/kern.log").write_text(
        "1970-01-01T00:01:00+00:00 ubuntu kernel: NVRM: Xid (PCI:0000:11:00): 79, x\n"
    )
    result = analyze("saved", "--interval", 30)
    (incident,) = result["incidents"]
    assert [gpu["uuid"] for gpu in incident["gpus"]] == [exporter_series.uuid("b", 1)]
    assert sorted(machines(result).values()) == ["aa", "bb"]


def test_a_row_that_spells_its_hosts_name_otherwise_makes_no_node(write):
    assert machines(analyze(write(table(host("a", "n1")).replace(",n1,", ",N1.,", 1)))) == {"n1": "aa"}


def test_more_namesakes_than_one_node_could_hold_are_read(write):
    some = [each for n in range(17) for each in host(chr(65 + n), "localhost", stop=1, gpus=8)]
    nodes = [gpu["node"] for gpu in analyze(write(table(some)))["gpus"]]
    assert (len(nodes), len(set(nodes))) == (136, 17)


def test_the_node_flag_still_makes_one_node_of_files_that_name_none(write):
    files = [write(table(host(machine, "")), f"{machine}.csv") for machine in "ab"]
    assert machines(analyze(*files, "--node", "one")) == {"one": "aabb"}
