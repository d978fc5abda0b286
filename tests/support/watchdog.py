"""For tests of the incidents that Warpvane raises about itself."""

from sqlalchemy import insert, update

from schemas.clock import to_ms
from sinks.database import tables


def received_events(webhook):
    """The type of each event that arrived, with its incident's kind and cluster."""
    return [
        (each["type"].rpartition(".")[2], each["data"]["kind"], each["data"]["cluster"])
        for each in webhook.received
    ]


def report_lag(fleet, data_age_s, lag_records, name="east"):
    """Updates a cluster's row as a worker that is alive would."""
    values = {
        "last_time_ms": to_ms(fleet.now) - 1000 * data_age_s,
        "lag_records": lag_records,
        "polled_at": fleet.now,
    }
    with fleet.database.transaction() as connection:
        if not connection.execute(
            update(tables.clusters).where(tables.clusters.c.name == name).values(values)
        ).rowcount:
            row = {"name": name, "epoch": 1, "next_offset": 1, "undecodable_messages": 0, "live": True}
            row["stored_at"] = fleet.now
            connection.execute(insert(tables.clusters).values(row | values | {"own_settings": ""}))
