"""Real Kafka, Postgres, PgBouncer and Alertmanager, each on a free loopback port in a folder of its own."""

import base64
import fcntl
import os
import re
import shutil
import signal
import socket
import ssl
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psycopg

from tests.support.fast import skip_if_no_servers
from tests.support.requirements import missing

CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache")) / "warpvane"
KAFKA_VERSION = "4.4.0"
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>test</groupId><artifactId>broker</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{KAFKA_VERSION}</version>
    </dependency>
    <dependency>
      <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
    </dependency>
  </dependencies>
</project>"""
_NO_AUTHORITIES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
_QUICK_START = (
    *("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xms256m"),
    *("-XX:+UnlockDiagnosticVMOptions", "-XX:-BytecodeVerificationRemote"),
)
# Postgres and PgBouncer refuse to run as root.
_UNPRIVILEGED = {"user": "postgres"} if os.geteuid() == 0 else {}


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def http_get(url, **options):
    """`httpx.get`, less the 50 ms in which it loads certificate authorities that plain HTTP never needs."""
    return httpx.get(url, verify=_NO_AUTHORITIES, trust_env=False, **options)


def wait_for(condition, what, timeout_s=90, every_s=0.05):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what() if callable(what) else what}"
        time.sleep(every_s)
    return result


class Server:
    def __init__(self, command, folder, is_ready, stop_signal, **options):
        skip_if_no_servers()
        self._command, self._options = [str(part) for part in command], options
        self._folder, self._is_ready, self._stop_signal = folder, is_ready, stop_signal
        self.start()

    @property
    def pid(self):
        return self._process.pid

    @property
    def status(self):
        """None while it runs."""
        return self._process.poll()

    def log(self):
        return (self._folder / "server.log").read_text(errors="replace")

    def start(self):
        with (self._folder / "server.log").open("w") as log:
            self._process = subprocess.Popen(
                self._command, stdout=log, stderr=log, cwd=self._folder, **self._options
            )
        try:
            wait_for(lambda: self._process.poll() is not None or self._is_ready(self), self.log)
            assert self._process.poll() is None, f"{self._command[0]} didn't start:\n{self.log()[-4000:]}"
        except BaseException:
            self.stop()
            raise

    def start_if_stopped(self):
        if self._process.poll() is not None:
            self.start()

    def send_signal(self, number):
        self._process.send_signal(number)

    def stop(self, number=None):
        self._process.send_signal(number or self._stop_signal)
        self._process.wait(60)


class _Borrowed:
    """A server that the user has started, as with docker-compose.yml. A test can use it, but not stop it."""

    def __init__(self, **place):
        vars(self).update(place)

    def __getattr__(self, name):
        if hasattr(Server, name):
            missing("a server of its own; unset TEST_KAFKA_PORT and TEST_POSTGRES_PORT")
        raise AttributeError(name)


@contextmanager
def scratch_folder(owner=None):
    with tempfile.TemporaryDirectory(prefix="warpvane-test-") as name:
        if owner:
            shutil.chown(name, owner)
        yield Path(name)


def run_checked(command, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def _kafka_jars():
    jars = CACHE / f"kafka-{KAFKA_VERSION}"
    if not jars.exists():
        if not shutil.which("mvn"):
            missing("Maven, to fetch Kafka (Debian: apt install maven)")
        CACHE.mkdir(parents=True, exist_ok=True)
        # Test processes start together, and one download is enough.
        with (CACHE / "kafka.lock").open("w") as lock, tempfile.TemporaryDirectory(dir=CACHE) as build:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not jars.exists():
                Path(build, "pom.xml").write_text(_POM)
                run_checked(
                    ["mvn", "-q", "-B", "dependency:copy-dependencies", "-DoutputDirectory=libs"],
                    cwd=build,
                    env={"MAVEN_OPTS": " ".join(_QUICK_START)} | os.environ,
                )
                Path(build, "libs").rename(jars)
    return jars


def _java_version():
    if not shutil.which("java"):
        return 0
    shown = subprocess.run(["java", "-version"], capture_output=True, text=True).stderr
    return int(match[1]) if (match := re.search(r'version "(\d+)', shown)) else 0


def kafka_java(warms_up=False):
    if _java_version() < 17:
        missing("Java 17 or later and Maven, to run Kafka (Debian: apt install default-jre-headless maven)")
    return ["java", "-Xmx768m", *([] if warms_up else _QUICK_START), "-cp", _kafka_jars() / "*"]


def start_kafka(java, config):
    command = [*java, "kafka.Kafka", config]
    return Server(command, config.parent, lambda s: "Kafka Server started" in s.log(), signal.SIGKILL)


@contextmanager
def kafka_broker(listener=None, extra=None, warms_up=False):
    """Its address is `address`. `listener` names more, and `extra` has the properties for them.

    Java's optimising compiler, concurrent collector and class verifier would only slow a short test.
    One that `warms_up` has them, as in service.
    """
    if (port := os.environ.get("TEST_KAFKA_PORT")) and not extra:
        yield _Borrowed(address=f"127.0.0.1:{port}")
        return
    java = kafka_java(warms_up)
    port, controller_port = free_ports(2)
    with scratch_folder() as folder:
        properties = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "controller.quorum.voters": f"1@127.0.0.1:{controller_port}",
            "controller.listener.names": "CONTROLLER",
            "listeners": f"PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}"
            + (f",{listener}" if listener else ""),
            "log.dirs": folder / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            "auto.create.topics.enable": "false",
            **(extra or {}),
        }
        if advertised := properties.get("advertised.listeners"):
            properties["advertised.listeners"] = f"PLAINTEXT://127.0.0.1:{port},{advertised}"
        config = folder / "server.properties"
        config.write_text("".join(f"{key}={value}\n" for key, value in properties.items()))
        cluster_id = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
        run_checked([*java, "kafka.tools.StorageTool", "format", "-c", config, f"--cluster-id={cluster_id}"])
        server = start_kafka(java, config)
        server.address = f"127.0.0.1:{port}"
        try:
            yield server
        finally:
            server.stop()


def _accepts(port, password=None):
    try:
        psycopg.connect(postgres_url(port, "postgres"), password=password, connect_timeout=2).close()
    except psycopg.OperationalError:
        return False
    return True


def postgres_url(port, database):
    return f"postgresql://postgres@127.0.0.1:{port}/{database}"


def new_database(port, template="template1"):
    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(postgres_url(port, "postgres"), autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name} TEMPLATE {template}")
    return postgres_url(port, name)


def drop_database(port, url):
    with psycopg.connect(postgres_url(port, "postgres"), autocommit=True) as connection:
        connection.execute(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


def postgres_programs():
    found = [*Path("/usr/lib/postgresql").glob("*/bin/initdb"), *filter(None, [shutil.which("initdb")])]
    if not found:
        missing("Postgres (Debian: apt install postgresql)")
    return Path(found[-1]).resolve().parent


@contextmanager
def postgres_server(password=None, flags=()):
    """With no `password`, it trusts everyone."""
    if (borrowed := os.environ.get("TEST_POSTGRES_PORT")) and not password:
        yield _Borrowed(port=int(borrowed))
        return
    programs, (port,) = postgres_programs(), free_ports(1)
    with scratch_folder(_UNPRIVILEGED.get("user")) as folder:
        login = ["--auth=trust"]
        if password:
            (folder / "password").write_text(password)
            login = ["--auth=scram-sha-256", "--pwfile=password"]
        initdb = [
            programs / "initdb",
            "-D",
            "data",
            "-U",
            "postgres",
            "-E",
            "UTF8",
            "--locale=C",
            "--no-sync",
        ]
        run_checked([*initdb, *login], cwd=folder, **_UNPRIVILEGED)
        command = [programs / "postgres", "-D", "data", "-p", port, "-h", "127.0.0.1", "-k", folder, "-F"]
        command += flags
        server = Server(command, folder, lambda _: _accepts(port, password), signal.SIGINT, **_UNPRIVILEGED)
        server.port = port
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def postgres_standby(primary_port):
    """A real replica of the server as it is now."""
    programs, (port,) = postgres_programs(), free_ports(1)
    with scratch_folder(_UNPRIVILEGED.get("user")) as folder:
        copy = [programs / "pg_basebackup", "-D", "data", "--checkpoint=fast", "--no-sync", "-R"]
        run_checked([*copy, "-d", postgres_url(primary_port, "postgres")], cwd=folder, **_UNPRIVILEGED)
        command = [programs / "postgres", "-D", "data", "-p", port, "-h", "127.0.0.1", "-k", folder, "-F"]
        server = Server(command, folder, lambda _: _accepts(port), signal.SIGINT, **_UNPRIVILEGED)
        server.port = port
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def pgbouncer(postgres_port, pool_size=1):
    """One server connection for all clients, which shows any reliance on a session at once."""
    if not (program := shutil.which("pgbouncer", path=f"{os.environ['PATH']}:/usr/sbin")):
        missing("PgBouncer (Debian: apt install pgbouncer)")
    (port,) = free_ports(1)
    with scratch_folder(_UNPRIVILEGED.get("user")) as folder:
        (folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={postgres_port} user=postgres\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            f"auth_type = any\npool_mode = transaction\ndefault_pool_size = {pool_size}\n"
            "server_login_retry = 1\n"
        )
        server = Server(
            [program, "pgbouncer.ini"], folder, lambda _: _accepts(port), signal.SIGKILL, **_UNPRIVILEGED
        )
        server.port = port
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def alertmanager(resolve_timeout_s, webhook_url=None):
    if not (program := shutil.which("prometheus-alertmanager") or shutil.which("alertmanager")):
        missing("Alertmanager (Debian: apt install prometheus-alertmanager)")
    (port,) = free_ports(1)
    url = f"http://127.0.0.1:{port}"

    def is_ready(_):
        with suppress(httpx.TransportError):
            return http_get(f"{url}/api/v2/alerts").is_success

    receivers = f"{{url: '{webhook_url}'}}" if webhook_url else ""
    with scratch_folder() as folder:
        (folder / "config.yml").write_text(
            f"global: {{resolve_timeout: {resolve_timeout_s}s}}\n"
            "route: {receiver: people, group_by: [incident], group_wait: 0s, group_interval: 100ms}\n"
            f"receivers: [{{name: people, webhook_configs: [{receivers}]}}]\n"
        )
        # With no cluster address it gossips on no interface.
        flags = ["--config.file=config.yml", "--storage.path=data", "--cluster.listen-address="]
        server = Server(
            [program, *flags, f"--web.listen-address=127.0.0.1:{port}"], folder, is_ready, signal.SIGKILL
        )
        server.url = url
        try:
            yield server
        finally:
            server.stop()
