"""Help screens, the command lines in them and in the manual, and what a command loads as it starts."""

import re
import shlex
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support.commands import run
from tests.support.requirements import ROOT
from warpvane.cli.tree import whole_tree

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.fixture(scope="module")
def tree():
    return whole_tree()


def every_command(command, path=()):
    yield path, command
    for name, each in getattr(command, "commands", {}).items():
        yield from every_command(each, (*path, name))


def calls_in(line):
    """The arguments of each `warpvane` in a line of shell."""
    lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
    lexer.whitespace_split = True
    commands = [[]]
    for word in lexer:
        if set(word) <= set("();<>|&"):
            commands.append([])
        elif commands[-1] or not re.fullmatch(r"sudo|\$|[A-Z_]+=.*", word):
            commands[-1].append(word)
    return [words[1:] for words in commands if words and re.fullmatch(r"(.*bin/)?warpvane", words[0])]


def parse(command, arguments):
    """As far as Typer goes before it runs anything. Returns the names of the commands."""
    path = []
    # These act as they are parsed.
    arguments = [each for each in arguments if not re.fullmatch("--help|--version|--.*-completion", each)]
    while arguments or not getattr(command, "commands", None):
        context = command.context_class(command)
        if not getattr(command, "commands", None):
            command.parse_args(context, arguments)
            break
        _, arguments, _ = command.make_parser(context).parse_args(list(own := arguments))
        if len(arguments) < len(own):
            command.parse_args(context, own[: len(own) - len(arguments)])
        if arguments:
            path.append(arguments.pop(0))
            command = command.commands[path[-1]]
    return tuple(path)


def test_every_command_has_examples_that_parse_and_survive_a_narrow_screen(tree, monkeypatch):
    monkeypatch.setenv("COLUMNS", "50")
    for path, command in every_command(tree):
        screen = command.get_help(command.context_class(command)).splitlines()
        assert all(f"  {each.line}" in screen for each in command.examples)
        reached = [parse(tree, call) for each in command.examples for call in calls_in(each.line)]
        assert any(each[: len(path)] == path for each in reached), f"{path} has no example"
        assert all(each.help for each in command.params), f"{path} has a flag with no help"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("cost --mouth 1", "mouth"),
        ("cost --format xml", "focus"),
        ("cost close", "Missing"),
        ("cots", "cots"),
    ],
)
def test_a_wrong_example_would_be_noticed(tree, line, cause):
    with pytest.raises(Exception, match=cause):
        parse(tree, line.split())


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_manuals_command_lines_parse(tree, page):
    for block in re.findall(r"(?s)```(?:sh|bash|console)\n(.*?)```", page.read_text()):
        for line in block.replace("\\\n", "").splitlines():
            for call in calls_in(line) if "warpvane " in line else ():
                try:
                    parse(tree, call)
                except Exception as error:
                    pytest.fail(f"{line}: {error!r}")


def test_no_command_imports_scipy_or_slacks_sdk_as_it_starts():
    check = "import sys, warpvane.web.app, warpvane.cli.tree as tree; tree.whole_tree(); print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", check], text=True).split())
    assert {"warpvane.finance.capacity.level", "detectors.hardware.repeat_offender"} <= loaded
    assert loaded.isdisjoint(("scipy", "slack_sdk"))


def test_the_first_screen_and_the_version_load_no_command():
    check = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import warpvane.__main__"
    shown = subprocess.run(
        [sys.executable, "-c", check, "-h"], capture_output=True, text=True, check=True
    ).stdout
    assert "Check the set-up, and say how to fix each failure." in shown
    assert not {"numpy", "sqlalchemy", "warpvane.settings.all"} & set(shown.split())
    assert run("--version").stdout == f"warpvane {version('warpvane')}\n"
