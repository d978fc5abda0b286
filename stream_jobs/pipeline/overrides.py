"""Works out which overrides, exemptions and rules apply to each GPU."""

from fnmatch import fnmatchcase
from functools import lru_cache

import numpy as np

from detectors.arrays.columns import Bools, Column, Columns
from detectors.cluster import Allocation, Gpu, GpuSettings
from detectors.settings import Match, Profile
from stream_jobs.pipeline.settings import DetectionSettings


class Overrides(Columns):
    profile = Column(np.int32)

    def __init__(self, cluster: str, settings: DetectionSettings) -> None:
        super().__init__()
        self._settings = settings
        self._overrides = [each for each in settings.overrides if _fits(each.cluster, cluster)]
        self._exemptions = [each for each in settings.exemptions if _fits(each.cluster, cluster)]
        self._rules = [each for each in settings.rules if _fits(each.cluster, cluster)]
        self._is_uniform = not (self._overrides or self._exemptions or any(map(_is_selective, self._rules)))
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
        return self.profile_for(gpu.model, tuple(share.allocation for share in gpu.shares))

    def profile_for(self, model: str, allocations: tuple[Allocation, ...]) -> Profile:
        if self._is_uniform:
            return self._look_up("", ())
        return self._look_up(
            model, tuple(allocation._replace(run="", origin="", pod="") for allocation in allocations)
        )

    def _match(self, model: str, allocations: tuple[Allocation, ...]) -> Profile:
        key = tuple(
            tuple(number for number, rule in enumerate(rules) if _applies(rule, model, allocations))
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

    def sets_severity(self, section: str) -> bool:
        return section in self._with_set_severity

    def with_severity(self, section: str, *choices: str) -> Bools:
        """The GPUs for which that detector's severity is set to one of these."""
        if (section, choices) not in self._chosen:
            is_so = np.array([each.sections[section].severity in choices for each in self._profiles.values()])
            self._chosen[section, choices] = is_so[self.profile]
        return self._chosen[section, choices]


def applies_in(cluster: str, rule: Match, model: str, allocation: Allocation) -> bool:
    return _fits(rule.cluster, cluster) and _applies(rule, model, (allocation,))


def may_apply_in(cluster: str, rule: Match, model: str) -> bool:
    """Whether it applies to such a GPU under some workload."""
    return _fits(rule.cluster, cluster) and _applies(Match(gpu_model=rule.gpu_model), model, ())


def _is_selective(rule: Match) -> bool:
    return bool(rule.gpu_model or rule.namespace or rule.workload or rule.workload_class)


def _fits(pattern: str, name: str) -> bool:
    return not pattern or fnmatchcase(name, pattern)


def _applies(rule: Match, model: str, allocations: tuple[Allocation, ...]) -> bool:
    """On a shared GPU, a rule about workloads must hold for every one of them."""
    # "H100" means "NVIDIA H100 80GB HBM3", but "A10" must not mean "A100".
    if rule.gpu_model and not fnmatchcase(_words(model), f"*{_words(rule.gpu_model)}*"):
        return False
    if not (rule.namespace or rule.workload or rule.workload_class):
        return True
    return bool(allocations) and all(
        _fits(rule.namespace, allocation.namespace)
        and (_fits(rule.workload, allocation.workload) or _fits(rule.workload, allocation.qualified))
        and rule.workload_class in (None, allocation.workload_class)
        for allocation in allocations
    )


def _words(model: str) -> str:
    return f" {' '.join(model.upper().replace('-', ' ').split())} "
