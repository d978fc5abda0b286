"""`watch --prometheus` through outages, on a real Prometheus that holds two made-up clusters."""

from contextlib import closing
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest
from msgspec.structs import replace

from collectors.prometheus import fleet
from collectors.settings import PrometheusSettings
from schemas.errors import UserError
from schemas.store import StoreUnavailableError
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from tests.support.database_check import stored_events, stored_history, stored_incidents, stored_ledger
from tests.support.exporter_series import Series
from tests.support.followed_fleet import as_scraped, follow
from tests.support.prometheus import PASSWORD, TOKEN, USER, gate_before, prometheus_with
from tests.support.scenarios import Scenario, at_minute, minute_of
from warpvane.services import fleet_watch
from warpvane.settings.all import Settings

FIRST, END = 30, 100
SLOW = {"sm_clock_mhz": 1500, "power_w": 540}
PARTIAL = 200, b'{"status":"success","data":[],"warnings":["a store is down"]}'


def node(name, gpus=2):
    return Scenario(END, gpus, 30, node=name).held_by(f"{name}-1")


def with_new_exporter_pods(series):
    """The exporter names its pod as the host, and one step has the scrapes of two pods."""
    for number, (start, stop) in enumerate(pairwise([0, 35.3, 50.3, END + 1])):
        pod = f"nvidia-dcgm-exporter-px{'bcd'[number]}zq"
        for name, labels, values in series:
            own = {"instance": f"10.0.0.{number}:9400", "pod": pod} | (
                {"Hostname": pod} if name != "up" else {}
            )
            yield Series(
                name,
                labels | own,
                {at: each for at, each in values.items() if at_minute(start) <= at < at_minute(stop)},
            )


@pytest.fixture(scope="module")
def url():
    slow = node("slow", 4).set(6, 18, [0], **SLOW).set(45, 62, [2], **SLOW)
    series = [
        *as_scraped(slow, "east"),
        *as_scraped(node("dead").silent(70, END + 1), "east"),
        *as_scraped(node("scaled").silent(50, END + 1), "east", is_listed=False),
        *as_scraped(node("w1", 4).set(20, gpus=[1], **SLOW), "west"),
        *as_scraped(node("bare", 4).held_by(None).set(20, gpus=[1], **SLOW), "bare"),
        *as_scraped(node("c").silent(36, 49), "cut-longer", is_listed=False),
        *with_new_exporter_pods(as_scraped(Scenario(END, 2, 15, node="p").held_by("p-1"), "operator")),
        *as_scraped(node("q"), "operator"),
        *(each for name in "ab" for each in as_scraped(node(name).silent(36, 48), "cut", is_listed=False)),
    ]
    with prometheus_with(series) as address:
        yield address


def settings_for(url, match="cluster=~east|west"):
    address = url.replace("//", f"//{USER}:{PASSWORD.replace(':', '%3A').replace(' ', '%20')}@")
    return Settings(prometheus=PrometheusSettings(address, (match,)))


def stored(database):
    return {
        name: (
            stored_ledger(database, name),
            [(each.id, each.opened_at, each.resolved_at) for each in stored_incidents(database, name)],
            [each.id for each in stored_events(database, name)],
            stored_history(database, name),
        )
        for name in ("east", "west")
    }


def told(database, cluster):
    """The incidents that were opened and resolved, as the notifier got them."""
    events = ((each.type.rpartition(".")[2], each.data) for each in stored_events(database, cluster))
    return [(type, each.kind, *each.nodes) for type, each in events if type in ("opened", "resolved")]


@pytest.fixture(scope="module")
def undisturbed(url, tmp_path_factory):
    with closing(Database(f"sqlite:///{tmp_path_factory.mktemp('watch')}/test.db")) as database:
        database.migrate()
        follow(database, settings_for(url), range(FIRST, END + 1, 10))
        yield database


def test_trouble_under_way_alerts_at_the_first_start_and_what_is_over_does_not(undisturbed):
    assert told(undisturbed, "west") == [("opened", "throttling", "w1")]
    over = stored_incidents(undisturbed, "east")[0]
    assert (over.kind, minute_of(over.resolved_at) <= FIRST) == ("throttling", True)
    assert over.id not in {each.subject for each in stored_events(undisturbed, "east")}


def test_a_target_that_is_down_is_a_silent_node_and_one_that_is_unlisted_is_not(undisturbed):
    assert [each for each in told(undisturbed, "east") if "node_silent" in each] == [
        ("opened", "node_silent", "dead")
    ]
    assert "node is up" in stored_incidents(undisturbed, "east")[-1].action
    assert told(undisturbed, "(all)") == []


def test_after_kills_and_a_long_stop_all_is_stored_once(database, url, undisturbed):
    settings = settings_for(url)
    follow(database, settings, [FIRST, 33.5], is_killed=True)
    follow(database, settings, [34, 52.5], is_killed=True)
    follow(database, settings, [END])
    assert stored(database) == stored(undisturbed)
    assert sum(each.gpu_ms for each in stored_ledger(database, "west")) == 4 * (END - 0.5) * 60_000


def test_a_run_that_no_label_names_is_the_same_run_after_a_restart(one_database, url):
    for minutes in [FIRST, 45], [60], [END]:
        follow(one_database, settings_for(url, "cluster=bare"), minutes)
    assert told(one_database, "bare") == [("opened", "throttling", "bare")]


@pytest.mark.parametrize("has_landed", [False, True])
def test_a_commit_of_unknown_fate_is_neither_lost_nor_repeated(one_database, url, undisturbed, has_landed):
    settings, failures = settings_for(url), []

    class Flaky(SqlStore):
        def commit(self, commit):
            if has_landed or not failures:
                super().commit(commit)
            if failures:
                raise failures.pop()

    with mock.patch.object(fleet_watch, "_RETRY_S", 0):
        fail = lambda minute: minute == 55 and failures.append(StoreUnavailableError("gone"))  # noqa: E731
        follow(None, settings, [FIRST, 55, END], fail, store=Flaky(one_database, settings.price_list()))
    assert stored(one_database) == stored(undisturbed)


@pytest.mark.parametrize(("outage", "words"), [((503, b""), "HTTP 503"), (PARTIAL, "a store is down")])
def test_a_failing_prometheus_is_one_alert_and_its_gap_is_filled(
    one_database, url, undisturbed, outage, words
):
    Path("token").write_text(TOKEN)
    with gate_before(url, "ca.pem") as gate:
        source = replace(settings_for(url).prometheus, url=gate.url, token_file="token", ca_file="ca.pem")

        def at_each(minute):
            gate.outage = outage if minute == 32 or 40 <= minute < END else None

        follow(one_database, Settings(prometheus=source), [FIRST, 32, 33, 40, 45, 60, END], at_each)
    assert told(one_database, "(all)") == [("opened", "source_failing"), ("resolved", "source_failing")]
    assert words in stored_incidents(one_database, "(all)")[0].summary
    assert stored(one_database) == stored(undisturbed)


@pytest.mark.parametrize(("match", "blamed"), [("cluster=cut", "(all)"), ("cluster=~cut|west", "cut")])
def test_series_that_all_stop_are_one_alert_and_no_silent_node(one_database, url, match, blamed):
    follow(one_database, settings_for(url, match), [FIRST, 36, 37, 41, 47, 49, 54])
    assert [each[:2] for cluster in ("(all)", "cut") for each in told(one_database, cluster)] == [
        ("opened", "source_failing"),
        ("resolved", "source_failing"),
    ]
    assert told(one_database, blamed)
    by_state = [(each.state, each.gpu_ms) for each in stored_ledger(one_database, "cut")]
    assert sum(gpu_ms for state, gpu_ms in by_state if state == "unmeasured") >= 4 * 11 * 60_000


def test_a_cluster_that_is_scraped_last_after_an_outage_has_no_alert_of_its_own(one_database, url):
    follow(one_database, settings_for(url, "cluster=~cut.*"), [FIRST, 36, 37, 41, 48, 48.5, 49, 54])
    assert told(one_database, "(all)") == [("opened", "source_failing"), ("resolved", "source_failing")]
    assert told(one_database, "cut-longer") == []


def test_an_exporter_pod_that_is_replaced_within_a_step_is_the_same_node(one_database, url):
    settings = settings_for(url, "cluster=operator")
    follow(one_database, settings, [FIRST, 35, 35.5, 36, 50, 50.5, 51])
    follow(one_database, settings, [55, END])
    assert told(one_database, "operator") == []
    assert {each.state for each in stored_ledger(one_database, "operator")} == {"busy"}


def test_a_second_process_takes_over_and_the_first_one_ends(one_database, url):
    settings = settings_for(url)
    with pytest.raises(UserError, match="another process has taken over"):
        follow(
            one_database,
            settings,
            [FIRST, 35],
            lambda _: SqlStore(one_database, settings.price_list()).claim("east"),
        )


def test_a_gap_is_stored_at_once_so_that_no_alert_goes_out_before_its_end(one_database, url):
    settings, commits = settings_for(url, "cluster=east"), []

    class Watched(SqlStore):
        def commit(self, commit):
            commits.append(
                [each.type for each in commit.output.changes if each.incident.kind == "throttling"]
            )
            super().commit(commit)

    follow(one_database, settings, [FIRST])
    with mock.patch.object(fleet, "_POINTS_AT_ONCE", 1000):
        follow(None, settings, [END], store=Watched(one_database, settings.price_list()))
    (changes,) = filter(None, commits)
    assert (changes[0], changes[-1]) == ("opened", "resolved")
