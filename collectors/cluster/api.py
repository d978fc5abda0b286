"""Lists and watches through the Kubernetes client, as plain JSON.

The client's models would be built only to be thrown away, and its watch helper mishandles an expired
resource version in raw mode. So it supplies the credentials and the connection, and we read the stream.
"""

import os
from collections.abc import Iterator
from typing import Any

import msgspec
import urllib3
from kubernetes import client, config

from collectors.settings import KubernetesSettings
from schemas.errors import UserError

Json = dict[str, Any]
UNAUTHORIZED, FORBIDDEN, NOT_FOUND, GONE = 401, 403, 404, 410
_PAGE_ITEMS = 500
_CONNECT_S, _READ_S, _WATCH_S = 10, 60, 240


class ApiError(Exception):
    """`status` is 0 where there was no answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, settings: KubernetesSettings) -> None:
        configuration = client.Configuration()
        try:
            if "KUBERNETES_SERVICE_HOST" in os.environ and not settings.kubeconfig:
                config.load_incluster_config(configuration)
            else:
                config.load_kube_config(
                    settings.kubeconfig or None, settings.context or None, configuration, False
                )
        except Exception as error:
            # The loader raises whatever its YAML and plugin code does, and a YAML error quotes the file.
            cause = str(error) if isinstance(error, config.ConfigException) else type(error).__name__
            raise UserError(f"no usable Kubernetes credentials ({cause}); pass --kubeconfig FILE") from None
        configuration.retries = 0
        configuration.connection_pool_maxsize = 16
        self._host: str = configuration.host
        self._client = client.ApiClient(configuration)

    def get(self, path: str, **query: object) -> Json:
        found: Json = msgspec.json.decode(b"".join(self._stream(path, query, _READ_S)))
        return found

    def pages(self, path: str) -> Iterator[Json]:
        page = self.get(path, limit=_PAGE_ITEMS)
        yield page
        while token := page["metadata"].get("continue"):
            page = self.get(path, limit=_PAGE_ITEMS, **{"continue": token})
            yield page

    def watch(self, path: str, version: str) -> Iterator[Json]:
        query = {
            "watch": "1",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_S,
        }
        partial = b""
        for chunk in self._stream(path, query, _WATCH_S + 30):
            *lines, partial = (partial + chunk).split(b"\n")
            for event in map(msgspec.json.decode, lines):
                # An expired version arrives as an event, inside a stream that began with 200.
                if event["type"] == "ERROR":
                    raise ApiError(
                        event["object"].get("code", 0), event["object"].get("message", "the watch failed")
                    )
                yield event

    def _stream(self, path: str, query: Json, read_s: int) -> Iterator[bytes]:
        request = self._client.param_serialize(
            "GET",
            path,
            query_params=list(query.items()),
            header_params={"Accept": "application/json"},
            auth_settings=["BearerToken"],
        )
        try:
            response = self._client.call_api(*request, _request_timeout=(_CONNECT_S, read_s)).response
            try:
                if response.status != 200:
                    raise ApiError(response.status, f"{path} answers {response.status} {response.reason}")
                yield from response.stream(1 << 16)
            finally:
                response.close()
                response.release_conn()
        except (urllib3.exceptions.HTTPError, client.ApiException, OSError) as error:
            cause = str(getattr(error, "reason", error))[-160:]
            raise ApiError(0, f"{self._host} can't be reached: {cause}") from error
