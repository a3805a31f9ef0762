"""Read raw messages as intake does, but without a table or a broker's partitions."""

from collections.abc import Iterator
from typing import NamedTuple

from coretally._kafka.cluster import Cluster
from coretally._kafka.reading import position_of, read_range
from coretally.streams._batch import BATCH, Batch
from coretally.streams._routing import Arrival, RawTopic, route


class Received(NamedTuple):
    topic: RawTopic
    offset: int
    appended: int  # epoch seconds
    value: bytes

    def batches(self) -> list[Batch]:
        arrival = Arrival(*self, partitions=1)
        return [batch for _, value in route(arrival).shares if isinstance(batch := BATCH.unpack(value), Batch)]


def received(cluster: Cluster, name: str, topic_id: str, start: int, end: int) -> Iterator[Received]:
    topic = RawTopic(name, topic_id, *cluster.topics.site_and_source(name))
    for messages in read_range(cluster, name, {0: start}, {0: end}):
        for message in messages:
            yield Received(topic, position_of(message)[2], message.timestamp()[1] // 1000, message.value() or b"")
