"""Find out whether Kafka still has the messages that a reader or a writer has bookmarked."""

import time
from collections.abc import Collection, Iterable, Mapping
from typing import Self

from confluent_kafka import Consumer, KafkaError, KafkaException, Message, TopicPartition

from coretally._kafka.cluster import REQUEST_SECONDS, Cluster, Place
from coretally._kafka.reading import READ_TO_AN_END, bookmark_of, failure_of, is_out_of_range, position_of
from coretally._runtime.errors import TransientError
from coretally._schemas.control.bookmarks import Bookmark

# No broker restarts or is replaced this quickly, so what is fetched this soon after a check follows what was checked.
TRUST_SECONDS = 2
_CONFIRM_SECONDS = 1  # a broker that has just lost its leadership can still answer, with an end that is too early
_ONE_BATCH = READ_TO_AN_END | {"max.partition.fetch.bytes": 1024, "queued.min.messages": 1, "fetch.queue.backoff.ms": 0}


def last_bookmarks(messages: Iterable[Message]) -> dict[Place, Bookmark]:
    """Bookmark the last of the messages in each of their partitions."""
    lasts = {(message.topic(), message.partition()): message for message in messages}
    return {position_of(message)[:2]: bookmark_of(message) for message in lasts.values()}


class Prober:
    """Fetches single messages by their offsets. Not thread-safe."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._consumers: dict[str, Consumer] = {}  # by isolation level
        self._known: set[tuple[str, str]] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._consumers:
            self._consumers.popitem()[1].close()
        self._known.clear()

    def lost(self, bookmarks: Mapping[Place, Bookmark], compacted: Collection[str] = ()) -> list[Place]:
        """List the partitions that have lost the bookmarked message, other than by retention or compaction."""
        if suspects := self._unlike(bookmarks, compacted):
            time.sleep(_CONFIRM_SECONDS)
            self.close()  # new consumers ask who leads now
            return self._unlike({place: bookmarks[place] for place in suspects}, compacted)
        return []

    def _unlike(self, bookmarks: Mapping[Place, Bookmark], compacted: Collection[str]) -> list[Place]:
        found = self.from_offsets({place: bookmark.offset for place, bookmark in bookmarks.items()})
        unlike = []
        for place, bookmark in bookmarks.items():
            there = bookmark_of(found[place]) if place in found else None
            if there and there.offset > bookmark.offset and place[0] in compacted:
                continue
            if not there or (there.offset, there.written) != (bookmark.offset, bookmark.written):
                unlike.append(place)
        starts = self._cluster.starts_of(unlike)
        return sorted(place for place in unlike if starts[place] <= bookmarks[place].offset)

    def from_offsets(self, offsets: Mapping[Place, int]) -> dict[Place, Message]:
        """Fetch the first message at or after each offset. A partition that has none is left out.

        Aborted messages are passed over. Behind an open transaction that cannot be told yet, so there all count.
        """
        settled = self._cluster.ends_of(offsets, settled=True)
        before = {place: offset for place, offset in offsets.items() if offset < settled[place]}
        after = {place: offset for place, offset in offsets.items() if place not in before}
        try:
            return self._fetch("read_committed", before) | self._fetch("read_uncommitted", after)
        except (KafkaException, TransientError):
            self.close()  # Kafka has just answered, so these consumers may be stranded
            raise

    def _fetch(self, isolation: str, offsets: Mapping[Place, int]) -> dict[Place, Message]:
        if not (waiting := dict(offsets)):
            return {}
        consumer, found = self._consumer_for(isolation, {topic for topic, _ in offsets}), {}
        consumer.assign([TopicPartition(*place, offset) for place, offset in waiting.items()])
        deadline = time.monotonic() + REQUEST_SECONDS
        try:
            while waiting:
                if time.monotonic() > deadline:
                    (topic, number), offset = min(waiting.items())
                    failure = f"no answer to a fetch of offset {offset} of {topic} partition {number}"
                    raise TransientError(self._cluster.explain(failure))
                if (message := consumer.poll(0.1)) is None:
                    continue
                place, error = (message.topic() or "", message.partition() or 0), message.error()
                if waiting.pop(place, None) is None:
                    continue
                if not error:
                    found[place] = message
                elif error.code() != KafkaError._PARTITION_EOF and not is_out_of_range(error):
                    raise failure_of(message, error)
                consumer.incremental_unassign([TopicPartition(*place)])
        finally:
            consumer.unassign()
        return found

    def _consumer_for(self, isolation: str, topics: Iterable[str]) -> Consumer:
        if isolation not in self._consumers:
            options = _ONE_BATCH | {"isolation.level": isolation}
            self._consumers[isolation] = self._cluster.consumer(self._cluster.topics.reader_group, options)
        for topic in topics:
            if (isolation, topic) not in self._known:  # spares the half second before librdkafka asks by itself
                self._consumers[isolation].list_topics(topic, REQUEST_SECONDS)
                self._known.add((isolation, topic))
        return self._consumers[isolation]


class Bookmarks:
    """The last message that a running reader has taken from each partition. It asks `lost` before it takes more."""

    def __init__(self, cluster: Cluster, compacted: Collection[str] = ()) -> None:
        self.prober, self.compacted = Prober(cluster), compacted
        self.held: dict[Place, Bookmark] = {}
        self._trusted_until: dict[Place, float] = {}
        self.close = self.prober.close

    def lost(self, places: Iterable[Place] | None = None) -> list[Place]:
        """Check the bookmarks of these partitions, or of all, unless that has just been done."""
        now = time.monotonic()
        asked = self.held.keys() if places is None else self.held.keys() & places
        due = {place: self.held[place] for place in asked if now >= self._trusted_until.get(place, 0)}
        lost = self.prober.lost(due, self.compacted)
        self._trusted_until |= dict.fromkeys(due.keys() - lost, now + TRUST_SECONDS)
        return lost


def first_lost_offset(cluster: Cluster, prober: Prober, topic: str, lost: Bookmark) -> int:
    """Find where a raw topic was cut, given a message that it has lost.

    What came after the cut is stamped later than that message. If the broker's clock has gone back, the place cannot
    be found, and this is the topic's start.
    """
    start = cluster.start_offsets(topic, [0])[0]
    first = cluster.offset_at(topic, (lost.written + 1) / 1000)
    if not start < first <= lost.offset:
        return start
    before = prober.from_offsets({(topic, 0): first - 1}).get((topic, 0))
    return first if before and bookmark_of(before).epoch <= lost.epoch else start
