"""Decides which of a node's messages are accepted. Repeats, outdated reports and floods are dropped."""

from msgspec import Struct, field

from schemas.events import MAX_READINGS_PER_BLOCK, LogLine
from stream_jobs.pipeline.clock.event_time import AGE_ERROR_MS
from stream_jobs.pipeline.fleet.limits import MAX_SAMPLES_PER_WINDOW, NAMES, REPORTS, Allowance, DroppedError

# A restarted collector drains its predecessor's spool, so a few runs can be live on one node.
COLLECTOR_RUNS_KEPT = 8


def is_new(last_seqs: dict[str, int], sender: str, seq: int) -> bool:
    """Records `seq`. Returns False if the sender has already been this far."""
    if seq <= last_seqs.get(sender, -1):
        return False
    last_seqs[sender] = seq
    if len(last_seqs) > COLLECTOR_RUNS_KEPT:
        del last_seqs[next(iter(last_seqs))]
    return True


class Admission(Struct):
    """Each `admit` method raises DroppedError, or else notes what it has let in."""

    # The last sequence numbers: of messages by collector run, and of kernel log lines by boot.
    last_seqs: dict[str, int] = {}
    last_log_seqs: dict[str, int] = {}
    # When each kind of state was last reported, since an old spool may drain after a new collector has begun.
    reported_ms: dict[str, int] = {}
    new_names: Allowance = field(default_factory=Allowance)
    reports: Allowance = field(default_factory=Allowance)
    window: int = -1
    samples_in_window: int = 0

    def admit_message(self, collector_run: str, seq: int) -> int:
        """Returns how many sequence numbers are new, since a block may begin with repeated readings."""
        before = self.last_seqs.get(collector_run, -MAX_READINGS_PER_BLOCK)
        if not is_new(self.last_seqs, collector_run, seq):
            raise DroppedError("repeated")
        return seq - before

    def admit_log_line(self, line: LogLine) -> None:
        """A collector that has lost its place reads the kernel's log again."""
        if (
            line.boot_id
            and line.log_seq is not None
            and not is_new(self.last_log_seqs, line.boot_id, line.log_seq)
        ):
            raise DroppedError("repeated")

    def admit_state(self, kind: str, time_ms: int) -> None:
        if time_ms < self.reported_ms.get(kind, 0) - AGE_ERROR_MS:
            raise DroppedError("overtaken by a newer statement")
        self.reported_ms[kind] = time_ms

    def admit_names(self, count: int, time_ms: int) -> None:
        """A state that is dropped here is reported again within minutes."""
        if not self.new_names.spend(count, time_ms, *NAMES):
            raise DroppedError("a node names new GPUs or workloads too fast")

    def admit_samples(self, window: int, readings: int, is_late: bool) -> None:
        self.samples_in_window = self.samples_in_window + readings if window == self.window else readings
        self.window = window
        if is_late:
            raise DroppedError("too late to judge")
        if self.samples_in_window > MAX_SAMPLES_PER_WINDOW:
            raise DroppedError(f"more than {MAX_SAMPLES_PER_WINDOW:,} samples from a node in a window")

    def is_flooding(self, time_ms: int) -> bool:
        """Counts one more log line or state report against the node's rate limit."""
        return not self.reports.spend(1, time_ms, *REPORTS)
