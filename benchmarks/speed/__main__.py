"""Measures what Warpvane costs to run.

It needs Linux, Prometheus, and what the tests need for Kafka, Postgres and the browser.
"""

import argparse
from collections.abc import Callable

from benchmarks.speed import analyze, commits, dashboard, history, live, notify, reassign, rules, scale


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "make bench ARGS=", description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    add = parser.add_argument
    add("--part", nargs="+", choices=list(_PARTS), default=list(_PARTS), help="what to run")
    add("--gpus", type=int, default=100_000, help="live and scale: the whole fleet")
    add("--clusters", type=int, default=5, help="live: how many copies of one cluster make the fleet")
    add("--prometheus-gpus", type=int, default=8_000, help="live: how many GPUs Prometheus scrapes, or 0")
    add("--backlog-minutes", type=int, default=20, help="live: the history that is read first")
    add("--minutes", type=int, default=15, help="live: how long it is measured")
    add("--batch-s", type=int, default=30, choices=[0, 10, 15, 20, 30, 60], help="live: collect.batch_s")
    add("--reassigned-gpus", type=int, default=40_000, help="reassign: the cluster")
    add("--churn-gpus", type=int, default=128, help="churn: the cluster")
    add("--days", type=int, default=7, help="churn, analyze and history: the long run")
    add("--history-gpus", type=int, default=2_000, help="history: the cluster that is simulated")
    add("--read-gpus", type=int, default=10_000, help="history: the cluster that is read")
    add("--committed-gpus", type=int, default=10_000, help="commits: the cluster")
    add("--open-alerts", type=int, default=2_000, help="notify: the flood")
    add("--shown-gpus", type=int, default=10_000, help="dashboard: the cluster")
    add("--rules-gpus", type=int, default=2_000, help="rules: the cluster")
    add("--rows", type=int, default=700_000, help="analyze: the table")
    add("--stored-gpus", type=int, default=200, help="analyze-prometheus: the fleet")
    add("--stored-hours", type=int, default=24, help="analyze-prometheus: its past")
    options = parser.parse_args()
    sizes = {name: value for name, value in vars(options).items() if isinstance(value, int)}
    for name, value in sizes.items():
        if value < (
            least := {"prometheus_gpus": 0, "batch_s": 0, "gpus": 100 * options.clusters, "rows": 100}.get(
                name, 1
            )
        ):
            parser.error(f"--{name.replace('_', '-')} must be at least {least}")
    return options


def _live(options: argparse.Namespace) -> None:
    fleet = options.gpus, options.gpus // options.clusters, options.prometheus_gpus
    live.run(live.Load(*fleet, options.backlog_minutes, options.minutes, options.batch_s))


_PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "live": _live,
    "reassign": lambda options: reassign.run(options.reassigned_gpus),
    "scale": lambda options: scale.by_size([options.gpus // 100, options.gpus // 10, options.gpus]),
    "churn": lambda options: scale.by_day(options.churn_gpus, options.days),
    "rules": lambda options: rules.run(options.rules_gpus),
    "analyze": lambda options: analyze.run(options.rows, options.days),
    "analyze-prometheus": lambda options: analyze.run_on_prometheus(
        options.stored_gpus, options.stored_hours
    ),
    "history": lambda options: history.run(options.history_gpus, options.read_gpus, options.days),
    "commits": lambda options: commits.run(options.committed_gpus),
    "notify": lambda options: notify.run(options.open_alerts),
    "dashboard": lambda options: dashboard.run(options.shown_gpus),
}

if __name__ == "__main__":
    chosen = _options()
    for part in chosen.part:
        _PARTS[part](chosen)
