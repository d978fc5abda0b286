"""Runs the schedule for some seeds, and exits 1 if any of them loses, repeats or changes anything."""

import argparse
import signal
import sys
from pathlib import Path

from tests.chaos.faults import FAULTS
from tests.chaos.run import run

BY_NAME = {fault.__name__: fault for fault in FAULTS}


def main():
    # So that the servers are stopped too.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("stopped"))
    parser = argparse.ArgumentParser("make chaos ARGS=...", description=__doc__)
    parser.add_argument("--seed", type=int, default=1, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many to run")
    parser.add_argument("--rounds", type=int, default=1, help="how often each fault comes")
    parser.add_argument("--only", nargs="+", choices=BY_NAME, default=BY_NAME, metavar="FAULT")
    parser.add_argument("--gpus", type=int, default=32, help="in each of the three simulated clusters")
    parser.add_argument(
        "--outage", type=int, default=0, metavar="SECONDS", help="also stop the broker this long"
    )
    parser.add_argument("--no-fencing", action="store_true", help="let any worker commit, which must fail")
    parser.add_argument("--logs", type=Path, metavar="DIR", help="keep the services' logs here")
    given, failed = parser.parse_args(), []
    plan = {
        "rounds": given.rounds,
        "outage_s": given.outage,
        "faults": [BY_NAME[name] for name in given.only],
    }
    for seed in range(given.seed, given.seed + given.seeds):
        logs = given.logs and given.logs / f"seed-{seed}"
        outcome = run(
            seed, given.gpus, not given.no_fencing, lambda line: print(line, flush=True), logs, **plan
        )
        print(
            *outcome.problems,
            f"Seed {seed} {'FAILED' if outcome.problems else 'passed'}: {outcome.records:,} records, "
            f"{outcome.incidents} incidents, {outcome.alerts} alerts, {outcome.repeats} messages sent twice.",
            sep="\n",
            flush=True,
        )
        failed += [seed] * bool(outcome.problems)
    sys.exit(f"Failed: {failed}" if failed else 0)


if __name__ == "__main__":
    main()
