"""Every miss, late alert, wrong culprit and false alert, with enough to find its cause."""

from collections.abc import Iterator, Sequence

from benchmarks.scorecard.matching import Alert, concerns
from benchmarks.scorecard.report import TARGET_DELAY_MIN
from benchmarks.scorecard.trials import OURS, Trial
from schemas.clock import MINUTE_MS, to_datetime
from schemas.incidents import GpuRef, name_gpus
from warpvane.simulator.truth import Fault, GpuName

# A window has to close before it is evaluated, so an alert this far past its target is not listed as late.
_SLACK_MIN = 1


def _when(time_ms: int) -> str:
    return f"{to_datetime(time_ms):%a %H:%M:%S}"


def _where(gpus: Sequence[GpuName], nodes: Sequence[str]) -> str:
    return name_gpus(GpuRef(*gpu) for gpu in gpus) if gpus else ", ".join(nodes) or "none"


def _fault(fault: Fault) -> str:
    size = "" if fault.size is None else f", {fault.size:g} {fault.unit}"
    lasts_min = (fault.end_ms - fault.onset_ms) / MINUTE_MS
    return (
        f"{fault.kind} ({fault.variant}{size}) from {_when(fault.onset_ms)} for {lasts_min:.0f} min;"
        f" culprit: {_where(fault.culprit_gpus, fault.culprit_nodes)}; {fault.hardware}"
    )


def _alert(alert: Alert) -> str:
    return f"{alert.kind} at {_when(alert.at_ms)} on {_where(alert.gpus, alert.nodes)}: {alert.summary}"


def _entries(trial: Trial) -> Iterator[tuple[str, str, list[str]]]:
    """Each mistake's kind, its label and its lines."""
    outcome = trial.outcomes[OURS]

    def about(*names: str) -> list[str]:
        return [f"{name}: {trial.truth.about[name]}" for name in names if name in trial.truth.about]

    for found in outcome.found:
        fault, lines = found.fault, [_fault(found.fault), *about(found.fault.workload)]
        if not found.alert:
            near = [f"never alerted: {_alert(each)}" for each in trial.quiet if concerns(each, fault)]
            yield fault.kind, "MISS", lines + near
            continue
        if found.right_culprit is False:
            yield fault.kind, "CULPRIT", [*lines, _alert(found.alert)]
        if (found.delay_min or 0) > TARGET_DELAY_MIN.get(fault.kind, float("inf")) + _SLACK_MIN:
            yield fault.kind, f"LATE ({found.delay_min:.1f} min)", [*lines, _alert(found.alert)]
    for false in outcome.false:
        during = [f"during {_fault(false.during)}"] if false.during else []
        lines = [_alert(false.alert), *about(false.alert.workload, *false.alert.nodes), *during]
        yield false.alert.kind, f"FALSE ({false.why})", lines


def mistakes(trials: Sequence[Trial]) -> Iterator[str]:
    entries = sorted(
        (kind, label, trial.name, lines) for trial in trials for kind, label, lines in _entries(trial)
    )
    for _, label, name, lines in entries:
        yield f"{label} {name} " + "\n    ".join(lines)
