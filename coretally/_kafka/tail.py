"""Keep up with some topics through one consumer, by asking now and then for what is new."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from coretally._kafka.cluster import REQUEST_SECONDS, Cluster, Place
from coretally._kafka.reading import READ_TO_AN_END, failure_of, position_of, read_places
from coretally._runtime.errors import TransientError


class Tail:
    """Follows topics for read-only views. Where messages have expired, it goes on with the oldest that is left.

    With `back`, it starts each partition that many offsets before its end, and never falls further behind.
    """

    def __init__(self, cluster: Cluster, back: int | None = None) -> None:
        self._cluster, self._back = cluster, back
        self._known: set[str] = set()
        self.positions: dict[tuple[str, int], int] = {}  # by the topic's id and the partition

    @cached_property
    def _consumer(self) -> Consumer:
        """Made at the first read, because that fails while there is no token to sign in with."""
        options = READ_TO_AN_END | {"auto.offset.reset": "earliest", "max.partition.fetch.bytes": 256 << 10}
        return self._cluster.consumer(self._cluster.topics.reader_group, options)

    def close(self) -> None:
        self._known.clear()
        if (consumer := vars(self).pop("_consumer", None)) is not None:
            consumer.close()

    @contextlib.contextmanager
    def _renewed_after_failure(self) -> Iterator[None]:
        """Have the next call make a new consumer, because one that is stranded would fail for ever."""
        try:
            yield
        except (KafkaException, TransientError):
            self.close()
            raise

    def read(self, topics: Iterable[str]) -> Iterator[list[Message]]:
        """What has been committed since the last call. `positions` includes each batch as it is given."""
        found = self._cluster.describe_all(topics)
        ends = self._cluster.ends_of(
            [(name, n) for name, info in found.items() for n in range(info.partitions)], settled=True
        )
        starts = {}
        for (topic, number), end in ends.items():
            reached = self.positions.get((found[topic].id, number), 0)
            if reached > end:
                reached = 0
            earliest = 0 if self._back is None else end - self._back
            starts[topic, number] = max(reached, earliest)
        with self._renewed_after_failure():
            self._fetch_metadata(found)
            for messages in read_places(self._cluster, self._consumer, starts, ends):
                self.positions |= {
                    (found[m.topic() or ""].id, m.partition() or 0): position_of(m)[2] + 1 for m in _lasts(messages)
                }
                yield messages
        self.positions |= {(found[topic].id, number): end for (topic, number), end in ends.items()}

    def next_times(self, starts: Mapping[Place, int]) -> dict[Place, float | None]:
        """When the first committed message from each offset was written. None if there is none."""
        with self._renewed_after_failure():
            return self._next_times(starts)

    def _next_times(self, starts: Mapping[Place, int]) -> dict[Place, float | None]:
        found: dict[Place, float | None] = {}
        self._fetch_metadata(topic for topic, _ in starts)
        self._consumer.assign([TopicPartition(*place, offset) for place, offset in starts.items()])
        deadline = time.monotonic() + REQUEST_SECONDS
        try:
            while len(found) < len(starts):
                if time.monotonic() > deadline:
                    raise TransientError(self._cluster.explain("no answer to a fetch"))
                message = self._consumer.poll(0.1)
                if message is None or (message.topic(), message.partition()) in found:
                    continue
                if (error := message.error()) and error.code() != KafkaError._PARTITION_EOF:
                    raise failure_of(message, error)
                found[place := position_of(message)[:2]] = None if error else message.timestamp()[1] / 1000
                self._consumer.incremental_unassign([TopicPartition(*place)])  # `assign` would fetch the rest again
        finally:
            self._consumer.unassign()
        return found

    def _fetch_metadata(self, topics: Iterable[str]) -> None:
        """Fetch the metadata of new topics, which spares the half second before librdkafka asks by itself."""
        for topic in set(topics) - self._known:
            self._consumer.list_topics(topic, REQUEST_SECONDS)
            self._known.add(topic)


def _lasts(messages: list[Message]) -> Iterable[Message]:
    return {(message.topic(), message.partition()): message for message in messages}.values()
