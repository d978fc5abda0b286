"""What holds for every value in every template."""

import subprocess
import sys

import pytest
from jinja2 import UndefinedError

from tests.support.scenarios import Scenario
from warpvane.reports.html.rendering import MAX_TEXT_CHARS, TEMPLATES


@pytest.mark.parametrize(
    "source",
    ["{{ name }}", "{% from 'parts.html' import prose %}{{ prose(name) }}"],
    ids=["directly", "through a macro"],
)
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ('"><b>&amp;{{ 1 }}', "&#34;&gt;&lt;b&gt;&amp;amp;{{ 1 }}"),
        ("a\x1b\n\u202e\ud800b", "a\ufffd\ufffd\ufffd\ufffdb"),
        ("<" * (MAX_TEXT_CHARS + 1), "&lt;" * MAX_TEXT_CHARS + "…"),
    ],
    ids=["markup", "controls", "long"],
)
def test_a_value_is_escaped_cleaned_and_cut_once(source, name, shown):
    assert TEMPLATES.from_string(source).render(name=name) == shown


def test_a_misspelt_name_in_a_template_is_an_error():
    with pytest.raises(UndefinedError):
        TEMPLATES.from_string("{{ nmae }}").render(name="a")


def test_a_templates_indents_are_dropped_and_its_spaces_kept():
    source = "<td>\n  {% if name %}\n    <b>{{ name }}</b> is\n  {% endif %}\n</td>"
    assert TEMPLATES.from_string(source).render(name="a  b") == "<td><b>a  b</b> is</td>"


def test_only_the_html_report_loads_jinja(write):
    code = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); import warpvane.__main__"
    command = [sys.executable, "-c", code, "analyze", write(Scenario(3).csv())]
    for flags, is_loaded in (([], False), (["--html", write("", "report.html")], True)):
        done = subprocess.run([*command, *flags], capture_output=True, text=True, check=True)
        assert ("jinja2" in done.stdout.split()) == is_loaded
