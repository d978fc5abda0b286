"""What to ask. The commands and routes come from the program itself, so that a new one can't be left out."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from benchmarks.queries.page import INCIDENT_ID, SERIAL
from warpvane.cli.tree import whole_tree

_MONTHLY_JOB = "FROM run_attempts WHERE workload = 'job-8-0' AND cause IS NULL ORDER BY started_at DESC"
_CARD = f"FROM gpu_placements WHERE serial = '{SERIAL}'"
_POD = "FROM fleet_objects WHERE cluster = 'cluster-0' AND kind = 'pod' AND state = 'running' ORDER BY key"
_OPEN = "FROM incidents WHERE resolved_at IS NULL AND caused_by IS NULL AND handled IS NULL"
_FAULT = """FROM node_states JOIN incidents i ON i.id = record #>> '{observed,faults,0,incident_id}'
    WHERE kind = 'xid' AND resolved_at IS NULL ORDER BY opened_at"""
# The query that gives a value for each name in braces, and for each parameter that a route requires.
EXAMPLES = {
    "cluster": "SELECT 'cluster-0'",
    "pool": "SELECT 'h100'",
    "namespace": f"SELECT namespace {_MONTHLY_JOB}",
    "workload": f"SELECT workload {_MONTHLY_JOB}",
    "run": f"SELECT run {_MONTHLY_JOB}",
    "node": f"SELECT node {_CARD}",
    "id": f"SELECT gpu_id {_CARD}",
    "serial": f"SELECT '{SERIAL}'",
    "incident": f"SELECT '{INCIDENT_ID}'",
    "pod": f"SELECT name {_POD}",
    "pods_namespace": f"SELECT namespace {_POD}",
    "pods_workload": f"SELECT workload {_POD}",
    "open": f"SELECT id {_OPEN} ORDER BY blame, opened_at DESC",
    "failed_cluster": f"SELECT i.cluster {_FAULT}",
    "failed_node": f"SELECT node {_FAULT}",
    "mistaken": "SELECT incident_id FROM lessons WHERE ended_by IS NULL ORDER BY id DESC",
    "lesson": "SELECT max(id) FROM lessons WHERE ended_by IS NULL",
    "silence": "SELECT max(id) FROM silences WHERE ended_by IS NULL",
    "month": "SELECT to_char(now() - interval '40 days', 'YYYY-MM')",
}

# The arguments that each command is timed with.
_ARGUMENTS = {
    **{
        name: [""]
        for name in ("status", "lemons", "report", "capacity", "lessons", "silence list", "migrate")
    },
    **{name: [""] for name in ("cost prices", "cost audit", "reclaim log", "repair log")},
    "incidents": [
        *("", "--open", "--since 24h", "--since 301d --until 300d", "--team team-7", "--node {node}"),
        *("--workload {workload}", "--kind xid --cluster {cluster}", "--search {node}"),
    ],
    "incidents explain": ["{incident}"],
    "why": ["{workload}"],
    "nodes": ["", "{node} --cluster {cluster}"],
    "gpu": ["{serial}"],
    "cost": ["--since 7d", "--since 30d", "--since 30d --top 20", "--by team", "--top 20"],
    "cost pools": ["", "{pool} --cluster {cluster}"],
    "cost reprice": ["--since 2d --dry-run"],
    "baselines show": ["--cluster {cluster}"],
    "prune": ["--dry-run --no-kafka"],
}
# These change the database, so each runs once, and in this order.
_CHANGES = {
    "incidents ack": "{open}",
    "incidents resolve": "{open}",
    "incidents false-positive": "{open}",
    "incidents undo-false-positive": "{mistaken}",
    "lessons undo": "{lesson}",
    "silence": "--node {node} --cluster {cluster}",
    "silence end": "{silence}",
    "baselines reset": "--cluster {cluster} --all",
}
UNTIMED_COMMANDS = {
    **dict.fromkeys(
        (
            "collect",
            "collect-cluster",
            "process",
            "notify",
            "serve",
            "team-totals",
            "extender",
            "watch",
            "demo",
        ),
        "a service",
    ),
    **dict.fromkeys(("analyze", "backtest", "replay", "simulate", "telemetry"), "it reads no database"),
    **dict.fromkeys(("doctor", "reclaim", "reclaim evict", "repair"), "it calls a cluster or a broker"),
    "baselines": "only a group",
    "cost close": "see --close",
}

# The queries that each route is timed with. Any other is timed with only what it requires.
_QUERIES = {
    "/incidents": ["", "state=open", "team=team-7", "q={node}"],
    "/node/report": ["cluster={failed_cluster}&node={failed_node}"],
    "/cost": ["", "by=workload", "days=366"],
    "/cost/export": ["", "format=focus"],
    "/cost/history": ["", "days=366"],
    "/goodput": ["", "by=workload", "by=day", "by=run&workload={workload}", "days=366"],
    "/workload": ["", "namespace={pods_namespace}&workload={pods_workload}"],
    "/workload/history": ["namespace={pods_namespace}&workload={pods_workload}"],
    "/work/item": ["kind=pod&namespace={pods_namespace}&name={pod}"],
}
_ROUTE_CHANGES: dict[str, tuple[str, dict[str, Any] | None]] = {
    "POST /incidents/{id}/handling": ("/incidents/{open}/handling", {"action": "acknowledged"}),
    "POST /incidents/{id}/silences": ("/incidents/{open}/silences", {"minutes": 5}),
    "POST /silences": ("/silences", {"teams": ["team-7"], "minutes": 5}),
    "DELETE /silences/{number}": ("/silences/{silence}", None),
    "DELETE /lessons/{number}": ("/lessons/{lesson}", None),
}
UNTIMED_ROUTES = {
    **dict.fromkeys(("POST /session", "DELETE /session"), "signing in and out"),
    **dict.fromkeys(
        ("GET /work/actions", "POST /work/actions", "GET /work/events", "GET /work/logs"),
        "it calls a cluster",
    ),
}
_PREFIX = "/api/v1"
_OUTSIDE_THE_API = "/metrics", "/readyz", "/openapi.json"


class Case(NamedTuple):
    """`line` is a command's words, or a method and a path. It may have `EXAMPLES` in braces."""

    line: str
    changes: bool = False
    body: dict[str, Any] | None = None


def _names(command: Any, name: str = "") -> Iterator[str]:
    for word, own in getattr(command, "commands", {}).items():
        yield (whole := f"{name} {word}".strip())
        yield from _names(own, whole)


def command_cases() -> Iterator[Case]:
    for name in _names(whole_tree()):
        if name not in {*_ARGUMENTS, *_CHANGES, *UNTIMED_COMMANDS}:
            raise LookupError(f"say in {__name__} how to time `{name}`")
        yield from (Case(f"{name} {each}".strip()) for each in _ARGUMENTS.get(name, ()))
    yield from (Case(f"{name} {each}", changes=True) for name, each in _CHANGES.items())


def route_cases(openapi: Mapping[str, Any]) -> Iterator[Case]:
    for whole_path, operations in openapi["paths"].items():
        for method, operation in operations.items():
            path = whole_path.removeprefix(_PREFIX)
            if (name := f"{method.upper()} {path}") in {*UNTIMED_ROUTES, *_ROUTE_CHANGES}:
                continue
            if method != "get":
                raise LookupError(f"say in {__name__} how to time {name}")
            required = [
                o["name"] for o in operation.get("parameters", ()) if o["required"] and o["in"] == "query"
            ]
            for query in _QUERIES.get(path, [""]):
                given = query.split("&") if query else []
                names = {each.partition("=")[0] for each in given}
                parts = [*(f"{each}={{{each}}}" for each in required if each not in names), *given]
                yield Case(f"GET {whole_path.replace('{id}', '{incident}')}?{'&'.join(parts)}".rstrip("?"))
    yield from (Case(f"GET {path}") for path in _OUTSIDE_THE_API)
    for name, (path, body) in _ROUTE_CHANGES.items():
        yield Case(f"{name.split()[0]} {_PREFIX}{path}", True, body)
