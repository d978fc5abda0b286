"""`simulate`: a fleet's telemetry, with the truth about its faults."""

import asyncio
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import IO, Annotated

import msgspec
import typer

from collectors.publishing.json_lines import as_line
from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.events import Message, Record
from schemas.text import counted
from schemas.wire import encode_message
from warpvane.cli.shared.options import (
    ConfigOption,
    KafkaOption,
    ListenOption,
    parse_moment,
    settings_from,
    warn,
)
from warpvane.cli.shared.progress import with_progress
from warpvane.cli.shared.service import log_to_stderr, stop_on_signal
from warpvane.services.monitoring.monitored import monitored
from warpvane.services.monitoring.probe import PlainProbe
from warpvane.settings.all import Settings
from warpvane.simulator.fleet import Simulation
from warpvane.simulator.spec import DEFAULT_START_MS, FleetSpec

# What the first bytes of each file hold.
_TRUTH_MARK = b'{\n  "faults":'
_TELEMETRY_MARK = b'"collector_run":"simulation-'
_LIVE_OPTIONS = {"live", "seed", "listen", "kafka", "config"}


def simulate(
    context: typer.Context,
    output: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Write JSON Lines for `analyze`; - is standard output."),
    ] = None,
    cluster: Annotated[
        str | None, typer.Option(metavar="NAME", help="Publish to Kafka instead, as this new cluster.")
    ] = None,
    truth: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the faults here, as JSON.")
    ] = None,
    gpus: Annotated[int, typer.Option(help="The fleet's size.")] = 128,
    hours: Annotated[float, typer.Option(help="Simulated time. Kinds that need history need 20 to 68.")] = 4,
    interval: Annotated[int, typer.Option(metavar="SECONDS", help="Between samples.")] = 10,
    faults: Annotated[int, typer.Option(help="At most this many; 0 is a healthy fleet.")] = 8,
    kind: Annotated[list[str] | None, typer.Option(help="Only faults of this kind. Repeatable.")] = None,
    kubernetes: Annotated[bool, typer.Option(help="Send pods and nodes; otherwise jobs are Slurm's.")] = True,
    vendor: Annotated[str, typer.Option(metavar="NAME", help="Whose GPUs: nvidia, amd or mixed.")] = "nvidia",
    classes: Annotated[bool, typer.Option("--classes", help="Say which class each workload is.")] = False,
    start: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="A date, a time, or an age such as 4h. Default: 2026-01-07."),
    ] = None,
    seed: Annotated[int, typer.Option(help="The same seed and options give the same bytes.")] = 1,
    live: Annotated[
        bool,
        typer.Option("--live", help="Publish the demo's fleet to Kafka, in real time, until it is stopped."),
    ] = False,
    listen: ListenOption = None,
    kafka: KafkaOption = None,
    config: ConfigOption = None,
) -> None:
    """Make up a fleet's telemetry, with known faults.

    Example: warpvane simulate --output fleet.jsonl --truth faults.json && warpvane analyze fleet.jsonl
    Example: warpvane simulate --live --kafka 127.0.0.1:9092  # A fleet for `process` to judge, with no GPU
    """
    if live:
        for name in sorted(context.params.keys() - _LIVE_OPTIONS):
            if (source := context.get_parameter_source(name)) and source.name != "DEFAULT":
                raise UserError(f"--live plays the demo's fleet, so it takes no --{name}")
        _play_live(settings_from(config, kafka=kafka, listen=listen), seed)
        return
    if listen:
        raise UserError("--listen needs --live")
    if (output is None) == (cluster is None) or (kafka and output):
        raise UserError("pass either --output FILE, or --cluster NAME or --live to publish to Kafka")
    if output and truth and output.resolve() == truth.resolve():
        raise UserError("--output and --truth must be different files")
    fleet = Simulation(
        FleetSpec(
            seed=seed,
            gpus=gpus,
            hours=hours,
            interval_s=interval,
            faults=faults,
            kinds=tuple(kind or ()),
            kubernetes=kubernetes,
            classes=classes,
            vendor=vendor,
            start_ms=to_ms(parse_moment(start, "--start")) if start else DEFAULT_START_MS,
        )
    )
    with ExitStack() as stack:
        # Opened first, so that a bad path is refused before hours of work.
        truth_file = stack.enter_context(_replacing(truth, _TRUTH_MARK)) if truth else None
        records = stack.enter_context(closing(with_progress("Simulating", fleet.records(), fleet.span_ms)))
        if output:
            _write(output, records)
        elif cluster:
            from collectors.recordings.replay import publish_recording

            settings, name = settings_from(config, kafka=kafka), fleet.spec.name
            asyncio.run(publish_recording(settings.kafka, cluster, name, _as_one_run(records, name)))
        if truth_file:
            truth_file.write(msgspec.json.format(msgspec.json.encode(fleet.truth)) + b"\n")
    made = f"{counted(gpus, 'GPU')} on {counted(fleet.nodes, 'node')}"
    warn(f"simulated {made} for {hours:g} h, with {counted(len(fleet.truth.faults), 'fault')}")


def _play_live(settings: Settings, seed: int) -> None:
    from warpvane.services.live_fleet import LiveFleet

    if seed < 0:
        raise UserError("the seed can't be negative")
    log_to_stderr(settings.service.log_format)
    fleet = LiveFleet(settings.kafka, seed)

    async def work() -> None:
        async with monitored(settings.service, PlainProbe(fleet.problem)):
            await fleet.run(stop_on_signal())

    asyncio.run(work())


def _as_one_run(records: Iterable[Record], name: str) -> Iterator[Record]:
    """One sequence for the whole log, by which an interrupted publication is taken up again."""
    for seq, (time_ms, message) in enumerate(records):
        yield Record(time_ms, Message(1, name, seq, 0, message.event))


def _write(output: Path, records: Iterable[Record]) -> None:
    lines = (as_line(time_ms, encode_message(message)) for time_ms, message in records)
    if str(output) == "-":
        sys.stdout.buffer.writelines(lines)
        return
    with _replacing(output, _TELEMETRY_MARK) as file:
        file.writelines(lines)


@contextmanager
def _replacing(path: Path, mark: bytes) -> Iterator[IO[bytes]]:
    """Only an earlier simulation's file is overwritten."""
    try:
        if path.is_file() and path.stat().st_size:
            with path.open("rb") as earlier:
                head = earlier.read(200)
            if mark not in head:
                raise UserError(f"{path} exists and is not from an earlier simulation")
        with path.open("wb") as file:
            yield file
    except OSError as error:
        raise UserError(f"{path}: {error.strerror}") from error
