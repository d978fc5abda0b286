"""The GPUs that a node should have, so that one that vanishes is missed, even across a reboot."""

from msgspec import Struct
from msgspec.structs import replace

from collectors.gpus.reading import Device, NodeReading
from collectors.publishing.journal import Journal
from schemas.cluster import Problem
from schemas.events import MAX_GPUS_PER_NODE, GpuInfo

# A card that has been away for this long, while the others answer, was taken out on purpose.
_FORGET_AFTER_S = 7 * 86_400


class _Saved(Struct):
    gpus: list[GpuInfo] = []
    missing_since_s: dict[str, float] = {}


class ExpectedGpus:
    """A GPU that stops answering is kept as it was last seen, until another takes its place."""

    def __init__(self, node: str, spool: Journal) -> None:
        # Empty until a GPU has answered in this run.
        self.devices: list[Device] = []
        self._spool = spool
        self._note = f"gpus-{node}"
        self._saved = spool.recall(self._note, _Saved) or _Saved()

    def update(self, reading: NodeReading, now_s: float) -> list[Problem]:
        """Returns the reading's problems, with each missing GPU named in one of them."""
        present = {device.info.id for device in reading.devices}
        places = {_place(device.info) for device in reading.devices}
        absent = [
            old
            for old in self.devices or self._remembered(present)
            if old.info.id not in present and _place(old.info) not in places
        ]
        problems = _named(reading.problems, [old.info for old in absent])
        if not present:
            return problems
        explained = {problem.gpu for problem in problems}
        unlisted = [old.info for old in absent if old.info.id not in explained]
        since_s = {info.id: self._saved.missing_since_s.get(info.id, now_s) for info in unlisted}
        since_s = {gpu: at_s for gpu, at_s in since_s.items() if now_s - at_s < _FORGET_AFTER_S}
        kept = [old for old in absent if old.info.id in explained or old.info.id in since_s]
        self.devices = (reading.devices + kept)[:MAX_GPUS_PER_NODE]
        self.devices.sort(key=lambda device: device.info.index or 0)
        self._saved = _Saved([device.info for device in self.devices], since_s)
        self._spool.remember(self._note, self._saved)
        return problems + [
            Problem("gpu_lost", f"GPU {info.index} is no longer listed", info.id)
            for info in unlisted
            if info.id in since_s
        ]

    def deadlines_s(self) -> list[float]:
        """When the same reading would have another effect."""
        return [since_s + _FORGET_AFTER_S for since_s in self._saved.missing_since_s.values()]

    def _remembered(self, present: set[str]) -> list[Device]:
        """If none of the saved GPUs is among those that answer, the disk is now in another machine."""
        moved = present and present.isdisjoint(info.id for info in self._saved.gpus)
        return [] if moved else [Device(info) for info in self._saved.gpus]


def _named(problems: list[Problem], absent: list[GpuInfo]) -> list[Problem]:
    """A GPU that broke before this run began can't give its id. Both lists are in the order of index."""
    explained = {problem.gpu for problem in problems}
    ids = [info.id for info in absent if info.id not in explained]
    nameless = [problem for problem in problems if problem.kind.startswith("gpu_") and not problem.gpu]
    names = dict(zip(nameless, ids, strict=True)) if len(nameless) == len(ids) else {}
    return [replace(problem, gpu=names.get(problem, problem.gpu)) for problem in problems]


def _place(info: GpuInfo) -> object:
    return info.pci or info.index
