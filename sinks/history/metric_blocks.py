"""The packed form of metric history: entries sorted by key, and cut into shards that are read alone."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cramjam
import msgspec
import numpy as np
from msgspec import Struct
from numpy.typing import NDArray

# An hour of 256 GPUs. A reader unpacks this much for each hour that it wants.
_ENTRIES_PER_SHARD = 3_072
_MOST_SHARD_BITS = 12
# The first rows of `cells`: the step's number within its hour, and a place in `labels`.
STEP, LABEL, FIRST_READING = 0, 1, 2


class Entries(NamedTuple):
    """`cells` has a column for each key. A reading is a whole number plus 1, and 0 is missing."""

    keys: NDArray[np.uint64]
    cells: NDArray[np.int32]
    labels: list[bytes]


class _Block(Struct, array_like=True):
    """Stored as MessagePack under zstd."""

    # Each key once, as uint64, and how many entries it has, as uint32. Both are little-endian.
    keys: bytes
    counts: bytes
    # The lowest byte of every cell, then the next. Most of the higher ones are then long runs.
    planes: bytes
    labels: list[bytes]


_decode_block = msgspec.msgpack.Decoder(_Block).decode


def shards_of(key: int) -> list[int]:
    """Where a key may be. Shards are numbered like a heap: 1 has all keys, 2 and 3 half of them each."""
    return [1 << bits | key >> (64 - bits) for bits in range(_MOST_SHARD_BITS + 1)]


def joined(parts: Sequence[Entries]) -> Entries:
    labels = sorted({label for part in parts for label in part.labels})
    places = {label: place for place, label in enumerate(labels)}
    cells = np.concatenate([part.cells for part in parts], axis=1)
    cells[LABEL] = np.concatenate(
        [np.array([places[label] for label in part.labels], np.int32)[part.cells[LABEL]] for part in parts]
    )
    return Entries(np.concatenate([part.keys for part in parts]), cells, labels)


def pack(parts: Sequence[Entries]) -> Iterator[tuple[int, bytes]]:
    """Each shard's number and block. They depend on the entries alone, and not on how those were split."""
    keys, cells, labels = joined(parts)
    order = np.lexsort((cells[STEP].astype(np.int64) << 32 | cells[LABEL], keys))
    # `take` would otherwise copy all the cells for each shard.
    keys, cells = keys[order], np.ascontiguousarray(cells)
    bits = min(((len(keys) - 1) // _ENTRIES_PER_SHARD).bit_length(), _MOST_SHARD_BITS)
    starts = keys.searchsorted(np.array([shard << (64 - bits) for shard in range(1 << bits)], np.uint64))
    for shard, (start, end) in enumerate(zip(starts, [*starts[1:], len(keys)], strict=True)):
        if end > start:
            yield 1 << bits | shard, _packed(keys[start:end], cells.take(order[start:end], axis=1), labels)


def _packed(keys: NDArray[np.uint64], cells: NDArray[np.int32], labels: list[bytes]) -> bytes:
    distinct, counts = np.unique(keys, return_counts=True)
    used, cells[LABEL] = np.unique(cells[LABEL], return_inverse=True)
    block = _Block(
        distinct.astype("<u8").tobytes(),
        counts.astype("<u4").tobytes(),
        cells.astype("<i4").view(np.uint8).reshape(-1, 4).T.tobytes(),
        [labels[place] for place in used.tolist()],
    )
    return bytes(cramjam.zstd.compress(msgspec.msgpack.encode(block), level=1))


def unpack(packed: bytes, key: int | None = None) -> Entries | None:
    """All of a block, or one key's entries. None if there are none, or the block is damaged."""
    try:
        block = _decode_block(cramjam.zstd.decompress(packed))
    except (cramjam.DecompressionError, msgspec.DecodeError):
        return None
    keys = np.frombuffer(block.keys, "<u8").repeat(np.frombuffer(block.counts, "<u4"))
    own = slice(None)
    if key is not None:
        own = slice(keys.searchsorted(np.uint64(key)), keys.searchsorted(np.uint64(key), "right"))
        if own.start == own.stop:
            return None
    planes = np.frombuffer(block.planes, np.uint8).reshape(4, -1, len(keys))[:, :, own]
    cells = np.stack(list(planes), axis=2).view("<i4")[:, :, 0]
    if key is None:
        return Entries(keys, cells, block.labels)
    used, cells[LABEL] = np.unique(cells[LABEL], return_inverse=True)
    return Entries(keys[own].copy(), cells, [block.labels[place] for place in used.tolist()])
