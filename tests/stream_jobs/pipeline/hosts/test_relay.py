"""A relay from Prometheus beside the nodes' own collectors."""

import pytest
from msgspec.structs import replace

from schemas.events import RELAY_RUN_PREFIX, Message, Record, RecordingEnded, SourceStatus, Timed
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.runner import MemoryRun
from tests.support.scenarios import Scenario, alerts_in, at_minute

MINUTES, RELAY = 40, f"{RELAY_RUN_PREFIX}1"


def sent(run, events, name=None):
    named = (each._replace(event=replace(each.event, node=name)) if name else each for each in events)
    return [
        Record(time_ms, Message(1, run, seq, 0, event, time_ms - at_minute(0)))
        for seq, (time_ms, event, _) in enumerate(sorted(named, key=lambda each: each.time_ms))
    ]


def judged(*logs):
    log = sorted((record for log in logs for record in log), key=lambda each: each.time_ms)
    return MemoryRun("test", DetectionSettings()).run(
        [*log, *sent("end", [Timed(at_minute(MINUTES), RecordingEnded())])]
    )


def node(name="n1", every_s=30):
    return Scenario(MINUTES, 2, every_s, node=name)


@pytest.mark.parametrize("own_name", ["n1", "n1.example.com"])
@pytest.mark.parametrize("absent", [(0, 0), (0, 10), (25, MINUTES + 1)])
def test_a_node_with_its_own_collector_is_counted_once(own_name, absent):
    relayed = sent(RELAY, [*node().xid(15.4, 48).events(), *node("n2").events()])
    run = judged(sent("own", node(every_s=10).xid(15, 48).silent(*absent).events(), own_name), relayed)
    assert sum(each.gpu_ms for each in run.ledger()) == 4 * MINUTES * 60_000
    (incident,) = run.incidents()
    alone = judged(sent("own", node(every_s=10).xid(15, 48).events(), own_name)).incidents()[0]
    assert (incident.kind, incident.facts) == ("xid", alone.facts)


def test_while_the_source_fails_only_nodes_with_collectors_can_be_silent():
    failing = [Timed(at_minute(minute), SourceStatus("p", "it is down")) for minute in range(12, MINUTES)]
    run = judged(
        sent(RELAY, [*node().silent(10, MINUTES + 1).events(), *failing]),
        sent("a", node("alive").events()),
        sent("d", node("dead").silent(20, MINUTES + 1).events()),
    )
    assert alerts_in(run.incidents()) == [("node_silent", [])]
    assert run.incidents()[0].nodes == ("dead",)
