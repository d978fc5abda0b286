"""Drives one cluster's pipeline against a store. The Kafka worker and in-process commands share it."""

import logging
from collections.abc import Iterable, Iterator

from schemas.events import Record, RecordingEnded, UndecodableError, decode_record
from schemas.incidents import Change, Incident
from schemas.ledger import Account, Amounts, LedgerDelta, LedgerState
from schemas.store import Baseline, Checkpoint, Claim, Commit, DeadLetter, Store
from stream_jobs.pipeline.pipeline import Pipeline
from stream_jobs.pipeline.settings import DetectionSettings

logger = logging.getLogger(__name__)

_DEAD_LETTER_BYTES = 4096


def _restored(cluster: str, settings: DetectionSettings, claim: Claim) -> Pipeline:
    pipeline = Pipeline(cluster, settings, claim.cursors, claim.checkpoint.baselines)
    try:
        cold = pipeline.restore(claim.checkpoint.snapshot) if claim.checkpoint.snapshot else []
    except Exception as error:
        # A snapshot is disposable, and one that is wrong in a new way must not keep its cluster down.
        cold = [f"all ({type(error).__name__})"]
        pipeline = Pipeline(cluster, settings, claim.cursors, claim.checkpoint.baselines)
    if cold:
        logger.warning("cluster %s: these parts of the snapshot start cold: %s", cluster, ", ".join(cold))
    return pipeline


class ClusterRunner:
    """Owns a cluster from its creation until the store raises. After that it must be thrown away."""

    def __init__(self, cluster: str, store: Store, settings: DetectionSettings) -> None:
        claim = store.claim(cluster)
        self.cluster = cluster
        self.epoch = claim.epoch
        self.next_offset = claim.checkpoint.offset
        self.committed_offset = claim.offset
        self.checkpoint_offset: int | None = claim.checkpoint.offset
        # Whether the log keeps the time of day, which only its reader can know.
        self.live: bool | None = None
        self._was_live = claim.live
        # When a live topic is read from its start again, what is no later than this has been taken before.
        self._taken_until_ms: int | None = None
        self._ended = False
        self.last_time_ms = claim.last_time_ms
        # The last record that we took, which is read again in case the topic has been made anew.
        self._to_verify = claim.offset - 1 if claim.offset else None
        self.pipeline = _restored(cluster, settings, claim)
        self.undecodable = 0
        self._store = store
        self._dead_letters: list[DeadLetter] = []
        # Until the stored offset is reached, records only warm the detectors.
        self._stored: Claim | None = claim
        self._resume_when_warm()

    @property
    def warming(self) -> bool:
        return self._stored is not None

    @property
    def read_from(self) -> int:
        """The offset that `feed` wants next. A new owner first reads the last stored record again."""
        return self.next_offset if self._to_verify is None else self._to_verify

    def verify_again(self) -> None:
        """For a reader that has been away from the log."""
        if self._to_verify is None and self.next_offset and not self.warming:
            self._to_verify = self.next_offset - 1

    def _resume_when_warm(self, regardless: bool = False) -> None:
        if self._stored is not None and (regardless or self.next_offset >= self.committed_offset):
            stored = self._stored
            self.pipeline.resume(stored.open_incidents, stored.objects, stored.recent_incidents)
            self._stored = None

    def skip_warming(self) -> None:
        """For a process that has no log to replay. What came after the last snapshot is unmeasured."""
        self.next_offset, self._to_verify = self.committed_offset, None
        self._resume_when_warm()

    def feed(self, offset: int, time_ms: int, value: bytes | None) -> bool:
        """False means that this record wasn't taken, and that the reader must seek to `read_from`."""
        rereading = offset == self._to_verify
        if offset < self.read_from or (rereading and time_ms != self.last_time_ms):
            logger.warning(
                "cluster %s: its topic was made anew or cut short, so we read it from the start", self.cluster
            )
            self._resume_when_warm(regardless=True)
            # The stored snapshot's offset is in the old topic, so the next commit must replace it.
            self._to_verify, self.next_offset, self.checkpoint_offset = None, 0, None
            self._taken_until_ms = self.last_time_ms if self._was_live or self.live else None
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
            self.feed_record(decode_record(time_ms, value))
        except UndecodableError as error:
            if not self.warming:
                self.undecodable += 1
                self._dead_letters.append(DeadLetter(offset, str(error), (value or b"")[:_DEAD_LETTER_BYTES]))
            self._passed(time_ms)
        return True

    def feed_record(self, record: Record) -> None:
        self.pipeline.feed(record)
        self._ended = isinstance(record.message.event, RecordingEnded)
        self._passed(record.time_ms)

    def _passed(self, time_ms: int) -> None:
        self.next_offset += 1
        self.last_time_ms = time_ms
        self._resume_when_warm()

    def commit(
        self, checkpoint: bool = False, only_if_output: bool = False, hurried: bool = False
    ) -> list[Change]:
        """Store everything up to `next_offset`, and return the changes that this made final."""
        # Until then the stored offset and time must stand, so that a new owner passes over the same records.
        if self.warming or self._taken_until_ms is not None:
            return []
        saved = None
        if self.checkpoint_offset is None or (checkpoint and self.next_offset != self.checkpoint_offset):
            saved = Checkpoint(self.next_offset, self.pipeline.save(), self.pipeline.baselines.rows())
        output = self.pipeline.take_news() if hurried and not saved else self.pipeline.take_output()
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
        self.checkpoint_offset = saved.offset if saved else self.checkpoint_offset
        return output.changes


class MemoryRun:
    """The pipeline with no store, for a recording: keeps each incident's last state and sums the ledger."""

    def __init__(self, cluster: str, settings: DetectionSettings, baselines: Iterable[Baseline] = ()) -> None:
        self.pipeline = Pipeline(cluster, settings, baselines=baselines, for_store=False)
        self._incidents: dict[str, Incident] = {}
        self._ledger: dict[LedgerDelta, Amounts] = {}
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
        output = self.pipeline.take_output(with_use=False)
        self._incidents |= output.incidents
        for each in (change.incident for change in output.changes if change.incident.is_alert):
            if each.alerted_at and each.returned_at and each.returned_at > each.alerted_at:
                self.returns.setdefault((each.id, each.occurrences), each)
        for delta in output.ledger:
            line = delta._replace(**Amounts(0)._asdict())
            self._ledger[line] = delta.amounts.plus(self._ledger.get(line, Amounts(0)))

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
