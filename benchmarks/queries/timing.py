"""Times queries, commands and routes as a user meets them, and prints a table for each."""

import os
import re
import resource
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

import httpx
import psycopg

from benchmarks.queries.cases import EXAMPLES, Case, command_cases, route_cases
from benchmarks.queries.page import documented_queries
from tests.support.commands import COMMAND
from tests.support.services import free_ports, wait_for


class FailedError(Exception):
    pass


class Timer:
    """`wanted` is a pattern, for the only lines to time."""

    def __init__(self, url: str, session: psycopg.Connection[Any], runs: int, wanted: str) -> None:
        self._session, self._runs, self._wanted = session, runs, re.compile(wanted)
        # None of the caller's own settings, which could name a real broker or channel.
        others = {name: value for name, value in os.environ.items() if not name.startswith("WARPVANE_")}
        self._environment = others | {"WARPVANE_DATABASE_URL": url, "PYTHONDONTWRITEBYTECODE": ""}
        self.failures: list[str] = []

    def time_queries(self) -> None:
        queries = documented_queries()

        def ask(case: Case) -> int:
            if not (rows := self._session.execute(queries[case.line].encode()).fetchall()):
                raise FailedError("no rows")
            return len(rows)

        self._table("Query | Rows", map(Case, queries), ask)

    def time_commands(self) -> None:
        def ask(case: Case) -> int:
            done = subprocess.run([*COMMAND, *case.line.split()], env=self._environment, capture_output=True)
            if done.returncode:
                raise FailedError(done.stderr.decode()[-300:])
            return done.stdout.count(b"\n")

        self._table(
            "Command | Lines",
            command_cases(),
            ask,
            lambda: sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]),
        )

    def time_routes(self) -> None:
        # A stale cluster has less to show, and so would answer sooner.
        self._session.execute("UPDATE fleet_use SET as_of = now()")
        (port,) = free_ports(1)
        variables = self._environment | {"WARPVANE_WEB_LOCAL_ROLE": "operator"}
        serve = [*COMMAND, "serve", "--port", str(port)]
        address = f"http://127.0.0.1:{port}"
        with (
            subprocess.Popen(serve, env=variables, stderr=subprocess.DEVNULL) as server,
            httpx.Client(base_url=address, headers={"origin": address}, timeout=300) as client,
        ):

            def is_up() -> bool:
                with suppress(httpx.ConnectError):
                    return client.get("/api/v1/overview").is_success
                return False

            def ask(case: Case) -> int:
                method, path = case.line.split()
                if not (answer := client.request(method, path, json=case.body)).is_success:
                    raise FailedError(answer.text[:300])
                return len(answer.content)

            try:
                wait_for(is_up, lambda: "serve didn't start")
                cases = route_cases(client.get("/openapi.json").json())
                # The process's own CPU clock, as clock_getcpuclockid names it.
                self._table("Route | Bytes", cases, ask, partial(time.clock_gettime, ~server.pid << 3 | 2))
            finally:
                server.terminate()

    def _filled(self, line: str) -> str:
        def example(name: re.Match[str]) -> str:
            (value,) = self._session.execute(f"{EXAMPLES[name[1]]} LIMIT 1".encode()).fetchone() or ("",)
            return str(value)

        return re.sub(r"\{(\w+)\}", example, line)

    def _table(
        self,
        headings: str,
        cases: Iterable[Case],
        ask: Callable[[Case], int],
        cpu_s: Callable[[], float] = time.process_time,
    ) -> None:
        """The first run meets empty caches. The CPU time is that run's, without Postgres's."""
        print(f"\n| {headings} | First, ms | Its CPU, ms | Median, ms |\n|---|---|---|---|---|")
        for case in (each for each in cases if self._wanted.search(each.line)):
            filled, times_s, cpus_s = case._replace(line=self._filled(case.line)), [], []
            try:
                for _ in range(1 if case.changes else self._runs):
                    began_s, used_s = time.perf_counter(), cpu_s()
                    size = ask(filled)
                    times_s.append(time.perf_counter() - began_s)
                    cpus_s.append(cpu_s() - used_s)
            except FailedError as error:
                self.failures.append(f"{filled.line}: {error}")
                continue
            figures = (f"{1000 * each:,.0f}" for each in (times_s[0], cpus_s[0], statistics.median(times_s)))
            print(f"| {case.line} | {size:,} | {' | '.join(figures)} |", flush=True)
