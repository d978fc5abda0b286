"""Help screens that end in examples, which are never wrapped, so that they can be pasted.

In a command's docstring each example is a line of its own: `Example: warpvane status  # What it is for`.
The comment may be left out.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from typer.core import TyperCommand, TyperGroup

_EXAMPLE = re.compile(r"(?m)^Example: (.+?)(?:  # (.+))?$")
# Typer shows Python's types and inequalities.
_IN_WORDS = {
    r"<(int|float)( range)?>": "N",
    r"<(list\[str\]|str)>": "TEXT",
    r"([\d.]+)<=x<=([\d.]+)": r"\1 to \2",
    r"x>=([\d.]+)": r"at least \1",
}


class Example(NamedTuple):
    line: str
    purpose: str


def _in_words(text: str) -> str:
    for pattern, words in _IN_WORDS.items():
        text = re.sub(pattern, words, text)
    return text


class WithExamples:
    help: str | None
    params: list[Any]
    get_params: Callable[[Any], list[Any]]

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        text = inspect.cleandoc(self.help or "")
        self.examples = [Example(*found) for found in _EXAMPLE.findall(text)]
        self.help = _EXAMPLE.sub("", text).strip()

    def _arguments(self) -> list[tuple[str, str]]:
        found = (each for each in self.params if each.param_type_name == "argument")
        return [(each.metavar or each.name.upper(), each.help or "") for each in found]

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", *(name for name, _ in self._arguments())]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        options = (each for each in self.get_params(ctx) if each.param_type_name == "option")
        records = filter(None, (each.get_help_record(ctx) for each in options))
        in_words = [(_in_words(flag), _in_words(text)) for flag, text in records]
        for heading, rows in (("Arguments", self._arguments()), ("Options", in_words)):
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows, col_max=22)

    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Examples" if len(self.examples) > 1 else "Example"):
            for number, (line, purpose) in enumerate(self.examples):
                # On a line of its own, since zsh takes a pasted comment for arguments.
                comment = "\n" * bool(number) + f"  # {purpose}\n" if purpose else ""
                formatter.write(f"{comment}  {line}\n")


class Command(WithExamples, TyperCommand):
    pass


class Group(WithExamples, TyperGroup):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        # Left to Typer, a summary is cut off at the edge of the screen.
        for command in self.commands.values():
            command.short_help = " ".join((command.help or "").partition("\n\n")[0].split())

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return ["[OPTIONS]", "[COMMAND ...]" if self.invoke_without_command else "COMMAND ..."]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        super().format_options(ctx, formatter)
        self.format_commands(ctx, formatter)
