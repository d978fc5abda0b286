"""Lists and watches through the Kubernetes client, as plain JSON.

The client's models would be built only to be thrown away, and its watch helper mishandles an expired
resource version in raw mode. So it supplies the credentials and the connection, and we read the stream.
"""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, cast

import msgspec
import urllib3
from kubernetes import client, config
from kubernetes.config.incluster_config import InClusterConfigLoader

from collectors.settings import KubernetesSettings
from schemas.errors import UserError
from schemas.text import printable

Json = dict[str, Any]
NO_ANSWER, UNAUTHORIZED, FORBIDDEN, NOT_FOUND, CONFLICT, GONE = 0, 401, 403, 404, 409, 410
_METADATA_ONLY = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1"
_PAGE_ITEMS = 500
# The server gives up on a request after a minute, and its reason says more than our timeout would.
_CONNECT_S, _READ_S, _WATCH_S = 10, 70, 240
_MAX_CAUSE_CHARS = 400


class ApiError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(printable(message[:_MAX_CAUSE_CHARS]))
        self.status = status

    @property
    def is_refusal(self) -> bool:
        """Whether the same request would get the same answer later."""
        return self.status in (400, FORBIDDEN, NOT_FOUND, 422)


class Api:
    def __init__(self, settings: KubernetesSettings, account_dir: Path, read_s: int = _READ_S) -> None:
        self._read_s = read_s
        configuration = client.Configuration()
        in_pod = "KUBERNETES_SERVICE_HOST" in os.environ and not (settings.kubeconfig or settings.context)
        kubeconfig = settings.kubeconfig or os.environ.get("KUBECONFIG") or "~/.kube/config"
        try:
            if in_pod:
                loader = InClusterConfigLoader(str(account_dir / "token"), str(account_dir / "ca.crt"))
                loader.load_and_set(configuration)
            else:
                config.load_kube_config(kubeconfig, settings.context or None, configuration, False)
        except Exception as error:
            raise UserError(
                f"no usable Kubernetes credentials in {account_dir if in_pod else kubeconfig}"
                f" ({_why_unusable(error)}); see --kubeconfig and --context"
            ) from None
        configuration.retries = 0
        configuration.connection_pool_maxsize = 16
        self._host: str = configuration.host
        self._client = client.ApiClient(configuration)

    def metadata(self, path: str) -> Json:
        """An owner's spec holds commands and environments, so it is not even fetched."""
        found: Json = self._get(path, {}, _METADATA_ONLY)["metadata"]
        return found

    def whole(self, path: str) -> Json:
        return self._get(path, {})

    def send(self, method: str, path: str, body: Json | None = None) -> Json:
        """A PATCH is a merge patch. The collectors have no rights to change anything."""
        with self._open(path, {}, self._read_s, method=method, body=body) as chunks:
            return msgspec.json.decode(b"".join(chunks), type=Json)

    @contextmanager
    def stream(self, path: str, query: Json) -> Iterator[Iterator[bytes]]:
        """For what isn't JSON, such as a log."""
        with self._open(path, query, self._read_s, "*/*") as chunks:
            yield chunks

    def pages(self, path: str, fields: str = "") -> Iterator[Json]:
        query = {"limit": _PAGE_ITEMS, "fieldSelector": fields}
        page = self._get(path, query)
        yield page
        while token := page["metadata"].get("continue"):
            page = self._get(path, query | {"continue": token})
            yield page

    @contextmanager
    def watch(self, path: str, version: str, fields: str = "") -> Iterator[Iterator[Json]]:
        """Entered once the server has accepted the watch."""
        query = {
            "watch": "1",
            "fieldSelector": fields,
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": _WATCH_S,
        }
        with self._open(path, query, _WATCH_S + 30) as chunks:
            yield _events(chunks)

    def _get(self, path: str, query: Json, accept: str = "application/json") -> Json:
        with self._open(path, query, self._read_s, accept) as chunks:
            found = msgspec.json.decode(b"".join(chunks), type=Json)
        if "metadata" not in found:
            raise ApiError(NO_ANSWER, f"{self._host} doesn't answer as an API server does")
        return found

    @contextmanager
    def _open(
        self,
        path: str,
        query: Json,
        read_s: int,
        accept: str = "application/json",
        method: str = "GET",
        body: Json | None = None,
    ) -> Iterator[Iterator[bytes]]:
        try:
            response = self._request(method, path, query, read_s, accept, body)
            try:
                if response.status not in (200, 201, 202):
                    raise ApiError(response.status, _why_refused(path, response))
                yield response.stream(1 << 16)
            finally:
                response.close()
                response.release_conn()
        except msgspec.DecodeError as error:
            raise ApiError(NO_ANSWER, f"{self._host} doesn't answer as an API server does") from error
        except (urllib3.exceptions.HTTPError, client.ApiException, config.ConfigException, OSError) as error:
            cause = str(getattr(error, "reason", error))[-200:]
            raise ApiError(NO_ANSWER, f"{self._host} can't be reached: {cause}") from error

    def _request(
        self, method: str, path: str, query: Json, read_s: int, accept: str, body: Json | None
    ) -> urllib3.HTTPResponse:
        # This also renews a token that is about to expire.
        method, url, headers, _, _ = self._client.param_serialize(
            method, path, None, list(query.items()), {"Accept": accept}, auth_settings=["BearerToken"]
        )
        # A token file often ends in a line break, and http.client's complaint would quote the token.
        headers = {name: " ".join(value.split()) for name, value in headers.items()}
        if body is not None:
            headers["Content-Type"] = f"application/{'merge-patch+' * (method == 'PATCH')}json"
        sent = self._client.call_api(method, url, headers, body, _request_timeout=(_CONNECT_S, read_s))
        return cast(urllib3.HTTPResponse, sent.response)


def _events(chunks: Iterable[bytes]) -> Iterator[Json]:
    partial = b""
    for chunk in chunks:
        *lines, partial = (partial + chunk).split(b"\n")
        for event in map(msgspec.json.decode, lines):
            # An expired version arrives as an event, inside a stream that began with 200.
            if event["type"] == "ERROR":
                raise ApiError(event["object"].get("code", 500), event["object"].get("message", "no reason"))
            yield event


def _why_refused(path: str, response: urllib3.HTTPResponse) -> str:
    """The server's own message names the account, the verb and the resource."""
    message = response.reason
    with suppress(msgspec.DecodeError, KeyError):
        message = msgspec.json.decode(response.read(1 << 16), type=Json)["message"]
    return f"{path} answers {response.status}: {message}"


def _why_unusable(error: Exception) -> str:
    """The loader raises whatever its YAML and plugin code does, and a YAML error quotes the file."""
    if isinstance(error, config.ConfigException):
        return str(error).rstrip(".")
    return str(error.strerror) if isinstance(error, OSError) else "it is not a kubeconfig"
