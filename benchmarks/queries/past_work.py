"""The made-up past of runs, goodput, nodes and automation. It builds on the tables that filling.py makes."""

from datetime import UTC, datetime
from decimal import Decimal

import msgspec

from schemas.goodput import MEASURES
from sinks.database.reclaim_log import Eviction, PodRef, Victim, Work
from sinks.database.repair_log import Repair, RepairFault
from sinks.database.retention.settings import RetentionSettings

_LOST = {"waiting": "busy_ms / 50", "slowdown": "busy_ms / 100", "start_up": "idle_ms / 4"}
_AMOUNTS = [_LOST.get(name, f"{name}_ms" if name in ("busy", "idle") else "0") for name in MEASURES]
_OWNER = """cluster, key, model, namespace, workload, team, user_name, cost_centre, pool, capacity, project,
    usd_per_hour, priced, currency"""
_MEASURES = ", ".join(f"{name}_ms" for name in MEASURES)
_GOODPUT_DAYS = f"""
INSERT INTO goodput_days (day, stored_at, {_OWNER}, {_MEASURES})
SELECT day, day, {_OWNER}, {", ".join(_AMOUNTS)} FROM (
    SELECT day, cluster, min(key) AS key, model, namespace, workload, team, user_name, cost_centre, pool,
        capacity, project, usd_per_hour, priced, currency,
        sum(gpu_ms) FILTER (WHERE state = 'busy') AS busy_ms,
        sum(gpu_ms) FILTER (WHERE state = 'idle') AS idle_ms
    FROM ledger_days WHERE starts_with(workload, 'job-') GROUP BY day, {_OWNER.replace("key, ", "")}
) booked
ORDER BY day, cluster, key
"""
_GOODPUT_HOURS = f"""
INSERT INTO goodput_hours (hour, stored_at, minute, minutes, run, {_OWNER}, {_MEASURES})
SELECT hour, hour, 0, 60, concat(workload, '-', floor(extract(epoch FROM hour) / 21600)), {_OWNER},
    {", ".join(f"{name}_ms / 24" for name in MEASURES)}
FROM clock,
    generate_series(CAST(today - :days AS timestamptz), today + interval '23 hours', interval '1 hour') hour,
    LATERAL (
        SELECT * FROM goodput_days WHERE day = CAST(hour AS date) AND starts_with(workload, 'job-') OFFSET 0
    ) d
"""
# For each size of workload and each node, the GPUs of a run that begins on that node.
_SEATS = """
CREATE TEMPORARY TABLE seats ON COMMIT DROP AS
SELECT cluster, gpus, row_number() OVER (PARTITION BY cluster, gpus ORDER BY first) - 1 AS turn,
    count(*) OVER (PARTITION BY cluster, gpus) AS turns, min(node) AS node,
    jsonb_object_agg(node, held) AS held
FROM (
    SELECT f.cluster, gpus, f.slot AS first, s.node, jsonb_agg(jsonb_build_object('model', s.model, 'ref',
        jsonb_build_object('node', s.node, 'index', s.gpu_index, 'uuid', s.uuid, 'pci', s.pci))) AS held
    FROM (SELECT DISTINCT gpus FROM assignments) sizes, slots f, generate_series(0, gpus - 1) step, slots s
    WHERE f.gpu_index = 0 AND s.slot = f.slot + step AND s.cluster = f.cluster
    GROUP BY 1, 2, 3, 4
) by_node
GROUP BY cluster, gpus, first
"""
# Each workload runs four times a day, for as long as runs are kept. One in 20 fails, some by hardware.
_RUNS = f"""
INSERT INTO run_attempts (id, cluster, run, namespace, workload, team, gpus, restarts, started_at, ended_at,
    outcome, cause, is_followed, attempt, verdict, stored_at)
SELECT id, a.cluster, run, team, workload, team, a.gpus, 0, started_at, ended_at, outcome, cause, false,
    jsonb_build_object('id', id, 'cluster', a.cluster, 'run', run, 'source', 'kubernetes', 'namespace', team,
        'workload', workload, 'team', team, 'pool', pool, 'started_ms', start_ms, 'ended_ms', end_ms,
        'exit', jsonb_build_object('at_ms', end_ms, 'outcome', outcome), 'gpus', held, 'is_followed', false),
    jsonb_strip_nulls(jsonb_build_object('cause', cause,
        'blamed_nodes', CASE cause WHEN 'hardware' THEN jsonb_build_array(node) END)),
    ended_at
FROM clock, generate_series({4 * RetentionSettings().runs_days}, 1, -1) ago, assignments a,
    LATERAL (SELECT CAST(floor(extract(epoch FROM now) / 21600) AS bigint) - ago AS quarter) q,
    LATERAL (SELECT hashint8(quarter * 100003 + n) & 2147483647 AS luck, quarter * 21600000 AS start_ms,
        (quarter + 1) * 21600000 AS end_ms, to_timestamp(quarter * 21600) AS started_at,
        to_timestamp((quarter + 1) * 21600) AS ended_at) t,
    LATERAL (SELECT concat('job-', n, '-', (today - CAST(started_at AS date)) / renamed_days) AS workload,
        CASE WHEN luck % 400 = 0 THEN 'hardware' WHEN luck % 20 = 0 THEN 'application' END AS cause) w,
    LATERAL (SELECT concat(workload, '-', quarter) AS run, left(md5(concat(n, '-', quarter)), 16) AS id,
        CASE WHEN cause IS NULL THEN 'succeeded' ELSE 'failed' END AS outcome) r,
    (SELECT DISTINCT cluster, gpus, turns FROM seats) sizes,
    LATERAL (
        SELECT node, held FROM seats
        WHERE cluster = a.cluster AND gpus = a.gpus AND turn = luck / 400 % sizes.turns OFFSET 0
    ) s
WHERE sizes.cluster = a.cluster AND sizes.gpus = a.gpus
"""
_RUN_NAMES = """
INSERT INTO attempt_names (attempt_id, field, name, at)
SELECT id, 'pod', run || '-0', started_at FROM run_attempts WHERE starts_with(workload, 'job-')
UNION ALL SELECT id, 'node', jsonb_object_keys(attempt -> 'gpus'), ended_at FROM run_attempts
WHERE starts_with(workload, 'job-') AND cause IS NOT NULL
"""
# Each node is out of service for two hours a month.
_OUTAGES = """
CREATE TEMPORARY TABLE outages ON COMMIT DROP AS
SELECT cluster, node, pool, month, left(md5(concat(cluster, node, month)), 16) AS id,
    now - (30 * month - abs(hashtext(concat(cluster, node, month))) % 700 / 24.0) * interval '1 day' AS at
FROM clock, node_states, generate_series(1, :days / 30) month
"""
_NODE_CHANGES = """
INSERT INTO node_changes (cluster, node, at, previous_state, state, out_of_service, source, by, reason,
    incident_ids, pool, stored_at)
SELECT cluster, node, at + hours * interval '1 hour' AS moment, previous, state, hours < 2,
    'scheduler', '', '', '[]', pool, at
FROM outages, (VALUES (0, 'in_service', 'failed'), (1, 'failed', 'in_repair'), (2, 'in_repair', 'in_service'))
    steps(hours, previous, state)
ORDER BY moment
"""


def _log(table: str, action: str, steps: str) -> str:
    return f"""
INSERT INTO {table} (cluster, action_id, at, step, account, summary, action)
SELECT cluster, id, at + number * interval '1 minute' AS moment, step, 'benchmark', step,
    CAST(:{action} AS jsonb) || jsonb_build_object('id', id)
FROM outages, unnest(string_to_array('{steps}', ' ')) WITH ORDINALITY steps(step, number)
WHERE month % 4 = 1 ORDER BY moment
"""


STEPS = {
    "goodput": [_GOODPUT_DAYS, "ANALYZE goodput_days", _GOODPUT_HOURS],
    "runs": [_SEATS, "CREATE INDEX ON seats (cluster, gpus, turn)", "ANALYZE seats", _RUNS, _RUN_NAMES],
    "nodes and automation": [
        *(_OUTAGES, "DELETE FROM node_changes", _NODE_CHANGES),
        _log("reclaim_log", "eviction", "evicted placed"),
        _log("repair_log", "repair", "cordoning draining repairing checking returned"),
    ],
}


def logged_actions() -> dict[str, str]:
    """The one eviction and the one repair that the logs repeat, as JSON."""
    at, rate = datetime.now(UTC), Decimal("55.04")
    pods = (PodRef("job-0", "uid", "h100-01"),)
    work = Work(namespace="team-0", workload="job", team="team-0", priority=0, pods=pods, gpus=8, since=at)
    unused = {
        "use": "idle",
        "utilization_pct": 0,
        "unused_per_hour": rate,
        "priced": True,
        "comes_back": False,
    }
    victim = msgspec.convert(msgspec.structs.asdict(work) | unused, Victim)
    eviction = Eviction(
        id="", acted_at=at, waiter=work, victims=(victim,), frees_gpus=8, saves_per_hour=rate, currency="USD"
    )
    fault = RepairFault(incident_id="", kind="xid", cause="", gpus=(), summary="", remedy="reboot")
    repair = Repair(
        node="h100-01", scheduler_name="h100-01", node_uid="", pool="h100", faults=(fault,), gpu_count=8
    )
    return {
        "eviction": msgspec.json.encode(eviction).decode(),
        "repair": msgspec.json.encode(repair).decode(),
    }
