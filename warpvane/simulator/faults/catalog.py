"""Every variant of every fault, and the choice of them for one fleet."""

from collections.abc import Iterator
from itertools import cycle, islice
from random import Random

from schemas.errors import UserError
from warpvane.simulator.faults import (
    amd,
    clocks,
    devices,
    hangs,
    health,
    history,
    links,
    logs,
    memory,
    queues,
    work,
)
from warpvane.simulator.faults.case import Variant
from warpvane.simulator.spec import FleetSpec
from warpvane.simulator.world import Scenario

VARIANTS: tuple[Variant, ...] = tuple(
    each
    for module in (devices, health, logs, links, clocks, memory, hangs, work, history, queues)
    for each in module.variants()
)
AMD_VARIANTS = tuple(amd.variants())
KINDS = tuple(dict.fromkeys(each.kind for each in VARIANTS))
HISTORY_KINDS = tuple(dict.fromkeys(each.kind for each in history.variants()))
KUBERNETES_KINDS = set(KINDS) - {
    each.kind for each in VARIANTS if each.scenario.needs(FleetSpec(kubernetes=False))
}
# It needs a pool to itself, so it is injected only when it is asked for.
_BY_NAME_ONLY = ("queue_stalled",)
# These have the most variants, and cost the most when missed.
_TWICE = ("throttling", "imbalance", "hang", "memory_leak")
_FLEET_WIDE_NODES = 5


def _is_fleet_wide(variant: Variant) -> bool:
    return min(variant.scenario.nodes) >= _FLEET_WIDE_NODES


def _possible(kind: str, spec: FleetSpec) -> list[Variant]:
    """A kind that was asked for by name must be possible."""
    visible = [
        each for each in VARIANTS + AMD_VARIANTS if each.kind == kind and each.scenario.can_run_in(spec)
    ]
    if spec.kinds and not visible:
        raise UserError(f"{kind} needs {'Kubernetes' if kind in KUBERNETES_KINDS else 'NVIDIA GPUs'}")
    if spec.kinds and (least_hours := min(each.least_hours for each in visible)) > spec.hours:
        raise UserError(f"{kind} needs at least {least_hours:g} hours")
    return [each for each in visible if each.least_hours <= spec.hours]


def _deck(spec: FleetSpec, rng: Random) -> Iterator[Variant]:
    """Kinds take turns, and so do the variants of each."""
    decks = []
    for kind in spec.kinds or (each for each in KINDS if each not in _BY_NAME_ONLY):
        if possible := _possible(kind, spec):
            decks += [cycle(rng.sample(possible, len(possible)))] * (2 if kind in _TWICE else 1)
    rng.shuffle(decks)
    return (next(deck) for deck in cycle(decks))


def choose_faults(spec: FleetSpec, rng: Random) -> list[Scenario]:
    if unknown := set(spec.kinds) - set(KINDS):
        raise UserError(f"{min(unknown)!r} is not a simulated kind of fault; those are {', '.join(KINDS)}")
    chosen = list(islice(_deck(spec, rng), min(spec.faults, spec.gpus)))
    # A lone fault like a fleet-wide one, at the same time, could fairly be taken for a part of it.
    if wide := next(filter(_is_fleet_wide, chosen), None):
        alike = {wide.kind, *wide.also}
        others = [each for each in chosen if not _is_fleet_wide(each) and not alike & {each.kind, *each.also}]
        chosen = [wide, *others]
    return [each.scenario for each in chosen]


def find_variant(kind: str, name: str) -> Variant:
    return next(each for each in VARIANTS + AMD_VARIANTS if (each.kind, each.scenario.name) == (kind, name))


def fault_scenario(kind: str, name: str) -> Scenario:
    return find_variant(kind, name).scenario
