"""The `report_*` views: the public face of the tables, which `view_descriptions.py` describes.

They are replaced after every upgrade, so a change here needs a migration, if only an empty one.
New columns go last: Postgres then keeps the grants, and whatever users have built on a view.
"""

from typing import NamedTuple

from sqlalchemy import Connection, Table

from schemas.clock import HOUR_MS
from schemas.goodput import CAUSES, PARTS
from sinks.database import tables
from sinks.database.tables.goodput import part_columns
from sinks.database.view_dialects import Postgres, Sqlite


class View(NamedTuple):
    # Each column's name, with its type on Postgres and its expression.
    columns: dict[str, tuple[str, str]]
    source: str


def _plain(table: str, kind: str, names: str) -> dict[str, tuple[str, str]]:
    return {name: (kind, f"{table}.{name}") for name in names.split()}


_ADDS_UP = "(i.caused_by IS NULL AND COALESCE(i.resolution, '') <> 'false_positive')"


def _incidents(sql: Postgres) -> View:
    def counted(amount: str) -> tuple[str, str]:
        return "numeric", f"CASE WHEN {_ADDS_UP} THEN {amount} ELSE 0 END"

    usd_per_hour = sql.typed("numeric", sql.field("i.state", "usd_per_hour"))
    columns = {
        **_plain("i", "text", "id cluster kind severity blame"),
        "cause": ("text", sql.field("i.state", "cause")),
        **_plain("i", "text", "namespace workload team"),
        "nodes": ("text[]", sql.nodes),
        **_plain("i", "timestamptz", "started_at opened_at alerted_at resolved_at"),
        **_plain("i", "text", "resolution caused_by summary action handled"),
        "handled_by": ("text", sql.field("i.state", "handling.by")),
        "handled_at": ("timestamptz", sql.instant("i.state", "handling.at")),
        "blocked_gpus": ("integer", sql.field("i.state", "blocked_gpus")),
        "adds_up": ("boolean", _ADDS_UP),
        "wasted_usd": counted("i.wasted_usd"),
        "wasted_gpu_hours": counted(f"COALESCE({sql.lost_gpu_hours}, 0)"),
        "usd_per_hour": counted(f"CASE WHEN i.resolved_at IS NULL THEN {usd_per_hour} ELSE 0 END"),
        "estimate_usd": ("numeric", "i.wasted_usd"),
        "priced": ("boolean", f"NOT {sql.typed('boolean', sql.field('i.state', 'unpriced'))}"),
        "revision": ("integer", "i.revision"),
        "currency": ("text", f"COALESCE({sql.field('i.state', 'currency')}, 'USD')"),
        "occurrences": (
            "integer",
            f"COALESCE({sql.typed('integer', sql.field('i.state', 'occurrences'))}, 1)",
        ),
        "cleared_at": ("timestamptz", sql.instant("i.state", "cleared_at")),
        "user_name": ("text", sql.field("i.state", "user")),
        "pods": ("text[]", sql.pods),
        "pod_count": ("integer", f"COALESCE({sql.typed('integer', sql.field('i.state', 'pod_count'))}, 0)"),
        "slurm_job": ("text", sql.field("i.state", "slurm_job")),
        "pool": ("text", f"NULLIF({sql.field('i.state', 'pool')}, '')"),
        "affected": ("jsonb", f"COALESCE({sql.field('i.state', 'affected')}, '[]')"),
        "quieted_by": ("bigint", "i.quieted_by"),
    }
    return View(columns, "incidents i")


def _timeline(sql: Postgres) -> View:
    def if_handled(name: str) -> tuple[str, str]:
        undoing, handling = (
            sql.field(sql.event, f"data.{each}.{name}") for each in ("false_positive_undone", "handling")
        )
        return "text", f"CASE WHEN o.handled IS NOT NULL THEN COALESCE({undoing}, {handling}) END"

    columns = {
        "incident_id": ("text", "o.incident_id"),
        "revision": ("integer", "o.revision"),
        "changed_at": ("timestamptz", "o.changed_at"),
        "change": ("text", f"REPLACE({sql.field(sql.event, 'type')}, 'warpvane.incident.', '')"),
        **{
            name: ("text", sql.field(sql.event, f"data.{name}"))
            for name in ("severity", "summary", "caused_by", "resolution")
        },
        "handled": ("text", "o.handled"),
        "handled_by": if_handled("by"),
        "note": if_handled("note"),
        "event": ("jsonb", sql.event),
    }
    return View(columns, sql.revisions)


def _gpu_placements() -> View:
    # A node that is switched off can't say that its card has left, but the card's next node can.
    moved_on = """(
        SELECT MIN(later.seen_from) FROM gpu_placements later
        WHERE later.uuid = p.uuid AND later.seen_from > p.seen_from
            AND (p.seen_until IS NULL OR later.seen_from < p.seen_until)
    )"""
    columns = {
        **_plain("p", "text", "serial uuid model cluster node"),
        "gpu_index": ("integer", "p.gpu_index"),
        "pci": ("text", "p.pci"),
        "seen_from": ("timestamptz", "p.seen_from"),
        "seen_until": ("timestamptz", f"COALESCE({moved_on}, p.seen_until)"),
    }
    return View(columns, "gpu_placements p")


def _gpu_incidents(sql: Postgres) -> View:
    def entry(path: str) -> str:
        return sql.field("entry.value", path)

    # By the best name that both have. An entry for several GPUs has the facts of the worst.
    is_own = f"""{entry("link")} IS NULL AND {entry("node")} = g.node AND {entry("gpus.1")} IS NULL
    AND COALESCE(
        {entry("gpus.0.uuid")} = g.named_uuid, {entry("gpus.0.pci")} = g.pci,
        {sql.typed("integer", entry("gpus.0.index"))} = g.gpu_index
    )"""

    def own(kind: str, name: str) -> tuple[str, str]:
        value = sql.instant("entry.value", name) if kind == "timestamptz" else entry(name)
        return kind, f"(SELECT {value} FROM {sql.faults} WHERE {is_own} LIMIT 1)"

    columns = {
        "serial": ("text", "p.serial"),
        "uuid": ("text", "g.uuid"),
        "model": ("text", "p.model"),
        **_plain("g", "text", "cluster node"),
        "gpu_index": ("integer", "COALESCE(g.gpu_index, p.gpu_index)"),
        "pci": ("text", "COALESCE(g.pci, p.pci)"),
        "incident_id": ("text", "g.incident_id"),
        **_plain("i", "text", "kind severity"),
        "blame": ("text", "g.blame"),
        "opened_at": ("timestamptz", "g.opened_at"),
        "resolved_at": ("timestamptz", "i.resolved_at"),
        **_plain("i", "text", "resolution caused_by summary"),
        "adds_up": ("boolean", "g.adds_up"),
        "xid_codes": ("integer[]", sql.xid_codes),
        **{f"own_{name}": own("text", name) for name in ("severity", "cause", "summary", "action")},
        **{f"own_{name}": own("timestamptz", name) for name in ("started_at", "resolved_at")},
        "own_facts": own("jsonb", "facts"),
        **{f"own_{name}": own("text", name) for name in ("namespace", "workload", "team", "user")},
    }
    # Every row has its incident, but only an outer join is left out where a query doesn't need it.
    source = """incident_gpus g
        LEFT JOIN incidents i ON i.id = g.incident_id
        LEFT JOIN gpu_placements p ON p.key = g.placement"""
    return View(columns, source)


def _ledger(sql: Postgres, table: str, period: str, kind: str, names: str) -> View:
    gpu_ms, rate = sql.typed("numeric", "l.gpu_ms"), sql.typed("numeric", "l.usd_per_hour")
    columns = {
        **_plain("l", kind, period),
        **_plain("l", "text", names),
        "gpu_hours": ("numeric", f"{gpu_ms} / {HOUR_MS}"),
        "cost_usd": ("numeric", f"{gpu_ms} * {rate} / {HOUR_MS}"),
        "usd_per_hour": ("numeric", "l.usd_per_hour"),
        "priced": ("boolean", "l.priced"),
        **_plain("l", "text", "currency pool project capacity user_name cost_centre"),
        "energy_kwh": ("numeric", f"{sql.typed('numeric', 'l.energy_mj')} / {1000 * HOUR_MS}"),
        "used_gpu_hours": ("numeric", f"{sql.typed('numeric', 'l.used_us')} / {1000 * HOUR_MS}"),
        "for_month": ("text", "NULLIF(l.for_month, '')"),
    }
    if table == "ledger":
        columns |= {
            **_plain("l", "integer", "minute minutes"),
            "adjustment": ("text", "NULLIF(l.adjustment, '')"),
        }
    return View(columns, f"{table} l")


def _goodput(sql: Postgres, table: Table, period: str, kind: str, more_names: str = "") -> View:
    parts_ms = {
        part: f"({column.compile(compile_kwargs={'literal_binds': True})})"
        for part, column in part_columns(table).items()
    }
    lost_ms, rate = " + ".join(parts_ms[cause] for cause in CAUSES), sql.typed("numeric", "usd_per_hour")

    def hours(gpu_ms: str, times: str = "1") -> tuple[str, str]:
        return "numeric", f"{sql.typed('numeric', f'({gpu_ms})')} * {times} / {HOUR_MS}"

    names = f"cluster {more_names} namespace workload team user_name cost_centre project pool capacity model"
    columns = {
        **_plain(table.name, kind, period),
        **_plain(table.name, "text", names),
        "held_gpu_hours": hours("busy_ms + idle_ms + unmeasured_ms"),
        "lost_gpu_hours": hours(lost_ms),
        **{f"{part}_gpu_hours": hours(parts_ms[part]) for part in PARTS},
        "lost_usd": hours(lost_ms, rate),
        **{f"{cause}_usd": hours(parts_ms[cause], rate) for cause in CAUSES},
        "usd_per_hour": ("numeric", "usd_per_hour"),
        "priced": ("boolean", "priced"),
        "currency": ("text", "currency"),
    }
    return View(columns, table.name)


def _closed_months(sql: Postgres) -> View:
    cost = f"SUM({sql.typed('numeric', 'l.gpu_ms')} * {sql.typed('numeric', 'l.usd_per_hour')}) / {HOUR_MS}"
    others = f"""(
        SELECT COALESCE({sql.to_object}(currency, total), '{{}}') FROM (
            SELECT l.currency, ROUND({cost}, 2) AS total FROM settled_lines l
            WHERE l.month = s.month AND l.currency <> s.currency GROUP BY l.currency
        ) other WHERE total <> 0
    )"""
    columns = {
        **_plain("s", "text", "month timezone"),
        **_plain("s", "timestamptz", "starts_at ends_at"),
        "total": ("numeric", "s.total"),
        **_plain("s", "text", "currency unallocated"),
        "closed_at": ("timestamptz", "s.closed_at"),
        **_plain("s", "text", "closed_by note"),
        "other_currencies": ("jsonb", others),
    }
    return View(columns, "settlements s")


def _adjustments(sql: Postgres) -> View:
    columns = {
        **_plain("a", "text", "id kind for_month posted_month"),
        "gpu_hours": ("numeric", f"{sql.typed('numeric', 'a.gpu_ms')} / {HOUR_MS}"),
        "amount": ("numeric", "a.amount"),
        "currency": ("text", "a.currency"),
        "made_at": ("timestamptz", "a.made_at"),
        **_plain("a", "text", "made_by reason"),
    }
    return View(columns, "adjustments a")


def _nodes(sql: Postgres) -> View:
    columns = {
        **_plain("n", "text", "cluster node pool state"),
        **_plain("n", "timestamptz", "since out_since"),
        "scheduler": ("text", sql.field("n.record", "observed.scheduler")),
        "source": ("text", sql.field("n.record", "source")),
        "changed_by": ("text", f"NULLIF({sql.field('n.record', 'by')}, '')"),
        "reason": ("text", sql.field("n.record", "reason")),
        "repair_step": ("text", sql.field("n.record", "repair.step")),
    }
    return View(columns, "node_states n")


def _node_history(sql: Postgres) -> View:
    next_at = """(
        SELECT later.at FROM node_changes later
        WHERE later.node = c.node AND later.cluster = c.cluster AND later.id > c.id ORDER BY later.id LIMIT 1
    )"""
    columns = {
        "id": ("bigint", "c.id"),
        **_plain("c", "text", "cluster node pool previous_state state"),
        "started_at": ("timestamptz", "c.at"),
        "ended_at": ("timestamptz", next_at),
        "out_of_service": ("boolean", "c.out_of_service"),
        "source": ("text", "c.source"),
        "changed_by": ("text", """NULLIF(c."by", '')"""),
        "reason": ("text", "c.reason"),
        "incident_ids": ("text[]", sql.node_incident_ids),
        "repair_step": ("text", "c.step"),
    }
    return View(columns, "node_changes c")


def _run_attempts(sql: Postgres) -> View:
    def when_ended(expression: str) -> str:
        return f"CASE WHEN a.ended_at IS NOT NULL THEN {expression} END"

    is_settled = sql.typed("boolean", sql.field("a.verdict", "is_settled"))
    hardware = f"COALESCE({sql.field('a.verdict', 'hardware')}, 'unknown')"
    columns = {
        **_plain("a", "text", "id cluster run namespace workload team"),
        "user_name": ("text", f"COALESCE({sql.field('a.attempt', 'user')}, '')"),
        "pool": ("text", f"COALESCE({sql.field('a.attempt', 'pool')}, '')"),
        "source": ("text", sql.field("a.attempt", "source")),
        "nodes": ("text[]", sql.run_nodes),
        "pods": ("text[]", sql.run_pods),
        "gpus": ("numeric", "a.gpus"),
        "gpu_uuids": ("text[]", sql.run_gpus),
        **_plain("a", "timestamptz", "queued_at started_at ended_at"),
        "restarts": ("integer", "a.restarts"),
        "outcome": ("text", "a.outcome"),
        "exit_reason": ("text", when_ended(sql.field("a.attempt", "exit.reason"))),
        "exit_code": ("bigint", when_ended(sql.field("a.attempt", "exit.code"))),
        "cause": ("text", "a.cause"),
        "is_settled": ("boolean", f"CASE WHEN a.cause IS NOT NULL THEN COALESCE({is_settled}, FALSE) END"),
        "hardware": ("text", f"CASE WHEN a.outcome NOT IN ('running', 'succeeded') THEN {hardware} END"),
        "blamed_nodes": ("text[]", sql.blamed_nodes),
    }
    return View(columns, "run_attempts a")


def _runs(sql: Postgres) -> View:
    """Each run's last attempt, with the times of its first."""
    same_run = "FROM run_attempts o WHERE o.run = a.run AND o.cluster = a.cluster"
    columns = {name: typed for name, typed in _run_attempts(sql).columns.items() if name != "id"}
    columns |= {
        name: ("timestamptz", f"(SELECT MIN(o.{name}) {same_run})") for name in ("queued_at", "started_at")
    }
    # A scheduler may not count a restart, and an attempt may come and go unseen.
    stored = f"(SELECT COUNT(*) - 1 {same_run})"
    columns["restarts"] = "integer", f"CASE WHEN a.restarts > {stored} THEN a.restarts ELSE {stored} END"
    columns["failed_attempts"] = "bigint", f"(SELECT COUNT(o.cause) {same_run})"
    later = "(o.started_at, o.restarts, o.id) > (a.started_at, a.restarts, a.id)"
    return View(columns, f"run_attempts a WHERE NOT EXISTS (SELECT 1 {same_run} AND {later})")


def _silences() -> View:
    columns = {
        "id": ("bigint", "s.id"),
        "matcher": ("jsonb", "s.matcher"),
        **_plain("s", "timestamptz", "starts_at ends_at created_at"),
        **_plain("s", "text", "reason created_by ended_by"),
    }
    return View(columns, "silences s")


def _lessons() -> View:
    columns = {
        "id": ("bigint", "l.id"),
        **_plain("l", "text", "cluster kind namespace workload team user_name pool incident_id"),
        "extent": ("jsonb", "l.extent"),
        **_plain("l", "timestamptz", "created_at ends_at"),
        **_plain("l", "text", "created_by note ended_by"),
    }
    return View(columns, "lessons l")


def _deliveries() -> View:
    columns = {
        "id": ("bigint", "d.id"),
        "channel": ("text", "d.channel"),
        "subject_id": ("text", "d.key"),
        "revision": ("integer", "d.revision"),
        **_plain("d", "text", "reason severity state"),
        "attempts": ("integer", "d.attempts"),
        "created_at": ("timestamptz", "d.created_at"),
        "last_error": ("text", "d.last_error"),
    }
    return View(columns, "deliveries d")


def _views(sql: Postgres) -> dict[str, View]:
    owners = "cluster model namespace workload team state"
    return {
        "report_incidents": _incidents(sql),
        "report_timeline": _timeline(sql),
        "report_gpu_placements": _gpu_placements(),
        "report_gpu_incidents": _gpu_incidents(sql),
        "report_nodes": _nodes(sql),
        "report_node_history": _node_history(sql),
        "report_runs": _runs(sql),
        "report_run_attempts": _run_attempts(sql),
        "report_ledger": _ledger(sql, "ledger", "hour", "timestamptz", owners),
        "report_ledger_days": _ledger(sql, "ledger_days", "day", "date", owners),
        "report_ledger_months": _ledger(
            sql, "ledger_months", "month", "date", owners.replace("workload", "")
        ),
        "report_settled": _ledger(sql, "settled_lines", "month", "text", owners),
        "report_goodput": _goodput(sql, tables.goodput_hours, "hour", "timestamptz", "run"),
        "report_goodput_days": _goodput(sql, tables.goodput_days, "day", "date"),
        "report_closed_months": _closed_months(sql),
        "report_adjustments": _adjustments(sql),
        "report_silences": _silences(),
        "report_lessons": _lessons(),
        "report_deliveries": _deliveries(),
    }


COLUMN_TYPES = {
    name: {column: kind for column, (kind, _) in view.columns.items()}
    for name, view in _views(Postgres()).items()
}
VIEW_NAMES = tuple(COLUMN_TYPES)


def create_views(connection: Connection) -> None:
    is_sqlite = connection.dialect.name == "sqlite"
    sql, create = (Sqlite(), "CREATE VIEW") if is_sqlite else (Postgres(), "CREATE OR REPLACE VIEW")
    for name, view in _views(sql).items():
        columns = ",\n".join(f'{sql.typed(*typed)} AS "{column}"' for column, typed in view.columns.items())
        connection.exec_driver_sql(f"{create} {name} AS SELECT\n{columns}\nFROM {view.source}")


def drop_views(connection: Connection) -> None:
    for name in VIEW_NAMES:
        connection.exec_driver_sql(f"DROP VIEW IF EXISTS {name}")
