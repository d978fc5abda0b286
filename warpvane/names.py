"""Refuses a name that doesn't exist, and suggests the near ones."""

import difflib
import fnmatch

from collectors.settings import CollectSettings
from schemas.errors import UserError
from schemas.incidents import NOTICE_KINDS, WATCHDOG_KINDS
from schemas.text import listed


def all_kinds() -> list[str]:
    # Imported late, since the detectors declare their kinds, and bring numpy with them.
    from detectors.registry import KINDS

    return sorted([*KINDS, *WATCHDOG_KINDS, *NOTICE_KINDS])


def check_known(what: str, name: str | None, known: list[str], as_pattern: bool = False) -> None:
    """A misspelt filter would otherwise look like good news."""
    if name is not None and name not in known and not (as_pattern and fnmatch.filter(known, name)):
        choices = difflib.get_close_matches(name, known, 8, cutoff=0)
        those = "there are" if len(choices) == len(known) else "the nearest are"
        raise UserError(
            f"there is no {what} {name!r}" + (f"; {those} {listed(choices, 8)}" if choices else "")
        )


def only_cluster(asked: str | None, configured: str, known: list[str]) -> str:
    """For a command that works on one cluster. `configured` is `collect.cluster`, set or not."""
    if not known:
        raise UserError("the database has no cluster yet")
    if asked is None and configured == CollectSettings().cluster:
        if len(known) > 1:
            raise UserError(f"the database has the clusters {listed(known, 8)}; choose one with --cluster")
        return known[0]
    name = configured if asked is None else asked
    check_known("cluster", name, known)
    return name
