"""Runs one log through Warpvane and each alternative, and scores their alerts."""

from collections.abc import Iterable, Mapping
from itertools import islice
from random import Random
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from benchmarks.scorecard.matching import Alert, Outcome, alerts_of, as_alert, match
from benchmarks.scorecard.static_rules import StaticRules
from schemas.events import Record
from schemas.incidents import Incident
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.spec import FleetSpec
from warpvane.simulator.truth import Truth

OURS = "warpvane"
_CHUNK_RECORDS = 500


class Contenders(NamedTuple):
    # By name: the defaults under `OURS`, and any others to set beside them.
    settings: Mapping[str, DetectionSettings]
    baselines: bool


class Trial(Struct):
    name: str
    interval_s: int
    spliced: bool
    truth: Truth
    outcomes: dict[str, Outcome]
    # Warpvane's incidents that never alerted, which may explain a miss.
    quiet: list[Alert]


def score_log(
    records: Iterable[Record], gpus: int, truth: Truth, contenders: Contenders
) -> tuple[dict[str, Outcome], list[Alert]]:
    """`truth` is read only after the last record."""
    runs = {name: MemoryRun("scorecard", settings) for name, settings in contenders.settings.items()}
    rules, remaining = StaticRules(gpus), iter(records)
    while chunk := list(islice(remaining, _CHUNK_RECORDS)):
        for run in runs.values():
            run.run(chunk)
        if contenders.baselines:
            rules.run(chunk)
    alerts = {
        name: alerts_of([*run.incidents(), *_as_new(run.returns.values())]) for name, run in runs.items()
    }
    if contenders.baselines:
        alerts |= rules.alerts
    quiet = [as_alert(incident) for incident in runs[OURS].incidents() if not incident.alerted_at]
    return {name: match(own, truth) for name, own in alerts.items()}, quiet


def _as_new(returns: Iterable[Incident]) -> list[Incident]:
    """An incident that is notified again counts as another alert."""
    return [replace(each, opened_at=each.updated_at, alerted_at=each.updated_at) for each in returns]


def simulated_trial(name: str, spec: FleetSpec, contenders: Contenders) -> Trial:
    fleet = Simulation(spec)
    outcomes, quiet = score_log(fleet.records(), spec.gpus, fleet.truth, contenders)
    if contenders.baselines:
        outcomes["random"] = match(_guesses(fleet), fleet.truth)
    return Trial(name, spec.interval_s, False, fleet.truth, outcomes, quiet)


def _guesses(fleet: Simulation) -> Iterable[Alert]:
    """As many alerts of each kind as there were faults, on any GPU at any time."""
    rng, gpus = Random(fleet.spec.seed), fleet.gpu_names()
    for fault in fleet.truth.faults:
        gpu = rng.choice(gpus)
        yield Alert(fault.kind, rng.randrange(*fleet.span_ms), "", gpu[:1], (gpu,))
