"""The raw messages that intake has fetched, in a short queue for each source, so that sources can take turns."""

import time
from collections import deque
from dataclasses import dataclass, field
from typing import NamedTuple

import structlog
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaException, Message, TopicPartition

from coretally._kafka.bookmarks import Bookmarks
from coretally._kafka.cluster import REQUEST_SECONDS, Cluster
from coretally._kafka.reading import bookmark_of, failure_of, is_out_of_range, position_of, subscribe
from coretally._kafka.stranded import BrokerWatch
from coretally._runtime import liveness, troubles
from coretally._runtime.errors import DamagedError, TransientError
from coretally._schemas.control.bookmarks import Bookmark
from coretally._schemas.control.replay import Replay
from coretally._streams.intake.resume import offset_to_commit, resume_offset
from coretally._streams.intake.rounds import Round
from coretally._streams.intake.routing import RawTopic
from coretally._streams.intake.slow_lane import SlowRouting

log = structlog.get_logger()

_QUEUE_BYTES = 2 << 20
_MESSAGE_BYTES = 1000  # what one takes besides its value
_HOLD_SECONDS = 60


class Raw(NamedTuple):
    """A raw message, without its key and headers, which a site could make large."""

    bookmark: Bookmark
    value: bytes

    @property
    def offset(self) -> int:
        return self.bookmark.offset

    @property
    def appended(self) -> int:
        """Epoch seconds by the broker's clock."""
        return self.bookmark.written // 1000


@dataclass(slots=True, eq=False)
class SourceQueue:
    """One raw topic's fetched messages, and how far intake has got with the first of them."""

    topic: RawTopic
    next_offset: int  # to be fetched, or OFFSET_BEGINNING for whatever is the oldest
    waiting: deque[Raw] = field(default_factory=deque)
    size: int = 0
    paused: bool = False
    doubted: int | None = None  # where a gap in the offsets began; it has been fetched again once, to confirm it
    held_until: float = 0.0
    is_costly: bool = False  # the first message that waits needs a slow lane
    slow: SlowRouting | None = None
    rounds: deque[Round] = field(default_factory=deque)  # the first message's rounds that are still to be sent

    @property
    def place(self) -> TopicPartition:
        return TopicPartition(self.topic.name, 0, self.next_offset)

    @property
    def is_being_read(self) -> bool:
        return self.slow is not None and self.slow.is_running

    def is_ready(self, now: float) -> bool:
        return bool(self.waiting) and now >= self.held_until and not self.is_being_read

    def take_round(self) -> tuple[Round, TopicPartition]:
        """Remove and return the next round, with the offset to commit for it."""
        taken, raw = self.rounds.popleft(), self.waiting[0]
        if not self.rounds:
            self.size -= len(self.waiting.popleft().value) + _MESSAGE_BYTES
        return taken, offset_to_commit(self.topic.name, raw.bookmark, is_done=not self.rounds)

    def hold(self, cause: str, *, lasting: bool = False) -> None:
        """Stop reading this source for a while, and say why."""
        log.error("a source cannot be read, and waits while the others go on", topic=self.topic.name, cause=cause)
        troubles.note(cause, self.topic.name, lasting=lasting)
        self.held_until = time.monotonic() + _HOLD_SECONDS


class Inbox:
    """Consumes the raw topics into a queue for each source, and pauses a topic whose queue is full."""

    def __init__(self, cluster: Cluster, group: str, replay: Replay | None = None) -> None:
        self._cluster, self._replay = cluster, replay
        options = {
            "topic.metadata.refresh.interval.ms": 1000,  # new sites appear through the metadata
            "max.partition.fetch.bytes": 256 << 10,  # compressed chunks are small for the work that they hold
            "partition.assignment.strategy": "roundrobin",  # the default gives every topic's partition 0 to one member
        }
        self._watch = BrokerWatch()
        self.consumer = cluster.member(group, options | self._watch.options)
        self.sites: dict[str, deque[SourceQueue]] = {}  # whoever has waited longest for a turn comes first
        self._sources: dict[str, SourceQueue] = {}
        self._bookmarks = Bookmarks(cluster)
        self._closed = False
        subscribe(self.consumer, cluster.topics.raw_pattern, self._on_assign, self._on_revoke)

    def close(self) -> None:
        self._closed = True
        self._forget()
        self._bookmarks.close()
        self.consumer.close()

    def has_more_of(self, topic: str) -> bool:
        return topic in self._sources and bool(self._sources[topic].waiting)

    def served(self, source: SourceQueue) -> None:
        """Move the source and its site to the back of the line."""
        site = self.sites.pop(source.topic.reporter)
        self.sites[source.topic.reporter] = site
        site.remove(source)
        site.append(source)

    def fetch(self, wait_seconds: float) -> None:
        """Poll Kafka once, queue the messages, and pause or resume each topic."""
        self._watch.require_a_broker()
        messages = self.consumer.consume(5000, wait_seconds)
        passed_over = self._unverified({message.topic() or "" for message in messages})
        for message in messages:
            name = message.topic() or ""
            source = self._sources.get(name) if message.partition() == 0 else None
            if name in passed_over:  # librdkafka goes on after a damaged batch, even with offsets that it misreads
                continue
            if error := message.error():
                failure = failure_of(message, error)
                if source and isinstance(failure, KafkaException | DamagedError):
                    self._hold(source, failure)
                    passed_over.add(name)
                elif is_out_of_range(error) and not (source and self._has_lost_its_place(source)):
                    passed_over.add(name)
                elif not name.startswith("^"):  # a pattern may match no topic yet
                    raise failure
            elif source and not self._accept(source, message):
                passed_over.add(name)
        if passed_over and self._sources:
            self.consumer.assign([source.place for source in self._sources.values()])
        now = time.monotonic()
        for source in self._sources.values():
            full = source.size > (_QUEUE_BYTES // 2 if source.paused else _QUEUE_BYTES) or now < source.held_until
            if full != source.paused:
                if full:
                    self.consumer.pause([source.place])
                else:
                    self.consumer.resume([source.place])
                source.paused = full

    def _unverified(self, names: set[str]) -> set[str]:
        """Check that these topics still have the last message taken from each, and return those that cannot be read.

        If one has lost it, this raises, so that intake starts again and finds where to resume.
        """
        unverified = set()
        for name in names & self._sources.keys():
            try:
                if self._bookmarks.lost([(name, 0)]):
                    raise TransientError(f"{name} has lost its last messages")
            except DamagedError as error:
                self._hold(self._sources[name], error)
                unverified.add(name)
        return unverified

    def _has_lost_its_place(self, source: SourceQueue) -> bool:
        """Ask Kafka whether the source's next offset is out of range.

        librdkafka also says so of an offset from before a rebalance, and of one that it has misread after damage.
        """
        if source.next_offset == OFFSET_BEGINNING:
            return False
        return not self._cluster.is_in_range((source.topic.name, 0), source.next_offset)

    def _hold(self, source: SourceQueue, failure: Exception) -> None:
        if isinstance(failure, DamagedError):
            source.hold(str(failure), lasting=True)
        else:
            source.hold(f"{source.topic.name}: {self._cluster.cause_of(failure)}")

    def _accept(self, source: SourceQueue, message: Message) -> bool:
        """Queue a message, or return False if it follows a gap that has not been confirmed by fetching again.

        A fetch can span a rebalance, and the meters never go back for a gap.
        """
        offset = position_of(message)[2]
        if offset > max(0, source.next_offset) and source.next_offset != source.doubted:
            source.doubted = source.next_offset
            return False
        if offset >= source.next_offset:
            source.waiting.append(raw := Raw(bookmark_of(message), message.value() or b""))
            self._bookmarks.held[source.topic.name, 0] = raw.bookmark
            source.size += len(message) + _MESSAGE_BYTES
            source.next_offset = offset + 1
        return True

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        if self._closed:  # closing serves a pending assignment, and must not wait for a broker that has gone
            return
        topics = self._cluster.describe_all({at.topic for at in partitions})
        for at in consumer.committed(partitions, REQUEST_SECONDS) if partitions else []:
            if at.topic not in topics:
                raise TransientError(f"{at.topic} was assigned but cannot be found")
            if at.partition == 0:
                topic = RawTopic(at.topic, topics[at.topic].id, *self._cluster.topics.site_and_source(at.topic))
                resume = resume_offset(self._cluster, self._bookmarks, at)
                source = self._sources[at.topic] = SourceQueue(
                    topic, self._first_offset(topic) if resume is None else resume
                )
                self.sites.setdefault(topic.reporter, deque()).append(source)
            else:
                log.error(
                    "a raw topic must have one partition; this one is not read", topic=at.topic, partition=at.partition
                )
        consumer.assign([source.place for source in self._sources.values()])
        liveness.own((topic, 0) for topic in self._sources)

    def _first_offset(self, topic: RawTopic) -> int:
        """Return the offset at which to start a topic that has none committed.

        A replay has planned for what was lost when it began, and must fail if more has gone since.
        """
        if self._replay is None:
            return OFFSET_BEGINNING
        return self._replay.first_offset_of(topic.id)

    def _on_revoke(self, consumer: Consumer, _: list[TopicPartition]) -> None:
        if paused := [source.place for source in self._sources.values() if source.paused]:
            consumer.resume(paused)  # a pause outlasts the assignment
        if not self._closed:
            for name in self._sources:
                troubles.clear(name)
        self._forget()

    def _forget(self) -> None:
        for source in self._sources.values():
            if source.slow:
                source.slow.close()
        self._bookmarks.held.clear()
        self._sources.clear()
        self.sites.clear()
