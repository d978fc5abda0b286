"""AMD's exporter in a real Prometheus, beside dcgm-exporter and a stranger that uses one of its names."""

import pytest

from collectors.prometheus.api import PrometheusApi
from collectors.prometheus.fleet import FleetReader
from collectors.settings import PrometheusSettings
from schemas.clock import to_datetime
from schemas.events import Samples, Status
from tests.support import amd
from tests.support.commands import alerts, analyze, refusal, run
from tests.support.exporter_series import Series, scraped, served, steady, target_labels
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.scenarios import Scenario, at_minute

PERIOD = ("--since", to_datetime(at_minute(0)).isoformat(), "--until", to_datetime(at_minute(30)).isoformat())


def stored(scenario, *options, down_from=30):
    """Prometheus stores no empty label, and moves aside those that the target has too."""
    target = target_labels(scenario.node) | {"job": "amd"}
    up = steady("up", target, 1, 30)
    up.values.update({at: 0 for at in up.values if at >= at_minute(down_from)})
    yield up
    for name, labels, values in amd.served(scenario.silent(down_from, 31), *options):
        moved = {f"exported_{key}" if key in target else key: value for key, value in labels.items() if value}
        yield Series(name, moved | target, values)


@pytest.fixture(scope="module")
def url():
    stranger = {"job": "other", "instance": "printer:80", "gpu_id": "0", "cluster": "office"}
    series = [
        *stored(amd.slowed("hot"), "spx", "amd_"),
        *stored(amd.slowed("down"), "cpx", down_from=10),
        *scraped(served(Scenario(30, 2, 30, node="nvidia"))),
        steady("gpu_power_usage", stranger, 9, 30),
        steady("up", {"job": "other", "instance": "scanner:80"}, 0, 30),
    ]
    with prometheus_with(series) as address:
        yield address.replace("//", f"//{USER}:{PASSWORD.replace(':', '%3A').replace(' ', '%20')}@")


def test_analyze_judges_both_vendors_and_a_down_target_is_a_silent_node(url):
    result = analyze("--prometheus", url, *PERIOD)
    assert sorted(gpus for _, gpus in alerts(result)) == [[], [2]]
    assert [gpu["node"] for gpu in result["gpus"]] == ["down"] * 4 + ["hot"] * 4 + ["nvidia"] * 2
    (silent,) = [each for each in result["incidents"] if each["kind"] == "node_silent"]
    assert (silent["nodes"], silent["action"].split()[1]) == (["down"], "device-metrics-exporter")
    assert {each["namespace"] for each in result["incidents"] if each["gpus"]} == {"ml"}
    assert "scanner" not in run("analyze", "--prometheus", url, *PERIOD).stderr


def test_the_fleets_reader_gives_the_same_step_by_step(url):
    settings = PrometheusSettings(url, ("job=amd",))
    with PrometheusApi(settings) as api:
        whole = FleetReader(api, settings, "home").read(at_minute(8), at_minute(12))["home"]
        reader = FleetReader(api, settings, "home")
        steps = [reader.read(at_minute(half / 2), at_minute(half / 2 + 0.5)) for half in range(16, 24)]
    stepped = [each for step in steps for each in step["home"]]
    samples = [[each for each in some if type(each.event) is Samples] for some in (whole, stepped)]
    assert samples[0] == samples[1] != []
    problems = {one.detail for each in stepped if type(each.event) is Status for one in each.event.problems}
    assert problems == {"Prometheus could not scrape device-metrics-exporter"}


def test_match_cannot_choose_by_slurms_job(url):
    assert "can't choose by job_id" in refusal("analyze", "--prometheus", url, "--match", "job_id=7")
