"""The options with which `analyze`, `backtest` and `replay` read recorded files, and the reading."""

from contextlib import closing, suppress
from pathlib import Path
from typing import Annotated, Literal
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

import typer

from collectors.recordings.inputs import find_files
from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import History, Recording
from schemas.clock import to_ms
from schemas.errors import UserError
from schemas.text import clean_name
from warpvane.cli.shared.options import parse_moment, warn
from warpvane.cli.shared.progress import Meter

DEFAULT_CLUSTER = "recording"
FILES_HELP = "Readings and kernel logs in any mix, folders of them, or - for standard input."
Timezone = Annotated[
    str, typer.Option(metavar="ZONE", help="The zone of times that name none, as in Europe/Paris.")
]
Columns = Annotated[
    str,
    typer.Option(
        metavar="A,B,C",
        help="The columns of a table with no header, or OLD=NEW to rename some.",
        show_default=False,
    ),
]
Interval = Annotated[
    float | None, typer.Option(metavar="SECONDS", help="The time between rows that have none.")
]
Node = Annotated[str | None, typer.Option(metavar="NAME", help="The node of files that name no host.")]
GpuModel = Annotated[
    str | None, typer.Option(metavar="NAME", help="The model of GPUs that name none, for prices.")
]
BootTime = Annotated[
    str | None, typer.Option(metavar="TIME", help="When the node booted, for dmesg with no dates.")
]
DateOrder = Annotated[
    Literal["dmy", "mdy"] | None, typer.Option(help="Whether 03/02/2026 is day-first or month-first.")
]


def read_options(
    timezone: str,
    columns: str,
    interval_s: float | None,
    node: str | None,
    gpu_model: str | None,
    boot_time: str | None,
    date_order: str | None = None,
) -> ReadOptions:
    try:
        zone = ZoneInfo(timezone)
    except (ZoneInfoNotFoundError, ValueError, OSError):
        raise UserError(f"--timezone {timezone!r} is not a zone name such as UTC or Europe/Paris") from None
    if interval_s is not None and not 0.001 <= interval_s <= 3600:
        raise UserError("--interval must be from 0.001 to 3600 seconds")
    return ReadOptions(
        zone,
        tuple(name.strip() for name in columns.split(",")) if columns else (),
        interval_s,
        clean_name(node) if node else None,
        clean_name(gpu_model) if gpu_model else None,
        to_ms(parse_moment(boot_time, "--boot-time", zone)) if boot_time else None,
        date_order == "dmy" if date_order else None,
    )


def read_files(
    files: list[Path], options: ReadOptions, source: History | None = None, notes: list[str] | None = None
) -> Recording:
    """Warnings wait until all the files have been read, so that a refusal stays one line.

    They are added to `notes` as well.
    """
    warnings: list[str] = []
    total_bytes = 0
    # The reader will say what is wrong with a file that can't be measured.
    with suppress(OSError):
        total_bytes = sum(file.stat().st_size for file, _ in find_files(files))
    with closing(Meter("Reading", total_bytes)) as meter:
        recording = Recording(files, options, warnings.append, meter.advance, source)
    for warning in dict.fromkeys(warnings):
        warn(warning)
        if notes is not None:
            notes.append(warning)
    return recording
