"""Writes a database that the upgrade tests start from. README.md says how to run it with released code."""

import lzma
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from sinks.database.connection import Database
from tests.released.story import LASTS_S, Story
from tests.support import services
from tests.support.system import running


def write(url):
    with closing(Database(url)) as database:
        database.migrate()
        with running(Story().world, database, pager=True) as system:
            system.run(LASTS_S - 600)
            xids = {each["nodes"][0]: each["id"] for each in system.incidents("xid")}
            system.handle(xids["n3"], "acknowledged")
            system.handle(xids["n4"], "false_positive")
            system.run(600)
            system.save_snapshot()
            system.run()


def sqlite_file():
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "released.db")
        write(f"sqlite:///{path}")
        with closing(sqlite3.connect(path)) as connection:
            connection.execute("VACUUM")
        return path.read_bytes()


def postgres_dump():
    with services.postgres_server() as server:
        write(url := services.new_database(server.port))
        return subprocess.check_output([services.postgres_programs() / "pg_dump", "--no-owner", url])


if __name__ == "__main__":
    made = postgres_dump() if sys.argv[1].endswith(".sql.xz") else sqlite_file()
    Path(sys.argv[1]).write_bytes(lzma.compress(made, preset=9))
