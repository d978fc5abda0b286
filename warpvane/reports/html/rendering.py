"""Fills in the templates. Each value is cut, cleaned and escaped, so no name can become markup."""

import base64
import hashlib
import re
from collections.abc import Iterator
from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from jinja2.ext import Extension
from jinja2.lexer import TOKEN_DATA, Token, TokenStream
from markupsafe import Markup

from schemas.text import counted, listed, printable
from sinks.ledger.prices import money
from warpvane.reports.html.wording import anchor, hours, in_words
from warpvane.reports.terminal import is_dated, moment, why_quiet

MAX_TEXT_CHARS = 2_000


class _JoinLines(Extension):
    """Drops a template's line breaks and indents, which a browser would show as spaces.

    So a tag or a sentence must stay on one line of its template.
    """

    def filter_stream(self, stream: TokenStream) -> Iterator[Token]:
        for token in stream:
            yield (
                token._replace(value=re.sub(r"\n\s*", "", token.value)) if token.type == TOKEN_DATA else token
            )


def _plain(value: object) -> str:
    """What a macro returns is markup, and its values have been through here already."""
    if isinstance(value, Markup):
        return value
    text = "" if value is None else str(value)
    return printable(text if len(text) <= MAX_TEXT_CHARS else f"{text[:MAX_TEXT_CHARS]}…")


TEMPLATES = Environment(
    loader=PackageLoader("warpvane.reports.html"),
    autoescape=True,
    undefined=StrictUndefined,
    finalize=_plain,
    extensions=[_JoinLines],
)
TEMPLATES.filters |= {
    each.__name__: each for each in (anchor, counted, hours, in_words, listed, moment, money, why_quiet)
}
TEMPLATES.filters["thousands"] = "{:,}".format
TEMPLATES.tests["dated"] = is_dated


def page_frame() -> dict[str, str]:
    """What head.html and a page's footer need."""
    style = _style()
    style_sha256 = base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()
    return {"style": style, "style_sha256": style_sha256, "version": version("warpvane")}


def _style() -> str:
    """On one line, so that its hash still holds after mail or git has changed the line endings."""
    sheets = ("web/static/css/theme.css", "reports/html/report.css")
    css = "".join(files("warpvane").joinpath(each).read_text("utf-8") for each in sheets)
    return " ".join(re.sub(r"(?s)/\*.*?\*/", "", css).split())
