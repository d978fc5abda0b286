"""Disposable state as sections of named arrays. Nothing in it is pickled, so nothing in it can run."""

import io
import zipfile
import zlib
from collections import defaultdict
from typing import Any, TypeVar

import cramjam
import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

from detectors.workload.crash_loop import Failure
from schemas.cluster import FleetObject
from schemas.incidents import Incident
from stream_jobs.pipeline.fleet import Node

Section = dict[str, NDArray[Any]]
_Value = TypeVar("_Value")
_UNREADABLE = (
    OSError,
    ValueError,
    EOFError,
    RuntimeError,
    zipfile.BadZipFile,
    zlib.error,
    cramjam.DecompressionError,
)


class Clock(Struct):
    now_ms: int = 0
    closed_until_ms: int = 0
    judged_until_ms: int = 0
    watcher_seqs: dict[str, int] = {}


class Core(Struct):
    """The state that is not arrays. Without it the arrays' slots mean nothing."""

    metrics: tuple[str, ...]
    capacity: int
    clock: Clock
    nodes: list[Node]
    incidents: list[Incident]
    objects: list[FleetObject]
    failures: dict[str, tuple[int, list[Failure]]]


def pack(sections: dict[str, Section]) -> bytes:
    """A zip of .npy files, each under zstd. Zip's own deflate would hold a large cluster up for seconds."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for section, named in sections.items():
            for name, array in named.items():
                np.lib.format.write_array(plain := io.BytesIO(), array, allow_pickle=False)
                packed = cramjam.zstd.compress(plain.getvalue(), level=1)
                archive.writestr(zipfile.ZipInfo(f"{section}/{name}"), bytes(packed))
    return buffer.getvalue()


def unpack(snapshot: bytes) -> dict[str, Section]:
    """A section that is missing, like every section of an unreadable snapshot, is empty."""
    sections: dict[str, Section] = defaultdict(dict)
    try:
        with zipfile.ZipFile(io.BytesIO(snapshot)) as archive:
            for key in archive.namelist():
                (section, _, name), content = key.removesuffix(".npy").partition("/"), archive.read(key)
                # The first schema's snapshots are numpy's own .npz files.
                plain = content if key.endswith(".npy") else bytes(cramjam.zstd.decompress(content))
                sections[section][name] = np.lib.format.read_array(io.BytesIO(plain), allow_pickle=False)
    except _UNREADABLE:
        sections.clear()
    return sections


def to_section(value: object) -> Section:
    return {"json": np.frombuffer(msgspec.json.encode(value), np.uint8)}


def from_section(section: Section, shape: type[_Value]) -> _Value | None:
    try:
        return msgspec.json.decode(section["json"].tobytes(), type=shape)
    except (KeyError, msgspec.DecodeError):
        return None
