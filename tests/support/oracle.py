"""Judges a channel's messages against a model world's truth. It knows the rules, and none of the code.

1. Every hardware or driver fault is named in time, with its node, its GPU and its own remedy.
2. Warpvane resolves no alert while a fault that it named is still there, or while the GPU of a critical one
   can't be read, unless another open alert names that fault.
"""

import math
from typing import NamedTuple

from tests.support.messages import open_alerts, stronger_remedies
from tests.support.telemetry import FINE_S
from tests.support.world import Fault

# From detection. A warning may wait `fleet_wide_within_s` for other nodes, and then for a storm's summary.
_ALLOWED_S = {"critical": 30, "warning": 900}
# What a silence or a cordon had kept quiet may wait for the next five-minute refresh.
_ALLOWED_AFTER_EXCUSE_S = 330
# A minute's back-off, and a summary's wait.
_RECOVERY_S = 120
_SAME_TROUBLE_WITHIN_S = 3600
# An alert's end and the message that takes its fault over needn't go out in that order.
_HANDOVER_S = 30


class Violation(NamedTuple):
    # `never named`, `named late` or `resolved while faulty`.
    sort: str
    fault: Fault
    time_s: float
    detail: str


def clock(time_s):
    day, rest = divmod(int(time_s), 86_400)
    return f"d{day} {rest // 3600:02}:{rest // 60 % 60:02}:{rest % 60:02}"


class Oracle:
    def __init__(self, world, messages):
        self._world, self._messages = world, messages
        # By fault, the id of each alert that stands for it, and since when.
        self._alerts = {}
        # By fault, when it had to be named.
        self.due_s = {}
        self.violations = []
        for fault in world.faults:
            if fault.kind.severity:
                self._check_named(fault)
        for fault in self._alerts:
            self._check_not_resolved(fault)
        self.violations.sort(key=lambda each: each.time_s)

    def _periods(self, what, *subjects):
        return [each for each in self._world.periods if each.what == what and each.subject in subjects]

    def _shown_for_hold_s(self, fault, from_s):
        """The latest moment of detection: one window after unbroken samples have filled its hold."""
        cold, first_s, last_s = self._periods("cold start", "worker"), None, -math.inf
        for time_s in fault.shown_s:
            if time_s < from_s or any(each.start_s - FINE_S <= time_s <= each.end_s for each in cold):
                continue
            first_s, last_s = first_s if time_s - last_s <= FINE_S else time_s, time_s
            if time_s - first_s >= fault.kind.hold_s:
                return time_s + FINE_S
        return math.inf

    def _detected_s(self, fault):
        if fault.kind.xid:
            return math.inf if fault.logged_s is None else fault.logged_s
        return self._shown_for_hold_s(fault, fault.start_s)

    def _excuses(self, fault):
        """The times in which its node is out of service, or a silence matches the fault itself."""
        reboots = self._periods("reboot", fault.node)
        return [
            *self._periods("cordon", fault.node),
            # After a reboot, only samples can show that an Xid's fault is still there.
            *(each for each in reboots if not fault.kind.xid or fault.start_s <= each.start_s),
            *self._periods("silence of node", fault.node),
            *self._periods("silence of kind", *fault.kind.detectors),
        ]

    def _past_outages_s(self, from_s, allowed_s):
        due_s = from_s + allowed_s
        for each in self._periods("outage", "worker", "notify", "webhook"):
            if each.start_s <= due_s and each.end_s + _RECOVERY_S > from_s and each.end_s > each.start_s:
                due_s = max(due_s, each.end_s + max(_RECOVERY_S, allowed_s))
        return due_s

    def _find_due_s(self, fault):
        """Infinite for a fault that was too brief to detect, or was gone before its excuse was."""
        from_s, allowed_s = self._detected_s(fault), _ALLOWED_S[fault.kind.severity]
        excuses, was_excused = self._excuses(fault), False
        while from_s < math.inf:
            due_s = self._past_outages_s(from_s, allowed_s)
            # The hold above is an upper bound, so detection may have come a little sooner.
            since_s = from_s if fault.kind.xid else from_s - 3 * FINE_S
            if not (
                ends_s := [each.end_s for each in excuses if each.start_s <= due_s and each.end_s > since_s]
            ):
                break
            excuses = [each for each in excuses if each.end_s > max(ends_s)]
            from_s, was_excused = self._shown_for_hold_s(fault, max(ends_s)), True
            allowed_s = max(allowed_s, _ALLOWED_AFTER_EXCUSE_S)
        else:
            return math.inf
        forgotten = (fault.kind.needs_history or (fault.unlisted and was_excused)) and any(
            each.end_s >= fault.start_s and each.start_s <= from_s
            for each in self._periods("cold start", "worker")
        )
        return math.inf if forgotten or (was_excused and fault.end_s <= due_s) else due_s

    def _naming(self, fault):
        """Where the same GPU needs a stronger remedy anyway, that one will do."""
        remedies = [
            each.kind.remedy
            for each in self._on_same_gpu(fault)
            if each.kind.severity
            and each.start_s <= fault.end_s
            and each.end_s >= fault.start_s
            and each.kind.remedy in stronger_remedies(fault.kind.remedy)
        ]
        return [
            each
            for each in self._messages
            if each.is_news and each.received_s >= fault.start_s and each.names(fault, remedies)
        ]

    def _on_same_gpu(self, fault):
        return [
            each
            for each in self._world.faults
            if each is not fault and (each.node, each.gpu) == (fault.node, fault.gpu)
        ]

    def _open_at(self, time_s):
        return open_alerts(each for each in self._messages if each.received_s <= time_s)

    def _is_same_trouble(self, earlier, fault):
        """It came back before it counted as recovered, or soon after and in the same boot."""
        recovered_s = earlier.end_s + earlier.kind.clear_s
        reboots = self._periods("reboot", fault.node)
        if any(earlier.start_s <= each.start_s <= fault.start_s for each in reboots):
            return bool(earlier.kind.clear_s) and fault.start_s < recovered_s
        return fault.start_s - recovered_s <= _SAME_TROUBLE_WITHIN_S

    def _still_open_from_before(self, fault, time_s):
        """The alerts that told of the same trouble when it last came, and haven't ended."""
        ids = {
            id
            for earlier in self._on_same_gpu(fault)
            if earlier.kind is fault.kind
            and earlier in self._alerts
            and self._is_same_trouble(earlier, fault)
            for id, since_s in self._alerts[earlier].items()
            if since_s <= time_s
        }
        return ids and ids & self._open_at(time_s).keys()

    def _check_named(self, fault):
        naming, due_s = self._naming(fault), self._find_due_s(fault)
        # Until it is detected, an alert that lists it is still about the time before.
        detected_s = min(self._detected_s(fault), fault.end_s)
        known = self._still_open_from_before(fault, detected_s)
        alerts = {each.id: each.received_s for each in reversed(naming)}
        self._alerts[fault] = alerts | dict.fromkeys(known, detected_s)
        if due_s > self._world.now_s:
            return
        self.due_s[fault] = due_s
        if known or (naming and naming[0].received_s <= due_s):
            return
        detail = f"{fault.kind.severity}, began {clock(fault.start_s)}, due {clock(due_s)}"
        if naming:
            detail += f", named {clock(naming[0].received_s)}"
        self.violations.append(Violation("named late" if naming else "never named", fault, due_s, detail))

    def _check_not_resolved(self, fault):
        alerts = self._alerts[fault]
        since_s = fault.start_s if fault.kind.xid else min(self._detected_s(fault), fault.end_s)
        bound = dict(alerts)
        for other in self._on_same_gpu(fault) if fault.kind.effect == "unreadable" else ():
            if other.kind.severity == "critical" and other.end_s > since_s + FINE_S:
                bound = self._alerts[other] | bound
        by_hand = [each for what in ("resolved", "false_positive") for each in self._periods(what, *bound)]
        for message in self._messages:
            if not (
                message.data["resolved_at"]
                and bound.get(message.id, math.inf) <= message.received_s
                and since_s < message.changed_s < fault.end_s
            ):
                continue
            later_s = self._past_outages_s(message.received_s, _HANDOVER_S)
            if fault.end_s <= later_s or later_s > self._world.now_s:
                continue
            # A person who closes one of its alerts has taken the fault on.
            if any(fault.start_s <= each.start_s <= later_s for each in by_hand):
                continue
            still_open = {*self._open_at(message.received_s), *self._open_at(later_s)}
            if not any(id in still_open and named_s <= later_s for id, named_s in alerts.items()):
                detail = f"{message.id[:6]} ended as {message.data.get('resolution', 'part of a summary')}"
                self.violations.append(Violation("resolved while faulty", fault, message.received_s, detail))
                return

    def timeline(self, violation, before_s=6 * 3600, after_s=1800):
        """What happened to the fault's node and what the channel heard of it, in order."""
        node, start_s = violation.fault.node, violation.fault.start_s
        lines = [(each.time_s, each.text) for each in self._world.notes if each.node in (node, "")]
        lines += [(each.received_s, f"<< {each}") for each in self._messages if each.mentions(node)]
        lines.append((violation.time_s, f"!! {violation.sort}: {violation.fault} ({violation.detail})"))
        return "\n".join(
            f"  {clock(time_s)} {text}"
            for time_s, text in sorted(lines, key=lambda line: line[0])
            if start_s - before_s <= time_s <= violation.time_s + after_s
        )

    def report(self, timelines=3):
        lines = [f"{each.sort}: {each.fault} ({each.detail})" for each in self.violations[:20]]
        lines.insert(0, f"{len(self.violations)} violations, of {len(self.due_s)} faults that were owed")
        for each in self.violations[:timelines]:
            lines += ["", f"{each.fault.node}, for {each.sort}: {each.fault}", self.timeline(each)]
        return "\n".join(lines)


def assert_heard(system, *faults):
    """Each of these was owed to the platform by now, and no rule was broken for any fault."""
    oracle = Oracle(system.world, system.platform)
    assert not oracle.violations, oracle.report(timelines=1)
    assert [str(each) for each in faults if each not in oracle.due_s] == [], (
        "the test ends too soon for these"
    )
