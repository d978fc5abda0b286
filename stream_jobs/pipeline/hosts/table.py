"""The machines of a cluster, and what each run of a collector has said about the one that it is on."""

from collections.abc import Iterable

from msgspec import Struct

from schemas.events import Boot, Event, Inventory, Record, Sampled
from schemas.node_names import marked_name
from stream_jobs.pipeline.clock.event_time import event_time_ms

# What a collector says where it can't read the kernel's boot id.
_NO_BOOT_ID = "unknown"
_UUID_PREFIX = "GPU-"
# Up to a UUID's first dash.
_SHORT_MARK_CHARS = 8


class Sender(Struct):
    """One run of a collector, which stays on one machine, in one boot, and under one name."""

    run: str
    reported: str
    # The times of its first and last events since its host was last in question.
    first_ms: int
    last_ms: int
    # When the first of them arrived.
    arrived_ms: int
    boot_id: str | None = None
    booted_ms: int | None = None
    # UUIDs, in the order of its inventory.
    gpus: tuple[str, ...] = ()
    has_listed_gpus: bool = False
    has_gpus_without_uuids: bool = False
    # None while it waits, with its records, for evidence of which host it is on.
    host: str | None = None
    waiting: list[Record] = []

    def learn(self, record: Record) -> None:
        message, time_ms = record.message, event_time_ms(record)
        match event := message.event:
            case Boot() if event.boot_id != self.boot_id:
                self.boot_id = None if event.boot_id == _NO_BOOT_ID else event.boot_id
                # A collector's monotonic clock counts from the boot.
                self.booted_ms = None if message.mono_ms is None else time_ms - message.mono_ms
            case Inventory():
                self._list(tuple(gpu.uuid for gpu in event.gpus if gpu.uuid), bool(event.gpus))
            case Sampled() if not self.has_listed_gpus:
                self._list(tuple(gpu for gpu in event.gpus if gpu.startswith(_UUID_PREFIX)), bool(event.gpus))

    def has_reported(self, event: Event) -> bool:
        """Whether `learn` would find nothing new. Collectors repeat their state snapshots."""
        if type(event) is Inventory:
            return bool(self.gpus) and tuple([gpu.uuid for gpu in event.gpus]) == self.gpus
        return type(event) is not Boot or event.boot_id == self.boot_id

    def _list(self, uuids: tuple[str, ...], has_gpus: bool) -> None:
        self.gpus, self.has_listed_gpus = uuids or self.gpus, True
        self.has_gpus_without_uuids = has_gpus and not uuids

    def suffixed_names(self) -> list[str]:
        """Names with a suffix that tells this host from others of the same name, shortest first."""
        prefix, marks = (_UUID_PREFIX, self.gpus[:1]) if self.gpus else ("boot-", (self.boot_id or self.run,))
        mark = marks[0].removeprefix(prefix)
        longer = mark[:_SHORT_MARK_CHARS], mark, f"{mark[:_SHORT_MARK_CHARS]}-{self.run}"
        return [marked_name(self.reported, prefix + each) for each in longer]


class Host(Struct):
    # Its node's name. That is the reported one, unless another host had it first.
    name: str
    reported: str
    gpus: tuple[str, ...] = ()
    # The leading run, whose reports define the host, and since when it has led.
    run: str = ""
    since_ms: int = 0
    boot_id: str | None = None
    booted_ms: int | None = None
    # Oldest first.
    runs: list[str] = []


class HostTable:
    def __init__(self, hosts: Iterable[Host] = ()) -> None:
        self.by_name: dict[str, Host] = {}
        self._by_reported: dict[str, tuple[str, ...]] = {}
        # Guests that share a card list one UUID, and so does a host that has been off since its card moved.
        self._by_gpu: dict[str, tuple[str, ...]] = {}
        for host in hosts:
            self.add(host)

    def add(self, host: Host) -> None:
        self.by_name[host.name] = host
        for index, key in self._entries(host):
            index[key] = (*index.get(key, ()), host.name)

    def remove(self, host: Host) -> None:
        del self.by_name[host.name]
        for index, key in self._entries(host):
            index[key] = tuple(name for name in index[key] if name != host.name)
            if not index[key]:
                del index[key]

    def _entries(self, host: Host) -> list[tuple[dict[str, tuple[str, ...]], str]]:
        """The names are in tuples, since a set for each GPU takes four times the memory."""
        return [(self._by_reported, host.reported), *((self._by_gpu, uuid) for uuid in set(host.gpus))]

    def count_reporting(self, name: str) -> int:
        return len(self._by_reported.get(name, ()))

    def reporting(self, name: str) -> list[Host]:
        return [self.by_name[each] for each in sorted(self._by_reported.get(name, ()))]

    def with_any_of(self, gpus: Iterable[str]) -> list[Host]:
        names = {name for uuid in gpus for name in self._by_gpu.get(uuid, ())}
        return [self.by_name[name] for name in sorted(names)]
