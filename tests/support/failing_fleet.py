"""A month of a small fleet's faults, outages and runs, written through the real store."""

from decimal import Decimal

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS, to_datetime
from schemas.events import GpuInfo
from schemas.incidents import GpuRef
from schemas.ledger import PoolChange, PoolGpus
from schemas.nodes import NodeObserved, Observation
from schemas.runs import RunGpu
from schemas.store import Commit, NodeGpus, Output
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.dashboard_fleet import BILLING, END_MS
from warpvane.simulator.past_faults import past_attempt, past_fault, past_outage

START_MS = END_MS - 30 * DAY_MS
PERIOD = "--since", to_datetime(START_MS).isoformat(), "--until", to_datetime(END_MS).isoformat()
HEALTHY = Observation(scheduler="kubernetes", pool="train")


def day_ms(day):
    return START_MS + int(day * DAY_MS)


class FailingFleet:
    def __init__(self, database, nodes=20):
        self.database, self.output = database, Output()
        for number in range(nodes):
            self.add_node(f"n{number}")

    def add_node(self, node, model="H100", pool="train"):
        self.install(node, -1)
        self.move(node, -1, pool, model)
        self.output.nodes.append(NodeObserved(node, day_ms(-1), HEALTHY))

    def move(self, node, day, pool, model="H100"):
        self.output.pool_changes.append(PoolChange(node, day_ms(day), (PoolGpus(pool, model, "", 2),)))

    def install(self, node, day, first_card=None):
        uuids = first_card or f"GPU-{node}-0", f"GPU-{node}-1"
        cards = tuple(GpuInfo(uuid, index=index, uuid=uuid) for index, uuid in enumerate(uuids))
        self.output.inventories.append(NodeGpus(node, day_ms(day), cards, None))

    def fault(self, node, day, index=0, cause="Xid 79", hours=1, is_taken_out=False, **fields):
        at_ms, end_ms = day_ms(day), day_ms(day) + int(hours * HOUR_MS)
        incident = past_fault("prod", GpuRef(node, index), cause, at_ms, end_ms, **{"pool": "train"} | fields)
        self.output.incidents[incident.id] = incident
        if is_taken_out:
            self.output.nodes += past_outage(node, HEALTHY, at_ms + 6 * MINUTE_MS, end_ms, incident)
        return incident

    def maintain(self, node, day, hours):
        self.output.nodes += past_outage(node, HEALTHY, day_ms(day), day_ms(day) + hours * HOUR_MS)

    def go_down(self, node, day, minutes):
        down = Observation(scheduler="kubernetes", pool="train", is_down=True)
        back_ms = day_ms(day) + minutes * MINUTE_MS
        self.output.nodes += NodeObserved(node, day_ms(day), down), NodeObserved(node, back_ms, HEALTHY)

    def run(self, nodes, day, user, fails=False, hours=1, workload="train"):
        gpus = {node: (RunGpu(GpuRef(node, 0)), RunGpu(GpuRef(node, 1))) for node in nodes}
        span_ms, name = (day_ms(day), day_ms(day) + hours * HOUR_MS), f"run-{len(self.output.attempts)}"
        outcome = "failed" if fails else "succeeded"
        attempt = past_attempt("prod", name, gpus, span_ms, outcome, user=user, workload=workload)
        self.output.attempts[attempt.id] = attempt

    def store(self, currency="USD"):
        store = SqlStore(
            self.database, Prices(PriceSettings({"H100": Decimal(4)}, currency=currency), BILLING)
        )
        self.output.nodes.sort(key=lambda each: each.at_ms)
        self.output.inventories.sort(key=lambda each: each.at_ms)
        store.commit(Commit("prod", store.claim("prod").epoch, 0, 0, END_MS, self.output, [], None))
        self.output = Output()
