"""Decides which running work may be evicted, and why the rest may not."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from decimal import Decimal
from statistics import fmean
from typing import NamedTuple

from detectors.cluster import Allocation
from schemas.clock import to_datetime, to_ms
from schemas.cluster import Pod
from schemas.incidents import GpuRef, PricedIncident
from schemas.text import duration, qualified
from schemas.usage import AllocatedShare, GpuUsage
from sinks.database.reclaim_log import Eviction, PodRef, Victim
from sinks.ledger.prices import Prices
from stream_jobs.pipeline.overrides import Place, applies_in
from warpvane.control.live_objects import LivePod
from warpvane.control.notices import clock
from warpvane.control.reclaim.cluster_state import ClusterSnapshot
from warpvane.settings.all import Settings

_WASTE_KINDS = ("idle_holding", "underutilized")
# Work that has just begun hardly moves the mean of ten minutes.
_LATEST_MINUTES = 2


class NotEvictableError(Exception):
    """Why work may not be evicted. `is_waste` is set if it is known to be idle or underused all the same."""

    def __init__(self, why: str, is_waste: bool = False) -> None:
        super().__init__(why)
        self.is_waste = is_waste


@dataclass(frozen=True, eq=False)
class Candidate:
    victim: Victim
    pods: Sequence[LivePod]
    # How many disruptions it would take of each budget.
    budgets: Counter[str]


class _Device(NamedTuple):
    model: str
    share: float
    is_idle: bool
    since: datetime
    utilization_pct: float
    node: str


class VictimChecker:
    def __init__(self, snapshot: ClusterSnapshot, settings: Settings, prices: Prices) -> None:
        self._snapshot, self._settings, self._prices = snapshot, settings.reclaim, prices
        self._exemptions = [
            each
            for each in settings.detection.exemptions
            if each.end() > snapshot.now and set(each.kinds) & set(_WASTE_KINDS)
        ]
        self._allocated: dict[tuple[str, str, str], list[tuple[GpuUsage, AllocatedShare]]] = defaultdict(list)
        for gpu in snapshot.gpus:
            for allocated in gpu.allocations:
                self._allocated[gpu.node, allocated.namespace, allocated.pod].append((gpu, allocated))
        self._waste: dict[str | None, list[PricedIncident]] = defaultdict(list)
        for incident in snapshot.incidents:
            if incident.kind in _WASTE_KINDS:
                self._waste[incident.run].append(incident)
        cooldown = timedelta(seconds=self._settings.cooldown_s)
        self._cooldown_until = {
            victim.job: entry.at + cooldown
            for entry in snapshot.journal.states
            if isinstance(entry.action, Eviction) and entry.step not in ("warned", "told", "evicting")
            for victim in entry.action.victims
            if entry.at + cooldown > snapshot.now
        }

    def candidate(self, gang: Sequence[LivePod], is_warned: bool = False) -> Candidate:
        """Raises NotEvictableError."""
        victim = self._victim(gang, self.check(gang))
        if not is_warned and (until := self._cooldown_until.get(victim.job)):
            raise NotEvictableError(f"it is in its cool-down until {clock(until)}", is_waste=True)
        return Candidate(victim, gang, self._budgets(gang))

    def check(self, gang: Sequence[LivePod]) -> list[_Device]:
        """Raises NotEvictableError unless every pod of the gang is unused and unprotected."""
        devices: list[_Device] = []
        for pod in gang:
            try:
                devices += self._devices(pod)
            except NotEvictableError as refusal:
                raise NotEvictableError(
                    f"pod {pod.name}: {refusal}" if len(gang) > 1 else str(refusal)
                ) from None
        for pod in gang:
            if why := next(self._protections(pod), None):
                raise NotEvictableError(f"pod {pod.name}: {why}" if len(gang) > 1 else why, is_waste=True)
        return devices

    def _devices(self, pod: LivePod) -> list[_Device]:
        if pod.state != "running":
            raise NotEvictableError(f"it is {pod.state}")
        if not pod.gpus and not pod.has_claims:
            # A launcher, which goes with its ranks.
            return []
        # kubelet names no UID, so only the stored pod shows that the readings are this one's.
        stored = self._snapshot.stored_pods.get(pod.uid)
        held = [
            (gpu, allocated)
            for gpu, allocated in self._allocated.get((pod.node, pod.namespace, pod.name), ())
            if stored and allocated.run == stored.run
        ]
        whole = all(allocated.share == 1 for _, allocated in held)
        if not held or (whole and len(held) < pod.gpus):
            raise NotEvictableError("not all of its GPUs have readings")
        return [self._device(pod, gpu, allocated) for gpu, allocated in held]

    def _device(self, pod: LivePod, gpu: GpuUsage, allocated: AllocatedShare) -> _Device:
        settings, now = self._settings, self._snapshot.now
        if gpu.sliced:
            raise NotEvictableError("it has a MIG slice, whose use isn't followed over time")
        if not (gpu.allocations_known and self._snapshot.is_fresh(gpu.measured_ms)):
            raise NotEvictableError("its GPU's readings are stale")
        minutes = [each for each in gpu.utilization_pct if each is not None]
        if len(minutes) < len(gpu.utilization_pct):
            raise NotEvictableError("its GPU lacks readings for some of the last ten minutes")
        mean_pct, long_ago = fmean(minutes), now - timedelta(seconds=settings.idle_s)
        if gpu.idle_since_ms is not None:
            since = max(to_datetime(gpu.idle_since_ms), pod.since)
            if since <= long_ago:
                return _Device(gpu.model, allocated.share, True, since, 0, gpu.node)
        if allocated.share < 1 or len(gpu.allocations) > 1:
            raise NotEvictableError("it shares a GPU that isn't idle, so its own use is unknown")
        if (use_pct := max(mean_pct, fmean(minutes[-_LATEST_MINUTES:]))) >= settings.below_pct:
            if gpu.idle_since_ms is not None:
                raise NotEvictableError(f"it hasn't been idle for {duration(settings.idle_s)}")
            raise NotEvictableError(f"it is at work, at {use_pct:.0f}% utilisation")
        # Ten minutes may be a checkpoint or a load. The detectors have watched it for longer.
        ref = GpuRef(gpu.node, gpu.index, gpu.id)
        # Work that was busy between two idle periods has been idle only since the second began.
        starts = [
            each.began_at
            for each in self._waste[allocated.run]
            if not each.cleared_at and any(map(ref.is_same, each.gpus))
        ]
        if (since := max(min(starts, default=now), pod.since)) > long_ago:
            raise NotEvictableError(
                f"it isn't known to have been idle or underused for {duration(settings.idle_s)}"
            )
        return _Device(gpu.model, allocated.share, False, since, mean_pct, gpu.node)

    def _protections(self, pod: LivePod) -> Iterator[str]:
        snapshot = self._snapshot
        if pod.namespace not in snapshot.opted_in:
            yield f"namespace {pod.namespace} has not opted in"
        if pod.protection:
            yield pod.protection
        if (stored := snapshot.stored_pods.get(pod.uid)) is None:
            return
        if stored.workload_class == "inference" and not self._settings.inference:
            yield "it serves requests, and reclaim.inference is off"
        yield from self._lessons_about(stored, pod.node)
        # An incident knows of the worker's exemptions, even if our own settings lack them.
        ends = [each.exempt_until for each in self._waste[stored.run] if each.exempt_until]
        allocation = Allocation(
            stored.run,
            stored.workload,
            stored.namespace,
            stored.team,
            stored.workload_class,
            user=stored.user,
        )
        node = snapshot.stored_nodes.get(pod.node)
        place = Place(pod.node, node.pool if node else "")
        for gpu, _ in self._allocated.get((pod.node, pod.namespace, pod.name), ()):
            ends += [
                each.end()
                for each in self._exemptions
                if applies_in(snapshot.cluster, each, gpu.model, allocation, place)
            ]
        if ends and max(ends) > snapshot.now:
            yield f"it is exempt until {clock(max(ends))}"

    def _lessons_about(self, pod: Pod, node_name: str) -> Iterator[str]:
        """Idle work may be evicted before it has an incident, so this goes by the lessons themselves."""
        node = self._snapshot.stored_nodes.get(node_name)
        alerting = {each.kind for each in self._waste[pod.run] if each.is_alert}
        for lesson in self._snapshot.lessons:
            marked = lesson.incident
            if (
                marked.kind in set(_WASTE_KINDS) - alerting
                and marked.job == qualified(pod.namespace, pod.workload)
                and marked.user in (None, pod.user)
                and (node is None or lesson.holds_in(node.pool))
            ):
                yield lesson.reason

    def _budgets(self, gang: Sequence[LivePod]) -> Counter[str]:
        """A dry run asks about one pod at a time, so it would miss a budget with room for half a gang."""
        needed: Counter[str] = Counter()
        for pod in gang:
            covering = [each for each in self._snapshot.budgets.get(pod.namespace, ()) if each.covers(pod)]
            if len(covering) > 1:
                raise NotEvictableError(
                    f"pod {pod.name} is under more than one disruption budget", is_waste=True
                )
            needed.update(each.name for each in covering)
        for budget in self._snapshot.budgets.get(gang[0].namespace, ()):
            if needed[budget.name] > budget.allows:
                allows = f"allows {budget.allows} of the {needed[budget.name]} evictions that it would take"
                why = allows if budget.allows else "allows no eviction"
                raise NotEvictableError(f"disruption budget {budget.name} {why}", is_waste=True)
        return needed

    def _victim(self, gang: Sequence[LivePod], devices: list[_Device]) -> Victim:
        snapshot = self._snapshot
        if not devices:
            raise NotEvictableError("it holds no GPU")
        stored: Pod = next(snapshot.stored_pods[pod.uid] for pod in gang if pod.uid in snapshot.stored_pods)
        unused, priced = Decimal(0), True
        for device in devices:
            node = snapshot.stored_nodes.get(device.node)
            pool, capacity = (node.pool, node.capacity_type) if node else ("", "")
            rate = self._prices.rate(device.model, snapshot.cluster, pool, capacity, to_ms(snapshot.now))
            unused += rate.usd_per_hour * Decimal(f"{device.share * (1 - device.utilization_pct / 100):.6f}")
            priced &= rate.priced
        return Victim(
            namespace=stored.namespace,
            workload=stored.workload,
            team=stored.team,
            user=stored.user,
            priority=max(pod.priority for pod in gang),
            pods=tuple(PodRef(pod.name, pod.uid, pod.node) for pod in gang),
            gpus=sum(each.share for each in devices),
            since=max(each.since for each in devices),
            use="idle" if all(each.is_idle for each in devices) else "underused",
            utilization_pct=round(fmean(each.utilization_pct for each in devices), 1),
            unused_per_hour=round(unused, 6),
            priced=priced,
            comes_back=all(pod.has_controller for pod in gang),
        )
