"""A made-up month of faults and runs, with planted lemons and with innocent nodes that look like them."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS
from schemas.events import GpuInfo
from schemas.goodput import RunTime
from schemas.incidents import DRILL_SUFFIX, GpuRef, Incident
from schemas.ledger import Account, PoolChange, PoolGpus
from schemas.nodes import NodeObserved, Observation
from schemas.runs import RunGpu
from schemas.store import Commit, NodeGpus, Output
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from warpvane.simulator.past_faults import FAULTS, past_attempt, past_fault, past_outage

CLUSTER, DAYS, GPUS = "simulated", 30, 8
START_MS = 20_000 * DAY_MS
END_MS = START_MS + DAYS * DAY_MS
# Each model's share of the fleet, and a fully loaded node's failures in a month.
_MODELS = {"A100": (0.4, 0.12), "H100": (0.45, 0.3), "B200": (0.15, 0.9)}
_LEMON_SHARE, _DECOY_SHARE = 0.005, 0.01
_USERS, _RUN_HOURS = 60, 14
LEMONS = ("node", "card", "jobs")
DECOYS = ("busy", "recurring", "cascade", "drills", "false", "maintenance", "buggy user")
_CAUSES = [cause for cause in FAULTS if cause.startswith("Xid")]


@dataclass
class Node:
    name: str
    model: str
    load: float
    role: str = ""
    out_ms: list[tuple[int, int]] = field(default_factory=list)
    fault_ms: list[int] = field(default_factory=list)

    def gpu(self, index: int) -> GpuRef:
        return GpuRef(self.name, index, f"GPU-{self.name}-{index}")


class Month:
    def __init__(self, seed: int, node_count: int, spread: float = 0.5, with_lemons: bool = True) -> None:
        """`spread` is the variance of sound nodes' rates of failure, over their squared mean."""
        self._rng = rng = np.random.default_rng(seed)
        self._spread, self._healthy = spread, Observation(scheduler="kubernetes", pool="main")
        models = rng.choice(list(_MODELS), node_count, p=[share for share, _ in _MODELS.values()])
        self.nodes = [Node(f"node-{n}", str(o), rng.uniform(0.1, 0.8)) for n, o in enumerate(models)]
        roles = [*LEMONS * round(with_lemons * max(node_count * _LEMON_SHARE, 1))]
        roles += DECOYS * round(max(node_count * _DECOY_SHARE, 1))
        for node, role in zip(self.nodes, roles, strict=False):
            node.role, node.load = role, 0.98 if role == "busy" else node.load
        self.output = Output()
        # By user, the share of runs that fail by themselves.
        self._bug_rates = rng.beta(1.2, 8, _USERS)
        for node in self.nodes:
            self._install(node)
            self._add_faults(node)
            self._add_runs(node)
        self._add_fleet_wide_faults()
        self._add_big_jobs()
        self.output.nodes.sort(key=lambda each: each.at_ms)

    def store(self, database: Database) -> None:
        store = SqlStore(database, Prices(PriceSettings()))
        store.commit(Commit(CLUSTER, store.claim(CLUSTER).epoch, 0, 1, END_MS, self.output, [], None))

    def add_run_times(self) -> None:
        """For the two weeks that a report reads. Every run is busy throughout."""
        for each in self.output.attempts.values():
            account = Account(each.held[0].model, each.user, each.workload, each.user, pool="main")
            hours_ms = range(each.started_ms // HOUR_MS * HOUR_MS, min(each.ended_ms or 0, END_MS), HOUR_MS)
            self.output.run_times += (
                RunTime(hour_ms, 60, account, each.run, "busy", len(each.held) * HOUR_MS)
                for hour_ms in hours_ms
                if hour_ms >= END_MS - 15 * DAY_MS
            )

    def _install(self, node: Node) -> None:
        at_ms, refs = START_MS - DAY_MS, map(node.gpu, range(GPUS))
        cards = tuple(GpuInfo(str(o.uuid), index=o.index, uuid=o.uuid, model=node.model) for o in refs)
        self.output.inventories.append(NodeGpus(node.name, at_ms, cards, None))
        self.output.pool_changes.append(
            PoolChange(node.name, at_ms, (PoolGpus("main", node.model, "", GPUS),))
        )
        self.output.nodes.append(NodeObserved(node.name, at_ms, self._healthy))

    def _times_ms(self, count: int) -> list[int]:
        return sorted(map(int, self._rng.integers(START_MS, END_MS - HOUR_MS, count)))

    def _fault(self, gpu: GpuRef, cause: str, at_ms: int, lasts_ms: int, **fields: Any) -> Incident:
        incident = past_fault(CLUSTER, gpu, cause, at_ms, at_ms + lasts_ms, pool="main", **fields)
        self.output.incidents[incident.id] = incident
        return incident

    def _close(self, node: Node, start_ms: int, end_ms: int, incident: Incident | None = None) -> None:
        node.out_ms.append((start_ms - HOUR_MS, end_ms))
        self.output.nodes += past_outage(node.name, self._healthy, start_ms, end_ms, incident)

    def _add_faults(self, node: Node) -> None:
        rng, usual = self._rng, _MODELS[node.model][1] * (0.2 + 0.8 * node.load)
        rate = usual * rng.gamma(1 / self._spread, self._spread)
        if node.role in ("node", "card"):
            rate += rng.uniform(3, 10)
        bad_card = int(rng.integers(GPUS))
        if node.role == "maintenance":
            for start_ms in range(START_MS + DAY_MS, END_MS - DAY_MS, 4 * DAY_MS):
                self._close(node, start_ms, start_ms + 8 * HOUR_MS)
                self._fault(node.gpu(bad_card), "Xid 119", start_ms + 2 * HOUR_MS, HOUR_MS)
        for at_ms in self._times_ms(rng.poisson(rate)):
            out_ms = int(min(rng.lognormal(1.3, 1), 72) * HOUR_MS) + 10 * MINUTE_MS
            if any(start_ms <= at_ms + out_ms and at_ms <= end_ms for start_ms, end_ms in node.out_ms):
                continue
            gpu = node.gpu(bad_card if node.role == "card" else int(rng.integers(GPUS)))
            incident = self._fault(gpu, str(rng.choice(_CAUSES)), at_ms, out_ms)
            self._close(node, at_ms + 5 * MINUTE_MS, at_ms + out_ms, incident)
            node.fault_ms.append(at_ms)
        gpu, [first_ms] = node.gpu(bad_card), self._times_ms(1)
        if node.role == "recurring":
            for number in range(8):
                self._fault(gpu, "Xid 74", first_ms + number * 9 * HOUR_MS, HOUR_MS)
        elif node.role == "cascade":
            for number in range(GPUS):
                self._fault(node.gpu(number), _CAUSES[number % 4], first_ms + number * MINUTE_MS, HOUR_MS)
        elif node.role in ("drills", "false"):
            marks = {
                "drills": {"subject": node.name + DRILL_SUFFIX},
                "false": {"resolution": "false_positive"},
            }
            for at_ms in self._times_ms(8):
                self._fault(gpu, "Xid 79", at_ms, HOUR_MS, **marks[node.role])

    def _run(
        self, nodes: list[Node], span_ms: tuple[int, int], user: str, workload: str, fails: bool
    ) -> None:
        gpus = {o.name: tuple(RunGpu(o.gpu(n), o.model) for n in range(GPUS)) for o in nodes}
        run, outcome = f"run-{len(self.output.attempts)}", "failed" if fails else "succeeded"
        attempt = past_attempt(CLUSTER, run, gpus, span_ms, outcome, user=user, workload=workload)  # type: ignore[arg-type]
        self.output.attempts[attempt.id] = attempt

    def _add_runs(self, node: Node) -> None:
        rng, at_ms = self._rng, START_MS
        # Sound nodes differ in their jobs' luck too, and each has a few regular users.
        luck, regulars = rng.gamma(12, 1 / 12), rng.integers(_USERS, size=4)
        harm = rng.uniform(0.4, 0.8) if node.role == "jobs" else 0
        while (at_ms := at_ms + int(rng.exponential(_RUN_HOURS * (1 / node.load - 1)) * HOUR_MS)) < END_MS:
            user = int(rng.choice(regulars) if rng.random() < 0.4 else rng.integers(_USERS))
            end_ms = at_ms + int(rng.exponential(_RUN_HOURS) * HOUR_MS) + MINUTE_MS
            fails = rng.random() < self._bug_rates[user] * luck or rng.random() < harm
            if hit_ms := [each for each in node.fault_ms if at_ms < each < end_ms]:
                end_ms, fails = hit_ms[0] + 30_000, True
            if not any(start_ms + HOUR_MS <= at_ms <= until_ms for start_ms, until_ms in node.out_ms):
                self._run([node], (at_ms, end_ms), f"user-{user}", f"job-{rng.integers(4)}", fails)
            at_ms = end_ms
        if node.role == "buggy user":
            user = int(rng.integers(_USERS))
            for number, at_ms in enumerate(self._times_ms(60)):
                self._run([node], (at_ms, at_ms + MINUTE_MS), f"user-{user}", f"sweep-{number}", True)

    def _add_fleet_wide_faults(self) -> None:
        """One rack's power fails again and again."""
        for at_ms in self._times_ms(6):
            for number, node in enumerate(self.nodes[-8:]):
                node.role = "rack"
                self._fault(node.gpu(0), "power brake", at_ms + number * 5_000, HOUR_MS)

    def _add_big_jobs(self) -> None:
        """Several users' large jobs keep failing on the same reserved nodes."""
        for node in (nodes := self.nodes[-24:-8]):
            node.role = "big jobs"
        for number, at_ms in enumerate(self._times_ms(30)):
            self._run(nodes, (at_ms, at_ms + 10 * MINUTE_MS), f"user-{number % 10}", "pretrain", True)
