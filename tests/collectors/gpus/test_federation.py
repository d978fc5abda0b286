"""Pages that hold several hosts, from a real Prometheus's /federate and from other proxies."""

import asyncio
import time
from collections import Counter

import pytest

from collectors.gpus.dcgm import DcgmSource
from tests.support.commands import analyze
from tests.support.exporter_series import Series, gpu_labels, pod_labels, scraped, uuid
from tests.support.node import collecting, exporter
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.services import http_get

HOSTS = [f"gpu-{number}" for number in range(1, 7)]
# What each way of scraping makes of a host's labels.
WAYS = {
    "named": lambda host: {},
    "localhost": lambda host: {"Hostname": "localhost"},
    "one-name": lambda host: {"Hostname": "ubuntu"},
    "federated-twice": lambda host: {
        "Hostname": "localhost",
        "instance": "prometheus:9090",
        "exported_instance": f"{host}:9400",
    },
}


def load(host, gpus=8):
    # /federate leaves out a sample that is even a moment ahead.
    now_ms = (int(time.time()) - 1) * 1000
    labels = (gpu_labels(host, gpu) | pod_labels(f"train-{host}") for gpu in range(gpus))
    return [Series("DCGM_FI_DEV_GPU_UTIL", each, {now_ms: 90}) for each in labels]


@pytest.fixture(scope="module")
def federated():
    """Fetched at once, since /federate shows only the last five minutes."""
    series = [
        each._replace(labels=each.labels | relabel(host) | {"way": way})
        for way, relabel in WAYS.items()
        for host in HOSTS
        for each in scraped(load(host))
    ]
    with prometheus_with(series) as url:
        answers = {
            way: http_get(f"{url}/federate", params={"match[]": f'{{way="{way}"}}'}, auth=(USER, PASSWORD))
            for way in WAYS
        }
    return {way: answer.raise_for_status().text for way, answer in answers.items()}


def poll_pages(node, *pages):
    async def poll(server):
        source, found = DcgmSource(server.url, 60, node), []
        for server.page in pages:
            reading = await source.poll()
            found.append([each.info.id for each in reading.devices] or reading.problems[0].detail)
        await source.close()
        return found

    with exporter("") as server:
        return asyncio.run(poll(server))


def page(host, **labels):
    return "".join(f"{each._replace(labels=each.labels | labels).title} 90\n" for each in load(host, 2))


@pytest.mark.parametrize("way", WAYS)
def test_analyze_makes_a_node_of_each_host(federated, write, way):
    gpus = analyze(write(federated[way], "federate.prom"))["gpus"]
    assert list(Counter(gpu["node"] for gpu in gpus).values()) == [8] * 6
    assert len({(gpu["node"], gpu["uuid"][:12]) for gpu in gpus}) == 6


@pytest.mark.parametrize("way", WAYS)
def test_a_collector_takes_its_own_hosts_gpus_or_none(federated, way):
    assert poll_pages("gpu-2.example.com", federated[way]) == [[uuid("gpu-2", gpu) for gpu in range(8)]]
    (problem,) = poll_pages("gpu-9", federated[way])
    assert "none is called gpu-9; point collect.dcgm_url at this node's own" in problem


def test_collect_reports_only_its_own_gpus_and_the_pod_that_holds_them(federated, node):
    with exporter(federated["named"]) as server, collecting(node, "--dcgm-url", server.url):
        assert node.problems() == set()
    assert node.events("samples")[0]["gpus"] == [uuid("gpu-1", gpu) for gpu in range(8)]
    assert [each["workload"] for each in node.events("bindings")[0]["bindings"]] == ["train-gpu-1"]


def test_a_name_that_several_hosts_have_picks_none_of_them(federated):
    assert "several hosts that are called ubuntu" in poll_pages("ubuntu", federated["one-name"])[0]
    unlabelled = page("gpu-1", Hostname="localhost") + page("gpu-2", Hostname="localhost")
    assert "none is called gpu-1" in poll_pages("gpu-1", unlabelled)[0]


def test_a_federation_that_is_down_to_one_other_host_is_not_believed():
    assert "other hosts (gpu-2)" in poll_pages("gpu-1", page("gpu-2", instance="10.0.0.2:9400"))[0]


def test_a_service_that_turns_to_another_node_is_not_followed_but_a_new_exporter_pod_is():
    own = [uuid("gpu-1", gpu) for gpu in range(2)]
    first, other, again = poll_pages("gpu-1", page("gpu-1"), page("gpu-2"), page("gpu-1"))
    assert (first, "other hosts (gpu-2)" in other, again) == (own, True, own)
    pods = (page("gpu-1", Hostname=f"dcgm-exporter-{end}") for end in "xy")
    assert poll_pages("gpu-1", *pods) == [own, own]
