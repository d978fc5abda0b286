"""A settings file as a tree. No error quotes a value, since any may be a secret."""

import re
import tomllib
from itertools import count
from pathlib import Path
from typing import Any

from schemas.errors import UserError
from schemas.secret_files import decode_text
from warpvane.settings.values import Place

_MAX_BYTES = 1 << 20
# tomllib's time and memory grow with the square of a dotted key's length, so one of 64 parts is sought first.
_LONG_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}"""
_MAX_QUOTED_CHARS = 500


class SettingsFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        try:
            with path.open("rb") as opened:
                raw = opened.read(_MAX_BYTES + 1)
            if len(raw) > _MAX_BYTES:
                raise ValueError("larger than the limit of 1 MiB for a settings file")
            self._text = decode_text(raw).replace("\r\n", "\n").replace("\r", "\n")
            self.tree = _parse(self._text)
        except (OSError, ValueError) as error:
            raise UserError(f"{path}: {getattr(error, 'strerror', error)}") from None

    def locate(self, place: Place) -> str:
        """The file's name, with the line of a key or of a list's entry."""
        try:
            return f"{self._path}, line {self._line_of(place)}"
        except (LookupError, ValueError, TypeError):
            return str(self._path)

    def _line_of(self, place: Place) -> int:
        """tomllib keeps no positions, so the text is read again with each use of the key numbered."""
        steps, entry = (place[:-1], place[-1] - 1) if isinstance(place[-1], int) else (place, 0)
        key = str(steps[-1])
        use = re.compile(rf"""(?<![\w-]){re.escape(key[:_MAX_QUOTED_CHARS])}(?=["']?\s*[=.\]])""")
        lines = zip(self._text.split("\n"), count(1))
        table: Any = _parse("\n".join(use.sub(rf"\g<0>--{number}", line) for line, number in lines))
        for step in steps[:-1]:
            table = table[step - 1 if isinstance(step, int) else step]
        return [int(name.removeprefix(f"{key}--")) for name in table if name.startswith(f"{key}--")][entry]


def _parse(text: str) -> dict[str, Any]:
    if re.search(_LONG_KEY, text):
        raise ValueError("nested too deeply")
    try:
        # Without a line end, tomllib gives no line for a mistake in the last one.
        return tomllib.loads(text + "\n")
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"not valid TOML: {str(error)[-_MAX_QUOTED_CHARS:]}") from None
    except ValueError:
        raise ValueError("a number has too many digits") from None
