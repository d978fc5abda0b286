"""The manual as web pages, for the runbooks that alerts link to. It says nothing of the fleet."""

import re
from collections import deque
from collections.abc import Iterable
from functools import cache
from html import escape
from itertools import pairwise

from fastapi import Response
from fastapi.responses import FileResponse, HTMLResponse
from markdown_it import MarkdownIt
from markdown_it.token import Token

from warpvane.links import MANUAL

_MARKDOWN = MarkdownIt("commonmark", {"html": False}).enable("table")
_FRAME = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title} · Warpvane</title>
<link rel="icon" href="/static/icon.svg">
<link rel="stylesheet" href="/static/css/theme.css">
<link rel="stylesheet" href="/static/css/manual.css">
<script src="/static/js/theme.js"></script>
</head>
<body>
<nav aria-label="Pages">
<a href="/">Dashboard</a> <a href="/docs/detectors">Runbooks</a> <a href="/docs">Manual</a>
</nav>
<main>{body}</main>
</body>
</html>
"""


def contents() -> Response:
    return HTMLResponse(_html(f"# Manual\n\n{_list_of_pages()}"))


def page(name: str) -> Response:
    # Looking the name up, and never joining it to a path, keeps a request inside the folder.
    files = {each.name: each for each in MANUAL.iterdir()}
    if source := files.get(f"{name.removesuffix('/').removesuffix('.md')}.md"):
        return HTMLResponse(_html(source.read_text("utf-8")))
    if name in files:
        return FileResponse(files[name])
    return HTMLResponse(_html(f"# There is no such page\n\n{_list_of_pages()}"), 404) if name else contents()


def _list_of_pages() -> str:
    titles = {each.stem: _title(each.read_text("utf-8")) for each in MANUAL.glob("*.md")}
    return "\n".join(f"- [{titles[name]}]({name}.md)" for name in sorted(titles))


def _title(markdown: str) -> str:
    return markdown.partition("\n")[0].removeprefix("# ")


@cache
def _html(markdown: str) -> str:
    tokens = _MARKDOWN.parse(re.sub(r"(?m)^<!--.*-->$", "", markdown))
    for token, inside in pairwise(tokens):
        if token.type == "heading_open":
            # As GitHub does, so that the same links work in the repository.
            token.attrSet("id", re.sub(r"[^\w -]", "", inside.content.lower()).replace(" ", "-"))
        _relink(token.children or ())
    _label_cells(tokens)
    body = _MARKDOWN.renderer.render(tokens, _MARKDOWN.options, {})
    return _FRAME.format(title=escape(_title(markdown)), body=body)


def _label_cells(tokens: list[Token]) -> None:
    """Gives each cell of a table its column's heading, for a screen too narrow for columns."""
    headings: deque[str] = deque()
    for token, inside in pairwise(tokens):
        if token.type == "table_open":
            headings.clear()
        elif token.type == "th_open":
            headings.append("".join(each.content for each in inside.children or ()))
        elif token.type == "td_open":
            token.attrSet("data-label", headings[0])
            headings.rotate(-1)


def _relink(tokens: Iterable[Token]) -> None:
    for token in tokens:
        attribute = "src" if token.type == "image" else "href"
        target = str(token.attrs.get(attribute, ""))
        if target.startswith("../"):
            # The rest of the repository isn't served, so its files are named instead of linked.
            token.attrs = {"title": f"{target.removeprefix('../')} in Warpvane's source"}
        elif target and not target.startswith(("#", "http://", "https://")):
            token.attrSet(attribute, "/docs/" + re.sub(r"\.md(?=#|$)", "", target))
