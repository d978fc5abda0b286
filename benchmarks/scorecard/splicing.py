"""Faults spliced into real healthy recordings, which are then read as any user's file is."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random

import numpy as np
from numpy.typing import NDArray

from benchmarks.scorecard.trials import Contenders, Trial, score_log
from collectors.recordings.options import ReadOptions
from collectors.recordings.recording import Recording
from schemas.clock import to_datetime
from schemas.events import Samples
from warpvane.simulator.spec import DEFAULT_START_MS
from warpvane.simulator.truth import Fault, Truth

# Those with the columns that every splice needs. Both are of H100s, sampled each second.
RECORDINGS = ("4xh100-healthy.csv", "8xh100-healthy.csv")
_MODEL, _TOTAL_MIB, _NODE = "NVIDIA H100 80GB HBM3", 81_559, "local"
_COLUMNS = {
    "temperature_c": "temperature.gpu",
    "sm_clock_mhz": "clocks.current.sm [MHz]",
    "power_w": "power.draw [W]",
    "utilization_pct": "utilization.gpu [%]",
    "memory_used_mib": "memory.used [MiB]",
}
_HEAT, _CLOCK, _POWER, _UTILIZATION, _MEMORY = range(5)
_LENGTH_S = 7200

# By second, GPU and column.
Readings = NDArray[np.float64]


@dataclass
class Splice:
    """`after` is the recording from the fault's onset, and `resting` its own idle seconds, as many."""

    after: Readings
    resting: Readings
    gpu: int
    rng: Random

    def scale_power(self, gpus: list[int], factor: float) -> None:
        """Heat follows power, and both are counted from their idle levels."""
        for column in (_POWER, _HEAT):
            rest = self.resting[:, gpus, column]
            self.after[:, gpus, column] = rest + (self.after[:, gpus, column] - rest) * factor

    def rest(self) -> None:
        self.after[..., :_MEMORY] = self.resting[..., :_MEMORY]
        self.after[..., _MEMORY] = self.after[0, :, _MEMORY]

    @property
    def everyone(self) -> list[int]:
        return list(range(self.after.shape[1]))


# Each returns its size, that size's unit, and the culprits.
_Made = tuple[float | None, str, list[int]]


def _locked_clock(splice: Splice) -> _Made:
    loss, clock = splice.rng.uniform(0.15, 0.4), splice.after[:, splice.gpu, _CLOCK]
    clock[:] = np.median(clock) * (1 - loss) // 15 * 15
    splice.scale_power([splice.gpu], (1 - loss) ** 1.5)
    return 100 * loss, "% of clock lost", [splice.gpu]


def _straggler(splice: Splice) -> _Made:
    pace, peers = splice.rng.uniform(0.4, 0.75), [gpu for gpu in splice.everyone if gpu != splice.gpu]
    splice.scale_power(peers, pace)
    splice.after[:, peers, _CLOCK] = splice.resting[:, peers, _CLOCK]
    return 100 * (1 - pace), "% of speed lost", [splice.gpu]


def _hang(splice: Splice) -> _Made:
    splice.rest()
    waiting = [gpu for gpu in splice.everyone if gpu != splice.gpu]
    splice.after[:, waiting, _UTILIZATION] = 100
    splice.after[:, waiting, _POWER] += splice.rng.uniform(3, 35)
    return None, "", [splice.gpu]


def _idle(splice: Splice) -> _Made:
    splice.rest()
    return None, "", splice.everyone


def _leak(splice: Splice) -> _Made:
    hours, step_s = splice.rng.uniform(1.7, 11.5), splice.rng.choice((1, 300, 600))
    gpus = splice.rng.choice((splice.everyone, [splice.gpu]))
    free_mib = _TOTAL_MIB - splice.after[..., _MEMORY].max()
    grown_mib = np.arange(len(splice.after)) // step_s * step_s * free_mib / (hours * 3600)
    splice.after[:, gpus, _MEMORY] += grown_mib[:, None]
    return hours, "hours to fill the card", gpus


SPLICES: dict[str, Callable[[Splice], _Made] | None] = {
    "healthy": None,
    "throttling": _locked_clock,
    "imbalance": _straggler,
    "hang": _hang,
    "idle_holding": _idle,
    "memory_leak": _leak,
}


def _read(path: Path) -> Readings:
    events = (record.message.event for record in Recording([path], ReadOptions()).records())
    return np.array(
        [
            np.array(event.values, float).reshape(len(event.gpus), -1)[
                :, [*map(event.metrics.index, _COLUMNS)]
            ]
            for event in events
            if isinstance(event, Samples)
        ]
    )


def _lengthened(real: Readings) -> Readings:
    """Its own start-up, and then its training over and over, with the pauses that fall within that."""
    busy = (real[..., _POWER].min(axis=1) > 500).nonzero()[0]
    memory_mib = real[busy, 0, _MEMORY]
    steady = busy[abs(memory_mib - np.median(memory_mib)) < 100]
    loop = real[steady[0] : steady[-1]]
    return np.concatenate([real[: steady[0]], *[loop] * (_LENGTH_S // len(loop) + 1)])[:_LENGTH_S]


def _write(path: Path, readings: Readings, interval_s: int) -> None:
    with path.open("w") as file:
        print("timestamp, index, name, memory.total [MiB]", *_COLUMNS.values(), sep=", ", file=file)
        for second in range(0, len(readings), interval_s):
            stamp = f"{to_datetime(DEFAULT_START_MS + 1000 * second):%Y/%m/%d %H:%M:%S}.000"
            for index, (heat, clock, power, utilization, memory) in enumerate(readings[second].tolist()):
                values = f"{heat:.0f}, {clock:.0f} MHz, {power:.2f} W, {utilization:.0f} %, {memory:.0f} MiB"
                print(stamp, index, _MODEL, f"{_TOTAL_MIB} MiB", values, sep=", ", file=file)


def spliced_trial(path: Path, kind: str, seed: int, interval_s: int, contenders: Contenders) -> Trial:
    rng, real = Random(f"{path.name} {kind} {seed}"), _read(path)
    readings, gpus = _lengthened(real), real.shape[1]
    truth = Truth(sampled_gpu_s=gpus * _LENGTH_S)
    if make := SPLICES[kind]:
        onset_s = rng.randrange(1500, 2400)
        resting = real[((real[..., _POWER] < 130) & (real[..., _MEMORY] > 20_000)).all(axis=1)]
        resting = resting[(resting[..., _UTILIZATION] == 0).all(axis=1)]
        after = readings[onset_s:]
        size, unit, culprits = make(Splice(after, np.resize(resting, after.shape), rng.randrange(gpus), rng))
        fault = Fault(
            kind=kind,
            variant=f"spliced into {path.name}",
            accepted=(kind,),
            size=size and round(size, 2),
            unit=unit,
            onset_ms=DEFAULT_START_MS + 1000 * onset_s,
            end_ms=DEFAULT_START_MS + 1000 * _LENGTH_S,
            nodes=(_NODE,),
            gpus=tuple((_NODE, index) for index in range(gpus)),
            culprit_gpus=tuple((_NODE, index) for index in culprits),
        )
        truth.faults.append(fault)
    with tempfile.TemporaryDirectory() as folder:
        _write(spliced := Path(folder, path.name), readings, interval_s)
        outcomes, quiet = score_log(Recording([spliced], ReadOptions()).records(), gpus, truth, contenders)
    return Trial(f"real:{seed}:{interval_s} {path.name}", interval_s, True, truth, outcomes, quiet)
