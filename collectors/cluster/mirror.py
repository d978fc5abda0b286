"""A local copy of one kind of object, kept up by list and watch in a thread of its own."""

import logging
import threading
from collections.abc import Callable, Sequence

import msgspec

from collectors.cluster.api import FORBIDDEN, GONE, NOT_FOUND, UNAUTHORIZED, Api, ApiError, Json
from schemas.cluster import WatchedObject

logger = logging.getLogger(__name__)

_MAX_BACKOFF_S = 10
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, msgspec.ValidationError)


class Mirror:
    """`convert` keeps the little that we need of each object, or returns None for one of no interest."""

    def __init__(
        self,
        api: Api,
        paths: Sequence[str],
        convert: Callable[[Json], WatchedObject | None],
        look_again_s: float | None = None,
    ) -> None:
        """`paths` are versions of one resource, newest first. With `look_again_s`, it may be missing."""
        self.listed = False
        # Whether the copy is being kept up. A stale copy must not be stated as the truth.
        self.live = False
        self.refusal: ApiError | None = None
        self.changed = threading.Event()
        self._api = api
        self._paths = paths
        self._convert = convert
        self._look_again_s = look_again_s
        self._objects: dict[str, WatchedObject] = {}

    def objects(self) -> list[WatchedObject]:
        return list(self._objects.copy().values())

    def run(self, stop: threading.Event) -> None:
        path, version, failures = self._paths[0], None, 0
        while not stop.is_set():
            try:
                if version is None:
                    path, version = self._list()
                self.listed = self.live = True
                for event in self._api.watch(path, version):
                    self._apply(event)
                    version, failures = event["object"]["metadata"]["resourceVersion"], 0
                stop.wait(0.1)
            except (ApiError, msgspec.DecodeError) as error:
                # Listing again also finds the deletions that the watch missed.
                version, failures = None, failures + 1
                stop.wait(self._after(error, failures))

    def _after(self, error: Exception, failures: int) -> float:
        """Take note of a failure, and say how long to wait."""
        status = error.status if isinstance(error, ApiError) else 0
        # A restarting API server refuses everyone for a moment, so only a first refusal is believed.
        if self._look_again_s and (status == NOT_FOUND or (status == FORBIDDEN and not self._objects)):
            if status == FORBIDDEN and not self.listed:
                logger.warning("%s, so its queued work is not shown", error)
            self._objects, self.listed, self.live = {}, True, True
            self.changed.set()
            return self._look_again_s
        if status == GONE and failures == 1:
            return 0
        self.live = False
        self.refusal = error if isinstance(error, ApiError) and status in (UNAUTHORIZED, FORBIDDEN) else None
        if failures % 30 == 1 and (self.listed or not self.refusal):
            logger.warning("%s; trying again", error)
        return min(0.25 * 2.0 ** min(failures, 8), _MAX_BACKOFF_S)

    def _list(self) -> tuple[str, str]:
        for path in self._paths[:-1]:
            try:
                return path, self._replace_from(path)
            except ApiError as error:
                if error.status != NOT_FOUND:
                    raise
        return self._paths[-1], self._replace_from(self._paths[-1])

    def _replace_from(self, path: str) -> str:
        objects: dict[str, WatchedObject] = {}
        for page in self._api.pages(path):
            version: str = page["metadata"]["resourceVersion"]
            objects |= {item["metadata"]["uid"]: kept for item in page["items"] if (kept := self._keep(item))}
        self._objects = objects
        self.changed.set()
        return version

    def _apply(self, event: Json) -> None:
        if event["type"] == "BOOKMARK":
            return
        uid = event["object"]["metadata"]["uid"]
        kept = None if event["type"] == "DELETED" else self._keep(event["object"])
        if kept != self._objects.get(uid):
            if kept:
                self._objects[uid] = kept
            else:
                del self._objects[uid]
            self.changed.set()

    def _keep(self, item: Json) -> WatchedObject | None:
        try:
            kept = self._convert(item)
            # Custom resources can hold any type, and one wrong value would void its whole bucket.
            return msgspec.convert(msgspec.to_builtins(kept), type(kept)) if kept else None
        except _MALFORMED as error:
            logger.warning("%r in %s is left out: %r", item["metadata"].get("name"), self._paths[0], error)
            return None
