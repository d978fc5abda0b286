"""Small fleets whose bills can be worked out by hand, and the commands that read them."""

import csv
import io
from contextlib import closing
from datetime import datetime
from pathlib import Path

from schemas.clock import to_ms
from schemas.cluster import ClusterNode, ClusterState
from schemas.events import Binding, Bindings, GpuInfo, Inventory, Samples, Timed, as_recording
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from stream_jobs.runner import ClusterRunner
from tests.support.commands import run, run_json
from tests.support.scenarios import H100
from warpvane.settings.all import load_settings


def job(name, *gpus, share=None, namespace="ml", **fields):
    return Binding(
        name, tuple(map(str, gpus)), name, namespace, shares=(share,) * len(gpus) if share else (), **fields
    )


def listed_node(name="n1", state="ready", **fields):
    return ClusterNode(name=name, state=state, **fields)


def _name(row, by):
    """Empty for the time that nobody held."""
    return row[by.replace("-", "_")].replace("(unallocated)", "")


class Books:
    """Minutes count from `start`. Each `book` reads the whole log with a new worker and today's settings."""

    def __init__(self, url, folder, start="2026-03-02T09:00Z"):
        self.url, self.config = url, Path(folder) / "books.toml"
        self.start_ms, self._events = to_ms(datetime.fromisoformat(start)), []
        self.settings("")

    def settings(self, text):
        self.config.write_text(text)
        return self

    def at(self, minute, event):
        self._events.append(Timed(self.start_ms + round(minute * 60_000), event))
        return self

    def cluster(self, minute, *objects):
        return self.at(minute, ClusterState(0, 1, objects))

    def node(self, first, last, gpus=1, name="n1", model=H100, pool="", every_s=60, pct=lambda minute: 80):
        ids = tuple(map(str, range(gpus)))
        infos = tuple(GpuInfo(id, int(id), model=model, memory_total_mib=80_000) for id in ids)
        self.at(first, Inventory(name, infos, pool)).hold(first, node=name)
        for second in range(first * 60, last * 60 + 1, every_s):
            values = [pct(second / 60), 500] * gpus
            self.at(second / 60, Samples(name, every_s * 1000, ids, ("utilization_pct", "power_w"), values))
        return self

    def hold(self, minute, *bindings, node="n1"):
        """From just after that minute's sample, which speaks for the time before it."""
        return self.at(minute, Bindings(node, bindings))

    def book(self, cluster="test"):
        settings = load_settings(self.config, {}, {})
        log = list(as_recording(sorted(self._events, key=lambda each: each.time_ms), "books"))
        with closing(Database(self.url)) as database:
            database.migrate()
            runner = ClusterRunner(cluster, SqlStore(database, settings.price_list()), settings.detection)
            for record in log[runner.next_offset :]:
                runner.feed_record(record)
            runner.commit()
        self._events = []
        return self

    def command(self, *arguments):
        return ["cost", *arguments, "--database", self.url, "--config", self.config]

    def text(self, *arguments):
        done = run(*self.command(*arguments))
        assert done.returncode == 0, done.stderr
        return done.stdout

    def json(self, *arguments):
        return run_json(*self.command(*arguments))

    def csv(self, *arguments, form="csv"):
        return list(csv.DictReader(io.StringIO(self.text(*arguments, "--format", form), newline="")))

    def bill(self, *arguments, by="workload"):
        """The cents of each line by state, leaving out what is nothing."""
        states = "busy", "idle", "unmeasured", "unallocated", "unavailable"
        return {
            _name(row, by): {state: row[state] for state in states if float(row[state])}
            for row in self.csv("--by", by, *arguments)
        }

    def totals(self, *arguments, by="workload"):
        return {_name(row, by): row["total"] for row in self.csv("--by", by, *arguments)}
