"""Pairs alerts with faults, one to one."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

from schemas.clock import MINUTE_MS, to_ms
from schemas.incidents import Incident
from warpvane.simulator.truth import Fault, GpuName, Truth, Undecidable

# An alert may still be about a fault that ended this long ago.
GRACE_MS = 5 * MINUTE_MS
# This kind is `info` by design, so it counts from when it opens.
QUIET_KIND = "underutilized"


class Alert(Struct, frozen=True):
    kind: str
    at_ms: int
    workload: str = ""
    nodes: tuple[str, ...] = ()
    gpus: tuple[GpuName, ...] = ()
    summary: str = ""
    pages: bool = True


class Found(Struct):
    """A fault, and its alert if it had one."""

    fault: Fault
    alert: Alert | None = None

    @property
    def delay_min(self) -> float | None:
        return (self.alert.at_ms - self.fault.onset_ms) / MINUTE_MS if self.alert else None

    @property
    def right_culprit(self) -> bool | None:
        """The alert must blame all of the culprits and nothing else. None where there is nothing to check."""
        if self.alert and self.fault.culprit_gpus:
            return set(self.alert.gpus) == set(self.fault.culprit_gpus)
        if self.alert and self.fault.culprit_nodes:
            return set(self.fault.culprit_nodes) in (
                set(self.alert.nodes),
                {node for node, _ in self.alert.gpus},
            )
        return None


class FalseAlert(Struct):
    alert: Alert
    why: Literal["duplicate", "wrong kind", "healthy"]
    during: Fault | None = None


class Outcome(Struct):
    found: list[Found] = []
    false: list[FalseAlert] = []
    undecidable: list[Alert] = []


def as_alert(incident: Incident) -> Alert:
    """One that never alerted has `pages` off. One that alerted and became a symptom later did page."""
    return Alert(
        incident.kind,
        to_ms(
            incident.opened_at if incident.kind == QUIET_KIND else incident.alerted_at or incident.opened_at
        ),
        incident.workload or "",
        incident.nodes,
        tuple((gpu.node, gpu.index) for gpu in incident.gpus if gpu.index is not None),
        f"[{incident.severity}{', a symptom' if incident.caused_by else ''}] {incident.summary}",
        incident.alerted_at is not None,
    )


def alerts_of(incidents: Iterable[Incident]) -> list[Alert]:
    return [
        as_alert(each)
        for each in incidents
        if each.alerted_at or (each.kind == QUIET_KIND and not each.caused_by)
    ]


def concerns(alert: Alert, fault: Fault) -> bool:
    if not fault.onset_ms <= alert.at_ms <= fault.end_ms + GRACE_MS:
        return False
    if alert.workload and alert.workload == fault.workload:
        return True
    if alert.gpus:
        return not set(alert.gpus).isdisjoint(fault.gpus)
    return not (alert.workload and fault.workload) and not set(alert.nodes).isdisjoint(fault.nodes)


def _covers(undecidable: Undecidable, alert: Alert) -> bool:
    if undecidable.kind != alert.kind or not undecidable.from_ms <= alert.at_ms <= undecidable.until_ms:
        return False
    if alert.kind == QUIET_KIND and alert.pages:
        return False
    if alert.workload:
        return alert.workload == undecidable.workload
    return not set(alert.gpus).isdisjoint(undecidable.gpus)


def match(alerts: Iterable[Alert], truth: Truth) -> Outcome:
    outcome = Outcome([Found(fault) for fault in truth.faults])
    for alert in sorted(alerts, key=lambda alert: alert.at_ms):
        near = [each for each in outcome.found if concerns(alert, each.fault)]
        fitting = [each for each in near if alert.kind in each.fault.accepted]
        if first := next((each for each in fitting if each.alert is None), None):
            first.alert = alert
        elif fitting:
            outcome.false.append(FalseAlert(alert, "duplicate", fitting[0].fault))
        elif any(_covers(each, alert) for each in truth.undecidable):
            outcome.undecidable.append(alert)
        elif near:
            outcome.false.append(FalseAlert(alert, "wrong kind", near[0].fault))
        else:
            outcome.false.append(FalseAlert(alert, "healthy"))
    return outcome
