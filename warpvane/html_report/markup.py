"""The page's elements. It is built as a tree and never from strings, so no name can become markup."""

from collections.abc import Iterable, Sequence
from xml.etree.ElementTree import Element

from schemas.incidents import Severity
from schemas.text import printable

# What is None or empty is left out.
Part = Element | str | None
UNKNOWN = "\N{EN DASH}"
MAX_TEXT_CHARS = 2_000

# They tell the severities apart on paper, and for readers who can't tell the hues apart.
GLYPHS = {Severity.CRITICAL: "◆", Severity.WARNING: "▲", Severity.INFO: "●"}
_SPELLINGS = {"gpu": "GPU", "gpus": "GPUs", "xid": "Xid", "sm": "SM", "oom": "OOM", "pcie": "PCIe"}
_SPELLINGS |= {"nvlink": "NVLink", "dram": "DRAM", "ecc": "ECC", "utilization": "utilisation"}


def _plain(text: str) -> str:
    return printable(text if len(text) <= MAX_TEXT_CHARS else f"{text[:MAX_TEXT_CHARS]}…")


def tag(name: str, *parts: Part, **attributes: object) -> Element:
    """`name` is as in CSS, such as `p.muted`. An underscore in an attribute's name stands for a hyphen."""
    name, *classes = name.split(".")
    element = Element(name, {"class": " ".join(classes)} if classes else {})
    for key, value in attributes.items():
        element.set(key.replace("_", "-"), _plain(str(value)))
    for part in parts:
        if isinstance(part, Element):
            element.append(part)
        elif part and len(element):
            element[-1].tail = (element[-1].tail or "") + _plain(part)
        elif part:
            element.text = (element.text or "") + _plain(part)
    return element


def title(key: str) -> str:
    """As the dashboard spells a kind or a fact."""
    words = " ".join(_SPELLINGS.get(word, word) for word in key.split("_"))
    return words[:1].upper() + words[1:]


def prose(text: str) -> list[Part]:
    """What stands between backticks is a command."""
    if text.count("`") % 2:
        return [text]
    return [tag("code", part) if number % 2 else part for number, part in enumerate(text.split("`"))]


def code(text: str | None) -> Part:
    return text and tag("code", text)


def severity_tag(severity: Severity) -> Element:
    return tag(
        f"span.tag.{severity}", tag("span", GLYPHS[severity], aria_hidden="true"), " ", title(severity)
    )


def section(heading: str, *parts: Part, id: str) -> Element:
    return tag("section", tag("h2", heading), *parts, id=id)


def pairs(look: str, values: dict[str, Part]) -> Element | None:
    known = {name: value for name, value in values.items() if value not in (None, "")}
    rows = [tag("div", tag("dt", name), tag("dd", value)) for name, value in known.items()]
    return tag(f"dl.{look}", *rows) if rows else None


def table(headings: Sequence[str], rows: Iterable[Sequence[Part]], total: Sequence[Part] = ()) -> Element:
    """A heading that starts with > is over figures, and one with * over long text. Empty columns go."""
    rows = list(rows)
    columns = [
        (number, heading.lstrip(">*"), {">": ".number", "*": ".wide"}.get(heading[0], ""))
        for number, heading in enumerate(headings)
        if any(row[number] not in (None, "") for row in rows)
    ]

    def line(row: Sequence[Part]) -> Element:
        # A phone has no room for the headings, so there each cell shows its own.
        return tag("tr", *(tag(f"td{look}", row[n], data_label=name) for n, name, look in columns))

    return tag(
        "table",
        tag("thead", tag("tr", *(tag(f"th{look}", name, scope="col") for _, name, look in columns))),
        tag("tbody", *map(line, rows)),
        tag("tfoot", line(total)) if total else None,
    )


def left_out(count: int, shown: int, where: str = "which `warpvane analyze --json` lists") -> Element | None:
    return tag("p.muted", *prose(f"And {count - shown:,} more, {where}.")) if count > shown else None
