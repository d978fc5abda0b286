"""A settings file as a tree. No error quotes a value, since any may be a secret."""

import re
import tomllib
from itertools import count
from pathlib import Path
from typing import Any

from schemas.errors import UserError
from schemas.secret_files import decode_text
from warpvane.configuration.values import Place

_MAX_BYTES = 1 << 20
# tomllib's time and memory grow with the square of a dotted key's length, so one of 64 parts is sought first.
_LONG_KEY = r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){64}"""
_ENDS = r"\s*([,}\]#]|$)"
# What the line that tomllib stopped at looks like, and the likely fix. The first that fits is given.
_SLIPS = (
    ("[=\\[]\\s*[\u2018\u2019\u201c-\u201e]|^[\u201c\u201e]", 'use straight quotes ("), not curly ones'),
    ("[\u00a0\u200b\ufeff]", "it has an invisible character, such as a no-break space; type it again"),
    (r"^\s*(;|//)", "a comment starts with #"),
    (r"^```", "remove the Markdown fence"),
    (r"""^\s*(---|\{|- |"?[\w.-]+"?\s*:)""", "this looks like YAML or JSON, and TOML has key = value"),
    (r"^[^=]*\w[,;\t][^=]*$", "a table from a spreadsheet must be written as key = value"),
    (r"^\s*[\w-]+( +[\w-]+)+\s*=", 'a name with spaces needs quotes, as in "RTX 4090" = 0.35'),
    (r"=\s*(#|$)", 'the value is missing; empty text is ""'),
    (r'=\s*"[^"]*\\', "text with backslashes needs 'single quotes'"),
    (rf"=\s*(True|False|TRUE|FALSE|yes|no){_ENDS}", "write true or false, in lower case"),
    (r"=\s*(\d[\d.]*,\d|\.\d)", "a number has a decimal point and no commas, as in 0.5 or 1250.50"),
    (r"=\s*[\d.]*\s?[$€£¥]", "leave out the currency sign"),
    (r"=\s*\d{4}-\d\d-\d\d[T ]\d", "a time needs its seconds, as in 2026-04-22T14:35:00"),
    (rf"=\s*\d{{1,4}}([-/.])\d\d?\1\d{{1,4}}{_ENDS}", "write a real date, as in 2026-04-22"),
    (rf"=\s*\d[\d.]*\s*(%|[A-Za-z]{{1,7}}){_ENDS}", "a number takes no unit, and text needs quotes"),
    (r"""^[^="']*=[\s\[]*(?!true|false)[^\s"'\[{][^"']*$""", "text needs quotes"),
)
_MAX_HINTED_CHARS = 500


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
        use = re.compile(rf"""(?<![\w-]){re.escape(key[:_MAX_HINTED_CHARS])}(?=["']?\s*[=.\]])""")
        lines = zip(self._text.split("\n"), count(1))
        table: Any = _parse("\n".join(use.sub(rf"\g<0>--{number}", line) for line, number in lines))
        for step in steps[:-1]:
            table = table[step - 1 if isinstance(step, int) else step]
        return [int(name.removeprefix(f"{key}--")) for name in table if name.startswith(f"{key}--")][entry]


def _parse(text: str) -> dict[str, Any]:
    if re.search(_LONG_KEY, text):
        raise ValueError("nested too deeply")
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ValueError("nested too deeply") from None
    except tomllib.TOMLDecodeError as error:
        problem = str(error)[-_MAX_HINTED_CHARS:]
        raise ValueError(f"not valid TOML: {problem}{_hint(text, problem)}") from None
    except ValueError:
        raise ValueError("a number has too many digits") from None


def _hint(text: str, problem: str) -> str:
    if re.match("Cannot (overwrite|declare|mutate|redefine)|Duplicate", problem):
        return "; give a key or a [table] once, and start each entry of a list with [[two brackets]]"
    number = re.search(r"at line (\d+), column \d+\)$", problem)
    line = text.split("\n")[int(number[1]) - 1] if number else text.rstrip().rpartition("\n")[2]
    return next((f"; {fix}" for slip, fix in _SLIPS if re.search(slip, line[:_MAX_HINTED_CHARS])), "")
