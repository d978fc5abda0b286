"""The sign-in link, sessions and projects that don't exist, through the real commands and the API."""

import os
import pty
import re
import stat
import subprocess
from contextlib import closing
from pathlib import Path

import httpx

from sinks.database.connection import Database
from tests.support.commands import COMMAND, service
from tests.support.dashboard_fleet import serving
from tests.support.services import wait_for
from warpvane.web.cookies import KEY_HEADER
from warpvane.web.settings import Grant, ProxySettings, Token, WebSettings

TOKEN = "0123456789abcdef01234567"


def link_file(log):
    return Path(wait_for(lambda: re.search(r"run: cat (\S+)\n", log.read_text()), log.read_text)[1])


def role(client, **more):
    answer = client.get("/api/v1/session", **more)
    return answer.json()["role"] if answer.is_success else answer.status_code


def sign_in(client, token):
    return client.post("/api/v1/session", json={"token": token})


def test_serve_makes_viewers_and_keeps_its_link_out_of_the_log(dashboard_db_url, tmp_path, monkeypatch):
    monkeypatch.setenv("RUNTIME_DIRECTORY", str(tmp_path))
    with service(log := tmp_path / "log", "serve", "--port", 0, "--database", dashboard_db_url) as process:
        file = link_file(log)
        assert (file.parent, stat.S_IMODE(file.stat().st_mode)) == (tmp_path, 0o600)
        address, code = file.read_text().strip().split("/#sign-in=")
        with httpx.Client(base_url=address, timeout=60) as client:
            id = client.get("/api/v1/incidents").json()["items"][0]["id"]
            silences = f"/api/v1/incidents/{id}/silences"
            assert (role(client), client.post(silences, json={}).status_code) == ("viewer", 403)
            assert code not in client.get("/api/v1/session").text
            assert [sign_in(client, each).status_code for each in ("", code, code)] == [401, 200, 401]
            assert client.post(silences, json={}).status_code == 200
            next_code = file.read_text().strip().partition("=")[2]
            assert sign_in(client, next_code).status_code == 200
        process.terminate()
        assert process.wait(30) == 0
    assert not re.search(f"{code}|{next_code}", log.read_text())
    assert not file.exists()


def test_watch_shows_a_terminal_its_link_and_alerts_with_a_runbook_that_opens(node, webhook, tmp_path):
    screen, terminal = pty.openpty()
    with (
        (tmp_path / "log").open("w") as log,
        os.fdopen(screen) as lines,
        subprocess.Popen(
            [*COMMAND, "watch", "--webhook", webhook.url], stdout=terminal, stderr=log
        ) as process,
    ):
        os.close(terminal)
        try:
            address, code = next(
                filter(None, (re.search(r"(\S+)/#sign-in=(\w+)", o) for o in lines))
            ).groups()
            with httpx.Client(base_url=address, timeout=60) as client:
                assert (role(client), sign_in(client, code).json()["role"]) == ("viewer", "operator")
            wait_for(lambda: "collecting on" in Path(log.name).read_text(), Path(log.name).read_text)
            node.log("NVRM: Xid (PCI:0000:1a:00): 79, pid=1, GPU has fallen off the bus.")
            (event, *_) = wait_for(lambda: webhook.received, Path(log.name).read_text)
            assert event["docsurl"] == f"{address}/docs/detectors#xid"
            assert '<h2 id="xid">' in httpx.get(event["docsurl"], timeout=60).text
        finally:
            process.terminate()
    assert code not in Path(log.name).read_text()


def test_signing_out_ends_one_session_on_every_dashboard(database_url):
    with closing(Database(database_url)) as database:
        database.migrate()
    web = WebSettings(operator_token=TOKEN)
    with serving(database_url, web=web) as first, serving(database_url, web=web) as second:
        # As behind one load balancer.
        first.headers["host"] = second.headers["host"] = "localhost"
        kept, ended = (
            {"cookie": sign_in(first, TOKEN).headers["set-cookie"].partition(";")[0]} for _ in range(2)
        )
        assert role(second, headers=ended) == "operator"
        assert [first.delete("/api/v1/session", headers=ended).status_code for _ in range(2)] == [200, 200]
        roles = [role(client, headers=cookie) for cookie in (ended, kept) for client in (first, second)]
        assert roles == [401, 401, "operator", "operator"]


def test_a_cookie_that_another_port_has_seen_changes_nothing(dashboard_db_url):
    with serving(dashboard_db_url, web=WebSettings(operator_token=TOKEN)) as client:
        client.headers[KEY_HEADER] = "the page's"
        sign_in(client, TOKEN)
        path = f"/api/v1/incidents/{client.xid_on('hot-1')}/silences"
        keys = ("", "another", "the page's")
        assert [client.post(path, json={}, headers={KEY_HEADER: o}).status_code for o in keys] == [
            403,
            403,
            200,
        ]


def test_a_misspelt_project_is_named_in_the_log_and_to_its_callers_and_stops_nobody_else(
    dashboard_db_url, write, caplog
):
    grants = Grant(group="ci", project="alpah"), Grant(group="speech", project="alpha")
    tokens = (Token("nightly", str(write(TOKEN)), project="alpah"),)
    web = WebSettings(tokens=tokens, proxy=ProxySettings(addresses="127.0.0.1", grants=grants))
    with serving(dashboard_db_url, web=web) as client:
        for name in ("nightly", "ci"):
            assert f"{name!r} gives no access: there is no project 'alpah'" in caplog.text
        proxied = {"x-forwarded-email": "ana@example.com"}
        refused = (
            sign_in(client, TOKEN),
            client.get("/metrics", headers={"authorization": f"Bearer {TOKEN}"}),
            client.get("/api/v1/incidents", headers=proxied | {"x-forwarded-groups": "ci"}),
        )
        assert [(each.status_code, "project 'alpah'" in each.text) for each in refused] == [(403, True)] * 3
        assert role(client, headers=proxied | {"x-forwarded-groups": "ci,speech"}) == "viewer"
