"""Finds the files that were meant, opens each, and tells by its first lines which reader it is for."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from collectors.kernel.faults.driver import SMI_MISMATCH
from collectors.recordings.exporter.page_file import is_page
from collectors.recordings.exporter.series_table import SeriesHeader, find_series_header
from collectors.recordings.identity import REAL_UUID
from collectors.recordings.json_lines import is_collected
from collectors.recordings.nvidia_smi.marks import SmiText, find_smi_text
from collectors.recordings.nvidia_smi.xml_report import XML_HEAD_LINES, is_smi_xml
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.header import Header, find_header, find_long_table, has_rows
from collectors.recordings.text_file import (
    HEAD_LINES,
    NO_ROWS,
    STANDARD_INPUT,
    NotTextError,
    TextFile,
)
from collectors.recordings.unknown import has_smi_help, table_width
from schemas.errors import UserError
from schemas.text import counting_order

MAX_FILES = 20_000
MAX_FOLDER_DEPTH = 8
# Well under the 256 open files that some systems allow.
_OPEN_FILES = 64
_HOST_LABEL = re.compile(r'(?i)\b(?:hostname|instance|node)(?:="+(?!localhost")[^"]|[,;\t"]|$)')

Shape = Header | SeriesHeader | SmiText | Literal["collected", "xml", "page", "other"]


@dataclass
class Input:
    file: TextFile
    shape: Shape
    # A folder may hold anything, so what no reader knows is passed over there, and refused elsewhere.
    in_folder: bool
    names_host: bool
    uuids: list[str]


def find_files(paths: Sequence[Path]) -> list[tuple[Path, bool]]:
    """Each with whether it was found in a folder. One that is named twice would count its Xids twice."""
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
    """`passed` is told of each file in a folder that is not text, or is empty."""
    for count, (path, in_folder) in enumerate(find_files(paths)):
        try:
            file = TextFile(path, on_read)
        except NotTextError as error:
            if not in_folder:
                raise
            passed(str(error))
            continue
        shape = _shape(file, options)
        if in_folder and _has_no_rows(file, shape):
            passed(f"{file.name}: {NO_ROWS}")
            file.rest()
            continue
        if isinstance(shape, SmiText):
            file.look_further(XML_HEAD_LINES)
        head = "".join(line for _, line in file.head) if shape != "other" else ""
        names_host = (
            shape.names_host if isinstance(shape, Header | SmiText) else bool(_HOST_LABEL.search(head))
        )
        yield Input(file, shape, in_folder, names_host and shape != "xml", REAL_UUID.findall(head)[:256])
        if count >= _OPEN_FILES:
            file.rest()


def _has_no_rows(file: TextFile, shape: Shape) -> bool:
    if not isinstance(shape, Header | SeriesHeader):
        return False
    return shape.line == file.head[-1][0] and len(file.head) < HEAD_LINES


def _shape(file: TextFile, options: ReadOptions) -> Shape:
    if is_collected(file):
        return "collected"
    if is_smi_xml(file):
        file.look_further(XML_HEAD_LINES)
        return "xml"
    if is_page(file):
        return "page"
    header = None if has_smi_help(file) else _table_header(file, options)
    if isinstance(header, SeriesHeader) or (header and has_rows(header, file)):
        return header
    if header and len(file.head) < HEAD_LINES and any(SMI_MISMATCH in line for _, line in file.head):
        # A script wrote the header, and nvidia-smi then had only its fault to tell.
        return "other"
    file.allow_rereading()
    # A table's rows may have nvidia-smi's errors among them.
    is_table, text = table_width(file), find_smi_text(file.lines())
    file.rest()
    return text if text and (text.has_report or not (is_table or header)) else header or "other"


def _table_header(file: TextFile, options: ReadOptions) -> Header | SeriesHeader | None:
    """Beside nvidia-smi's screen, whose titles pass for a header, a table must be the bulk of the file."""
    if not options.columns and (text := find_smi_text(file.head)) and text.has_report:
        return find_long_table(file)
    return find_series_header(file, options) or find_header(file, options.columns)
