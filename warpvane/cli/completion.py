"""Answers Tab for the scripts that `--install-completion` writes, from a cached table of the commands.

Typer's own completion imports the command on every Tab, and with most commands numpy and SQLAlchemy.
That takes about 1.6 s of CPU for `warpvane cost --f`, where the table answers in under 0.1 s.
"""

import json
import os
import shlex
import zlib
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

SHELLS = {"complete_bash": "bash", "complete_zsh": "zsh", "complete_fish": "fish"}


class Flag(NamedTuple):
    summary: str
    takes_value: bool
    repeats: bool
    choices: list[str]


class Entry(NamedTuple):
    """One command. As JSON it is a list, so its flags and subcommands are converted as they are used."""

    summary: str
    flags: dict[str, Any]
    choices: list[str]
    commands: dict[str, Any]


def _describe(command: Any, context: Any) -> Entry:
    flags: dict[str, Flag] = {}
    choices = []
    for each in command.get_params(context):
        own = [item.value for item in each.shell_complete(context, "") if item.type == "plain"]
        if each.param_type_name == "argument":
            choices += own
        else:
            summary = (each.help or "").partition(". ")[0].rstrip(".")
            flag = Flag(summary, not each.is_flag, each.multiple, [] if each.is_flag else own)
            flags |= dict.fromkeys([*each.opts, *each.secondary_opts], flag)
    below = {name: _describe(each, context) for name, each in getattr(command, "commands", {}).items()}
    return Entry((command.short_help or "").partition(". ")[0].rstrip("."), flags, choices, below)


def _table() -> Entry:
    """Each installation has a file of its own, which is made anew when a file of this package has changed."""
    folder = Path(__file__).parent
    stamp = sorted([str(each), each.stat().st_mtime_ns] for each in folder.rglob("*.py"))
    caches = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    cache = caches / "warpvane" / f"completion-{zlib.crc32(bytes(folder)):08x}.json"
    with suppress(OSError, ValueError, TypeError):
        made_from, table = json.loads(cache.read_bytes())
        if made_from == stamp:
            return Entry(*table)
    from warpvane.cli.tree import whole_tree

    root = whole_tree()
    table = _describe(root, root.make_context("warpvane", [], resilient_parsing=True))
    with suppress(OSError):
        cache.parent.mkdir(parents=True, exist_ok=True)
        cache.write_text(json.dumps([stamp, table]))
    return table


def _offers(entry: Entry, before: list[str], typed: str) -> dict[str, str]:
    """Words and their summaries. With none, the shell offers file names."""
    awaited, used = None, set[str]()
    for word in before:
        if awaited:
            awaited = None
        elif word in entry.commands:
            entry, used = Entry(*entry.commands[word]), set()
        elif (name := word.partition("=")[0]) in entry.flags:
            flag = Flag(*entry.flags[name])
            awaited = flag if flag.takes_value and name == word else None
            used |= set() if flag.repeats else {name}
    name, equals, _ = typed.partition("=")
    if awaited:
        found = dict.fromkeys(awaited.choices, "")
    elif equals and name in entry.flags:
        found = {f"{name}={each}": "" for each in Flag(*entry.flags[name]).choices}
    elif typed.startswith("-"):
        found = {name: Flag(*each).summary for name, each in entry.flags.items() if name not in used}
    else:
        found = {name: Entry(*each).summary for name, each in entry.commands.items()}
        found |= dict.fromkeys(entry.choices, "")
    return {word: summary for word, summary in found.items() if word.startswith(typed)}


def _words(shell: str, environ: Mapping[str, str]) -> list[str]:
    """Up to the cursor, so the last is the one that is being typed, and may be empty."""
    if shell != "bash":
        line = environ.get("_TYPER_COMPLETE_ARGS", "")
        try:
            return shlex.split(line) + [""] * line.endswith(" ")
        except ValueError:
            return line.split(" ")
    count = int(environ["COMP_CWORD"]) + 1
    words: list[str] = []
    # bash breaks words at these two signs.
    for piece in [*environ["COMP_WORDS"].split("\n"), ""][:count]:
        if words and piece and (piece in ("=", ":") or words[-1].endswith(("=", ":"))):
            words[-1] += piece
        else:
            words.append(piece)
    return words


def _for_zsh(text: str) -> str:
    for sign, escaped in (('"', ""), ("'", "'\\''"), ("$", "\\$"), ("`", ""), (":", "\\\\:")):
        text = text.replace(sign, escaped)
    return f'"{text}"'


def complete(shell: str, environ: Mapping[str, str]) -> int:
    """Prints what that shell's script expects, and returns the exit status."""
    *before, typed = _words(shell, environ)[1:] or [""]
    offers = _offers(_table(), before, typed)
    if shell == "bash":
        print("\n".join(word.rpartition("=")[2] for word in offers))
    elif shell == "zsh":
        pairs = (":".join(map(_for_zsh, filter(None, offer))) for offer in offers.items())
        print(f"_arguments '*: :(({' '.join(pairs)}))'" if offers else "_files")
    elif environ.get("_TYPER_COMPLETE_FISH_ACTION") == "is-args":
        return 0 if offers else 1
    else:
        print("\n".join(f"{word}\t{summary}" for word, summary in offers.items()))
    return 0
