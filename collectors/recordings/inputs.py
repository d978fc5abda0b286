"""Finds the files under the given paths, opens each, and recognises its format."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collectors.recordings.exporter.series_table import SeriesHeader
from collectors.recordings.formats import KERNEL_LOG, Format, recognise
from collectors.recordings.identity import REAL_UUID
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.header import Header
from collectors.recordings.text_file import HEAD_LINES, NO_ROWS, STANDARD_INPUT, NotTextError, TextFile
from schemas.errors import UserError
from schemas.text import counting_order

MAX_FILES = 20_000
MAX_FOLDER_DEPTH = 8
# Well under the 256 open files that some systems allow.
_OPEN_FILES = 64


@dataclass
class Input:
    file: TextFile
    format: Format[Any]
    layout: object
    # A folder may hold anything, so what no reader knows is passed over there, and refused elsewhere.
    in_folder: bool
    names_host: bool
    uuids: list[str]


def find_files(paths: Sequence[Path]) -> list[tuple[Path, bool]]:
    """Each file and whether it was found in a folder. No file comes twice, or its Xids would count twice."""
    found: dict[str, tuple[Path, bool]] = {}
    for path in paths:
        is_folder, inside = path != STANDARD_INPUT and os.path.isdir(path), 0  # noqa: PTH112 - never raises
        for inside, each in enumerate(_walk(path, 0) if is_folder else [path], 1):  # noqa: B007
            found.setdefault(os.path.realpath(each), (each, is_folder))
            if len(found) > MAX_FILES:
                raise UserError(f"there are more than the limit of {MAX_FILES:,} files")
        if not inside:
            raise UserError(f"{path}: this directory has no files")
    return list(found.values())


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    if depth > MAX_FOLDER_DEPTH:
        raise UserError(f"{folder}: folders are nested deeper than the limit of {MAX_FOLDER_DEPTH}")
    try:
        with os.scandir(folder) as listing:
            entries = sorted(listing, key=lambda entry: counting_order(entry.name))
    except OSError as error:
        raise UserError(f"{folder}: {error.strerror}") from error
    for entry in entries:
        # A report that was written here quotes Xids, and would pass for a log.
        if entry.name.startswith((".", "__MACOSX")) or entry.name.endswith(".html"):
            continue
        if entry.is_dir(follow_symlinks=False):
            yield from _walk(Path(entry.path), depth + 1)
        elif entry.is_file():
            yield Path(entry.path)


def open_inputs(
    paths: Sequence[Path], options: ReadOptions, on_read: Callable[[int], None], passed: Callable[[str], None]
) -> Iterator[Input]:
    """`passed` is called for each file in a folder that is not text, or is empty."""
    for count, (path, in_folder) in enumerate(find_files(paths)):
        try:
            file = TextFile(path, on_read)
        except NotTextError as error:
            if not in_folder:
                raise
            passed(str(error))
            continue
        file_format, layout = recognise(file, options)
        if in_folder and _has_no_rows(file, layout):
            passed(f"{file.name}: {NO_ROWS}")
            file.release()
            continue
        uuids = [] if file_format is KERNEL_LOG else REAL_UUID.findall(file.head_text)[:256]
        yield Input(file, file_format, layout, in_folder, file_format.names_host(file, layout), uuids)
        if count >= _OPEN_FILES:
            file.release()


def _has_no_rows(file: TextFile, layout: object) -> bool:
    if not isinstance(layout, Header | SeriesHeader):
        return False
    return layout.line == file.head[-1][0] and len(file.head) < HEAD_LINES
