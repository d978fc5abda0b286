"""Times the reading of a new cluster's past from a real Prometheus, and what it costs a live commit."""

import argparse
import os
import time
from contextlib import closing, suppress
from pathlib import Path

from collectors.prometheus.follower import FIRST_START_MS
from collectors.settings import PrometheusSettings
from schemas.store import FencedError, Lag
from sinks.database.backfills import due_backfills
from sinks.database.connection import Database
from sinks.database.store import SqlStore
from tests.support.exporter_series import served
from tests.support.followed_fleet import follow
from tests.support.prometheus import PASSWORD, USER, prometheus_with
from tests.support.scenarios import Scenario
from tests.support.services import scratch_folder
from warpvane.services.backfill import backfilling
from warpvane.settings.all import Settings

_GPUS_A_NODE, _LIVE_MINUTES = 8, FIRST_START_MS // 60_000


def _child_peak_mib() -> float:
    """Its own high-water mark. What `getrusage` gives starts from this process's size."""
    with suppress(OSError, IndexError):
        for listing in Path("/proc/self/task").glob("*/children"):
            for pid in listing.read_text().split():
                if b"backfill_process" in Path(f"/proc/{pid}/cmdline").read_bytes():
                    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) / 1024
    return 0


def _measure(database: Database, settings: Settings, minutes: int) -> str:
    store = SqlStore(database, settings.price_list(), settings.prometheus.history_days)
    follow(database, settings, [minutes + _LIVE_MINUTES], store=store)
    lag = Lag("default", store.claim("default").epoch, 0)
    before, longest_s, peak_mib = os.times(), 0.0, 0.0
    with backfilling(database, settings):
        while due_backfills(database):
            started_s = time.monotonic()
            with suppress(FencedError):
                store.report([lag])
            longest_s, peak_mib = (
                max(longest_s, time.monotonic() - started_s),
                max(peak_mib, _child_peak_mib()),
            )
            time.sleep(0.05)
    after = os.times()
    cpu_s = after.children_user + after.children_system - before.children_user - before.children_system
    return (
        f"{after.elapsed - before.elapsed:.0f} s, {cpu_s:.0f} CPU-s, {peak_mib:.0f} MiB; "
        f"a live write waited at most {longest_s:.2f} s"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nodes", type=int, default=4, help=f"Of {_GPUS_A_NODE} GPUs and one job each.")
    parser.add_argument("--hours", type=int, default=168)
    options = parser.parse_args()
    minutes = options.hours * 60
    nodes = (
        Scenario(minutes + _LIVE_MINUTES, _GPUS_A_NODE, 30, n, f"n{n}").held_by(f"job{n}")
        for n in range(options.nodes)
    )
    with (
        prometheus_with([each for node in nodes for each in served(node)]) as url,
        scratch_folder() as folder,
    ):
        (folder / "password").write_text(PASSWORD)
        source = PrometheusSettings(url, user=USER, password_file=str(folder / "password"))
        with closing(Database(f"sqlite:///{folder}/warpvane.db")) as database:
            database.migrate()
            with database.beside_readers():
                figures = _measure(database, Settings(prometheus=source), minutes)
    print(f"{options.nodes * _GPUS_A_NODE} GPUs over {options.hours} h: {figures}")


if __name__ == "__main__":
    main()
