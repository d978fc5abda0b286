"""The fleet's reader, against a real Prometheus. Each made-up case has a `case` label of its own."""

from pathlib import Path

import pytest

from collectors.prometheus.api import PartialAnswerError, PrometheusApi
from collectors.prometheus.fleet import FleetReader, cluster_name
from collectors.prometheus.follower import Follower, Pace
from collectors.settings import PrometheusSettings
from schemas.clock import to_datetime
from schemas.events import Bindings, Samples, Status, Xid
from schemas.kafka import check_cluster_name
from tests.support.commands import analyze
from tests.support.exporter_series import Series, gpu_labels, scraped, served, steady, target_labels
from tests.support.prometheus import PASSWORD, TOKEN, USER, gate_before, prometheus_with
from tests.support.scenarios import Scenario, at_minute

# Scrapes fall between the steps, as real ones do.
LATE_MS = 7000


def node(name, minutes=20, every_s=30, down=(), **labels):
    scenario = Scenario(minutes, 2, every_s, node=name)
    up = steady("up", target_labels(name), 1, minutes, every_s)
    if down:
        scenario.silent(*down)
        up.values.update({at: 0 for at in up.values if at_minute(down[0]) <= at < at_minute(down[1])})
    return labelled([*scraped(served(scenario)), up], **labels)


def labelled(some, **labels):
    return [each._replace(labels=each.labels | labels) for each in some]


def xid():
    gauge = steady("DCGM_FI_DEV_XID_ERRORS", gpu_labels("n1", 1), 0, 20)
    gauge.values.update({at: 48 for at in gauge.values if at >= at_minute(10)})
    return scraped([gauge])


def late_owner():
    labels = {"namespace": "ml", "pod": "train-1", "owner_kind": "PyTorchJob", "owner_name": "llm"}
    return Series("kube_pod_owner", labels, {at_minute(15): 1})


def users():
    def about(metric, **labels):
        return Series(metric, {"namespace": "ml", "pod": "train-1"} | labels, {at_minute(1): 1})

    by_cluster = {
        "label": [about("kube_pod_labels", label_example_com_owner="ada")],
        "hub": [
            about("kube_pod_labels", label_hub_jupyter_org_username="bo-40x-2eorg"),
            about("kube_pod_annotations", annotation_hub_jupyter_org_username="bo@x.org"),
        ],
        "namesake": [about("kube_pod_labels", namespace="other", label_example_com_owner="eve")],
    }
    found = node("n1", minutes=3, cluster="exporter", example_com_owner="cy")
    for cluster, own in by_cluster.items():
        found += labelled([*node("n1", minutes=3), *own], cluster=cluster)
    return found


@pytest.fixture(scope="module")
def url():
    cases = {
        "mixed": [*node("n1"), *xid(), *node("n2", down=(5, 15)), *node("n3", minutes=8)],
        "clusters": [*node("n1", cluster="a"), *node("n1", cluster="Prod/EU"), *node("n2")],
        "users": users(),
        "owned": labelled([*node("n1"), *xid()], cluster="owned", example_com_owner="cy"),
        "sparse": node("n1", every_s=120),
        "owner": [*node("n1", cluster="o"), *labelled([late_owner()], cluster="o")],
    }
    series = [
        Series(
            name,
            labels | {"case": case} | ({"job": case} if "job" in labels else {}),
            {at + LATE_MS: value for at, value in values.items()},
        )
        for case, own in cases.items()
        for name, labels, values in own
    ]
    with prometheus_with(series) as address:
        yield address.replace("//", f"//{USER}:{PASSWORD.replace(':', '%3A').replace(' ', '%20')}@")


def read(url, case, every_minutes):
    settings, found = PrometheusSettings(url, (f"case={case}",)), {}
    with PrometheusApi(settings) as api:
        reader = FleetReader(api, settings, "home", user_label="example.com/owner")
        for step in range(round(20 / every_minutes)):
            since_ms, until_ms = at_minute(step * every_minutes), at_minute((step + 1) * every_minutes)
            for cluster, events in reader.read(since_ms, until_ms).items():
                assert all(since_ms < each.time_ms <= until_ms for each in events)
                found.setdefault(cluster, []).extend(events)
    return found


def only(events, kind, name="n1"):
    return [each for each in events if type(each.event) is kind and each.event.node == name]


def problems(events, name):
    kinds = [[problem.kind for problem in each.event.problems] for each in only(events, Status, name)]
    return [now for before, now in zip([None, *kinds], kinds, strict=False) if now != before]


def test_step_by_step_it_gives_what_it_gives_at_once(url):
    whole, stepped = read(url, "mixed", 20)["home"], read(url, "mixed", 0.5)["home"]
    for kind in (Samples, Bindings, Xid):
        assert only(stepped, kind) == only(whole, kind) != []
    for events in (whole, stepped):
        assert [each.time_ms for each in events] == sorted(each.time_ms for each in events)
        assert problems(events, "n2") == [[], ["exporter_unreachable"], []]
        assert problems(events, "n3") == [[], ["stopped"]]


def test_clusters_go_by_their_label_and_may_share_a_nodes_name(url):
    found = read(url, "clusters", 10)
    assert {cluster: {each.event.node for each in own} for cluster, own in found.items()} == {
        "a": {"n1"},
        cluster_name("Prod/EU"): {"n1"},
        "home": {"n2"},
    }


def test_a_pods_user_comes_from_kube_state_metrics_or_the_exporter(url):
    found = {
        name: only(own, Bindings)[0].event.bindings[0].user for name, own in read(url, "users", 20).items()
    }
    assert found == {"label": "ada", "hub": "bo@x.org", "namesake": "", "exporter": "cy"}


def test_any_label_gives_a_clusters_name_of_its_own():
    labels = ["a", "A", "a_", "-a", "東京", "大阪", "x" * 63, "x" * 64, "x" * 65, "a\nb"]
    assert len({check_cluster_name(cluster_name(each)) for each in labels}) == len(labels)


def test_a_follower_learns_to_wait_for_a_node_whose_samples_are_stored_late(url, monkeypatch):
    settings, now_ms, heard = PrometheusSettings(url, ("case=mixed",)), at_minute(0), []
    with PrometheusApi(settings) as api:

        def query(text, at_ms, whole=api.query):
            is_stored = now_ms - at_ms > 20_000
            return [each for each in whole(text, at_ms) if is_stored or each.metric["instance"] != "n3:9400"]

        monkeypatch.setattr(api, "query", query)
        follower = Follower(api, settings, "home", now_ms, Pace(now_ms=lambda: now_ms))
        now_ms += 42_000
        for _ in range(6):
            heard.append(len(only(follower.poll().events.get("home", []), Samples, "n3")))
            now_ms += round(follower.wait_s() * 1000)
    assert (heard[0], heard[-3:], follower.lag_ms) == (0, [1, 1, 1], 24_000)


def test_a_long_scrape_interval_is_learned_from_single_steps(url):
    samples = only(read(url, "sparse", 0.5)["home"], Samples)
    assert [each.event.interval_ms for each in samples[1:]] == [120_000] * 9


def test_a_pod_gets_its_owner_when_kube_state_metrics_learns_of_it(url):
    bindings = only(read(url, "owner", 1)["o"], Bindings)
    assert list(dict.fromkeys(each.event.bindings[0].workload for each in bindings)) == ["train-1", "llm"]


def test_after_a_partial_answer_or_an_old_token_the_same_period_is_read_whole(url, tmp_path):
    token = tmp_path / "token"
    token.write_text("expired")
    with gate_before(f"http://{url.partition('@')[2]}", tmp_path / "ca.pem") as gate:
        settings = PrometheusSettings(
            gate.url, ("case=mixed",), token_file=str(token), ca_file=str(tmp_path / "ca.pem")
        )
        warned = b'{"status":"success","data":{"result":[]},"warnings":["store gateway is down"]}'
        gate.script = {4: (200, warned), 9: (200, b'{"status":"success","isPartial":true,"data":{}}')}
        with PrometheusApi(settings) as api:
            reader = FleetReader(api, settings, "home")
            token.write_text(TOKEN)
            for words in ("partial answers: store gateway is down", "partial answers"):
                with pytest.raises(PartialAnswerError, match=words):
                    reader.read(at_minute(0), at_minute(20))
            assert reader.read(at_minute(0), at_minute(20)) == read(url, "mixed", 20)
    assert {each["partial_response"] for each in gate.asked} == {"false"}


def test_analyze_reads_a_renamed_user_label(url):
    Path("owner.toml").write_text('[kubernetes]\nuser_label = "example.com/owner"')
    since, until = (to_datetime(at_minute(minute)).isoformat() for minute in (0, 20))
    period = "--since", since, "--until", until
    found = analyze("--prometheus", url, *period, "--match", "case=owned", "--config", "owner.toml")
    assert {each["user"] for each in found["incidents"]} == {"cy"}
