"""Prometheus's HTTP API. No error repeats the URL, which may hold a password."""

import base64
import ssl
import time
from collections.abc import Generator
from typing import Generic, Self, TypeVar

import httpx
import msgspec
from msgspec import Struct

from collectors.settings import PrometheusSettings
from schemas.errors import UserError
from schemas.secret_files import read_secret
from schemas.text import check_http_url, one_line

MAX_ANSWER_BYTES = 64 << 20
# Longer than Prometheus's own two minutes, so that we receive its error and not our timeout.
_TIMEOUT_S, _CONNECT_TIMEOUT_S = 150, 10
_RETRY_WAITS_S = (1, 4, 15)
_BUSY = (429, 502, 503)
# How Prometheus, Thanos, Mimir and VictoriaMetrics refuse a query for its size.
_TOO_MUCH = ("too many", "exceed", "timed out", "timeout", "limit")
# Thanos and VictoriaMetrics otherwise answer with what they have, and the latter hides its last 30 s.
_WHOLE_AND_FRESH = {"partial_response": "false", "deny_partial_response": "1", "nocache": "1"}
_Data = TypeVar("_Data")


class TooMuchError(UserError):
    """The query is too large. A shorter period may succeed."""


class PartialAnswerError(UserError):
    """Series may be missing, and their nodes would seem to have gone."""


class Result(Struct, gc=False):
    metric: dict[str, str] = {}
    # Pairs of seconds and values, decoded one series at a time, since as objects they are ten times the size.
    values: msgspec.Raw = msgspec.Raw(b"[]")
    # An instant query's one pair.
    value: tuple[float, str] | None = None


class _Results(Struct):
    result: list[Result] | None = None


class _Answer(Struct, Generic[_Data]):
    status: str
    data: _Data | None = None
    error: str = ""
    warnings: list[str] | None = None
    is_partial: bool = msgspec.field(default=False, name="isPartial")


class _Login(httpx.Auth):
    """Reads its file for each request, since tokens are rotated."""

    def __init__(self, settings: PrometheusSettings, url: httpx.URL) -> None:
        self._settings, self._url_password = settings, url.password
        self._user = settings.user or url.username
        if (settings.password_file or url.password) and not self._user:
            raise UserError("--password-file needs --user")
        if settings.token_file and self._user:
            raise UserError("pass --token-file or a user's name and password, not both")
        self.is_given = bool(self._header())

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        request.headers["authorization"] = self._header()
        yield request

    def _header(self) -> str:
        token_file, password_file = self._settings.token_file, self._settings.password_file
        if token_file:
            return _header_text(f"Bearer {read_secret('--token-file', token_file)}")
        password = read_secret("--password-file", password_file) if password_file else self._url_password
        return self._user and f"Basic {base64.b64encode(f'{self._user}:{password}'.encode()).decode()}"


class PrometheusApi:
    def __init__(self, settings: PrometheusSettings, accepts_partial: bool = False) -> None:
        """With `accepts_partial`, an answer's warnings are kept in `warnings`, and are no error."""
        address = settings.url if "://" in settings.url else f"http://{settings.url}"
        try:
            check_http_url("--prometheus", address)
            url = httpx.URL(address)
        except (ValueError, httpx.InvalidURL):
            raise UserError("--prometheus must be an http:// or https:// URL") from None
        self.name = f"Prometheus at {url.netloc.decode()}"
        self.warnings: dict[str, None] = {}
        self._accepts_partial = accepts_partial
        login = _Login(settings, url)
        self._has_credentials = login.is_given
        self._has_answered = False
        # People paste the address of the page that they have open.
        path = url.path.rstrip("/").partition("/api/v1")[0].removesuffix("/graph").removesuffix("/query")
        self._client = httpx.Client(
            base_url=httpx.URL(scheme=url.scheme, host=url.host, port=url.port, path=f"{path}/api/v1/"),
            auth=login if login.is_given else None,
            headers={"x-scope-orgid": _header_text(settings.tenant)} if settings.tenant else {},
            params={} if accepts_partial else _WHOLE_AND_FRESH,
            timeout=httpx.Timeout(_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S),
            verify=_authorities(settings.ca_file),
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._client.close()

    def check(self) -> None:
        """Raises unless the server answers queries."""
        self._get("query", _Results, query="vector(1)")

    def metric_names(self, start_ms: int, end_ms: int) -> list[str]:
        return self._get("label/__name__/values", list[str], start=start_ms / 1000, end=end_ms / 1000) or []

    def query(self, query: str, at_ms: int) -> list[Result]:
        results = self._get("query", _Results, query=query, time=at_ms / 1000)
        return (results and results.result) or []

    def query_range(self, query: str, first_ms: int, last_ms: int, step_ms: int) -> list[Result]:
        period = {"start": first_ms / 1000, "end": last_ms / 1000, "step": step_ms / 1000}
        results = self._get("query_range", _Results, query=query, **period)
        return (results and results.result) or []

    def _get(self, path: str, shape: type[_Data], **parameters: str | float) -> _Data | None:
        status, body = self._fetch(path, parameters)
        try:
            answer = msgspec.json.decode(body, type=_Answer[shape])  # type: ignore[valid-type]
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            answer = None
        if answer and answer.status == "success" and status == 200:
            self._has_answered = True
            warnings = [one_line(each)[:300] for each in answer.warnings or ()]
            if (warnings or answer.is_partial) and not self._accepts_partial:
                raise PartialAnswerError(": ".join([f"{self.name} gives partial answers", *warnings[:1]]))
            self.warnings |= dict.fromkeys(warnings)
            return answer.data
        raise self._refusal(status, one_line(answer.error)[:300] if answer else "")

    def _fetch(self, path: str, parameters: dict[str, str | float]) -> tuple[int, bytes]:
        # An hour of reading is worth a few tries. A wrong address should be reported at once.
        for wait_s in (*(_RETRY_WAITS_S if self._has_answered else ()), None):
            try:
                status, body = self._fetch_once(path, parameters)
                if status not in _BUSY or wait_s is None or b'"timeout"' in body[:200]:
                    return status, body
            except httpx.ReadTimeout:
                raise TooMuchError(f"{self.name} gave no answer in {_TIMEOUT_S} s") from None
            except httpx.HTTPError as error:
                if wait_s is None:
                    raise UserError(f"can't reach {self.name}: {_cause(error)}") from None
            time.sleep(wait_s)
        raise AssertionError

    def _fetch_once(self, path: str, parameters: dict[str, str | float]) -> tuple[int, bytes]:
        body = bytearray()
        with self._client.stream("GET", path, params=parameters) as response:
            for chunk in response.iter_bytes():
                body += chunk
                if len(body) > MAX_ANSWER_BYTES:
                    raise TooMuchError(f"{self.name} sent over the limit of {MAX_ANSWER_BYTES >> 20} MiB")
        return response.status_code, bytes(body)

    def _refusal(self, status: int, cause: str) -> UserError:
        if status in (401, 403):
            advice = (
                "check the credentials, and --tenant if it has tenants"
                if self._has_credentials
                else "pass --token-file FILE, or --user NAME and --password-file FILE"
            )
            return UserError(f"{self.name} refuses us (HTTP {status}); {advice}")
        if status in (413, 504) or any(words in cause.lower() for words in _TOO_MUCH):
            return TooMuchError(f"{self.name} says: {cause or f'HTTP {status}'}")
        if cause:
            return UserError(f"{self.name} says: {cause}")
        if status >= 429:
            return UserError(f"{self.name} answers HTTP {status}")
        what = "a redirect, perhaps to a sign-in page" if 300 <= status < 400 else f"HTTP {status}"
        return UserError(
            f"{self.name} doesn't answer as Prometheus's API does ({what}); "
            "the URL should be all that comes before /api/v1"
        )


def _header_text(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise UserError("--token-file and --tenant must each hold one line of ASCII text")
    return text.strip()


def _authorities(ca_file: str) -> ssl.SSLContext | bool:
    try:
        return ssl.create_default_context(cafile=ca_file) if ca_file else True
    except OSError as error:
        raise UserError(f"--ca-file can't be used: {error.strerror}") from None


def _cause(error: httpx.HTTPError) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its certificate is not trusted, or is for another name; pass --ca-file FILE"
    if isinstance(error, httpx.ConnectError):
        return one_line(str(error))[:200]
    return "no connection in time" if isinstance(error, httpx.TimeoutException) else type(error).__name__
