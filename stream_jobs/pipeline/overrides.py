"""Works out which overrides, exemptions and rules apply to each GPU."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Bools, Column, Columns
from detectors.cluster import Allocation, Gpu, GpuSettings
from detectors.settings import Match, Profile
from schemas.matching import WORK_FIELDS, conditions_of, meets
from stream_jobs.pipeline.fleet.state import Fleet
from stream_jobs.pipeline.settings import DetectionSettings


class Place(NamedTuple):
    node: str = ""
    pool: str = ""


class Overrides(Columns):
    profile = Column(np.int32)

    def __init__(self, cluster: str, settings: DetectionSettings, fleet: Fleet) -> None:
        super().__init__()
        self._fleet = fleet
        self._settings = settings
        self._overrides = [each for each in settings.overrides if _is_for(cluster, each)]
        self._exemptions = [each for each in settings.exemptions if _is_for(cluster, each)]
        self._rules = [each for each in settings.rules if _is_for(cluster, each)]
        self._is_uniform = not (self._overrides or self._exemptions or any(map(_is_selective, self._rules)))
        self._names_nodes = any(each.node for each in (*self._overrides, *self._exemptions, *self._rules))
        self._profiles: dict[tuple[tuple[int, ...], ...], Profile] = {}
        self._by_gpu: dict[str, GpuSettings] = {}
        self._chosen: dict[tuple[str, tuple[str, ...]], Bools] = {}
        self._with_set_severity: set[str] = set()
        self._look_up = lru_cache(maxsize=4096)(self._match)
        self.profile_for("", ())

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        self._forget()

    def _forget(self) -> None:
        self._by_gpu.clear()
        self._chosen.clear()

    def assign(self, gpu: Gpu) -> None:
        if (number := self.of(gpu).number) != self.profile[gpu.slot]:
            self.profile[gpu.slot] = number
            self._forget()

    def of(self, gpu: Gpu) -> Profile:
        return self.profile_for(gpu.model, tuple(share.allocation for share in gpu.shares), gpu.node)

    def profile_for(self, model: str, allocations: tuple[Allocation, ...], node: str = "") -> Profile:
        if self._is_uniform:
            return self._look_up("", (), Place())
        known = self._fleet.nodes.get(node)
        # Where no rule names a node, all nodes share an answer.
        place = Place(node if self._names_nodes else "", known.pool if known else "")
        return self._look_up(
            model, tuple(allocation._replace(run="", origin="", pod="") for allocation in allocations), place
        )

    def _match(self, model: str, allocations: tuple[Allocation, ...], place: Place) -> Profile:
        key = tuple(
            tuple(number for number, rule in enumerate(rules) if _applies(rule, model, allocations, place))
            for rules in (self._overrides, self._exemptions, self._rules)
        )
        if key not in self._profiles:
            overrides = [self._overrides[number] for number in key[0]]
            exemptions = [self._exemptions[number] for number in key[1]]
            sections = self._settings.overridden(overrides)
            rules = frozenset(self._rules[number].name for number in key[2])
            self._profiles[key] = Profile(len(self._profiles), sections, overrides, exemptions, rules)
            self._with_set_severity |= {name for name, each in sections.items() if each.severity != "auto"}
        return self._profiles[key]

    def settings_by_gpu(self, section: str) -> GpuSettings:
        if section not in self._by_gpu:
            self._by_gpu[section] = GpuSettings(
                [each.sections[section] for each in self._profiles.values()], self.profile
            )
        return self._by_gpu[section]

    def has_rule(self, name: str) -> bool:
        """Whether that rule exists and applies to this cluster."""
        return any(each.name == name for each in self._rules)

    def selected_by(self, rule: str) -> Bools:
        if (rule, ()) not in self._chosen:
            self._chosen[rule, ()] = np.array([rule in each.rules for each in self._profiles.values()])[
                self.profile
            ]
        return self._chosen[rule, ()]

    def is_off_everywhere(self, section: str) -> bool:
        """Whether that detector is turned off, and no override for this cluster could turn it on."""
        set_to = {each.set[section].get("severity", "off") for each in self._overrides if section in each.set}
        return set_to | {self._settings.sections()[section].severity} == {"off"}

    def sets_severity(self, section: str) -> bool:
        return section in self._with_set_severity

    def with_severity(self, section: str, *choices: str) -> Bools:
        """The GPUs for which that detector's severity is set to one of these."""
        if (section, choices) not in self._chosen:
            is_so = np.array([each.sections[section].severity in choices for each in self._profiles.values()])
            self._chosen[section, choices] = is_so[self.profile]
        return self._chosen[section, choices]


def applies_in(cluster: str, rule: Match, model: str, allocation: Allocation, place: Place) -> bool:
    return _is_for(cluster, rule) and _applies(rule, model, (allocation,), place)


def may_apply_in(cluster: str, rule: Match, model: str) -> bool:
    """Whether it applies to such a GPU on some node, under some workload."""
    return _is_for(cluster, rule) and _fits_model(rule, model)


def _is_selective(rule: Match) -> bool:
    return bool(conditions_of(rule, Match.__struct_fields__).keys() - {"cluster"})


def _is_for(cluster: str, rule: Match) -> bool:
    return _fits(rule, {"cluster": (cluster,)})


def _fits(rule: Match, names: Mapping[str, Sequence[str]]) -> bool:
    """Whether the rule's conditions on these fields are met."""
    return all(meets(field, names[field], patterns) for field, patterns in conditions_of(rule, names).items())


def _fits_model(rule: Match, model: str) -> bool:
    # "H100" means "NVIDIA H100 80GB HBM3", but "A10" must not mean "A100".
    return not rule.gpu_model or fnmatchcase(_words(model), f"*{_words(rule.gpu_model)}*")


def _applies(rule: Match, model: str, allocations: tuple[Allocation, ...], place: Place) -> bool:
    """On a shared GPU, a rule about workloads must hold for every one of them."""
    where = {field: (name,) if name else () for field, name in place._asdict().items()}
    if not (_fits_model(rule, model) and _fits(rule, where)):
        return False
    if not conditions_of(rule, (*WORK_FIELDS, "workload_class")):
        return True
    return bool(allocations) and all(_fits(rule, _names_of(each)) for each in allocations)


def _names_of(allocation: Allocation) -> dict[str, tuple[str, ...]]:
    return {
        "namespace": (allocation.namespace,),
        "team": (allocation.team,) if allocation.team else (),
        "user": (allocation.user,) if allocation.user else (),
        "workload": (allocation.workload, allocation.qualified),
        "workload_class": (allocation.workload_class,),
    }


def _words(model: str) -> str:
    return f" {' '.join(model.upper().replace('-', ' ').split())} "
