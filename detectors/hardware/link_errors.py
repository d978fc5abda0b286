"""PCIe replays or a narrowed link under load; NVLink or InfiniBand errors, flaps, and links that are down."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated

import numpy as np
from msgspec import Meta

from detectors.arrays.columns import Bools, Column, Floats, any_in_row, where_true
from detectors.arrays.counters import add_to_streak, fade_in, rise, rise_took_s, total_of
from detectors.arrays.groups import GroupStats, group_count, in_groups_with, is_below_highest
from detectors.baselines.table import Baselines
from detectors.causes import near_on_node
from detectors.cluster import GpuSettings
from detectors.findings import Explanation
from detectors.hardware.per_gpu import Description, describe_each, gravest_first
from detectors.settings import DetectorSettings, Positive, Seconds
from detectors.verdicts import (
    INFO,
    WARNING,
    Case,
    PendingPolicy,
    Verdicts,
    verdict_levels,
)
from detectors.window import HISTORY_WINDOWS, Window
from detectors.windowed import WindowDetector
from schemas.gpu_models import may_have_eight_lanes
from schemas.incidents import Incident, Severity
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
_IS_FLAPS = np.arange(5) >= _NVLINK_FLAPS

_RESEAT = "Drain the node and have the card reseated; check the slot and the riser"
_NVLINK = "Drain the node and reset its GPUs together (`{reset_all_gpus}`); contact the vendor if it returns"
_CABLE = "Check the cable, the transceiver and the switch port (`ibstat`, `mlxlink`)"
# The most significant first.
_ACTIONS = {
    "NVLink down": f"{_NVLINK}.",
    "port down": f"{_CABLE}, and keep multi-node jobs off this node meanwhile.",
    "narrow PCIe link": f"{_RESEAT} (`{{read_details}}` shows the width).",
    "slow PCIe link": f"{_RESEAT} (`{{read_details}}` shows the generation).",
    "NVLink flaps": f"{_NVLINK}.",
    "port flaps": f"{_CABLE}.",
    "PCIe replays": f"{_RESEAT}.",
    "NVLink errors": f"Read the counters by link (`{{read_link_errors}}`). {_NVLINK}.",
    "port errors": f"{_CABLE}.",
}
_NARROW_SLOT = (
    "Check whether the slot is wired for more lanes (`{read_details}` shows the width). "
    "Only if it is, have the card reseated."
)
_CAUSES = tuple(_ACTIONS)
_NARROW = _CAUSES.index("narrow PCIe link")
# The counter behind each cause that has one. The others, which come first, are states.
_COUNTERS = {
    "NVLink flaps": _NVLINK_FLAPS,
    "port flaps": _PORT_FLAPS,
    "PCIe replays": _REPLAYS,
    "NVLink errors": _NVLINK_ERRORS,
    "port errors": _PORT_ERRORS,
}
_STATES = len(_CAUSES) - len(_COUNTERS)
_PORT_CAUSES = [number for number, cause in enumerate(_CAUSES) if cause.startswith("port")]


@dataclass(frozen=True)
class _Links:
    full_links: Floats
    full_width: Floats
    was_wider: Bools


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
    causes = dict.fromkeys(("xid", "gpu_lost", "fabric_errors", "needs_recovery"), near_on_node)
    can_stop_a_run = False
    precedence = 60
    finds_hardware_faults = True
    faults_by = "gpu"
    scope = "node"
    needs = (_METRICS,)
    also_reads = ("max_pcie_width", "pcie_generation")

    last = Column(np.float64, np.nan, 5)
    recent = Column(np.float64, 0, 5)
    quiet_s = Column(np.float32, np.inf, 5)
    read_ms = Column(np.float64, np.nan, 5)
    streak_errors = Column(np.float64, 0, 5)
    streak_s = Column(np.float64, 0, 5)
    # For each state: its figure while it is faulty, and how long it has read just that.
    state = Column(np.float64, np.nan, _STATES)
    state_s = Column(np.float64, 0, _STATES)
    best_width = Column(np.float32, np.nan)
    fits_eight_lanes = Column(np.bool_)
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

    def has_inputs(self, window: Window) -> bool:
        return super().has_inputs(window) or bool(np.count_nonzero(window.node_status.bad_ports >= 0))

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now, node_status = window.readings, window.node_status
        counts, risen = self._count(window)
        per_min = self.recent * 60 / _RATE_MEMORY_S * (self.quiet_s < _ONGOING_S)
        flapping = (self.recent >= _FADED_FLAPS * settings.flaps[:, None]) & (
            self.quiet_s < _FLAP_MEMORY_S / 2
        )
        lanes = np.where(np.isnan(now.max_pcie_width), 16, now.max_pcie_width)
        # An idle link drops to the first generation, whose allowance would be far too strict.
        generation = np.where(np.isnan(now.pcie_generation), 5, np.maximum(now.pcie_generation, 3))
        allowed = settings.replays_per_lane_min * lanes * 2 ** (generation - 3)
        too_fast = per_min >= settings.errors_per_min[:, None]
        too_fast[:, _REPLAYS] = per_min[:, _REPLAYS] > allowed
        # Flaps are counted from the first, which is not yet a fault.
        goes_on = np.where(_IS_FLAPS, self.quiet_s < _FLAP_MEMORY_S / 2, too_fast)
        took_s = rise_took_s(counts, self.read_ms, now.covered_s[:, None], window)
        add_to_streak(self.streak_errors, self.streak_s, risen, took_s, goes_on)

        np.fmax(self.best_links, now.nvlinks_up, out=self.best_links, casting="same_kind")
        np.fmax(self.best_width, now.pcie_width, out=self.best_width, casting="same_kind")
        full_links = np.fmax(self.best_links, _most_have(self.best_links, window))
        links_up = _links_up(window, full_links)
        width_under_load = np.where(now.busy_share > 0, now.pcie_width, np.nan)
        # A card that has fewer lanes than its neighbours by its make is not narrow.
        typical_width = np.minimum(_most_have(self.best_width, window), lanes)
        was_wider = width_under_load < np.fmax(self.best_width, typical_width)
        speed_under_load = np.where(now.busy_share >= _FULL_LOAD_SHARE, now.pcie_generation, np.nan)
        np.fmax(self.best_speed, now.pcie_generation, out=self.best_speed, casting="same_kind")
        ports = np.where(now.covered_s > 0, node_status.bad_ports, np.nan)
        # Each cause, with the reading without which it can't be said to be over.
        shown, readings = zip(
            (links_up < full_links, links_up),
            (ports > 0, ports),
            (was_wider | self._in_narrow_slot(width_under_load, now.max_pcie_width), width_under_load),
            (
                speed_under_load < np.fmax(self.best_speed, _most_have(self.best_speed, window)),
                speed_under_load,
            ),
            (flapping[:, _NVLINK_FLAPS], counts[:, _NVLINK_FLAPS]),
            (flapping[:, _PORT_FLAPS], counts[:, _PORT_FLAPS]),
            (too_fast[:, _REPLAYS], counts[:, _REPLAYS]),
            (too_fast[:, _NVLINK_ERRORS], counts[:, _NVLINK_ERRORS]),
            (too_fast[:, _PORT_ERRORS], counts[:, _PORT_ERRORS]),
            strict=True,
        )
        readable = ~np.isnan(readings)
        faulty = np.array(shown) & readable
        suspect = any_in_row(faulty.T)
        if self.is_quiet(suspect):
            self.state[:] = np.nan
            return None
        self._time_states(np.array(readings[:_STATES]).T, faulty[:_STATES].T, now.covered_s)
        # A card that has never been wider may simply sit in a narrow slot.
        faulty[_NARROW] &= was_wider | (faulty.sum(axis=0) == 1)
        self.cause[suspect] = faulty.argmax(axis=0)[suspect]
        severity = np.where((self.cause == _NARROW) & ~was_wider, INFO, WARNING)
        links = _Links(full_links, np.fmax(self.best_width, now.max_pcie_width), was_wider)
        return Verdicts(
            verdict_levels(suspect, severity, readable[self.cause, np.arange(self.capacity)]),
            now.covered_s,
            PendingPolicy(settings.hold_s, settings.clear_s, clear_weight=1),
            partial(self._explain, window, links),
            causes=self.cause,
        )

    def _in_narrow_slot(self, width: Floats, max_width: Floats) -> Bools:
        """GPUs with fewer lanes than they could use, unless such cards are often fitted that way."""
        is_narrow = width < max_width
        for slot in where_true(is_narrow & (width >= 8) & ~self.fits_eight_lanes).tolist():
            self.fits_eight_lanes[slot] = may_have_eight_lanes(self.cluster.gpu(slot).model)
        return is_narrow & ~(self.fits_eight_lanes & (width >= 8))

    def _time_states(self, figures: Floats, faulty: Bools, covered_s: Floats) -> None:
        is_read = figures == figures
        np.copyto(self.state_s, self.state_s * (figures == self.state) + covered_s[:, None], where=is_read)
        np.copyto(self.state, np.where(faulty, figures, np.nan), where=is_read)

    def _count(self, window: Window) -> tuple[Floats, Floats]:
        """Returns the counters, and how far they have risen."""
        now, node_status = window.readings, window.node_status
        nvlink_errors = total_of(now.nvlink_crc_errors, now.nvlink_data_crc_errors, now.nvlink_replays)
        counts = np.array(
            [
                now.pcie_replays,
                nvlink_errors,
                node_status.port_errors,
                now.nvlink_recoveries,
                node_status.port_flaps,
            ]
        ).T
        np.copyto(counts, np.nan, where=(now.covered_s == 0)[:, None])
        risen = rise(counts, self.last)
        covered_s = now.covered_s[:, None]
        for columns, memory_s in ((np.s_[:, :3], _RATE_MEMORY_S), (np.s_[:, 3:], _FLAP_MEMORY_S)):
            fade_in(self.recent[columns], risen[columns], covered_s, memory_s)
        self.quiet_s[:] = np.where(risen > 0, 0, self.quiet_s + covered_s)
        window.write(self.new_errors, np.fmax.reduce(risen, axis=1))
        return counts, risen

    def _describe_link(self, links: _Links, slot: int) -> tuple[str, dict[str, float]]:
        """What follows "has" in the sentence, and the figures in that."""
        number, cause = self.cause[slot], _CAUSES[self.cause[slot]]
        if cause in _COUNTERS:
            errors, lasted_s = (each[slot, _COUNTERS[cause]] for each in (self.streak_errors, self.streak_s))
            if cause.endswith("flaps"):
                lost = "lost an NVLink" if cause == "NVLink flaps" else "dropped the link"
                return f"{lost} {counted(int(errors), 'time')} in {duration(lasted_s)}", {
                    "recent_flaps": errors
                }
            per_min = 60 * errors / max(lasted_s, 1e-3)
            what = f"had {per_min:,.0f} {cause.removeprefix('port ')} a minute for {duration(lasted_s)}"
            return what, {"errors_per_min": per_min}
        figure, lasted = self.state[slot, number], duration(self.state_s[slot, number])
        full_links, full_width = links.full_links[slot], links.full_width[slot]
        return {
            "NVLink down": (
                f"had only {figure:.0f} of {full_links:.0f} NVLinks up for {lasted}",
                {"nvlinks_up": figure, "nvlinks": full_links},
            ),
            "port down": (f"been down or below full rate for {lasted}", {"ports": figure}),
            "narrow PCIe link": (
                f"worked over a PCIe link of {figure:.0f} {'lane' if figure == 1 else 'lanes'} for {lasted}"
                + f", where {full_width:.0f} are possible" * int(full_width > figure),
                {"pcie_width": figure, "max_pcie_width": full_width},
            ),
            "slow PCIe link": (
                f"worked over a PCIe link that has dropped to generation {figure:.0f} for {lasted}",
                {"pcie_generation": figure, "best_generation": self.best_speed[slot]},
            ),
        }[cause]

    def _explain(self, window: Window, links: _Links, case: Case) -> Explanation:
        def describe(slot: int) -> Description:
            cause, subject = _CAUSES[self.cause[slot]], ""
            if cause.startswith("port"):
                ports = case.notes.ports.get(cause, [])
                subject = f"Network port{'s' * (len(ports) > 1)} {listed(ports)}".rstrip()
                subject += f" on {case.node} {'have' if len(ports) > 1 else 'has'}"
            may_be_the_slot = self.cause[slot] == _NARROW and not links.was_wider[slot]
            action = _NARROW_SLOT if may_be_the_slot else _ACTIONS[cause]
            return Description(self._describe_link(links, slot)[0], action, subject)

        slots = gravest_first(case, -self.cause, self.streak_errors.max(axis=1))
        lead = np.array(slots[:1])
        return Explanation(
            *describe_each(case, slots, self.cause, describe),
            blame="hardware",
            reference="the link at its best, and the errors that a sound one may have",
            cause=_CAUSES[self.cause[slots[0]]],
            facts=self._describe_link(links, slots[0])[1],
            evidence=[
                window.series("New link errors", "errors", self.new_errors, lead),
                window.utilization_series(lead),
            ],
            culprits=case.slots[~np.isin(self.cause[case.slots], _PORT_CAUSES)],
            blocks_job=True,
        )


def _links_up(window: Window, full_links: Floats) -> Floats:
    """NVML says that every link of a GPU in MIG mode is down, at both of its ends, so those are unknown."""
    now, node_status = window.readings, window.node_status
    is_short = now.nvlinks_up < full_links
    if not np.count_nonzero(is_short):
        return now.nvlinks_up
    near_mig = node_status.sliced | (group_count(now.mig_enabled > 0, node_status.node) > 0)
    # On a fabric its links end at switches, and not at other GPUs.
    is_apart = (now.mig_enabled == 0) & (now.fabric_state > 0)
    return np.where(is_short & near_mig & ~is_apart, np.nan, now.nvlinks_up)


def _most_have(values: Floats, window: Window) -> Floats:
    """What most GPUs of the node have, for a link that was already bad when it was first seen."""
    nodes = window.node_status.node
    if not len(slots := in_groups_with(is_below_highest(values, nodes), nodes)):
        return values
    # On the other nodes all are alike, so each has what most have.
    most, on_node = values.copy(), GroupStats(values[slots], nodes[slots])
    most[slots] = np.where(on_node.size >= 4, on_node.lower_median, np.nan)
    return most
