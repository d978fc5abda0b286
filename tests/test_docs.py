"""What the manual and the published schemas say must be what the code does."""

import re

import pytest

from schemas import json_schema
from schemas.incidents import encode_json
from sinks.prices import DEFAULT_USD_PER_HOUR
from tests.support.needs import ROOT
from warpvane.settings import defaults

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_settings_page_has_every_key_and_its_default():
    listed = re.findall(r"(?m)^\| `([\w.]+)` \| `(.*?)` \|", (ROOT / "docs/settings.md").read_text())
    assert listed == [(".".join(path), encode_json(value).decode()) for path, value in defaults()]


def test_the_cost_page_has_every_default_price():
    listed = re.findall(r"\| ([A-Z]\w+(?: \d+GB)?) \| ([\d.]+) (?=\|)", (ROOT / "docs/cost.md").read_text())
    assert dict(listed) == DEFAULT_USD_PER_HOUR


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [heading.lower().replace(" ", "-") for heading in re.findall(r"(?m)^#+ (.*)", text)]
        assert not anchor or anchor in headings


@pytest.mark.parametrize("name", json_schema.PUBLISHED)
def test_the_published_schemas_are_current(name):
    assert (json_schema.FOLDER / name).read_bytes() == json_schema.render(json_schema.PUBLISHED[name]), (
        "run make schemas"
    )
