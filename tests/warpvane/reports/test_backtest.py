"""`backtest` on files and on a real Kafka log."""

import asyncio
from datetime import datetime, timedelta

import pytest
from aiokafka.admin import AIOKafkaAdminClient

from schemas.clock import to_datetime
from schemas.kafka_client import client_options
from tests.support.commands import analyze, refusal, run, run_json
from tests.support.scenarios import IDLE, Scenario, at_minute, records
from tests.support.services import free_ports

LAX = "[detection.throttling]\nmin_shortfall = 0.3\n"
PATIENT = "[detection.idle_holding]\nwarning_after_s = 7200\n"


def slow_gpu():
    return Scenario(40, every_s=30).set(10, gpus=[1], sm_clock_mhz=1500, power_w=520)


@pytest.fixture
def backtest(write):
    def backtest(scenario, after, before=None):
        flags = [] if before is None else ["--before", write(before, "before.toml")]
        return run_json("backtest", write(scenario.csv()), "--after", write(after, "after.toml"), *flags)

    return backtest


def counts(result):
    return [*(len(result[key]) for key in ("appeared", "vanished", "changed")), result["unchanged"]]


def test_an_alert_vanishes_and_the_other_way_round_appears(backtest, write, tmp_path):
    result = backtest(slow_gpu(), LAX)
    assert (counts(result), result["alerts_before"], result["alerts_after"]) == ([0, 1, 0, 0], 1, 0)
    assert result["vanished"][0]["before"] in analyze(write(slow_gpu().csv()))["incidents"]
    assert [(each["key"], each["after"]) for each in result["settings"]] == [
        ("detection.throttling.min_shortfall", 0.3)
    ]
    assert counts(backtest(slow_gpu(), "", before=LAX)) == [1, 0, 0, 0]
    assert {path.suffix for path in tmp_path.iterdir()} == {".csv", ".toml"}


def test_the_same_settings_change_nothing(backtest):
    result = backtest(slow_gpu(), "")
    assert (counts(result), result["settings"]) == ([0, 0, 0, 1], [])


def test_a_change_of_severity_or_time_is_one_alert_and_not_two(backtest):
    result = backtest(slow_gpu(), "[detection.throttling]\nhold_s = 900\ncritical_shortfall = 0.15\n")
    assert counts(result) == [0, 0, 1, 0]
    (change,) = result["changed"]
    assert change["differences"][0] == "critical, was warning"
    assert change["differences"][1].endswith("min later")
    before, after = (datetime.fromisoformat(change[side]["alerted_at"]) for side in ("before", "after"))
    assert after - before > timedelta(minutes=5)


def test_an_alert_that_stays_a_note_has_vanished(backtest):
    (change,) = backtest(Scenario(45, 1, every_s=30).set(**IDLE), PATIENT)["vanished"]
    assert (change["after"]["severity"], change["differences"]) == ("info", ["now only info"])


def test_variables_are_in_force_before_but_do_not_mask_the_file_to_try(backtest, monkeypatch):
    monkeypatch.setenv("WARPVANE_DETECTION_THROTTLING_MIN_SHORTFALL", "0.3")
    assert counts(backtest(slow_gpu(), "")) == [1, 0, 0, 0]


def test_the_table(write):
    lines = run("backtest", write(slow_gpu().csv()), "--after", write(LAX, "lax.toml")).stdout.splitlines()
    assert lines[1].endswith("→ 0.3")
    assert [line.split()[3:5] for line in lines if line.startswith("vanishes")] == [["warning", "throttling"]]
    assert lines[-1] == "1 alert before and 0 after: 0 new, 1 gone, 0 changed, 0 the same."


def test_an_override_is_shown_with_only_the_keys_that_it_sets(write):
    override = write('[[detection.overrides]]\nteam = "a"\nset.throttling.severity = "off"', "new.toml")
    lines = run("backtest", write(slow_gpu().csv()), "--after", override).stdout.splitlines()
    assert lines[1].endswith('[] → [{"team":"a","set":{"throttling":{"severity":"off"}}}]')


def test_what_cannot_be_compared_gets_one_line(write):
    table, lax = write(slow_gpu().csv()), write(LAX, "lax.toml")
    assert "--cluster" in refusal("backtest", "--after", lax)
    assert "nowhere.toml: No such file" in refusal("backtest", table, "--after", "nowhere.toml")
    assert "did you mean" in refusal(
        "backtest", table, "--after", write(LAX.replace("fall", "fal"), "bad.toml")
    )
    assert "for a Kafka log" in refusal("backtest", table, "--after", lax, "--since", "1d")
    address = f"127.0.0.1:{free_ports(1)[0]}"
    assert f"Kafka at {address}" in refusal(
        "backtest", "--cluster", "lab", "--kafka", address, "--after", lax
    )


def on_the_broker(deployment):
    async def read():
        admin = AIOKafkaAdminClient(**client_options(deployment.kafka))
        await admin.start()
        try:
            return set(await admin.list_topics()), {group for group, *_ in await admin.list_consumer_groups()}
        finally:
            await admin.close()

    return asyncio.run(read())


def test_a_kafka_log_is_evaluated_and_nothing_is_left_behind(deployment, write, webhook, monkeypatch):
    monkeypatch.setenv("WARPVANE_NOTIFY_WEBHOOK_URL", webhook.url)
    log = records(slow_gpu())[:-1]
    deployment.send("lab", [*log[:50], (log[50].time_ms, b"junk"), *log[50:]])
    deployment.send("quiet", [])
    before, flags = on_the_broker(deployment), ["backtest", "--after", write(LAX, "lax.toml"), "--cluster"]

    result = run_json(*flags, "lab")
    assert (result["messages"], counts(result)) == (len(log), [0, 1, 0, 0])
    assert result["vanished"][0]["before"]["workload"] == "train"
    since, until = (to_datetime(at_minute(minute)).isoformat() for minute in (2, 9))
    early = run_json(*flags, "lab", "--since", since, "--until", until)
    assert early["messages"] == sum(at_minute(2) <= record.time_ms < at_minute(9) for record in log)
    assert counts(early) == [0, 0, 0, 0]
    assert "passed over 1 undecodable message" in run(*flags, "lab").stderr
    assert "no messages in that period" in refusal(*flags, "lab", "--since", "2099-01-01")
    assert "holds no messages" in refusal(*flags, "quiet")
    assert "the clusters are lab and quiet" in refusal(*flags, "lbb")

    topics, groups = on_the_broker(deployment)
    assert (topics, groups <= before[1], webhook.attempts) == (before[0], True, [])
    assert deployment.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'") == []


def test_backtest_takes_the_flag_that_a_refused_recording_names(write):
    table = write(Scenario(10, every_s=30).csv().replace("2026/03/02", "02/03/2026"))
    line = "backtest", table, "--after", write("", "after.toml")
    assert "--date-order" in refusal(*line)
    for order, day in {"dmy": "2026-03-02", "mdy": "2026-02-03"}.items():
        assert run_json(*line, "--date-order", order)["first_at"].startswith(day)
