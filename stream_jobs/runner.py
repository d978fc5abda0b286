"""Drives one cluster's pipeline against a store. The Kafka worker and in-process commands share it."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Literal

from schemas.clock import MINUTE_MS
from schemas.events import Record, RecordingEnded, SourceStatus
from schemas.goodput import RunTime
from schemas.incidents import Change, Incident
from schemas.ledger import SLICE_MS, Account, Amounts, LedgerDelta, LedgerState
from schemas.store import AccountsCommit, Baseline, Blindness, Checkpoint, Claim, Commit, DeadLetter, Store
from schemas.text import duration
from schemas.wire import UndecodableError, decode_record
from stream_jobs.pipeline.clock.clocked_pipeline import ClockedPipeline
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.pipeline.windows.unevaluated import UNKNOWN_NODE

logger = logging.getLogger(__name__)

_DEAD_LETTER_BYTES = 4096
# How often, by the log's time, the store is told again whether samples are being evaluated.
_REPORT_AGAIN_MS = 5 * MINUTE_MS
# Collectors repeat a node's inventory, bindings and status within five minutes.
_WARM_UP_MS = 6 * MINUTE_MS
# The ledger is flushed every five minutes, so cursors that seem older than this go by another clock.
_MOST_UNFLUSHED_MS = 15 * MINUTE_MS


class ClusterRunner:
    """Owns a cluster from its creation until the store raises. After that it must be thrown away."""

    def __init__(self, cluster: str, store: Store, settings: DetectionSettings) -> None:
        claim = store.claim(cluster)
        self.cluster = cluster
        self.epoch = claim.epoch
        self.next_offset = claim.checkpoint.offset
        self.committed_offset = claim.offset
        self.checkpoint_offset: int | None = claim.checkpoint.offset
        # Whether the log is in real time and not a replay, which only its reader can know.
        self.live: bool | None = None
        self._was_live = claim.live
        # When a live topic is read from its start again, records up to this time were processed before.
        self._taken_until_ms: int | None = None
        self._ended = False
        self.last_time_ms = claim.last_time_ms
        # The last record that we took, which is read again in case the topic has been made anew.
        self._to_verify = claim.offset - 1 if claim.offset else None
        self._settings = settings
        # Kept if nothing is known of the records before its checkpoint, until a new one is taken.
        self._cold_claim = None if self._restore(claim) or not claim.checkpoint.offset else claim
        self._accounts_commits = 0
        self.undecodable = 0
        self._store = store
        self._dead_letters: list[DeadLetter] = []
        # Since when, by the log's time, we have watched for dropped samples, and our last report about them.
        self._watched_since_ms: int | None = None
        self._reported: tuple[int, Blindness | None] | None = None
        self._reported_source: SourceStatus | None = None
        # Until the stored offset is reached, records only warm the detectors.
        self._stored: Claim | None = claim
        self._resume_when_warm()

    def _start_cold(self, claim: Claim) -> None:
        self.pipeline = ClockedPipeline(
            self.cluster, self._settings, claim.cursors, claim.checkpoint.baselines
        )

    def _restore(self, claim: Claim) -> bool:
        """Makes the pipeline. Returns whether any of the snapshot was of use."""
        self._start_cold(claim)
        if not claim.checkpoint.snapshot:
            return False
        try:
            cold = self.pipeline.restore(claim.checkpoint.snapshot)
        except Exception as error:
            # A snapshot is disposable, and one that is wrong in a new way must not keep its cluster down.
            cold = [f"all ({type(error).__name__})"]
            self._start_cold(claim)
        if cold:
            logger.warning(
                "cluster %s: these parts of the snapshot start cold: %s", self.cluster, ", ".join(cold)
            )
            self.pipeline.recall_hosts(claim.gpus_by_node)
        return not any(each.partition(" ")[0] == "all" for each in cold)

    def warm_up_ms(self) -> int | None:
        """The time from which a cold pipeline should read, to know each node before it must book for it."""
        if not (self._cold_claim and self.last_time_ms):
            return None
        # The step of metric history that is under way began with that slice.
        booked_ms = max(self._cold_claim.cursors.values(), default=0) // SLICE_MS * SLICE_MS
        unflushed_ms = min(max(self.last_time_ms - booked_ms, 0), _MOST_UNFLUSHED_MS)
        return max(self.last_time_ms - unflushed_ms - _WARM_UP_MS, 0)

    def warm_up_from(self, offset: int) -> None:
        """For a cold pipeline that has been fed nothing. `offset` is the first of `warm_up_ms`."""
        if self._cold_claim and offset < self.next_offset:
            self._stored, self.next_offset, self.checkpoint_offset = self._cold_claim, offset, offset
            self._start_early(self._cold_claim)

    def _start_early(self, claim: Claim) -> None:
        """Nodes that had left by the checkpoint have no cursors, and would be booked and missed again."""
        self._start_cold(claim)
        self.pipeline.recall_hosts(claim.gpus_by_node)
        self.pipeline.skip_new_nodes(True)

    @property
    def warming(self) -> bool:
        return self._stored is not None

    @property
    def is_cold(self) -> bool:
        return self._cold_claim is not None

    @property
    def read_from(self) -> int:
        """The offset that `feed` wants next. A new owner first reads the last stored record again."""
        return self.next_offset if self._to_verify is None else self._to_verify

    def verify_again(self) -> None:
        """Makes a reader that has been away reread its last record, in case the topic has been made anew."""
        if self._to_verify is None and self.next_offset and not self.warming:
            self._to_verify = self.next_offset - 1

    def _resume_when_warm(self, regardless: bool = False) -> None:
        if (stored := self._stored) is None:
            return
        if regardless or self.next_offset >= stored.checkpoint.offset:
            self.pipeline.skip_new_nodes(False)
        if regardless or self.next_offset >= self.committed_offset:
            self.pipeline.recall_hosts(stored.gpus_by_node)
            self.pipeline.resume(
                stored.open_incidents, stored.objects, stored.recent_incidents, stored.attempts
            )
            self._stored = None

    def skip_warming(self) -> None:
        """For a process that has no log to replay. What came after the last snapshot is unmeasured."""
        self.next_offset, self._to_verify = self.committed_offset, None
        self._resume_when_warm()

    def feed(self, offset: int, time_ms: int, value: bytes | None, by_broker: bool = False) -> bool:
        """False means that this record wasn't taken, and that the reader must seek to `read_from`.

        `by_broker` says that the timestamp is from the one clock of the log, and not from its sender's.
        """
        rereading = offset == self._to_verify
        if offset < self.read_from or (rereading and time_ms != self.last_time_ms):
            logger.warning(
                "cluster %s: its topic was made anew or cut short, so we read it from the start", self.cluster
            )
            if self.last_time_ms and (self._was_live or self.live):
                # The last record's own clock may have been ahead, which only a warm pipeline knows.
                known_ms = 0 if self.warming else self.pipeline.clock.now_ms
                self._taken_until_ms = min(self.last_time_ms, known_ms or self.last_time_ms)
            self._resume_when_warm(regardless=True)
            # The stored snapshot's offset is in the old topic, so the next commit must replace it.
            self._to_verify, self.next_offset, self.checkpoint_offset = None, 0, None
            return False
        self._to_verify = None
        if rereading:
            return False
        if self._taken_until_ms is not None:
            self.next_offset = offset + (time_ms <= self._taken_until_ms)
            if time_ms <= self._taken_until_ms:
                return True
            self._taken_until_ms = None
        if offset > self.next_offset:
            expired = offset - self.next_offset
            logger.warning(
                "cluster %s: %d records expired before they were read, so their time is unmeasured",
                *(self.cluster, expired),
            )
            # With a new snapshot, the next owner neither meets the gap nor reports it again.
            self.next_offset, self.checkpoint_offset = offset, None
            self._resume_when_warm()
        try:
            self.feed_record(decode_record(time_ms, value), by_broker)
        except UndecodableError as error:
            if not self.warming:
                self.undecodable += 1
                self.pipeline.unevaluated.note_dropped(UNKNOWN_NODE, "undecodable", time_ms)
                self._dead_letters.append(DeadLetter(offset, str(error), (value or b"")[:_DEAD_LETTER_BYTES]))
            self._passed(time_ms)
        return True

    def feed_record(self, record: Record, by_broker: bool = False) -> None:
        step_ms = self.pipeline.feed(record, by_broker)
        if step_ms and self._stored and self.next_offset < self._stored.checkpoint.offset:
            # The stored cursors have followed this step already, so the warm-up begins again after it.
            self._start_early(self._stored)
            self.pipeline.feed(record, by_broker)
        elif step_ms:
            logger.warning(
                "cluster %s: its clocks were set %s by %s, and its time follows them",
                *(self.cluster, "forward" if step_ms > 0 else "back", duration(abs(step_ms) / 1000)),
            )
            self.checkpoint_offset = None
        self._ended = isinstance(record.message.event, RecordingEnded)
        self._passed(record.time_ms)

    def _passed(self, time_ms: int) -> None:
        self.next_offset += 1
        self.last_time_ms = time_ms
        self._resume_when_warm()

    @property
    def can_commit(self) -> bool:
        """Until then the stored offset and time stand, so that a new owner passes over the same records."""
        return not self.warming and self._taken_until_ms is None

    def commit(
        self,
        checkpoint: bool = False,
        only_if_output: bool = False,
        changes_only: bool = False,
        past: Literal["over", "dated"] | None = None,
    ) -> list[Change]:
        """Store everything up to `next_offset`, and return the changes that this made final.

        `past` is for a reader with no live log. With "over", incidents that have ended notify nobody. With
        "dated", changes are as old as their times say, so that the old ones are sent in a summary.
        """
        if not self.can_commit:
            return []
        saved = None
        if self.checkpoint_offset is None or (checkpoint and self.next_offset != self.checkpoint_offset):
            saved = Checkpoint(self.next_offset, self.pipeline.save(), self.pipeline.baselines.rows())
        changes_only &= not saved
        output = self.pipeline.take_changes() if changes_only else self.pipeline.take_output()
        if past == "over":
            ended = {id for id, each in output.incidents.items() if each.resolved_at}
            output.changes = [each for each in output.changes if each.incident.id not in ended]
        moved = self.next_offset != self.committed_offset and not only_if_output
        if not (output or saved or moved or self._dead_letters):
            return []
        self._store.commit(
            Commit(
                self.cluster,
                self.epoch,
                self.committed_offset,
                self.next_offset,
                self.last_time_ms,
                output,
                self._dead_letters,
                saved,
                False if self._ended else self.live,
                past == "dated",
                0 if changes_only else self._accounts_commits,
            )
        )
        if self._dead_letters:
            first = self._dead_letters[0]
            logger.warning(
                "cluster %s: set aside %d undecodable messages, the first at offset %d: %r",
                *(self.cluster, len(self._dead_letters), first.offset, first.reason[:200]),
            )
        self._was_live |= bool(self.live)
        self.committed_offset, self._dead_letters, self.live = self.next_offset, [], None
        if saved:
            self.checkpoint_offset, self._cold_claim = saved.offset, None
        if not changes_only:
            self.report_health()
        return output.changes

    def take_accounts(self, checkpoint: bool) -> Callable[[], None] | None:
        """Call just after a commit of changes only. Returns the work of storing the rest, if there is any.

        Another thread may do that work while more is fed and more changes are committed. It must be done
        before the next accounts are stored, in either way.
        """
        offset, saved = self.next_offset, None
        if checkpoint and offset != self.checkpoint_offset:
            saved = self.pipeline.save(), self.pipeline.baselines.copy()
            self.checkpoint_offset, self._cold_claim = offset, None
        accounts, number = self.pipeline.take_accounts(), self._accounts_commits
        # Totals come only with cursors, which are in the output.
        if not (accounts.output or saved):
            return None
        self._accounts_commits += 1
        # Without `self`, so that a cluster which is dropped meanwhile can be freed at once.
        store, cluster, epoch = self._store, self.cluster, self.epoch

        def write() -> None:
            state = Checkpoint(offset, saved[0], saved[1].rows()) if saved else None
            store.commit_accounts(AccountsCommit(cluster, epoch, number, offset, accounts.finish(), state))

        return write

    def report_health(self) -> None:
        """Call once all is stored, since it also ends the alert about a worker that can't store."""
        self._report_blindness()
        self._report_source()

    def _report_source(self) -> None:
        if (source := self.pipeline.source) and source != self._reported_source:
            self._store.report_source(source)
            self._reported_source = source

    def _report_blindness(self) -> None:
        unevaluated, now_ms = self.pipeline.unevaluated, self.pipeline.clock.now_ms
        self._watched_since_ms = min(self._watched_since_ms or now_ms, now_ms)
        blindness = None if self._ended else unevaluated.blindness(self.cluster, now_ms)
        if not (blindness or self._ended or unevaluated.proves_health(now_ms - self._watched_since_ms)):
            return
        if self._reported:
            reported_ms, reported = self._reported
            if (reported is None) == (blindness is None) and 0 <= now_ms - reported_ms < _REPORT_AGAIN_MS:
                return
        self._store.report_blindness(self.cluster, blindness)
        self._reported = now_ms, blindness


class MemoryRun:
    """The pipeline with no store, for a recording: keeps each incident's last state and sums the ledger."""

    def __init__(self, cluster: str, settings: DetectionSettings, baselines: Iterable[Baseline] = ()) -> None:
        self.pipeline = ClockedPipeline(cluster, settings, baselines=baselines, for_store=False)
        self._incidents: dict[str, Incident] = {}
        self._ledger: dict[LedgerDelta, Amounts] = {}
        self._run_ms = Counter[RunTime]()
        # Alerts as they stood each time that their trouble had come back, and was not kept quiet.
        self.returns: dict[tuple[str, int], Incident] = {}

    def run(self, records: Iterable[Record]) -> "MemoryRun":
        for count, record in enumerate(records):
            self.pipeline.feed(record)
            if count % 10_000 == 0:
                self._collect()
        self._collect()
        return self

    def _collect(self) -> None:
        output = self.pipeline.take_output(with_usage=False)
        self._incidents |= output.incidents
        for each in (change.incident for change in output.changes if change.incident.is_alert):
            if each.alerted_at and each.returned_at and each.returned_at > each.alerted_at:
                self.returns.setdefault((each.id, each.occurrences), each)
        for delta in output.ledger:
            line = delta._replace(**Amounts(0)._asdict())
            self._ledger[line] = delta.amounts.plus(self._ledger.get(line, Amounts(0)))
        for time in chain(output.run_times, *(each.times for each in output.losses)):
            self._run_ms[time._replace(gpu_ms=0)] += time.gpu_ms

    def run_times(self) -> Iterator[RunTime]:
        return (line._replace(gpu_ms=gpu_ms) for line, gpu_ms in self._run_ms.items())

    def incidents(self) -> list[Incident]:
        return sorted(self._incidents.values(), key=lambda incident: (incident.opened_at, incident.id))

    def slices(self) -> Iterator[LedgerDelta]:
        return (line._replace(**amounts._asdict()) for line, amounts in self._ledger.items())

    def ledger(self) -> Iterator[LedgerDelta]:
        """By the hour."""
        hours: dict[tuple[int, Account, LedgerState], Amounts] = {}
        for line, amounts in self._ledger.items():
            hours[line[:3]] = amounts.plus(hours.get(line[:3], Amounts(0)))
        return (LedgerDelta(*hour, *amounts) for hour, amounts in sorted(hours.items()))
