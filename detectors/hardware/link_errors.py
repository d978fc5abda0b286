"""PCIe replays or a narrowed link under load; NVLink or InfiniBand errors, flaps, and links that are down."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from msgspec import Meta

from detectors.baselines import Baselines
from detectors.causes import (
    near_on_node,
)
from detectors.cluster import Tuned
from detectors.columns import Bools, Column, Floats, any_in_row
from detectors.counters import fade_in, rise, total_of
from detectors.findings import Explanation
from detectors.groups import GroupStats
from detectors.settings import DetectorSettings, Positive, Seconds
from detectors.verdicts import (
    INFO,
    WARNING,
    Case,
    HoldPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import HISTORY_WINDOWS, Window
from detectors.windowed import WindowDetector
from schemas.incidents import Incident, Severity, name_gpus
from schemas.text import counted, duration, listed

_METRICS = ("pcie_width", "pcie_replays", "nvlinks_up", "nvlink_crc_errors", "nvlink_recoveries")
_RATE_MEMORY_S, _FLAP_MEMORY_S = 120, 3600
# Ports are read once a minute, so errors that are still coming need not show in every window.
_ONGOING_S = 90
# A link changes speed to save power far more readily than it changes width.
_FULL_LOAD_SHARE = 0.9
# Flaps fade as they are counted, so the last of a few finds the others at less than one each.
_FADED_FLAPS = 0.75
# The counters' columns.
_REPLAYS, _NVLINK_ERRORS, _PORT_ERRORS, _NVLINK_FLAPS, _PORT_FLAPS = range(5)

_RESEAT = "Drain the node and have the card reseated; check the slot and the riser"
_NVLINK = "Drain the node and reset its GPUs together (`nvidia-smi -r`); contact the vendor if it returns"
_CABLE = "Check the cable, the transceiver and the switch port (`ibstat`, `mlxlink`)"
# The most telling first.
_ACTIONS = {
    "NVLink down": f"{_NVLINK}.",
    "port down": f"{_CABLE}, and keep multi-node jobs off this node meanwhile.",
    "narrow PCIe link": f"{_RESEAT} (`nvidia-smi -i {{gpu}} -q` shows the width).",
    "slow PCIe link": f"{_RESEAT} (`nvidia-smi -i {{gpu}} -q` shows the generation).",
    "NVLink flaps": f"{_NVLINK}.",
    "port flaps": f"{_CABLE}.",
    "PCIe replays": f"{_RESEAT}.",
    "NVLink errors": f"Read the counters by link (`nvidia-smi nvlink -e -i {{gpu}}`). {_NVLINK}.",
    "port errors": f"{_CABLE}.",
}
_CAUSES = tuple(_ACTIONS)
_PORT_CAUSES = [number for number, cause in enumerate(_CAUSES) if cause.startswith("port")]


@dataclass(frozen=True)
class _Links:
    shown: Bools
    full_links: Floats
    full_width: Floats


class LinkErrorsSettings(DetectorSettings, frozen=True):
    # DCGM's allowance for a third-generation lane, which doubles with each generation.
    replays_per_lane_min: Annotated[float, Meta(gt=0)] = 0.48
    """PCIe replays allowed on a third-generation lane; it doubles with each generation."""
    errors_per_min: Positive = 10
    """NVLink or port errors allowed."""
    flaps: Positive = 3
    """Link recoveries, within about an hour, that are flapping."""
    hold_s: Seconds = 210
    """How long it must last."""
    clear_s: Seconds = 900
    """How long it must be gone."""


class LinkErrors(WindowDetector):
    kind = "link_errors"
    settings = LinkErrorsSettings
    noun = "link errors"
    causes = dict.fromkeys(("xid", "gpu_lost"), near_on_node)
    precedence = 60
    finds_hardware_faults = True
    faults_by = "gpu"
    scope = "node"
    needs = (_METRICS,)
    also_reads = ("max_pcie_width", "pcie_generation")

    last = Column(np.float64, np.nan, 5)
    recent = Column(np.float64, 0, 5)
    quiet_s = Column(np.float32, np.inf, 5)
    best_width = Column(np.float32, np.nan)
    best_speed = Column(np.float32, np.nan)
    best_links = Column(np.float32, np.nan)
    new_errors = Column(np.float32, np.nan, HISTORY_WINDOWS)
    cause = Column(np.int8)

    def recall(self, slots: list[int], incident: Incident) -> None:
        if incident.cause in _CAUSES:
            self.cause[slots] = _CAUSES.index(incident.cause)
        self.best_speed[slots] = incident.facts.get("best_generation", np.nan)
        self.best_links[slots] = incident.facts.get("nvlinks", np.nan)
        if incident.severity is not Severity.INFO:
            self.best_width[slots] = incident.facts.get("max_pcie_width", np.nan)

    def judge(self, window: Window, tuned: Tuned, baselines: Baselines) -> Verdicts | None:
        now, site = window.readings, window.site
        if not window.has(*_METRICS) and np.isnan(site.bad_ports).all():
            return None
        counts = self._count(window)
        per_min = self.recent * 60 / _RATE_MEMORY_S * (self.quiet_s < _ONGOING_S)
        flapping = (self.recent >= _FADED_FLAPS * tuned.flaps[:, None]) & (self.quiet_s < _FLAP_MEMORY_S / 2)
        lanes = np.where(np.isnan(now.max_pcie_width), 16, now.max_pcie_width)
        # An idle link drops to the first generation, whose allowance would be far too strict.
        generation = np.where(np.isnan(now.pcie_generation), 5, np.maximum(now.pcie_generation, 3))
        allowed = tuned.replays_per_lane_min * lanes * 2 ** (generation - 3)

        np.fmax(self.best_links, now.nvlinks_up, out=self.best_links, casting="same_kind")
        np.fmax(self.best_width, now.pcie_width, out=self.best_width, casting="same_kind")
        full_links = np.fmax(self.best_links, _most_have(self.best_links, window))
        width_under_load = np.where(now.busy_share > 0, now.pcie_width, np.nan)
        was_wider = width_under_load < np.fmax(self.best_width, _most_have(self.best_width, window))
        speed_under_load = np.where(now.busy_share >= _FULL_LOAD_SHARE, now.pcie_generation, np.nan)
        np.fmax(self.best_speed, now.pcie_generation, out=self.best_speed, casting="same_kind")
        ports = np.where(now.covered_s > 0, site.bad_ports, np.nan)
        # Each cause, with the reading without which it can't be said to be over.
        shown, readings = zip(
            (now.nvlinks_up < full_links, now.nvlinks_up),
            (ports > 0, ports),
            (was_wider | (width_under_load < now.max_pcie_width), width_under_load),
            (
                speed_under_load < np.fmax(self.best_speed, _most_have(self.best_speed, window)),
                speed_under_load,
            ),
            (flapping[:, _NVLINK_FLAPS], counts[:, _NVLINK_FLAPS]),
            (flapping[:, _PORT_FLAPS], counts[:, _PORT_FLAPS]),
            (per_min[:, _REPLAYS] > allowed, counts[:, _REPLAYS]),
            (per_min[:, _NVLINK_ERRORS] >= tuned.errors_per_min, counts[:, _NVLINK_ERRORS]),
            (per_min[:, _PORT_ERRORS] >= tuned.errors_per_min, counts[:, _PORT_ERRORS]),
            strict=True,
        )
        readable = ~np.isnan(readings)
        links = _Links(np.array(shown) & readable, full_links, np.fmax(self.best_width, now.max_pcie_width))
        suspect = any_in_row(links.shown.T)
        if self.is_quiet(suspect):
            return None
        # A card that has never been wider may simply sit in a narrow slot.
        narrow = _CAUSES.index("narrow PCIe link")
        links.shown[narrow] &= was_wider | (links.shown.sum(axis=0) == 1)
        self.cause[suspect] = links.shown.argmax(axis=0)[suspect]
        severity = np.where((self.cause == narrow) & ~was_wider, INFO, WARNING)
        return Verdicts(
            verdict_levels(suspect, severity, readable[self.cause, np.arange(self.capacity)]),
            now.covered_s,
            HoldPolicy(tuned.hold_s, tuned.clear_s, clear_weight=1),
            partial(self._explain, window, links),
            causes=self.cause,
        )

    def _count(self, window: Window) -> Floats:
        now, site = window.readings, window.site
        nvlink_errors = total_of(now.nvlink_crc_errors, now.nvlink_data_crc_errors, now.nvlink_replays)
        counts = np.array(
            [now.pcie_replays, nvlink_errors, site.port_errors, now.nvlink_recoveries, site.port_flaps]
        ).T
        np.copyto(counts, np.nan, where=(now.covered_s == 0)[:, None])
        risen = rise(counts, self.last)
        covered_s = now.covered_s[:, None]
        for columns, memory_s in ((np.s_[:, :3], _RATE_MEMORY_S), (np.s_[:, 3:], _FLAP_MEMORY_S)):
            fade_in(self.recent[columns], risen[columns], covered_s, memory_s)
        self.quiet_s[:] = np.where(risen > 0, 0, self.quiet_s + covered_s)
        window.write(self.new_errors, np.fmax.reduce(risen, axis=1))
        return counts

    def _explain(self, window: Window, links: _Links, case: Case) -> Explanation:
        now = window.readings
        slot, gpu = case.worst(-self.cause)
        cause = _CAUSES[self.cause[slot]]
        recent, per_min = self.recent[slot], self.recent[slot] * 60 / _RATE_MEMORY_S
        what, facts = {
            "NVLink down": (
                f"had only {now.nvlinks_up[slot]:.0f} of {links.full_links[slot]:.0f} NVLinks up",
                {"nvlinks_up": now.nvlinks_up[slot], "nvlinks": links.full_links[slot]},
            ),
            "port down": ("been down or below full rate", {"ports": window.site.bad_ports[slot]}),
            "narrow PCIe link": (
                f"worked over a PCIe link of {now.pcie_width[slot]:.0f} lanes",
                {"pcie_width": now.pcie_width[slot], "max_pcie_width": links.full_width[slot]},
            ),
            "slow PCIe link": (
                "worked over a PCIe link that has dropped to generation {:.0f}",
                {"pcie_generation": now.pcie_generation[slot], "best_generation": self.best_speed[slot]},
            ),
            "NVLink flaps": ("kept losing an NVLink", {"recent_flaps": recent[_NVLINK_FLAPS]}),
            "port flaps": ("kept dropping the link", {"recent_flaps": recent[_PORT_FLAPS]}),
            "PCIe replays": ("had {:,.0f} PCIe replays a minute", {"errors_per_min": per_min[_REPLAYS]}),
            "NVLink errors": (
                "had {:,.0f} NVLink errors a minute",
                {"errors_per_min": per_min[_NVLINK_ERRORS]},
            ),
            "port errors": ("had {:,.0f} errors a minute", {"errors_per_min": per_min[_PORT_ERRORS]}),
        }[cause]
        figure = next(iter(facts.values()))
        if "flaps" in cause:
            what += f", about {counted(round(figure), 'time')} in the last hour"
        else:
            what = f"{what.format(figure)} for {duration(case.held_s)}"
        if cause == "narrow PCIe link" and links.full_width[slot] > figure:
            what += f", where {links.full_width[slot]:.0f} are possible"
        culprits = case.slots[~np.isin(self.cause[case.slots], _PORT_CAUSES)]
        if cause.startswith("port"):
            ports = case.notes.ports.get(cause, [])
            subject = f"Network port{'s' * (len(ports) > 1)} {listed(ports)}".rstrip()
            subject += f" on {case.node} {'have' if len(ports) > 1 else 'has'}"
        else:
            alike = case.refs(culprits[self.cause[culprits] == self.cause[slot]])
            subject = f"{name_gpus(alike)} {'has' if len(alike) == 1 else 'have'}"
        return Explanation(
            summary=f"{subject} {what}.",
            action=_ACTIONS[cause].format(gpu=gpu.argument),
            blame="hardware",
            reference="the link at its best, and the errors that a sound one may have",
            cause=cause,
            facts=facts,
            evidence=[
                window.series("New link errors", "errors", self.new_errors, np.array([slot])),
                window.utilization_series(np.array([slot])),
            ],
            culprits=culprits,
            blocks_job=True,
        )


def _most_have(values: Floats, window: Window) -> Floats:
    """What most GPUs of the node have, for a link that was already bad when it was first seen."""
    if not np.count_nonzero(values > np.fmin.reduce(values)):
        # Where all are alike, each has what most have.
        return values
    on_node = GroupStats(values, window.site.node)
    return np.where(on_node.size >= 4, on_node.lower_median, np.nan)
