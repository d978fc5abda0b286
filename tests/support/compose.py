"""Plays the Docker engine's part for docker-compose.yml, as Compose itself reads that file."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from graphlib import TopologicalSorter
from pathlib import Path

import psycopg

from tests.support import services
from tests.support.conda import deploy_tool
from tests.support.containers import ENTRYPOINT, Container
from tests.support.requirements import ROOT
from tests.support.services import Server, free_ports, run_checked, wait_for

_SETTINGS = "deploy/compose/warpvane.toml"


def read_compose_file(folder, alerts="", **variables):
    """From a copy, so that a developer's own .env and alerts.env play no part."""
    (folder / _SETTINGS).parent.mkdir(parents=True)
    for name in ("docker-compose.yml", _SETTINGS):
        shutil.copy(ROOT / name, folder / name)
    if alerts:
        (folder / "deploy/compose/alerts.env").write_text(alerts)
    command = [deploy_tool("docker-compose"), "--profile", "gpu", "config", "--format", "json"]
    bare = {"PATH": os.environ["PATH"], "HOME": str(folder)}
    shown = run_checked(command, cwd=folder, env=bare | {key: str(each) for key, each in variables.items()})
    return json.loads(shown.replace("$$", "$"))["services"]


class Stack(ExitStack):
    """`stand_ins` has more variables for a service that needs hardware."""

    def __init__(self, folder, alerts="", stand_ins=None):
        super().__init__()
        self._folder, self._stand_ins = folder, stand_ins or {}
        self.kafka_port, self.dashboard_port, inner_port, controller_port = free_ports(4)
        self._kafka_ports = {"19092": inner_port, "9093": controller_port}
        self._hosts = {"kafka:19092": f"127.0.0.1:{inner_port}"}
        ports = {"KAFKA_PORT": self.kafka_port, "DASHBOARD_PORT": self.dashboard_port}
        self.services = read_compose_file(folder / "project", alerts, **ports)
        self.containers, self.running, self.ours = {}, {}, {}

    def up(self):
        """Side by side, each as soon as what it depends on is there."""
        needs = {name: service.get("depends_on", {}) for name, service in self.services.items()}
        awaited = {
            name for own in needs.values() for name, how in own.items() if "completed" in how["condition"]
        }
        servers, started = {"kafka": self._start_kafka, "postgres": self._start_postgres}, {}

        def start(name):
            for other in needs[name]:
                started[other].result()
            if name in servers:
                servers[name]()
                self._wait_until_healthy(name)
            elif name in awaited:
                self._create(name).run()
            else:
                self.running[name] = self.ours[name] = self._create(name).start()

        try:
            with ThreadPoolExecutor(len(needs)) as pool:
                for name in TopologicalSorter(needs).static_order():
                    started[name] = pool.submit(start, name)
        finally:
            self.callback(self._stop_ours)
        for each in started.values():
            each.result()
        for name in self.ours:
            self._wait_until_healthy(name)

    def _stop_ours(self):
        with ThreadPoolExecutor() as pool:
            list(pool.map(Server.stop, self.ours.values()))

    def volume(self, name):
        (path := self._folder / "volumes" / name).mkdir(parents=True, exist_ok=True)
        return path

    def _wait_until_healthy(self, name):
        kind, *check = self.services[name]["healthcheck"]["test"]
        assert kind == "CMD"
        server, container = self.running[name], self.containers[name]
        wait_for(lambda: server.status is not None or container.succeeds(check), server.log, 180, 0.5)
        assert server.status is None, server.log()

    def _create(self, name, **places):
        service = self.services[name]
        published = {str(each["target"]): each["published"] for each in service.get("ports", ())}
        # Each container has a network of its own, and so its own port 8470.
        places = {"8470": free_ports(1)[0], **published, **self._hosts, **places}
        mounts = service["volumes"]
        places |= {each["target"]: self.volume(each["source"]) for each in mounts if each["type"] == "volume"}
        files = {each["target"]: Path(each["source"]) for each in mounts if each["type"] == "bind"}
        copies = {target: self._folder / name / source.name for target, source in files.items()}
        command = [*(service.get("entrypoint") or ENTRYPOINT), *(service.get("command") or ())]
        made = Container(self._folder / name, command, service.get("environment", {}), places | copies)
        for target, source in files.items():
            copies[target].write_text(made.moved(source.read_text()))
        made.environment |= self._stand_ins.get(name, {})
        self.containers[name] = made
        return made

    def _start_kafka(self):
        """With the class that turns the variables into a broker's files in Apache's image."""
        made, java = self._create("kafka", **self._kafka_ports), services.kafka_java()
        for name in ("server.properties", "log4j2.yaml", "tools-log4j2.yaml"):
            (made.folder / name).touch()
        folders = [f"--{kind}-configs-dir={made.folder / kind}" for kind in ("default", "mounted")]
        setup = ["kafka.docker.KafkaDockerWrapper", "setup", *folders, f"--final-configs-dir={made.folder}"]
        run_checked([*java, *setup], env=made.environment)
        self.running["kafka"] = services.start_kafka(java, made.folder / "server.properties")
        self.callback(self.running["kafka"].stop)

    def _start_postgres(self):
        """As its image does with these two variables."""
        container = self._create("postgres")
        variables, flags = container.environment, container.command[container.command.index("postgres") + 1 :]
        assert variables.keys() == {"PATH", "POSTGRES_DB", "POSTGRES_PASSWORD_FILE"}
        password = Path(variables["POSTGRES_PASSWORD_FILE"]).read_text().strip()
        self.running["postgres"] = server = self.enter_context(services.postgres_server(password, flags))
        url = services.postgres_url(server.port, "postgres")
        with psycopg.connect(url, password=password, autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {variables['POSTGRES_DB']}")
        self._hosts["postgres:5432"] = f"127.0.0.1:{server.port}"
        made = self._create("postgres", **{"5432": server.port})
        made.environment["PATH"] += f":{services.postgres_programs()}"
