"""A channel's secret, from the settings or from a file that may be rewritten while we run."""

import contextlib
import re
from collections.abc import Callable

from schemas.errors import UserError
from schemas.secret_files import read_secret
from sinks.settings import ChannelSettings


def check_token(name: str, token: str) -> None:
    if not re.fullmatch(r"[!-~]+", token):
        raise ValueError(f"{name} must be one word of ASCII")


def check_app_token(name: str, token: str) -> None:
    check_token(name, token)
    if not token.startswith("xapp-"):
        raise ValueError(f"{name} must be an app-level token, which begins with xapp-")


class Secret:
    def __init__(
        self, settings: ChannelSettings, key: str, check: Callable[[str, str], object] = check_token
    ) -> None:
        self._path: str = getattr(settings, f"{key}_file")
        self._name = f"channel {settings.name}'s {key}" + "_file" * bool(self._path)
        self._check = check
        self._value: str = getattr(settings, key)
        self._value = self._read()

    def _read(self) -> str:
        value = (read_secret(self._name, self._path) if self._path else self._value).strip()
        try:
            if value or self._path:
                self._check(self._name, value or " ")
        except ValueError as error:
            raise UserError(str(error)) from None
        return value

    def get(self) -> str:
        """Empty if none is set. A file in mid-rotation leaves the last good value."""
        if self._path:
            with contextlib.suppress(UserError):
                self._value = self._read()
        return self._value
