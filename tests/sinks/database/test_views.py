"""The documented queries and columns, against a simulated fleet that went through the pipeline yesterday."""

import json
import re
from contextlib import closing
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from types import SimpleNamespace

import psycopg
import pytest
from msgspec.structs import replace
from psycopg.rows import namedtuple_row
from sqlalchemy import insert

from benchmarks.queries.page import INCIDENT_ID, SERIAL, documented_queries
from schemas.clock import DAY_MS, to_datetime, to_ms
from schemas.events import Inventory
from schemas.ledger import Account, LedgerDelta
from sinks.clock import wall_clock
from sinks.database import tables
from sinks.database.connection import Database
from sinks.database.view_descriptions import DESCRIPTIONS
from sinks.database.views import COLUMN_TYPES, VIEW_NAMES
from sinks.incidents.handling import handle
from sinks.ledger.billing import BillingSettings
from sinks.ledger.closing import close_month
from sinks.ledger.prices import Prices, PriceSettings
from sinks.ledger.rows import write_ledger
from tests.support import roles
from tests.support.commands import run_json
from tests.support.database_check import play, stored_incidents
from tests.support.gpu_moves import ask, card, lists, log_of
from tests.support.requirements import ROOT
from tests.support.scenarios import H100, IDLE, START_MS, WAITING, Scenario, pci
from tests.support.services import new_database

MINUTES, PRICE = 48, Decimal(6)


def yesterdays_log():
    def node(name, gpus):
        return Scenario(MINUTES, gpus, every_s=30, node=name)

    events = [
        *node("broken", 2).xid(20, 79).set(20, **WAITING).events(),
        *node("slow", 3).held_by("tune-1").set(10, gpus=[1], sm_clock_mhz=1500, power_w=520).events(),
        *node("idle", 2).held_by("notebook-1").set(**IDLE).events(),
        *node("free", 1).held_by(None).set(**IDLE).events(),
        lists(-30, "spare", card("broken-0", 5, serial=SERIAL)),
    ]
    shift_ms = (to_ms(wall_clock()) // DAY_MS - START_MS // DAY_MS - 1) * DAY_MS
    return log_of(
        *(each._replace(time_ms=each.time_ms + shift_ms, event=with_serial(each.event)) for each in events)
    )


def with_serial(event):
    if isinstance(event, Inventory) and event.node == "broken":
        return replace(event, gpus=(replace(event.gpus[0], serial=SERIAL), *event.gpus[1:]))
    return event


def fill(database, log):
    database.migrate()
    play(database, log, usd_per_hour={"H100": PRICE})
    ids = {each.kind: each.id for each in stored_incidents(database)}
    handle(database, [ids["xid"]], "acknowledged", "ana", "on it")
    handle(database, [ids["throttling"]], "false_positive", "bo", "a planned cap")
    now = wall_clock()
    silence = {"matcher": {"team": "research"}, "reason": "a demo", "created_by": "ana"}
    times = dict.fromkeys(("created_at", "happened_at", "not_before"), now)
    common = {"key": ids["xid"], "reason": "alert", "revision": 1, "body": "not for readers"} | times
    outcomes = [("slack", "sent", 1, None), ("pager", "refused", 1, "HTTP 400"), ("hook", "pending", 0, None)]
    with database.transaction() as connection:
        names = "channel", "state", "attempts", "last_error"
        rows = [common | dict(zip(names, each, strict=True)) for each in outcomes]
        connection.execute(insert(tables.deliveries), rows)
        connection.execute(
            insert(tables.silences).values(**silence, starts_at=now, ends_at=now, created_at=now)
        )
    return ids


@pytest.fixture(scope="module")
def fleet(postgres):
    url, role, log = new_database(postgres.port), roles.new_name(), yesterdays_log()
    with closing(Database(url)) as database:
        ids = fill(database, log)
        database.add_reader(role)
        login = roles.new_login(url, role)
        with psycopg.connect(login, autocommit=True, row_factory=namedtuple_row) as reader:
            queries = [each.replace(INCIDENT_ID, ids["xid"]) for each in documented_queries().values()]
            yield SimpleNamespace(
                url=url,
                log=log,
                database=database,
                start=to_datetime(log[1].time_ms),
                ask=lambda query: reader.execute(query).fetchall(),
                answers=dict(enumerate((reader.execute(each).fetchall() for each in queries), 1)),
                incidents={
                    each["kind"]: each for each in run_json("incidents", "--database", url)["incidents"]
                },
            )


def cost_of(gpus):
    return gpus * PRICE * MINUTES / 60


def test_the_queries_about_incidents(fleet):
    assert list(fleet.answers) == list(range(1, 11))
    assert fleet.incidents.keys() == {"xid", "hang", "throttling", "idle_holding"}
    assert [(row.kind, row.usd_per_hour, row.handled_by) for row in fleet.answers[1]] == [
        ("idle_holding", 2 * PRICE, None),
        ("xid", 2 * PRICE, "ana"),
    ]
    assert [(row.team, row.kind, row.incidents, float(row.wasted_usd)) for row in fleet.answers[2]] == [
        ("research", kind, 1, round(fleet.incidents[kind]["wasted_usd"], 2))
        for kind in ("idle_holding", "xid")
    ]
    assert [row[1:] for row in fleet.answers[3]] == [
        ("opened", "critical", None, None, None, ["slack"]),
        ("changed", "critical", None, None, None, []),
        ("changed", "critical", "acknowledged", "ana", "on it", []),
    ]
    assert fleet.answers[3][0].changed_at == fleet.start + timedelta(minutes=20)
    assert [(row.kind, row.answered, row.false_positives) for row in fleet.answers[4]] == [
        ("throttling", 1, 1),
        ("xid", 1, 0),
    ]
    assert fleet.answers[4][1].median_wait == fleet.answers[3][-1].changed_at - fleet.answers[3][0].changed_at
    assert [row[1:6] for row in fleet.answers[10]] == [("pager", "refused", 1, "HTTP 400", "xid")]


def test_the_queries_about_cards(fleet):
    assert [((row.at - fleet.start) / timedelta(minutes=1), *row[2:]) for row in fleet.answers[5]] == [
        (-30, "spare", pci(5), "installed", None),
        (0, "broken", pci(0), "installed", None),
        (20, "broken", pci(0), "xid", [79]),
    ]
    # The throttled GPU was a false positive.
    assert [row[:3] for row in fleet.answers[6]] == [("GPU-broken-0", SERIAL, 1)]


def test_the_queries_about_cost(fleet):
    month, hours = fleet.start.date().replace(day=1), Decimal(MINUTES) / 60
    assert fleet.answers[7] == [
        (month, "research", 7 * hours, cost_of(7), cost_of(2), "USD"),
        (month, "", hours, cost_of(1), 0, "USD"),
    ]
    assert fleet.answers[8] == [("ml", "notebook", "research", 2 * hours, cost_of(2), "USD")]
    assert fleet.answers[9] == [(fleet.start, "test", H100, hours)]


def test_a_plain_sum_leaves_out_symptoms_and_false_positives(fleet):
    lost = {kind: Decimal(str(each["wasted_usd"])) for kind, each in fleet.incidents.items()}
    assert all(lost.values())
    ((usd, hours, estimates),) = fleet.ask(
        "SELECT sum(wasted_usd) a, sum(wasted_gpu_hours) b, sum(estimate_usd) c FROM report_incidents"
    )
    assert (usd, estimates) == (lost["xid"] + lost["idle_holding"], sum(lost.values()))
    assert hours * PRICE == pytest.approx(usd, abs=Decimal("0.00001"))


@pytest.mark.parametrize("view", ["report_ledger", "report_ledger_days", "report_ledger_months"])
def test_each_ledger_view_adds_up_to_what_cost_prints(fleet, view):
    cost = run_json("cost", "--database", fleet.url)["cost"]
    by_state = fleet.ask(
        f"SELECT state || '_usd' AS name, round(sum(cost_usd), 6) FROM {view} GROUP BY state"
    )
    assert {name: float(usd) for name, usd in by_state} == {
        name: usd for name, usd in cost.items() if usd and name.endswith("_usd") and name != "total_usd"
    }


def documented_columns():
    page = (ROOT / "docs/sql-views.md").read_text()
    return {
        view: [
            (name, kind)
            for names, kind in re.findall(r"(?m)^\| (`.*?`) \| `(.*?)` \|", table)
            for name in re.findall(r"`(\w+)`", names)
        ]
        for view, table in re.findall(r"(?ms)^## (report_\w+)$(.*?)(?=^#|\Z)", page)
    }


def test_the_views_have_the_documented_columns_and_types_in_order(fleet):
    query = """
        SELECT attname, replace(format_type(atttypid, atttypmod), 'timestamp with time zone', 'timestamptz')
        FROM pg_attribute WHERE attrelid = '{}'::regclass ORDER BY attnum
    """
    assert documented_columns() == {view: fleet.ask(query.format(view)) for view in VIEW_NAMES}


def test_no_description_is_left_of_a_view_or_a_column_that_is_gone():
    assert tuple(DESCRIPTIONS) == VIEW_NAMES
    described = {name for each in DESCRIPTIONS.values() for names in each.columns for name in names.split()}
    assert described <= {name for columns in COLUMN_TYPES.values() for name in columns}
    with pytest.raises(LookupError, match="new_column needs a description"):
        DESCRIPTIONS["report_nodes"].of("new_column")


def close_a_month(database):
    """Long before any that the documented queries ask about."""
    delta = LedgerDelta(
        to_ms(datetime(2020, 1, 9, tzinfo=UTC)), Account("T4"), "busy", 3_600_000, 10**9, 10**9
    )
    for closes in (True, False):
        with database.transaction() as connection:
            write_ledger(database, connection, Prices(PriceSettings()), "test", [delta])
        if closes:
            close_month(database, BillingSettings(), "2020-01", "ana", "checked", force=False)


def test_sqlite_shows_what_postgres_does(fleet, tmp_path):
    def plain(kind, value):
        if value is None or kind in ("text", "integer", "bigint", "boolean"):
            return value
        if kind == "date":
            return str(value)
        if kind == "timestamptz":
            # What people did is stamped by the clock, which has moved on between the two databases.
            return "today" if as_text(value) > as_text(fleet.start + timedelta(hours=2)) else as_text(value)
        if kind == "numeric":
            return round(float(value), 6)
        value = json.loads(value) if isinstance(value, str) else value
        return value.get("id", value) if isinstance(value, dict) else value

    def as_text(moment):
        return moment if isinstance(moment, str) else f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S.%f}"

    with closing(Database(f"sqlite:///{tmp_path}/watch.db")) as sqlite:
        fill(sqlite, fleet.log)
        for database in (sqlite, fleet.database):
            close_a_month(database)
            (idle,) = (each.id for each in stored_incidents(database) if each.kind == "idle_holding")
            handle(database, [idle], "false_positive", "bo", "kept warm")
        for view, columns in documented_columns().items():
            query = f"SELECT {', '.join(name for name, _ in columns)} FROM {view}"
            kinds = [kind for _, kind in columns]
            on_sqlite, on_postgres = (
                [list(map(plain, kinds, row)) for row in ask(each, query)]
                for each in (sqlite, fleet.database)
            )
            assert on_postgres, view
            assert [row for row in on_postgres if row not in on_sqlite] == [], view
            assert len(on_sqlite) == len(on_postgres)
