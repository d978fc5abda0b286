"""Saves disposable state as sections of named arrays. Nothing is pickled, so a snapshot can't run code."""

import io
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import cramjam
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from detectors.arrays.state import Section
from schemas.cluster import FleetObject
from stream_jobs.pipeline.fleet.state import Node

_UNREADABLE = (
    OSError,
    ValueError,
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
    # When each length of batch that doesn't end with every window was last seen.
    batches_seen_ms: dict[int, int] = {}


class Core(Struct):
    """The state that is not arrays. Without it the arrays' slots mean nothing."""

    metrics: tuple[str, ...]
    capacity: int
    clock: Clock
    nodes: list[Node]
    objects: list[FleetObject]


def pack(sections: Mapping[str, Section]) -> bytes:
    """A zip of .npy files, each under zstd. Zip's own deflate would hold a large cluster up for seconds."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for section, named in sections.items():
            for name, array in named.items():
                np.lib.format.write_array(plain := io.BytesIO(), array, allow_pickle=False)
                packed = cramjam.zstd.compress(plain.getvalue(), level=1)
                archive.writestr(zipfile.ZipInfo(f"{section}/{name}"), bytes(packed))
    return buffer.getvalue()


def unpack(snapshot: bytes) -> Mapping[str, Section]:
    """A section that is missing, like every section of an unreadable snapshot, is empty."""
    sections: dict[str, dict[str, NDArray[Any]]] = defaultdict(dict)
    try:
        with zipfile.ZipFile(io.BytesIO(snapshot)) as archive:
            for key in archive.namelist():
                section, _, name = key.partition("/")
                plain = bytes(cramjam.zstd.decompress(archive.read(key)))
                sections[section][name] = np.lib.format.read_array(io.BytesIO(plain), allow_pickle=False)
    except _UNREADABLE:
        sections.clear()
    return sections
