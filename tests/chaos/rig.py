"""Kafka, Postgres behind PgBouncer, collectors, workers and `notify`, restarted as a supervisor would."""

import os
import re
import signal
import subprocess
import sys
import time
from contextlib import closing, suppress
from itertools import count

import httpx
import psycopg

from schemas.kafka import KafkaSettings
from tests.chaos.feeder import Feeder
from tests.support import services
from tests.support.alerting import channel
from tests.support.node import FakeNode, build_driver
from tests.support.receivers import receiver

LIVE, SIMULATED = "live", ("east", "west", "north")
SESSION_S = 3


class Service:
    def __init__(self, name, command, environment, folder):
        self.name, self.log = name, folder / f"{name}.log"
        (self.port,) = services.free_ports(1)
        own = {"WARPVANE_SERVICE_LISTEN": str(self.port)}
        if url := environment.get("WARPVANE_DATABASE_URL"):
            own["WARPVANE_DATABASE_URL"] = f"{url}?application_name={name}"
        self._command, self._environment = command, environment | own
        self.start()

    def start(self):
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self._command, stdout=log, stderr=log, env=self._environment)

    def get(self, path):
        """Empty unless it answers 200."""
        with suppress(httpx.TransportError):
            answer = services.http_get(f"http://127.0.0.1:{self.port}{path}", timeout=2)
            return answer.text if answer.is_success else ""
        return ""

    def clusters(self):
        return re.findall(r'warpvane_worker_lag_records\{cluster="(\w+)"', self.get("/metrics"))

    def kill(self):
        self.process.kill()
        self.process.wait()


class Rig:
    def __init__(self, stack, chance, gpus, parts, fenced):
        self.chance, self.problems, self.xids_logged = chance, [], 0
        self.folder = stack.enter_context(services.scratch_folder())
        self.broker = stack.enter_context(services.kafka_broker())
        self.postgres = stack.enter_context(services.postgres_server())
        self.bouncer = stack.enter_context(services.pgbouncer(self.postgres.port, pool_size=10))
        self.webhook = stack.enter_context(receiver())
        self.kafka = KafkaSettings(self.broker.address)
        for name in ("chaos", "calm"):
            self.sql("postgres", f"CREATE DATABASE {name}")
        config = self.folder / "warpvane.toml"
        config.write_text(
            f'[kafka]\nbootstrap_servers = "{self.broker.address}"\nrequest_timeout_s = 5\n'
            '[service]\nlog_format = "json"\n'
            f"[worker]\nsession_timeout_s = {SESSION_S}\ndiscover_every_s = 1\n"
            "commit_every_s = 1\nsnapshot_every_s = 7\n"
            "[notify]\ntimeout_s = 3\n" + channel("webhook", "webhook", self.webhook.url, summaries=False)
        )
        outside = {name: value for name, value in os.environ.items() if not name.startswith("WARPVANE_")}
        self._environment = outside | {"WARPVANE_CONFIG": str(config), "no_proxy": "127.0.0.1"}
        self._pooled = {"WARPVANE_DATABASE_URL": services.postgres_url(self.bouncer.port, "chaos")}
        self._module = "warpvane" if fenced else "tests.chaos.unfenced"
        self.feeder = stack.enter_context(closing(Feeder(self.kafka, SIMULATED, gpus, parts, chance)))

        self.running, self._numbers = [], count(1)
        stack.callback(lambda: [each.kill() for each in self.running])
        driver, self.nodes = build_driver(stack.enter_context(services.scratch_folder())), []
        for name, batch_s in (("gpu-1", "0"), ("gpu-2", "10")):
            self.nodes.append(node := FakeNode(stack.enter_context(services.scratch_folder()), driver))
            # Their GPUs have the same made-up UUIDs, so only this says that they are two machines.
            node.write("proc/sys/kernel/random/boot_id", f"boot-of-{name}\n")
            own = node.environment(interval_s=2, watchdog_s=30)
            own |= {"WARPVANE_COLLECT_NODE": name, "WARPVANE_COLLECT_BATCH_S": batch_s}
            self._start("collector", "warpvane", ["collect", "--cluster", LIVE], own)
        for _ in range(3):
            self.add_worker()
        self._start("notify", "warpvane", ["notify"], self._pooled)
        self.wait(lambda: all(each.get("/readyz") for each in self.running), "the services to be ready")

    def _start(self, role, module, arguments, environment):
        command = [sys.executable, "-m", module, *arguments]
        name = f"{role}-{next(self._numbers)}"
        self.running.append(Service(name, command, self._environment | environment, self.folder))

    def add_worker(self):
        self._start("worker", self._module, ["process"], self._pooled)

    def those(self, role):
        return [each for each in self.running if each.name.startswith(role)]

    def url(self, database):
        return services.postgres_url(self.postgres.port, database)

    def sql(self, database, query):
        with psycopg.connect(self.url(database), autocommit=True) as connection:
            cursor = connection.execute(query)
            return cursor.fetchall() if cursor.description else None

    def pause(self, seconds):
        until_s = time.monotonic() + seconds
        while True:
            self._supervise()
            if time.monotonic() >= until_s:
                return
            time.sleep(0.1)

    def _supervise(self):
        for each in self.running:
            if (status := each.process.poll()) is not None:
                # A service exits 2 if Kafka or the database is away just as it starts.
                if status not in (2, -signal.SIGKILL):
                    self.problems.append(f"{each.name} exited with {status}")
                each.start()

    def wait(self, condition, what, timeout_s=180):
        return services.wait_for(lambda: self.pause(0.1) or condition(), what, timeout_s)

    def stop(self, service):
        """With SIGTERM, once it is far enough along to be listening for that."""
        self.wait(lambda: service.get("/healthz"), f"{service.name} to be healthy")
        service.process.terminate()
        if status := service.process.wait(90):
            self.problems.append(f"{service.name} exited with {status} on SIGTERM")
        self.running.remove(service)

    def drain(self, command, database, **variables):
        environment = self._environment | {"WARPVANE_DATABASE_URL": self.url(database), **variables}
        with (self.folder / f"{database}-{command}.log").open("a") as log:
            arguments = [sys.executable, "-m", "warpvane", command, "--drain"]
            if status := subprocess.run(
                arguments, stdout=log, stderr=log, env=environment, timeout=600
            ).returncode:
                self.problems.append(f"{command} --drain on {database} exited with {status}")
