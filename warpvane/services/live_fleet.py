"""Publishes the demo's fleet to Kafka: its history at once, and then in real time."""

import asyncio
import logging
import re
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from aiokafka.errors import KafkaError

from collectors.recordings.replay import last_record, producing, send_in_order
from schemas.clock import HOUR_MS, MINUTE_MS
from schemas.errors import UserError
from schemas.events import Message, Record
from schemas.kafka import KafkaSettings, telemetry_config
from schemas.kafka_client import ensure_topic
from schemas.kafka_probe import diagnose
from schemas.text import listed
from schemas.wire import UndecodableError
from warpvane.simulator.collector import records
from warpvane.simulator.demo_fleet.build import build_world
from warpvane.simulator.demo_fleet.plan import DEMO_CLUSTERS, HISTORY_MINUTES, DemoCluster

logger = logging.getLogger(__name__)

_RUN = "simulation-live"
_HISTORY_MS = HISTORY_MINUTES * MINUTE_MS
_LIVE_STEP_S = 2
# A signal or a probe waits for one step.
_LONGEST_STEP_MS = HOUR_MS


def _now_ms() -> int:
    return time.time_ns() // 10**6


async def is_played_to(kafka: KafkaSettings, topic: str) -> bool:
    with suppress(UndecodableError):
        last = await last_record(kafka, topic)
        return last is not None and last.message.collector_run.startswith(_RUN)
    return False


class _ClusterLog:
    """One simulated cluster's log. The run id holds the seed and the start, from which a restart resumes."""

    def __init__(self, site: DemoCluster, seed: int, start_ms: int, last: Record | None) -> None:
        self.start_ms = start_ms
        self._run = f"{_RUN}-{seed}-{start_ms}"
        self._sent_ms, self._sent_seq = (last.time_ms, last.message.seq) if last else (0, -1)
        self._log = enumerate(records(build_world(site, seed, start_ms)))
        self._next = next(self._log, None)

    def unsent(self, since_ms: int, until_ms: int) -> Iterator[Record]:
        """What is older than `since_ms` is passed over, as if the collectors had been off."""
        while self._next and self._next[1].time_ms <= until_ms:
            seq, (time_ms, message) = self._next
            self._next = next(self._log, None)
            if seq > self._sent_seq and time_ms >= max(since_ms, self._sent_ms):
                yield Record(time_ms, Message(1, self._run, seq, 0, message.event))


class LiveFleet:
    def __init__(self, kafka: KafkaSettings, seed: int, now_ms: Callable[[], int] = _now_ms) -> None:
        self._kafka, self._seed, self._now_ms = kafka, seed, now_ms
        self._has_caught_up = False

    def problem(self) -> str | None:
        return None if self._has_caught_up else "it is catching up with the clock"

    async def run(self, stop: asyncio.Event) -> None:
        try:
            topics = {self._kafka.telemetry_topic(site.cluster): site for site in DEMO_CLUSTERS}
            await self._play({topic: await self._resume(topic, site) for topic, site in topics.items()}, stop)
        except (KafkaError, TimeoutError) as error:
            raise await diagnose(self._kafka, error) from error

    async def _resume(self, topic: str, site: DemoCluster) -> _ClusterLog:
        # The history needs its own times, as a replay does. Unlike a replay it never ends, so it expires.
        config = telemetry_config("CreateTime", self._kafka.telemetry_retention_days)
        await ensure_topic(self._kafka, topic, config)
        with suppress(UndecodableError):
            if (last := await last_record(self._kafka, topic)) is None:
                return _ClusterLog(
                    site, self._seed, self._now_ms() // MINUTE_MS * MINUTE_MS - _HISTORY_MS, None
                )
            if run := re.fullmatch(rf"{_RUN}-{self._seed}-(\d+)", last.message.collector_run):
                return _ClusterLog(site, self._seed, int(run[1]), last)
        raise UserError(f"{topic} holds something other than the simulated fleet of --seed {self._seed}")

    async def _play(self, logs: dict[str, _ClusterLog], stop: asyncio.Event) -> None:
        played_ms = min(log.start_ms for log in logs.values())
        async with producing(self._kafka) as producer:
            while not stop.is_set():
                now_ms = self._now_ms()
                played_ms = min(played_ms + _LONGEST_STEP_MS, now_ms)
                # A new log starts on a whole minute, and takes a moment to build.
                since_ms = now_ms - _HISTORY_MS - 5 * MINUTE_MS
                for topic, log in logs.items():
                    await send_in_order(producer, topic, log.unsent(since_ms, played_ms))
                if played_ms < now_ms:
                    await asyncio.sleep(0)
                    continue
                if not self._has_caught_up:
                    self._has_caught_up = True
                    clusters = listed([site.cluster for site in DEMO_CLUSTERS])
                    logger.info("the simulated clusters %s now follow the clock", clusters)
                with suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), _LIVE_STEP_S)
