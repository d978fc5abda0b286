"""The table of file formats: how each is recognised, and how it is read.

To add a format, write its reader and give it a row in `FORMATS`.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

from collectors.kernel.faults.driver import SMI_MISMATCH
from collectors.recordings.exporter.page_file import PageReader, is_page
from collectors.recordings.exporter.saved_series import SavedSeries
from collectors.recordings.exporter.series_table import SeriesHeader, SeriesTableReader, find_series_header
from collectors.recordings.json_lines import Collected, is_collected
from collectors.recordings.nvidia_smi.reader import read_smi_text
from collectors.recordings.nvidia_smi.recognition import SmiText, find_smi_text
from collectors.recordings.nvidia_smi.xml_report import XML_HEAD_LINES, SmiXmlReader, is_smi_xml
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.header import Header, find_header, find_long_table, has_rows
from collectors.recordings.tables.reader import TableReader
from collectors.recordings.tables.rows import RowStore
from collectors.recordings.text_file import HEAD_LINES, TextFile
from collectors.recordings.unknown import has_smi_help, table_width

_HOST_LABEL = re.compile(r'(?i)\b(?:hostname|instance|node)(?:="+(?!localhost")[^"]|[,;\t"]|$)')

# What recognising a file found out that its reader needs, such as a table's header. Otherwise just True.
Layout = TypeVar("Layout")


@dataclass
class Probe:
    """A file whose format is being recognised."""

    file: TextFile
    options: ReadOptions

    @cached_property
    def header(self) -> Header | SeriesHeader | None:
        """Several formats ask for it, and finding it is slow."""
        file, options = self.file, self.options
        if has_smi_help(file):
            return None
        # The titles on nvidia-smi's screen pass for a header, so there a table must be the bulk of the file.
        if not options.columns and (text := find_smi_text(file.head)) and text.has_report:
            return find_long_table(file)
        return find_series_header(file, options) or find_header(file, options.columns)


class Stores:
    """Where the readers put what they read, from all the files of a recording."""

    def __init__(self, options: ReadOptions) -> None:
        self.rows = RowStore()
        self.events = Collected()
        self.series = SavedSeries()
        self.pages = PageReader(self.series, options)
        # Each with the numbers of the lines to leave out. Logs are read last, since samples give the year.
        self.possible_logs: dict[Path, set[int]] = {}


class Source(NamedTuple):
    """A file to read. `host` is for readings that name none, and `say` shows the user a note on the file."""

    file: TextFile
    options: ReadOptions
    host: str
    say: Callable[[str], None]


def _has_host_label(file: TextFile, _: object) -> bool:
    return bool(_HOST_LABEL.search(file.head_text))


@dataclass(frozen=True)
class Format(Generic[Layout]):
    name: str
    # Returns None or False for a file of another format.
    recognise: Callable[[Probe], Layout | None]
    read: Callable[[Source, Layout, Stores], None]
    # Whether the file says which host it is from. If not, the node may be named after the file.
    names_host: Callable[[TextFile, Layout], bool] = _has_host_label


def _read_collected(source: Source, _: bool, stores: Stores) -> None:
    stores.events.read(source.file)


def _is_smi_xml(probe: Probe) -> bool:
    if found := is_smi_xml(probe.file):
        probe.file.extend_head(XML_HEAD_LINES)
    return found


def _read_smi_xml(source: Source, _: bool, stores: Stores) -> None:
    SmiXmlReader(source.file, stores.rows, source.options, source.host).read(source.say)


def _read_pages(source: Source, _: bool, stores: Stores) -> None:
    stores.pages.read(source.file, source.host, source.say)


def _find_series_table(probe: Probe) -> SeriesHeader | None:
    return probe.header if isinstance(probe.header, SeriesHeader) else None


def _read_series_table(source: Source, header: SeriesHeader, stores: Stores) -> None:
    SeriesTableReader(source.file, header, stores.series, source.host).read(source.options, source.say)


def _has_only_mismatch(file: TextFile) -> bool:
    """A script wrote a header, and nvidia-smi then printed only its error. The log reader reports that."""
    return len(file.head) < HEAD_LINES and any(SMI_MISMATCH in line for _, line in file.head)


def _find_smi_text(probe: Probe) -> SmiText | None:
    file, header = probe.file, probe.header
    if isinstance(header, Header) and (has_rows(header, file) or _has_only_mismatch(file)):
        return None
    file.allow_rereading()
    is_table, text = table_width(file), find_smi_text(file.lines())
    file.release()
    # A table's rows may have nvidia-smi's errors among them.
    if not text or (not text.has_report and (is_table or header)):
        return None
    file.extend_head(XML_HEAD_LINES)
    return text


def _read_smi_text(source: Source, _: SmiText, stores: Stores) -> None:
    rows_before = stores.rows.count
    text = read_smi_text(source.file, stores.rows, source.options, source.host, source.say)
    if text.has_other_lines or stores.rows.count == rows_before:
        stores.possible_logs[source.file.path] = text.error_lines


def _find_table(probe: Probe) -> Header | None:
    file, header = probe.file, probe.header
    if isinstance(header, Header) and (has_rows(header, file) or not _has_only_mismatch(file)):
        return header
    return None


def _read_table(source: Source, header: Header, stores: Stores) -> None:
    TableReader(source.file, stores.rows, source.options, source.say).read(header, source.host)


def _queue_log(source: Source, _: bool, stores: Stores) -> None:
    stores.possible_logs[source.file.path] = set()


# Any text may be a log, and only reading all of it shows whether it is.
KERNEL_LOG = Format("kernel log", lambda _: True, _queue_log, lambda *_: False)

# The first row that recognises a file reads it, so the strictest formats come first.
FORMATS: tuple[Format[Any], ...] = (
    Format("collector output", lambda probe: is_collected(probe.file), _read_collected, lambda *_: True),
    Format("nvidia-smi XML", _is_smi_xml, _read_smi_xml, lambda *_: False),
    Format("exporter page", lambda probe: is_page(probe.file), _read_pages),
    Format("series table", _find_series_table, _read_series_table),
    Format("nvidia-smi text", _find_smi_text, _read_smi_text, lambda _, text: text.names_host),
    Format("table", _find_table, _read_table, lambda _, header: header.names_host),
    KERNEL_LOG,
)


def recognise(file: TextFile, options: ReadOptions) -> tuple[Format[Any], Any]:
    """The file's format, and the layout to give to that format's reader."""
    probe = Probe(file, options)
    return next((each, layout) for each in FORMATS if (layout := each.recognise(probe)))
