"""Simulated MI300X nodes, from the detectors to the dashboard."""

import re
from contextlib import closing

import pytest
from playwright.sync_api import expect

from benchmarks.scorecard.matching import alerts_of, match
from collectors.cluster.nodes import read_node
from detectors.scheduling.fit import unit_name
from schemas.events import Slice
from sinks.alerts.channels.next_step import next_step
from sinks.database.connection import Database
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.fleet.node_status import advertised_gpus
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.amd import MI300X, NVIDIA_WORDS
from tests.support.dashboard_fleet import gpu_id, node_events, play, serving, steadily
from warpvane.simulator.faults.catalog import AMD_VARIANTS
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.spec import FleetSpec


@pytest.mark.parametrize("scenarios", [(), [each.scenario for each in AMD_VARIANTS]], ids=["any", "amdgpu's"])
def test_each_fault_is_one_alert_that_names_its_culprit_its_price_and_only_amds_tools(scenarios):
    size = {"gpus": 32, "hours": 2} if scenarios else {"gpus": 200, "hours": 3}
    fleet = Simulation(FleetSpec(**size, faults=24, interval_s=30, vendor="amd"), scenarios)
    incidents = MemoryRun("test", DetectionSettings()).run(fleet.records()).incidents()
    outcome = match(alerts_of(incidents), fleet.truth)
    assert len(outcome.found) >= (len(scenarios) or 15)
    assert [each.fault for each in outcome.found if not each.alert or each.right_culprit is False] == []
    assert outcome.false == []
    priced = list(map(Prices(PriceSettings()).apply, incidents))
    for each in priced:
        step = next_step(each)
        assert not re.search(
            NVIDIA_WORDS, f"{each.summary} {each.action} {each.reference} {step and step.command}"
        )
    assert any(each.wasted_usd for each in priced)


@pytest.mark.parametrize(
    ("resource", "count", "mode", "unit", "whole_gpus"),
    [
        ("amd.com/gpu", 8, "spx_nps1", "GPU", 8),
        ("amd.com/spx_nps1", 8, "", "GPU", 8),
        ("amd.com/gpu", 64, "cpx_nps4", "partition", float("inf")),
        ("amd.com/cpx_nps4", 64, "", "cpx_nps4 partition", float("inf")),
    ],
)
def test_kubernetes_offers_gpus_or_partitions(resource, count, mode, unit, whole_gpus):
    labels = {"amd.com/gpu.product-name": "AMD_Instinct_MI300X_OAM", "amd.com/compute-memory-partition": mode}
    offered = {resource: str(count), "amd.com/nic": "8"}
    node = read_node({"metadata": {"name": "n1", "labels": labels}, "status": {"allocatable": offered}})
    assert node.advertised == {resource: count}
    assert (unit_name(node, resource), advertised_gpus(node)) == (unit, whole_gpus)


def test_a_gpus_page_and_its_record_name_nothing_of_nvidias(migrated_file, tmp_path, browser):
    (path := tmp_path / "amd.db").write_bytes(migrated_file.read_bytes())
    slices = tuple(
        Slice(gpu_id("n1", 0), n, 0.125, "cpx", metrics={"engine_activity_pct": 0}) for n in range(8)
    )
    with closing(Database(f"sqlite:///{path}")) as database:
        play(database, "prod", steadily([], [node_events("n1", MI300X, [(0, None)], [], slices=slices)]))
    with serving(f"sqlite:///{path}") as served, browser.new_page() as page:
        card = {"cluster": "prod", "node": "n1", "id": gpu_id("n1", 0)}
        record = served.get("/api/v1/gpu/report", params=card).text
        page.goto(f"{served.base_url}/gpus")
        expect(page.locator("main")).to_contain_text("0 of 8 partitions")
        page.goto(f"{served.base_url}/gpu?in=prod&node=n1&id={card['id']}")
        expect(page.locator("main")).to_contain_text("No incident has blamed this card.")
        assert "rocm_techsupport.sh" in record
        assert not re.search(NVIDIA_WORDS, record + page.locator("main").inner_text())
