-- Ten queries on the views of sql.md, for Postgres. A test runs each of them as a read-only role.

-- 1. What is open, dearest first
SELECT id, cluster, kind, severity, team, usd_per_hour, currency, handled_by, summary
FROM report_incidents
WHERE resolved_at IS NULL AND adds_up
ORDER BY usd_per_hour DESC, opened_at
LIMIT 50;

-- 2. Who lost money in the last 30 days, and to what
SELECT team, kind, count(*) AS incidents, round(sum(wasted_usd), 2) AS wasted_usd, currency
FROM report_incidents
WHERE opened_at >= now() - interval '30 days' AND adds_up
GROUP BY team, kind, currency
ORDER BY wasted_usd DESC, team, kind;

-- 3. What happened in one incident, and who was notified
SELECT t.changed_at, t.change, t.severity, t.handled, t.handled_by, t.note,
    ARRAY(
        SELECT d.channel FROM report_deliveries d
        WHERE d.subject_id = t.incident_id AND d.revision = t.revision AND d.state = 'sent'
        ORDER BY d.channel
    ) AS sent_to
FROM report_timeline t
WHERE t.incident_id = '4214f0c1d2e3a4b5'
ORDER BY t.revision;

-- 4. How soon people answer alerts, and how many were false
SELECT i.kind, count(*) AS answered,
    percentile_cont(0.5) WITHIN GROUP (ORDER BY answer.changed_at - i.alerted_at) AS median_wait,
    count(*) FILTER (WHERE i.handled = 'false_positive') AS false_positives
FROM (
    SELECT incident_id, min(changed_at) AS changed_at FROM report_timeline
    WHERE handled IS NOT NULL AND changed_at >= now() - interval '30 days'
    GROUP BY incident_id
) answer
JOIN report_incidents i ON i.id = answer.incident_id
WHERE i.alerted_at >= now() - interval '30 days'
GROUP BY i.kind
ORDER BY i.kind;

-- 5. One card's life, for a vendor return
SELECT seen_from AS at, cluster, node, pci, 'installed' AS what, NULL AS xid_codes
FROM report_gpu_placements WHERE serial = '1654922007531'
UNION ALL
SELECT opened_at, cluster, node, pci, kind, xid_codes
FROM report_gpu_incidents WHERE serial = '1654922007531' AND blame <> 'application'
ORDER BY at, what;

-- 6. The cards with the most hardware faults in 90 days
SELECT uuid, serial, count(DISTINCT incident_id) AS faults, max(opened_at) AS latest
FROM report_gpu_incidents
WHERE blame = 'hardware' AND adds_up AND uuid IS NOT NULL AND opened_at >= now() - interval '90 days'
GROUP BY uuid, serial
ORDER BY faults DESC, latest DESC
LIMIT 20;

-- 7. Each team's bill by month, for a year
SELECT month, team, round(sum(gpu_hours), 1) AS gpu_hours, round(sum(cost_usd), 2) AS cost_usd,
    round(coalesce(sum(cost_usd) FILTER (WHERE state = 'idle'), 0), 2) AS idle_usd, currency
FROM report_ledger_months
WHERE month >= date_trunc('month', current_date - 365)::date
GROUP BY month, team, currency
ORDER BY month, cost_usd DESC;

-- 8. The workloads that held the most idle GPUs in the last week
SELECT namespace, workload, team, round(sum(gpu_hours), 1) AS gpu_hours, round(sum(cost_usd), 2) AS idle_usd, currency
FROM report_ledger_days
WHERE day >= current_date - 7 AND state = 'idle'
GROUP BY namespace, workload, team, currency
ORDER BY idle_usd DESC
LIMIT 20;

-- 9. How many GPUs were free, hour by hour
SELECT hour, cluster, model, round(sum(gpu_hours), 1) AS free_gpus
FROM report_ledger
WHERE hour >= now() - interval '7 days' AND state = 'unallocated'
GROUP BY hour, cluster, model
ORDER BY hour, cluster, model;

-- 10. Messages of the last week that are late or were refused
SELECT d.created_at, d.channel, d.state, d.attempts, d.last_error, i.kind, i.summary
FROM report_deliveries d
LEFT JOIN report_incidents i ON i.id = d.subject_id
WHERE d.created_at >= now() - interval '7 days'
    AND (d.state = 'refused' OR (d.state = 'pending' AND d.attempts > 0))
ORDER BY d.created_at DESC
LIMIT 100;
