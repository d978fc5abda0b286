"""The law that a vendor-neutral detector takes its tools from the table of vendors."""

import re

import pytest

from detectors.registry import BY_KIND, KINDS
from detectors.rules.settings import Rule
from schemas import gpu_models
from schemas.cluster import ClusterNode, Problem
from schemas.events import Status
from schemas.vendors import NVIDIA, VENDORS, Commands, GpuModel, Vendor
from sinks.alerts.channels.next_step import next_step
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.fleet.node_status import advertised_gpus
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.every_trouble import SETTINGS, every_trouble, rewritten, with_sharers
from tests.support.scenarios import H100, Scenario, records

MODEL = "Acme Z9"
ACME = Vendor(
    name="Acme",
    model_pattern="ACME",
    resource="acme.example/gpu",
    library="libacme",
    exporter="acme-exporter",
    gpu_option="--card",
    commands=Commands(*(f"acme {purpose}{{gpus}}" for purpose in Commands._fields)),
    safe_pattern=r"acme read_\w+({gpus})?",
    models={"Z9": GpuModel(power_limit_w=700, temperature_limit_c=87)},
)
# These read NVIDIA's own log lines and health codes.
NVIDIA_ONLY = {"xid", "logged_fault", "fabric_errors"}
NVIDIA_TOOLS = re.compile("nvidia-smi|nvidia-bug|dcgm|NVIDIA|NVML|NVRM")


@pytest.fixture(scope="module", autouse=True)
def acme_in_the_table():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(VENDORS, ACME.name, ACME)
        yield


def incidents_in(scenarios, model=MODEL, settings=SETTINGS):
    for each in scenarios:
        each.model = model
    return MemoryRun("test", settings).run(rewritten(records(*scenarios), with_sharers)).incidents()


def advice(incident):
    own = incident.own or incident
    return " ".join([own.summary, own.action, incident.first_command])


def first_step(incident):
    return next_step(Prices(PriceSettings()).apply(incident)).command


def test_every_vendor_neutral_incident_names_the_tools_of_its_gpus_vendor():
    def key(incident):
        return incident.kind, incident.nodes, incident.opened_at

    nvidia = {key(each): advice(each) for each in incidents_in(every_trouble(), H100)}
    neutral = [each for each in incidents_in(every_trouble()) if each.kind not in NVIDIA_ONLY]
    assert {each.kind for each in neutral} == set(KINDS) - NVIDIA_ONLY
    for each in neutral:
        assert not NVIDIA_TOOLS.search(advice(each)), each.kind
        assert advice(each).count("acme ") == len(NVIDIA_TOOLS.findall(nvidia[key(each)])), each.kind
        assert "{" not in each.action + first_step(each), each.kind
    with_commands = {each.kind for each in neutral if "acme " in advice(each)}
    assert with_commands >= {"overheating", "throttling", "memory_errors", "link_errors", "repeat_offender"}


@pytest.mark.parametrize("kind", sorted(set(KINDS) - NVIDIA_ONLY))
def test_no_first_command_is_nvidias(kind):
    assert not NVIDIA_TOOLS.search(ACME.fill(BY_KIND[kind].first_command))


def test_each_node_of_a_mixed_fleet_gets_its_own_vendors_commands():
    fleet = []
    for node, model in {"acme": MODEL, "unknown": "Unheard Of 9000"}.items():
        scenario = Scenario(20, node=node).held_by(f"{node}-1").set(remap_pending=0)
        scenario.model = model
        fleet.append(scenario.set(5 if node == "acme" else 18, gpus=[1, 2], remap_pending=1))
    found = MemoryRun("test", DetectionSettings()).run(records(*fleet)).incidents()
    assert {each.nodes: (each.action, first_step(each)) for each in found} == {
        ("acme",): (
            "Let the work finish, then reset the GPU (`acme reset_gpu --card 1,2`).",
            "acme read_memory_errors --card 1,2",
        ),
        ("unknown",): (
            "Let the work finish, then reset the GPU (`nvidia-smi -r -i 1,2`).",
            "nvidia-smi -i 1,2 -q -d ECC,ROW_REMAPPER",
        ),
    }


def test_a_safe_command_in_the_advice_is_the_first_step():
    (hot,) = incidents_in([Scenario(20).set(5, gpus=[2], temperature_c=88)])
    assert first_step(hot) == "acme read_temperatures --card 2"


def test_a_silent_exporter_is_named_as_its_vendors():
    scenario = Scenario(20, every_s=30).without_row(10, 21, None)
    scenario.event(10, Status("n1", (Problem("exporter_unreachable", "refused"),)))
    (silent,) = incidents_in([scenario])
    assert silent.action == "Restart acme-exporter on the node, and read its log."


def test_its_models_and_its_resource_are_recognised():
    assert (gpu_models.power_limit_w(MODEL), gpu_models.temperature_limit_c(MODEL)) == (700, 87)
    for resource in (ACME.resource, NVIDIA.resource):
        assert advertised_gpus(ClusterNode(name="n1", state="ready", advertised={resource: 3})) == 3


def test_braces_in_a_users_text_stay_text():
    rule = Rule(name="warm", when="temperature_c > 80", action="Mind {reset_gpu}, {gpus} and {.")
    scenario = Scenario(20).held_by("{diagnose}{-1").set(5, gpus=[2], temperature_c=88)
    found = {each.kind: each for each in incidents_in([scenario], settings=DetectionSettings(rules=(rule,)))}
    assert found["rule"].action == rule.action
    assert "under ml/{diagnose}{" in found["rule"].summary
    assert "`acme read_temperatures --card 2`" in found["overheating"].action
