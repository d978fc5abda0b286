"""What the first schema had sent, or had yet to send, is neither repeated nor lost."""

from contextlib import closing

from sqlalchemy import column, insert, inspect, table

from sinks import tables
from sinks.clock import wall_clock
from sinks.database import Database, upgrade_tables
from tests.support.commands import run
from tests.support.scenarios import Scenario, records
from tests.support.stored import play, rows


def test_deliveries_are_carried_over(database_url, tmp_path, webhook, monkeypatch):
    slow = Scenario(30, every_s=30).set(0, 12, [1], sm_clock_mhz=1500, power_w=520)
    broken = [
        Scenario(30, 1, 30, node=name).held_by(f"{name}-1").xid(1, code)
        for name, code in (("a", 79), ("b", 48))
    ]
    with closing(Database(f"sqlite:///{tmp_path}/new.db")) as new, closing(Database(database_url)) as old:
        new.migrate()
        play(new, records(slow, *broken))
        names = {row.id: row.state["nodes"][0] for row in rows(new, tables.incidents) if not row.caused_by}
        outbox = [row._asdict() for row in rows(new, tables.outbox) if row.incident_id in names]
        first = {names[row["incident_id"]]: row for row in reversed(outbox)}
        with old.transaction() as connection:
            upgrade_tables(connection, "0001")

            def fill(name, found):
                known = {each["name"] for each in inspect(connection).get_columns(name)}
                types = {each.name: each.type for each in tables.metadata.tables[name].c}
                shape = table(name, *(column(each, types.get(each)) for each in known))
                connection.execute(insert(shape), [{key: row.get(key) for key in known} for row in found])

            fill("incidents", [row._asdict() for row in rows(new, tables.incidents)])
            # The end of the slow GPU's incident has yet to be routed.
            fill(
                "outbox",
                [
                    row | {"announced": None if "incident.resolved" in row["event"] else True}
                    for row in outbox
                ],
            )
            common = {"channel": "webhook", "attempts": 1, "not_before": wall_clock()}
            fill(
                "deliveries",
                [
                    common | {"outbox_id": row["id"], "incident_id": row["incident_id"], "state": state}
                    for row, state in ((first["n1"], "sent"), (first["a"], "sent"), (first["b"], "pending"))
                ],
            )
    monkeypatch.setenv("WARPVANE_NOTIFY_PUBLISH_ANOMALIES", "false")
    assert run("notify", "--drain", "--database", database_url, "--webhook", webhook.url).returncode == 0
    told = [(names[event["subject"]], event["type"].rpartition(".")[2]) for event in webhook.received]
    assert sorted(told) == [("b", "opened"), ("n1", "resolved")]
