"""Hands each record to the node of the machine that sent it, and follows a machine that changes its name."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from detectors.arrays.state import Section, from_section, to_section
from schemas.events import (
    Binding,
    Bindings,
    Boot,
    Inventory,
    LoggedFault,
    LogLine,
    Record,
    Sampled,
    Status,
    Xid,
    is_relay,
)
from schemas.node_names import reported_name
from stream_jobs.pipeline.clock.event_time import AGE_ERROR_MS, event_time_ms
from stream_jobs.pipeline.fleet.admission import COLLECTOR_RUNS_KEPT
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.limits import MAX_NODES
from stream_jobs.pipeline.fleet.state import Fleet
from stream_jobs.pipeline.hosts import matching
from stream_jobs.pipeline.hosts.matching import Outcome
from stream_jobs.pipeline.hosts.table import Host, HostTable, Sender

# About half a day of one collector's spool. Past it a sender becomes a new host, which resolves no incident.
_MAX_WAITING_RECORDS = 5_000
_RECORDINGS_KEPT = 64


class HostRouter:
    def __init__(
        self,
        fleet: Fleet,
        cluster_cache: ClusterCache,
        dropped: Counter[str],
        deliver: Callable[[Record, str], None],
        rename: Callable[[str, str, int], None],
    ) -> None:
        self._fleet = fleet
        self._cluster_cache = cluster_cache
        self._dropped = dropped
        self._deliver = deliver
        self._rename = rename
        self._load([], [], [])

    def _load(self, hosts: list[Host], senders: list[Sender], recordings: list[str]) -> None:
        self._table = HostTable(hosts)
        self._senders = {each.run: each for each in senders if each.host is not None}
        self._undecided = {each.run: each for each in senders if each.host is None}
        # Runs that report several nodes. Whoever read the recording has already named its hosts.
        self._recordings = dict.fromkeys(recordings)
        # A shortcut from each host's leading run to its node. It fills as records come.
        self._routes: dict[str, tuple[Sender, str]] = {}

    def save(self) -> Section:
        senders = [*self._senders.values(), *self._undecided.values()]
        return to_section((list(self._table.by_name.values()), senders, list(self._recordings)))

    def restore(self, saved: Section) -> bool:
        if found := from_section(saved, tuple[list[Host], list[Sender], list[str]]):
            self._load(*found)
        return found is not None

    def recall(self, gpus_by_node: Mapping[str, Sequence[str]]) -> None:
        """Adds the stored hosts that are missing here, so that names outlast the loss of a snapshot."""
        for name, gpus in gpus_by_node.items():
            if name not in self._table.by_name:
                self._table.add(Host(name, reported_name(name), tuple(gpus)))

    def forget(self, name: str) -> None:
        if host := self._table.by_name.get(name):
            self._table.remove(host)
            self._drop_runs(host, keep=0)

    def take(self, record: Record, reported: str, now_ms: int) -> None:
        run = record.message.collector_run
        # A relay stands for one collector on each node.
        run = f"{run}/{reported}" if is_relay(run) else run
        if route := self._routes.get(run):
            (leader, node), event = route, record.message.event
            if leader.reported == reported and (
                isinstance(event, Sampled) or (node == reported and leader.has_reported(event))
            ):
                self._deliver(record, node)
                return
        if run in self._recordings:
            self._deliver(record, reported)
        elif (sender := self._senders.get(run) or self._undecided.get(run)) is None:
            self._add_sender(run, record, reported, now_ms)
        elif sender.reported != reported:
            self._note_recording(sender)
            self._deliver(record, reported)
        elif sender.host is None:
            self._wait(sender, record, now_ms)
        else:
            self._take_from(sender, self._table.by_name[sender.host], record, now_ms)

    def pass_time(self, now_ms: int) -> None:
        self._decide_all(now_ms, is_final=False)

    def finish(self, now_ms: int) -> None:
        """Decides for every sender that still waits, since no more evidence will come."""
        self._decide_all(now_ms, is_final=True)

    def _decide_all(self, now_ms: int, is_final: bool) -> None:
        for sender in list(self._undecided.values()):
            if sender.host is None:
                self._decide(sender, now_ms, is_final)

    def _add_sender(self, run: str, record: Record, reported: str, now_ms: int) -> None:
        message, table = record.message, self._table
        is_identifying = isinstance(message.event, Boot | Inventory | Sampled)
        is_ambiguous = table.count_reporting(reported) > (reported in table.by_name)
        if not (is_identifying or is_ambiguous) or len(table.by_name) + len(self._undecided) >= MAX_NODES:
            self._deliver(record, reported)
            return
        time_ms = event_time_ms(record)
        sender = Sender(run, reported, time_ms, time_ms, now_ms)
        self._undecided[sender.run] = sender
        self._wait(sender, record, now_ms)

    def _note_recording(self, sender: Sender) -> None:
        self._recordings[sender.run] = None
        if len(self._recordings) > _RECORDINGS_KEPT:
            del self._recordings[next(iter(self._recordings))]
        if sender.host is not None:
            self.forget(sender.host)
        self._undecided.pop(sender.run, None)
        for record in sender.waiting:
            self._deliver(record, sender.reported)

    def _wait(self, sender: Sender, record: Record, now_ms: int) -> None:
        sender.learn(record)
        sender.last_ms = max(sender.last_ms, event_time_ms(record))
        sender.waiting.append(record)
        self._decide(sender, now_ms, is_final=len(sender.waiting) >= _MAX_WAITING_RECORDS)

    def _reconsider(self, sender: Sender, host: Host, record: Record, now_ms: int) -> None:
        host.runs.remove(sender.run)
        self._routes.pop(sender.run, None)
        self._undecided[sender.run] = self._senders.pop(sender.run)
        sender.first_ms = sender.last_ms = event_time_ms(record)
        sender.host, sender.arrived_ms = None, now_ms
        self._wait(sender, record, now_ms)

    def _decide(self, sender: Sender, now_ms: int, is_final: bool = False) -> None:
        table, nodes = self._table, self._fleet.nodes
        # A run begins with its boot, and its GPUs follow at once.
        expects_gpus = not sender.has_listed_gpus and now_ms - sender.arrived_ms <= matching.SILENT_AFTER_MS
        # An Xid can't wait for them, since a driver that logs one may never list its GPUs.
        if expects_gpus and table.by_name and not (is_final or _has_new_xid(sender)):
            return
        if placeholder := matching.placeholder_of(sender, table, nodes) if sender.gpus else None:
            table.remove(placeholder)
        found = matching.find_host(sender, table, nodes, self._cluster_cache, now_ms)
        if found is Outcome.UNDECIDED and not is_final:
            if placeholder:
                table.add(placeholder)
            return
        if placeholder:
            self._drop_runs(placeholder, keep=0)
        if isinstance(found, Host):
            host = found
        else:
            table.add(host := Host(self._free_name(sender), sender.reported))
        for each in (*self._predecessors(sender), sender):
            self._join(each, host, now_ms)
            if placeholder and placeholder.name != host.name:
                self._rename(placeholder.name, host.name, now_ms)
            placeholder, waiting, each.waiting = None, each.waiting, []
            for record in waiting:
                self._pass_on(each, host, record)

    def _predecessors(self, sender: Sender) -> list[Sender]:
        """Earlier runs on the same GPUs that still wait. They go first, so that their time is booked."""
        same = (each for each in self._undecided.values() if each.gpus and each.gpus == sender.gpus)
        return [each for each in same if each.last_ms < sender.first_ms]

    def _join(self, sender: Sender, host: Host, now_ms: int) -> None:
        node = self._fleet.nodes.get(host.name)
        self._senders[sender.run], sender.host = self._undecided.pop(sender.run), host.name
        host.runs.append(sender.run)
        is_latest = sender.first_ms >= max(
            host.since_ms, ((node and node.last_samples.taken_ms) or 0) - AGE_ERROR_MS
        )
        if is_relay(sender.run) and not is_relay(host.run) and node:
            # It takes over only from a collector of the node's own that has stopped.
            is_latest = sender.first_ms - (node.last_samples.taken_ms or 0) > matching.silent_after_ms(node)
        if is_latest or host.run in ("", sender.run):
            self._lead(sender, host, sender.first_ms, now_ms)
        self._drop_runs(host, keep=COLLECTOR_RUNS_KEPT)

    def _lead(self, sender: Sender, host: Host, since_ms: int, now_ms: int) -> None:
        """Makes this run the host's leader, whose reports define the host from `since_ms` on."""
        host.runs.remove(sender.run)
        if sender.gpus and host.gpus and not matching.shared_gpus(host, sender):
            # If an earlier run sends again, it may turn out to be on another machine.
            self._drop_runs(host, keep=0)
        host.runs.append(sender.run)
        self._routes.pop(host.run, None)
        host.run, host.since_ms = sender.run, since_ms
        self._update(sender, host, now_ms)

    def _update(self, sender: Sender, host: Host, now_ms: int) -> None:
        table, name, gpus = self._table, host.name, sender.gpus or host.gpus
        host.boot_id, host.booted_ms = sender.boot_id or host.boot_id, sender.booted_ms or host.booted_ms
        # The suffix stays while hosts share the name, or the plain name would move between machines.
        sheds_suffix = name != sender.reported and table.count_reporting(sender.reported) == 1
        renames = host.reported != sender.reported or (sheds_suffix and self._is_free(sender.reported))
        if not renames and gpus == host.gpus:
            return
        table.remove(host)
        host.name = self._free_name(sender, is_rename=True) if renames else name
        host.reported, host.gpus = sender.reported, gpus
        table.add(host)
        if host.name != name:
            for run in host.runs:
                self._senders[run].host = host.name
                self._routes.pop(run, None)
            self._rename(name, host.name, now_ms)

    def _is_free(self, name: str) -> bool:
        return name not in self._table.by_name and not ((node := self._fleet.nodes.get(name)) and node.gpus)

    def _free_name(self, sender: Sender, is_rename: bool = False) -> str:
        """A new host may carry on a node that no host has, such as one from before a cold start."""
        table, suffixed = self._table, sender.suffixed_names()
        names = suffixed if table.count_reporting(sender.reported) else [sender.reported, *suffixed]
        free = (name for name in names if (self._is_free(name) if is_rename else name not in table.by_name))
        return next(free, None) or f"{suffixed[0]}-{len(table.by_name)}-{sender.arrived_ms}"

    def _drop_runs(self, host: Host, keep: int) -> None:
        while len(host.runs) > keep:
            run = next(each for each in host.runs if each != host.run or not keep)
            host.runs.remove(run)
            del self._senders[run]
            self._routes.pop(run, None)

    def _take_from(self, sender: Sender, host: Host, record: Record, now_ms: int) -> None:
        had_gpus, time_ms = bool(sender.gpus), event_time_ms(record)
        sender.learn(record)
        if sender.gpus and not had_gpus:
            self._reconsider(sender, host, record, now_ms)
            return
        if host.run == sender.run:
            if isinstance(record.message.event, Inventory | Boot):
                self._update(sender, host, now_ms)
        elif self._is_rival(sender, host, time_ms):
            node = self._fleet.nodes.get(host.name)
            if not matching.is_second_collector(host, sender):
                self._reconsider(sender, host, record, now_ms)
                return
            if matching.should_lead(sender, self._senders.get(host.run), node, record):
                self._lead(sender, host, time_ms, now_ms)
        self._pass_on(sender, host, record)

    @staticmethod
    def _is_rival(sender: Sender, host: Host, time_ms: int) -> bool:
        """For a run that doesn't lead: whether this event is more than an old spool's."""
        can_tell = bool(host.gpus) and not sender.has_gpus_without_uuids
        return can_tell and time_ms > host.since_ms + AGE_ERROR_MS

    def _pass_on(self, sender: Sender, host: Host, record: Record) -> None:
        if host.run == sender.run:
            if sender.has_listed_gpus:
                self._routes[sender.run] = sender, host.name
        elif is_relay(sender.run) and self._is_covered(host, record):
            return
        elif not isinstance(record.message.event, LogLine):
            # Two collectors on one machine would take turns, and each undo the other's bindings.
            if self._is_rival(sender, host, event_time_ms(record)):
                self._dropped["another collector reports the same GPUs"] += 1
                return
            if sender.gpus and not matching.shared_gpus(host, sender):
                self._dropped["about GPUs that have since been replaced"] += 1
                return
        self._deliver(record if host.name == sender.reported else _as_from(record, host.name), host.name)

    def _is_covered(self, host: Host, record: Record) -> bool:
        """Whether the host's leader leaves no need for this record from a relay. That is no fault."""
        if not (isinstance(record.message.event, LogLine) and (node := self._fleet.nodes.get(host.name))):
            return bool(host.gpus)
        last = node.last_samples
        if is_relay(host.run):
            return event_time_ms(record) <= (last.taken_ms or 0) + AGE_ERROR_MS
        has_log = all(
            each.kind != "kernel_log_unreadable" for each in self._cluster_cache.problems(host.name)
        )
        return has_log and event_time_ms(record) <= (last.taken_ms or 0) + last.apart_ms + AGE_ERROR_MS


def _has_new_xid(sender: Sender) -> bool:
    """A run reads older log lines when it starts, and those don't count."""
    return any(
        type(each.message.event) is Xid and event_time_ms(each) >= sender.first_ms
        for each in sender.waiting[-1:]
    )


def _as_from(record: Record, node: str) -> Record:
    """A collector names a process's run after its host and its pid, which clones may well have in common."""
    event = record.message.event

    def own(binding: Binding, reported: str) -> Binding:
        is_local = binding.run.startswith(f"{reported}/")
        return replace(binding, run=node + binding.run.removeprefix(reported)) if is_local else binding

    match event:
        case Bindings():
            event = Bindings(node, tuple(own(each, event.node) for each in event.bindings))
        case Xid():
            event = replace(event, node=node, binding=event.binding and own(event.binding, event.node))
        case Status() | LoggedFault():
            event = replace(event, node=node)
        case _:
            return record
    return record._replace(message=replace(record.message, event=event))
