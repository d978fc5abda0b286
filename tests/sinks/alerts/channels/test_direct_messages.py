"""The Slack bot writes to a job's user, and to its channel whenever that won't do."""

import json
from contextlib import closing

import msgspec
import pytest

from schemas.incidents import Severity
from sinks.alerts.channels.slack_users import MOST_THREADS_AN_HOUR
from sinks.database.connection import Database
from sinks.settings import ChannelSettings
from tests.support.alerting import Fleet, channel, route
from tests.support.receivers import BOT_TOKEN

IDLE = {
    "kind": "idle_holding",
    "blame": "application",
    "workload_class": "interactive",
    "team": "vision",
    "user": "ada",
    "pods": ("nb-0",),
    "pod_count": 1,
    "evidence": (),
    "summary": "GPU 3 is idle.",
}


@pytest.fixture
def fleet(tmp_path, monkeypatch):
    with closing(Database(url := f"sqlite:///{tmp_path}/alerts.db")) as database:
        database.migrate()
        with closing(Fleet(database, url, monkeypatch)) as made:
            yield made


@pytest.fixture
def api(fleet, slack_api):
    slack_api.judge.add_member("ada@example.com")
    fleet.configure(bot(slack_api))
    return slack_api.judge


def bot(slack_api, name="bot", **more):
    settings = {"token": BOT_TOKEN, "channel": "#gpus", "email_domains": "example.com"} | more
    return channel(name, "slack_bot", slack_api.url, **settings)


def titles(messages):
    return [each["blocks"][0]["text"]["text"][2:] for each in messages]


def test_an_idle_notebooks_alert_update_and_end_go_to_its_user_alone(fleet, api):
    fleet.open("nb", **IDLE)
    fleet.tick()
    (first,) = api.direct.values()
    assert titles([first]) == ["Warning: Your notebook ml/nb (idle GPUs)"]
    assert "stop the notebook" in first["text"]
    assert "`kubectl logs -n ml nb-0 --tail=50`" in json.dumps(first)
    fleet.change("nb", severity=Severity.CRITICAL)
    fleet.tick(2)
    fleet.resolve("nb")
    fleet.tick(2)
    assert titles(api.direct.values()) == ["Recovered: Your notebook ml/nb (idle GPUs)"]
    assert [(each["channel"], each["thread_ts"]) for each in api.replies] == [("D00000000", *api.direct)] * 2
    assert not api.messages


def test_whoever_cannot_be_reached_leaves_the_alert_to_the_channel(fleet, api):
    for name, flag in {"gone": "deleted", "guest": "is_restricted", "robot": "is_bot"}.items():
        api.add_member(f"{name}@example.com", **{flag: True})
    api.add_member("ada@elsewhere.org")
    users = [None, "nobody", "gone", "guest", "robot", "ada@elsewhere.org", "U00000000", "a,b <!channel>"]
    for number, user in enumerate(users):
        fleet.open(f"nb{number}", **IDLE | {"user": user})
    fleet.tick()
    assert (len(api.messages), api.direct) == (len(users), {})
    assert not any("Your" in title for title in titles(api.messages.values()))


@pytest.mark.parametrize(
    "errors",
    [
        {"users.lookupByEmail": "missing_scope"},
        {"users.lookupByEmail": "ratelimited"},
        {"conversations.open": "user_disabled"},
        {"direct": "messages_tab_disabled"},
    ],
)
def test_an_alert_that_slack_keeps_from_its_user_goes_to_the_channel_to_the_end(fleet, api, errors):
    api.errors = errors
    fleet.open("nb", **IDLE)
    for _ in range(3):
        fleet.tick(3)
    assert titles(api.messages.values()) == ["Warning: idle GPUs in ml/nb (prod)"]
    api.errors = {}
    fleet.resolve("nb")
    fleet.tick(2)
    assert (titles(api.messages.values()), api.direct) == (["Recovered: idle GPUs in ml/nb (prod)"], {})


def test_an_update_that_the_user_can_no_longer_get_goes_to_the_channel(fleet, api):
    fleet.open("nb", **IDLE)
    fleet.tick()
    api.errors = {"direct": "channel_not_found"}
    fleet.change("nb", severity=Severity.CRITICAL)
    fleet.tick(2)
    assert titles(api.messages.values()) == ["Critical: idle GPUs in ml/nb (prod)"]


def test_an_unanswered_alert_reaches_the_channel_and_both_hear_of_its_end(fleet, api):
    fleet.open("nb", **IDLE)
    fleet.tick()
    fleet.tick(4 * 3600 + 1)
    assert len(api.messages) == 1
    fleet.resolve("nb")
    fleet.tick(2)
    assert [title[:9] for title in titles([*api.messages.values(), *api.direct.values()])] == [
        "Recovered"
    ] * 2


def test_with_no_reminders_the_channel_hears_at_once(fleet, api, slack_api):
    fleet.configure(bot(slack_api), remind_warning_every_s=0)
    fleet.open("nb", **IDLE)
    fleet.tick()
    assert (len(api.messages), len(api.direct)) == (1, 1)


def test_a_label_cannot_flood_a_colleague_under_any_spelling(fleet, api):
    for number, user in enumerate(["ada", "Ada", "ada@example.com", "ADA@example.com"] * 2):
        fleet.open(f"nb{number}", **IDLE | {"user": user})
    fleet.tick()
    assert (len(api.direct), len(api.messages)) == (MOST_THREADS_AN_HOUR, 8 - MOST_THREADS_AN_HOUR)
    fleet.skip(3600)
    fleet.open("later", **IDLE)
    fleet.tick()
    assert len(api.direct) == MOST_THREADS_AN_HOUR + 1


def test_a_hardware_fault_reaches_the_channel_and_tells_the_user_of_no_repair(fleet, api, slack_api):
    fleet.open("unrouted", user="ada", evidence=())
    fleet.tick()
    assert (len(api.messages), len(api.direct)) == (1, 0)
    fleet.configure(bot(slack_api), route("owner", blame="hardware"))
    fleet.open("train", user="ada", slurm_job="812", evidence=())
    fleet.tick(2)
    (direct,) = map(json.dumps, api.direct.values())
    assert len(api.messages) == 2
    assert "Your job is not at fault" in direct
    assert "scontrol show job 812" in direct
    assert "nvidia-smi" not in direct


def test_memory_that_a_user_cannot_free_is_told_to_the_channel_too(fleet, api):
    fleet.open("nb", **IDLE | {"kind": "memory_left_behind"})
    fleet.tick()
    assert (len(api.messages), len(api.direct)) == (1, 1)


def test_a_named_channel_keeps_its_alert_and_a_mapped_user_gets_one_message(fleet, api, slack_api):
    mapped = 'users = { u3012 = "U00000000" }\n'
    teams = [bot(slack_api, name, teams="vision") + mapped for name in ("first", "second")]
    fleet.configure(*teams, route(["owner", "first"]))
    fleet.open("nb", **IDLE | {"user": "u3012"})
    fleet.tick()
    assert (len(api.messages), len(api.direct)) == (2, 1)


@pytest.mark.parametrize(
    ("more", "error"),
    [
        ({"email_domains": "*"}, "must be like example.com"),
        ({"users": {"ada": "#general"}}, "an e-mail address or a member id"),
        ({"type": "slack", "token": "", "channel": "", "email_domains": "a.org"}, "only a slack_bot"),
    ],
)
def test_bad_settings_are_refused(more, error):
    usual = {"name": "bot", "type": "slack_bot", "token": "t", "channel": "#c", "url": "http://127.0.0.1:1"}
    with pytest.raises(msgspec.ValidationError, match=error):
        msgspec.convert(usual | more, ChannelSettings)
