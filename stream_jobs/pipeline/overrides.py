"""Works out which overrides and exemptions apply to each GPU."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from msgspec.structs import asdict, replace

from detectors.base import Tuned
from detectors.columns import Bools, Column, Columns
from detectors.settings import DetectorSettings
from schemas.clock import to_ms
from schemas.incidents import Incident, Severity
from stream_jobs.pipeline.fleet import Gpu
from stream_jobs.pipeline.holders import Holder
from stream_jobs.pipeline.settings import DetectionSettings, Exemption, Match, Override


class Profile(NamedTuple):
    number: int
    settings: DetectionSettings
    overrides: Sequence[Override]
    exemptions: Sequence[Exemption]

    def section(self, name: str) -> DetectorSettings:
        section: DetectorSettings = getattr(self.settings, name)
        return section

    def stamp(self, incident: Incident, name: str, at_ms: int) -> Incident:
        """Record on an incident the settings under which it was judged."""
        section = self.section(name)
        applied = [f"override for {each.description}" for each in self.overrides if name in each.set]
        exemptions = [each for each in self.exemptions if name in each.kinds and to_ms(each.end()) > at_ms]
        for each in exemptions:
            applied.append(f"exemption for {each.description}" + (f": {each.reason}" if each.reason else ""))
        is_set = section.severity not in ("auto", "off") and incident.severity is not Severity.INFO
        return replace(
            incident,
            settings={
                key: each for key, each in asdict(section).items() if isinstance(each, int | float | str)
            },
            overrides=tuple(applied),
            set_severity=Severity(section.severity) if is_set else None,
            exempt_until=max((each.end() for each in exemptions), default=None),
        )


class Tuning(Columns):
    profile = Column(np.int32)

    def __init__(self, cluster: str, settings: DetectionSettings) -> None:
        super().__init__()
        self._settings = settings
        self._overrides = [each for each in settings.overrides if _fits(each.cluster, cluster)]
        self._exemptions = [each for each in settings.exemptions if _fits(each.cluster, cluster)]
        self._profiles: dict[tuple[tuple[int, ...], ...], Profile] = {}
        self._tuned: dict[str, Tuned] = {}
        self._chosen: dict[tuple[str, tuple[str, ...]], Bools] = {}
        self._with_set_severity: set[str] = set()
        self._look_up = lru_cache(maxsize=4096)(self._match)
        self.profile_for("", ())

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        self._forget()

    def _forget(self) -> None:
        self._tuned.clear()
        self._chosen.clear()

    def assign(self, gpu: Gpu) -> None:
        if (number := self.of(gpu).number) != self.profile[gpu.slot]:
            self.profile[gpu.slot] = number
            self._forget()

    def of(self, gpu: Gpu) -> Profile:
        return self.profile_for(gpu.model, tuple(share.holder for share in gpu.shares))

    def profile_for(self, model: str, holders: tuple[Holder, ...]) -> Profile:
        if not (self._overrides or self._exemptions):
            return self._look_up("", ())
        return self._look_up(model, tuple(holder._replace(run="", origin="") for holder in holders))

    def _match(self, model: str, holders: tuple[Holder, ...]) -> Profile:
        key = tuple(
            tuple(number for number, rule in enumerate(rules) if _applies(rule, model, holders))
            for rules in (self._overrides, self._exemptions)
        )
        if key not in self._profiles:
            overrides = [self._overrides[number] for number in key[0]]
            exemptions = [self._exemptions[number] for number in key[1]]
            settings = self._settings.overridden(overrides)
            self._profiles[key] = Profile(len(self._profiles), settings, overrides, exemptions)
            self._with_set_severity |= {
                name for name, each in settings.sections().items() if each.severity != "auto"
            }
        return self._profiles[key]

    def tuned(self, name: str) -> Tuned:
        if name not in self._tuned:
            self._tuned[name] = Tuned([each.section(name) for each in self._profiles.values()], self.profile)
        return self._tuned[name]

    def sets_severity(self, name: str) -> bool:
        return name in self._with_set_severity

    def with_severity(self, name: str, *choices: str) -> Bools:
        """The GPUs for which that detector's severity is set to one of these."""
        if (name, choices) not in self._chosen:
            is_so = np.array([each.section(name).severity in choices for each in self._profiles.values()])
            self._chosen[name, choices] = is_so[self.profile]
        return self._chosen[name, choices]


def applies_in(cluster: str, rule: Match, model: str, holder: Holder) -> bool:
    return _fits(rule.cluster, cluster) and _applies(rule, model, (holder,))


def _fits(pattern: str, name: str) -> bool:
    return not pattern or fnmatchcase(name, pattern)


def _applies(rule: Match, model: str, holders: tuple[Holder, ...]) -> bool:
    """On a shared GPU, a rule about workloads must hold for every one of them."""
    # "H100" means "NVIDIA H100 80GB HBM3", but "A10" must not mean "A100".
    if rule.gpu_model and not fnmatchcase(_words(model), f"*{_words(rule.gpu_model)}*"):
        return False
    if not (rule.namespace or rule.workload or rule.workload_class):
        return True
    return bool(holders) and all(
        _fits(rule.namespace, holder.namespace)
        and (_fits(rule.workload, holder.workload) or _fits(rule.workload, holder.qualified))
        and rule.workload_class in (None, holder.workload_class)
        for holder in holders
    )


def _words(model: str) -> str:
    return f" {' '.join(model.upper().replace('-', ' ').split())} "
