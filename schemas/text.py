"""Making foreign text safe to store and show, and the phrases that every report shares."""

import hashlib
import re
from collections.abc import Sequence
from urllib.parse import urlsplit

MAX_NAME_CHARS = 253
MAX_NOTE_CHARS = 500

# Postgres refuses NUL, terminals obey escapes, and direction marks disguise what a name says.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def digest(*parts: object) -> str:
    """A short id that depends only on its parts."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def printable(text: str) -> str:
    return text if text.isprintable() else _UNPRINTABLE.sub("\ufffd", text)


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def clean_name(name: str) -> str:
    """A printable name of bounded length. Two long names that differ stay different."""
    if len(name) > MAX_NAME_CHARS:
        name = f"{name[: MAX_NAME_CHARS - 17]}~{digest(name)}"
    return printable(name)


def qualified(namespace: str | None, workload: str | None) -> str:
    return f"{namespace}/{workload}" if namespace and workload else workload or ""


def counting_order(name: str) -> tuple[str, str]:
    """A sort key that puts node-9 before node-10."""
    return re.sub("[0-9]+", lambda digits: digits[0].zfill(12), name), name


def duration(seconds: float) -> str:
    """
    >>> [duration(s) for s in (20, 1800, 5400, 7200, 259200)]
    ['20 s', '30 min', '1 h 30 min', '2 h', '3 days']
    """
    if seconds < 90:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    if hours >= 48:
        return f"{hours / 24:.0f} days"
    if not hours:
        return f"{minutes} min"
    return f"{hours} h {minutes} min" if minutes else f"{hours} h"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listed(items: Sequence[str], most: int = 4) -> str:
    """
    >>> listed("abc"), listed("abcdef")
    ('a, b and c', 'a, b, c, d and 2 more')
    """
    shown = [*items[:most], f"{len(items) - most} more"] if len(items) > most else list(items)
    return " and ".join(filter(None, [", ".join(shown[:-1]), *shown[-1:]]))


def check_http_url(name: str, url: str) -> None:
    """For a setting that may be empty. A URL can be a secret, so the error doesn't repeat it."""
    try:
        parts = urlsplit(url)
        valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and url.isprintable()
    except ValueError:
        valid = False
    if url and not valid:
        raise ValueError(f"{name} must be an http:// or https:// URL")
