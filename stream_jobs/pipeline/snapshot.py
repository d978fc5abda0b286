"""Disposable state as sections of named arrays. Nothing in it is pickled, so nothing in it can run."""

import io
import zipfile
import zlib
from collections import defaultdict
from typing import Any, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

Section = dict[str, NDArray[Any]]
_Value = TypeVar("_Value")


def pack(sections: dict[str, Section]) -> bytes:
    buffer = io.BytesIO()
    arrays = {
        f"{section}/{name}": array for section, named in sections.items() for name, array in named.items()
    }
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    return buffer.getvalue()


def unpack(snapshot: bytes) -> dict[str, Section]:
    """A section that is missing, like every section of an unreadable snapshot, is empty."""
    sections: dict[str, Section] = defaultdict(dict)
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(snapshot), allow_pickle=False) as saved:
            for key in saved.files:
                section, _, name = key.partition("/")
                sections[section][name] = saved[key]
    except (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        sections.clear()
    return sections


def to_section(value: object) -> Section:
    return {"json": np.frombuffer(msgspec.json.encode(value), np.uint8)}


def from_section(section: Section, shape: type[_Value]) -> _Value | None:
    try:
        return msgspec.json.decode(section["json"].tobytes(), type=shape)
    except (KeyError, msgspec.DecodeError):
        return None
