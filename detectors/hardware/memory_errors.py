"""Uncorrectable ECC errors, a storm of corrected ones, or a repair that is pending or has failed."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from detectors.arrays.columns import Column, Floats, Ints, where_true
from detectors.arrays.counters import add_to_streak, fade_in, rise, rise_took_s
from detectors.arrays.state import Section, nest, unnest
from detectors.baselines.table import Baselines
from detectors.causes import FRESH, near_on_gpu
from detectors.cluster import Cluster, GpuSettings
from detectors.events import Event, Rebooted
from detectors.findings import Explanation, Finding
from detectors.hardware.containment import ERRORS_PER_XID, Containment
from detectors.hardware.per_gpu import Description, describe_each, earlier_start_ms, gravest_first
from detectors.settings import DetectorSettings, Positive, Seconds
from detectors.verdicts import CRITICAL, WARNING, Case, PendingPolicy, Verdicts, verdict_levels
from detectors.window import HISTORY_WINDOWS, Window
from detectors.windowed import WindowDetector
from schemas.incidents import Incident
from schemas.text import counted, duration

_METRICS = (
    *("ecc_uncorrected", "ecc_corrected", "remap_pending", "remap_failed", "ecc_aggregate_uncorrected"),
    *("retirement_pending", "repair_pending", "sram_threshold_exceeded", "memory_unrepairable"),
)
_RATE_MEMORY_S = 120
_RESET = "reset the GPU (`{reset_gpu}`)"
_RESET_LATER = f"Let the work finish, then {_RESET}."
_VENDOR = "Drain the node, run `{bug_report}`, and contact the vendor."


class _Cause(NamedTuple):
    name: str
    level: int
    what: str
    action: str


# In rising order of urgency. A GPU's cause is its place here, and 0 is none.
_CAUSES = (
    _Cause("", WARNING, "", ""),
    _Cause(
        "earlier uncorrectable ECC",
        WARNING,
        "had {earlier} since the last reset, at some time before the first reading",
        f"If work fails there, {_RESET} now; otherwise do so when it is next idle.",
    ),
    _Cause(
        "corrected ECC storm",
        WARNING,
        "corrected about {per_min:,.0f} memory errors a minute for {lasted}",
        "Run `{diagnose}` when the GPU is free: such a storm often comes before a failure.",
    ),
    _Cause(
        "repair pending",
        WARNING,
        "a faulty memory channel or compute unit that only a reset will replace",
        _RESET_LATER,
    ),
    _Cause(
        "page retirement pending",
        WARNING,
        "a faulty memory page that stays in use until the next reset",
        f"Keep new work off the GPU. {_RESET_LATER}",
    ),
    _Cause(
        "row remap pending",
        WARNING,
        "a faulty memory row that stays in use until the next reset",
        _RESET_LATER,
    ),
    _Cause(
        "uncorrectable ECC",
        CRITICAL,
        "had {new}, so what ran there may be corrupt",
        f"Stop the work and {_RESET}.",
    ),
    _Cause(
        "SRAM errors over the limit",
        CRITICAL,
        "had more uncorrectable SRAM errors than {vendor} allows",
        _VENDOR,
    ),
    _Cause("unrepairable memory", CRITICAL, "faulty memory that the driver can't repair", _VENDOR),
    _Cause(
        "row remap failed",
        CRITICAL,
        "failed to replace a faulty memory row, so the memory can no longer mend itself",
        _VENDOR,
    ),
)
_NAMES = [cause.name for cause in _CAUSES]
_LEVELS = np.array([cause.level for cause in _CAUSES])
_STORM, _UNCORRECTED = _NAMES.index("corrected ECC storm"), _NAMES.index("uncorrectable ECC")


class MemoryErrorsSettings(DetectorSettings, frozen=True):
    corrected_per_min: Positive = 20
    """The rate of corrected errors that is a storm."""
    hold_s: Seconds = 180
    """How long a storm must last."""
    clear_s: Seconds = 1800
    """How long it must be over."""


class MemoryErrors(WindowDetector):
    kind = "memory_errors"
    settings = MemoryErrorsSettings
    listens_to = tuple(dict.fromkeys((*WindowDetector.listens_to, *Containment.listens_to)))
    noun = "memory errors"
    first_command = "{read_memory_errors}"
    causes = dict.fromkeys(("xid", "needs_recovery"), near_on_gpu)
    precedence = 30
    finds_hardware_faults = True
    faults_by = "gpu"
    scope = "node"
    needs = (_METRICS,)

    last_volatile = Column(np.float64, np.nan)
    last_aggregate = Column(np.float64, np.nan)
    uncorrected_read_ms = Column(np.float64, np.nan)
    # Since the GPU was last reset: those that were there at the first reading, and those that came later.
    earlier_uncorrected = Column(np.float64)
    new_uncorrected = Column(np.float64)
    # The last window's errors, which wait for an Xid 94, which can come just after the count.
    deferred_uncorrected = Column(np.float64)
    last_corrected = Column(np.float64, np.nan)
    corrected_read_ms = Column(np.float64, np.nan)
    recent_corrected = Column(np.float64)
    storm_errors = Column(np.float64)
    storm_s = Column(np.float64)
    new_errors = Column(np.float32, np.nan, HISTORY_WINDOWS)
    worst = Column(np.int8)
    was_sound = Column(np.bool_)

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._containment = Containment()

    def save(self) -> Section:
        return {**super().save(), **nest("containment", self._containment.save())}

    def restore(self, saved: Section) -> bool:
        return super().restore(saved) and self._containment.restore(unnest("containment", saved))

    def recall(self, slots: list[int], incident: Incident) -> None:
        for slot in slots:
            gpu = self.cluster.gpu(slot).ref
            fault = next((each for each in incident.faults if each.is_on(gpu.node, gpu)), incident)
            self.new_uncorrected[slot] = fault.facts.get("new_uncorrected_errors", 0)
            self.worst[slot] = _NAMES.index(fault.cause) if fault.cause in _NAMES else 0

    def observe(self, event: Event) -> Sequence[Finding]:
        self._containment.observe(event)
        if isinstance(event, Rebooted) and event.node.booted_ms is not None:
            # An aggregate count never falls, so nothing else shows that such a GPU has been reset.
            slots = np.array([gpu.slot for gpu in event.node.gpus.values()], np.intp)
            has_no_other = np.isnan(self.last_volatile[slots]) & ~np.isnan(self.last_aggregate[slots])
            self.new_uncorrected[slots[has_no_other]] = 0
        return super().observe(event)

    def has_inputs(self, window: Window) -> bool:
        return super().has_inputs(window) or bool(np.count_nonzero(self.deferred_uncorrected))

    def evaluate(self, window: Window, settings: GpuSettings, baselines: Baselines) -> Verdicts | None:
        now = window.readings
        count, uncorrected = self._count_uncorrected(window)
        corrected = rise(now.ecc_corrected, self.last_corrected)
        fade_in(self.recent_corrected, corrected, now.covered_s, _RATE_MEMORY_S)
        is_fast = self.recent_corrected * 60 / _RATE_MEMORY_S >= settings.corrected_per_min
        took_s = rise_took_s(now.ecc_corrected, self.corrected_read_ms, now.covered_s, window)
        add_to_streak(self.storm_errors, self.storm_s, corrected, took_s, is_fast)
        window.write(self.new_errors, np.fmax(corrected, uncorrected))

        # A row for each cause: above zero where it shows, and NaN where its metric is missing.
        signs = np.array(
            [
                self.earlier_uncorrected + 0 * now.ecc_uncorrected,
                # One burst, however large, is over within the pending period.
                (is_fast & (corrected > 0)) + 0 * now.ecc_corrected,
                *(now.repair_pending, now.retirement_pending, now.remap_pending),
                self.new_uncorrected + 0 * count,
                *(now.sram_threshold_exceeded, now.memory_unrepairable, now.remap_failed),
            ]
        )
        shown = signs > 0
        suspect = np.logical_or.reduce(shown)
        self.was_sound[~suspect & now.was_read] = True
        if self.is_quiet(suspect):
            return None
        fault = np.where(suspect, len(shown) - shown[::-1].argmax(axis=0), 0)
        np.copyto(self.worst, fault, where=suspect, casting="unsafe")
        # Only the metric that showed a fault can show that it is over.
        own_sign = signs[self.worst - 1, np.arange(self.capacity)]
        readable = ~np.isnan(np.where(self.worst > 0, own_sign, now.ecc_corrected))
        return Verdicts(
            verdict_levels(suspect, _LEVELS[fault], readable),
            now.covered_s,
            PendingPolicy(
                np.where(fault == _STORM, settings.hold_s, 0),
                np.where(self.worst == _STORM, settings.clear_s, 0),
                clear_weight=1,
                critical_after_s=0,
            ),
            partial(self._explain, window, fault),
            causes=fault,
        )

    def _count_uncorrected(self, window: Window) -> tuple[Floats, Floats]:
        """Returns each GPU's count, and its rise. Contained errors are left to the Xid detector."""
        now = window.readings
        volatile, is_first = now.ecc_uncorrected, np.isnan(self.last_volatile)
        # After a cold start there is no last reading, but a counter below our own count was reset too.
        was_reset = volatile < np.fmax(self.last_volatile, self.new_uncorrected)
        self.earlier_uncorrected[was_reset] = self.new_uncorrected[was_reset] = self.last_volatile[
            was_reset
        ] = 0
        for slot in where_true(is_first & ~was_reset & (volatile > self.new_uncorrected)).tolist():
            earlier = float(volatile[slot] - self.new_uncorrected[slot])
            if not self._containment.excuse(self.cluster.gpu(slot).ref, earlier, 0):
                self.earlier_uncorrected[slot] = earlier
        risen = rise(volatile, self.last_volatile)
        aggregate_rise = rise(now.ecc_aggregate_uncorrected, self.last_aggregate)
        has_volatile = ~np.isnan(self.last_volatile)
        count = np.where(has_volatile, volatile, now.ecc_aggregate_uncorrected)
        risen = np.where(has_volatile, risen, aggregate_rise)
        took_s = rise_took_s(count, self.uncorrected_read_ms, now.covered_s, window)
        for slot in where_true((risen > 0) | (self.deferred_uncorrected > 0)).tolist():
            deferred, self.deferred_uncorrected[slot] = self.deferred_uncorrected[slot], 0
            errors = float(deferred + np.nan_to_num(risen[slot]))
            since_ms = window.end_ms - 1000 * (np.nan_to_num(took_s[slot]) + FRESH.total_seconds())
            if self._containment.excuse(self.cluster.gpu(slot).ref, errors, since_ms):
                continue
            is_first_rise = not (deferred or self.new_uncorrected[slot] or was_reset[slot])
            # Only later samples make sure that there is another window in which to report them.
            if (
                is_first_rise
                and errors <= ERRORS_PER_XID
                and window.node_status.heard_ms[slot] >= window.end_ms
            ):
                self.deferred_uncorrected[slot] = errors
            else:
                self.new_uncorrected[slot] += errors
                count[slot] = np.fmax(count[slot], errors)
        return count, risen

    def _explain(self, window: Window, fault: Ints, case: Case) -> Explanation:
        per_min = 60 * self.storm_errors / np.maximum(self.storm_s, 1e-3)

        def describe(slot: int) -> Description:
            cause = _CAUSES[fault[slot]]
            what = cause.what.format(
                earlier=counted(int(self.earlier_uncorrected[slot]), "uncorrectable memory error"),
                new=counted(int(self.new_uncorrected[slot]), "new uncorrectable memory error"),
                per_min=per_min[slot],
                vendor=case.vendor.name,
                lasted=duration(self.storm_s[slot]),
            )
            has_checkpoints = fault[slot] == _UNCORRECTED and not window.placement.serving[slot]
            return Description(
                what,
                cause.action + " Restart any training from an earlier checkpoint." * int(has_checkpoints),
            )

        slots = gravest_first(case, fault, np.where(fault == _STORM, per_min, self.new_uncorrected))
        slot = slots[0]
        return Explanation(
            *describe_each(case, slots, fault, describe),
            blame="hardware",
            reference="its own counters when they were last read",
            cause=_NAMES[fault[slot]],
            facts={
                "new_uncorrected_errors": self.new_uncorrected[slot],
                "earlier_uncorrected_errors": self.earlier_uncorrected[slot],
                "corrected_errors_per_min": per_min[slot],
            },
            evidence=[window.series("New ECC errors", "errors", self.new_errors, np.array([slot]))],
            started_ms=earlier_start_ms(self.cluster, case, self.was_sound),
        )
