"""Publish the chunks of one poll or file to raw topics, and wait until the broker holds them."""

import time
import uuid
from collections.abc import Iterator

from coretally._errors import SetupError
from coretally._kafka import topics
from coretally._kafka.cluster import Cluster
from coretally._kafka.writing import AckedWriter
from coretally._sacct.chunks import halves
from coretally.schemas._envelope import MESSAGE_LIMIT_BYTES
from coretally.schemas._raw import Body, Chunk, encode_chunk, source_of


class Publisher:
    def __init__(self, cluster: Cluster, site: str) -> None:
        self._cluster, self._site = cluster, site
        self._writer = AckedWriter(cluster)

    def topic_of(self, slurm_cluster: str) -> tuple[str, str]:
        """The name and id of the cluster's raw topic, which is created if it is missing."""
        name = self._cluster.topics.raw(self._site, source_of(slurm_cluster))
        info = self._cluster.ensure_topic(name, 1, topics.RAW)
        if info.partitions != 1:
            raise SetupError(f"{name} has {info.partitions} partitions, and a raw topic must have one")
        return name, info.id

    def poll(self) -> "Poll":
        return Poll(self, self._writer)


class Poll:
    """Nothing counts as published until `finish` returns. A poll that is abandoned stays incomplete."""

    def __init__(self, publisher: Publisher, writer: AckedWriter) -> None:
        self._publisher, self._writer = publisher, writer
        self._id, self._time = uuid.uuid4().hex, int(time.time())
        self._topics: dict[str, str] = {}
        self._sent: dict[str, int] = {}
        self._held: dict[str, Body] = {}  # a topic's latest chunk waits, in case it is the last

    def add(self, body: Body) -> None:
        if body.cluster not in self._topics:
            self._topics[body.cluster] = self._publisher.topic_of(body.cluster)[0]
        topic = self._topics[body.cluster]
        if topic in self._held:
            self._send(topic, self._held[topic], last=False)
        self._held[topic] = body

    def finish(self) -> None:
        for topic, body in self._held.items():
            self._send(topic, body, last=True)
        self._writer.flush()

    def _send(self, topic: str, body: Body, *, last: bool) -> None:
        for message in self._messages(body, self._sent.get(topic, 0), last):
            self._writer.write(topic, message)
            self._sent[topic] = self._sent.get(topic, 0) + 1

    def _messages(self, body: Body, index: int, last: bool) -> Iterator[bytes]:
        waiting = [body]
        while waiting:
            piece = waiting.pop()
            message = encode_chunk(Chunk(self._id, self._time, index, last and not waiting, piece))
            if len(message) <= MESSAGE_LIMIT_BYTES:
                yield message
                index += 1
            else:
                waiting += reversed(halves(piece))
