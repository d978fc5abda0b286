"""The stream worker: a Kafka consumer group member that runs the pipeline of each cluster it is given."""

import asyncio
import contextlib
import gc
import logging
import math
import time
from collections import Counter
from collections.abc import Coroutine
from typing import Any

from aiokafka import AIOKafkaConsumer, ConsumerRecord, TopicPartition
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.errors import IllegalStateError, KafkaError, TopicAuthorizationFailedError

from schemas.incidents import Severity
from schemas.kafka import KafkaSettings
from schemas.kafka_client import client_options, credentials_stamp, disconnect
from schemas.kafka_errors import KafkaRefusedError
from schemas.kafka_probe import diagnose
from schemas.store import Blindness, FencedError, Lag, Store, StoreUnavailableError
from schemas.text import counted
from stream_jobs.group_offsets import GroupOffsets
from stream_jobs.owned_cluster import OwnedCluster, RecordCounts
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.rebalances import RebalanceListener
from stream_jobs.runner import ClusterRunner
from stream_jobs.settings import WorkerSettings

logger = logging.getLogger(__name__)

# Waiting for a fuller fetch makes live traffic several times cheaper, for a tenth of a second's delay.
FETCH_OPTIONS = {"fetch_min_bytes": 1_000_000, "fetch_max_wait_ms": 100}
_POLL_MS = 250
_MAX_RECORDS = 5_000
# After this long in one round, periodic commits wait for the next, so that no Xid waits for them all.
_PERIODIC_COMMITS_S = 0.1
# By default Python searches a large fleet's whole state for cycles, of which it has none, again and again.
_GC_THRESHOLDS = 10_000, 20, 50
_MAX_BACKOFF_S = 15
_REBALANCE_WAIT_S = 2
_RECONNECT_S = 3
_REMIND_S = 60
_PUT_OFF_S = 30
# A failover or a rebalance may cost a cluster one try or two.
_ALERT_AFTER_FAILURES = 3


class _CredentialsChangedError(Exception):
    """A consumer reads its credentials once, and would fail at its next connection."""


class _ClusterError(Exception):
    """One cluster's pipeline has crashed, or its commits keep failing. Its argument is the topic."""


async def _unless_stopped(connecting: Coroutine[Any, Any, None], stop: asyncio.Event) -> None:
    """A broker that is away must not hold up a stop."""
    tasks = asyncio.ensure_future(connecting), asyncio.ensure_future(stop.wait())
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
    if tasks[0] not in done:
        raise TimeoutError
    tasks[0].result()


class Worker:
    def __init__(
        self, kafka: KafkaSettings, settings: WorkerSettings, detection: DetectionSettings, store: Store
    ) -> None:
        self._kafka = kafka
        self._settings = settings
        self._detection = detection
        self._store = store
        self._owned: dict[TopicPartition, OwnedCluster] = {}
        # For monitoring, which reads them from another thread.
        self.problem: str | None = "it is connecting to Kafka"
        self.turned_at_s = time.monotonic()
        self.records = RecordCounts()
        self.reloads = 0
        # By topic, the failures since its last periodic commit.
        self._failures: Counter[str] = Counter()
        self._has_connected = self._has_joined = False
        self._remind_at_s = self._check_at_s = self._report_at_s = 0.0
        self._retry_at_s = math.inf

    def progress(self) -> list[tuple[ClusterRunner, int]]:
        """Each of our clusters, and how many records it has yet to read."""
        return [
            (each.runner, each.lag_records)
            for each in list(self._owned.values())
            if each.lag_records is not None
        ]

    def failing_topics(self) -> list[str]:
        return sorted(topic for topic, n in dict(self._failures).items() if n >= _ALERT_AFTER_FAILURES)

    async def run(self, stop: asyncio.Event, drain: bool = False) -> None:
        """Work until `stop` is set or, with `drain`, until every assigned cluster is caught up."""
        self._draining = drain
        gc.set_threshold(*_GC_THRESHOLDS)
        while not stop.is_set():
            try:
                await self._consume(stop, drain)
                return
            except _CredentialsChangedError:
                logger.info("Kafka's credentials have changed, so we connect again")
                continue
            except (KafkaError, KafkaRefusedError, TimeoutError) as error:
                if stop.is_set():
                    break
                explained = await diagnose(self._kafka, error)
            self.problem, self.turned_at_s = str(explained), time.monotonic()
            # Another worker may have our clusters by now, and only one may report their metrics.
            for owned in self._owned.values():
                owned.lag_records = None
            # At start-up a refusal is a mistake in the settings. Later it may be a secret in mid-rotation.
            mistake = isinstance(explained, KafkaRefusedError) and not self._has_joined
            if drain or mistake or not self._has_connected:
                raise explained
            if time.monotonic() >= self._remind_at_s:
                logger.warning("%s; trying again", explained)
                self._remind_at_s = time.monotonic() + _REMIND_S
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(stop.wait(), _RECONNECT_S)
        await self._checkpoint()

    async def _consume(self, stop: asyncio.Event, drain: bool) -> None:
        """Each consumer reads the secrets anew. The clusters' state outlives it, as it does a rebalance."""
        settings, self._credentials = self._settings, credentials_stamp(self._kafka)
        self._consumer = AIOKafkaConsumer(
            **client_options(self._kafka),
            group_id=settings.group_id,
            enable_auto_commit=False,
            auto_offset_reset="earliest",
            partition_assignment_strategy=(StickyPartitionAssignor,),
            session_timeout_ms=settings.session_timeout_s * 1000,
            heartbeat_interval_ms=settings.session_timeout_s * 1000 // 5,
            metadata_max_age_ms=settings.discover_every_s * 1000,
            **FETCH_OPTIONS,
        )
        self._rebalances = RebalanceListener(self._consumer)
        self._offsets = GroupOffsets(self._consumer, self._rebalances)
        try:
            self._consumer.subscribe(pattern=self._kafka.telemetry_pattern, listener=self._rebalances)
            # This too may wait for a rebalance.
            async with asyncio.timeout(2 * (self._kafka.request_timeout_s + settings.session_timeout_s)):
                await _unless_stopped(self._consumer.start(), stop)
            found = counted(len(await self._topics()), "topic")
            logger.info("watching topics named %s<cluster>: %s so far", self._kafka.telemetry_prefix, found)
            self._has_connected, self._remind_at_s, self.problem = True, 0, None
            await self._loop(stop, drain)
            await self._checkpoint(must=drain)
            await self._publish_offsets(list(self._owned))
        finally:
            await disconnect(self._consumer.stop())

    async def _checkpoint(self, must: bool = False) -> None:
        for owned in self._owned.values():
            try:
                await asyncio.to_thread(owned.runner.commit, checkpoint=True)
            except FencedError:
                continue
            except StoreUnavailableError as error:
                if must:
                    raise
                logger.warning("%s; the next worker reads on from what is stored", error)
                return

    async def _topics(self) -> set[str]:
        return set(filter(self._kafka.is_telemetry, await self._consumer.topics()))

    async def _check_connection(self) -> None:
        """A consumer that has lost the broker looks just like one with nothing to read."""
        if time.monotonic() >= self._check_at_s:
            if credentials_stamp(self._kafka) != self._credentials:
                raise _CredentialsChangedError
            await self._topics()
            self._check_at_s = time.monotonic() + self._settings.discover_every_s

    async def _report_lag(self) -> None:
        if time.monotonic() < self._report_at_s or not self._rebalances.is_stable:
            return
        for partition in self._owned.keys() & self._consumer.assignment():
            owned, end = self._owned[partition], self._consumer.highwater(partition)
            owned.lag_records = None if end is None else max(end - owned.runner.next_offset, 0)
        lags = [Lag(runner.cluster, runner.epoch, records) for runner, records in self.progress()]
        await asyncio.to_thread(self._store.report, lags)
        self.problem, self._report_at_s = None, time.monotonic() + self._settings.commit_every_s

    async def _loop(self, stop: asyncio.Event, drain: bool) -> None:
        backoff_s = 0.5
        while not stop.is_set():
            self.turned_at_s = time.monotonic()
            try:
                busy = await self._poll()
                if drain and not busy and await self._caught_up():
                    return
                await self._check_connection()
                await self._report_lag()
                backoff_s = 0.5
            except TopicAuthorizationFailedError as error:
                if drain:
                    raise
                logger.error("Kafka doesn't allow us to read %s; check its ACLs", error.args[0])
                await self._put_off(error.args[0], "Kafka's ACLs don't allow the worker to read it")
            except _ClusterError as error:
                cause = error.__cause__
                if drain:
                    raise cause or error from None
                await self._give_up_for_now(error.args[0], cause)
            except (StoreUnavailableError, FencedError) as error:
                # The last commit may or may not have landed, so only the database can say where we are.
                logger.warning("%s; reloading in %.1f s", error, backoff_s)
                self._rebalances.needs_takeover, self.reloads, self._report_at_s = True, self.reloads + 1, 0
                self.problem = str(error) if isinstance(error, StoreUnavailableError) else self.problem
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), backoff_s)
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
            except IllegalStateError:
                # A partition was taken away between two of our calls; its rebalance will tell us.
                self._rebalances.needs_takeover = True
                await asyncio.sleep(_POLL_MS / 1000)

    async def _give_up_for_now(self, topic: str, error: BaseException | None) -> None:
        refused = isinstance(error, StoreUnavailableError)
        # The text of an unforeseen error might hold anything, so an alert gets only its type.
        cause, trace = (str(error), None) if refused else (type(error).__name__, error)
        logger.error(
            "%s can't be processed (%s); trying again in %d s", topic, cause, _PUT_OFF_S, exc_info=trace
        )
        self.reloads += refused
        await self._put_off(topic, cause)

    async def _put_off(self, topic: str, cause: str) -> None:
        """Pauses a failing cluster so that the others go on, and alerts if it keeps failing."""
        self._consumer.pause(*(each for each in self._consumer.assignment() if each.topic == topic))
        self._retry_at_s = min(self._retry_at_s, time.monotonic() + _PUT_OFF_S)
        self._failures[topic] += 1
        if self._failures[topic] < _ALERT_AFTER_FAILURES:
            return
        cluster = topic.removeprefix(self._kafka.telemetry_prefix)
        blindness = Blindness(
            Severity.CRITICAL,
            f"The worker keeps failing on {cluster} ({cause}), so its GPUs are unwatched.",
            "Read the log of `warpvane process`, which has the whole error. The records wait in Kafka.",
        )
        # If the database takes no alert, `notify` finds that out too.
        with contextlib.suppress(StoreUnavailableError):
            await asyncio.to_thread(self._store.report_blindness, cluster, blindness)

    async def _poll(self) -> bool:
        """Fetches and processes one round of records. False means that there was nothing to do."""
        if time.monotonic() >= self._retry_at_s:
            self._rebalances.needs_takeover, self._retry_at_s = True, math.inf
        if self._rebalances.needs_takeover and self._rebalances.has_assignment:
            await self._take_over()
        try:
            # `getmany`'s own time-out doesn't cover a rebalance, which lasts as long as the broker is away.
            async with asyncio.timeout(_REBALANCE_WAIT_S):
                batches = await self._consumer.getmany(timeout_ms=_POLL_MS, max_records=_MAX_RECORDS)
        except TimeoutError:
            return True
        if self._rebalances.needs_takeover:
            return True
        await self._publish_offsets(await self._process(batches))
        return bool(batches)

    async def _process(
        self, batches: dict[TopicPartition, list[ConsumerRecord[bytes, bytes]]]
    ) -> list[TopicPartition]:
        """Gives each cluster its turn, longest uncommitted first. Returns the partitions that committed."""
        committed, until_s = [], time.monotonic() + _PERIODIC_COMMITS_S
        for turn, (partition, owned) in enumerate(
            sorted(self._owned.items(), key=lambda each: each[1].committed_at_s)
        ):
            has_time = not turn or time.monotonic() < until_s
            if partition not in batches and not (has_time and owned.is_due()):
                continue
            before, periodic_at_s = owned.runner.committed_offset, owned.committed_at_s
            try:
                # In a thread, so that heartbeats go on however long a window or a commit takes.
                took_all = await asyncio.to_thread(owned.process, batches.get(partition, []), has_time)
            except Exception as error:
                del self._owned[partition]
                if isinstance(error, FencedError):
                    raise
                # The database may well take the other clusters' commits, so only the first tries reload all.
                may_pass = self._failures[partition.topic] < _ALERT_AFTER_FAILURES - 1
                if isinstance(error, StoreUnavailableError) and may_pass:
                    self._failures[partition.topic] += 1
                    raise
                # Records that were fetched for the later clusters have not been fed to them.
                for other, waiting in self._owned.items():
                    self._consumer.seek(other, waiting.runner.read_from)
                raise _ClusterError(partition.topic) from error
            if not took_all:
                self._consumer.seek(partition, owned.runner.read_from)
            if owned.runner.committed_offset != before:
                committed.append(partition)
                if owned.committed_at_s != periodic_at_s:
                    del self._failures[partition.topic]
        return committed

    async def _take_over(self) -> None:
        """Keep the clusters that are still ours, claim the others, and read each from where it stands."""
        self._rebalances.needs_takeover, self._has_joined = False, True
        assigned = self._consumer.assignment()
        self._consumer.pause(*assigned)
        self._owned = {partition: owned for partition, owned in self._owned.items() if partition in assigned}
        for topic in self._failures.keys() - {partition.topic for partition in assigned}:
            del self._failures[topic]
        for partition in sorted(assigned):
            if partition.partition != 0:
                logger.error("%s must have one partition; partition %d is not read", *partition)
                continue
            cluster = partition.topic.removeprefix(self._kafka.telemetry_prefix)
            owned = self._owned.get(partition)
            if owned is None or not await asyncio.to_thread(self._store.owns, cluster, owned.runner.epoch):
                self._owned.pop(partition, None)
                if (runner := await self._claim(partition.topic, cluster)) is None:
                    continue
                owned = self._owned[partition] = OwnedCluster(runner, self._settings, self.records)
                logger.info("cluster %s: taken over at offset %d", cluster, runner.committed_offset)
                await self._offsets.rewind_if_ahead(partition, runner)
            owned.runner.verify_again()
            self._consumer.seek(partition, owned.runner.read_from)
            self._consumer.resume(partition)

    async def _claim(self, topic: str, cluster: str) -> ClusterRunner | None:
        try:
            return await asyncio.to_thread(ClusterRunner, cluster, self._store, self._detection)
        except StoreUnavailableError:
            raise
        except Exception as error:
            if self._draining:
                raise
            await self._give_up_for_now(topic, error)
            return None

    async def _publish_offsets(self, partitions: list[TopicPartition]) -> None:
        offsets = {partition: self._owned[partition].runner.committed_offset for partition in partitions}
        await self._offsets.publish(offsets)

    async def _caught_up(self) -> bool:
        topics = await self._topics()
        if not topics:
            return True
        if not self._rebalances.is_stable or topics - self._consumer.subscription():
            return False
        ends = await self._consumer.end_offsets(list(self._owned)) if self._owned else {}
        return all([await self._consumer.position(partition) >= end for partition, end in ends.items()])
