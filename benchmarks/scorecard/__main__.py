"""python -m benchmarks.scorecard"""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from operator import call
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from benchmarks.scorecard import splicing
from benchmarks.scorecard.mistakes import mistakes
from benchmarks.scorecard.plan import (
    HELD_OUT_FROM,
    PRESETS,
    PRESETS_WITH_REAL_SET,
    REAL,
    SHAPES,
    Fleet,
    preset_fleets,
)
from benchmarks.scorecard.real import data_file, real_scorecard
from benchmarks.scorecard.report import scorecard
from benchmarks.scorecard.trials import OURS, Contenders, Trial, simulated_trial
from schemas.errors import UserError
from stream_jobs.pipeline.settings import DetectionSettings
from warpvane.settings.all import load_settings
from warpvane.simulator.faults.catalog import KUBERNETES_KINDS


def _numbers(text: str, flag: str) -> list[int]:
    try:
        ranges = [[int(end) for end in part.split("-", 1)] for part in text.split(",")]
    except ValueError:
        raise UserError(f"{flag} {text!r} must be like 3, 1-8 or 1,10,30") from None
    return [number for ends in ranges for number in range(ends[0], ends[-1] + 1)]


def _named_fleets(text: str) -> list[Fleet]:
    shape, _, rest = text.partition(":")
    seeds, _, intervals = rest.partition(":")
    if shape not in (*SHAPES, REAL) or not intervals:
        raise UserError(
            f"--fleet {text!r} must be SHAPE:SEEDS:INTERVALS; shapes are {', '.join(SHAPES)}, {REAL}"
        )
    return [
        Fleet(shape, seed, interval_s)
        for interval_s in _numbers(intervals, "--fleet")
        for seed in _numbers(seeds, "--fleet")
    ]


def _trials(
    fleet: Fleet, changes: dict[str, Any], data: Path | None, contenders: Contenders
) -> Iterator[Callable[[], Trial]]:
    if fleet.shape != REAL:
        # One fleet in three is not on Kubernetes, unless a kind that was asked for needs it.
        kubernetes = fleet.seed % 3 > 0 or not KUBERNETES_KINDS.isdisjoint(changes.get("kinds", ()))
        own = {"seed": fleet.seed, "interval_s": fleet.interval_s, "kubernetes": kubernetes}
        yield partial(simulated_trial, str(fleet), replace(SHAPES[fleet.shape], **own, **changes), contenders)
        return
    for name in splicing.RECORDINGS if data else ():
        path = data_file(Path(data or "", "recordings", name))
        for kind in splicing.SPLICES:
            if kind in changes.get("kinds", (kind,)):
                yield partial(splicing.spliced_trial, path, kind, fleet.seed, fleet.interval_s, contenders)


def _run(work: list[Callable[[], Trial]], jobs: int) -> list[Trial]:
    began_s, trials = time.monotonic(), []
    with ProcessPoolExecutor(jobs) as pool:
        for trial in pool.map(call, work) if jobs > 1 else map(call, work):
            trials.append(trial)
            print(
                f"{len(trials)}/{len(work)} {trial.name}, {time.monotonic() - began_s:.0f} s", file=sys.stderr
            )
    return trials


def main(
    preset: Annotated[str, typer.Option(help=f"One of: {', '.join(PRESETS)}.")] = "quick",
    held_out: Annotated[bool, typer.Option("--held-out", help="Use the seeds kept for reporting.")] = False,
    fleet: Annotated[
        list[str] | None,
        typer.Option(
            metavar="SHAPE:SEEDS:INTERVALS", help="In place of a preset, as in wide:3:30 or long:1-4:10,30."
        ),
    ] = None,
    gpus: Annotated[int | None, typer.Option(help="Each fleet's size, in place of its shape's.")] = None,
    hours: Annotated[float | None, typer.Option(help="Each fleet's length.")] = None,
    faults: Annotated[int | None, typer.Option(help="The most faults in a fleet; 0 is healthy.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="Inject only this kind. Repeatable.")] = None,
    classes: Annotated[bool, typer.Option("--classes", help="Give each workload's class.")] = False,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds real/, reports/ and recordings/.")
    ] = None,
    settings: Annotated[
        list[Path] | None, typer.Option(metavar="FILE", help="Also score these settings. Repeatable.")
    ] = None,
    baselines: Annotated[bool, typer.Option(help="Also score the static rules and a random guess.")] = True,
    jobs: Annotated[int, typer.Option(min=1, help="Processes.")] = 1,
    verbose: Annotated[bool, typer.Option("--verbose", "-v", help="List every mistake.")] = False,
) -> None:
    """Score the detectors against known faults."""
    if preset not in PRESETS:
        raise UserError(f"--preset {preset!r} must be one of: {', '.join(PRESETS)}")
    fleets = (
        [each for text in fleet for each in _named_fleets(text)] if fleet else preset_fleets(preset, held_out)
    )
    if not held_out and any(each.seed >= HELD_OUT_FROM for each in fleets):
        raise UserError(f"seeds from {HELD_OUT_FROM} are kept for reporting; pass --held-out to use them")
    others = {file.stem: load_settings(file, {}, {}).detection for file in settings or ()}
    contenders = Contenders({OURS: DetectionSettings()} | others, baselines)
    asked = {
        "gpus": gpus,
        "hours": hours,
        "faults": faults,
        "kinds": kind and tuple(kind),
        "classes": classes,
    }
    changes = {name: value for name, value in asked.items() if value is not None}
    work = [trial for each in fleets for trial in _trials(each, changes, data, contenders)]
    with_real_set = not fleet and preset in PRESETS_WITH_REAL_SET
    if not work and not (with_real_set and data):
        raise UserError("there is nothing to run; real recordings need --data")
    if with_real_set and data:
        print("Judging the real recordings and the bug reports takes a few minutes.", file=sys.stderr)
        print("# Scorecard, on real data", *real_scorecard(data, jobs), sep="\n\n", end="\n\n", flush=True)
    elif with_real_set:
        print("The real recordings and the bug reports were left out, since --data was not given.\n")
    if not work:
        return
    trials = _run(work, jobs)
    if verbose:
        print(*mistakes(trials), "", sep="\n")
    print(f"# Scorecard, on {'held-out' if held_out else 'tuning'} seeds", *scorecard(trials), sep="\n\n")
    if not data and any(each.shape == REAL for each in fleets):
        print("\nNo faults were spliced into real recordings, since --data was not given.")


if __name__ == "__main__":
    app = typer.Typer(pretty_exceptions_enable=False, rich_markup_mode=None, add_completion=False)
    app.command()(main)
    try:
        app()
    except UserError as error:
        print(f"scorecard: {error}", file=sys.stderr)
        sys.exit(2)
