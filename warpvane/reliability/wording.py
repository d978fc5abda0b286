"""Says a node's record, the time between failures and the time to repair in sentences."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from schemas.text import counted, duration, listed
from schemas.vendors import vendor_of
from warpvane.reliability.models import Durations, LemonReport, ModelReliability, NodeRank, RepairTimes
from warpvane.reliability.ranking import Record


def about(value: float) -> str:
    """
    >>> [about(each) for each in (0.004, 0.26, 2.0, 1234.5)]
    ['under 0.1', '0.3', '2', '1,234']
    """
    return "under 0.1" if 0 < value < 0.1 else f"{value:,.0f}" if value >= 10 else f"{round(value, 1):g}"


def worded(rank: NodeRank, record: Record) -> NodeRank:
    return replace(
        rank, evidence=tuple(_evidence(rank, record)), action=_action(rank) if rank.is_lemon else ""
    )


def _evidence(rank: NodeRank, record: Record) -> Iterator[str]:
    if rank.failures:
        causes = Counter(each.first.label for each in record.own_failures).most_common()
        text = f"It had {counted(rank.failures, 'separate failure' if rank.failures > 1 else 'failure')}"
        text += (
            f" ({listed([f'{count} of {name}' if rank.failures > 1 else name for name, count in causes])})"
        )
        if rank.expected_failures is not None:
            text += (
                f", where its {counted(record.peers, 'peer')} lead{'s' * (record.peers == 1)} one to expect"
            )
            text += f" {about(rank.expected_failures)}"
            text += f" at its load of {rank.load:.0%}" if rank.load is not None else " in that time"
        yield f"{text}."
    elif not rank.is_lemon:
        yield "It has had no failure that counts in this period."
    if gpu := rank.gpu:
        where = f" in {counted(gpu.nodes, 'node')}" * (gpu.nodes > 1 or not rank.failures)
        serial = f" (serial {gpu.serial})" * bool(gpu.serial)
        yield f"The card that is its GPU {gpu.label}{serial} has failed {gpu.failures} times{where}."
    if left := len(record.failures) - rank.failures:
        yield f"{counted(left, 'more failure')} went with a card that has been replaced."
    if rank.jobs_killed:
        yield f"Its faults ended {counted(rank.jobs_killed, 'run')}."
    if (test := record.tests.get("failed_jobs")) and test.p_value < 0.01:
        yield (
            f"Runs of {record.failing_owners} users or namespaces failed there with no fault to explain it. "
            f"Without the worst of those, {about(test.observed)} failed, where such runs lead one to expect "
            f"{about(test.expected)}."
        )
    if rank.out_of_service_hours:
        usual = rank.expected_out_of_service_hours
        against = f", against {about(usual)} h expected" if usual else ""
        yield f"Failures kept it out of service for {about(rank.out_of_service_hours)} h{against}."
    if rank.p_value is None:
        yield (
            "It has no peer to be tested against."
            if record.hours
            else "It was never in service in this period."
        )
    elif rank.is_lemon:
        odds = 1 / max(rank.p_value, 1e-9)
        times = "less than once in a million" if odds > 1e6 else f"about once in {float(f'{odds:.1g}'):,.0f}"
        part = "card" if rank.gpu and "gpu_failures" in rank.findings else "node"
        yield f"A healthy {part} has a record this bad {times} periods."
    elif rank.failures or rank.failed_jobs:
        yield "That is too little to tell from bad luck."


def _action(rank: NodeRank) -> str:
    diagnose = vendor_of(rank.model).commands.diagnose
    if gpu := rank.gpu:
        name = gpu.serial or gpu.uuid
        record = (
            f" `warpvane gpu {name}` prints its record for the vendor." if name and _is_plain(name) else ""
        )
        return f"Drain the node and replace GPU {gpu.label}; another reset is unlikely to last.{record}"
    if rank.findings == ("failed_jobs",):
        return (
            f"Drain the node and run `{diagnose}`. No GPU reported a fault, so also test its network "
            "adapters, disks and host memory, and compare its software with a peer's."
        )
    return (
        f"Drain the node and run `{diagnose}`. No one card is behind its failures, so have the vendor check "
        "its baseboard, power and cooling before it gets more work."
    )


def _is_plain(name: str) -> bool:
    """Only such a name goes into a command that someone will paste."""
    return name.isascii() and name.replace("-", "").isalnum() and not name.startswith("-")


def place(rank: NodeRank) -> str:
    return f"GPU {rank.gpu.label} on {rank.node}" if rank.gpu and rank.is_lemon else rank.node


def verdict(report: LemonReport) -> str:
    period = duration((report.until - report.since).total_seconds())
    if not report.nodes_seen:
        return "No node has reported in this period."
    if not report.nodes_compared:
        return "No node has a peer to be tested against."
    found = counted(len(report.lemons), "lemon") if report.lemons else "No lemon"
    return f"{found} among {counted(report.nodes_compared, 'node')}, over {period}."


def between_failures(model: ModelReliability) -> str:
    if model.mtbf_gpu_hours is None or model.high_gpu_hours is None:
        if model.low_gpu_hours < 1:
            return "Too little time in service to tell."
        return (
            f"No failure in {about(model.gpu_hours)} GPU-hours, which shows only that the time between "
            f"them is likely over {about(model.low_gpu_hours)}."
        )
    return (
        f"A failure every {about(model.mtbf_gpu_hours)} GPU-hours (95% interval {about(model.low_gpu_hours)} "
        f"to {about(model.high_gpu_hours)}), from {counted(model.failures, 'failure')}."
    )


def usual_time(times: Durations) -> str:
    if times.median_s is None or times.p90_s is None:
        return "unknown"
    if times.count == 1:
        return duration(times.median_s)
    slow = "nine in ten" if times.count >= 10 else "all"
    return f"a median of {duration(times.median_s)}, and {slow} within {duration(times.p90_s)}"


def time_to_repair(repair: RepairTimes) -> str:
    text = "No node came back from a failure."
    if count := repair.returned.count:
        text = f"{counted(count, 'repair')} took {usual_time(repair.returned)}."
    if repair.longest_still_out_s is not None:
        waiting = (
            "1 node is still out, for"
            if repair.still_out == 1
            else f"{repair.still_out:,} nodes are still out, for up to"
        )
        text += f" {waiting} {duration(repair.longest_still_out_s)}."
    return text
