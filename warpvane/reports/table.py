"""A table for a terminal. Rich's own takes half a millisecond a row, and a ledger has thousands."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest

from rich.cells import cell_len
from rich.console import Console
from rich.segment import Segment, Segments
from rich.style import Style
from rich.text import Text

from schemas.text import printable

_LEAST_NAME_CHARS, _GAP = 10, "  "
_BOLD = Style(bold=True)


def print_table(
    console: Console, headings: Sequence[str], rows: Iterable[Sequence[str]], total: Sequence[str] = ()
) -> None:
    """A heading that starts with > is over figures. Those are never cut, however narrow the terminal."""
    body = [[printable(cell) for cell in row] for row in rows]
    is_figure = [heading.startswith(">") for heading in headings]
    widths = _narrowed(_widths(headings, [*body, total]), is_figure, console.width)

    def lines(row: Sequence[str]) -> Iterator[str]:
        cells = (
            _folded(console, cell, width, to_right)
            for cell, width, to_right in zip((*row, *[""] * len(widths)), widths, is_figure, strict=False)
        )
        for line in zip_longest(*cells):
            yield _GAP.join(part or " " * width for part, width in zip(line, widths, strict=True))

    segments = [
        *(Segment(line, _BOLD) for line in lines([heading.lstrip(">") for heading in headings])),
        Segment("─" * _span(widths)),
        *(Segment(line) for row in body for line in lines(row)),
        *(Segment(line, _BOLD) for line in (lines(total) if total else ())),
    ]
    console.print(Segments(segments, new_lines=True), crop=False)


def unwrapped_width(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> int:
    return _span(_widths(headings, rows))


def _span(widths: Sequence[int]) -> int:
    return sum(widths) + len(_GAP) * (len(widths) - 1)


def _widths(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> list[int]:
    by_column = zip_longest([each.lstrip(">") for each in headings], *rows, fillvalue="")
    return [max(map(cell_len, column)) for column in by_column]


def _narrowed(widths: list[int], is_figure: Sequence[bool], room: int) -> list[int]:
    """The widest column of names gives way first."""
    names = [column for column, each in enumerate(is_figure) if not each]
    for _ in range(_span(widths) - room if names else 0):
        if widths[widest := max(names, key=widths.__getitem__)] <= _LEAST_NAME_CHARS:
            break
        widths[widest] -= 1
    return widths


def _folded(console: Console, cell: str, width: int, to_right: bool) -> list[str]:
    """Its lines, each as wide as the column."""
    if (spare := width - cell_len(cell)) >= 0:
        return [" " * spare + cell if to_right else cell + " " * spare]
    return [line.plain for line in Text(cell).wrap(console, width, justify="left", overflow="fold")]
