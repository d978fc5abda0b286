"""Follows each allocated GPU from window to window, and says which of its time was lost.

Time whose cause isn't known yet is set aside, and the ledger's busy or idle stands for it meanwhile. It is
given its cause back to the onset, or dropped. What one cause takes, the others give up.
"""

from collections.abc import Sequence

import numpy as np
from msgspec import Struct

from detectors.arrays.columns import Bools, Column, Columns, Floats, Ints, where_true
from detectors.arrays.state import Section, from_section, nest, to_section, unnest
from detectors.registry import DETECTORS
from detectors.window import Window
from schemas.clock import MINUTE_MS
from schemas.goodput import SLOWDOWN_KINDS, Measure, WindowLosses
from schemas.runs import Attempt
from stream_jobs.pipeline.accounting.goodput.edges import Edges
from stream_jobs.pipeline.accounting.goodput.quiet import QuietServers
from stream_jobs.pipeline.accounting.goodput.slowdowns import pace_in
from stream_jobs.pipeline.accounting.goodput.spans import (
    GPU_MS,
    SPAN_CELLS,
    TO_MS,
    Loss,
    Spans,
    drop,
    extend,
    spans_of,
    take,
)
from stream_jobs.pipeline.accounting.goodput.stalls import Activity, activity_in, hangs_in
from stream_jobs.pipeline.accounting.ledger import Ledger
from stream_jobs.pipeline.detection import Detection
from stream_jobs.pipeline.fleet.state import Fleet, Gpu

# A run that hasn't begun to work by then is idle, and not starting.
_LONGEST_START_MS = 30 * MINUTE_MS
# One window may catch a trial step of a job that is still compiling.
_STARTED_AFTER_WINDOWS = 2
# A scheduler may say how a run ended this long after its GPUs were given back.
_EXIT_KNOWN_WITHIN_MS = 15 * MINUTE_MS
# Collectors' clocks jitter, and a longer break between two windows' samples is time that wasn't seen.
_UNBROKEN_MS = 1000
# What a GPU was last losing time to, which is taken to go on until it is given back.
_ONGOING: tuple[Measure, ...] = ("waiting", "hardware", "hang", "slowdown")


class _Unsettled(Struct):
    # Found since the last window. They go out with the next, whose end tells a replay from news.
    losses: list[Loss] = []
    # By run, oldest first: when it gave GPUs back, and what is lost if it turns out to have failed.
    if_failed: dict[str, tuple[int, list[Loss]]] = {}


class GoodputTracker(Columns):
    # Time in which it stood still, for a reason that may yet turn out to be a start-up, a hang or a fault.
    stalled = Column(np.float64, 0, SPAN_CELLS)
    # Time in which it looked useful while its run was suspected of hanging.
    doubted = Column(np.float64, 0, SPAN_CELLS)
    # What it has lost to a slowdown that is still in its pending period.
    slowed = Column(np.float64, 0, SPAN_CELLS)
    # Its useful time since its run last paused, which is the best sign of a checkpoint.
    unsaved = Column(np.float64, 0, SPAN_CELLS)
    # The time of its last sample in a closed window. 0 until it has one under this allocation.
    seen_ms = Column(np.float64)
    # Until when its run counts as starting, or 0 once it has started.
    starts_by_ms = Column(np.float64)
    worked_windows = Column(np.int8)
    may_have_saved = Column(np.bool_)
    is_stopped = Column(np.bool_)
    slowing_detectors = Column(np.int8)
    slow_shares = Column(np.float32, 0, sum(each.kind in SLOWDOWN_KINDS for each in DETECTORS))
    ongoing_shares = Column(np.float32, 0, len(_ONGOING))

    def __init__(self, fleet: Fleet, ledger: Ledger, detection: Detection, checkpoint_every_s: int) -> None:
        super().__init__()
        self._fleet, self._ledger, self._tracker = fleet, ledger, detection.tracker
        self._hang_detectors = detection.window_detectors(("hang",))
        self._slowing_detectors = detection.window_detectors(SLOWDOWN_KINDS)
        self._checkpoint_every_ms = 1000 * checkpoint_every_s
        self._edges, self._quiet, self._unsettled = Edges(), QuietServers(), _Unsettled()
        self._closed: list[WindowLosses] = []

    def add(self, window: Window) -> None:
        """Call after every detector has seen the window."""
        seen = activity_in(window, self._ledger.is_broken())
        self._note_first_samples(window, seen)
        np.copyto(self.ongoing_shares, 0, where=seen.is_read[:, None])
        seen, is_doubted = self._follow_stalls(window, self._follow_edges(window, seen))
        self._follow_start(seen)
        useful_ms = self._follow_pace(window, seen)
        if quiet := self._quiet.idle_in(window, seen, useful_ms, is_doubted):
            self._lose("waiting", quiet)
        if np.count_nonzero(is_doubted) or np.count_nonzero(self.doubted[:, GPU_MS]):
            drop(self.doubted, seen.is_read & ~is_doubted)
            extend(self.doubted, useful_ms * is_doubted, seen.from_ms, seen.to_ms)
        # Only work that follows a pause shows that the pause was no failure.
        works = seen.is_read & ~seen.is_paused
        if np.count_nonzero(has_saved := self.may_have_saved & works):
            drop(self.unsaved, has_saved)
            self.may_have_saved[has_saved] = False
        self.may_have_saved[seen.may_save] = True
        extend(self.unsaved, useful_ms * works, seen.from_ms, seen.to_ms)
        np.copyto(self.seen_ms, seen.to_ms, where=seen.is_read)
        self.close(window.end_ms)

    def _note_first_samples(self, window: Window, seen: Activity) -> None:
        if not np.count_nonzero(follows_break := seen.is_read & (seen.from_ms > self.seen_ms + _UNBROKEN_MS)):
            return
        # A span is spread evenly, so it can't reach over time that wasn't seen. That also covers a restart
        # with no log to replay, in which what was set aside may have been booked since the snapshot.
        for spans in (self.stalled, self.doubted, self.slowed, self._quiet.unscraped):
            drop(spans, follows_break)
        placed, fleet = window.placement, self._fleet
        # Nobody waits for a notebook to start, and one sharer's start doesn't show beside the others.
        is_new = follows_break & (self.seen_ms == 0) & ~placed.interactive & (placed.sharers == 1)
        for gpu in map(fleet.by_slot.__getitem__, where_true(is_new).tolist()):
            node = fleet.nodes[gpu.node]
            if not node.was_under_way(gpu.since_ms, node.first_seen_ms):
                self.starts_by_ms[gpu.slot] = gpu.since_ms + _LONGEST_START_MS

    def _follow_edges(self, window: Window, seen: Activity) -> Activity:
        if (waits_ms := self._edges.waits_ms(window, seen)) is None:
            return seen
        # What a slowdown or a hang has taken of the last window is not there to lose.
        before_ms, now_ms = waits_ms[0] * (1 - self.slow_shares.max(axis=1)) * ~self.is_stopped, waits_ms[1]
        slots, from_ms = where_true(before_ms > 0), self.seen_ms - before_ms
        self._lose("waiting", spans_of(slots, before_ms, from_ms, self.seen_ms))
        extend(self.stalled, before_ms, from_ms, self.seen_ms)
        self._unsave(slots, before_ms[slots])
        return seen._replace(working_ms=seen.working_ms - now_ms, waiting_ms=seen.waiting_ms + now_ms)

    def _follow_stalls(self, window: Window, seen: Activity) -> tuple[Activity, Bools]:
        """Returns the activity with no work left in a stalled run, and the GPUs that may be hung."""
        is_doubted, is_lost = seen.is_stalled, np.zeros(self.capacity, bool)
        onsets_ms: list[tuple[Measure, Floats]] = []
        if hangs := hangs_in(self._hang_detectors, self.capacity):
            is_doubted = is_doubted | (hangs.is_suspected & seen.is_read)
            seen = seen._replace(is_paused=seen.is_paused | (is_doubted & ~np.isnan(hangs.since_ms)))
        if stopped_runs := self._tracker.stopped_by_hardware():
            onsets_ms.append(("hardware", since_ms := np.full(self.capacity, np.nan)))
            for run, at_ms in stopped_runs.items():
                since_ms[[gpu.slot for gpu in self._fleet.members(run)]] = at_ms
        if hangs:
            onsets_ms.append(("hang", hangs.since_ms))
        for cause, since_ms in onsets_ms:
            if len(slots := where_true(is_own := seen.is_paused & ~np.isnan(since_ms) & ~is_lost)):
                is_lost = is_lost | is_own
                self._lose_now(cause, is_own * (seen.working_ms + seen.waiting_ms + seen.idle_ms), seen)
                # An onset is that of the first sample to show it, in the first window that it fills.
                from_ms = (since_ms - (seen.to_ms - seen.from_ms) - 1000 * window.length_s)[slots]
                self._lose(cause, take(self.stalled, slots, from_ms))
                self._lose("waiting", doubted := take(self.doubted, slots, from_ms))
                self._lose(cause, doubted)
                self._unsave(slots, doubted.cells[:, GPU_MS])
                drop(self.slowed, is_own)
        np.copyto(self.is_stopped, is_lost, where=seen.is_read)
        if onsets_ms:
            waiting_ms = seen.waiting_ms + seen.working_ms * is_lost
            seen = seen._replace(working_ms=seen.working_ms * ~is_lost, waiting_ms=waiting_ms)
        self._lose_now("waiting", seen.waiting_ms, seen)
        may_get_cause = seen.is_paused | is_doubted | (self.starts_by_ms > 0)
        drop(self.stalled, seen.is_read & ~may_get_cause)
        if np.count_nonzero(may_get_cause):
            still_ms = (seen.waiting_ms + seen.idle_ms) * (may_get_cause & ~is_lost)
            extend(self.stalled, still_ms, seen.from_ms, seen.to_ms)
        return seen, is_doubted

    def _follow_start(self, seen: Activity) -> None:
        if not len(slots := where_true((self.starts_by_ms > 0) & seen.is_read)):
            return
        self.worked_windows[slots] = (self.worked_windows[slots] + 1) * ~seen.is_paused[slots]
        has_started = self.worked_windows[slots] >= _STARTED_AFTER_WINDOWS
        self._lose("start_up", take(self.stalled, slots[has_started]))
        over = slots[has_started | (seen.to_ms[slots] > self.starts_by_ms[slots])]
        self.starts_by_ms[over] = self.worked_windows[over] = 0

    def _follow_pace(self, window: Window, seen: Activity) -> Floats:
        """Returns the useful time."""
        if (pace := pace_in(window, self._slowing_detectors, self.slow_shares)) is None:
            self.slowed[:, GPU_MS] = self.slowing_detectors[:] = 0
            return seen.working_ms
        working_ms = seen.working_ms
        if len(slots := where_true(pace.firing > self.slowing_detectors)):
            self._lose("slowdown", slowed := take(self.slowed, slots))
            self._unsave(slots, slowed.cells[:, GPU_MS])
        self.slowing_detectors[:] = pace.firing
        drop(self.slowed, ~pace.is_suspected)
        extend(self.slowed, working_ms * (pace.suspected - pace.lost), seen.from_ms, seen.to_ms)
        self._lose_now("slowdown", lost_ms := working_ms * pace.lost, seen)
        return seen.working_ms - lost_ms

    def _unsave(self, slots: Ints, gpu_ms: Floats) -> None:
        """Time that has turned out not to be useful can't be lost again as unsaved work."""
        self.unsaved[slots, GPU_MS] = np.maximum(self.unsaved[slots, GPU_MS] - gpu_ms, 0)

    def release(self, gpus: Sequence[Gpu], at_ms: int) -> None:
        """Call before the GPUs are reallocated. Their last samples will be in no window."""
        if held := [gpu for gpu in gpus if gpu.shares and self.seen_ms[gpu.slot]]:
            slots = np.array([gpu.slot for gpu in held])
            if np.count_nonzero(shares := self.ongoing_shares[slots]):
                from_ms = self.seen_ms[slots]
                to_ms = np.array([self._fleet.nodes[gpu.node].last_samples.taken_ms or 0 for gpu in held])
                for measure, share in zip(_ONGOING, shares.T, strict=True):
                    cells = np.stack([share * (to_ms - from_ms), from_ms, to_ms], axis=1)
                    self._lose(measure, Spans(slots, cells))
            # A short task ends before it has worked for long enough to count as started.
            self._lose("start_up", take(self.stalled, slots[self.worked_windows[slots] > 0]))
            # A run that ends while it is hung or stopped by a fault has failed, whoever ended it.
            self._unsettled.losses += self._take_attempt(slots[self.is_stopped[slots]])
            if_failed = self._unsettled.if_failed
            for loss in self._take_attempt(slots):
                _, earlier = if_failed.pop(run := loss.split.runs[0], (0, []))
                if_failed[run] = at_ms, [*earlier, loss]
        for columns in (self, self._edges, self._quiet):
            columns.reset([gpu.slot for gpu in gpus])

    def note_end(self, attempt: Attempt) -> None:
        """A run that fails and keeps its GPUs starts again on them."""
        if attempt.outcome != "failed":
            return
        run, at_ms = attempt.run, attempt.ended_ms or 0
        self._unsettled.losses += self._unsettled.if_failed.pop(run, (0, []))[1]
        if gpus := self._fleet.members(run):
            self._unsettled.losses += self._take_attempt(slots := np.array([gpu.slot for gpu in gpus]))
            self.starts_by_ms[slots], self.worked_windows[slots] = at_ms + _LONGEST_START_MS, 0

    def _take_attempt(self, slots: Ints) -> list[Loss]:
        """What these GPUs lose if their run fails now: a start that led nowhere, and the unsaved work."""
        placed, every_ms = self._fleet.placement, self._checkpoint_every_ms
        slots = slots[(placed.sharers[slots] == 1) & ~placed.interactive[slots]]
        losses = self._losses("start_up", take(self.stalled, slots[self.starts_by_ms[slots] > 0]))
        # A server keeps no work that it could lose.
        slots = slots[~placed.serving[slots]]
        _, from_ms, to_ms = self.unsaved[slots].T
        # A checkpoint that made no pause is overdue by then, and on average half an interval ago.
        saved_ms = np.where(to_ms - from_ms > every_ms, to_ms - every_ms / 2, 0)
        losses += self._losses("redone", take(self.unsaved, slots, saved_ms))
        self.unsaved[slots, GPU_MS] = 0
        return losses

    def _lose_now(self, measure: Measure, gpu_ms: Floats, seen: Activity) -> None:
        if len(slots := where_true(gpu_ms > 0)):
            own_ms, from_ms, to_ms = (spans := spans_of(slots, gpu_ms, seen.from_ms, seen.to_ms)).cells.T
            self.ongoing_shares[slots, _ONGOING.index(measure)] = own_ms / (to_ms - from_ms)
            self._lose(measure, spans)

    def _lose(self, measure: Measure, spans: Spans) -> None:
        self._unsettled.losses += self._losses(measure, spans)

    def _losses(self, measure: Measure, spans: Spans) -> list[Loss]:
        """One for the GPUs of each booking, whose periods differ only as their nodes' clocks do."""
        counts = spans.cells[:, GPU_MS] >= 1
        if not np.count_nonzero(counts):
            return []
        bookings, which = np.unique(self._ledger.booking[spans.slots[counts]], return_inverse=True)
        sums = np.array([np.bincount(which, cells) for cells in spans.cells[counts].T], float)
        sums[GPU_MS + 1 : TO_MS + 1] /= np.bincount(which)
        found = zip(bookings.tolist(), np.rint(sums.T).astype(np.int64).tolist(), strict=True)
        return [Loss(self._ledger.split_of(booking), measure, *cells) for booking, cells in found]

    def close(self, end_ms: int) -> None:
        """Dates the losses that were found since the last call. Each call must give a later time."""
        unsettled = self._unsettled
        if unsettled.losses:
            self._closed.append(
                WindowLosses(end_ms, [time for each in unsettled.losses for time in each.times()])
            )
            unsettled.losses = []
        for run, (at_ms, _) in list(unsettled.if_failed.items()):
            if at_ms > end_ms - _EXIT_KNOWN_WITHIN_MS:
                break
            del unsettled.if_failed[run]

    def take_losses(self) -> list[WindowLosses]:
        closed, self._closed = self._closed, []
        return closed

    def grow(self, capacity: int) -> None:
        super().grow(capacity)
        self._edges.grow(capacity)
        self._quiet.grow(capacity)

    def save(self) -> Section:
        parts = nest("edges", self._edges.save()) | nest("quiet", self._quiet.save())
        return {**super().save(), **parts, **nest("unsettled", to_section(self._unsettled))}

    def restore(self, saved: Section) -> bool:
        unsettled = from_section(unnest("unsettled", saved), _Unsettled)
        fits = self._edges.restore(unnest("edges", saved)) and self._quiet.restore(unnest("quiet", saved))
        if unsettled is None or not (fits and super().restore(saved)):
            return False
        self._unsettled = unsettled
        return True
