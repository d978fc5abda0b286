"""The real recordings and the public bug reports, each scored by the script that lies beside the data."""

import contextlib
import importlib.util
import io
import json
import sysconfig
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from benchmarks.scorecard.report import table
from schemas.errors import UserError

# The scoring scripts run the installed command, as a user would.
_WARPVANE = Path(sysconfig.get_path("scripts"), "warpvane")


class RecordingScore(NamedTuple):
    """The faults, the misses and the false alerts are counted by kind."""

    file: str
    gpu_days: float
    faults: Counter[str]
    missed: Counter[str]
    false: Counter[str]


def data_file(path: Path) -> Path:
    if not path.is_file():
        raise UserError(f"--data: there is no {path}")
    return path


def _load_module(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, data_file(path))
    assert spec
    assert spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _load_entries(path: Path, key: str) -> dict[str, Any]:
    return {entry[key]: entry for entry in json.loads(data_file(path).read_bytes())}


class Recordings:
    """`entries` is the manifest, by file name."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._scorer = folder, _load_module(folder / "score.py")
        self.entries = _load_entries(folder / "manifest.json", "file")

    def score(self, file: str) -> RecordingScore:
        entry = self.entries[file]
        faults, missed, false = self._scorer.judge(_WARPVANE, self._folder / file, entry)
        return RecordingScore(file, entry["gpu_days"], Counter(faults), Counter(missed), Counter(false))


class BugReports:
    """`cases` holds each report's input and right result, by name."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._scorer = folder, _load_module(folder / "check.py")
        self.cases = _load_entries(folder / "expected.json", "name")

    def mistake(self, name: str) -> str | None:
        """What the scoring script says is wrong, or None if the report passes."""
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            failed = self._scorer.check(_WARPVANE, self._folder, [self.cases[name]])
        return printed.getvalue().strip() if failed else None


def _listed(lines: Iterable[str]) -> str:
    return "\n".join(f"- {line}" for line in lines)


def _mistakes(score: RecordingScore) -> str:
    counts = (("missed", score.missed), ("false", score.false))
    named = (f"{count} {label} {kind}" for label, kinds in counts for kind, count in kinds.items())
    return f"{score.file}: {', '.join(named)}"


def recordings_report(scores: Sequence[RecordingScore]) -> Iterator[str]:
    days = sum(score.gpu_days for score in scores)
    faults = sum((score.faults for score in scores), Counter[str]())
    missed = sum((score.missed for score in scores), Counter[str]())
    false = sum((score.false for score in scores), Counter[str]())
    counts = [(kind, faults[kind], missed[kind], false[kind]) for kind in sorted(faults | false)]
    counts.append(("all", faults.total(), missed.total(), false.total()))
    yield "## Real recordings"
    yield f"Recordings: {len(scores)}. GPU-days: {days:,.1f}. The detectors were developed on these files."
    yield table(
        ("Kind", "Faults", "Found", "False", "False per 1,000 GPU-days"),
        (
            (kind, present, present - misses, wrong, f"{1000 * wrong / days:,.1f}")
            for kind, present, misses, wrong in counts
        ),
    )
    if missed or false:
        yield _listed(_mistakes(score) for score in scores if score.missed or score.false)


def real_scorecard(data: Path, jobs: int) -> Iterator[str]:
    recordings, reports = Recordings(data / "real"), BugReports(data / "reports")
    with ThreadPoolExecutor(jobs) as pool:
        yield from recordings_report(list(pool.map(recordings.score, recordings.entries)))
    mistakes = [mistake for name in reports.cases if (mistake := reports.mistake(name)) is not None]
    yield "## Public bug reports"
    yield f"Passed: {len(reports.cases) - len(mistakes)} of {len(reports.cases)}."
    if mistakes:
        yield _listed(mistakes)
