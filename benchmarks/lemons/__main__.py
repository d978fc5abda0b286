"""Stores simulated months as the pipeline would, and scores the lemons that are found in them."""

import argparse
import time
from collections import Counter
from contextlib import closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.lemons.month import END_MS, LEMONS, START_MS, Month
from schemas.clock import HOUR_MS, to_datetime
from sinks.database.connection import Database
from sinks.ledger.prices import Prices, PriceSettings
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.reliability.lemons import find_ranking, lemon_report
from warpvane.reports.fleet.report import WEEK, Audience, make_report

# Seeds below this are for development.
_FIRST_HELD_OUT_SEED = 1_000
_SPREADS = (0.25, 0.5, 1.0)


def _time_report(database: Database, run_hours: int) -> None:
    began_s, until = time.process_time(), to_datetime(END_MS - 15 * HOUR_MS)
    rank = partial(find_ranking, database, settings=DetectionSettings())
    report = make_report(database, Prices(PriceSettings()), rank, Audience(), until - WEEK, until)
    print(
        f"{report.headline} From {run_hours:,} run-hours in {time.process_time() - began_s:.2f} CPU-seconds"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--months", type=int, default=18)
    parser.add_argument("--nodes", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=_FIRST_HELD_OUT_SEED)
    parser.add_argument(
        "--no-lemons", action="store_true", help="plant none, so that any that is named is wrong"
    )
    parser.add_argument(
        "--report", action="store_true", help="also store goodput, and time the last week's report"
    )
    options = parser.parse_args()
    planted, named, right_part = Counter[str](), Counter[str](), 0
    for seed in range(options.first_seed, options.first_seed + options.months):
        month = Month(seed, options.nodes, _SPREADS[seed % len(_SPREADS)], not options.no_lemons)
        with (
            TemporaryDirectory() as folder,
            closing(Database(f"sqlite:///{Path(folder, 'month.db')}")) as database,
        ):
            database.migrate()
            if options.report:
                month.add_run_times()
            month.store(database)
            began_s = time.process_time()
            ranking = find_ranking(database, to_datetime(START_MS), to_datetime(END_MS), DetectionSettings())
            lemons = lemon_report(ranking, lambda *_: True).lemons
            taken_s = time.process_time() - began_s
            if options.report:
                _time_report(database, len(month.output.run_times))
        roles = {node.name: node.role or "ordinary" for node in month.nodes}
        planted.update(roles.values())
        named.update(roles[each.node] for each in lemons)
        right_part += sum(
            roles[o.node] in LEMONS and (roles[o.node] == "card") == bool(o.gpu) for o in lemons
        )
        runs = len(month.output.attempts)
        print(
            f"seed {seed}: {len(lemons)} named, from {runs:,} runs in {taken_s:.2f} CPU-seconds", flush=True
        )
    print(f"\n{'Role':<12} {'Nodes':>6} {'Named':>6}")
    for role in sorted(planted, key=lambda each: (each not in LEMONS, each)):
        print(f"{role:<12} {planted[role]:>6,} {named[role]:>6,}")
    right, lemon_count = sum(named[each] for each in LEMONS), sum(planted[each] for each in LEMONS)
    if right:
        print(f"\nPrecision {right / named.total():.1%} ({right} of {named.total()})")
        print(f"Recall {right / lemon_count:.1%} ({right} of {lemon_count})")
        print(f"Card or node told rightly for {right_part} of {right}")


if __name__ == "__main__":
    main()
