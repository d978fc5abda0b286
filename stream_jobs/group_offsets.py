"""The consumer group's offsets in Kafka. They serve lag dashboards: workers resume from the database's."""

import asyncio
import contextlib
import logging

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import KafkaError

from stream_jobs.rebalances import RebalanceListener
from stream_jobs.runner import ClusterRunner

logger = logging.getLogger(__name__)

# Either request would otherwise wait for as long as a rebalance lasts.
_READ_WAIT_S, _COMMIT_WAIT_S = 2, 1


class GroupOffsets:
    def __init__(self, consumer: AIOKafkaConsumer, rebalances: RebalanceListener) -> None:
        self._consumer = consumer
        self._rebalances = rebalances
        self._committing: asyncio.Future[None] | None = None

    async def publish(self, offsets: dict[TopicPartition, int]) -> None:
        """A failure loses nothing, and is ignored."""
        if self._committing:
            await asyncio.wait([self._committing], timeout=_COMMIT_WAIT_S)
        is_busy = self._committing is not None and not self._committing.done()
        if offsets and self._rebalances.has_assignment and not is_busy:
            # It isn't cancelled when we stop waiting, since aiokafka would then log its failure as a crash.
            self._committing = asyncio.ensure_future(self._consumer.commit(offsets))
            self._committing.add_done_callback(lambda task: task.cancelled() or task.exception())
            await asyncio.wait([self._committing], timeout=_COMMIT_WAIT_S)

    async def rewind_if_ahead(self, partition: TopicPartition, runner: ClusterRunner) -> None:
        """Kafka gets an offset only after the database, so it is ahead only of a new or restored one."""
        with contextlib.suppress(KafkaError, TimeoutError):
            reached = await asyncio.wait_for(self._consumer.committed(partition), _READ_WAIT_S) or 0
            if reached > runner.committed_offset:
                logger.warning(
                    "cluster %s: the database is new or a backup, so %d records are read again",
                    *(runner.cluster, reached - runner.committed_offset),
                )
                await self.publish({partition: runner.committed_offset})
