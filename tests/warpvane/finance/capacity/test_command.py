"""`warpvane capacity`, on ledgers that the store wrote."""

from contextlib import closing

import pytest
from sqlalchemy import update

from schemas.clock import HOUR_MS, to_datetime
from schemas.cluster import Scaling
from schemas.ledger import PoolChange, PoolGpus
from sinks.database import tables
from sinks.database.connection import Database
from sinks.ledger.pool_changes import write_pool_changes
from tests.support.capacity_ledger import HOURS, START_MS, book, steady
from tests.support.commands import refusal, run, run_json
from tests.support.database_check import play
from tests.support.queues import node, pod, selecting, stated
from tests.support.scenarios import H100, IDLE, Scenario, records


def pools(url, *flags):
    return {each["pool"]: each for each in run_json("capacity", "--database", url, *flags)["pools"]}


def test_what_the_ledger_lacks_or_corrects_is_never_taken_for_demand(database, database_url):
    book(database, "plain", steady)
    book(database, "plain", lambda _: {"busy": 0.4}, [HOURS])
    book(database, "plain", lambda _: {"busy": 500}, [HOURS - 5], model="late")
    with database.transaction() as connection:
        late = update(tables.ledger_pools).where(tables.ledger_pools.c.model == "late")
        connection.execute(late.values(model=H100, for_month="2026-02"))
    book(database, "outage", lambda hour: {"unmeasured": 10} if 300 <= hour < 330 else steady(hour))
    book(database, "outage", lambda _: {"busy": -1, "idle": 1}, [HOURS - 3])
    book(database, "one-blind", lambda _: {"busy": 4.8, "unallocated": 3.2, "unmeasured": 2})
    book(database, "mig", lambda _: {"blind": 6, "unallocated": 4})
    book(database, "silent", steady, range(HOURS - 6))
    book(database, "retired", steady, range(24))

    found = pools(database_url)
    assert found.keys() == {"plain", "outage", "one-blind", "mig", "silent"}
    for pool in found.values():
        assert (pool["verdict"], pool["gpus"], pool["as_of"]) == ("enough", 10, "2026-03-18T00:00:00Z")
        assert (pool["last_week_mean_gpus"], pool["last_week_peak_gpus"]) == (6, 6)
        assert pool["weeks"][0]["mean_gpus"]["likely"] == 6
    assert [found[name]["unmeasured_hours"] for name in ("plain", "outage", "silent")] == [0, 30, 6]
    assert found["mig"]["idle"] == []
    assert {(span["idle_gpus"], span["free_gpus"]) for span in found["plain"]["idle"]} == {(6, 4)}


def test_a_cluster_that_scales_to_no_gpus_has_no_demand_then_and_a_silent_one_is_unmeasured(one_database):
    gpus, days = (PoolGpus("batch", H100, "", 8),), range(HOURS // 24)
    by_day = [day * 24 + hour for day in days for hour in range(8, 20)]
    daily = [(f"n{day}", day * 24 + hour, own) for day in days for hour, own in ((8, gpus), (20, ()))]
    for cluster, hours, changes in [
        ("scaled", by_day, daily),
        ("silent", by_day, [("n0", 8, gpus)]),
        ("dark", [*range(100), *range(300, HOURS)], [("n0", 0, gpus), ("n0", 100, ()), ("n0", 300, gpus)]),
    ]:
        book(one_database, "batch", lambda _: {"busy": 8}, hours, cluster)
        dated = [PoolChange(name, START_MS + hour * HOUR_MS, own) for name, hour, own in changes]
        with one_database.transaction() as connection:
            write_pool_changes(one_database, connection, cluster, dated)

    found = {
        each["cluster"]: each for each in run_json("capacity", "--database", "sqlite:///test.db")["pools"]
    }
    scaled = found["scaled"]
    assert (scaled["verdict"], scaled["unmeasured_hours"], scaled["last_week_mean_gpus"]) == (
        "autoscaled",
        0,
        4,
    )
    assert scaled["weeks"][0]["mean_gpus"]["likely"] == pytest.approx(4, abs=0.3)
    assert (found["silent"]["last_week_mean_gpus"], found["dark"]["last_week_mean_gpus"]) == (8, 8)
    assert found["dark"]["unmeasured_hours"] >= 200


def test_time_from_before_a_pool_was_named_is_its_history_and_no_pool_of_its_own(one_database):
    before, after = range(HOURS - 4), range(HOURS - 4, HOURS)
    book(one_database, "", steady, before, model="upgraded")
    book(one_database, "heir", steady, after, model="upgraded")
    book(one_database, "", steady, before[-30:], model="split")
    book(one_database, "left", steady, after, model="split")
    book(one_database, "right", steady, after, model="split")
    book(one_database, "", steady, range(HOURS - 30, HOURS), model="mixed")
    book(one_database, "cloud", steady, after, model="mixed")
    for model in ("split", "unread"):
        book(one_database, "", lambda _: {"unmeasured": 0.02}, range(HOURS - 2, 0, -30), model=model)

    found = run_json("capacity", "--database", "sqlite:///test.db")["pools"]
    assert {(each["pool"], each["model"]): (each["gpus"], each["measured_hours"]) for each in found} == {
        ("heir", "upgraded"): (10, HOURS - 2),
        ("left", "split"): (10, 2),
        ("right", "split"): (10, 2),
        ("", "mixed"): (10, 28),
        ("cloud", "mixed"): (10, 2),
    }


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    url = f"sqlite:///{tmp_path_factory.mktemp('capacity')}/test.db"

    def by_day(hour):
        held = 16 if 9 <= hour % 24 < 18 else 2
        return {"busy": held, "unallocated": 16 - held}

    with closing(Database(url)) as database:
        database.migrate()
        book(database, "[red]day", by_day)
        book(database, "burst", lambda hour: {"busy": 8 * (hour % 24 < 6)}, model="Tesla T4")
        book(database, "grows", lambda hour: {"busy": 50 + hour / 12, "unallocated": 50 - hour / 12})
        book(database, "new", steady, range(HOURS - 74, HOURS))
        book(database, "old", steady, range(-2000, -1990), cluster="retired")
    return url


def test_the_page_says_what_each_pool_needs_and_when_it_is_idle(url, write):
    config = write('[billing]\ntimezone = "Asia/Tokyo"', "warpvane.toml")
    page = run("capacity", "--database", url, "--config", config, "--horizon", "8w").stdout
    for words in (
        f"prod/[red]day ({H100})",
        "Full already, at 16 GPUs.",
        "For 63 hours of that week. A full pool hides demand",
        "Mon-Sun 03:00-18:00: 14 GPUs or more, 14 of them free",
        "Runs out of its 100 GPUs around 2026-03-2",
        "Its size follows its demand",
        "too little history: 72 hours; needs 11 more days",
        "Cut to 31 days",
        "The ledger of prod ends on 2026-03-18",
        "ended long ago: retired",
    ):
        assert words in page


def test_pools_come_most_pressing_first_and_can_be_chosen_and_resized(url):
    assert list(pools(url)) == ["[red]day", "grows", "burst", "new"]
    assert list(pools(url, "--cluster", "retired")) == ["old"]
    (burst,) = pools(url, "--model", "t4", "--gpus", 32, "--horizon", "3d", "--hourly").values()
    assert (burst["verdict"], burst["limit_gpus"], len(burst["hours"])) == ("enough", 32, 72)
    assert burst["hours"][0]["starts_at"] == f"{to_datetime(START_MS + (HOURS - 1) * HOUR_MS):%FT%TZ}"


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--pool", "grow"], "no pool 'grow'; there are grows"),
        (["--cluster", "prd"], "no cluster 'prd'"),
        (["--pool", "burst", "--model", "H100"], "there are Tesla T4"),
        (["--gpus", 8], "--gpus is for one pool"),
        (["--hourly"], "needs --json"),
        *(
            (["--horizon", each], "from 1 to 91 days")
            for each in ("0d", "14w", "4", "soon", "9" * 5000 + "d")
        ),
    ],
)
def test_a_wrong_flag_is_named(url, flags, words):
    assert words in refusal("capacity", "--database", url, *flags)


def test_waiting_work_shows_at_the_pools_that_it_fits_and_reveals_an_autoscalers_maximum(
    database, database_url
):
    nodes = [
        node("n1", pool="burst", gpu_model="nvidia-h100-80gb", labels={"spot": "yes"}),
        node("n2", pool="other"),
    ]
    refused = pod("big-1", 8, constraints=selecting("spot", "Exists"), scaling=Scaling("at_max", "max size"))
    objects = [*nodes, pod("a-1", 8, "n1"), pod("b-1", 8, "n2"), refused, pod("any-1", 2)]
    play(database, stated(3, lambda _: objects, Scenario(3, 8)), cluster="prod")
    book(database, "burst", lambda hour: {"busy": 8 * (hour % 24 < 6)})
    book(database, "other", steady)

    found = pools(database_url)
    assert found["other"]["waiting"] == {
        "count": 1,
        "requests": {"nvidia.com/gpu": 2},
        "causes": {"capacity": 1},
    }
    burst = found["burst"]
    assert (burst["autoscaled"], burst["limit_gpus"], burst["verdict"]) == (True, 8, "full")
    page = run("capacity", "--database", database_url, "--pool", "burst").stdout
    assert "2 requests for 10 nvidia.com/gpu (no free capacity: 1, autoscaler at maximum: 1)" in page


@pytest.fixture(scope="module")
def nine_days():
    scenario = Scenario(9 * 1440, 6, every_s=1800).held_by("small-1", gpus=[0]).held_by("train-1", gpus=[1])
    scenario.set(gpus=[0], utilization_pct=9, memory_used_mib=5_000).held_by("greedy-1", gpus=[2, 3, 4, 5])
    return records(scenario.set(gpus=[3, 4, 5], **IDLE, memory_used_mib=400))


def test_suggestions_come_from_what_the_pipeline_saw(database, database_url, nine_days, write):
    assert run("capacity", "--database", database_url).stdout == "No GPU time is booked.\n"
    play(database, nine_days[: len(nine_days) // 2], checkpoint=True)
    early = run_json("capacity", "--database", database_url)
    assert (early["suggestions"], {each["reason"] for each in early["left_alone"]}) == (
        [],
        {"too_little_history"},
    )

    play(database, nine_days, checkpoint=True)
    config = write('[prices]\ncurrency = "EUR"\nusd_per_hour = {H100 = 2}', "warpvane.toml")
    plan = run_json("capacity", "--database", database_url, "--config", config)
    greedy, small = plan["suggestions"]
    assert (greedy["workload"], greedy["gpus"], small["profile"]) == ("ml/greedy", 1, "1g.10gb")
    assert float(greedy["saved"]) == pytest.approx(3 * 720 * 2, rel=0.05)
    assert small["saved_gpu_hours"] == pytest.approx(720 * 6 / 7, rel=0.05)
    assert [(each["workload"], each["reason"]) for each in plan["left_alone"]] == [
        ("ml/train", "fills_its_gpus")
    ]
    page = run("capacity", "--database", database_url, "--config", config).stdout
    assert "Ask for 1 GPU a run, not 4." in page
    assert "peaked at 4.9 of 80 GiB and 10% load" in page
    assert " EUR and " in page
