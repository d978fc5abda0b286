"""Decides which known host a collector's run is on.

The same name and most of the same GPUs decide it at once. Some of the GPUs, the name alone or the GPUs alone
count only once the host has fallen silent, since two senders that report together are two machines.
"""

from collections.abc import Mapping
from enum import Enum, auto

from schemas.clock import MINUTE_MS
from schemas.events import Record, Sampled, is_relay
from stream_jobs.pipeline.clock.event_time import AGE_ERROR_MS, event_time_ms
from stream_jobs.pipeline.fleet.cluster_cache import ClusterCache
from stream_jobs.pipeline.fleet.state import Node
from stream_jobs.pipeline.hosts.table import Host, HostTable, Sender

# Longer than a collector's batch and its wait to reconnect, and well short of `node_silent`'s pending period.
SILENT_AFTER_MS = 90_000
_SILENT_AFTER_INTERVALS = 2.5
# A drifting clock moves the time that is worked out for a boot, though by far less than this.
_BOOT_ERROR_MS = MINUTE_MS


class Outcome(Enum):
    NEW_HOST = auto()
    UNDECIDED = auto()


def shared_gpus(host: Host, sender: Sender) -> int:
    return len(set(host.gpus).intersection(sender.gpus))


def is_same_boot(host: Host, sender: Sender) -> bool:
    return sender.boot_id is not None and host.boot_id == sender.boot_id


def _has_most_gpus(host: Host, sender: Sender) -> bool:
    return 2 * shared_gpus(host, sender) > max(len(host.gpus), len(sender.gpus))


def is_second_collector(host: Host, sender: Sender) -> bool:
    """For a run that reports at the same time as the host's own."""
    if is_same_boot(host, sender):
        return bool(shared_gpus(host, sender)) or not (sender.gpus and host.gpus)
    return _may_be_named_alike(host, sender) and _has_most_gpus(host, sender)


def _may_be_named_alike(host: Host, sender: Sender) -> bool:
    """Prometheus's labels often call a node something other than its own collector does."""
    return host.reported == sender.reported or is_relay(host.run) != is_relay(sender.run)


def silent_after_ms(node: Node | None) -> float:
    return max(SILENT_AFTER_MS, _SILENT_AFTER_INTERVALS * node.last_samples.interval_ms if node else 0)


def should_lead(sender: Sender, leader: Sender | None, node: Node | None, record: Record) -> bool:
    """For a second collector of a host. A node's own collector knows more than a relay does."""
    time_ms, event = event_time_ms(record), record.message.event
    silent_ms = time_ms - ((node and node.last_samples.taken_ms) or 0)
    more_gpus = len(sender.gpus) - len(leader.gpus if leader else ())
    if leader and is_relay(leader.run):
        # A relay that starts reads again what the one before it has sent.
        return silent_ms > AGE_ERROR_MS if is_relay(sender.run) else more_gpus >= 0
    # A relay that gets no answer from a dead node would hide that the node itself has stopped.
    has_news = not is_relay(sender.run) or (isinstance(event, Sampled) and bool(event.gpus))
    return more_gpus > 0 or (has_news and silent_ms > silent_after_ms(node))


def placeholder_of(sender: Sender, table: HostTable, nodes: Mapping[str, Node]) -> Host | None:
    """The host that stood in for the sender's machine while none of its GPUs answered."""
    for host in table.reporting(sender.reported):
        if host.gpus:
            continue
        sampled_ms = node.last_samples.taken_ms if (node := nodes.get(host.name)) else None
        has_rebooted = sampled_ms is not None and sampled_ms <= (sender.booted_ms or 0)
        if host.run == sender.run or is_same_boot(host, sender) or has_rebooted:
            return host
    return None


def find_host(
    sender: Sender, table: HostTable, nodes: Mapping[str, Node], cluster_cache: ClusterCache, now_ms: int
) -> Host | Outcome:
    sharing = table.with_any_of(sender.gpus)
    sharing.sort(key=lambda host: (-shared_gpus(host, sender), not is_same_boot(host, sender)))
    for host in sharing:
        if host.reported == sender.reported and _has_most_gpus(host, sender):
            return host
    for host in sharing:
        if _may_be_named_alike(host, sender) and _has_most_gpus(host, sender):
            return host
    named = table.reporting(sender.reported)
    # With no GPU to go by, the boot must do. Clones of a running machine have even that in common.
    same_boot = [host for host in named if is_same_boot(host, sender)]
    if not sender.gpus and len(same_boot) == 1:
        return same_boot[0]
    # A name that several hosts give says nothing of which this is.
    namesakes = named if len(named) == 1 else []
    for host in namesakes:
        if _only_name_can_tell(host, sender, nodes.get(host.name)):
            return host
    candidates = (
        *(host for host in sharing if is_same_boot(host, sender) or host.reported == sender.reported),
        *namesakes,
        *(host for host in sharing if _has_most_gpus(host, sender)),
    )
    for host in candidates:
        node = nodes.get(host.name)
        if not _ran_together(host, sender, node):
            has_stopped = any(each.kind == "stopped" for each in cluster_cache.problems(host.name))
            # A namesake's collector may have stopped only to restart.
            is_successor = host.run == sender.run or (has_stopped and host in sharing)
            return (
                host if is_successor or _has_fallen_silent(host, sender, node, now_ms) else Outcome.UNDECIDED
            )
        if is_second_collector(host, sender):
            return host
    return Outcome.NEW_HOST


def _only_name_can_tell(host: Host, sender: Sender, node: Node | None) -> bool:
    if host.gpus and sender.gpus:
        return False
    lacks_uuids = sender.has_gpus_without_uuids or bool(node and node.gpus and not host.gpus)
    return lacks_uuids or None in (host.boot_id, sender.boot_id)


def _ran_together(host: Host, sender: Sender, node: Node | None) -> bool:
    if node is None or node.last_samples.taken_ms is None or sender.last_ms < host.since_ms:
        return False
    if node.last_samples.taken_ms > sender.first_ms + AGE_ERROR_MS:
        return True
    if host.booted_ms is None or sender.booted_ms is None or is_same_boot(host, sender):
        return False
    # Its collector may be new, but a machine that was up while the host reported is another machine.
    is_other_boot = abs(sender.booted_ms - host.booted_ms) > _BOOT_ERROR_MS
    return is_other_boot and sender.booted_ms < node.last_samples.taken_ms - _BOOT_ERROR_MS


def _has_fallen_silent(host: Host, sender: Sender, node: Node | None, now_ms: int) -> bool:
    """Also true where the sender has only an old spool, from before the host's present run."""
    # Whatever kept this sender's events waiting may still be keeping the host's.
    was_held_up = sender.arrived_ms - sender.first_ms > SILENT_AFTER_MS
    if node is None or node.last_samples.arrived_ms is None or was_held_up or sender.last_ms < host.since_ms:
        return now_ms - sender.arrived_ms > silent_after_ms(node)
    return now_ms - node.last_samples.arrived_ms > silent_after_ms(node)
