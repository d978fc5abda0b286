"""The manual under /docs, and the links that lead to it."""

import re
from functools import cache
from pathlib import Path
from urllib.parse import urldefrag, urljoin, urlsplit
from urllib.request import url2pathname

import pytest
import yaml

from sinks.settings import NotifySettings
from tests.support.commands import refusal, run, run_json
from tests.support.dashboard_fleet import serving
from tests.support.requirements import ROOT
from warpvane.links import with_service_links
from warpvane.names import all_kinds
from warpvane.settings.all import Settings
from warpvane.web.settings import WebSettings


@pytest.fixture(scope="module")
def served(dashboard_db_file):
    """It has a token, which no test here sends."""
    web = WebSettings(operator_token="0123456789abcdef01234567", url="https://gpus.example.com")
    with serving(f"sqlite:///{dashboard_db_file}", web=web) as client:
        yield client


def test_every_runbook_and_every_link_in_the_manual_opens(served):
    text = cache(lambda path: served.get(path).raise_for_status().text)
    groups = yaml.safe_load((ROOT / "deploy/monitoring/prometheus-rules.yaml").read_text())["groups"]
    runbooks = (rule["annotations"]["runbook_url"] for group in groups for rule in group["rules"])
    links = {each.removeprefix("http://127.0.0.1:8470") for each in runbooks}
    links |= {f"/docs/detectors#{kind}" for kind in all_kinds()}
    for page in ["/docs", *(f"/docs/{each.stem}" for each in ROOT.glob("docs/*.md"))]:
        links |= {urljoin(page, each) for each in re.findall(r'(?:href|src)="(?!http)(.*?)"', text(page))}
    assert {"/docs/overview.png", "/docs/settings#detectionxid"} <= links
    for path, anchor in map(urldefrag, links):
        assert f'id="{anchor}"' in text(path) if anchor else text(path), (path, anchor)
    assert "<table>" in text("/docs/detectors")
    assert text("/docs/detectors.md") == text("/docs/detectors")


def test_a_missing_page_lists_the_others_and_the_public_name_is_answered(served):
    for name in ("detector", "..%2FREADME.md", "..%2Fpyproject.toml"):
        answer = served.get(f"/docs/{name}", headers={"host": "gpus.example.com"})
        assert (answer.status_code, 'href="/docs/detectors"' in answer.text) == (404, True)


@pytest.mark.parametrize(
    ("web", "notify", "runbooks", "incident"),
    [
        ({}, {}, "http://127.0.0.1:8470/docs/detectors", ""),
        ({"host": "::1", "port": 9}, {}, "http://[::1]:9/docs/detectors", ""),
        ({"host": "0.0.0.0", "allowed_hosts": "*.lab, gpu1"}, {}, "http://gpu1:8470/docs/detectors", ""),
        (
            {"url": "https://w.example/"},
            {},
            "https://w.example/docs/detectors",
            "https://w.example/incidents/{id}",
        ),
        ({}, {"incident_url": "https://w.example/incidents/{id}"}, "https://w.example/docs/detectors", None),
        (
            {},
            {"incident_url": "https://tickets.example/?q={id}"},
            "http://127.0.0.1:8470/docs/detectors",
            None,
        ),
        ({}, {"detectors_url": "https://wiki.example/gpus"}, "https://wiki.example/gpus", ""),
    ],
)
def test_alerts_link_to_the_dashboard_that_the_settings_describe(web, notify, runbooks, incident):
    linked = with_service_links(Settings(web=WebSettings(**web), notify=NotifySettings(**notify)))
    assert (linked.detectors_url, linked.incident_url) == (runbooks, notify.get("incident_url", incident))


def test_a_test_alert_links_to_the_dashboard_and_a_wrong_address_is_named(webhook, monkeypatch):
    monkeypatch.setenv("WARPVANE_WEB_URL", "https://gpus.example.com")
    assert run("notify", "--test", "--webhook", webhook.url).returncode == 0
    assert webhook.received[0]["docsurl"] == "https://gpus.example.com/docs/detectors"
    for wrong in ("gpus.example.com", "https://example.com/gpus", "https://ana:secret@example.com"):
        monkeypatch.setenv("WARPVANE_WEB_URL", wrong)
        assert "url must be" in refusal("notify", "--test", "--webhook", webhook.url)


def test_with_no_dashboard_the_link_is_the_installed_file(dashboard_db_url):
    id = run_json("incidents", "--kind", "xid", "--database", dashboard_db_url)["incidents"][0]["id"]
    link = urlsplit(run_json("incidents", "explain", id, "--database", dashboard_db_url)["docs_url"])
    assert (link.scheme, link.fragment) == ("file", "xid")
    assert "\n## xid\n" in Path(url2pathname(link.path)).read_text()
