"""Keeps one time for a cluster's log, although its timestamps may come from many clocks, some of them wrong.

The log's order is the truth: each record was appended after the one before it. So a record's time is
no earlier than the cluster's, and no later than its sender's monotonic clock allows. A timestamp that
breaks either rule is replaced, and the difference is that sender's skew. No sender moves the cluster's
time by its skew alone. When most senders have a skew, it is the cluster's time that is wrong, and that
steps to theirs.

A topic with `CreateTime` leaves three cases to guesswork. Two nodes that disagree, with no watcher to break
the tie, keep the time of the first to report. A new node's clock that is under a minute ahead moves the
time along until the others outvote it. After every node has rebooted, the first one back is dated from
before the outage until a second one reports, or for about 90 s.
"""

from collections.abc import Iterator

from msgspec import Struct
from msgspec.structs import replace

from schemas.clock import DAY_MS, HOUR_MS, MINUTE_MS
from schemas.events import RELAY_RUN_PREFIX, Boot, Message, Record, RecordingEnded, Sampled, is_relay
from stream_jobs.pipeline.clock.event_time import AGE_ERROR_MS
from stream_jobs.pipeline.fleet.limits import MAX_NODES

# Batching and retries keep a healthy sender silent for less than this, beyond its sampling interval.
_SILENCE_MS = MINUTE_MS
# A smaller error is corrected in place. A larger one is a step, which the ledger must follow.
LARGE_STEP_MS = 2 * MINUTE_MS
_VOTE_EVERY_MS = 15_000
# The messages of one request are aged within this time of each other.
_REQUEST_MS = 100
# Time is set back by no more at once, so that samples stay within a window's default wait for them.
_SLEW_MS = 5_000
# A node keeps its vote through a reboot, or the one wrong clock in a pair would then win.
_VOTES_FOR_MS = HOUR_MS


class Sender(Struct, array_like=True):
    """A node, a relay, or the Kubernetes watcher."""

    run: str = ""
    seq: int = -1
    boot_id: str | None = None
    interval_ms: int = 0
    received_ms: int = 0
    # Its timestamps less the cluster's time.
    skew_ms: int = 0
    # Whether two requests have shown the skew. One that a frozen broker took late shows a false skew.
    is_skew_steady: bool = False
    # The cluster's time less its monotonic clock. Recordings have no such clock.
    mono_offset_ms: int | None = None
    # The timestamp of its last request, if that was delivered late.
    late_request_ms: int | None = None


class LogClock(Struct):
    now_ms: int = 0
    first_ms: int = 0
    senders: dict[str, Sender] = {}
    # A step that the caller has yet to follow and reset. It came just before the last record.
    step_ms: int = 0
    # The start and end of the last jump that no monotonic clock confirmed.
    jump_ms: tuple[int, int] = (0, 0)
    # The sender, timestamp and time of a refused jump, kept until a record comes from another sender.
    refused_jump: tuple[str, int, int] | None = None
    # While all records are of one run, as a recording's are, there is no other clock to go by.
    only_run: str | None = None
    recording_ended: bool = False
    # When the next vote is, whether any sender may have a skew, and the majority's skew at the last vote.
    vote_at_ms: int = 0
    has_skew: bool = False
    last_vote_ms: int = 0

    def correct(self, record: Record, by_broker: bool) -> Record:
        """The record at the cluster's time. `by_broker` says that one clock stamped all of the log."""
        time_ms, message = record
        event, now_ms = message.event, self.now_ms
        sender = self.senders.get(getattr(event, "node", ""))
        # Nearly every record is a known sender's next, on time by both of its clocks.
        if (
            sender is not None
            and type(event) not in (Boot, RecordingEnded)
            and now_ms - AGE_ERROR_MS <= time_ms < self.vote_at_ms
            and not sender.skew_ms
            and sender.run == message.collector_run
            and sender.seq < message.seq
        ):
            mono_ms, known_offset_ms = message.mono_ms, sender.mono_offset_ms
            offset_ms = None if mono_ms is None else time_ms - message.age_ms - mono_ms
            if offset_ms is None or (
                known_offset_ms is not None and abs(offset_ms - known_offset_ms) <= AGE_ERROR_MS
            ):
                sender.seq, sender.received_ms, sender.mono_offset_ms = message.seq, time_ms, offset_ms
                if isinstance(event, Sampled):
                    sender.interval_ms = event.interval_ms
                sender.late_request_ms = self.refused_jump = None
                if time_ms > now_ms:
                    self.now_ms = time_ms
                return record
        return self._correct(record, by_broker)

    def _correct(self, record: Record, by_broker: bool) -> Record:
        stamp_ms, message = record
        # A relay has one clock for all of its nodes, which may have collectors with clocks of their own.
        name: str = (
            RELAY_RUN_PREFIX if is_relay(message.collector_run) else getattr(message.event, "node", "")
        )
        if self.now_ms >= self.vote_at_ms - AGE_ERROR_MS:
            self._vote(by_broker)
        sender = self._sender(name, message)
        if sender.run == message.collector_run and message.seq <= sender.seq:
            return self._repeat(sender, record)
        if by_broker and sender.run != message.collector_run and stamp_ms < self.now_ms - LARGE_STEP_MS:
            # A process that starts on a corrected clock shouldn't first date its findings by the wrong one.
            self._step(stamp_ms - self.now_ms)

        expected_ms = _expected_ms(sender, record)
        if expected_ms is None:
            time_ms = self._by_timestamp(name, sender, record, by_broker)
        elif not by_broker and self._has_doubtful_age(sender, expected_ms, message.age_ms):
            happened_ms = expected_ms - message.age_ms
            return Record(self.now_ms, replace(message, age_ms=max(self.now_ms - happened_ms, 0)))
        elif self._was_delivered_late(sender, stamp_ms, expected_ms):
            sender.late_request_ms = sender.late_request_ms or stamp_ms
            return Record(expected_ms, message)
        else:
            time_ms = self._by_monotonic_clock(sender, stamp_ms, expected_ms)
        self._note(name, sender, record, time_ms)
        return Record(time_ms, message)

    def _repeat(self, sender: Sender, record: Record) -> Record:
        """A repeated record may bear its first timestamp, so it can clear a skew but never set one."""
        expected_ms = _expected_ms(sender, record)
        if expected_ms and abs(record.time_ms - expected_ms) <= AGE_ERROR_MS and expected_ms >= self.now_ms:
            sender.skew_ms = 0
        if not sender.skew_ms and self._is_plausible(record.time_ms):
            self.now_ms = max(self.now_ms, record.time_ms)
        return Record(self.now_ms, record.message)

    def _sender(self, name: str, message: Message) -> Sender:
        if self.only_run != message.collector_run:
            self.only_run = None if self.senders else message.collector_run
        if (sender := self.senders.get(name)) is None:
            sender = Sender()
            if len(self.senders) <= MAX_NODES:
                self.senders[name] = sender
        return sender

    def _note(self, name: str, sender: Sender, record: Record, time_ms: int) -> None:
        stamp_ms, message = record
        is_same = abs(stamp_ms - time_ms - sender.skew_ms) <= AGE_ERROR_MS
        sender.is_skew_steady = is_same and (
            sender.is_skew_steady or time_ms - sender.received_ms > _REQUEST_MS
        )
        sender.run, sender.seq, sender.received_ms = message.collector_run, message.seq, time_ms
        sender.skew_ms, sender.late_request_ms = stamp_ms - time_ms, None
        mono_ms = message.mono_ms
        sender.mono_offset_ms = None if mono_ms is None else time_ms - message.age_ms - mono_ms
        match message.event:
            case Sampled(interval_ms=interval_ms):
                sender.interval_ms = interval_ms
            case Boot(boot_id=boot_id):
                sender.boot_id = boot_id
            case RecordingEnded():
                self.recording_ended = True
        if self.refused_jump and (self.refused_jump[0] != name or not sender.skew_ms):
            self.refused_jump = None
        self.first_ms = self.first_ms or time_ms
        self.has_skew |= sender.skew_ms != 0
        self.now_ms = max(self.now_ms, time_ms)

    def _is_plausible(self, time_ms: int) -> bool:
        return -AGE_ERROR_MS <= time_ms - self.now_ms <= _SILENCE_MS

    def _active(self) -> Iterator[Sender]:
        return (
            each
            for each in self.senders.values()
            if self.now_ms - each.received_ms <= _SILENCE_MS + 2 * each.interval_ms
        )

    def _others_would_have_sent(self, sender: Sender, run: str, time_ms: int) -> bool:
        """Whether, if it really were `time_ms`, some other sender's record should have come first."""
        ahead_ms = time_ms - self.now_ms
        return (
            ahead_ms > _SILENCE_MS
            and self.only_run is None
            and any(
                each is not sender and each.run != run and ahead_ms > each.interval_ms
                for each in self._active()
            )
        )

    def _has_doubtful_age(self, sender: Sender, expected_ms: int, age_ms: int) -> bool:
        """What a node spooled before a reboot is aged by its wall clock, so only the event's time is sure.

        After a real outage the spool soon reaches events that are newer than the cluster's time.
        """
        is_old = expected_ms - age_ms <= self.now_ms + AGE_ERROR_MS
        return is_old and self._others_would_have_sent(sender, sender.run, expected_ms)

    def _was_delivered_late(self, sender: Sender, stamp_ms: int, expected_ms: int) -> bool:
        """A frozen broker appends, when it wakes, the one request that had timed out.

        So one request that is behind keeps its own time, while a second shows that the cluster's is ahead.
        """
        if expected_ms >= self.now_ms - AGE_ERROR_MS:
            return False
        jumped_over = self.jump_ms[0] - AGE_ERROR_MS <= expected_ms <= self.jump_ms[1]
        is_first = sender.late_request_ms is None or abs(stamp_ms - sender.late_request_ms) <= AGE_ERROR_MS
        # The others have since confirmed a jump that this sender was refused.
        was_right = abs(sender.skew_ms) > _SILENCE_MS and self._is_plausible(stamp_ms)
        return is_first and not (jumped_over or was_right)

    def _by_monotonic_clock(self, sender: Sender, stamp_ms: int, expected_ms: int) -> int:
        earliest_ms = self.now_ms - AGE_ERROR_MS
        if expected_ms < earliest_ms:
            # A clock that is known to be a little off would pull the others along.
            is_off = 0 < abs(sender.skew_ms) <= _SILENCE_MS
            return stamp_ms if self._is_plausible(stamp_ms) and not is_off else self.now_ms
        if abs(stamp_ms - expected_ms) <= AGE_ERROR_MS and stamp_ms >= earliest_ms:
            return stamp_ms
        # A timestamp that is in order and no later than expected can harm nobody.
        in_order = earliest_ms <= stamp_ms < expected_ms
        return stamp_ms if in_order and (not sender.skew_ms or self._is_plausible(stamp_ms)) else expected_ms

    def _by_timestamp(self, name: str, sender: Sender, record: Record, by_broker: bool) -> int:
        """For a new node, a new boot, or a message with no monotonic clock."""
        (stamp_ms, message), now_ms = record, self.now_ms
        in_order = [each for each in (stamp_ms, stamp_ms - sender.skew_ms) if each >= now_ms - AGE_ERROR_MS]
        if not in_order:
            # A second recording of the same hours must not be booked after the first.
            return stamp_ms if self.recording_ended and message.mono_ms is None else now_ms
        time_ms = min(in_order)
        if self._is_jump_doubtful(name, sender, message.collector_run, time_ms, by_broker):
            self.refused_jump = name, stamp_ms, now_ms
            return now_ms
        if time_ms - now_ms > _SILENCE_MS and self.refused_jump:
            # The jump was real after all, and so the skew that its refusal left is none.
            time_ms = stamp_ms
        if time_ms > now_ms + AGE_ERROR_MS:
            self.jump_ms = now_ms, time_ms
        return time_ms

    def _is_jump_doubtful(self, name: str, sender: Sender, run: str, time_ms: int, by_broker: bool) -> bool:
        if time_ms - self.now_ms <= _SILENCE_MS:
            return False
        if by_broker:
            return self.has_skew and any(each.skew_ms > _SILENCE_MS for each in self._active())
        if self.refused_jump:
            refused_name, stamp_ms, refused_ms = self.refused_jump
            # The same sender has gone on by its own clock, and still no other has sent anything.
            if refused_name == name:
                return False
            # Two nodes in a row that agree on a much later time are back from an outage, unless the log
            # has only just begun, on a clock that is behind.
            agrees = abs(time_ms - (stamp_ms + self.now_ms - refused_ms)) <= _SILENCE_MS
            if agrees and self.now_ms - self.first_ms > _SILENCE_MS:
                return False
        return self._others_would_have_sent(sender, run, time_ms)

    def _vote(self, by_broker: bool) -> None:
        if self.now_ms // HOUR_MS > (self.vote_at_ms - _VOTE_EVERY_MS) // HOUR_MS:
            since_ms = self.now_ms - DAY_MS
            self.senders = {name: each for name, each in self.senders.items() if each.received_ms > since_ms}
        skew_ms = self._majority_skew_ms(by_broker) if self.has_skew else 0
        # A step costs the detectors their state, so a clock that is back by the next vote causes none.
        if skew_ms and abs(skew_ms - self.last_vote_ms) <= 2 * _SLEW_MS and self.last_vote_ms:
            self._step(skew_ms if abs(skew_ms) > LARGE_STEP_MS else max(skew_ms, -_SLEW_MS))
        self.last_vote_ms, self.vote_at_ms = skew_ms, self.now_ms + _VOTE_EVERY_MS

    def _majority_skew_ms(self, by_broker: bool) -> int:
        self.has_skew = any(each.skew_ms for each in self.senders.values())
        if self.refused_jump and all(
            each is self.senders.get(self.refused_jump[0]) for each in self._active()
        ):
            # No other sender has come back, so this node's account of the outage is accepted.
            _, stamp_ms, refused_ms = self.refused_jump
            self.jump_ms, self.refused_jump = (self.now_ms, self.now_ms + stamp_ms - refused_ms), None
            self.now_ms = self.jump_ms[1]
            return 0
        recent = (each for each in self.senders.values() if self.now_ms - each.received_ms <= _VOTES_FOR_MS)
        skews_ms = sorted(
            each.skew_ms * each.is_skew_steady for each in (self._active() if by_broker else recent)
        )
        if not skews_ms:
            return 0
        # Over half of the clocks are at least this far off. A tie leaves the time as it is.
        lower_ms, upper_ms = skews_ms[(len(skews_ms) - 1) // 2], skews_ms[len(skews_ms) // 2]
        return lower_ms if lower_ms > AGE_ERROR_MS else upper_ms if upper_ms < -AGE_ERROR_MS else 0

    def _step(self, by_ms: int) -> None:
        for sender in self.senders.values():
            sender.received_ms += by_ms
            sender.skew_ms -= by_ms
            if sender.mono_offset_ms is not None:
                sender.mono_offset_ms += by_ms
        self.now_ms += by_ms
        self.first_ms += by_ms
        self.vote_at_ms += by_ms
        self.jump_ms, self.refused_jump, self.has_skew = (0, 0), None, True
        if abs(by_ms) > LARGE_STEP_MS:
            self.step_ms += by_ms


def _expected_ms(sender: Sender, record: Record) -> int | None:
    """When the record was sent, by its sender's monotonic clock, which runs until the node reboots."""
    stamp_ms, message = record
    if message.mono_ms is None or sender.mono_offset_ms is None:
        return None
    expected_ms = message.mono_ms + message.age_ms + sender.mono_offset_ms
    # A collector's first message names its boot.
    same_boot = isinstance(message.event, Boot) and "unknown" != message.event.boot_id == sender.boot_id
    clocks_agree = abs(stamp_ms - sender.skew_ms - expected_ms) <= AGE_ERROR_MS
    return expected_ms if sender.run == message.collector_run or same_boot or clocks_agree else None
