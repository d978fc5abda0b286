"""The stream worker: a Kafka consumer group member that runs the pipeline of each cluster it is given.

The event loop talks to Kafka, and three threads work beside it. In one, clusters take short turns at being
fed and at committing their alerts. The others do what takes seconds: writing accounts, and loading a cluster.
"""

import asyncio
import contextlib
import logging
import math
import sys
import time
from collections import Counter
from collections.abc import Collection, Coroutine, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.coordinator.assignors.sticky.sticky_assignor import StickyPartitionAssignor
from aiokafka.errors import IllegalStateError, KafkaError, TopicAuthorizationFailedError

from schemas.incidents import Severity
from schemas.kafka import KafkaSettings
from schemas.kafka_client import client_options, credentials_stamp, disconnect
from schemas.kafka_errors import KafkaRefusedError
from schemas.kafka_probe import diagnose
from schemas.store import Blindness, FencedError, Lag, Store, StoreUnavailableError
from schemas.text import counted
from stream_jobs.garbage import Garbage
from stream_jobs.group_offsets import GroupOffsets
from stream_jobs.owned_cluster import OwnedCluster, RecordCounts
from stream_jobs.pipeline.settings import DetectionSettings
from stream_jobs.rebalances import RebalanceListener
from stream_jobs.runner import ClusterRunner
from stream_jobs.settings import WorkerSettings

logger = logging.getLogger(__name__)

# Waiting for a fuller fetch makes live traffic several times cheaper, for up to 0.2 s of delay.
FETCH_OPTIONS = {"fetch_min_bytes": 1_000_000, "fetch_max_wait_ms": 200}
_POLL_S = 0.25
# A cluster that has this many records waiting gets no more.
_MAX_RECORDS = 2_000
# A turn feeds records for this long, and the loop has its say again after a round of them.
_TURN_S, _ROUND_S = 0.03, 0.25
# How often records are fetched during a round, and a cluster that is being loaded is asked for.
_GLANCE_S = 0.025
# An alert's commit gives up the interpreter at each exchange with the database, and then waits this long
# for a busy thread to hand it back. Python's default of 5 ms would add up to half a second.
_SWITCH_INTERVAL_S = 0.0005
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


def _take_turns(clusters: Mapping[TopicPartition, OwnedCluster]) -> tuple[TopicPartition, Exception] | None:
    """Goes on until a round has passed or nothing is left to do. Returns the cluster that failed, if any."""
    until_s = time.monotonic() + _ROUND_S
    while (now_s := time.monotonic()) < until_s and (
        ready := [key for key, each in clusters.items() if each.is_ready()]
    ):
        partition = min(ready, key=lambda each: clusters[each].place_in_line())
        try:
            clusters[partition].take_turn(now_s + _TURN_S)
        except Exception as error:
            return partition, error
    return None


class Worker:
    def __init__(
        self, kafka: KafkaSettings, settings: WorkerSettings, detection: DetectionSettings, store: Store
    ) -> None:
        self._kafka = kafka
        self._settings = settings
        self._detection = detection
        self._store = store
        self._owned: dict[TopicPartition, OwnedCluster] = {}
        self._claims: dict[TopicPartition, Future[ClusterRunner]] = {}
        self._feeder, self._writer, self._loader = (ThreadPoolExecutor(1) for _ in range(3))
        self._garbage = Garbage()
        self._reporting: asyncio.Task[None] | None = None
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
        interval_s = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL_S)
        try:
            with self._garbage.managed(), self._feeder, self._writer, self._loader:
                await self._stay_connected(stop, drain)
        finally:
            sys.setswitchinterval(interval_s)

    async def _stay_connected(self, stop: asyncio.Event, drain: bool) -> None:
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
            self._forget_lags()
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

    def _forget_lags(self) -> None:
        """Another worker may have our clusters by now, and only one may report their metrics."""
        for owned in self._owned.values():
            owned.lag_records = None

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
            await self._stop_reporting()
            await self._checkpoint(must=drain)
            await self._publish_offsets()
        finally:
            self._keep_claims(set())
            await self._stop_reporting()
            await disconnect(self._consumer.stop())

    async def _checkpoint(self, must: bool = False) -> None:
        for owned in self._owned.values():
            try:
                await asyncio.to_thread(owned.commit_all)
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

    def _is_report_due(self) -> bool:
        return time.monotonic() >= self._report_at_s and self._rebalances.is_stable and not self._claims

    async def _report(self) -> None:
        await self._check_connection()
        if not self._is_report_due():
            return
        for partition in self._owned.keys() & self._consumer.assignment():
            owned, end = self._owned[partition], self._consumer.highwater(partition)
            owned.lag_records = None if end is None else max(end - owned.runner.next_offset, 0)
        lags = [Lag(runner.cluster, runner.epoch, records) for runner, records in self.progress()]
        await asyncio.to_thread(self._store.report, lags)
        self.problem, self._report_at_s = None, time.monotonic() + self._settings.commit_every_s
        await self._publish_offsets()

    def _keep_reporting(self) -> None:
        """In a task of its own, since its requests wait behind a fetch. Its errors are raised here."""
        if (reporting := self._reporting) and reporting.done():
            self._reporting = None
            reporting.result()
        if not self._reporting and (time.monotonic() >= self._check_at_s or self._is_report_due()):
            self._reporting = asyncio.create_task(self._report())

    async def _stop_reporting(self) -> None:
        if reporting := self._reporting:
            self._reporting = None
            reporting.cancel()
            await asyncio.gather(reporting, return_exceptions=True)

    async def _loop(self, stop: asyncio.Event, drain: bool) -> None:
        backoff_s = 0.5
        while not stop.is_set():
            self.turned_at_s = time.monotonic()
            try:
                busy = await self._poll()
                if drain and not busy and await self._caught_up():
                    return
                self._keep_reporting()
                if self._report_at_s:
                    backoff_s = 0.5
            except TopicAuthorizationFailedError as error:
                if drain:
                    raise
                logger.error("Kafka doesn't allow us to read %s; check its ACLs", error.args[0])
                await self._put_off(error.args[0], "Kafka's ACLs don't allow the worker to read it")
            except _ClusterError as error:
                if drain:
                    raise error.__cause__ or error from None
                await self._give_up_for_now(error.args[0], error.__cause__)
            except (StoreUnavailableError, FencedError) as error:
                # The last commit may or may not have landed, so only the database can say where we are.
                logger.warning("%s; reloading in %.1f s", error, backoff_s)
                self._keep_claims(set())
                await self._stop_reporting()
                self._rebalances.needs_takeover, self.reloads, self._report_at_s = True, self.reloads + 1, 0
                self.problem = str(error) if isinstance(error, StoreUnavailableError) else self.problem
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(stop.wait(), backoff_s)
                backoff_s = min(2 * backoff_s, _MAX_BACKOFF_S)
            except IllegalStateError:
                # A partition was taken away between two of our calls; its rebalance will tell us.
                self._rebalances.needs_takeover = True
                await asyncio.sleep(_POLL_S)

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
        """Fetches, and gives the clusters a round of turns. False means that there was nothing to do."""
        if time.monotonic() >= self._retry_at_s:
            self._rebalances.needs_takeover, self._retry_at_s = True, math.inf
        if self._rebalances.needs_takeover and self._rebalances.has_assignment:
            await self._take_over()
        await self._adopt_claimed()
        self._follow_up()
        is_ready = any(each.is_ready() for each in self._owned.values())
        if not await self._fetch(0 if is_ready else _GLANCE_S if self._claims else _POLL_S):
            # With full queues nothing has been awaited, and the rebalance runs in this loop too.
            await asyncio.sleep(_GLANCE_S)
            return True
        had_work = self._has_unfed_records()
        if any(each.is_ready() for each in self._owned.values()):
            await self._round()
        self._collect_garbage()
        # A round fetches too.
        return had_work or self._has_unfed_records()

    def _has_unfed_records(self) -> bool:
        return bool(self._claims) or any(each.waiting or each.must_seek for each in self._owned.values())

    def _collect_garbage(self) -> None:
        if not (self._claims or any(each.is_writing for each in self._owned.values())):
            self._garbage.collect_if_due()

    async def _fetch(self, wait_s: float) -> bool:
        """False if a rebalance is under way, or has yet to be acted on."""
        full = {partition for partition, each in self._owned.items() if len(each.waiting) >= _MAX_RECORDS}
        wanted = self._consumer.assignment() - full if full else ()
        if full and not wanted:
            return self._rebalances.is_stable
        try:
            # `getmany`'s own time-out doesn't cover a rebalance, which lasts as long as the broker is away.
            async with asyncio.timeout(_REBALANCE_WAIT_S):
                batches = await self._consumer.getmany(
                    *wanted, timeout_ms=int(1000 * wait_s), max_records=_MAX_RECORDS
                )
        except TimeoutError:
            return False
        if self._rebalances.needs_takeover:
            return False
        for partition in batches.keys() & self._owned.keys():
            self._owned[partition].add(batches[partition])
        return True

    async def _round(self) -> None:
        """In a thread, so that heartbeats and fetches go on however long a window or a commit takes."""
        turns = asyncio.wrap_future(self._feeder.submit(_take_turns, self._owned))
        try:
            while not (await asyncio.wait([turns], timeout=_GLANCE_S))[0] and self._rebalances.is_stable:
                await self._fetch(0)
        finally:
            if failure := await turns:
                self._drop(*failure)

    def _follow_up(self) -> None:
        """Does what the last round's turns have asked of the loop."""
        for partition, owned in self._owned.items():
            if owned.has_stored:
                owned.has_stored = False
                del self._failures[partition.topic]
            if owned.must_seek and self._rebalances.is_stable:
                self._consumer.seek(partition, owned.seek())

    def _drop(self, partition: TopicPartition, error: Exception) -> NoReturn:
        del self._owned[partition]
        self._garbage.note_dropped_state()
        if isinstance(error, FencedError):
            raise error
        # The database may well take the other clusters' commits, so only the first tries reload all.
        may_pass = self._failures[partition.topic] < _ALERT_AFTER_FAILURES - 1
        if isinstance(error, StoreUnavailableError) and may_pass:
            self._failures[partition.topic] += 1
            raise error
        raise _ClusterError(partition.topic) from error

    async def _take_over(self) -> None:
        """Keep the clusters that are still ours and read each from where it stands, and claim the others."""
        self._rebalances.needs_takeover, self._has_joined = False, True
        assigned = self._consumer.assignment()
        self._consumer.pause(*assigned)
        self._keep_claims(assigned)
        for topic in self._failures.keys() - {partition.topic for partition in assigned}:
            del self._failures[topic]
        for partition in list(self._owned):
            if partition in assigned and await asyncio.to_thread(self._still_owns, partition):
                self._read_on(partition)
            else:
                del self._owned[partition]
                self._garbage.note_dropped_state()
        # So that the old state and the new are not in memory together.
        self._collect_garbage()
        for partition in sorted(assigned - self._owned.keys() - self._claims.keys()):
            if partition.partition != 0:
                logger.error("%s must have one partition; partition %d is not read", *partition)
                continue
            cluster = partition.topic.removeprefix(self._kafka.telemetry_prefix)
            self._claims[partition] = self._loader.submit(
                ClusterRunner, cluster, self._store, self._detection
            )

    def _still_owns(self, partition: TopicPartition) -> bool:
        runner = self._owned[partition].runner
        return self._store.owns(runner.cluster, runner.epoch)

    def _keep_claims(self, partitions: Collection[TopicPartition]) -> None:
        for partition in self._claims.keys() - partitions:
            claim = self._claims.pop(partition)
            claim.cancel()
            # One that has begun can't be cancelled, and is garbage only when it ends.
            claim.add_done_callback(lambda _: self._garbage.note_dropped_state())

    async def _adopt_claimed(self) -> None:
        for partition in [partition for partition, claim in self._claims.items() if claim.done()]:
            if not self._rebalances.is_stable:
                return
            try:
                runner = self._claims.pop(partition).result()
            except StoreUnavailableError:
                raise
            except Exception as error:
                raise _ClusterError(partition.topic) from error
            if (warm_up_ms := runner.warm_up_ms()) is not None:
                async with asyncio.timeout(self._kafka.request_timeout_s):
                    first = (await self._consumer.offsets_for_times({partition: warm_up_ms}))[partition]
                if first:
                    runner.warm_up_from(first.offset)
            self._owned[partition] = OwnedCluster(runner, self._settings, self.records, self._writer)
            logger.info("cluster %s: taken over at offset %d", runner.cluster, runner.committed_offset)
            await self._offsets.rewind_if_ahead(partition, runner)
            self._read_on(partition)

    def _read_on(self, partition: TopicPartition) -> None:
        owned = self._owned[partition]
        owned.runner.verify_again()
        self._consumer.seek(partition, owned.seek())
        self._consumer.resume(partition)

    async def _publish_offsets(self) -> None:
        await self._offsets.publish({key: each.runner.committed_offset for key, each in self._owned.items()})

    async def _caught_up(self) -> bool:
        topics = await self._topics()
        if not topics:
            return True
        if not self._rebalances.is_stable or topics - self._consumer.subscription():
            return False
        ends = await self._consumer.end_offsets(list(self._owned)) if self._owned else {}
        return all([await self._consumer.position(partition) >= end for partition, end in ends.items()])
