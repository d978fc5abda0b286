"""A local copy of one kind of object, kept up by list and watch in a thread of its own."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

import msgspec

from collectors.cluster.api import FORBIDDEN, GONE, NO_ANSWER, NOT_FOUND, UNAUTHORIZED, Api, ApiError, Json

logger = logging.getLogger(__name__)

# Custom resources can hold anything, and a message that is too large would stop all the others.
MAX_OBJECT_BYTES = 16_000
_MAX_BACKOFF_S = 10
# No event tells of a relabelled owner, or of an etcd that was restored from a backup.
_RELIST_S = 3600
# A restarting API server refuses everyone for a moment.
_GRACE_S = 60
# While the broker is away, so many deleted objects wait to be reported.
_MAX_DEPARTED = 20_000
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, msgspec.ValidationError)

_Kept = TypeVar("_Kept", bound=msgspec.Struct)


class Informer(Generic[_Kept]):
    def __init__(
        self,
        api: Api,
        paths: Sequence[str],
        convert: Callable[[Json], _Kept | None],
        fields: str = "",
        max_bytes: int = MAX_OBJECT_BYTES,
        keeps_departed: bool = False,
    ) -> None:
        """`paths` are versions of one resource, newest first.

        `convert` keeps the little that we need of an object, or returns None for one of no interest.
        `fields` is a selector, by which the server leaves objects out.
        """
        # Whether the copy is current, and so may be reported.
        self.usable = False
        self.has_worked = False
        self.error: ApiError | None = None
        self.changed = threading.Event()
        # With `keeps_departed`, the last state of each deleted object, until whoever reports it takes it.
        self.departed: deque[_Kept] = deque(maxlen=_MAX_DEPARTED)
        self._keeps_departed = keeps_departed
        self._api = api
        self._paths = paths
        self._convert = convert
        self._fields = fields
        self._max_bytes = max_bytes
        self._objects: dict[str, _Kept] = {}

    def objects(self) -> list[_Kept]:
        return list(self._objects.copy().values())

    def run(self, stop: threading.Event) -> None:
        path, version, relist_at_s, failures = "", "", 0.0, 0
        while not stop.is_set():
            try:
                if time.monotonic() >= relist_at_s:
                    path, version = self._list()
                    relist_at_s = time.monotonic() + _RELIST_S
                with self._api.watch(path, version, self._fields) as events:
                    self._working(path)
                    for event in events:
                        self._apply(event)
                        version, failures = event["object"]["metadata"]["resourceVersion"], 0
                stop.wait(0.5)
            except ApiError as error:
                # Load balancers cut quiet connections, and listing a large cluster is costly. So a broken
                # connection resumes. Otherwise we list again, which also finds the deletions that we missed.
                relist_at_s = relist_at_s if error.status == NO_ANSWER else 0.0
                failures += 1
                stop.wait(self._failed(error) or min(0.25 * 2.0 ** min(failures, 8), _MAX_BACKOFF_S))

    def _working(self, path: str) -> None:
        if self.error:
            logger.info("watching %s", path)
        self.usable, self.has_worked, self.error = True, True, None

    def _failed(self, error: ApiError) -> float | None:
        """Returns how long to wait, unless the default back-off applies."""
        self.usable = False
        # A refusal at the start ends the command, which then says why.
        if self.has_worked or error.status not in (UNAUTHORIZED, FORBIDDEN):
            self._log_error(error, "the cluster is not stated meanwhile")
        self.error = error
        return None

    def _log_error(self, error: ApiError, effect: str) -> None:
        if error.status == GONE:
            logger.info("the watch of %s has expired (410 Gone), so it is listed again", self._paths[0])
        elif not self.error or self.error.status != error.status:
            logger.warning("%s; %s", error, effect)

    def _list(self) -> tuple[str, str]:
        for path in self._paths[:-1]:
            try:
                return path, self._replace_from(path)
            except ApiError as error:
                if error.status != NOT_FOUND:
                    raise
        return self._paths[-1], self._replace_from(self._paths[-1])

    def _replace_from(self, path: str) -> str:
        objects: dict[str, _Kept] = {}
        for page in self._api.pages(path, self._fields):
            version: str = page["metadata"]["resourceVersion"]
            objects |= {item["metadata"]["uid"]: kept for item in page["items"] if (kept := self._keep(item))}
        self._objects = objects
        self.changed.set()
        return version

    def _apply(self, event: Json) -> None:
        if event["type"] == "BOOKMARK":
            return
        uid = event["object"]["metadata"]["uid"]
        if event["type"] == "DELETED" and self._keeps_departed and (last := self._keep(event["object"])):
            self.departed.append(last)
            self.changed.set()
        kept = None if event["type"] == "DELETED" else self._keep(event["object"])
        if kept != self._objects.get(uid):
            if kept:
                self._objects[uid] = kept
            else:
                del self._objects[uid]
            self.changed.set()

    def _keep(self, item: Json) -> _Kept | None:
        try:
            if (kept := self._convert(item)) is None:
                return None
            if len(encoded := msgspec.json.encode(kept)) > self._max_bytes:
                raise ValueError(f"what we keep of it is over {self._max_bytes:,} bytes")
            # One value of the wrong type would void its whole bucket.
            return msgspec.json.decode(encoded, type=type(kept))
        except _MALFORMED as error:
            name = "/".join(filter(None, map(item["metadata"].get, ("namespace", "name"))))
            logger.warning("%s in %s is left out: %.200r", name, self._paths[0], error)
            return None


class OptionalInformer(Informer[_Kept]):
    """Pods and nodes are still reported if this resource is missing, forbidden or broken."""

    def __init__(
        self,
        api: Api,
        paths: Sequence[str],
        convert: Callable[[Json], _Kept | None],
        retry_s: float,
        what: str = "that queued work is",
        fields: str = "",
    ) -> None:
        super().__init__(api, paths, convert, fields)
        self._what = what
        self._retry_s = retry_s
        self._trusted_until_s = 0.0
        # Whether the copy is empty only because it can't be read.
        self.unread = False

    def _working(self, path: str) -> None:
        super()._working(path)
        self._set_unread(False)

    def _set_unread(self, unread: bool) -> None:
        if unread != self.unread:
            self.unread = unread
            self.changed.set()

    def _failed(self, error: ApiError) -> float | None:
        if error.status not in (NO_ANSWER, NOT_FOUND):
            self._log_error(error, f"{self._what} not followed meanwhile")
        if error.status == NO_ANSWER or not self.error:
            self._trusted_until_s = time.monotonic() + _GRACE_S * self.has_worked
        self.error = error
        if error.status == NO_ANSWER:
            return None
        over = error.status == NOT_FOUND or time.monotonic() >= self._trusted_until_s
        self._set_unread(over and error.status != NOT_FOUND)
        if over and self._objects:
            self._objects = {}
            self.changed.set()
        self.usable = True
        return self._retry_s if over and error.status in (NOT_FOUND, FORBIDDEN) else None
