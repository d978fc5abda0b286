"""Writes the parts of the manual that come from the code: settings, views' columns and metrics' series."""

from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from pathlib import Path

from schemas.metrics import METRICS
from sinks.database.view_descriptions import DESCRIPTIONS
from sinks.database.views import COLUMN_TYPES
from warpvane.settings.reference import settings_lines
from warpvane.web.metrics import SERIES

_MANUAL = Path(__file__).parents[1] / "docs"
_MARK = "<!-- `make reference` writes the rest of this page from the code. -->\n"


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _view_lines() -> Iterator[str]:
    for view, types in COLUMN_TYPES.items():
        description = DESCRIPTIONS[view]
        yield from ("", f"## {view}", "", description.about, "")
        yield from ("| Column | Type | Meaning |", "|---|---|---|")
        meanings = {name: (kind, description.of(name)) for name, kind in types.items()}
        for (kind, text), names in groupby(meanings, meanings.__getitem__):
            yield f"| {_quoted(names)} | `{kind}` | {text} |"


def _series_lines() -> Iterator[str]:
    yield from ("", "| Series | Labels | Meaning |", "|---|---|---|")
    for name, (labels, text) in SERIES.items():
        yield f"| `warpvane_{name}` | {_quoted(labels)} | {text.removesuffix('.')} |"


def _gpu_metric_lines() -> Iterator[str]:
    yield from (
        "",
        "| Metric | Type | DCGM, without its prefix | nvidia-smi | AMD's exporter |",
        "|---" * 5 + "|",
    )
    for each in METRICS.values():
        sources = each.dcgm, each.smi or each.smi_dmon or each.smi_xml, each.amd
        names = (_quoted(spellings.split()[:1]) for spellings in sources)
        yield f"| `{each.name}` | {each.type} | {' | '.join(names)} |"


PAGES: dict[Path, Callable[[], Iterator[str]]] = {
    _MANUAL / "settings.md": settings_lines,
    _MANUAL / "sql-views.md": _view_lines,
    _MANUAL / "collectors.md": _gpu_metric_lines,
    _MANUAL / "metrics.md": _series_lines,
}


def render(page: Path) -> str:
    introduction = page.read_text("utf-8").partition(_MARK)[0]
    return introduction + _MARK + "\n".join(PAGES[page]()) + "\n"


if __name__ == "__main__":
    for each in PAGES:
        each.write_text(render(each), "utf-8")
