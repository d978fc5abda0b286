"""A year of a busy fleet, made up inside Postgres from the incidents of the simulated demo."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

from sqlalchemy import Connection, MetaData, Table, insert, select, text

from benchmarks.queries.page import INCIDENT_ID, SERIAL
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.store import SqlStore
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
    (ARRAY[6.88, 3.4309])[1 + n / 4 % 2] AS rate,
    CASE WHEN n % 40 < 20 THEN 1 WHEN n % 40 < 30 THEN 2 WHEN n % 40 < 35 THEN 8 WHEN n % 40 < 39 THEN 32
        ELSE 128 END AS gpus
FROM generate_series(0, :gpus / 10 - 1) n
"""
# Each is both busy and idle in every hour. Half take a new name each day, and the others each month.
_DAILY = """
INSERT INTO ledger_days
    (day, cluster, key, model, namespace, workload, team, state, usd_per_hour, priced, gpu_ms)
SELECT day, cluster, left(md5(concat(model, workload, state)), 16) AS key, model, team, workload, team, state,
    rate, true, 24 * gpu_ms
FROM (
    SELECT CAST(today - back AS date) AS day, cluster, model, team, state, rate,
        concat('job-', n, '-', back / CASE WHEN n / 40 % 2 = 0 THEN 1 ELSE 30 END) AS workload,
        CAST(gpus AS bigint) * CASE state WHEN 'idle' THEN idle_ms ELSE 3600000 - idle_ms END AS gpu_ms
    FROM clock, generate_series(0, :days) back, assignments, unnest(ARRAY['busy', 'idle']) state,
        LATERAL (SELECT 1 + (CAST(n AS bigint) * 7919 + back * 104729) % 1200000 AS idle_ms) idle
    UNION ALL
    SELECT today - back, cluster, model, '', 'unallocated', rate, '',
        (:gpus - (SELECT sum(gpus) FROM assignments)) * 3600000 / 8
    FROM clock, generate_series(0, :days) back, (SELECT DISTINCT cluster, model, rate FROM assignments) pools
) booked
ORDER BY day, cluster, key
"""
_HOURLY = """
INSERT INTO ledger (hour, cluster, key, model, namespace, workload, team, state, usd_per_hour, priced, gpu_ms)
SELECT hour, d.* FROM clock,
    generate_series(CAST(today - :days AS timestamptz), today + interval '23 hours', interval '1 hour') hour,
    LATERAL (
        SELECT cluster, key, model, namespace, workload, team, state, usd_per_hour, priced, gpu_ms / 24
        FROM ledger_days WHERE day = CAST(hour AS date) OFFSET 0
    ) d
"""
_MONTHLY = """
INSERT INTO ledger_months
    (month, cluster, key, model, namespace, team, state, usd_per_hour, priced, gpu_ms, stored_at)
SELECT date_trunc('month', day), cluster, left(md5(concat(model, team, state)), 16), model, namespace, team,
    state, usd_per_hour, priced, sum(gpu_ms), max(day)
FROM ledger_days GROUP BY 1, cluster, model, namespace, team, state, usd_per_hour, priced
"""
_POOLS = """
INSERT INTO ledger_pools (hour, cluster, key, model, state, usd_per_hour, priced, gpu_ms)
SELECT day + step * interval '1 hour', cluster, concat(model, state), model, state, usd_per_hour, priced,
    gpu_ms
FROM generate_series(0, 23) step, (
    SELECT day, cluster, model, state, usd_per_hour, priced, sum(gpu_ms) / 24 AS gpu_ms
    FROM ledger_days GROUP BY day, cluster, model, state, usd_per_hour, priced
) d
"""
# Each node joins at a moment of its own.
_POOL_CHANGES = """
INSERT INTO pool_changes (cluster, node, changed_at, holdings, stored_at)
SELECT cluster, 'node-' || n, start + n * interval '8 hours',
    jsonb_build_array(jsonb_build_array('', model, '', 8)), now
FROM clock, assignments
"""
# Every twentieth card is replaced half way through the year.
_PLACEMENTS = """
INSERT INTO gpu_placements (key, cluster, node, gpu_index, pci, uuid, serial, model, seen_from, seen_until)
SELECT left(md5(concat(card)), 16), 'cluster-' || slot / 8 % 4, 'node-' || slot / 8, slot % 8,
    format('0000:1%s:00', slot % 8), 'GPU-' || CAST(md5(concat(card)) AS uuid),
    CAST(:serial AS bigint) + card,
    'NVIDIA H100 80GB HBM3', CASE WHEN card = slot THEN start ELSE middle END,
    CASE WHEN card = slot AND slot % 20 = 19 THEN middle END
FROM clock, generate_series(0, 2 * :gpus - 1) card, LATERAL (SELECT card % :gpus AS slot) its
WHERE card = slot OR slot % 20 = 19
"""
# Evenly through the year, each for 5 minutes to 2 hours. One in 2,000 never ends, and every third
# alert is answered.
_PLAN = """
CREATE TEMPORARY TABLE plan ON COMMIT DROP AS
SELECT n, CASE WHEN n = :incidents - 100 THEN :incident_id ELSE left(md5(concat(n)), 16) END AS id,
    m.id AS model_id, slot, 'cluster-' || slot / 8 % 4 AS cluster, opened_at,
    CASE WHEN n % 2000 > 0 AND ends_at < now THEN ends_at END AS resolved_at,
    CASE WHEN m.alerted_at IS NOT NULL AND luck % 3 = 0 THEN
        CASE WHEN luck % 30 = 0 THEN 'false_positive' ELSE 'acknowledged' END END AS handled
FROM clock, generate_series(1, :incidents) n,
    LATERAL (SELECT hashint4(n) & 2147483647 AS luck,
        start + (now - start) / :incidents * n AS opened_at) a,
    LATERAL (SELECT luck / 30 % :gpus AS slot,
        opened_at + (5 + luck % 115) * interval '1 minute' AS ends_at) b,
    (SELECT id, alerted_at, row_number() OVER (ORDER BY id) - 1 AS turn, count(*) OVER () AS models
        FROM model_incidents) m
WHERE m.turn = n % m.models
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
    state || jsonb_build_object('id', p.id), blame, revision, p.handled
FROM plan p, LATERAL (SELECT * FROM model_incidents WHERE id = p.model_id OFFSET 0) m
"""
_NAMES = """
INSERT INTO incident_names (incident_id, field, name, opened_at)
SELECT id, field, name, opened_at FROM incidents, LATERAL (
    VALUES ('team', team), ('workload', workload), ('workload', namespace || '/' || workload)
    UNION SELECT 'node', jsonb_array_elements_text(state -> 'nodes')
) named(field, name)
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
JOIN gpu_placements c ON c.node = 'node-' || slot / 8 AND c.gpu_index = (slot + m.number) % 8
    AND p.opened_at >= c.seen_from AND p.opened_at < COALESCE(c.seen_until, 'infinity')
ORDER BY n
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
_CLUSTERS = """
INSERT INTO clusters (name, epoch, next_offset, undecodable_messages, stored_at, own_settings)
SELECT DISTINCT cluster, 1, 0, 0, now(), '' FROM assignments
"""
_STEPS = {
    "workloads": [_CLOCK, "ANALYZE clock", _ASSIGNMENTS, "ANALYZE assignments", _CLUSTERS],
    "the ledger": [_DAILY, "ANALYZE ledger_days", _HOURLY, _MONTHLY, _POOLS, _POOL_CHANGES],
    "incidents": [_PLAN, "ANALYZE plan", _INCIDENTS, _NAMES, _PLACEMENTS, "ANALYZE gpu_placements", _BLAME],
    "revisions and deliveries": [_REVISIONS, _DELIVERIES],
}


def fill(database: Database, size: Size, progress: Callable[[str], None]) -> None:
    """In one transaction, so that a database is either empty or whole."""
    values: dict[str, Any] = size._asdict() | {"days": DAYS, "serial": SERIAL, "incident_id": INCIDENT_ID}
    indexes = [index for table in tables.metadata.sorted_tables for index in table.indexes]
    with database.transaction() as connection:
        for setting in ("timezone = 'UTC'", "work_mem = '256MB'", "idle_in_transaction_session_timeout = 0"):
            connection.execute(text(f"SET LOCAL {setting}"))
        _copy_the_demo(connection)
        for index in indexes:
            index.drop(connection)
        for what, statements in _STEPS.items():
            progress(what)
            for statement in statements:
                connection.execute(text(statement), values)
        progress("indexes")
        for index in indexes:
            index.create(connection)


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
