"""A subscription's consumer: where each partition starts, what has been fetched, and how far the caller has come."""

import time
from collections import deque
from datetime import datetime
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from confluent_kafka import Consumer, KafkaError, KafkaException, TopicPartition

from coretally._kafka.bookmarks import Bookmarks
from coretally._kafka.cluster import REQUEST_SECONDS, Cluster, Place
from coretally._kafka.commits import bookmark_in, with_bookmark
from coretally._kafka.reading import (
    bookmark_of,
    confirmed_failure_of,
    failure_of,
    is_out_of_range,
    position_of,
    subscribe,
)
from coretally._kafka.stranded import BrokerWatch
from coretally._runtime.errors import DamagedError, DeniedError, SetupError, TransientError
from coretally._schemas.control.bookmarks import Bookmark
from coretally.client._commits import CommitMarks
from coretally.client._feeds import Feed, Unread

T = TypeVar("T")

_AT_ONCE = 1000
_MOVED = (
    KafkaError.REBALANCE_IN_PROGRESS,
    KafkaError.UNKNOWN_MEMBER_ID,
    KafkaError.ILLEGAL_GENERATION,
    KafkaError._ASSIGNMENT_LOST,
)
_OUTAGE = (
    KafkaError._WAIT_COORD,
    KafkaError._TIMED_OUT,
    KafkaError._TIMED_OUT_QUEUE,
    KafkaError._TRANSPORT,
    KafkaError.NOT_COORDINATOR,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
)


class Fetched(NamedTuple, Generic[T]):
    partition: int
    bookmark: Bookmark
    content: T | Unread | None  # None if it is filtered out


class Reader(Generic[T]):
    def __init__(
        self, cluster: Cluster, feed: Feed[T], group: str | None, start: datetime | None, follow: bool, state_dir: Path
    ) -> None:
        self._cluster, self._feed, self._start, self._follow = cluster, feed, start, follow
        self.topic = f"{cluster.topics.prefix}.{feed.topic}"
        if (info := cluster.describe(self.topic)) is None:
            raise SetupError(f"there is no topic {self.topic} yet; the centre creates it when it starts")
        self._ends = cluster.end_offsets(self.topic, range(info.partitions), settled=True)
        self._marks = CommitMarks(state_dir, group or "", self.topic, info.id)  # unused without a group
        self._failure: SetupError | None = None  # from which the subscription cannot go on
        self._bookmarks = Bookmarks(cluster, compacted=[cluster.topics.workflows])
        self._unchecked: list[tuple[int, Bookmark, bytes]] = []  # each one's partition, bookmark and value
        self.given: dict[int, Bookmark] = {}  # the last message that the caller has been given
        self._unfinished: set[int] | None = None  # until partitions are assigned
        self._waited = 0.0  # in `fetch`, since the last message
        self._closing = self._refused = self._dropped = False
        self._committed: dict[int, int] = {}
        self.fetched: deque[Fetched[T]] = deque()
        self.positions: dict[int, int] = {}  # after what the caller has been given
        self._group = group
        self._consumer, self._watch = self._connect()
        try:
            if group:
                subscribe(self._consumer, self.topic, self._on_assign, self._on_revoke)
            else:
                self._assign(dict.fromkeys(self._ends))
        except BaseException:
            self.close()
            raise

    @property
    def is_finished(self) -> bool:
        return not (self._follow or self.fetched or self._unchecked) and self._unfinished == set()

    def _connect(self) -> tuple[Consumer, BrokerWatch]:
        watch = BrokerWatch()
        options = {"enable.partition.eof": not self._follow, "error_cb": self._note_error}
        if self._follow:  # any other gives up when it makes no progress
            options |= watch.options
        return self._cluster.consumer(self._group or self._cluster.topics.reader_group, options), watch

    def _replace_consumer(self) -> None:
        """Go on with a new consumer. For a member of a group that is a rebalance."""
        old = self._consumer
        self._consumer, self._watch = self._connect()
        if self._group:
            self._on_revoke(self._consumer, [])
            subscribe(self._consumer, self.topic, self._on_assign, self._on_revoke)
        else:
            self._read_again()
        old.close()

    def _note_error(self, error: KafkaError) -> None:
        self._refused |= self._cluster.is_refused_login(error)

    def close(self) -> None:
        self._closing = True
        self._bookmarks.close()
        self._consumer.close()

    def fetch(self, wait_seconds: float) -> None:
        """Read messages into `fetched`. A rebalance empties that, and happens only in a call that reads none."""
        if self._failure:
            raise self._failure
        if self._watch.is_stranded:
            self._replace_consumer()
        began = time.monotonic()
        try:
            self._poll(wait_seconds)
        except SetupError:
            self._require_nothing_lost(self._bookmarks.prober.lost(self._bookmarks.held, self._bookmarks.compacted))
            raise
        finally:
            self._waited += time.monotonic() - began
            self._release_checked()
        if self._failure:
            raise self._failure
        if self._refused:
            self._refused = False
            raise DeniedError(self._cluster.refused_login())
        if not (self._follow or self.fetched) and self._waited > 4 * REQUEST_SECONDS:
            self._waited = 0
            raise TransientError(self._cluster.explain(f"no progress in reading {self.topic}"))

    def _poll(self, wait_seconds: float) -> None:
        while len(self._unchecked) < _AT_ONCE and (message := self._consumer.poll(wait_seconds)) is not None:
            wait_seconds, self._waited, error = 0, 0, message.error()
            if error and error.code() == KafkaError._MAX_POLL_EXCEEDED:
                continue  # the caller was slow, and joins again
            if error and error.code() == KafkaError._AUTHENTICATION and self._follow:
                continue  # as while no token is to be had. A refusal also reaches `_note_error`
            if error and error.code() != KafkaError._PARTITION_EOF:
                # librdkafka would go on after damage, and not at all after an offset that a broker has denied
                if is_out_of_range(error) or isinstance(failure_of(message, error), DamagedError):
                    self._read_again()
                raise confirmed_failure_of(self._cluster, message, error, self.topic)
            _, partition, offset = position_of(message)
            if not self._follow and offset >= self._ends.get(partition, 0):
                self._finish(partition)
            elif not error:
                self._unchecked.append((partition, bookmark_of(message), message.value() or b""))

    def _read_again(self) -> None:
        starts = self.positions | {partition: bookmark.offset + 1 for partition, bookmark, _ in self._unchecked}
        self._consumer.assign([TopicPartition(self.topic, *at) for at in starts.items()])

    def _release_checked(self) -> None:
        """Decode what was fetched into `fetched`, once the messages before it are known to be still there.

        After a failure, such as an outage while a schema is looked up, it all waits for the next call.
        """
        if not self._unchecked or self._failure:
            return
        try:
            lost = self._bookmarks.lost()
        except (KafkaException, TransientError):
            if self._follow:  # which waits for an outage to end
                return
            raise
        self._require_nothing_lost(lost)
        partitions, bookmarks, values = zip(*self._unchecked, strict=True)
        self.fetched += map(Fetched, partitions, bookmarks, self._feed.read_all(self._cluster, values))
        self._bookmarks.held |= {(self.topic, partition): bookmark for partition, bookmark, _ in self._unchecked}
        self._unchecked.clear()

    def _require_nothing_lost(self, lost: list[Place]) -> None:
        if lost:
            self._failure = _history_error(*lost[0])
            raise self._failure

    def _finish(self, partition: int) -> None:
        if self._unfinished and partition in self._unfinished:
            self._unfinished.discard(partition)
            self._consumer.pause([TopicPartition(self.topic, partition)])

    def commit(self, positions: dict[int, int]) -> bool:
        whole, self._dropped = not self._dropped, False
        if not positions:
            return whole
        given = {number: self.given[number] for number in positions.keys() & self.given.keys()}
        offsets = [with_bookmark((self.topic, n), offset, given.get(n)) for n, offset in positions.items()]
        try:
            for at in self._consumer.commit(offsets=offsets, asynchronous=False):
                if at.error:
                    raise KafkaException(at.error)
        except KafkaException as error:
            if error.args[0].code() in (_MOVED + _OUTAGE if self._follow else _MOVED):
                return False
            raise
        self._committed = positions
        self._marks.mark(positions, given)
        return whole

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        if self._closing or consumer is not self._consumer:
            return
        committed = consumer.committed(partitions, REQUEST_SECONDS) if partitions else []
        if failed := [at.error for at in committed if at.error]:
            raise KafkaException(failed[0])
        given = {at.partition: last for at in committed if (last := bookmark_in(at))}
        for bookmarks in (self._marks.bookmarks(at.partition for at in committed), given):
            places = {(self.topic, number): last for number, last in bookmarks.items()}
            for place in self._bookmarks.prober.lost(places, self._bookmarks.compacted):
                self._failure = _history_error(*place)
        self._failure = self._failure or self._marks.loss_among(at.partition for at in committed if at.offset < 0)
        if self._failure:
            consumer.assign([])
            return
        self._marks.mark(at.partition for at in committed if at.offset >= 0)
        self.given, self._bookmarks.held = given, {(self.topic, number): last for number, last in given.items()}
        self._assign({at.partition: at.offset if at.offset >= 0 else None for at in committed})

    def _on_revoke(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        if consumer is not self._consumer:
            return
        if not self._follow:
            consumer.resume(partitions)
        self._dropped |= self.positions != self._committed
        self._unfinished, self.positions, self._committed = None, {}, {}
        self.given, self._bookmarks.held = {}, {}
        self.fetched.clear()
        self._unchecked.clear()

    def _assign(self, committed: dict[int, int | None]) -> None:
        self.positions = {number: offset for number, offset in committed.items() if offset is not None}
        if new := committed.keys() - self.positions.keys():
            self.positions |= self._starts(new)
        self._unfinished, self._committed = set(committed), dict(self.positions)
        self._consumer.assign([TopicPartition(self.topic, *at) for at in self.positions.items()])

    def _starts(self, partitions: set[int]) -> dict[int, int]:
        if self._start is None:
            return self._cluster.start_offsets(self.topic, partitions)
        ends = self._cluster.end_offsets(self.topic, partitions, settled=True)
        asked = [TopicPartition(self.topic, n, max(0, int(self._start.timestamp() * 1000))) for n in partitions]
        found = self._consumer.offsets_for_times(asked, REQUEST_SECONDS)
        if failed := [at.error for at in found if at.error]:
            raise KafkaException(failed[0])
        return {at.partition: at.offset if at.offset >= 0 else ends[at.partition] for at in found}


def _history_error(topic: str, partition: int) -> SetupError:
    return SetupError(
        f"{topic} partition {partition} no longer has the last message that this subscription was given. Kafka has "
        "lost the end of that topic, or has gone back to a backup, so going on would skip some messages and repeat "
        "others. Start again with another group and empty totals"
    )
