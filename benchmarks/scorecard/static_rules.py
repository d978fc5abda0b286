"""Two packs of threshold rules, evaluated every 30 s and grouped as Alertmanager would group them.

"common" is what most published packs do; "careful" takes the best published rule for each fault.
"""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from benchmarks.scorecard.matching import Alert
from benchmarks.scorecard.scrape import Column, Mask, Scrape
from schemas.clock import MINUTE_MS
from schemas.events import Record, Xid

PACKS = ("common", "careful")
_SCRAPE_MS = 30_000
# A rule that flaps pages once.
_KEEP_FIRING_MS = 10 * MINUTE_MS
_BY_WORKLOAD = ("memory_leak", "idle_holding", "hang", "imbalance")
_CAREFUL_XIDS = (48, 62, 64, 74, 79, 94, 95, 119, 120, 140)
_FIT_SCRAPES = 120


class StaticRules:
    def __init__(self, gpus: int) -> None:
        self.alerts: dict[str, list[Alert]] = {pack: [] for pack in PACKS}
        self._scrape = Scrape(gpus)
        self._now_ms = self._scrapes = 0
        self._false_at_ms: dict[tuple[str, str], Column] = {}
        self._fired_at_ms: dict[tuple[str, str, str], int] = {}
        self._stuck_gauges: set[tuple[str, str | None]] = set()
        self._memory_mib = np.full((_FIT_SCRAPES, gpus), np.nan)
        self._filling = np.zeros(gpus, np.bool_)
        self._run = self._scrape.run.copy()
        # Each counter at the last two scrapes.
        self._before = {name: np.full((2, gpus), np.nan) for name in ("pcie_replays", "ecc_uncorrected")}

    def run(self, records: Iterable[Record]) -> "StaticRules":
        for time_ms, message in records:
            self._now_ms = self._now_ms or time_ms
            while time_ms >= self._now_ms + _SCRAPE_MS:
                self._now_ms += _SCRAPE_MS
                self._evaluate()
            self._scrape.note(time_ms, event := message.event)
            if type(event) is Xid and event.kind == "xid":
                self._xid(event)
        return self

    def _xid(self, xid: Xid) -> None:
        slots = [self._scrape.by_pci[xid.node, xid.pci]]
        at_ms = self._now_ms + _SCRAPE_MS
        # The gauge keeps its last code until the node boots again.
        if (xid.node, xid.boot_id) not in self._stuck_gauges:
            self._stuck_gauges.add((xid.node, xid.boot_id))
            self._fire("common", "xid", slots, at_ms)
        if xid.code in _CAREFUL_XIDS:
            self._fire("careful", "xid", slots, at_ms)

    def _evaluate(self) -> None:
        now = self._scrape
        now.refresh(self._now_ms)
        self._scrapes += 1
        # A new pod is a new series.
        relabelled, self._run = now.run != self._run, now.run.copy()
        self._memory_mib[:, relabelled] = np.nan
        reasons = np.nan_to_num(now["clock_reasons"]).astype(int)
        replays, uncorrected = (now[name] - before for name, before in self._before.items())
        self._before = {name: np.stack([now[name], before[0]]) for name, before in self._before.items()}
        node_silent = self._now_ms - now.node_seen_ms > 5 * MINUTE_MS
        # DCGM's allowance for each lane and minute, which doubles with each generation.
        lanes, generation = (
            np.nan_to_num(now["pcie_width"], nan=16),
            np.nan_to_num(now["pcie_generation"], nan=4),
        )
        allowed_replays = np.ceil(0.48 * lanes * 2 ** (generation.clip(3) - 3))
        too_hot = (now["temperature_margin_c"] <= 0) | (now["temperature_c"] >= now["slowdown_temperature_c"])
        remapping = (now["remap_pending"] > 0) | (now["remap_failed"] > 0)
        rules: tuple[tuple[str, str, Mask, float], ...] = (
            ("common", "memory_errors", now["ecc_uncorrected"] > 0, 0),
            ("common", "overheating", now["temperature_c"] > 85, 5),
            ("common", "throttling", reasons & 0xFC > 0, 5),
            ("common", "memory_leak", now["memory_used_mib"] > 0.95 * now.total_mib, 5),
            ("common", "idle_holding", now["utilization_pct"] < 5, 15),
            ("common", "link_errors", replays[0] > 0, 0),
            ("common", "node_silent", node_silent, 0),
            ("careful", "memory_errors", (uncorrected[0] > 0) | remapping, 0),
            ("careful", "overheating", too_hot, 0),
            ("careful", "throttling", reasons & 0xC8 > 0, 5),
            ("careful", "memory_leak", self._fills_within_an_hour(), 15),
            ("careful", "idle_holding", (now["utilization_pct"] == 0) & (now.run > 0) & ~relabelled, 30),
            ("careful", "hang", self._spinning(), 110 / 60),
            ("careful", "imbalance", self._behind_peers(), 10),
            ("careful", "link_errors", replays[1] > allowed_replays, 0),
            ("careful", "node_silent", node_silent, 0),
            ("careful", "gpu_lost", now.node_seen_ms - now.seen_ms > 5 * MINUTE_MS, 0),
        )
        for pack, kind, true, for_min in rules:
            if (pack, kind) not in self._false_at_ms:
                self._false_at_ms[pack, kind] = np.full(now.room, float(self._now_ms - _SCRAPE_MS))
            false_at_ms = self._false_at_ms[pack, kind]
            false_at_ms[~true] = self._now_ms
            if len(firing := (false_at_ms <= self._now_ms - _SCRAPE_MS - for_min * MINUTE_MS).nonzero()[0]):
                self._fire(pack, kind, firing.tolist(), self._now_ms)

    def _fills_within_an_hour(self) -> Mask:
        """`predict_linear` over the last hour, worked out anew each minute."""
        self._memory_mib[self._scrapes % _FIT_SCRAPES] = self._scrape["memory_used_mib"]
        if self._scrapes % 2:
            known = (~np.isnan(self._memory_mib)).astype(float)
            when = -((self._scrapes - np.arange(_FIT_SCRAPES)) % _FIT_SCRAPES)
            powers = np.stack([when**0, when, when**2]).astype(float)
            (count, sum_x, sum_xx), (sum_y, sum_xy) = (
                powers @ known,
                powers[:2] @ np.nan_to_num(self._memory_mib),
            )
            slope = (count * sum_xy - sum_x * sum_y) / np.maximum(count * sum_xx - sum_x**2, 1)
            latest_mib = (sum_y - slope * sum_x) / np.maximum(count, 1)
            # On less than the hour, every job's start-up would fire it.
            whole = count >= 0.95 * _FIT_SCRAPES
            self._filling = whole & (latest_mib + slope * _FIT_SCRAPES >= self._scrape.total_mib)
        return self._filling

    def _spinning(self) -> Mask:
        """sichek's rule. A condition on a metric that the source lacks is waived."""
        now = self._scrape
        moving = (
            (now["memory_activity_pct"] >= 5) | (now["pcie_rx_mib_s"] >= 300) | (now["pcie_tx_mib_s"] >= 300)
        )
        weak = now["power_w"] < np.where(now.is_h100, 160, 100)
        fast = now["sm_clock_mhz"] > np.where(now.is_h100, 1900, 1400)
        spinning: Mask = (now["utilization_pct"] > 95) & weak & fast & ~moving
        return spinning

    def _behind_peers(self) -> Mask:
        now = self._scrape
        work = np.where(np.isnan(now["sm_activity_pct"]), now["utilization_pct"], now["sm_activity_pct"])
        run = np.where(np.isnan(work), 0, now.run)
        peers, total = np.bincount(run)[run] - 1, np.bincount(run, np.nan_to_num(work))[run]
        behind: Mask = (run > 0) & (work * peers < 0.75 * (total - work))
        return behind

    def _fire(self, pack: str, kind: str, slots: list[int], at_ms: int) -> None:
        now, groups = self._scrape, defaultdict(list)
        for slot in slots:
            groups[(kind in _BY_WORKLOAD and now.workloads[slot]) or now.names[slot][0]].append(slot)
        for group, own in groups.items():
            if at_ms - self._fired_at_ms.get((pack, kind, group), -_KEEP_FIRING_MS - 1) > _KEEP_FIRING_MS:
                gpus = tuple(now.names[slot] for slot in own)
                nodes = tuple(dict.fromkeys(node for node, _ in gpus))
                self.alerts[pack].append(Alert(kind, at_ms, now.workloads[own[0]], nodes, gpus))
            self._fired_at_ms[pack, kind, group] = at_ms
