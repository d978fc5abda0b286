"""What the page offers with no cluster in reach, and the limits that come before any call."""

import json
import shlex
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from collectors.cluster.buckets import into_buckets
from collectors.cluster.owners import KINDS
from schemas.cluster import ClusterNode, Pod
from schemas.errors import UserError
from schemas.events import Message, Record
from sinks.database import action_log
from sinks.database.action_log import Attempt, Cap, CapError
from tests.support.database_check import play
from tests.support.operator_session import Operator, reaching
from tests.support.scenarios import Scenario, records
from warpvane.control.actions import service
from warpvane.control.actions.kinds import SUPPORT
from warpvane.control.actions.kubectl import Kubectl
from warpvane.control.actions.offers import ACTIONS, offer
from warpvane.control.actions.targets import Address, Ref, Target
from warpvane.control.reclaim.settings import ReclaimSettings
from warpvane.settings.all import load_settings

HOSTILE = "x; touch $(id) '<script>"


@pytest.fixture
def stored(one_database):
    def pod(name, workload):
        asks = {"uid": name, "run": name, "node": "n1", "requests": {"nvidia.com/gpu": 1}}
        return Pod(
            name=name, namespace="ml", state="running", workload=workload, owner_kind="batch/Job", **asks
        )

    log = list(records(Scenario(3, 1, 60).held_by("slurm/77")))
    (state,) = into_buckets(
        [ClusterNode(name="n1", state="ready"), pod("train-1", "train"), pod("odd", HOSTILE)]
    )
    play(one_database, [Record(log[0].time_ms, Message(1, "watcher", 0, 0, state)), *log], cluster="prod")
    return one_database


def kubeconfig(write, port):
    config = {
        "clusters": [{"name": "test", "cluster": {"server": f"http://127.0.0.1:{port}"}}],
        "users": [{"name": "test", "user": {"token": "hunter2"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    return write(json.dumps(config), "kubeconfig")


def test_they_are_off_by_default_and_the_page_gets_commands(stored):
    operator = Operator(stored, "ml")
    offers = operator.offers("train-1")
    assert [offers[key] for key in ("enabled", "permitted", "uid", "owner")] == [
        False,
        True,
        "train-1",
        "Job/train",
    ]
    assert offers["cancel"] == {
        "action": "cancel",
        "label": "Cancel",
        "effect": "Deletes Job/train with all its pods, for good, and what isn't saved is lost.",
        "supported": True,
        "why_not": "",
        "command": "kubectl --namespace=ml wait pods/train-1 --timeout=0"
        " '--for=jsonpath={.metadata.uid}=train-1'"
        " && kubectl --namespace=ml delete jobs.batch/train",
        "needs_value": "",
        "reads": False,
    }
    assert [each["action"] for each in offers["items"] if not each["supported"]] == ["rerun", "priority"]
    assert shlex.split(operator.offers("odd")["cancel"]["command"])[-2:] == [
        "delete",
        f"jobs.batch/{HOSTILE}",
    ]
    assert "Actions are off for cluster prod" in operator.refused("cancel", "train-1", status=403)
    assert [operator.read(each, "train-1")[0] for each in ("events", "logs")] == [403, 403]
    assert operator.refused("cancel", "a\0b", status=404, cluster="\0")
    assert [each[2] for each in operator.outcomes()] == ["refused"] * 4


def test_only_a_cluster_with_its_own_credentials_is_acted_on(stored, monkeypatch):
    named = '[[actions.clusters]]\nname = "prod"\ncontext = "my prod"\n'
    operator = Operator(stored, "ml", f"enabled = true\n{reaching('none', 'other')}{named}")
    assert operator.offers("train-1")["cancel"]["command"].startswith("kubectl '--context=my prod' ")
    operator.refused("cancel", "train-1", status=403)
    Operator(stored, "ml", reaching("none")).refused("cancel", "train-1", status=403)
    outside = Operator(stored, "ml", f"enabled = true\n{named}in_cluster = true")
    assert "this is no pod" in outside.refused("cancel", "train-1", status=503)
    missing = Operator(stored, "ml", f"enabled = true\n{reaching('none')}")
    assert "see cluster prod in actions.clusters" in missing.refused("cancel", "train-1", status=503)


def test_a_hung_or_absent_api_server_is_no_crash_and_counts_towards_the_cap(stored, write, monkeypatch):
    monkeypatch.setattr(service, "MAX_AT_ONCE", 1)
    with socket.create_server(("127.0.0.1", 0)) as hung, ThreadPoolExecutor(1) as pool:
        hung.settimeout(60)
        where = reaching(kubeconfig(write, hung.getsockname()[1]))
        operator = Operator(stored, "ml", f"enabled = true\nchanges_per_hour = 2\n{where}")
        first = pool.submit(operator.ask, "cancel", "train-1")
        with hung.accept()[0]:
            assert "try again" in operator.refused("cancel", "train-1", status=503)
        assert first.result()[0] == 502
        assert "no more than 2" in operator.refused("cancel", "train-1", status=429)
    assert operator.read("events", "train-1")[0] == 502
    assert [each[2] for each in operator.outcomes()] == ["failed", "failed", "refused", "failed"]


def test_the_caps_hold_for_each_person_across_threads(database, monkeypatch):
    monkeypatch.setattr(action_log, "REFUSALS_PER_HOUR", 3)

    def attempt(person):
        try:
            return action_log.begin(database, Attempt(person, *"cpp", "hold", "\0", ""), Cap(["hold"], 2), "")
        except CapError:
            return None

    with ThreadPoolExecutor(4) as pool:
        assert len(list(filter(None, pool.map(attempt, ["ana"] * 8)))) == 2
    action_log.finish(database, attempt("bo"), "done", "Held.")
    entries, total = action_log.find_entries(database, {"cluster": ["c"], "pool": None}, 0, 100)
    assert [each.outcome for each in entries] == ["done", *["refused"] * 3, *["started"] * 2]
    assert total == 6


@pytest.mark.parametrize(
    ("run", "commands"),
    [
        ("slurm/36_3", {"cancel": "scancel 36_3", "hold": "scontrol requeuehold 36_3", "delete": ""}),
        ("box-1/4242@17", {"hold": ""}),
        ("slurm/7;id", {"cancel": ""}),
        ("-oProxyCommand=id/1@1", {"cancel": ""}),
    ],
)
def test_work_outside_kubernetes_has_commands_only_where_its_id_is_plain(run, commands):
    target = Target(Address("hpc", "run", "", run), "running", "", Ref("", run), Ref("", run))
    offered = {each: offer(target, each, Kubectl("", ""), ReclaimSettings()) for each in ACTIONS}
    assert {each: offered[each].command for each in commands} == commands
    assert all(each.supported == bool(each.command) != bool(each.why_not) for each in offered.values())


def test_every_owner_that_the_collector_follows_is_in_the_table():
    assert KINDS.keys() ^ SUPPORT.keys() == {"Pod", "batch/CronJob"}


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("enabled = true", "needs a .* with a kubeconfig or in_cluster"),
        ('clusters = [{name = "a", kubeconfig = "k"}]', "needs a context"),
        ('clusters = [{name = "a"}, {name = "a"}]', "listed twice"),
        ('clusters = [{name = "a", in_cluster = true}, {name = "b", in_cluster = true}]', "only one"),
        ('clusters = [{name = "a", kubeconfg = "k"}]', "did you mean kubeconfig"),
    ],
)
def test_settings_that_could_reach_the_wrong_cluster_are_refused(write, text, why):
    with pytest.raises(UserError, match=why):
        load_settings(write(f"[actions]\n{text}", "warpvane.toml"), {}, {})
