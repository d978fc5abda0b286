"""Notes the consumer group's rebalances, for the worker's main loop to act on."""

from collections.abc import Collection

from aiokafka import AIOKafkaConsumer, ConsumerRebalanceListener, TopicPartition


class RebalanceListener(ConsumerRebalanceListener):  # type: ignore[misc]
    """Only sets flags. aiokafka swallows a listener's errors, so the work is done in the main loop."""

    def __init__(self, consumer: AIOKafkaConsumer) -> None:
        # False from the start of a rebalance until its new assignment arrives.
        self.has_assignment = False
        # Whether the worker has yet to claim the assigned clusters. It also sets this itself, to reload.
        self.needs_takeover = False
        self._consumer = consumer

    @property
    def is_stable(self) -> bool:
        return self.has_assignment and not self.needs_takeover

    def on_partitions_revoked(self, revoked: Collection[TopicPartition]) -> None:
        self.has_assignment = False

    def on_partitions_assigned(self, assigned: Collection[TopicPartition]) -> None:
        # Nothing may be fetched until the worker has sought to the offsets in the database.
        self._consumer.pause(*assigned)
        self.needs_takeover = self.has_assignment = True
