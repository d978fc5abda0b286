"""Tab completion, and its cache."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import run
from tests.support.requirements import ROOT
from warpvane.cli.tree import whole_tree


@pytest.fixture(scope="module")
def tree():
    return whole_tree()


@pytest.fixture
def tab(monkeypatch, tmp_path, tree):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("warpvane.cli.tree.whole_tree", lambda: tree)

    def tab(line, shell="bash", action="get-args"):
        words = [piece for word in line.split(" ") for piece in re.findall("[=:]|[^=:]+", word) or [""]]
        with monkeypatch.context() as patch:
            patch.setenv("_WARPVANE_COMPLETE", f"complete_{shell}")
            patch.setenv("COMP_WORDS", "\n".join(["warpvane", *words]))
            patch.setenv("COMP_CWORD", str(len(words)))
            patch.setenv("_TYPER_COMPLETE_ARGS", f"warpvane {line}")
            patch.setenv("_TYPER_COMPLETE_FISH_ACTION", action)
            return run()

    return tab


def test_tab_offers_commands_flags_and_choices_and_else_leaves_it_to_file_names(tab):
    for line, offers in {
        "coll": "collect collect-cluster",
        "collect --k": "--kafka --kernel-log",
        "collect --kafka kafka:9092 --k": "--kernel-log",
        "collect --output ": "",
        "analyze gp": "",
        "cost --cluster close p": "pools prices",
        "cost close --f": "--force",
        "cost --format=f": "focus",
        "cost --by team --by p": "pool project",
        "incidents --kind thr": "throttling",
        "doctor kafka ku": "kubelet kubernetes",
        "doctor --for co": "collect collect-cluster",
    }.items():
        assert tab(line).stdout.split() == offers.split(), line
    assert tab("cost --format=f", "fish").stdout == "--format=focus\t\n"
    assert [tab(line, "fish", "is-args").returncode for line in ("doc", "analyze ")] == [0, 1]
    assert tab("analyze ", "zsh").stdout == "_files\n"


def test_bash_completes_from_the_cache_which_is_made_anew_when_it_is_damaged(tab, tmp_path):
    tab("")
    (cache,) = tmp_path.glob("cache/warpvane/*")
    cache.write_text("[1, 2")
    assert tab("dem").stdout == "demo\n"
    script = """
        eval "$(_WARPVANE_COMPLETE=source_bash warpvane)"
        export PYTHONPROFILEIMPORTTIME=1
        COMP_WORDS=(warpvane cost --format = c) COMP_CWORD=4
        _warpvane_completion warpvane && echo "${COMPREPLY[@]}"
    """
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    done = subprocess.run(
        ["bash", "-c", script], capture_output=True, text=True, env=os.environ | {"PATH": path}
    )
    assert done.stdout == "csv\n"
    assert "warpvane.cli.completion" in done.stderr
    assert "typer" not in done.stderr


@pytest.mark.parametrize("changed", ["cost.py", "shared/options.py"])
def test_the_cache_is_made_anew_only_when_a_commands_file_changes(changed, tab, tree, tmp_path, monkeypatch):
    package = shutil.copytree(ROOT / "warpvane" / "cli", tmp_path / "cli")
    monkeypatch.setattr("warpvane.cli.completion.__file__", str(package / "completion.py"))
    assert tab("de").stdout == "demo\n"
    monkeypatch.setitem(tree.commands, "deploy", tree.commands["demo"])
    assert tab("de").stdout == "demo\n"
    os.utime(package / changed, (0, 0))
    assert tab("de").stdout == "demo\ndeploy\n"
