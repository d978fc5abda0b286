"""What the manual and the published schemas say must be what the code does."""

import re

import pytest
from msgspec.structs import replace

from schemas import json_schema
from schemas.incidents import encode_json
from sinks.ledger.prices import DEFAULT_USD_PER_HOUR
from tests.support.commands import run_json
from tests.support.requirements import ROOT
from tests.support.scenarios import Scenario
from warpvane import reference
from warpvane.names import all_kinds
from warpvane.services.alerting import make_routes
from warpvane.settings.all import Settings, load_settings
from warpvane.settings.layers import defaults

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.name)
def test_the_generated_reference_is_current(page):
    assert page.read_text() == reference.render(page), "run make reference"


def test_the_reference_has_every_setting():
    page = (ROOT / "docs/settings.md").read_text()
    assert len(re.findall(r"(?m)^\| `\w+` \| `", page)) == len(list(defaults(Settings())))


def test_no_other_page_keeps_a_default_that_has_changed():
    current = {".".join(path): encode_json(value).decode() for path, value in defaults(Settings())}
    rows = re.findall(r"(?m)^\| `([\w.]+)` \| `(.*?)` \|", "".join(page.read_text() for page in PAGES))
    assert [key for key, default in rows if current.get(key, default) != default] == []


def test_every_kind_has_a_runbook_that_says_what_it_means_then_what_to_do_then_its_method():
    sections = dict(re.findall(r"(?ms)^## (\w+)$(.*?)(?=^## |\Z)", (ROOT / "docs/detectors.md").read_text()))
    assert sorted(sections) == all_kinds()
    with_settings = {path[1] for path, _ in defaults(Settings()) if path[0] == "detection"}
    for kind, text in sections.items():
        meaning, action, *_ = paragraphs = text.strip().split("\n\n")
        # Someone who has just been woken must reach the remedy on a phone's first screen.
        assert re.fullmatch(r"(?s)[A-Z].*\.", meaning), kind
        assert len(meaning.split()) <= 45, kind
        assert action.startswith("**Do:**"), kind
        assert paragraphs[-1].startswith("**Method:** "), kind
        assert (f"(settings.md#detection{kind})" in text) == (kind in with_settings), kind


def test_the_command_that_the_cost_page_names_lists_every_default_price():
    assert f"H100 costs {DEFAULT_USD_PER_HOUR['H100']} " in (ROOT / "docs/cost.md").read_text()
    listed = {each["model"]: each["per_hour"] for each in run_json("cost", "prices")["rates"]}
    assert listed == {model: float(price) for model, price in DEFAULT_USD_PER_HOUR.items()}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text(errors="replace")
        headings = [
            re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            for heading in re.findall(r"(?m)^#+ (.*)", text)
        ]
        assert not anchor or anchor in headings


@pytest.mark.parametrize("name", json_schema.PUBLISHED)
def test_the_published_schemas_are_current(name):
    assert (json_schema.FOLDER / name).read_bytes() == json_schema.render(json_schema.PUBLISHED[name]), (
        "run make schemas"
    )


def test_the_alerts_pages_example_routes_as_it_says(write):
    (example,) = re.findall(r"(?s)```toml\n(.*?)```", (ROOT / "docs/alerts.md").read_text())
    for name, secret in {
        "slack-token": "xoxb-1",
        "vision-webhook": "http://127.0.0.1:9",
        "pagerduty-key": "0" * 32,
    }.items():
        example = example.replace(f"/run/secrets/{name}", str(write(secret, name)))
    routes = make_routes(load_settings(write(example, "warpvane.toml"), {}, {}).notify)
    (lost,) = [each for each in Scenario(1, 1).xid(0.5, 79).incidents() if each.kind == "xid"]
    sent_to = routes.channels_for(replace(lost, team="vision"))
    assert [each.name for each in sent_to] == ["pager", "platform", "vision"]
