"""Every message names each fault with its node, GPU, cause and remedy, within its service's limits."""

import json
import re

import pytest

from schemas.incidents import Severity
from sinks.incidents.fault_groups import describe, group_faults
from tests.support import services
from tests.support.alerting import DOWN, channel
from tests.support.receivers import BOT_TOKEN, ROUTING_KEY

BRAKE = {"kind": "throttling", "cause": "power brake", "action": "Check the power supplies."}


def node_name(number):
    return f"gke-production-europe-west4-h100-pool-7f3a9c1e-{number:04}.c.example.internal"


def named_nodes(messages):
    return set(re.findall(r"gke-[\w.-]+internal", json.dumps(messages)))


@pytest.fixture
def everyone(fleet, webhook, slack, slack_api, pagerduty):
    fleet.configure(
        channel("bot", "slack_bot", slack_api.url, token=BOT_TOKEN, channel="#gpus"),
        channel("pager", "pagerduty", pagerduty.url, routing_key=ROUTING_KEY),
        webhook_url=webhook.url,
        slack_webhook_url=slack.url,
    )

    def messages():
        bot = [*slack_api.judge.messages.values(), *slack_api.judge.replies]
        return {"webhook": webhook.received, "slack": slack.received, "bot": bot, "pager": pagerduty.received}

    return messages


def test_a_cause_and_remedy_are_said_once(fleet):
    faults = [fleet.fault("n10", 1), fleet.fault("n9", 1), fleet.fault("n2", 0), fleet.fault("n2", 5)]
    faults.append(fleet.fault("n3", None, **BRAKE, severity=Severity.WARNING, workload="train"))
    assert [describe(each) for each in group_faults(("prod", each) for each in faults)] == [
        "Critical: Xid 79: GPUs 0 and 5 on n2; GPU 1 on n9 and n10. "
        "Drain NODE and reset the GPU (`nvidia-smi -r -i GPU`).",
        "Warning: throttling (power brake): n3, under train. Check the power supplies.",
    ]


def test_an_update_leads_with_its_new_fault(fleet, everyone):
    fleet.open_fault("a")
    fleet.tick()
    fleet.add_faults("a", fleet.fault("gpu-8", 5, link="same_fault", **BRAKE), occurrences=5)
    fleet.tick()
    for name, messages in everyone().items():
        text = json.dumps(messages[-1])
        assert "Check the power supplies." in text
        if name != "webhook":
            assert text.index("(power brake): GPU 5 on gpu-8") < text.index("A GPU has failed")
            assert "5 times since" in text
            assert "New. Critical: xid" not in text


def test_hundreds_of_nodes_are_all_named_and_a_retry_repeats_no_part(fleet, everyone, slack):
    members = [fleet.fault(node_name(number), number % 8, link="same_fault") for number in range(300)]
    answers = iter([None, DOWN])
    judge, slack.judge = slack.judge, lambda *request: next(answers, None) or judge(*request)
    fleet.open_fault("a", fleet.fault(), *members)
    fleet.settle()
    for name, messages in everyone().items():
        assert named_nodes(messages) == {each.node for each in members}, name
    assert (len(slack.received), len(slack.attempts)) == (3, 4)


def test_markup_in_a_fault_stays_text(fleet, everyone):
    name = "<!channel> & \N{FIRE}" * 300
    fleet.open_fault("a", fleet.fault(), fleet.fault(name, link="same_fault", workload=name, cause=name))
    fleet.tick()
    for messages in everyone()["slack"], everyone()["bot"]:
        assert "&lt;!channel&gt;" in json.dumps(messages)
        assert not re.search("<|&(?!amp;|lt;|gt;)", json.dumps(messages))


def test_a_storm_names_every_fault_and_holds_no_critical_one_for_long(fleet, everyone):
    for wave in (range(105), [105], [106]):
        for number in wave:
            fleet.open_fault(f"job{number}", fleet.fault(node_name(number)))
        fleet.tick()
        fleet.tick(16)
        for name, messages in everyone().items():
            assert len(named_nodes(messages)) == wave[-1] + 1, name


def test_a_critical_fault_hastens_the_summary_in_which_its_alert_waits(fleet, webhook):
    fleet.configure(webhook_url=webhook.url, storm_alerts=1)
    for names in ("ab", "cd"):
        fleet.open(*names, blame="application", severity=Severity.CRITICAL)
        fleet.settle()
    assert len(webhook.received) == 1
    fleet.add_faults("c", fleet.fault(node_name(1), link="symptom"))
    fleet.tick()
    fleet.tick(16)
    assert named_nodes(webhook.received) == {node_name(1)}


@pytest.mark.parametrize("names", ["a", "ab"])
def test_a_late_update_names_its_faults_even_if_they_have_ended(fleet, everyone, names):
    for name in names:
        fleet.open_fault(name)
    fleet.tick()
    for name in names:
        before = fleet.incidents[name].faults
        fleet.add_faults(name, fleet.fault(node_name(1), link="same_fault"))
        fleet.change(name, faults=before)
        fleet.add_faults(name, fleet.fault(node_name(2), link="same_fault"))
    fleet.skip(700)
    fleet.settle()
    for name, messages in everyone().items():
        assert named_nodes(messages) == {node_name(1), node_name(2)}, name


def test_a_critical_alert_goes_ahead_of_slacks_queue(fleet, slack):
    fleet.configure(slack_webhook_url=slack.url)
    fleet.open(*"abc")
    fleet.open_fault("d")
    fleet.tick()
    assert ["Critical" in each["text"] for each in slack.received] == [True, False, False, False]


def test_a_later_fault_notifies_through_a_real_alertmanager(fleet, webhook):
    def notified(*expected):
        def has_come():
            alerts = [each for body in webhook.received for each in body["alerts"]]
            states = {each["labels"]["node"]: each["status"] for each in alerts}
            return list(map(states.get, ("gpu-7", "gpu-8"))) == list(expected)

        services.wait_for(has_come, f"notifications of {expected}")

    with services.alertmanager(resolve_timeout_s=60, webhook_url=webhook.url) as server:
        fleet.configure(channel("am", "alertmanager", server.url))
        # A change moves our clock on, and Alertmanager keeps its own.
        fleet.skip(-30)
        id = fleet.open_fault("a")
        fleet.tick()
        notified("firing", None)
        fleet.add_faults("a", fleet.fault("gpu-8", 5, link="same_fault", **BRAKE))
        fleet.tick()
        notified("firing", "firing")
        (new,) = [each for each in webhook.received[-1]["alerts"] if each["labels"]["node"] == "gpu-8"]
        assert new["annotations"]["description"].endswith("GPU 5 on gpu-8. Check the power supplies.")
        fleet.change("a", faults=fleet.incidents["a"].faults[:1])
        fleet.tick()
        notified("firing", "resolved")
        fleet.resolve("a")
        fleet.command("incidents", "false-positive", id)
        fleet.tick()
        notified("resolved", "resolved")
        fleet.reopen("a")
        fleet.tick()
        notified("firing", "resolved")
