"""Each MIG instance's last minutes of usage. Instances have no array slots, so their GPU keeps this."""

from collections.abc import Mapping

from msgspec import Struct

from detectors.cluster import Share
from schemas.clock import MINUTE_MS
from schemas.events import IDLE_UTILIZATION_PCT, MAX_SLICES_PER_GPU, Slice
from schemas.usage import NO_TENTHS, USAGE_MINUTES, SliceTenths

# The last ten whole minutes and the one under way, and as many as may wait for late samples.
_KEPT_MINUTES = USAGE_MINUTES + 8


class SliceMinutes(Struct, array_like=True, gc=False):
    """What a MIG instance has done since it was last reallocated."""

    profile: str
    runs: tuple[str, ...]
    since_ms: int = 0
    measured_ms: int = 0
    idle_since_ms: int | None = None
    # In the minute of `measured_ms`, and then the means of those before it, oldest first.
    total_pct: float = 0
    samples: int = 0
    earlier_tenths: tuple[int, ...] = ()

    def add(self, metrics: Mapping[str, float], time_ms: int, fresh_for_ms: float) -> None:
        # Engine activity is what utilisation is for a whole GPU, and so says where work begins.
        if (work_pct := metrics.get("engine_activity_pct")) is None:
            work_pct = metrics.get("utilization_pct")
        activity_pct = metrics.get("sm_activity_pct", work_pct)
        if activity_pct is None or not 0 <= activity_pct <= 100:
            return
        if time_ms <= self.measured_ms or time_ms < self.since_ms:
            return
        if time_ms // MINUTE_MS > self.measured_ms // MINUTE_MS:
            self.earlier_tenths = self._tenths_before(time_ms // MINUTE_MS, _KEPT_MINUTES)
            self.total_pct = self.samples = 0
        if not self.runs or (activity_pct if work_pct is None else work_pct) > IDLE_UTILIZATION_PCT:
            self.idle_since_ms = None
        elif self.idle_since_ms is None or time_ms - self.measured_ms > fresh_for_ms:
            self.idle_since_ms = time_ms
        self.total_pct += activity_pct
        self.samples += 1
        self.measured_ms = time_ms

    def _tenths_before(self, minute: int, count: int) -> tuple[int, ...]:
        last = int(self.total_pct / self.samples * 10 + 0.5) if self.samples else NO_TENTHS
        known, skipped = (*self.earlier_tenths, last), minute - self.measured_ms // MINUTE_MS - 1
        known = known[:skipped] if skipped < 0 else known + (NO_TENTHS,) * min(skipped, count)
        return ((NO_TENTHS,) * count + known)[-count:]

    def packed(self, instance: int, end_ms: int, fresh_from_ms: float) -> SliceTenths:
        idle_since_ms = self.idle_since_ms if self.measured_ms >= fresh_from_ms else None
        return SliceTenths(instance, self._tenths_before(end_ms // MINUTE_MS, USAGE_MINUTES), idle_since_ms)


def _runs_on(instance: int, shares: tuple[Share, ...]) -> tuple[str, ...]:
    """The runs that may be using an instance. A run whose instances are unknown may have any."""
    return tuple(each.allocation.run for each in shares if instance in each.instances or not each.instances)


def reset_reallocated(minutes: dict[int, SliceMinutes], shares: tuple[Share, ...], time_ms: int) -> None:
    """Resets the instances that are reallocated, and leaves the GPU's other instances alone."""
    for instance, own in minutes.items():
        if (runs := _runs_on(instance, shares)) != own.runs:
            minutes[instance] = SliceMinutes(own.profile, runs, time_ms)


def sampled(
    minutes: dict[int, SliceMinutes],
    slices: list[Slice],
    shares: tuple[Share, ...],
    time_ms: int,
    fresh_for_ms: float,
) -> dict[int, SliceMinutes]:
    """One GPU's instances after a sample. Repartitioning may give an old number to a new instance."""
    present = {}
    for each in slices[:MAX_SLICES_PER_GPU]:
        if (own := minutes.get(each.instance)) is None or own.profile != each.profile:
            own = SliceMinutes(each.profile, _runs_on(each.instance, shares))
        own.add(each.metrics, time_ms, fresh_for_ms)
        present[each.instance] = own
    return present
