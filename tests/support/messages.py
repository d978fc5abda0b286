"""Reads what a webhook got, as its owner would: from the JSON alone."""

import re
from datetime import datetime
from typing import NamedTuple

from tests.support.fault_kinds import REMEDIES
from tests.support.scenarios import pci
from tests.support.telemetry import EPOCH_MS

_GPUS_IN_TEXT = re.compile(r"GPUs? ((?:[\w:.]+(?:, | and ))*[\w:.]+) on ([\w-]+)")


def seconds_of(text):
    return datetime.fromisoformat(text).timestamp() - EPOCH_MS / 1000


class Message(NamedTuple):
    """One incident in one request. A summary gives one of these for each of its briefs."""

    received_s: float
    # `alert`, `update`, `summary`, `reminder`, `acknowledged` or `resolved`.
    reason: str
    # When Warpvane made the change that it tells of.
    changed_s: float
    data: dict

    @property
    def id(self):
        return self.data["id"]

    @property
    def is_news(self):
        return self.reason in ("alert", "update", "summary")

    def names(self, fault, remedies=()):
        """With its node, its GPU, its cause, and its remedy or one of `remedies`."""
        return any(
            _is_about(part, fault)
            and re.search(fault.kind.cause, f"{part.get('cause')} {part.get('summary')}")
            and re.search("|".join((fault.kind.remedy, *remedies)), part["action"])
            # What ended before this fault began is an earlier one.
            and not (part.get("resolved_at") and seconds_of(part["resolved_at"]) < fault.start_s)
            for part in (self.data, *self.data.get("faults", ()))
        )

    def mentions(self, node):
        parts = (self.data, *self.data.get("faults", ()))
        return any(node in _nodes(part) for part in parts)

    def __str__(self):
        data = self.data
        how = f" ({data['resolution']})" if data.get("resolution") else ""
        text = f"{self.reason}{how} {self.id[:6]} {data['severity']} {data['kind']}: {data['summary']}"
        if not self.is_news:
            return text[:140]
        faults = (
            f"\n{'':14}- {each['node']} {[gpu['index'] for gpu in each['gpus']]} {each['cause']}"
            f"{' (over)' * bool(each['resolved_at'])}: {each['action'][:50]}"
            for each in data.get("faults", ())[:12]
        )
        return f"{text} -> {data['action'][:60]}{''.join(faults)}"


def stronger_remedies(remedy):
    return REMEDIES[REMEDIES.index(remedy) + 1 :] if remedy in REMEDIES else ()


def _nodes(part):
    if "node" in part:
        return [part["node"]]
    return part["nodes"] if "nodes" in part else re.findall(r"[\w-]+", part["summary"])


def _is_about(part, fault):
    if fault.node not in _nodes(part):
        return False
    if fault.gpu is None:
        return True
    if "gpus" in part:
        return any(
            gpu["node"] == fault.node and (gpu["index"] == fault.gpu or gpu["pci"] == pci(fault.gpu))
            for gpu in part["gpus"]
        )
    labels = {str(fault.gpu), f"{pci(fault.gpu)}.0"}
    return any(
        node == fault.node and labels & set(re.split(", | and ", gpus))
        for gpus, node in _GPUS_IN_TEXT.findall(part["summary"])
    )


def _listed_faults(summary, brief):
    """The open faults that a summary lists for a brief's kind and nodes, shaped like an incident's."""
    return [
        {
            "node": place["node"],
            "gpus": [
                {"node": place["node"], "index": int(gpu) if gpu.isdigit() else None, "pci": gpu}
                for gpu in place["gpus"]
            ],
            "cause": group["cause"],
            "action": group["action"],
            "resolved_at": None,
        }
        for group in summary["faults"]
        if group["kind"] == brief["kind"] and not group["ended"]
        for place in group["places"]
        if place["node"] in _nodes(brief)
    ]


def read_event(received_s, event):
    data, stage, changed_s = event["data"], event["type"].rpartition(".")[2], seconds_of(event["time"])
    if "incident_ids" in data:
        reason = "summary" if stage == "opened" else stage
        return [
            Message(
                received_s,
                reason,
                seconds_of(each["resolved_at"] or event["time"]),
                each | {"faults": _listed_faults(data, each)},
            )
            for each in data["incidents"]
        ]
    if event.get("reminder"):
        reason = "reminder"
    elif stage != "resolved" and data["handling"] and data["handling"]["at"] == event["time"]:
        reason = "acknowledged"
    else:
        reason = {"opened": "alert", "changed": "update"}.get(stage, stage)
    return [Message(received_s, reason, changed_s, data)]


def open_alerts(messages):
    """The latest word on each alert that the channel has heard of, and has not heard the end of."""
    latest = {each.id: each for each in messages}
    return {id: each for id, each in latest.items() if not each.data["resolved_at"]}


def pages(messages):
    """The messages that open an alert. One that first alerts in a later revision has the type `changed`."""
    found, still_open = [], set()
    for each in messages:
        if each.is_news and each.id not in still_open:
            found.append(each)
            still_open.add(each.id)
        if each.data["resolved_at"]:
            still_open.discard(each.id)
    return found
