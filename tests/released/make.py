"""Writes the database that the upgrade test starts from. README.md says how to run it with released code."""

import lzma
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from sinks.database import Database
from tests.released.story import LASTS_S, Story
from tests.support.system import running


def write(path):
    with closing(Database(f"sqlite:///{path}")) as database:
        database.migrate()
        with running(Story().world, database, pager=True) as system:
            system.run(LASTS_S - 600)
            xids = {each["nodes"][0]: each["id"] for each in system.incidents("xid")}
            system.handle(xids["n3"], "acknowledged")
            system.handle(xids["n4"], "false_positive")
            system.run(600)
            system.save_snapshot()
            system.run()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("VACUUM")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        write(made := Path(folder, "released.db"))
        Path(sys.argv[1]).write_bytes(lzma.compress(made.read_bytes(), preset=9))
