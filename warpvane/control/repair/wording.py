"""What repair's alerts, plans and audit log say."""

import shlex
from collections.abc import Sequence

from schemas.text import listed
from sinks.database.repair_log import Remedy, Repair
from warpvane.control.repair.scheduler import Work

REMEDIES: dict[Remedy, str] = {"reset": "a GPU reset", "reboot": "a reboot", "replace": "a replacement"}
_MOST_LISTED = 10


def purpose(repair: Repair) -> str:
    if repair.repeats:
        return "to be kept out, since it has been repaired for this fault before"
    return f"for {REMEDIES[repair.remedy]}"


def with_reasons(work: Sequence[tuple[Work, str]]) -> str:
    return listed([f"{each.name} ({why})" for each, why in work], _MOST_LISTED)


def vendor_report(cluster: str, repair: Repair) -> str:
    command = shlex.join(["warpvane", "nodes", repair.node, "--cluster", cluster, "--report"])
    return f"`{command}` prints the report for the vendor."


def sentence(text: str) -> str:
    return text[:1].upper() + text[1:]
