"""The Helm chart, rendered by Helm and installed on a real API server."""

import json
import re
import tomllib
from contextlib import suppress

import httpx
import pytest
import yaml

from tests.support.exporter_series import around_now
from tests.support.helm import CHART, Release, helm, outcome, render
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.requirements import ROOT
from tests.support.services import wait_for
from warpvane.settings.all import Settings
from warpvane.settings.layers import ENV_PREFIX, FILE_VARIABLE, defaults

LEAST = {
    "cluster": "prod",
    "image": {"repository": "warpvane"},
    "kafka": {"bootstrapServers": "kafka-1:9094,kafka-2:9095"},
    "database": {"existingSecret": "database"},
    "dashboard": {"existingSecret": "tokens"},
}
PEERS = [{"namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": "edge"}}}]
EVERYTHING = LEAST | {
    "reclaim": {"enabled": True, "cordon": True},
    "repair": {"enabled": True, "jobsNamespace": "default"},
    "actions": {"enabled": True},
    "extender": {"enabled": True},
    "notifier": {"existingSecret": "channels"},
    "dashboard": {"existingSecret": "tokens", "ingress": {"host": "gpus.example.com"}},
    "networkPolicy": {"from": {"dashboard": PEERS, "extender": PEERS}},
}
UNPRIVILEGED = {"collector": {"mode": "dcgm", "dcgmUrl": "http://$(NODE_IP):9400/metrics"}}
ONE_POD = {key: LEAST[key] for key in ("cluster", "image", "dashboard")} | {
    "prometheus": {"url": "http://prometheus.monitoring:9090"}
}
VARIABLES = {FILE_VARIABLE, *(ENV_PREFIX + "_".join(path).upper() for path, _ in defaults(Settings()))}
MANUAL = (ROOT / "docs/deployment.md").read_text()
RIGHTS = "ServiceAccount", "ClusterRole", "ValidatingAdmissionPolicy"


def pods(objects):
    specs = (
        each["spec"]["template"]["spec"] for each in objects.values() if "template" in each.get("spec", ())
    )
    return {spec["containers"][0]["name"]: spec for spec in specs}


def rights(objects):
    return {
        key: each | {"metadata": each["metadata"].get("namespace")}
        for key, each in objects.items()
        if key[0].startswith(RIGHTS)
    }


def test_it_passes_lint_and_has_the_packages_version(tmp_path):
    shown = outcome(
        helm(tmp_path, "lint", "--strict", "--values", CHART / "values-gke.yaml", values=EVERYTHING)
    )
    assert "0 chart(s) failed" in shown
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert yaml.safe_load((CHART / "Chart.yaml").read_text())["appVersion"] == version


def test_its_rights_are_those_of_the_plain_manifests_also_when_it_is_packaged(tmp_path):
    plain = {
        (each["kind"], each["metadata"]["name"]): each
        for file in ROOT.glob("deploy/*.yaml")
        for each in yaml.safe_load_all(file.read_text())
        if "metadata" in each
    }
    outcome(helm(tmp_path, "package", "--destination", tmp_path))
    (package,) = tmp_path.glob("*.tgz")
    assert rights(render(tmp_path, EVERYTHING, chart=package)) == rights(plain)
    # A policy that still named the usual account would confine nobody.
    moved = yaml.dump(rights(render(tmp_path, EVERYTHING, release="west", namespace="gpus")), width=10_000)
    assert set(re.findall(r"[\w:-]*warpvane(?!/)\b", moved)) == {
        "west-warpvane",
        "system:serviceaccount:gpus:west-warpvane",
    }


def test_by_default_nothing_can_change_the_cluster_or_be_connected_to(tmp_path):
    example = re.search(r"(?s)```yaml\n(cluster[^`]*kafka.*?)```", MANUAL)[1]
    objects = render(tmp_path, yaml.safe_load(example) | {"kafka": LEAST["kafka"]})
    assert pods(objects).keys() == {"collector", "watcher", "migration", "worker", "notifier", "dashboard"}
    verbs = {verb for each in objects.values() for rule in each.get("rules", ()) for verb in rule["verbs"]}
    assert verbs == {"get", "list", "watch"}
    with_token = {name for name, spec in pods(objects).items() if spec["automountServiceAccountToken"]}
    assert with_token == {"collector", "watcher"}
    policies = {name: objects["NetworkPolicy", f"warpvane-{name}"]["spec"] for name in pods(objects)}
    assert not any("ingress" in each for each in policies.values())
    reached = [port["port"] for rule in policies["worker"]["egress"] for port in rule["ports"]]
    assert reached == [53, 53, 9094, 9095, 5432, 6432]


@pytest.mark.parametrize(
    ("url", "ports"),
    [("http://$(NODE_IP):5000", [5000, 9400]), ("http://exporter.gpus:9835/metrics", [9835, 9400, 5000])],
)
def test_the_collector_may_reach_the_exporter_that_it_is_given(tmp_path, url, ports):
    objects = render(tmp_path, LEAST | {"collector": {"mode": "dcgm", "dcgmUrl": url}})
    rules = objects["NetworkPolicy", "warpvane-collector"]["spec"]["egress"]
    assert [each["port"] for each in rules[-1]["ports"]] == ports


def test_alerts_link_to_the_ingress(tmp_path):
    variables = pods(render(tmp_path, EVERYTHING))["notifier"]["containers"][0]["env"]
    assert {"name": "WARPVANE_WEB_URL", "value": "https://gpus.example.com"} in variables


@pytest.mark.parametrize("login", ["SCRAM-SHA-512", "OAUTHBEARER", "mTLS"])
def test_each_part_gets_only_its_own_secrets_and_only_real_settings(tmp_path, login):
    kafka = {"tls": True, "caSecret": "authority", "login": login, "existingSecret": "service-login"}
    values = EVERYTHING | {
        "kafka": LEAST["kafka"] | kafka,
        "collector": {"kafkaSecret": "cluster-login"},
        "watcher": {"kafkaSecret": "cluster-login"},
        "database": LEAST["database"] | {"caSecret": "issuer"},
        "migration": {"databaseSecret": "owner"},
    }
    specs, secrets = pods(render(tmp_path, values)), {}
    for name, spec in specs.items():
        variables = spec["containers"][0]["env"]
        assert {each["name"] for each in variables if each["name"].startswith(ENV_PREFIX)} <= VARIABLES
        named = [each.get("valueFrom", {}).get("secretKeyRef", {}).get("name") for each in variables]
        mounted = [each.get("secret", {}).get("secretName") for each in spec["volumes"]]
        secrets[name] = " ".join(sorted(set(filter(None, named + mounted))))
    assert secrets == {
        "collector": "authority cluster-login",
        "watcher": "authority cluster-login",
        "migration": "issuer owner",
        "worker": "authority database issuer service-login",
        "notifier": "authority channels database issuer service-login",
        "dashboard": "database issuer tokens",
        "reclaim": "database issuer",
        "repair": "database issuer",
        "extender": "database issuer",
    }
    (migration,) = specs["migration"]["containers"]
    (folder,) = (each["mountPath"] for each in migration["volumeMounts"] if each["name"] == "database-ca")
    assert {"name": "PGSSLROOTCERT", "value": f"{folder}/ca.crt"} in migration["env"]
    assert {"name": "PGSSLMODE", "value": "verify-full"} in migration["env"]


@pytest.mark.parametrize(("collector", "asks"), [({}, True), ({"runtimeClassName": "nvidia"}, False)])
def test_with_no_runtime_class_the_collector_asks_the_nri_plugin_for_the_driver(tmp_path, collector, asks):
    objects = render(tmp_path, LEAST | {"collector": collector})
    pod = objects["DaemonSet", "warpvane-collector"]["spec"]["template"]
    key = f"nvidia.cdi.k8s.io/container.{pod['spec']['containers'][0]['name']}"
    assert pod["metadata"]["annotations"].get(key) == ("management.nvidia.com/gpu=all" if asks else None)
    assert str(objects).count("nvidia.cdi.k8s.io") == asks


def test_a_further_cluster_on_gke_needs_only_kafka(tmp_path):
    values = {key: LEAST[key] for key in ("cluster", "image", "kafka")} | {"collectorsOnly": True}
    specs = pods(render(tmp_path, values, "--values", CHART / "values-gke.yaml"))
    assert specs.keys() == {"collector", "watcher"}
    collector = specs["collector"]
    on_node = {each["name"]: each["hostPath"]["path"] for each in collector["volumes"] if "hostPath" in each}
    (main,) = collector["containers"]
    (driver,) = (each["mountPath"] for each in main["volumeMounts"] if each["name"] == "driver")
    assert on_node["driver"] == "/home/kubernetes/bin/nvidia"
    assert {"name": "LD_LIBRARY_PATH", "value": f"{driver}/lib64"} in main["env"]
    assert collector["tolerations"] == [{"operator": "Exists"}]
    assert "cloud.google.com/gke-accelerator" in str(collector["affinity"])


def test_the_counters_pod_alone_gets_the_login_of_prometheus(tmp_path):
    values = {"counters": {"url": "http://p:9999"}, "prometheus": {"login": "bearer", "existingSecret": "p"}}
    found = pods(objects := render(tmp_path, LEAST | values))
    (container,) = found["counters"]["containers"]
    assert container["args"] == ["collect", "--counters-only", "--prometheus=http://p:9999"]
    assert {each["name"] for each in container["env"]} <= VARIABLES
    assert [name for name, pod in found.items() if "prometheus-login/token" in str(pod)] == ["counters"]
    assert "9999" in str(objects["NetworkPolicy", "warpvane-counters"])


def test_one_pod_only_reads_the_cluster_and_keeps_its_ledger_on_a_claim(tmp_path):
    example = re.search(r"(?s)```yaml\n(cluster[^`]*prometheus.*?)```", MANUAL)[1]
    objects = render(tmp_path, yaml.safe_load(example))
    assert sorted(kind for kind, _ in objects) == [
        *("ClusterRole", "ClusterRoleBinding", "ConfigMap", "Deployment", "NetworkPolicy"),
        *("PersistentVolumeClaim", "Service", "ServiceAccount"),
    ]
    verbs = {verb for each in objects.values() for rule in each.get("rules", ()) for verb in rule["verbs"]}
    assert verbs == {"get", "list", "watch"}
    deployment = objects["Deployment", "warpvane-watch"]["spec"]
    assert (deployment["replicas"], deployment["strategy"]) == (1, {"type": "Recreate"})
    assert (
        objects["Service", "warpvane-dashboard"]["spec"]["selector"] == deployment["selector"]["matchLabels"]
    )
    policy = objects["NetworkPolicy", "warpvane-watch"]["spec"]
    reached = {port["port"] for rule in policy["egress"] for port in rule["ports"]}
    assert ("ingress" in policy, reached & {9090, 9092, 5432}) == (False, {9090})


def test_one_pod_on_postgres_has_no_claim_and_without_the_watcher_no_account(tmp_path):
    scrapers = [{"podSelector": {"matchLabels": {"app": "prometheus"}}}]
    login = {"login": "bearer", "existingSecret": "login", "caSecret": "authority"}
    values = ONE_POD | {
        "prometheus": {"url": "https://mimir.example.com:8443/prometheus"} | login,
        "watcher": {"enabled": False},
        "networkPolicy": {"from": {"dashboard": PEERS, "metrics": scrapers}},
        **{key: EVERYTHING[key] for key in ("database", "notifier", "dashboard")},
    }
    objects = render(tmp_path, values)
    assert not rights(objects)
    assert "persistentvolumeclaim" not in str(objects).lower()
    assert pods(objects).keys() == {"migration", "watch"}
    spec = pods(objects)["watch"]
    (main,) = spec["containers"]
    assert (spec["automountServiceAccountToken"], "--kubernetes" in main["args"]) == (False, False)
    variables = {each["name"]: each.get("value", "secret") for each in main["env"]}
    assert variables["WARPVANE_WEB_URL"] == "https://gpus.example.com"
    assert variables["WARPVANE_DATABASE_URL"] == variables["WARPVANE_WEB_OPERATOR_TOKEN"] == "secret"
    assert variables["WARPVANE_WEB_PAGERDUTY_SECRET"] == "secret"
    mounted = {each["mountPath"] for each in main["volumeMounts"]}
    for name in ("WARPVANE_PROMETHEUS_TOKEN_FILE", "WARPVANE_PROMETHEUS_CA_FILE"):
        assert variables[name].rpartition("/")[0] in mounted
    assert {name for name in variables if name.startswith(ENV_PREFIX)} <= VARIABLES
    policy = objects["NetworkPolicy", "warpvane-watch"]["spec"]
    assert {rule["ports"][0]["port"]: rule["from"] for rule in policy["ingress"]} == {
        8470: PEERS,
        9471: scrapers,
    }
    assert {8443, 5432} <= {port["port"] for rule in policy["egress"] for port in rule["ports"]}
    assert ("Ingress", "warpvane-dashboard") in objects


@pytest.mark.parametrize(
    ("values", "causes"),
    [
        ({}, ["set cluster", "image.repository", "bootstrapServers", "database.existing", "operator-token"]),
        (
            LEAST | {"cluster": "Prod_1", "worker": {"replica": 2}, "collector": {"mode": "smi"}},
            ["/cluster", "'replica' not allowed", "'nvml', 'dcgm'"],
        ),
        (
            EVERYTHING
            | {"collector": {"mode": "dcgm"}, "reclaim": {"cordon": True}, "networkPolicy": {}}
            | {"kafka": LEAST["kafka"] | {"login": "mTLS"}},
            [
                *("needs collector.dcgmUrl", "needs reclaim.enabled", "from.extender", "from.dashboard"),
                *("need kafka.tls", "worker.kafkaSecret"),
            ],
        ),
        (
            LEAST | {"prometheus": {"url": "http://me:hunter2@prometheus", "login": "basic"}},
            ["can't go with kafka", "any login in prometheus.existingSecret", "need each other"],
        ),
    ],
)
def test_mistakes_in_the_values_are_named_together(tmp_path, values, causes):
    said = outcome(helm(tmp_path, "template", values=values), expect=1)
    assert [cause for cause in causes if cause not in said] == []
    assert "hunter2" not in said


@pytest.fixture
def release(kube):
    kube.cluster.patch(
        kube.namespace, metadata={"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}
    )
    made = Release(kube)
    yield made
    made.uninstall()


def is_ready(container, spec):
    probe = spec["containers"][0]["readinessProbe"]["httpGet"]
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{container.ports[probe['port']]}{probe['path']}").is_success


def admitted(release, kube, part):
    pod = release.template(part)
    pod["metadata"]["name"] = "trial"
    return kube.cluster.http.post(f"/api/v1/namespaces/{kube.name}/pods?dryRun=All", json=pod)


def test_it_installs_and_upgrades_and_its_watcher_works_under_its_own_account(release, kube, deployment):
    release.secret("database", url=deployment.url)
    own = {
        "kafka": {"bootstrapServers": deployment.kafka.bootstrap_servers},
        "settings": f'[kafka]\ntelemetry_prefix = "{deployment.kafka.telemetry_prefix}"\n',
    }
    assert "is at schema" in release.apply(LEAST | own)
    assert deployment.sql("SELECT count(*) FROM report_incidents") == [(0,)]
    assert 'violates PodSecurity \\"restricted' in admitted(release, kube, "collector").text
    before = release.template("worker")["metadata"]["annotations"]

    spec = release.template("watcher")["spec"]
    assert spec["serviceAccountName"] == f"{release.name}-collect-cluster"
    kube.node(f"{kube.name}-gpu", {"nvidia.com/gpu": "8"})
    deployment.send("prod", [])
    watcher = release.container(spec)
    running = watcher.start()
    try:
        wait_for(lambda: is_ready(watcher, spec), running.log, every_s=0.3)
        topic, node = deployment.kafka.telemetry_topic("prod"), f"{kube.name}-gpu".encode()
        wait_for(lambda: any(node in each.value for each in deployment.read(topic)), running.log, every_s=0.3)
    finally:
        running.stop()
    assert running.status == 0
    assert "forbidden" not in running.log()

    assert "is at schema" in release.apply(EVERYTHING | UNPRIVILEGED | own)
    assert release.template("worker")["metadata"]["annotations"] != before
    for part in ("collector", "watcher", "worker", "notifier", "dashboard", "reclaim", "repair", "extender"):
        assert (answer := admitted(release, kube, part)).is_success, answer.text
    roles = "/apis/rbac.authorization.k8s.io/v1/clusterroles"
    assert kube.cluster.http.get(f"{roles}/{release.name}-collect").status_code == 404
    assert kube.cluster.http.get(f"{roles}/{release.name}-reclaim").is_success


@pytest.fixture(scope="module")
def prometheus():
    with prometheus_with(
        [*around_now("prod", "NVIDIA L4", 30, 0), *around_now("lab", "NVIDIA L4", 30, 0)]
    ) as url:
        yield url


@pytest.mark.parametrize("database", ["sqlite", "postgres"])
def test_one_pod_installs_and_watches_prometheus_and_kubernetes(release, kube, prometheus, database, request):
    token, on_postgres = "0123456789abcdef" * 3, database == "postgres"
    release.secret("tokens", **{"operator-token": token})
    release.secret("login", username=USER, password=PASSWORD)
    values = ONE_POD | {
        "prometheus": {"url": prometheus, "login": "basic", "existingSecret": "login"},
        "settings": '[prometheus]\nmatch = ["cluster=prod"]\nhistory_days = 0\n',
    }
    if on_postgres:
        release.secret("database", url=request.getfixturevalue("postgres_url"))
        values["database"] = LEAST["database"]
    release.apply(values, migrates=on_postgres)
    assert (answer := admitted(release, kube, "watch")).is_success, answer.text

    kube.node(listed := f"{kube.name}-gpu", {"nvidia.com/gpu": "8"})
    pod = release.container(spec := release.template("watch")["spec"])
    running = pod.start()
    try:
        wait_for(lambda: is_ready(pod, spec), running.log, every_s=0.3)
        url, login = (
            f"http://127.0.0.1:{pod.ports['http']}/api/v1/nodes",
            {"Authorization": f"Bearer {token}"},
        )
        assert httpx.get(url).status_code == 401

        def nodes():
            return httpx.get(url, headers=login | {"Host": f"{release.name}-dashboard"}).text

        wait_for(lambda: "prod-1" in (shown := nodes()) and listed in shown, running.log, every_s=0.3)
        assert "lab-1" not in nodes()
        checks = json.loads(pod.run("warpvane", "doctor", "--for", "watch", "--json"))["checks"]
    finally:
        running.stop()
    assert running.status == 0
    passed = {each["part"] for each in checks if each["status"] == "ok"}
    assert passed == {"prometheus", "kubernetes", "database"}
    assert [word for word in ("forbidden", PASSWORD, token) if word in running.log()] == []
    assert (pod.folder / "data/warpvane.db").exists() != on_postgres
    shown = pod.run("warpvane", "status")
    assert ("memory_errors is off" in shown, "Blind" in shown) == (True, False)

    release.uninstall()
    claims = release.get("persistentvolumeclaims")["items"]
    kept = [each["metadata"]["name"] for each in claims if "deletionTimestamp" not in each["metadata"]]
    assert kept == ([] if on_postgres else [f"{release.name}-watch"])
