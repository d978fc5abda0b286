"""A target's Events and its log, bounded in size and time. Neither is stored."""

import re
import time
from contextlib import suppress
from datetime import datetime
from itertools import islice

from msgspec import Struct

from collectors.cluster.api import Json
from collectors.cluster.requests import is_gpu
from schemas.text import printable
from warpvane.control.actions.errors import ActionError
from warpvane.control.actions.live import LiveTarget

DEFAULT_LINES, MAX_LINES = 200, 5_000
MAX_EVENTS, MAX_LOG_BYTES = 100, 256 << 10
# The server's own limit would keep the oldest bytes, so more is read and the newest kept.
_MOST_READ_BYTES = 8 << 20
_MAX_MESSAGE_CHARS = 1_024
_COLOURS = re.compile(r"\x1b\[[0-?]{0,32}[ -/]{0,4}[@-~]")


class WorkEvent(Struct, frozen=True):
    at: datetime
    type: str
    reason: str
    message: str
    count: int


class Log(Struct, frozen=True):
    text: str
    truncated: bool
    container: str


def read_events(live: LiveTarget) -> list[WorkEvent]:
    """Newest first. They include the owners' Events, where a gang's or a quota's trouble is reported."""
    refs = [live.start.ref, *filter(None, [live.target.queue])]
    # An owner that is gone, or of a strange kind, is no reason to hide the rest.
    with suppress(ActionError):
        for found in live.owner_chain(live.start):
            refs.append(found.ref)
    path, events = f"/api/v1/namespaces/{live.namespace}/events", []
    for uid, ref in {each.uid: each for each in refs if each.uid}.items():
        about = "" if uid == live.start.ref.uid else f"{ref}: "
        (page,) = islice(live.api.pages(path, f"involvedObject.uid={uid}"), 1)
        events += [_event(item, about) for item in page["items"] or ()]
    return sorted(events, key=lambda each: each.at, reverse=True)[:MAX_EVENTS]


def _event(item: Json, about: str) -> WorkEvent:
    series = item.get("series") or {}
    at = series.get("lastObservedTime") or item.get("lastTimestamp") or item.get("eventTime")
    type, reason, message = (
        printable(" ".join(item.get(key, "")[:_MAX_MESSAGE_CHARS].split()))
        for key in ("type", "reason", "message")
    )
    when = datetime.fromisoformat(at or item["metadata"]["creationTimestamp"])
    return WorkEvent(when, type, reason, about + message, series.get("count") or item.get("count") or 1)


def read_log(live: LiveTarget, lines: int, within_s: int) -> Log:
    pod, deadline_s = live.start, time.monotonic() + within_s
    container = _main_container(pod.body)
    query = {"container": container, "tailLines": lines, "limitBytes": _MOST_READ_BYTES}
    kept, read_bytes, is_late = b"", 0, False
    with live.api.stream(f"{pod.path}/log", query) as chunks:
        for chunk in chunks:
            kept, read_bytes = (kept + chunk)[-MAX_LOG_BYTES:], read_bytes + len(chunk)
            if (is_late := time.monotonic() > deadline_s) or read_bytes >= _MOST_READ_BYTES:
                break
    # A log is asked for by name alone, so a new pod of the same name may have answered.
    if live.api.metadata(pod.path)["uid"] != pod.ref.uid:
        raise ActionError(f"{pod.ref} was replaced while its log was read")
    text = _COLOURS.sub("", kept.decode(errors="replace"))
    return Log("\n".join(map(_as_shown, text.split("\n"))), is_late or read_bytes > len(kept), container)


def _as_shown(line: str) -> str:
    """A progress bar rewrites its line, and a terminal would show only the last of it."""
    return "\t".join(map(printable, line.rstrip("\r").rpartition("\r")[2].split("\t")))


def _main_container(pod: Json) -> str:
    """The annotated default container, or else the first with a GPU. A sidecar often comes first."""
    named = (pod["metadata"].get("annotations") or {}).get("kubectl.kubernetes.io/default-container")

    def rank(container: Json) -> tuple[bool, bool]:
        resources = container.get("resources") or {}
        has_gpu = bool(resources.get("claims")) or any(map(is_gpu, resources.get("limits", ())))
        return container["name"] == named, has_gpu

    return str(max(pod["spec"]["containers"], key=rank)["name"])
