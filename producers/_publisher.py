"""Publish the chunks of one poll or file to raw topics, and wait until the broker holds them."""

import time
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from msgspec.structs import replace

from coretally._errors import SetupError
from coretally._kafka import topics
from coretally._kafka.cluster import Cluster
from coretally._kafka.writing import AckedWriter
from coretally._sacct import chunks
from coretally._startd import osgpilot, snapshot
from coretally.schemas._envelope import MESSAGE_LIMIT_BYTES
from coretally.schemas._raw import Body, Chunk, PoolBody, SacctBody, StartdAds, Unreadable, encode_chunk


class Publisher:
    def __init__(self, cluster: Cluster, site: str) -> None:
        self._cluster, self._site = cluster, site
        self._writer = AckedWriter(cluster)

    def topic_of(self, source: str) -> tuple[str, str]:
        """The name and id of the source's raw topic, which is created if it is missing."""
        name = self._cluster.topics.raw(self._site, source)
        info = self._cluster.ensure_topic(name, 1, topics.RAW)
        if info.partitions != 1:
            raise SetupError(f"{name} has {info.partitions} partitions, and a raw topic must have one")
        return name, info.id

    def poll(self, at: int | None = None) -> "Poll":
        """A poll that was made now, or `at` an earlier time."""
        return Poll(self, self._writer, int(time.time()) if at is None else at)

    def publish(self, bodies: Iterable[Body], at: int | None = None, *, wait: bool = True) -> None:
        """One whole poll."""
        poll = self.poll(at)
        for body in bodies:
            poll.add(body)
        poll.finish(wait=wait)

    def flush(self) -> None:
        self._writer.flush()


class Poll:
    """Nothing counts as published until `finish` returns. A poll that is abandoned stays incomplete."""

    def __init__(self, publisher: Publisher, writer: AckedWriter, at: int) -> None:
        self._publisher, self._writer = publisher, writer
        self._id, self._time = uuid.uuid4().hex, at
        self._topics: dict[str, str] = {}
        self._sent: dict[str, int] = {}
        self._held: dict[str, Body] = {}  # a topic's latest chunk waits, in case it is the last

    def add(self, body: Body) -> None:
        if body.source not in self._topics:
            self._topics[body.source] = self._publisher.topic_of(body.source)[0]
        topic = self._topics[body.source]
        if topic in self._held:
            self._send(topic, self._held[topic], last=False)
        self._held[topic] = body

    def finish(self, *, wait: bool = True) -> None:
        """Without `wait`, the caller must flush the publisher."""
        for topic, body in self._held.items():
            self._send(topic, body, last=True)
        if wait:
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
                waiting += reversed(_halves(piece))


def _halves(body: Body) -> tuple[Body, Body]:
    if isinstance(body, SacctBody):
        return chunks.halves(body)
    if isinstance(body, PoolBody):
        return snapshot.halves(body) if isinstance(body, StartdAds) else osgpilot.halves(body)
    whole: Any = body  # its rows do not depend on each other
    if len(body.rows) == 1 and not body.unreadable:
        aside = [Unreadable(body.lines[0], "the row is too large for one message", None)]
        return replace(whole, rows=[], lines=[], unreadable=aside), replace(whole, rows=[], lines=[])
    rows, aside_rows = (len(body.rows) + 1) // 2, len(body.unreadable) // 2
    return (
        replace(whole, rows=body.rows[:rows], lines=body.lines[:rows], unreadable=body.unreadable[:aside_rows]),
        replace(whole, rows=body.rows[rows:], lines=body.lines[rows:], unreadable=body.unreadable[aside_rows:]),
    )
