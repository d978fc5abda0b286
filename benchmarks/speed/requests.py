"""Turns a log into the requests that its collectors would make, and makes them."""

import socket
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby
from typing import IO, NamedTuple

from aiokafka.record.default_records import DefaultRecordBatch
from msgspec.structs import replace

from benchmarks.speed.fleet import INTERVAL_S
from collectors.publishing.batching import may_wait
from collectors.publishing.kafka import record_batch
from schemas.events import Event, Record, Samples, Xid, decode_record, encode_message

_HEADER = struct.Struct("qiiii")
# A fleet has one for each node. This many keep a node's requests in order, and seldom wait for another's.
_CONNECTIONS = 500
_PRODUCE, _VERSION, _ALL_REPLICAS, _TIMEOUT_MS = 0, 7, -1, 30_000


class Request(NamedTuple):
    time_ms: int
    sender: int
    records: int
    samples: int
    batch: bytes

    def decoded(self) -> Iterator[Record]:
        return (decode_record(self.time_ms, each.value) for each in DefaultRecordBatch(self.batch))


class Collectors:
    """Each sends a tick's events together, or keeps them for the next tick as `collect.batch_s` allows."""

    def __init__(self) -> None:
        self._numbers: dict[str, int] = {}
        self._snapshots: dict[tuple[int, type], Event] = {}
        self._held: dict[int, list[Record]] = defaultdict(list)

    def sends(self, records: Iterable[Record], batch_s: int) -> Iterator[tuple[int, list[Record]]]:
        """Each request's sender and records."""
        for (time_ms, run), tick in groupby(records, lambda each: (each.time_ms, each.message.collector_run)):
            sender, own = self._numbers.setdefault(run, len(self._numbers)), list(tick)
            news = [self._is_news(sender, each.message.event) for each in own]
            self._held[sender] += own
            if any(news) or not may_wait(time_ms, INTERVAL_S * 1000, batch_s):
                held = self._held.pop(sender)
                yield (
                    sender,
                    [Record(time_ms, replace(message, age_ms=time_ms - at_ms)) for at_ms, message in held],
                )

    def requests(self, records: Iterable[Record], batch_s: int) -> Iterator[Request]:
        for sender, own in self.sends(records, batch_s):
            batch = record_batch([encode_message(each.message) for each in own], own[0].time_ms)
            yield Request(own[0].time_ms, sender, len(own), sum(map(count_samples, own)), batch)

    def _is_news(self, sender: int, event: Event) -> bool:
        if isinstance(event, Samples):
            return False
        before, self._snapshots[sender, type(event)] = self._snapshots.get((sender, type(event))), event
        return isinstance(event, Xid) or not hasattr(event, "node") or before != event


def count_samples(record: Record) -> int:
    return len(event.gpus) if isinstance(event := record.message.event, Samples) else 0


def write_requests(requests: Iterable[Request], file: IO[bytes]) -> None:
    """Made beforehand, so that the simulator takes no processor from what is measured."""
    for *header, batch in requests:
        file.write(_HEADER.pack(*header, len(batch)) + batch)
    file.flush()


def read_requests(file: IO[bytes]) -> Iterator[Request]:
    file.seek(0)
    while header := file.read(_HEADER.size):
        time_ms, sender, records, samples, size = _HEADER.unpack(header)
        yield Request(time_ms, sender, records, samples, file.read(size))


class Producer:
    """Speaks Kafka's Produce over plain sockets, at a tenth of a client library's cost to the machine."""

    def __init__(self, address: str) -> None:
        host, _, port = address.partition(":")
        self._sockets = [socket.create_connection((host, int(port)), timeout=60) for _ in range(_CONNECTIONS)]
        self._awaited: set[socket.socket] = set()

    def send(self, connection: int, topics: Sequence[str], batch: bytes) -> None:
        """With one request in flight on each connection, as a collector has."""
        own = self._sockets[connection % _CONNECTIONS]
        self._check_answer(own)
        body = struct.pack(
            ">hhihhhii", _PRODUCE, _VERSION, 0, -1, -1, _ALL_REPLICAS, _TIMEOUT_MS, len(topics)
        )
        for name in map(str.encode, topics):
            body += struct.pack(f">h{len(name)}siii", len(name), name, 1, 0, len(batch)) + batch
        own.sendall(struct.pack(">i", len(body)) + body)
        self._awaited.add(own)

    def _check_answer(self, own: socket.socket) -> None:
        if own not in self._awaited:
            return
        self._awaited.remove(own)
        answer = _receive(own, int.from_bytes(_receive(own, 4)))
        position = 8
        for _ in range(int.from_bytes(answer[4:8])):
            position += 2 + int.from_bytes(answer[position : position + 2])
            _, _, code, *_ = struct.unpack_from(">iihqqq", answer, position)
            position += struct.calcsize(">iihqqq")
            if code:
                raise RuntimeError(f"the broker refused a request with error {code}")

    def settle(self) -> None:
        for own in list(self._awaited):
            self._check_answer(own)

    def close(self) -> None:
        for own in self._sockets:
            own.close()


def _receive(own: socket.socket, size: int) -> bytes:
    received = b""
    while len(received) < size:
        if not (more := own.recv(size - len(received))):
            raise ConnectionError("the broker closed a connection")
        received += more
    return received
