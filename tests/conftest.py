import gc
import os
import shutil
from contextlib import closing

import pytest
from hypothesis import HealthCheck, settings

from sinks.database.connection import Database
from tests.support import dashboard_fleet, fast, lanes, receivers, services
from tests.support.alerting import Fleet
from tests.support.browser import chromium
from tests.support.deployment import Deployment
from tests.support.kubernetes import kubernetes_cluster
from tests.support.kubernetes_namespace import KubeNamespace
from tests.support.node import FakeKubelet, FakeNode, build_driver
from tests.support.reclaim_cluster import ReclaimCluster
from tests.support.secured_kafka import Account, secured_broker

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=30,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Trades memory for less garbage collection in Kubernetes's servers.
os.environ.setdefault("GOGC", "400")


# First, so that `-m` sees the marks.
@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    fast.choose(config, items)
    lanes.deal(items)


def pytest_terminal_summary(terminalreporter):
    if os.environ.get("TEST_RECORD_SLOW"):
        fast.record_slow_tests(report for reports in terminalreporter.stats.values() for report in reports)


def pytest_collection_finish():
    """Every test's module is loaded by now, and the search for cycles would go through them all."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path):
    for name in [
        name
        for name in os.environ
        if name.startswith("WARPVANE_") or name in ("FORCE_COLOR", "KUBERNETES_SERVICE_HOST")
    ]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write(tmp_path):
    def write(content, name="input.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture(scope="session")
def kafka():
    with services.kafka_broker() as server:
        yield server


@pytest.fixture(scope="session")
def secured_kafka():
    with secured_broker() as broker:
        yield broker


@pytest.fixture
def account(secured_kafka, postgres_url, monkeypatch, tmp_path):
    return Account(secured_kafka, postgres_url, monkeypatch, tmp_path)


@pytest.fixture(scope="session")
def postgres():
    # Autovacuum would visit every past test's database once a minute.
    with services.postgres_server(flags=["--autovacuum=off"]) as server:
        yield server


@pytest.fixture
def postgres_url(postgres, request):
    """Of an empty database, unless the test also asks for one of the fixtures that would migrate it."""
    is_empty = {"database", "fleet"}.isdisjoint(request.fixturenames)
    template = "template1" if is_empty else request.getfixturevalue("migrated_template")
    yield (url := services.new_database(postgres.port, template))
    # Dropped this soon, its files never reach the disk. Kept, they would add up to gigabytes.
    services.drop_database(postgres.port, url)


@pytest.fixture(scope="session")
def migrated_template(postgres):
    url = services.new_database(postgres.port)
    with closing(Database(url)) as opened:
        opened.migrate()
    return url.rpartition("/")[2]


@pytest.fixture(params=["sqlite", "postgres"])
def database_url(request, tmp_path):
    return (
        f"sqlite:///{tmp_path}/test.db"
        if request.param == "sqlite"
        else request.getfixturevalue("postgres_url")
    )


@pytest.fixture
def database(database_url, request):
    if database_url.startswith("sqlite"):
        # Copying the tables is much quicker than making them.
        shutil.copy(request.getfixturevalue("migrated_file"), database_url.removeprefix("sqlite:///"))
    with closing(Database(database_url)) as opened:
        opened.migrate()
        yield opened


@pytest.fixture(scope="session")
def migrated_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("migrated") / "test.db"
    with closing(Database(f"sqlite:///{path}")) as opened:
        opened.migrate()
    return path


@pytest.fixture
def one_database(migrated_file, tmp_path):
    with closing(Database(f"sqlite:///{shutil.copy(migrated_file, tmp_path)}")) as opened:
        yield opened


@pytest.fixture(scope="session")
def dashboard_db_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("campus") / "fleet.db"
    with closing(Database(f"sqlite:///{path}")) as opened:
        dashboard_fleet.fill(opened)
    return path


@pytest.fixture
def dashboard_db_url(dashboard_db_file, tmp_path):
    return f"sqlite:///{shutil.copy(dashboard_db_file, tmp_path)}"


@pytest.fixture
def webhook():
    with receivers.receiver() as server:
        yield server


@pytest.fixture
def slack():
    with receivers.receiver(receivers.like_slack) as server:
        yield server


@pytest.fixture
def slack_api():
    with receivers.receiver(receivers.SlackApi()) as server:
        yield server


@pytest.fixture
def pagerduty():
    with receivers.receiver(receivers.PagerDuty()) as server:
        yield server


@pytest.fixture
def fleet(postgres_url, monkeypatch):
    with closing(Database(postgres_url)) as opened:
        opened.migrate()
        with closing(Fleet(opened, postgres_url, monkeypatch)) as made:
            yield made


@pytest.fixture
def deployment(kafka, postgres_url, monkeypatch):
    return Deployment(kafka.address, postgres_url, monkeypatch)


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    return build_driver(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def node(driver, monkeypatch):
    # Not under tmp_path, which can be too long for a socket's name.
    with services.scratch_folder() as folder:
        made = FakeNode(folder, driver)
        for name, value in (made.environment() | {"WARPVANE_WEB_PORT": "0"}).items():
            monkeypatch.setenv(name, value)
        yield made


@pytest.fixture
def kubelet(node):
    with FakeKubelet().serving(node.socket) as serving:
        yield serving


@pytest.fixture(scope="session")
def kubernetes():
    with kubernetes_cluster() as cluster:
        yield cluster


@pytest.fixture
def kube(kubernetes, tmp_path):
    with closing(KubeNamespace(kubernetes, tmp_path)) as made:
        yield made


@pytest.fixture
def reclaim_cluster(kube, one_database, monkeypatch):
    with closing(Fleet(one_database, f"sqlite:///{one_database.name}", monkeypatch)) as fleet:
        yield ReclaimCluster(kube, fleet, monkeypatch)


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched
