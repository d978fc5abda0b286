"""Makes a detector of each rule. Their incidents share one kind, with the rule's name as the cause."""

from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from detectors.arrays.columns import Floats
from detectors.arrays.state import Section, nest, to_section, unnest
from detectors.base import Detector
from detectors.baselines.table import Baselines
from detectors.cluster import Cluster, GpuSettings
from detectors.events import Event, Resumed, WindowClosed
from detectors.findings import Cleared, Explanation, Finding, Firing
from detectors.rules import wording
from detectors.rules.checks import checked_result
from detectors.rules.gpus import WindowGpus
from detectors.rules.interface import Result
from detectors.rules.settings import Rule
from detectors.rules.shared import SharedFigures
from detectors.verdicts import INFO, RESTARTS_WAIT, WARNING, Case, PendingPolicy, Verdicts, verdict_levels
from detectors.window import Window
from detectors.windowed import WindowDetector
from schemas.incidents import RULE_KIND, Incident, Severity
from schemas.text import digest

# Of a condition's figures, the first are charted and put in the sentence.
_MAX_SHOWN = 4
_FAILED = "failed"
# Before the name of each of a condition's columns, which the rule's detector keeps with its own.
_OWN = "own."


class Rules(Detector):
    """Declares the kind, and ends the incidents of rules that have been removed."""

    kind = RULE_KIND
    listens_to = (Resumed,)
    noun = "a rule being met"
    precedence = 300
    finds_hardware_faults = True
    # Nothing is known of what a user's condition does to the work.
    can_stop_a_run = False

    @classmethod
    def section(cls) -> str:
        """It has no table, since each rule has its own settings."""
        return ""

    @classmethod
    def group_key(cls, incident: Incident) -> Hashable | None:
        key = super().group_key(incident)
        return key and (key, incident.cause)

    @classmethod
    def lists_faults(cls, incident: Incident) -> bool:
        return incident.blame != "application"

    def observe(self, event: Event) -> Sequence[Finding]:
        removed = [each for each in self.cluster.incidents(self.kind).values() if self._is_removed(each)]
        return [Cleared(subject=each.subject, resolution="superseded") for each in removed]

    def has_lost_subject(self, incident: Incident) -> bool:
        # A failure has no node or run, and can come back for as long as its rule exists.
        subject = incident.subject.partition(":")[2]
        is_there = not subject or self.cluster.node(subject) or self.cluster.run_size(subject)
        return self._is_removed(incident) or not is_there

    def _is_removed(self, incident: Incident) -> bool:
        return not self.cluster.overrides.has_rule(incident.subject.partition(":")[0].split(".")[1])


class RuleDetector(WindowDetector):
    """`for_rule` makes a subclass for each rule."""

    kind = RULE_KIND
    info_can_be_raised = learns = True
    rule: ClassVar[Rule]

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._condition = self.rule.condition()
        self._chart_keys = {
            name: self._chart_key(name) for name in list(self._condition.figures)[:_MAX_SHOWN]
        }
        self._error: Exception | None = None

    def _chart_key(self, figure: str) -> str:
        """Rules share a chart, unless the figure comes from one's own code or baseline."""
        is_own = self.rule.detector or "baseline(" in figure
        return digest(figure, is_own and (self.rule.name, wording.reference(self.rule)))

    @classmethod
    def section(cls) -> str:
        return cls.rule.name

    def observe(self, event: Event) -> Sequence[Finding]:
        findings = super().observe(event)
        return [*findings, *self._report_failure(event)] if isinstance(event, WindowClosed) else findings

    def is_outdated(self, incident: Incident) -> bool:
        """An incident never gets milder, so one that is graver than its rule now is must end too."""
        # An override raises `info` by way of `warning`.
        is_raised = incident.set_severity or self.cluster.overrides.sets_severity(self.section())
        highest = max(self.rule.severity.rank, WARNING if is_raised else INFO)
        found_by = incident.reference, incident.blame
        return found_by != (wording.reference(self.rule), self.rule.blame) or incident.severity.rank > highest

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        gpus, covered_s = WindowGpus(window, baselines, self.rule.name), window.readings.covered_s
        if (result := self._checked(gpus)) is None:
            return None
        shared = window.of(SharedFigures)
        rings = {
            name: shared.chart(window, key, result.figures[name]) for name, key in self._chart_keys.items()
        }
        selected = self.cluster.overrides.selected_by(self.rule.name)
        if self.scope == "run":
            selected = selected & gpus.allocated
        known = result.known & (covered_s > 0)
        met = result.met & known & selected
        gpus.learn(selected & ~met & ~self.is_suspected())
        if self.is_quiet(met):
            return None
        # A sparse sample speaks for the minutes before it, in which the condition may not have held yet.
        covered_s = np.where(self.is_suspected(), covered_s, np.minimum(covered_s, window.length_s))
        return Verdicts(
            verdict_levels(met, self.rule.severity.rank, known | ~selected),
            covered_s,
            PendingPolicy(settings.for_s, settings.clear_s, RESTARTS_WAIT, critical_after_s=0),
            partial(self._explain, window, rings),
            figures={name: np.where(met, values, np.nan) for name, values in result.figures.items()},
        )

    def _checked(self, gpus: WindowGpus) -> Result | None:
        """A mistake in a user's code must not stop the other detectors, so it becomes an incident."""
        columns = {name: self.column(_OWN + name) for name in self._condition.declared}
        try:
            result = checked_result(self._condition, gpus, columns)
        except Exception as error:
            self._error = error
            return None
        self._error = None
        return result

    def _report_failure(self, event: WindowClosed) -> Sequence[Finding]:
        subject = f"{self.name()}.{_FAILED}"
        is_open = subject in self.cluster.incidents(self.kind)
        if self._error is None:
            return [Cleared(subject=subject, resolution="recovered")] * is_open
        if is_open and not event.refresh:
            return ()
        explanation = Explanation(
            wording.failure(self.rule, self._condition, self._error),
            "Mend the detector, or take the rule out of the settings, and restart the workers.",
            "unknown",
            "",
            f"{self.rule.name} {_FAILED}",
        )
        firing = Firing(
            subject=subject,
            explanation=explanation,
            severity=Severity.WARNING,
            profile=self.cluster.overrides.profile_for("", ()),
            started_ms=event.at_ms,
        )
        return [firing]

    def _explain(self, window: Window, rings: Mapping[str, Floats], case: Case) -> Explanation:
        units, action = self._condition.figures, wording.action(self.rule, case)
        case, others = case.split(case.longest()[0])
        means = {name: case.mean(name) for name in units}
        summary = wording.summary(self.rule, case, {name: means[name] for name in rings}, units)
        return Explanation(
            summary=f"{summary}{case.also('meeting it', others)}.",
            action=action,
            blame=self.rule.blame,
            reference=wording.reference(self.rule),
            cause=self.rule.name,
            facts=means,
            evidence=[window.series(name, units[name], ring, case.slots) for name, ring in rings.items()],
        )

    def save(self) -> Section:
        return {**super().save(), **nest("rule", self._definition())}

    def restore(self, saved: Section) -> bool:
        """Time spent meeting an earlier condition says nothing of this one."""
        was = unnest("rule", saved)
        return (
            bool(was) and np.array_equal(was["json"], self._definition()["json"]) and super().restore(saved)
        )

    def _definition(self) -> Section:
        return to_section((wording.reference(self.rule), self.rule.blame, self.rule.severity))


def for_rule(rule: Rule) -> type[RuleDetector]:
    """An application's trouble is one incident for each run, and any other is one for each node."""
    by_run, condition = rule.blame == "application", rule.condition()
    declared = {
        "rule": rule,
        "other_name": f"{RULE_KIND}.{rule.name}",
        "scope": "run" if by_run else "node",
        "faults_by": None if by_run else "gpu",
        "also_reads": condition.reads,
        **{_OWN + name: column for name, column in condition.declared.items()},
    }
    return type(RuleDetector.__name__, (RuleDetector,), declared)
