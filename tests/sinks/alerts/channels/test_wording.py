"""Every kind of alert, as a channel's readers and a job's owner get it."""

import json
import re
from decimal import Decimal
from typing import get_args

import pytest
from msgspec.structs import asdict, replace

from schemas.incidents import NO_ACTION, PricedIncident, Resolution
from sinks.alerts.channels.base import Notice
from sinks.alerts.channels.next_step import next_step, own_command
from sinks.alerts.channels.slack_blocks import follow_up, messages
from sinks.alerts.summaries import summary_event
from sinks.incidents.links import linked
from sinks.incidents.rows import as_event
from sinks.settings import NotifySettings
from tests.support.every_trouble import SETTINGS, every_trouble
from tests.support.scenarios import judge

OWNED = {"user": "ada", "pods": ("train-0",), "pod_count": 2000}
PRICE = {"wasted_usd": Decimal(3), "usd_per_hour": Decimal(2), "unpriced": False}


@pytest.fixture(scope="module")
def incidents():
    found = judge(*every_trouble(), settings=SETTINGS).incidents()
    open_again = {"resolved_at": None, "resolution": None}
    return [PricedIncident(**asdict(each) | OWNED | PRICE | open_again) for each in found]


def notice(incident, reason="alert", **more):
    return Notice(reason, *linked(as_event("changed", incident, incident.updated_at), docsurl="d"), **more)


def test_an_alert_leads_with_what_broke_where_and_what_to_do(incidents):
    for incident in incidents:
        (message,) = messages(notice(incident))
        title, text = message["blocks"][0]["text"]["text"], json.dumps(message)
        assert any(name and name in title for name in (incident.job, *incident.nodes)) or not incident.job
        assert text.index("What to do") < text.index("Cluster: ")
        assert "Pods: train-0 and 1,999 more" in text
        assert "Owner: ada" in text
        assert "the owner" not in text


def test_an_owner_is_told_to_do_nothing_that_needs_a_node(incidents):
    for incident in incidents:
        (message,) = messages(notice(incident, to_owner=True))
        advice = json.dumps(message["blocks"][2:])
        assert ": Your " in message["blocks"][0]["text"]["text"]
        assert not re.search(r"(?i)nvidia-|dcgmi|sudo|ssh|warpvane |cordon|drain|reboot|reset|owner", advice)


@pytest.mark.parametrize(
    "names", [{"pods": ("--all",)}, {"namespace": "a b"}, {"pods": (), "slurm_job": "1;x"}]
)
def test_a_name_that_is_no_pods_or_jobs_gets_into_no_command(incidents, names):
    assert own_command(incidents[0]) is not None
    assert own_command(replace(incidents[0], **names)) is None


@pytest.mark.parametrize("resolution", get_args(Resolution))
def test_only_a_recovery_reads_as_one(incidents, resolution):
    ended = replace(incidents[0], resolved_at=incidents[0].updated_at, resolution=resolution)
    summary = summary_event("resolved", "group", "k", [ended], NotifySettings(), ended.updated_at)
    own = [notice(ended, "resolved", to_owner=to_owner) for to_owner in (False, True)]
    for each in (*own, Notice("resolved", summary, b"")):
        for message in (*messages(each), *follow_up(each)):
            says_well = re.search("\N{WHITE HEAVY CHECK MARK}|Recovered|Resolved", message["text"])
            assert bool(says_well) == (resolution in ("recovered", "rebooted", "replaced"))


def test_a_cordon_is_announced_as_one(incidents):
    about = {"kind": "cordon", "workload": None, "nodes": ("gpu-7",), "summary": "Cordoned node gpu-7."}
    done = replace(
        incidents[0], **about, action=NO_ACTION, resolved_at=incidents[0].updated_at, resolution="cordoned"
    )
    assert messages(notice(done, "resolved"))[0]["text"][2:] == "Cordoned: gpu-7 (test). Cordoned node gpu-7."


@pytest.mark.parametrize(
    ("kind", "cluster", "title"),
    [("channel_failing", "(all)", "alerts not delivered"), ("cluster_quiet", "a", "no data arriving in a")],
)
def test_warpvanes_own_trouble_has_a_plain_title(incidents, kind, cluster, title):
    own = replace(incidents[0], kind=kind, cluster=cluster, workload=None, namespace=None, nodes=())
    (message,) = messages(notice(own))
    assert message["blocks"][0]["text"]["text"].endswith(f": {title}")
    assert "(all)" not in json.dumps(message)


def test_a_team_that_is_warned_of_an_eviction_gets_a_command_that_it_can_run(incidents):
    warned = replace(incidents[0], kind="reclaim", blame="application")
    assert next_step(warned).command == "kubectl describe pod -n ml train-0"


def test_an_owner_is_not_cleared_of_a_fault_whose_cause_is_unknown(incidents):
    silent = next(each for each in incidents if each.kind == "node_silent")
    assert "probably not at fault" in messages(notice(silent, to_owner=True))[0]["text"]
