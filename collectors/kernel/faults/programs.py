"""Which program wrote a line. Any program can quote a fault's words, as sshd does with a user's name."""

import re

_NAME = r"[\w./@()-]{1,64}"
_CLOCK = r"(?<![\w:])(?:[\d-]{10}T)?\d\d:\d\d:\d\d"
# Syslog's tag has a pid, or else follows the time and the host. In RFC 5424 a pid and a dash follow the tag.
_TAG = re.compile(
    rf"(?<!\S)({_NAME})\[\d+\]: |{_CLOCK}\S* (?:[A-Z]{{3,4}} )?[\w.-]+ ({_NAME})(?:: | [\d-]+ - )"
)
_WRAPPED = re.compile(rf"^{{|{_CLOCK}")


def program_of(line: str) -> str | None:
    """
    >>> program_of("Mar  2 09:10:00 n1 sshd[12]: Invalid user kernel: x"), program_of("[1.5] NVRM: x")
    ('sshd', None)
    """
    return (tag[1] or tag[2]).rpartition("/")[2] if (tag := _TAG.search(line)) else None


def is_bare(line: str) -> bool:
    """Whether it is a message alone, as on a terminal, and no entry of some log."""
    return not _WRAPPED.search(line)
