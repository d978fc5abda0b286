"""`analyze --prometheus`, against a real Prometheus. Each made-up case has a cluster label of its own."""

from pathlib import Path

import pytest

from collectors.prometheus import api as prometheus_api
from collectors.prometheus import history as reader
from schemas.clock import to_datetime
from tests.support.commands import alerts, analyze, refusal, run
from tests.support.exporter_series import (
    Series,
    gpu_labels,
    pod_labels,
    scraped,
    served,
    steady,
    target_labels,
)
from tests.support.prometheus import PASSWORD, TOKEN, USER, gate_before, prometheus_with
from tests.support.scenarios import IDLE, Scenario, at_minute
from tests.support.services import free_ports

A100 = "NVIDIA A100-SXM4-80GB"
# More than Prometheus's 11,000 points, at one for every 30 s.
LONG_MINUTES = 4 * 24 * 60


def slow_job(node="n1"):
    return Scenario(60, every_s=30, node=node).set(20, gpus=[2], sm_clock_mhz=1500, power_w=540)


def up(node, down=()):
    series = steady("up", target_labels(node), 1, 61)
    return series._replace(values=series.values | {at_minute(half / 2): 0 for half in down})


def owner(metric, kind, name, **own):
    labels = {"namespace": "ml", "owner_kind": kind, "owner_name": name, "owner_is_controller": "true"}
    return steady(metric, labels | own, 1, 61, every_s=60)


def gang():
    """One job on two nodes, whose pods only kube-state-metrics can tie together."""
    nodes = [Scenario(60, 2, 30, node=f"g{n}", seed=n).held_by(f"llm-worker-{n}") for n in range(2)]
    nodes[1].set(20, gpus=[1], sm_clock_mhz=1500, power_w=540)
    owners = [owner("kube_pod_owner", "PyTorchJob", "llm", pod=f"llm-worker-{n}") for n in range(2)]
    return [*scraped([series for node in nodes for series in served(node)]), up("g0"), up("g1"), *owners]


def mig():
    found = []
    for instance, profile, pod, activity in [(1, "3g.40gb", "serve", 0.8), (2, "2g.20gb", "notebook", 0)]:
        labels = gpu_labels("m1", 0, A100) | {"GPU_I_ID": str(instance), "GPU_I_PROFILE": profile}
        readings = {"PROF_GR_ENGINE_ACTIVE": activity, "DEV_FB_USED": 9000, "DEV_POWER_USAGE": 200}
        found += [
            steady(f"DCGM_FI_{name}", labels | pod_labels(pod), value, 60) for name, value in readings.items()
        ]
    return [*scraped(found), up("m1")]


def shared():
    sharers = [served(Scenario(60, 1, 30, node="s1").held_by(pod)) for pod in ("left", "right")]
    return [*scraped(sharers[0] + sharers[1]), up("s1")]


def outage(down):
    scenario = Scenario(60, 2, 30).silent(20, 45)
    return [*scraped(served(scenario)), *([up("n1", range(40, 90))] if down else [])]


def xids():
    gauge = steady("DCGM_FI_DEV_XID_ERRORS", gpu_labels("n1", 1) | pod_labels("train-1"), 0, 61)
    gauge.values.update({at_minute(half / 2): 48 for half in range(60, 122)})
    return scraped([*served(Scenario(60, 2, 30)), gauge])


def long_idle():
    """It is off for days, since judging them would be slow. It first works across the end of a stretch."""
    scenario = Scenario(LONG_MINUTES, 1, 30).silent(0, 345).silent(375, LONG_MINUTES - 90)
    return scraped(served(scenario.set(LONG_MINUTES - 85, **IDLE)))


def handover():
    scenario = Scenario(60, 2, 30).held_by("api-7d9f8c6b5-x2k4q", 0, 30).held_by(None, 30, 45)
    scenario.set(30, 45, **IDLE)
    return [*scraped(served(scenario.held_by("nightly-29012345-bcd42", 45))), up("n1")]


def relabelled(some, **labels):
    return [each._replace(labels=each.labels | labels) for each in some]


def between(some, start, stop):
    first_ms, end_ms = at_minute(start), at_minute(stop)
    return [
        each._replace(
            values={at_ms: value for at_ms, value in each.values.items() if first_ms <= at_ms < end_ms}
        )
        for each in some
    ]


def twice():
    """An old Xid that one page lacks; a second job with one metric and another name; a third that breaks."""
    gauge = steady("DCGM_FI_DEV_XID_ERRORS", gpu_labels("n1", 1) | pod_labels("train-1"), 79, 61)
    del gauge.values[at_minute(40)]
    full = scraped([*served(Scenario(60, 2, 30)), gauge])
    load = [each for each in full if each.name.endswith("UTIL")]
    broken = [*between(full, 0, 20), up("n1", range(40, 122))]
    return [*full, up("n1"), *relabelled(load, job="a", node="n1.example"), *relabelled(broken, job="b")]


def annotated():
    """One job scrapes the exporter and a workload, keeps their labels, and knows each node by its address."""
    found = []
    for node in ("n1", "n2"):
        target = {"job": "pods", "instance": f"{node}:9400"}
        found += relabelled(served(Scenario(60, 1, 30, node=node)), Hostname="localhost", **target)
        found += relabelled([up(node)], **target)
    return [*found, *relabelled([up("n1")], job="pods", instance="n1:8000", pod="train-1")]


def reused():
    """z9 is scaled down, and n1's exporter later gets its address. n3's never answers."""
    early = between([*scraped(served(Scenario(60, 1, 30, node="z9"))), up("z9")], 0, 10)
    late = between([*scraped(served(Scenario(60, 1, 30).silent(35, 55))), up("n1", range(70, 110))], 25, 61)
    return [*relabelled(early + late, instance="10.0.0.7:9400"), up("n3", range(122))]


@pytest.fixture(scope="module")
def url():
    cases = {
        "slow": [*scraped(served(slow_job())), up("n1")],
        "gang": gang(),
        "mig": mig(),
        "shared": shared(),
        "down": outage(down=True),
        "gone": outage(down=False),
        "xids": xids(),
        "long": long_idle(),
        "handover": handover(),
        "twice": twice(),
        "annotated": annotated(),
        "reused": reused(),
    }
    series = [
        Series(name, labels | {"cluster": case}, values)
        for case, own in cases.items()
        for name, labels, values in own
    ]
    with prometheus_with(series) as address:
        yield address


def period(minutes=60):
    since, until = (to_datetime(at_minute(minute)).isoformat() for minute in (0, minutes))
    return "--since", since, "--until", until


@pytest.fixture
def ask(url, write):
    signed_in = ["--prometheus", url, "--user", USER, "--password-file", write(f"{PASSWORD}\r\n", "password")]
    return lambda case, minutes=60: [
        *signed_in,
        *period(minutes),
        *(["--match", f"cluster={case}"] * bool(case)),
    ]


@pytest.fixture
def gate(url, write, tmp_path, monkeypatch):
    monkeypatch.setattr(prometheus_api, "_RETRY_WAITS_S", (0, 0, 0))
    with gate_before(url, tmp_path / "ca.pem") as made:
        made.flags = ["--prometheus", made.url, "--ca-file", "ca.pem", "--token-file", write(TOKEN, "token")]
        yield made


def hours_by_workload(result):
    held = (each for each in result["cost_by_workload"] if each["group"]["workload"])
    return {
        "{namespace}/{workload}".format(**each["group"]): round(each["cost"]["gpu_hours"], 1) for each in held
    }


def test_it_blames_the_slow_gpu_and_the_pod_that_held_it_not_the_exporters(ask):
    result = analyze(*ask("slow"))
    assert alerts(result) == [("throttling", [2])]
    (incident,) = result["incidents"]
    assert (incident["nodes"], incident["namespace"], incident["workload"]) == (["n1"], "ml", "train-1")
    assert (result["samples"], result["gpus"][0]["model"]) == (4 * 121, "NVIDIA H100 80GB HBM3")


def test_kube_state_metrics_makes_one_job_of_pods_on_two_nodes(ask):
    result = analyze(*ask("gang"))
    assert alerts(result) == [("throttling", [1])]
    (incident,) = result["incidents"]
    assert (incident["gpus"][0]["node"], incident["workload"], incident["blocked_gpus"]) == ("g1", "llm", 4)


def test_mig_instances_and_sharers_are_one_gpu_and_split_its_cost(ask):
    sliced, sharing = analyze(*ask("mig")), analyze(*ask("shared"))
    assert [len(each["gpus"]) for each in (sliced, sharing)] == [1, 1]
    assert hours_by_workload(sliced) == {"ml/serve": 0.4, "ml/notebook": 0.3}
    assert hours_by_workload(sharing) == {"ml/left": 0.5, "ml/right": 0.5}
    assert alerts(sharing) == []


def test_the_page_names_its_filter_and_charts_the_history(ask):
    assert run("analyze", *ask("slow"), "--html", "page.html").returncode == 0
    page = Path("page.html").read_text("utf-8")
    assert ("Prometheus (cluster=slow)" in page, "read every 30 s" in page) == (True, True)


def test_a_pod_pays_only_until_it_leaves_and_its_name_tells_its_workload(ask):
    done, result = run("analyze", *ask("handover")), analyze(*ask("handover"))
    assert hours_by_workload(result) == {"ml/api": 1.0, "ml/nightly": 0.5}
    assert "kube_pod_owner doesn't know 2 pods" in done.stderr


def test_failed_scrapes_are_an_alert_and_a_node_that_was_scaled_down_is_not(ask):
    assert [kind for kind, _ in alerts(analyze(*ask("down")))] == ["node_silent"]
    assert alerts(analyze(*ask("gone"))) == []


def test_several_jobs_on_one_exporter_neither_double_its_gpus_nor_revive_an_old_xid(ask):
    result = analyze(*ask("twice"))
    assert (result["incidents"], [gpu["node"] for gpu in result["gpus"]]) == ([], ["n1", "n1"])
    assert (result["cost"]["gpu_hours"], result["cost"]["unmeasured_usd"]) == (2, 0)


def test_a_scraped_workload_keeps_its_gpus_and_localhost_is_no_nodes_name(ask):
    result = analyze(*ask("annotated"))
    assert hours_by_workload(result) == {"ml/train-1": 2}
    assert [gpu["node"] for gpu in result["gpus"]] == ["n1", "n2"]


def test_failed_scrapes_are_blamed_on_the_node_that_last_answered_there(ask):
    assert [each["nodes"] for each in analyze(*ask("reused"))["incidents"]] == [["n1"]]
    assert "never got an answer from n3:9400," in run("analyze", *ask("reused")).stderr


def test_the_gauge_tells_of_an_xid_once_and_a_kernel_log_does_not_double_it(ask, write):
    line = "2026-03-02T09:29:50+00:00 n1 kernel: NVRM: Xid (PCI:0000:11:00): 48, pid=7, name=python, DBE\n"
    for logs, process in [([], None), ([write(line, "kernel.log")], "python")]:
        result = analyze(*ask("xids"), *logs)
        assert [(each["code"], each["count"], each["process"]) for each in result["xids"]] == [
            (48, 1, process)
        ]
        assert alerts(result) == [("xid", [1])]


def test_a_long_period_is_read_whole_in_stretches_under_the_point_limit(gate):
    result = analyze(*gate.flags, *period(LONG_MINUTES), "--match", "cluster=long", "--tenant", "team-a")
    # Before Prometheus 3, a sample right on the edge between two steps is in both.
    assert result["samples"] - 2 * (30 + 90) in (1, 2)
    assert alerts(result) == [("idle_holding", [0])]
    assert {each["tenant"] for each in gate.asked} == {"team-a"}


def test_a_refusal_for_size_halves_the_stretch_and_a_busy_server_is_asked_again(gate, ask):
    too_many = b'{"status":"error","error":"query processing would load too many samples into memory"}'
    gate.script = {3: (422, too_many), 6: (503, b"restarting"), 7: (429, b"")}
    assert analyze(*gate.flags, *period(), "--match", "cluster=slow") == analyze(*ask("slow"))
    steps = {(float(each["end"]) - float(each["start"])) / 30 + 1 for each in gate.asked if "step" in each}
    assert steps == {121, 60}


def test_an_answer_past_the_limit_is_refused_with_the_way_out(ask, monkeypatch):
    monkeypatch.setattr(prometheus_api, "MAX_ANSWER_BYTES", 1000)
    assert "choose fewer nodes with --match" in refusal("analyze", *ask("slow"))


def test_too_many_samples_are_refused_after_the_first_stretch(gate, monkeypatch):
    monkeypatch.setattr(reader, "MAX_ROWS", 10_000)
    line = refusal("analyze", *gate.flags, *period(LONG_MINUTES), "--match", "cluster=long")
    assert "limit of 10,000 samples" in line
    assert len({each["start"] for each in gate.asked}) == 1


def test_credentials_in_the_url_and_the_address_of_the_open_page_work(url):
    address = url.replace("//", f"//{USER}:s3cr%3At%20pass@") + "/graph?g0.expr=up"
    done = run(
        "analyze", "--prometheus", address, *period(), "--match", "cluster=slow", "--html", "page.html"
    )
    assert done.returncode == 0
    assert "s3cr" not in done.stdout + done.stderr + Path("page.html").read_text()


def test_each_refusal_names_its_cause_and_no_secret(url, gate, ask, write):
    wrong = write("s3cr3t-wrong", "wrong")
    for flags, cause in [
        (["--prometheus", url], "pass --token-file FILE, or --user NAME and --password-file FILE"),
        (
            ["--prometheus", url, "--user", USER, "--password-file", wrong],
            "(HTTP 401); check the credentials",
        ),
        (["--prometheus", url, "--password-file", wrong], "--password-file needs --user"),
        (["--prometheus", url, "--token-file", "s3cr3t-itself"], "--token-file can't be read"),
        (["--prometheus", gate.url, "--token-file", wrong], "pass --ca-file FILE"),
        (["--prometheus", f"http://a:s3cr3t@127.0.0.1:{free_ports(1)[0]}"], "can't reach Prometheus at 127"),
        (["--prometheus", "ftp://s3cr3t@127.0.0.1"], "must be an http:// or https:// URL"),
        ([*gate.flags[2:], "--prometheus", f"{gate.url}/wrong"], "all that comes before /api/v1"),
        (ask(""), "choose one, as in --match cluster=annotated"),
        (ask("none"), "no dcgm-exporter series that --match allows"),
        ([*ask("slow")[:6], "--since", "1h"], "no dcgm-exporter series in that period"),
        ([*ask("slow"), "--match", "Hostname=~("], "says: "),
        ([*ask("slow"), "--match", "exported_pod=x"], "can't choose by exported_pod"),
        ([*ask("slow"), "--step", "0"], "--step must be from 1 to 300"),
        ([*ask("slow"), write(slow_job().csv())], "only kernel logs can go with --prometheus"),
        (["--prometheus", url, "--since", "500d"], "limit of 400 days"),
        ([write(slow_job().csv()), "--since", "7d"], "--since goes with --prometheus"),
    ]:
        line = refusal("analyze", *flags)
        assert cause in line
        assert "s3cr" not in line
