"""What a command loads decides how soon it starts."""

import subprocess
import sys

import pytest

from sinks.database.connection import Database

HEAVY = {
    *("PIL", "aiohttp", "aiokafka", "alembic", "fastapi", "grpc", "httpx", "jinja2", "kubernetes", "numpy"),
    *("psycopg", "scipy", "slack_sdk", "sqlalchemy", "collectors.recordings.formats", "detectors.registry"),
}
QUERY, VIEWS = {"sqlalchemy"}, {"sqlalchemy", "numpy"}
SPY = """
import atexit, gc, os, sys
state = lambda: (gc.isenabled(), gc.get_freeze_count() > 10_000, os.environ["OPENBLAS_NUM_THREADS"])
atexit.register(lambda: print("\\n", *state(), *sys.modules))
import warpvane.__main__
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("start")
    database = Database(f"sqlite:///{folder}/warpvane.db")
    database.migrate()
    database.close()
    (folder / "settings.toml").write_text("[detection.idle_holding]\nwarning_after_s = 3600\n")
    (folder / "gpus.csv").write_text("timestamp,index,utilization.gpu [%]\n2026/03/02 09:00:00,0,90\n")
    return folder


@pytest.mark.parametrize(
    ("line", "allowed"),
    [
        ("incidents", QUERY),
        ("cost", QUERY),
        ("silence", QUERY),
        ("lessons", QUERY),
        ("status", VIEWS),
        ("nodes", VIEWS),
        ("report", {*VIEWS, "detectors.registry"}),
        ("analyze gpus.csv", {"numpy", "httpx", "detectors.registry", "collectors.recordings.formats"}),
    ],
)
def test_a_command_loads_only_what_it_uses(folder, monkeypatch, line, allowed):
    monkeypatch.delenv("OPENBLAS_NUM_THREADS", raising=False)
    command = [sys.executable, "-c", SPY, *line.split(), "--config", "settings.toml"]
    last_line = subprocess.check_output(command, cwd=folder, text=True).splitlines()[-1]
    collects_garbage, has_frozen_its_modules, blas_threads, *loaded = last_line.split()
    assert f"warpvane.cli.{line.split()[0]}" in loaded
    assert HEAVY.intersection(loaded) <= allowed
    assert (collects_garbage, has_frozen_its_modules, blas_threads) == ("True", "True", "1")
