"""An incident is found by every name that it has, and a filter never hides one behind an unlisted alert."""

from msgspec.structs import replace

from schemas.incidents import AffectedWork, GpuRef
from sinks.incidents.search import Sought, search_incidents
from tests.support import dashboard_fleet
from tests.support.commands import run, run_json
from tests.support.multi_fault_alert import ALERT, BEGAN, LOCKED, OURS, THEIRS, plain, store, store_faults


def ids(database, limit=None, **sought):
    return {each.id for each in search_incidents(database, Sought(**sought), limit)}


def test_names_that_the_sentence_leaves_out_are_found(database, database_url):
    dashboard_fleet.fill(database)
    work = {"namespace": "mlops", "workload": "pretrain", "team": "Équipe"}
    store(
        database,
        plain("aa01", nodes=tuple(f"rack_{n}" for n in range(12))),
        plain("aa02", gpus=(GpuRef("hot-2", 3),)),
        plain("aa03", run="pretrain-0", **work),
        plain("aa04", run="an-earlier-run", **work),
        plain("aa06", run="slurm/3600_7"),
        plain("aa05", faults=(replace(LOCKED, node="far-1", gpus=(), workload="later", team='"q"'),)),
    )
    for words, expected in {
        "RACK_11": {"aa01"},
        "rack_%": set(),
        "hot-2 GPU 3": {"aa02"},
        "hot-2 GPU 2": set(),
        "snhot-23": {"aa02"},
        "GPU-hot-2-3": {"aa02"},
        "pretrain-0": {"aa03"},
        "mlops/pretrain": {"aa03", "aa04"},
        "équipe": {"aa03", "aa04"},
        'far-1 later "q"': {"aa05"},
        "3600": {"aa06"},
        "slurm/3600_7": {"aa06"},
        "3600_8": set(),
        "severity": set(),
        "aa02": {"aa02"},
        "\0": set(),
    }.items():
        assert {id for id in ids(database, words=words) if id.startswith("aa0")} == expected, words
    assert (ids(database, node="rack_1"), ids(database, node="rack")) == ({"aa01"}, set())
    for flags in (("--node", "far-1"), ("--search", "later")):
        found = run_json("incidents", *flags, "--database", database_url)["incidents"]
        assert [each["id"] for each in found] == ["aa05"]


def test_a_match_is_found_behind_any_number_of_near_misses(database):
    store(
        database, plain("aa00", nodes=("gpu-1",)), *(plain(f"bb{n:02}", nodes=("gpu-10",)) for n in range(60))
    )
    assert ids(database, 1, node="gpu-1") == {"aa00"}


def test_a_member_is_listed_whenever_its_alert_is_not(database, database_url):
    store_faults(database_url)
    store(
        database,
        plain("aa01", kind="hang", caused_by=ALERT, link="symptom"),
        plain("aa02", resolved_at=BEGAN, resolution="manual"),
        plain("aa03", caused_by="aa02", link="symptom"),
    )
    open_ones = {"state": "open", "grouped": "unlisted"}
    assert ids(database, **open_ones) == {ALERT, "aa03"}
    assert ids(database, **open_ones, kind="hang") == {"aa01"}
    assert ids(database, **open_ones, pools={"prod": ["slices"]}) == {THEIRS}
    assert ids(database, **open_ones, words="hot-2") == {ALERT, OURS}
    assert ids(database, state="open", grouped="none") == {ALERT}
    assert ids(database, state="open", grouped="none", pools={"prod": ["slices"]}) == {THEIRS}
    assert ids(database, state="open", grouped="none", pools={"prod": ["slices", "train"]}) == {ALERT}
    listing = " ".join(run("incidents", "--database", database_url).stdout.split())
    assert (listing.count(f"The same fault as {ALERT}"), listing.count(f"A symptom of {ALERT}")) == (2, 1)
    page = run("incidents", "explain", OURS, "--database", database_url).stdout
    assert "Grouped under" in page
    assert "Caused by" not in page


def test_incidents_are_listed_by_the_work_that_they_hit(database):
    hit = AffectedWork(run="r", namespace="ml", workload="serve", team="speech", user="grace")
    ada = {"namespace": "ml", "workload": "train", "team": "vision", "user": "ada"}
    store(database, plain("aa01", **ada), plain("aa02", **ada, nodes=("n2",), affected=(hit,)), plain("aa03"))
    for sought in ({"user": "ada"}, {"team": "vision"}, {"workload": "train"}, {"workload": "ml/train"}):
        assert ids(database, **sought) == {"aa01", "aa02"}
    for sought in (
        {"user": "grace"},
        {"team": "speech"},
        {"workload": "serve"},
        {"node": "n2", "user": "ada"},
    ):
        assert ids(database, **sought) == {"aa02"}
    assert (ids(database, user="ad"), ids(database, user="")) == (set(), {"aa03"})
    (first,) = search_incidents(database, Sought(user="ada"), 1)
    (second,) = search_incidents(database, Sought(user="ada"), 5, (first.opened_at, first.id))
    assert {first.id, second.id} == {"aa01", "aa02"}
    store(database, plain("aa01", **ada | {"user": "alan"}, revision=2))
    assert (ids(database, user="ada"), ids(database, user="alan")) == ({"aa02"}, {"aa01"})
