"""Who may see and do what, and the requests that are refused before anyone is asked."""

import re
import signal
import time

import httpx
import pytest

from schemas.errors import UserError
from tests.support.commands import refusal, run_json, service
from tests.support.dashboard_fleet import SCRIPT, gpu_id, serving
from warpvane.web.access import Access
from warpvane.web.cookies import COOKIE
from warpvane.web.settings import Grant, ProxySettings, Token, WebSettings

OPERATOR, VIEWER, ALPHA, ALPHA_OPERATOR = (
    f"{name}-0123456789abcdef0123" for name in ("op", "all", "a", "a-op")
)
# That of a page's style sheet, which may spell a short name by chance.
HASH = re.compile(r"sha256-[\w+/=]+")
OTHERS = re.compile(r"storefront|sliced-1|timed-1|scanner|plain-1|physics|lattice|hpc|beta|gamma|T4|A100")


def bearer(token):
    return {"authorization": f"Bearer {token}"}


@pytest.fixture
def guarded(dashboard_db_url, write):
    tokens = (
        Token("alpha-viewer", str(write(f"{ALPHA}\r\n", "a")), project="alpha"),
        Token("alpha-operator", str(write(ALPHA_OPERATOR.encode("utf-16"), "b")), "operator", "alpha"),
    )
    with serving(
        dashboard_db_url, web=WebSettings(operator_token=OPERATOR, viewer_token=VIEWER, tokens=tokens)
    ) as client:
        client.headers.update(bearer(OPERATOR))
        yield client


def operations(client):
    paths = client.get("/openapi.json").json()["paths"]
    return [(method, path, own) for path, methods in paths.items() for method, own in methods.items()]


def test_every_route_is_described_and_fields_have_their_comments(guarded):
    assert [(method, path) for method, path, own in operations(guarded) if not own.get("description")] == []
    schemas = guarded.get("/openapi.json").json()["components"]["schemas"]
    assert "`ledger estimate` is booked" in schemas["Cost"]["properties"]["source"]["description"]
    assert schemas["Cost"]["properties"]["unallocated_usd"] == {
        "description": "Held by nobody.",
        "type": "number",
    }


def test_every_route_needs_a_token(guarded):
    for headers in (
        {"authorization": ""},
        bearer(OPERATOR[:-1]),
        {
            "authorization": "",
            "cookie": f"{COOKIE}_{guarded.base_url.port}=9999999999.{'0' * 32}{f'.{0:064}' * 2}",
        },
    ):
        for method, path, _ in [*operations(guarded), ("get", "/metrics", None)]:
            if path != "/api/v1/session" or method == "get":
                answer = guarded.request(method, re.sub(r"{\w+}", "1", path), headers=headers, json={})
                assert answer.status_code == 401, path
    assert httpx.get(guarded.base_url.join("/readyz")).text == "ok\n"


def test_a_project_sees_nothing_of_another_on_any_route(guarded):
    theirs = guarded.xid_on("timed-1")
    guarded.post(f"/api/v1/incidents/{theirs}/silences", json={"covers": "node"}).raise_for_status()
    target = {"cluster": "prod", "kind": "pod", "namespace": "storefront", "name": "scanner-0"}
    guarded.get("/api/v1/work/logs", params=target)
    named = target | {"node": "timed-1", "id": gpu_id("timed-1", 0), "workload": "scanner", "pool": "shared"}
    named["run"] = "scanner-0"
    for method, path, own in [*operations(guarded), ("get", "/metrics", {})]:
        if method != "get" or path == "/api/v1/session":
            continue
        asked = [
            each["name"] for each in own.get("parameters", ()) if each["required"] and each["in"] == "query"
        ]
        for more in ({}, {"project": "beta"}, {"by": "project"}):
            query = {name: named[name] for name in asked} | more
            everyones, ours = (
                guarded.get(path.format(id=theirs), params=query, headers=bearer(token))
                for token in (OPERATOR, ALPHA)
            )
            # A 404 may repeat what it was asked for.
            assert ours.status_code == 404 or not OTHERS.search(HASH.sub("", ours.text)), path
            # Where it has no names, it must at least not be the same answer.
            is_blank = everyones.text.startswith('{"items":[],')
            assert ours.text != everyones.text or is_blank, path
    guarded.headers.update(bearer(ALPHA))
    assert guarded.api("/overview")["allocated"]["total_units"] == 9
    assert {each["workload"] for each in guarded.items("/workloads")} == {"pretrain", SCRIPT}
    assert [(each["name"], each["detail"]) for each in guarded.items("/work", state="waiting")] == [
        ("bigger-0", "")
    ]


@pytest.mark.parametrize(
    ("token", "node", "status"),
    [
        (VIEWER, "hot-1", 403),
        (ALPHA, "hot-1", 403),
        (ALPHA_OPERATOR, "timed-1", 404),
        (ALPHA_OPERATOR, "hot-1", 200),
    ],
    ids=["viewer", "its viewer", "another's operator", "its operator"],
)
def test_only_an_operator_of_its_project_handles_an_incident(guarded, token, node, status):
    path = f"/api/v1/incidents/{(id := guarded.xid_on(node))}"
    for route, body in (("handling", {"action": "acknowledged", "note": "on\nit"}), ("silences", {})):
        assert guarded.post(f"{path}/{route}", json=body, headers=bearer(token)).status_code == status
    assert guarded.post(f"{path}/silences", json={"covers": "node"}, headers=bearer(token)).status_code in (
        403,
        404,
    )
    detail = guarded.api(f"/incidents/{id}")
    handling = detail["incident"]["handling"]
    assert (handling and (handling["by"], handling["note"])) == (
        ("alpha-operator", "on it") if status == 200 else None
    )
    assert len(detail["silences"]) == (status == 200)


def test_a_silence_covers_only_the_name_that_it_was_given(guarded, dashboard_db_url):
    made = guarded.post(
        f"/api/v1/incidents/{guarded.xid_on('hot-1')}/silences", json={"covers": "workload"}
    ).json()
    assert made["matcher"] == {"cluster": ["prod"], "workload": ["mlops/pretrain"]}
    assert [each["id"] for each in run_json("silence", "--database", dashboard_db_url)["silences"]] == [
        made["id"]
    ]
    assert guarded.delete(f"/api/v1/silences/{made['id']}", headers=bearer(ALPHA_OPERATOR)).status_code == 404
    assert guarded.delete(f"/api/v1/silences/{made['id']}").json()["ended_by"] == "operator"
    assert guarded.items("/silences") == []


def test_a_session_is_not_the_token_and_ends(guarded, monkeypatch):
    del guarded.headers["authorization"]
    wrong = guarded.post("/api/v1/session", json={"token": [VIEWER]})
    assert (wrong.status_code, VIEWER in wrong.text) == (422, False)
    cookie = guarded.post("/api/v1/session", json={"token": VIEWER}).headers["set-cookie"]
    assert VIEWER not in cookie
    assert {"HttpOnly", "SameSite=strict"} <= set(cookie.split("; "))
    assert guarded.api("/session")["role"] == "viewer"
    sent = {"cookie": cookie.partition(";")[0]}
    monkeypatch.setattr("warpvane.web.cookies.time.time", lambda now=time.time: now() + 13 * 3600)
    assert guarded.get("/api/v1/session", headers=sent).status_code == 401


@pytest.mark.parametrize(
    ("addresses", "headers", "expected"),
    [
        ("127.0.0.0/8", [("x-forwarded-email", "a@example.com")], ("viewer", ["alpha"])),
        (
            "127.0.0.1",
            [("x-forwarded-email", "b@example.org"), ("x-forwarded-groups", "staff, sre")],
            ("operator", None),
        ),
        ("127.0.0.1", [("x-forwarded-email", "b@example.org")], 403),
        ("127.0.0.1", [("x-forwarded-email", "a@example.com"), ("x-forwarded-email", "b@example.org")], 401),
        ("192.0.2.7", [("x-forwarded-email", "a@example.com"), ("x-forwarded-for", "192.0.2.7")], 401),
    ],
)
def test_only_a_trusted_proxy_may_name_the_user(dashboard_db_url, addresses, headers, expected):
    grants = Grant(user="*@example.com", project="alpha"), Grant(group="sre", role="operator")
    with serving(dashboard_db_url, web=WebSettings(proxy=ProxySettings(addresses, grants=grants))) as client:
        answer = client.get("/api/v1/session", headers=headers)
    assert (
        (answer.json()["role"], answer.json()["projects"]) if answer.is_success else answer.status_code
    ) == expected


def test_other_sites_and_other_names_are_refused(dashboard_db_url):
    web = WebSettings(allowed_hosts="gpus.example.com", local_role="operator")
    with serving(dashboard_db_url, web=web) as client:
        path = f"/api/v1/incidents/{client.xid_on('hot-1')}/handling"
        for headers, status in [
            ({"host": "rebound.example.net"}, 421),
            ({"host": "localhost.example.net"}, 421),
            ({"sec-fetch-site": "cross-site"}, 403),
            ({"sec-fetch-site": "same-site"}, 403),
            ({"origin": "http://127.0.0.1:1"}, 403),
            ({"origin": "null"}, 403),
            ({"content-type": "text/plain"}, 415),
        ]:
            assert client.post(path, json={"action": "resolved"}, headers=headers).status_code == status, (
                headers
            )
        assert client.post(path, json={"action": "resolved", "note": "x" * 20_000}).status_code == 413
        assert client.api("/overview")["open_incidents"]["critical"] == 1
        ours = {"host": "GPUs.example.com:8470", "origin": "https://GPUs.example.com:8470"}
        assert client.post(path, json={"action": "resolved"}, headers=ours).json()["changed"]
        assert client.api("/overview")["open_incidents"]["critical"] == 0
        linked = client.get("/incidents/abc", headers={"sec-fetch-site": "cross-site"})
        assert "<title>Warpvane" in linked.text
        assert "default-src 'none'" in linked.headers["content-security-policy"]
        assert "unsafe" not in linked.headers["content-security-policy"]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"viewer_token": "hunter2"}, "web.viewer_token needs at least 20"),
        ({"viewer_token": VIEWER, "operator_token": VIEWER}, "the same as another token"),
        ({"tokens": (Token("ci", VIEWER),)}, "the token_file of web.tokens 'ci' can't be read"),
    ],
)
def test_a_bad_token_is_named_and_not_shown(settings, cause):
    with pytest.raises(UserError, match=cause) as refused:
        Access(WebSettings(**settings))
    assert not re.search(f"hunter2|{VIEWER}", str(refused.value))


def test_serve_refuses_an_open_address_or_a_proxy_that_anyone_could_be(dashboard_db_url, write):
    assert "is not loopback, so it needs" in refusal(
        "serve", "--host", "0.0.0.0", "--database", dashboard_db_url
    )
    anyone = write('[web.proxy]\naddresses = "0.0.0.0/0"\ngrants = [{user = "*"}]\n', "settings.toml")
    assert "would let anyone claim any name" in refusal("serve", "--config", anyone)


def test_serve_runs_until_it_is_stopped_and_logs_no_token(dashboard_db_url, tmp_path, monkeypatch):
    monkeypatch.setenv("WARPVANE_WEB_VIEWER_TOKEN", VIEWER)
    with service(log := tmp_path / "log", "serve", "--port", 0, "--database", dashboard_db_url) as process:
        while not (address := re.search(r"http://127\.0\.0\.1:(\d+)\n", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.05)
        assert (
            httpx.get(f"{address[0].strip()}/api/v1/gpus", headers=bearer(VIEWER), timeout=60).json()["total"]
            == 13
        )
        assert "Address already in use" in refusal(
            "serve", "--port", address[1], "--database", dashboard_db_url
        )
        process.send_signal(signal.SIGTERM)
        assert process.wait(30) == 0
    assert VIEWER not in log.read_text()
