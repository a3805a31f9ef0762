"""Read topics: up to their present end, or for as long as a stage runs."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, KafkaException, Message, TopicPartition

from coretally._kafka.cluster import REQUEST_SECONDS, Cluster, Place, damage_in
from coretally._runtime import liveness
from coretally._runtime.errors import DeniedError, SetupError, TransientError
from coretally._schemas.control.bookmarks import Bookmark

_Callback = Callable[[Consumer, list[TopicPartition]], None]
READ_TO_AN_END: dict[str, object] = {"enable.partition.eof": True, "fetch.wait.max.ms": 10}
_AT_ONCE = 10_000
_GONE = (KafkaError._AUTO_OFFSET_RESET, KafkaError.OFFSET_OUT_OF_RANGE)
# The last is what librdkafka makes of a damaged header.
_DAMAGED = (KafkaError._BAD_MSG, KafkaError.INVALID_MSG, KafkaError._BAD_COMPRESSION, KafkaError._NOT_IMPLEMENTED)


def take(cluster: Cluster, consumer: Consumer, most: int, wait_seconds: float) -> list[Message]:
    """The next messages. Input that expired before it was read stops the stage instead of being skipped."""
    liveness.beat()
    messages = []
    for message in consumer.consume(most, wait_seconds):
        if (error := message.error()) is None:
            messages.append(message)
        else:
            raise confirmed_failure_of(cluster, message, error)
    return messages


def subscribe(consumer: Consumer, topic: str, on_assign: _Callback, on_revoke: _Callback) -> None:
    """Subscribe with callbacks whose KafkaExceptions reach the caller intact.

    In Python 3.11, one that passes through a callback uncaught comes out as a bare KafkaError.
    """

    def caught(callback: _Callback, *arguments: Any) -> None:
        try:
            callback(*arguments)
        except KafkaException:
            raise

    consumer.subscribe([topic], on_assign=partial(caught, on_assign), on_revoke=partial(caught, on_revoke))


def failure_of(message: Message, error: KafkaError, subscribed: str = "its topics") -> Exception:
    """Return the exception to raise for a consumer's error. `subscribed` is named if the error has no topic."""
    if "authorization failed" in error.str():  # which can also come as a failed reset of the offset
        denial = f"Kafka does not allow this login to read {message.topic() or subscribed}; it may have been revoked"
        return DeniedError(denial if message.topic() else f"{denial} ({error.str()})")
    where = f"{message.topic()} partition {message.partition()}"
    if is_out_of_range(error):
        return SetupError(
            f"the next message of {where} is no longer in Kafka ({error.str()}); going on would lose usage"
        )
    if error.code() in _DAMAGED:
        return damage_in(message.topic() or "", message.partition() or 0, error)
    return KafkaException(error)


def confirmed_failure_of(
    cluster: Cluster, message: Message, error: KafkaError, subscribed: str = "its topics"
) -> Exception:
    """Return what `failure_of` does, but a TransientError if the partition has an offset that a broker has denied.

    A leader that wakes from a pause answers from its own short log, until it learns that it has been replaced.
    """
    if is_out_of_range(error) and "Offset out of range" in error.str():  # and not a truncation that librdkafka has seen
        topic, number, offset = position_of(message)
        if cluster.is_in_range((topic, number), offset):
            return TransientError(f"a broker lacks offset {offset} of {topic} partition {number}, which the leader has")
    return failure_of(message, error, subscribed)


def is_out_of_range(error: KafkaError) -> bool:
    """Whether the partition has lost the offset that a consumer was to read next, at either of its ends."""
    text = error.str()
    return error.code() in _GONE and "failed to query logical offset" not in text and "authorization failed" not in text


def bookmark_of(message: Message) -> Bookmark:
    return Bookmark(position_of(message)[2], message.timestamp()[1], message.leader_epoch() or 0)


def position_of(message: Message) -> tuple[str, int, int]:
    """Return the message's topic, partition and offset."""
    topic, partition, offset = message.topic(), message.partition(), message.offset()
    assert topic is not None and partition is not None and offset is not None
    return topic, partition, offset


def offsets_after(messages: Iterable[Message]) -> dict[int, int]:
    """The offset after the last of the messages, in each of their partitions."""
    lasts = {message.partition(): message for message in messages}
    return {number: offset + 1 for _, number, offset in map(position_of, lasts.values())}


def read_range(
    cluster: Cluster, topic: str, starts: Mapping[int, int], ends: Mapping[int, int]
) -> Iterator[list[Message]]:
    """The committed messages of each partition from its start to before its end, in batches."""
    if not any(ends[partition] > max(start, 0) for partition, start in starts.items()):
        return
    with contextlib.closing(cluster.consumer(cluster.topics.reader_group, READ_TO_AN_END)) as consumer:
        consumer.list_topics(topic, REQUEST_SECONDS)  # spares the half second before librdkafka asks by itself
        places = ({(topic, number): offset for number, offset in offsets.items()} for offsets in (starts, ends))
        for batch in read_places(cluster, consumer, *places):
            if threading.current_thread() is threading.main_thread():  # a monitoring thread's reads are no progress
                liveness.beat()
            yield batch


def read_places(
    cluster: Cluster,
    consumer: Consumer,
    starts: Mapping[Place, int],
    ends: Mapping[Place, int],
    *,
    most: int = _AT_ONCE,
) -> Iterator[list[Message]]:
    """Read as `read_range` does, but over several topics, and `most` at a time.

    The consumer must have the READ_TO_AN_END options.
    """
    if not (waiting := {place for place, start in starts.items() if ends[place] > max(start, 0)}):
        return
    consumer.assign([TopicPartition(*place, starts[place]) for place in waiting])
    deadline = time.monotonic() + 4 * REQUEST_SECONDS
    while waiting:
        batch = []
        for message in consumer.consume(min(most, _AT_ONCE), 0.02):
            error = message.error()
            if error and error.code() != KafkaError._PARTITION_EOF:
                raise confirmed_failure_of(cluster, message, error)
            topic, partition, offset = position_of(message)
            if offset >= ends[topic, partition]:
                waiting.discard((topic, partition))
            elif not error:
                batch.append(message)
        if batch:
            yield batch
            deadline = time.monotonic() + 4 * REQUEST_SECONDS
        elif waiting and time.monotonic() > deadline:
            raise TransientError(cluster.explain(f"no progress in reading {min(waiting)[0]}"))
    consumer.unassign()


def read_all(cluster: Cluster, topic: str, *, settled: bool = True) -> Iterator[list[Message]]:
    """All that is committed in the topic now; nothing if it does not exist.

    Unless `settled`, it waits for open transactions, and so misses none that has just been committed.
    """
    if info := cluster.describe(topic):
        ends = cluster.end_offsets(topic, range(info.partitions), settled=settled)
        yield from read_range(cluster, topic, dict.fromkeys(ends, OFFSET_BEGINNING), ends)


def read_compacted(cluster: Cluster, topic: str) -> dict[bytes, bytes]:
    """The latest value of each key."""
    latest = {message.key(): message.value() for batch in read_all(cluster, topic) for message in batch}
    return {key: value for key, value in latest.items() if key is not None and value is not None}


class Latest:
    """The latest value of each key of a topic with one partition, or of the keys that start with one of `prefixes`."""

    def __init__(self, topic: str, prefixes: tuple[bytes, ...] = (b"",)) -> None:
        self._topic, self._prefixes, self._lock = topic, prefixes, threading.Lock()
        self._id = ""
        self._end = 0
        self._last: Bookmark | None = None
        self._values: dict[bytes, bytes] = {}

    def read(self, cluster: Cluster) -> dict[bytes, bytes]:
        """Read what is new, and return the latest values.

        It reads to the high watermark, because a transaction that has just been committed may not have its marker yet.
        """
        with self._lock:
            if (info := cluster.describe(self._topic)) is None:
                return {}
            end = cluster.end_offsets(self._topic, [0])[0]
            if (info.id, end) != (self._id, self._end):
                if info.id != self._id or not self._read_on(cluster, end):
                    self._last, self._values = None, {}
                    self._read_on(cluster, end)
                self._id, self._end = info.id, end
            return dict(self._values)

    def _read_on(self, cluster: Cluster, end: int) -> bool:
        """Read from the last message on. Returns False, having taken nothing, if that message is no longer there."""
        expected = self._last
        if expected and cluster.start_offsets(self._topic, [0])[0] > expected.offset:
            return False
        start = expected.offset if expected else OFFSET_BEGINNING
        for messages in read_range(cluster, self._topic, {0: start}, {0: end}):
            if expected and bookmark_of(messages[0]) != expected:
                return False
            for message in messages:
                key, value = message.key() or b"", message.value()
                if value is None:
                    self._values.pop(key, None)
                elif key.startswith(self._prefixes):
                    self._values[key] = value
            expected, self._last = None, bookmark_of(messages[-1])
        return expected is None


_READERS: WeakKeyDictionary[Cluster, dict[tuple[str, tuple[bytes, ...]], Latest]] = WeakKeyDictionary()


def read_latest(cluster: Cluster, topic: str, prefixes: tuple[bytes, ...]) -> dict[bytes, bytes]:
    """Return what `Latest` reads. A later call with the same arguments reads only what is new."""
    readers = _READERS.setdefault(cluster, {})
    return readers.setdefault((topic, prefixes), Latest(topic, prefixes)).read(cluster)


def read_last(cluster: Cluster, topic: str, ends: Mapping[int, int], count: int) -> list[Message]:
    """The `count` newest messages before `ends`, oldest first."""
    lows, reach = cluster.start_offsets(topic, ends), count + 10
    found: list[Message] = []
    pending = dict(ends)
    while pending:  # transaction markers and aborted messages take up offsets, so look further back as needed
        starts = {partition: max(lows[partition], end - reach) for partition, end in pending.items()}
        read: dict[int, list[Message]] = {partition: [] for partition in pending}
        for batch in read_range(cluster, topic, starts, pending):
            for message in batch:
                read[position_of(message)[1]].append(message)
        for partition, messages in read.items():
            if len(messages) >= count or starts[partition] == lows[partition]:
                found += messages
                del pending[partition]
        reach *= 4
    found.sort(key=lambda message: (message.timestamp()[1], message.partition(), message.offset()))
    return found[max(0, len(found) - count) :]
