"""Made-up machines that speak as real collectors do: with a new run at each start."""

from itertools import count

from schemas.cluster import Problem
from schemas.events import (
    Binding,
    Bindings,
    Boot,
    GpuInfo,
    Inventory,
    Message,
    Record,
    RecordingEnded,
    Samples,
    Status,
    Xid,
)
from tests.support.scenarios import H100, TRAINING, at_minute, pci

INTERVAL_MS = 30_000


class Machine:
    """Each letter of `cards` is a GPU, whose UUID is GPU- and that letter."""

    def __init__(self, cards, up_since=-1):
        self.label, self.cards, self.records = cards, cards, []
        self._runs = count()
        self.reboot(up_since)

    def reboot(self, minute, cards=None):
        self._boot_id, self._booted_ms = f"{self.label}{minute}", at_minute(minute)
        self.cards = cards or self.cards
        return self

    def collect(self, name, start, stop, xids=(), held_up=(0, 0), sees=None, has_uuids=True, is_killed=False):
        """`xids` maps minutes to codes on its first GPU. What falls within `held_up` is sent at its end."""
        run, cards = f"{self.label}-run-{next(self._runs)}", self.cards if sees is None else sees
        infos = tuple(
            GpuInfo(
                f"GPU-{card}" if has_uuids else str(n), n, f"GPU-{card}" if has_uuids else None, H100, pci(n)
            )
            for card in cards
            for n in [self.cards.index(card)]
        )
        ids, xids = tuple(each.id for each in infos), {at_minute(at): code for at, code in dict(xids).items()}
        # Clones start their programs with the same pid at the same uptime.
        job = Binding(f"{name}/812@40", ids, "train", team=self.label)
        seqs = count(1)
        problems = () if cards else (Problem("driver_missing", "no driver is loaded"),)
        for tick, time_ms in enumerate(range(at_minute(start), at_minute(stop) + 1, INTERVAL_MS)):
            events = [Samples(name, INTERVAL_MS, ids, tuple(TRAINING), [*TRAINING.values()] * len(ids))]
            if tick % 2 == 0:
                levels = [Inventory(name, infos), Bindings(name, (job,))] if cards else []
                events = [Boot(name, self._boot_id), *levels, *events, Status(name, problems)]
            if time_ms in xids:
                events.append(Xid(name, "xid", xids[time_ms], pci(0), boot_id=self._boot_id, log_seq=time_ms))
            if time_ms == at_minute(stop) and not is_killed:
                events.append(Status(name, (Problem("stopped", "the collector was stopped"),)))
            from_ms, until_ms = map(at_minute, held_up)
            sent_ms = until_ms if from_ms <= time_ms < until_ms else time_ms
            self.records += [
                Record(
                    sent_ms,
                    Message(1, run, next(seqs), sent_ms - time_ms, each, time_ms - self._booted_ms),
                )
                for each in events
            ]
        return self


def log_of(*machines):
    records = sorted(
        (each for machine in machines for each in machine.records), key=lambda each: each.time_ms
    )
    return [*records, Record(records[-1].time_ms, Message(1, "end", 0, 0, RecordingEnded()))]
