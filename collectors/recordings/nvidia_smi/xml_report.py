"""Reads `nvidia-smi -q -x`, one report or many in a row, as though it were a table."""

import re
from collections.abc import Callable
from itertools import count
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from collectors.kernel.driver_messages import pci_address
from collectors.recordings.options import ReadOptions
from collectors.recordings.tables.cells import is_missing
from collectors.recordings.tables.columns import Column
from collectors.recordings.tables.fields import Meaning
from collectors.recordings.tables.readings import Readings
from collectors.recordings.tables.row_writer import RowWriter
from collectors.recordings.tables.rows import NOT_RECORDED, RowStore, too_many_gpus
from collectors.recordings.tables.timestamps import TimeParser
from collectors.recordings.tables.unreadable_gpus import fault_in, gpu_without_handle
from collectors.recordings.text_file import TextFile
from schemas.errors import UserError
from schemas.events import MAX_GPUS_PER_NODE, GpuInfo
from schemas.metrics import BLANKS, SOURCE_FIELDS
from schemas.text import clean_name

MAX_DEPTH = 32
# The longest real one, of a GPU that lists every clock it supports, has under 3,000.
MAX_ELEMENTS_PER_GPU = 50_000
# Far enough to reach the first UUID, which follows the MIG devices.
XML_HEAD_LINES = 400

_ROOT = "nvidia_smi_log"
_START = re.compile(rf"<{_ROOT}\s*>")
# nvidia-smi doesn't escape a command line, and we have no use for one.
_COMMAND = re.compile(r"<process_name>.*?(?:</process_name>|$)")
# Each field's places under <gpu>, in drivers new and old. The first with a value is read.
_PATHS = {name: each.smi_xml for name, each in SOURCE_FIELDS.items() if each.smi_xml}
# Newer drivers give no total, only the parts.
_ECC = {
    "ecc_corrected": re.compile("[sd]ram_correctable|single_bit"),
    "ecc_uncorrected": re.compile("[sd]ram_uncorrectable(?:_parity|_secded)?|double_bit"),
}


def is_smi_xml(file: TextFile) -> bool:
    return any(_START.search(line) for _, line in file.head)


class SmiXmlReader:
    def __init__(self, file: TextFile, store: RowStore, options: ReadOptions, host: str) -> None:
        self._file = file
        self._gpus = GpuElements(file, store, options, host)
        self._writer = self._gpus.writer
        self._report: _Report | None = None

    def read(self, say: Callable[[str], None]) -> None:
        for number, line in self._file.lines():
            self._number = number
            before, *reports = _START.split(line) if _ROOT in line else (line,)
            self._feed(before)
            for text in reports:
                self._drop_report("the report before this one is cut short")
                self._report = _Report(lambda gpu, said: self._gpus.add(gpu, said, self._number))
                self._feed(f"<{_ROOT}>{text}")
        self._drop_report("the last report is cut short")
        self._writer.close()
        if not self._writer.rows:
            raise self._file.error(f"no GPU can be read from it; {self._file.first_skip or 'it lists none'}")
        if len(self._gpus.indexes) > 1:
            say("read as nvidia-smi's XML, which has no index, so GPUs are numbered as they are listed")

    def _feed(self, text: str) -> None:
        if not self._report:
            if (lost := gpu_without_handle(text)) and not self._writer.add_lost(lost):
                self._file.skip(self._number, f"nvidia-smi has lost GPU {lost.id}")
            elif "<!ENTITY" in text:
                raise UserError(f"line {self._number} declares an XML entity, which nvidia-smi never does")
            return
        inside, end, _ = text.partition(f"</{_ROOT}>")
        try:
            self._report.feed(_COMMAND.sub("", inside) if "<process_name>" in inside else inside)
        except expat.ExpatError as error:
            self._drop_report(f"{expat.ErrorString(error.code)}, so the rest of that report is left out")
        if end:
            self._report = None

    def _drop_report(self, cause: str) -> None:
        if self._report:
            self._file.skip(self._number, cause)
        self._report = None


class GpuElements:
    """Makes a row of each <gpu>, whether it was read from XML or from the text of `nvidia-smi -q`."""

    def __init__(self, file: TextFile, store: RowStore, options: ReadOptions, host: str) -> None:
        self._file = file
        self._store = store
        self._host = host
        self._times = TimeParser.of(options)
        self._interval_s = options.interval_s
        self._gpu_model = options.gpu_model
        self.writer = RowWriter(store, options.interval_s)
        fields = enumerate([*_PATHS, *_ECC])
        self._readings = Readings([Column(at, field, Meaning(field)) for at, field in fields], ",")
        self.writer.start(len(self._readings.by_position), self._readings.settle)
        self.indexes: dict[str, int] = {}
        # Of GPUs that nvidia-smi names as lost, and so doesn't list.
        self.lost_indexes: set[int | None] = set()
        self._places: dict[str, str] = {}

    def add(self, gpu: Element, said: dict[str, str], line: int) -> None:
        pci = pci_address(gpu.findtext("pci/pci_bus_id") or gpu.get("id", ""))
        uuid, model, serial, vbios = (
            clean_name(text) if (text := _first(gpu, path)) and not is_missing(text) else None
            for path in ("uuid", "product_name", "serial", "vbios_version")
        )
        cells = [_first(gpu, paths) for paths in _PATHS.values()] + [
            _ecc(gpu, each) for each in _ECC.values()
        ]
        try:
            if not (place := pci or uuid):
                raise ValueError("a GPU has neither a bus id nor a UUID")
            if not any(cells):
                raise ValueError(f"the report has none of the readings of GPU {place}")
            timed = "timestamp" in said or not self._interval_s
            time_ms = self._times(said.get("timestamp", "")) if timed else None
            values = [own[cells[at]] for at, own in self._readings.by_position]
        except ValueError as problem:
            self._file.skip(line, str(problem))
            return
        # By the first report, since a GPU that drops out would renumber those after it.
        if (index := self.indexes.get(place)) is None:
            taken = self.lost_indexes.union(self.indexes.values())
            index = self.indexes[place] = next(each for each in count() if each not in taken)
        if index >= MAX_GPUS_PER_NODE:
            raise too_many_gpus()
        # People mask UUIDs before they share a report, often all in the same way.
        if uuid and self._places.setdefault(uuid, place) != place:
            uuid = None
        driver = clean_name(said.get("driver_version", "")) or None
        model = model or self._gpu_model
        info = GpuInfo(uuid or place, index, uuid, model, pci, serial, driver=driver, vbios=vbios)
        number = self._store.gpu_number(self._host, info)
        vital = [_first(gpu, _PATHS[field]) for field in ("utilization_pct", "power_w")]
        self.writer.add(time_ms, number, NOT_RECORDED, values, fault_in(cells, vital))


class _Report:
    """Parsing starts at the root, so no DTD or entity is ever read. One GPU at a time is held in memory."""

    def __init__(self, on_gpu: Callable[[Element, dict[str, str]], None]) -> None:
        self._on_gpu = on_gpu
        self._said: dict[str, str] = {}
        self._depth = self._elements = self._unclosed_chars = 0
        self._builder = TreeBuilder()
        self._parser = expat.ParserCreate()
        self._parser.buffer_text = True
        self._parser.StartElementHandler, self._parser.EndElementHandler = self._start, self._end

    def feed(self, text: str) -> None:
        self._unclosed_chars += len(text)
        if self._unclosed_chars > 100 * MAX_ELEMENTS_PER_GPU:
            raise UserError(f"an XML element is over the limit of {100 * MAX_ELEMENTS_PER_GPU:,} characters")
        self._parser.Parse(text)

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        self._depth += 1
        self._elements += 1
        if self._depth > MAX_DEPTH:
            raise UserError(f"XML is nested deeper than the limit of {MAX_DEPTH}")
        if self._elements > MAX_ELEMENTS_PER_GPU:
            raise UserError(f"a GPU has more than the limit of {MAX_ELEMENTS_PER_GPU:,} XML elements")
        if self._depth == 2:
            self._builder = TreeBuilder()
            self._parser.CharacterDataHandler = self._builder.data
        self._builder.start(tag, attributes)

    def _end(self, tag: str) -> None:
        self._depth -= 1
        if not self._depth:
            return
        element = self._builder.end(tag)
        if self._depth == 1:
            self._elements = self._unclosed_chars = 0
            if tag == "gpu":
                self._on_gpu(element, self._said)
            elif tag in ("timestamp", "driver_version"):
                self._said[tag] = (element.text or "").strip()


def _first(gpu: Element, paths: str) -> str:
    """Where no path has a value, returns the first one's text, which may say that the GPU is lost."""
    texts = [text.strip() for path in paths.split() if (text := gpu.findtext(path))]
    found = next(
        (text for text in texts if re.search(r"\d", text) or not is_missing(text)), "".join(texts[:1])
    )
    return re.sub(r"(?<=\d)x$", "", found)


def _ecc(gpu: Element, parts: re.Pattern[str]) -> str:
    found = [part for part in gpu.findall("ecc_errors/volatile/*") if parts.fullmatch(part.tag)]
    counts = [(part.findtext("total") or part.text or "").strip() for part in found]
    numbers = (int(count) for count in counts if re.fullmatch("[0-9]{1,18}", count))
    known = [count for count in numbers if count not in BLANKS]
    return str(sum(known)) if known else ""
