"""Times the alert for a stuck server, with `watch --prometheus` beside a real Prometheus."""

import argparse
import json
import os
import time

from benchmarks.prometheus_watch import watching
from benchmarks.speed.loopback import serve
from benchmarks.speed.meters import cpu_s, memory_mib
from tests.support.scraping import scraping
from tests.support.servers import LiveServers
from tests.support.services import scratch_folder, wait_for

_STUCK, _STEP_S = 10, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=100)
    parser.add_argument("--scrape-s", type=int, default=15)
    options = parser.parse_args()
    os.environ["WARPVANE_PROMETHEUS_HISTORY_DAYS"] = "0"
    nodes = [f"n{n}" for n in range(max(options.replicas, _STUCK))]
    servers, arrived_s = LiveServers(nodes, gpus=2), dict[str, float]()

    def receive(_: str, body: bytes) -> str:
        data = json.loads(body)["data"]
        arrived_s.setdefault(data["nodes"][0] if data["kind"] == "hang" else data["kind"], time.monotonic())
        return ""

    with (
        scraping("prometheus", servers, options.scrape_s) as server,
        serve(receive) as webhook,
        scratch_folder() as folder,
        watching(server.url, folder, webhook) as process,
    ):
        time.sleep(2 * _STEP_S)
        began_s, before_s = time.monotonic(), cpu_s(process.pid)
        # They stop at times that cover a whole step.
        servers.stuck_s = {node: began_s + n * _STEP_S / _STUCK for n, node in enumerate(nodes[:_STUCK])}
        wait_for(lambda: servers.stuck_s.keys() <= arrived_s.keys(), lambda: str(arrived_s), 300)
        cores, peak_mib = (
            (cpu_s(process.pid) - before_s) / (time.monotonic() - began_s),
            memory_mib(process.pid),
        )
    took_s = sorted(round(arrived_s[node] - at_s) for node, at_s in servers.stuck_s.items())
    others = sorted(arrived_s.keys() - servers.stuck_s.keys())
    print(
        f"{len(nodes)} replicas scraped every {options.scrape_s} s: {cores:.3f} of a core, {peak_mib:.0f} MiB"
    )
    print(f"Seconds from each stop to its alert: {took_s}. Other alerts: {others}")


if __name__ == "__main__":
    main()
