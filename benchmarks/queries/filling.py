"""A year of a busy fleet, made up inside Postgres around a simulated present and the demo's incidents."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from sqlalchemy import Connection, MetaData, Table, insert, select, text

from benchmarks.queries import past_work
from benchmarks.queries.page import INCIDENT_ID, SERIAL
from benchmarks.queries.present import store_the_present
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from sinks.incidents.handling import handle
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import ClusterRunner
from warpvane.simulator.demo import demo_fleet

DAYS = 365
_DEMO_START_MS = 1_772_442_000_000


class Size(NamedTuple):
    gpus: int = 10_000
    incidents: int = 1_000_000


# One workload for every ten GPUs, holding 84% of them, across 4 clusters, 2 models and 40 teams.
_ASSIGNMENTS = """
CREATE TEMPORARY TABLE assignments ON COMMIT DROP AS
SELECT n, 'cluster-' || n % 4 AS cluster, 'team-' || n / 7 % 40 AS team,
    (ARRAY['NVIDIA H100 80GB HBM3', 'NVIDIA A100-SXM4-80GB'])[1 + n / 4 % 2] AS model,
    (ARRAY[6.88, 3.4309])[1 + n / 4 % 2] AS rate, (ARRAY['h100', 'a100'])[1 + n / 4 % 2] AS pool,
    CASE WHEN n / 8 % 2 = 0 THEN 1 ELSE 30 END AS renamed_days,
    CASE WHEN n % 40 < 20 THEN 1 WHEN n % 40 < 30 THEN 2 WHEN n % 40 < 35 THEN 8 WHEN n % 40 < 39 THEN 32
        ELSE 128 END AS gpus
FROM generate_series(0, :gpus / 10 - 1) n
"""
# Each is both busy and idle in every hour. Half take a new name each day, and the others each month.
_DAILY = """
INSERT INTO ledger_days
    (day, cluster, key, model, namespace, workload, team, state, usd_per_hour, priced, pool, gpu_ms)
SELECT day, cluster, left(md5(concat(model, workload, state)), 16) AS key, model, team, workload, team, state,
    rate, true, pool, 24 * gpu_ms
FROM (
    SELECT CAST(today - back AS date) AS day, cluster, model, team, state, rate, pool,
        concat('job-', n, '-', back / renamed_days) AS workload,
        CAST(gpus AS bigint) * CASE state WHEN 'idle' THEN idle_ms ELSE 3600000 - idle_ms END AS gpu_ms
    FROM clock, generate_series(0, :days) back, assignments, unnest(ARRAY['busy', 'idle']) state,
        LATERAL (SELECT 1 + (CAST(n AS bigint) * 7919 + back * 104729) % 1200000 AS idle_ms) idle
    UNION ALL
    SELECT today - back, cluster, model, '', 'unallocated', rate, pool, '',
        (:gpus - (SELECT sum(gpus) FROM assignments)) * 3600000 / 8
    FROM clock, generate_series(0, :days) back,
        (SELECT DISTINCT cluster, model, rate, pool FROM assignments) pools
) booked
ORDER BY day, cluster, key
"""
_HOURLY = """
INSERT INTO ledger
    (hour, cluster, key, model, namespace, workload, team, state, usd_per_hour, priced, pool, gpu_ms)
SELECT hour, d.* FROM clock,
    generate_series(CAST(today - :days AS timestamptz), today + interval '23 hours', interval '1 hour') hour,
    LATERAL (
        SELECT cluster, key, model, namespace, workload, team, state, usd_per_hour, priced, pool, gpu_ms / 24
        FROM ledger_days WHERE day = CAST(hour AS date) OFFSET 0
    ) d
"""
_MONTHLY = """
INSERT INTO ledger_months
    (month, cluster, key, model, namespace, team, state, usd_per_hour, priced, pool, gpu_ms, stored_at)
SELECT date_trunc('month', day), cluster, left(md5(concat(model, team, state)), 16), model, namespace, team,
    state, usd_per_hour, priced, pool, sum(gpu_ms), max(day)
FROM ledger_days GROUP BY 1, cluster, model, namespace, team, state, usd_per_hour, priced, pool
"""
_POOLS = """
INSERT INTO ledger_pools (hour, cluster, key, model, state, usd_per_hour, priced, pool, gpu_ms)
SELECT day + step * interval '1 hour', cluster, concat(model, state), model, state, usd_per_hour, priced,
    pool, gpu_ms
FROM generate_series(0, 23) step, (
    SELECT day, cluster, model, state, usd_per_hour, priced, pool, sum(gpu_ms) / 24 AS gpu_ms
    FROM ledger_days GROUP BY day, cluster, model, state, usd_per_hour, priced, pool
) d
ORDER BY 1
"""
# Each node joins at a moment of its own.
_POOL_CHANGES = """
UPDATE pool_changes
SET changed_at = changed_at - (30 + abs(hashtext(cluster || node)) % 8040 / 24.0) * interval '1 day'
"""
_SLOTS = """
CREATE TEMPORARY TABLE slots ON COMMIT DROP AS
SELECT row_number() OVER (ORDER BY cluster, node, gpu_index) - 1 AS slot, * FROM gpu_placements
"""
# Every twentieth card was replaced half way through the year.
_CARDS = """
UPDATE gpu_placements p SET serial = CAST(:serial AS bigint) + slot,
    seen_from = CASE WHEN slot % 20 = 19 THEN middle ELSE start END
FROM clock, slots WHERE slots.key = p.key
"""
_EARLIER_CARDS = """
INSERT INTO gpu_placements (key, cluster, node, gpu_index, pci, uuid, serial, model, seen_from, seen_until)
SELECT left(md5(key), 16), cluster, node, gpu_index, pci, 'GPU-' || CAST(md5(key) AS uuid),
    CAST(:serial AS bigint) + :gpus + slot, model, start, middle
FROM clock, slots WHERE slot % 20 = 19
"""
# No card of this fleet has the demo's UUIDs, so the copies name their GPUs by index.
_WITHOUT_UUIDS = """
UPDATE model_incidents
SET state = CAST(regexp_replace(CAST(state AS text), '"GPU-[^"]+"', 'null', 'g') AS jsonb)
"""
# Evenly through the year, each for 5 minutes to 2 hours. One in 2,000 never ends, the last 40 have
# yet to, and every third alert is answered.
_PLAN = """
CREATE TEMPORARY TABLE plan ON COMMIT DROP AS
SELECT n, CASE WHEN n = :incidents - 100 THEN :incident_id ELSE left(md5(concat(n)), 16) END AS id,
    m.id AS model_id, slot, cluster, node, gpu_index, opened_at,
    CASE WHEN n % 2000 > 0 AND n < :incidents - 40 AND ends_at < now THEN ends_at END AS resolved_at,
    CASE WHEN m.alerted_at IS NOT NULL AND luck % 3 = 0 THEN
        CASE WHEN luck % 30 = 0 THEN 'false_positive' ELSE 'acknowledged' END END AS handled
FROM clock, generate_series(1, :incidents) n,
    LATERAL (SELECT hashint4(n) & 2147483647 AS luck,
        start + (now - start) / :incidents * n AS opened_at) a,
    LATERAL (SELECT luck / 30 % :gpus AS place,
        opened_at + (5 + luck % 115) * interval '1 minute' AS ends_at) b,
    (SELECT id, alerted_at, row_number() OVER (ORDER BY id) - 1 AS turn, count(*) OVER () AS models
        FROM model_incidents) m, slots
WHERE m.turn = n % m.models AND slot = place
ORDER BY n
"""
_INCIDENTS = """
INSERT INTO incidents (id, cluster, kind, subject, severity, namespace, workload, team, started_at, opened_at,
    alerted_at, resolved_at, closed_at, resolution, caused_by, summary, action, wasted_usd, state, blame,
    revision, handled)
SELECT p.id, p.cluster, kind, p.id, severity, 'team-' || slot % 40,
    concat('job-', slot % 1000, '-', n / 3000),
    'team-' || slot % 40, p.opened_at - interval '5 minutes', p.opened_at,
    CASE WHEN alerted_at IS NOT NULL THEN p.opened_at END, p.resolved_at, p.resolved_at,
    CASE WHEN p.resolved_at IS NOT NULL THEN COALESCE(NULLIF(p.handled, 'acknowledged'), 'recovered') END,
    CASE WHEN caused_by IS NOT NULL THEN left(md5(concat(n - 1)), 16) END, summary, action, wasted_usd,
    CAST(regexp_replace(
        regexp_replace(CAST(state AS text), '\\m(a100|h100|l40s)-\\d+', p.node, 'g'),
        '"2026-03-02T[^"]+"', CAST(to_json(p.opened_at) AS text), 'g'
    ) AS jsonb) || jsonb_build_object('id', p.id, 'cluster', p.cluster, 'subject', p.id,
        'resolved_at', p.resolved_at, 'resolution', CASE WHEN p.resolved_at IS NOT NULL THEN 'recovered' END),
    blame, revision, p.handled
FROM plan p, LATERAL (SELECT * FROM model_incidents WHERE id = p.model_id OFFSET 0) m
"""
_NAMES = """
INSERT INTO incident_names (incident_id, field, name, opened_at)
SELECT id, field, name, opened_at FROM incidents, LATERAL (
    VALUES ('team', team), ('workload', workload), ('workload', namespace || '/' || workload)
    UNION SELECT 'node', jsonb_array_elements_text(state -> 'nodes')
) named(field, name)
WHERE subject = id
"""
_REVISIONS = """
INSERT INTO outbox (incident_id, revision, event, announced, happened_at, changed_at, handled)
SELECT p.id, revision, event, true, at, at, CASE WHEN revision = 2 THEN p.handled END
FROM plan p, LATERAL (
    SELECT revision, event, p.opened_at + (revision - 1) * interval '1 minute' AS at
    FROM model_outbox WHERE incident_id = p.model_id OFFSET 0
) m
"""
_BLAME = """
INSERT INTO incident_gpus
    (incident_id, number, cluster, node, gpu_index, pci, named_uuid, uuid, placement,
    opened_at, blame, adds_up)
SELECT p.id, m.number, c.cluster, c.node, c.gpu_index, c.pci, c.uuid, c.uuid, c.key,
    p.opened_at, m.blame, m.adds_up AND (p.resolved_at IS NULL OR p.handled IS DISTINCT FROM 'false_positive')
FROM plan p JOIN model_incident_gpus m ON m.incident_id = p.model_id
JOIN gpu_placements c ON (c.cluster, c.node) = (p.cluster, p.node)
    AND c.gpu_index = (p.gpu_index + m.number) % 8
    AND p.opened_at >= c.seen_from AND p.opened_at < COALESCE(c.seen_until, 'infinity')
ORDER BY n
"""
# Their nodes know of the open faults.
_FAULTS = """
UPDATE node_states n SET record = jsonb_set(record, '{observed,faults}', jsonb_build_array(
    jsonb_build_object('incident_id', i.id, 'kind', kind, 'is_critical', true, 'summary', summary)))
FROM plan p JOIN incidents i USING (id)
WHERE i.resolved_at IS NULL AND blame = 'hardware' AND (n.cluster, n.node) = (p.cluster, p.node)
"""
# The default 90 days' worth: each revision for the topic, and an alert's for Slack. 1 in 1,000 is refused.
_DELIVERIES = """
INSERT INTO deliveries (channel, key, reason, revision, state, attempts, created_at, happened_at, not_before)
SELECT channel, p.id, CASE channel WHEN 'slack' THEN 'alert' ELSE 'event' END, o.revision,
    CASE WHEN n % 1000 = 0 THEN 'refused' ELSE 'sent' END, 1, p.opened_at, p.opened_at, p.opened_at
FROM clock, unnest(ARRAY['anomaly-topic', 'slack']) channel, plan p
JOIN model_incidents m ON m.id = p.model_id JOIN model_outbox o ON o.incident_id = m.id
WHERE p.opened_at > now - interval '90 days' AND (channel <> 'slack' OR m.alerted_at IS NOT NULL)
ORDER BY n
"""
_CLOCK = """
CREATE TEMPORARY TABLE clock ON COMMIT DROP AS
SELECT now() AS now, current_date AS today, now() - :days * interval '1 day' AS start,
    now() - :days * interval '12 hours' AS middle
"""
_LEDGER = "ledger", "ledger_days", "ledger_months", "ledger_pools", "goodput_hours", "goodput_days"
_STEPS = {
    "workloads": [_CLOCK, "ANALYZE clock", _ASSIGNMENTS, "ANALYZE assignments", _SLOTS, "ANALYZE slots"],
    "the ledger": [
        *(f"TRUNCATE {', '.join(_LEDGER)}", _DAILY, "ANALYZE ledger_days"),
        *(_HOURLY, _MONTHLY, _POOLS, _POOL_CHANGES),
    ],
    "cards": [_CARDS, _EARLIER_CARDS, "ANALYZE gpu_placements"],
    "incidents": [_PLAN, "ANALYZE plan", _INCIDENTS, _NAMES, _BLAME, _FAULTS],
    "revisions and deliveries": [_REVISIONS, _DELIVERIES],
    **past_work.STEPS,
}
_LESSONS = 20


def fill(database: Database, size: Size, progress: Callable[[str], None]) -> None:
    """The past is one transaction, so a database that has its incident `INCIDENT_ID` is whole."""
    progress("the present")
    store_the_present(database, size.gpus)
    values: dict[str, Any] = size._asdict() | {"days": DAYS, "serial": SERIAL, "incident_id": INCIDENT_ID}
    values |= past_work.logged_actions()
    indexes = [index for table in tables.metadata.sorted_tables for index in table.indexes]
    with database.transaction() as connection:
        for setting in ("timezone = 'UTC'", "work_mem = '256MB'", "idle_in_transaction_session_timeout = 0"):
            connection.execute(text(f"SET LOCAL {setting}"))
        _copy_the_demo(connection)
        connection.execute(text(_WITHOUT_UUIDS))
        for index in indexes:
            index.drop(connection)
        for what, statements in _STEPS.items():
            progress(what)
            for statement in statements:
                connection.execute(text(statement), values)
        progress("indexes")
        for index in indexes:
            index.create(connection)
        row = tables.incidents.c
        of_work = select(row.id).where(
            row.kind == "memory_leak", row.handled.is_(None), row.resolved_at.is_not(None)
        )
        mistaken = connection.scalars(of_work.order_by(row.opened_at.desc()).limit(_LESSONS)).all()
    handle(database, mistaken, "false_positive", "benchmark", "")


def _copy_the_demo(connection: Connection) -> None:
    with TemporaryDirectory() as folder, closing(Database(f"sqlite:///{Path(folder, 'demo.db')}")) as demo:
        demo.migrate()
        runner = ClusterRunner("demo", SqlStore(demo, Prices(PriceSettings())), DetectionSettings())
        for record in demo_fleet(1, _DEMO_START_MS).records():
            runner.feed_record(record)
        runner.commit()
        for table in (tables.incidents, tables.outbox, tables.incident_gpus):
            with demo.transaction(write=False) as source:
                rows = [row._asdict() for row in source.execute(select(table))]
            model: Table = table.to_metadata(MetaData(), name=f"model_{table.name}")
            connection.execute(
                text(f"CREATE TEMPORARY TABLE {model.name} (LIKE {table.name}) ON COMMIT DROP")
            )
            connection.execute(insert(model), rows)
            connection.execute(text(f"ANALYZE {model.name}"))
