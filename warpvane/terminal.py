"""Filters control characters out of everything that is printed, so that no name can steer the terminal.

A pipe is filtered too, since `less`, `grep` and `tee` hand what they get to a terminal.
"""

import io
import re
import sys
from typing import Any, TextIO

from schemas.text import printable

_LAYOUT = re.compile(r"(\r?\n|\t)")


def harmless(text: str) -> str:
    r"""Printable, but for its line ends and tabs.

    >>> harmless("a\x1b[2J\tb\rc\n") == "a\ufffd[2J\tb\ufffdc\n"
    True
    """
    pieces = _LAYOUT.split(text)
    pieces[::2] = map(printable, pieces[::2])
    return "".join(pieces)


def escaped_json(encoded: bytes) -> bytes:
    """The same JSON value. Only the first 32 control characters come escaped from an encoder."""
    if encoded.isascii() and b"\x7f" not in encoded:
        return encoded

    def escape(found: re.Match[str]) -> str:
        return found[0] if printable(found[0]) == found[0] else f"\\u{ord(found[0]):04x}"

    return re.sub(r"[^\x00-\x7e]", escape, encoded.decode()).encode()


class _Filtered:
    def __init__(self, stream: TextIO) -> None:
        self.unfiltered = stream

    def write(self, text: str) -> int:
        return self.unfiltered.write(harmless(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def unfiltered(stream: TextIO) -> TextIO:
    """For our own colours. Whoever writes here makes the text between them harmless."""
    return stream.unfiltered if isinstance(stream, _Filtered) else stream


def filter_output() -> None:
    """The filter is never removed, so that it applies to a traceback too."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Where the locale has no such character as °, printing one must not end the command.
        sys.stdout.reconfigure(errors="backslashreplace")
    sys.stdout, sys.stderr = (each and _Filtered(unfiltered(each)) for each in (sys.stdout, sys.stderr))
