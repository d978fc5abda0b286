"""The names of hosts that report the same name as another."""

import re

from schemas.text import MAX_NAME_CHARS, printable

_MAX_MARK_CHARS = 48
_MARKED = re.compile(r"(.+)~(?:GPU|boot)-[^~]+")


def marked_name(name: str, mark: str) -> str:
    """`mark` is a GPU's UUID or a boot id, or the start of one, so that a person can find the machine.

    >>> marked_name("localhost", "GPU-5fd4a1c2")
    'localhost~GPU-5fd4a1c2'
    """
    mark = printable(mark).replace("~", "-")[:_MAX_MARK_CHARS]
    return f"{name[: MAX_NAME_CHARS - len(mark) - 1]}~{mark}"


def reported_name(node: str) -> str:
    """
    >>> reported_name("localhost~GPU-5fd4a1c2"), reported_name("gpu-1")
    ('localhost', 'gpu-1')
    """
    return match[1] if (match := _MARKED.fullmatch(node)) else node
