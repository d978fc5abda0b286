"""Routes and silences by user, team and pool, which must leave hardware faults with the platform."""

from datetime import timedelta

import pytest
from msgspec.structs import replace

from sinks.alerts.operators import is_for_operators
from sinks.alerts.routes import Routes
from sinks.alerts.silences import Silence, Silences
from sinks.incidents.matching import Matcher
from sinks.settings import ChannelSettings, NotifySettings, Route
from tests.support.multi_fault_alert import BEGAN, LOCKED, plain

WORK = {"user": "ada", "team": "vision", "namespace": "ml", "workload": "train", "pool": "a100"}
XID_79 = replace(LOCKED, **WORK, kind="xid", cause="Xid 79", blame="hardware", link=None, resolved_at=None)
DEAD = plain("aa01", **WORK, kind="xid", cause="Xid 79", blame="hardware", faults=(XID_79,))
IDLE = plain("aa02", **WORK, kind="idle_holding", blame="application")
WAITING = plain("aa03", **WORK, kind="queue_stalled", blame="unknown")


def is_hidden(incident, **conditions):
    silence = Silence(1, Matcher(**conditions), BEGAN, BEGAN + timedelta(hours=1), "", "", BEGAN, None)
    return Silences([silence]).cover(incident, BEGAN, BEGAN)


def sent_to(incident, *routes):
    names = "platform", "pager", "theirs"
    declared = tuple(ChannelSettings(name=name, type="webhook", url="http://127.0.0.1:1") for name in names)
    settings = NotifySettings(channels=declared, routes=(*routes, Route(to=("pager", "theirs"), id="none")))
    return Routes(settings, {name: name for name in names}).channels_for(incident)


@pytest.mark.parametrize("field", ["user", "team", "namespace", "workload"])
def test_naming_someones_work_takes_its_trouble_and_not_the_hardwares(field):
    theirs = {field: WORK[field]}
    assert [is_hidden(each, **theirs) for each in (IDLE, WAITING, DEAD)] == [True, True, False]
    assert not is_hidden(IDLE, **{field: "other"})
    assert not is_hidden(DEAD, **theirs, kind="xid")
    assert is_hidden(DEAD, **theirs, blame="hardware")
    assert sent_to(IDLE, Route(to="theirs", **theirs)) == ["theirs"]
    assert sent_to(DEAD, Route(to=(), **theirs)) == ["platform"]
    assert sent_to(DEAD, Route(to="theirs", **theirs), Route(to="pager")) == ["theirs", "pager"]
    assert sent_to(DEAD, Route(to="theirs", **theirs, blame="hardware")) == ["theirs"]


def test_a_group_is_hidden_only_if_every_member_is_in_the_pool_or_the_users():
    elsewhere = replace(XID_79, incident_id="bb", link="same_fault", node="far", pool="h100")
    spread = replace(DEAD, faults=(XID_79, elsewhere))
    assert [is_hidden(each, pool="a100") for each in (DEAD, spread)] == [True, False]
    assert is_hidden(spread, pool="?100")
    assert sent_to(spread, Route(to="theirs", pool="a100")) == ["theirs", "platform"]
    replica = replace(elsewhere, kind="idle_holding", blame="application", user="grace")
    assert not is_hidden(replace(IDLE, faults=(replica,)), user="ada")


@pytest.mark.parametrize(
    ("conditions", "is_operators"),
    [
        *(({field: WORK[field]}, field == "pool") for field in WORK),
        ({"user": "ada", "blame": "hardware"}, False),
        ({"blame": "application"}, False),
        ({"node": "gpu-*", "severity": "critical"}, True),
    ],
)
def test_a_channel_that_gets_only_works_trouble_has_no_operators_unless_it_is_alone(conditions, is_operators):
    both = tuple(ChannelSettings(name=name, type="webhook", url="http://127.0.0.1:1") for name in "ab")
    routes = (Route(to="a", **conditions),)
    assert is_for_operators(NotifySettings(channels=both, routes=routes), "a") == is_operators
    assert is_for_operators(NotifySettings(channels=both[:1], routes=routes), "a")
