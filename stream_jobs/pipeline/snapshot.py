"""Saves disposable state as sections of named arrays. Nothing is pickled, so a snapshot can't run code."""

import io
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal

import cramjam
import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from detectors.arrays.state import Section
from schemas.cluster import FleetObject
from stream_jobs.pipeline.fleet.state import Node

_Order = Literal["C", "F"]
_LAYOUT = msgspec.json.Decoder(tuple[str, tuple[int, ...], _Order])
_UNREADABLE = (
    OSError,
    TypeError,
    ValueError,
    msgspec.DecodeError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    cramjam.DecompressionError,
)


class Clock(Struct, forbid_unknown_fields=True):
    now_ms: int = 0
    closed_until_ms: int = 0
    evaluated_until_ms: int = 0
    # How long the whole log has been silent in all. In that time no one node's silence means anything.
    silent_ms: int = 0
    watcher_seqs: dict[str, int] = {}
    # For each batch length that windows must wait for, when a collector last used it.
    batches_seen_ms: dict[int, int] = {}


class Core(Struct):
    """The state that is not arrays. Without it the arrays' slots mean nothing."""

    metrics: tuple[str, ...]
    capacity: int
    clock: Clock
    nodes: list[Node]
    objects: list[FleetObject]


def pack(sections: Iterable[tuple[str, Section]]) -> bytes:
    """A zip of arrays, each under zstd, with its type and shape as its comment.

    Zip's own deflate would hold a large cluster up for seconds. Higher levels of zstd save only a tenth.
    """
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for section, named in sections:
            for name, array in named.items():
                entry, order = zipfile.ZipInfo(f"{section}/{name}"), _order(array)
                entry.comment = msgspec.json.encode((array.dtype.str, array.shape, order))
                packed = cramjam.zstd.compress(_bytes_of(array, order), level=1)
                archive.writestr(entry, bytes(packed))
    return buffer.getvalue()


def _order(array: NDArray[Any]) -> _Order:
    return "F" if array.flags.f_contiguous else "C"


def _bytes_of(array: NDArray[Any], order: _Order) -> memoryview:
    """A view, unless the array has gaps."""
    return array.ravel(order).view(np.uint8).data


def _read_array(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> NDArray[Any]:
    dtype, shape, order = _LAYOUT.decode(entry.comment)
    array = np.empty(shape, dtype, order)
    # numpy refuses to view an array of objects as bytes.
    if cramjam.zstd.decompress_into(archive.read(entry), _bytes_of(array, order)) != array.nbytes:
        raise EOFError
    return array


def unpack(snapshot: bytes) -> Mapping[str, Section]:
    """A section that is missing, like every section of an unreadable snapshot, is empty."""
    sections: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    try:
        with zipfile.ZipFile(io.BytesIO(snapshot)) as archive:
            for entry in archive.infolist():
                section, _, name = entry.filename.partition("/")
                sections[section][name] = _read_array(archive, entry)
    except _UNREADABLE:
        sections.clear()
    return sections
