"""Stands in for the worker and for the passing of time, around the real store and notifier."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

from msgspec.structs import replace

from schemas.clock import to_ms
from schemas.incidents import Change, Fault, GpuRef, Incident, Series, Severity
from schemas.store import Commit, Output
from schemas.text import digest
from sinks import clock
from sinks.database.store import SqlStore
from sinks.ledger.prices import Prices, PriceSettings
from tests.support.commands import run
from tests.support.scenarios import H100
from warpvane.services.alerting import make_routes, open_notifier
from warpvane.settings.all import load_settings

DOWN = (503, {}, "")


def channel(name, type, url="", **more):
    return _table("channels", {"name": name, "type": type, "url": url, **more})


def route(to, **more):
    return _table("routes", {"to": to, **more})


def _table(name, values):
    return f"[[notify.{name}]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in values.items())


def story(webhook):
    """Each event's type, and its incident's workload or its summary's size."""
    return [
        (
            "reminder"
            if event.get("reminder")
            else event["type"].removeprefix("warpvane.").removeprefix("incident."),
            len(event["data"]["incident_ids"])
            if "incident_ids" in event["data"]
            else event["data"]["workload"],
        )
        for event in webhook.received
    ]


def _owned(id, faults):
    return tuple(replace(each, incident_id=each.incident_id or id) for each in faults)


class Fleet:
    def __init__(self, database, url, monkeypatch):
        self.database, self.incidents = database, {}
        self._store = SqlStore(database, Prices(PriceSettings()))
        self._ahead = timedelta()
        self._file = Path("warpvane.toml")
        self._loop = asyncio.new_event_loop()
        self._notifying = None
        fleet = self

        class Later(datetime):
            @classmethod
            def now(cls, zone):
                return datetime.now(zone) + fleet._ahead

        monkeypatch.setattr(clock, "datetime", Later)
        monkeypatch.setenv("WARPVANE_DATABASE_URL", url)
        monkeypatch.setenv("WARPVANE_CONFIG", str(self._file))
        self.configure()

    @property
    def now(self):
        return datetime.now(UTC) + self._ahead

    def configure(self, *tables, **settings):
        """Also restarts the notifier."""
        self._stop()
        settings = {"publish_anomalies": False, "digest_at": ""} | settings
        lines = [f"{key} = {json.dumps(value)}\n" for key, value in settings.items()]
        self._file.write_text("".join(["[notify]\n", *lines, *tables]))

    def _stop(self):
        if self._notifying:
            self._loop.run_until_complete(self._notifying.__aexit__(None, None, None))
        self._notifying = None

    def close(self):
        self._stop()
        self._loop.close()

    def tick(self, seconds=0):
        """Let that long pass, and then `notify` do all that is due."""
        self.skip(seconds)
        if self._notifying is None:
            settings = load_settings(self._file, {}, {})
            self._notifying = open_notifier(self.database, make_routes(settings.notify), settings=settings)
            self.notifier = self._loop.run_until_complete(self._notifying.__aenter__())
        while self.notifier.decide():
            pass
        self._send()

    def turn(self):
        """One turn of a running `notify`, which skips what nothing calls for. True if more rows wait."""
        more = self.notifier.turn()
        self._send()
        return more

    def _send(self):
        for sender in self.notifier.senders:
            while self._loop.run_until_complete(sender.step()) and not sender.queue.failures:
                self.skip(sender.queue.channel.gap_s)

    def settle(self):
        """Long enough for a summary's wait, and for any back-off."""
        for seconds in (0, 61, 16):
            self.tick(seconds)

    def skip(self, seconds):
        self._ahead += timedelta(seconds=seconds)

    def open(self, *workloads, **fields):
        made = [self._new(name, fields) for name in workloads]
        self._commit([Change("opened", each) for each in made])
        return made[0].id

    def _new(self, name, fields):
        now, clocks = self.now, (1900.0, 1890.0, None, 1500.0, 1510.0)
        usual = {
            "id": digest(name, now),
            "cluster": "prod",
            "kind": "throttling",
            "subject": name,
            "revision": 1,
            "severity": Severity.WARNING,
            "blame": "hardware",
            "workload": name,
            "namespace": "ml",
            "nodes": ("gpu-7",),
            "gpus": (GpuRef("gpu-7", 3, "GPU-abc"),),
            "summary": f"GPU 3 on gpu-7 runs 21% below its peers, which slows {name}.",
            "action": "Unlock it with `nvidia-smi -i 3 --reset-gpu-clocks`.",
            "evidence": (Series("its clock", "MHz", now, 30, clocks),),
            "blocked_gpus": 8,
            "lost_gpu_hours": {H100: 1.0},
            "losing_gpus": {H100: 2.0},
            **dict.fromkeys(("started_at", "opened_at", "updated_at"), now),
        }
        return Incident(**usual | fields)

    def change(self, name, new_revision=True, **fields):
        self.skip(6)
        before = self.incidents[name]
        after = replace(before, revision=before.revision + new_revision, updated_at=self.now, **fields)
        self._commit([Change("changed", after)], new_revision)

    def fault(self, node="gpu-7", index=3, **fields):
        """An Xid 79 that is raised just now. With no `link`, it belongs to the incident that gets it."""
        usual = {
            "incident_id": f"{node}-{fields.get('kind', 'xid')}" if fields.get("link") else "",
            "kind": "xid",
            "node": node,
            "gpus": () if index is None else (GpuRef(node, index),),
            "severity": Severity.CRITICAL,
            "blame": "hardware",
            "cause": "Xid 79",
            "action": f"Drain {node} and reset the GPU (`nvidia-smi -r -i {index}`).",
            "started_at": self.now,
            "raised_at": self.now,
        }
        return Fault(**usual | fields)

    def open_fault(self, name, fault=None, *others):
        """An incident whose own fields are those of its first fault."""
        fault, id = fault or self.fault(), digest(name, self.now)
        same = "kind", "gpus", "severity", "blame", "cause", "action", "workload", "namespace", "team"
        fields = {field: getattr(fault, field) for field in same}
        fields |= {"nodes": (fault.node,), "summary": "A GPU has failed.", "last_seen_at": self.now}
        return self.open(name, id=id, faults=_owned(id, [fault, *others]), **fields)

    def add_faults(self, name, *faults, **fields):
        before = self.incidents[name]
        self.change(name, faults=(*before.faults, *_owned(before.id, faults)), **fields)

    def reopen(self, name, **fields):
        again = {"occurrences": self.incidents[name].occurrences + 1, "returned_at": self.now}
        self.change(name, resolved_at=None, resolution=None, **again | {"muted": None} | fields)

    def resolve(self, *names):
        ended = {
            "resolved_at": self.now,
            "updated_at": self.now,
            "resolution": "recovered",
            "losing_gpus": {},
        }
        found = (self.incidents[name] for name in names)
        self._commit(
            [Change("resolved", replace(each, revision=each.revision + 1, **ended)) for each in found]
        )

    def _commit(self, changes, are_revisions=True):
        """As a new owner each time, which must find its open incidents just as it left them."""
        claim = self._store.claim("prod")
        assert {each.subject: each for each in claim.open_incidents} == {
            name: each for name, each in self.incidents.items() if not each.resolved_at
        }
        recent = {each.id: each for each in claim.recent_incidents}
        for each in self.incidents.values():
            if each.resolution == "recovered" and self.now - each.resolved_at < timedelta(days=1):
                assert recent[each.id] == each
        output = Output(changes * are_revisions, {each.incident.id: each.incident for each in changes})
        self._store.commit(
            Commit("prod", claim.epoch, claim.offset, claim.offset + 1, to_ms(self.now), output, [], None)
        )
        self.incidents |= {each.incident.subject: each.incident for each in changes}

    def command(self, *arguments):
        done = run(*arguments)
        assert done.returncode == 0, done.stderr
        return done.stdout
