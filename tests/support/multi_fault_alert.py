"""An alert with several faults, stored among the dashboard's made-up clusters."""

from contextlib import closing
from datetime import timedelta

from msgspec.structs import replace

from schemas.clock import to_datetime
from schemas.incidents import Fault, GpuRef, Incident, Severity
from sinks.database.connection import Database
from sinks.incidents.rows import write_incidents
from sinks.ledger.prices import Prices
from tests.support.dashboard_fleet import END_MS, PRICES, gpu_id

ALERT, OURS, THEIRS = "fa01", "fa02", "fa03"
BEGAN = to_datetime(END_MS) - timedelta(minutes=9)


def fault(node, index, cause, action, minutes=0, **more):
    at = BEGAN + timedelta(minutes=minutes)
    usual = {"incident_id": ALERT, "kind": "throttling", "severity": Severity.WARNING, "blame": "hardware"}
    gpus = (GpuRef(node, index, gpu_id(node, index)),)
    return Fault(
        node=node, gpus=gpus, cause=cause, action=action, started_at=at, raised_at=at, **usual | more
    )


LOCKED = fault(
    *("hot-1", 0, "locked clock", "Unlock it with `nvidia-smi -i 0 --reset-gpu-clocks`."),
    summary="GPU 0 on hot-1 runs 21% below its peers.",
    facts={"sm_clock_mhz": 1500},
    earlier_workloads=("secret/earlier",),
)
BRAKED = fault(
    *("hot-1", 1, "power brake", "Check the power supplies.", 4),
    summary="GPU 1 on hot-1 runs 70% below its peers.",
    facts={"sm_clock_mhz": 600},
    severity=Severity.CRITICAL,
)
SECRET = {"workload": "secret-job", "namespace": "secret-space", "team": "secret-team"}
MEMBERS = (
    fault("hot-2", 0, "locked clock", "Unlock its clocks.", 5, incident_id=OURS, link="same_fault"),
    fault("sliced-1", 0, "thermal", "Check its fans.", 6, incident_id=THEIRS, link="gathering", **SECRET),
)


def incident(first, *others, **more):
    same = "kind", "gpus", "severity", "blame", "cause", "action", "summary", "facts", "started_at"
    fields = {name: getattr(first, name) for name in (*same, "workload", "namespace", "team")}
    fields |= {"id": first.incident_id, "subject": first.incident_id, "cluster": "prod", "revision": 1}
    fields |= {"nodes": (first.node,), "faults": (replace(first, link=None), *others), "pool": "train"}
    return Prices(PRICES).apply(Incident(opened_at=BEGAN, updated_at=BEGAN, **fields | more))


def alert(**more):
    whole = {"gpus": LOCKED.gpus + BRAKED.gpus, "severity": Severity.CRITICAL, "occurrences": 5}
    return incident(LOCKED, BRAKED, *MEMBERS, **whole | more)


def store_faults(url, **more):
    ours, theirs = (incident(each, caused_by=ALERT, link=each.link) for each in MEMBERS)
    changes = [("opened", incident(LOCKED)), ("changed", alert(revision=2, **more))]
    with closing(Database(url)) as database, database.transaction() as connection:
        write_incidents(
            database, connection, [changes[-1][1], ours, replace(theirs, pool="slices")], changes, False
        )
    return url


def store(database, *incidents):
    with database.transaction() as connection:
        write_incidents(database, connection, incidents, [], False)


def plain(id, **fields):
    """Its sentence names nothing."""
    nothing = {"summary": "Something is wrong.", "faults": (), "gpus": (), "nodes": (), "cause": None}
    return incident(replace(LOCKED, incident_id=id), **nothing | fields)
