"""The result of a check."""

from typing import Literal, NamedTuple

Status = Literal["ok", "warning", "failed", "skipped"]


class Finding(NamedTuple):
    """A failure stops a service or makes it wrong. Under a warning it runs, and does less than it could."""

    # What was checked, such as a topic's or a channel's name.
    check: str
    status: Status
    detail: str
    # For a skipped check, what would make it apply.
    fix: str = ""
    # The items that `detail` sums up, and what `fix` says to add to a file.
    items: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()


def ok(check: str, detail: str) -> Finding:
    return Finding(check, "ok", detail)


def warning(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, "warning", detail, fix)


def failed(check: str, detail: str, fix: str) -> Finding:
    return Finding(check, "failed", detail, fix)


def skipped(check: str, detail: str, fix: str = "") -> Finding:
    return Finding(check, "skipped", detail, fix)
