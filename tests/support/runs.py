"""Made-up jobs that end in some way, and the attempts that a log leads to."""

import json

import msgspec
from msgspec.structs import replace

from schemas.cluster import ClusterState
from schemas.events import Bindings, Message, Record, Status, Timed, as_recording
from stream_jobs.pipeline.clock.clocked_pipeline import ClockedPipeline
from stream_jobs.pipeline.settings import DetectionSettings
from tests.support.queues import node, pod
from tests.support.scenarios import Scenario, at_minute

EXIT_MINUTE = 14


def job_node(minutes=21, status=None, until=EXIT_MINUTE, name="n1"):
    """The pod train-1 has GPUs 0 and 1 of a node's three until its exit."""
    scenario = Scenario(minutes, 3, 30, node=name).held_by(None, gpus=[2]).held_by(None, until)
    scenario.set(gpus=[2], utilization_pct=0, power_w=70).set(until, utilization_pct=0, power_w=70)
    return scenario.event(0, status or Status(name, ()))


def log_of(changes, *scenarios, nodes=("n1",), pool="train", **of_nodes):
    """`changes` has the cluster's pods from each minute on. A scenario's runs are named after pods."""
    listed = tuple(node(name, pool=pool, **of_nodes) for name in nodes)
    events = [Timed(at_minute(at), ClusterState(0, 1, (*listed, *pods))) for at, pods in changes.items()]
    for time_ms, event, age_ms in (each for scenario in scenarios for each in scenario.events()):
        if isinstance(event, Bindings):
            event = replace(event, bindings=tuple(replace(each, pod=each.run) for each in event.bindings))
        events.append(Timed(time_ms, event, age_ms))
    return list(as_recording(sorted(events, key=lambda each: each.time_ms), "test"))


def ending(code, reason="Error", at=EXIT_MINUTE, **more):
    """train-1 waits for a minute, runs, exits so, and is then deleted."""
    own = {"created_ms": at_minute(-1), "started_ms": at_minute(0)}
    exit = {"state": "finished", "exit_code": code, "exit_reason": reason}
    return {
        0: [pod("train-1", 2, "n1", **own)],
        at: [pod("train-1", 2, "n1", **own | exit | more)],
        at + 1: [],
    }


def attempts_of(records):
    pipeline = ClockedPipeline("test", DetectionSettings())
    for record in records:
        pipeline.feed(record)
    found = filter(None, pipeline.take_output().attempts.values())
    return sorted(found, key=lambda each: (each.started_ms, each.restarts))


def watchers_log(path):
    """What a watcher has written with --output."""
    lines = path.read_bytes().split(b"\n")[:-1]
    return [
        Record(each["time_ms"], msgspec.convert(each["message"], Message)) for each in map(json.loads, lines)
    ]
