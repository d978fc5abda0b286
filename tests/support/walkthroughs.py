"""Follows docs/walkthroughs.md as its reader would."""

import re
import shlex
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.support.commands import run
from tests.support.requirements import ROOT

# These never end, reach out or take seconds. With --help, they only check their flags.
_ONLY_PARSED = ("demo", "watch", "notify", "simulate", "backtest")
_MONTH_SHOWN = "2026-12"


def _last_month():
    # A month can't be closed in the first minutes of the next.
    return f"{(datetime.now(UTC) - timedelta(hours=1)).replace(day=1) - timedelta(days=1):%Y-%m}"


def _commands(page):
    for language, block in re.findall(r"(?s)```(console|sh)\n(.*?)```", page):
        for step in block.splitlines() if language == "sh" else re.split(r"(?m)^\$ ", block)[1:]:
            line, _, shown = step.partition("\n")
            yield shlex.split(line.partition(" > ")[0])[1:], shown


def _ids_by_kind(table):
    return {kind: id[:6] for id, kind in re.findall(r"(?m)^([0-9a-f]{16})  \S+ \S+  \w+ +(\w+)", table)}


def follow():
    """Saves the page's files beside the demo's database, and yields what each command prints."""
    page = (ROOT / "docs/walkthroughs.md").read_text()
    for name, text in re.findall(r"(?s) as `(\w+\.toml)`.*?```toml\n(.*?)```", page):
        Path(name).write_text(text)
    own_words = {_MONTH_SHOWN: _last_month()}
    for arguments, shown in _commands(page):
        own = [own_words.get(each, each) for each in arguments]
        done = run(*own, *["--help"] * (own[0] in _ONLY_PARSED))
        assert done.returncode == 0, (own, done.stderr)
        ids = _ids_by_kind(done.stdout)
        own_words |= {id: ids[kind] for kind, id in _ids_by_kind(shown).items() if kind in ids}
        yield done.stdout
