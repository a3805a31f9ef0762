"""The loop that every sink runs: read `usage` from the writer's positions, and start again after a failure."""

import threading
import time
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

import structlog
from confluent_kafka import OFFSET_BEGINNING, Consumer, KafkaError, Message, TopicPartition

from coretally._config import Settings
from coretally._kafka.bookmarks import last_bookmarks
from coretally._kafka.central import ensure_topics, open_ledger
from coretally._kafka.cluster import Cluster, Place
from coretally._kafka.reading import confirmed_failure_of, offsets_after, position_of, subscribe
from coretally._kafka.stage import keep_running
from coretally._kafka.stranded import BrokerWatch
from coretally._kafka.usage_history import UsageHistory
from coretally._runtime import liveness
from coretally._runtime.errors import TransientError
from coretally._sinks.base import Sink
from coretally._sinks.reading import UsageReader
from coretally._sinks.writer import Session, StartAgain, Writer

log = structlog.get_logger()

_SHOW_SECONDS = 60  # Kafka forgets the offsets of a group that has no member, and a commit can be lost
_LULL_SECONDS = 0.1
_LOOK_SECONDS = 2  # between an idle sink's looks at whether `usage` is still the same topic


def run(sink: Sink[Any], cluster: Cluster, settings: Settings, stop: threading.Event) -> None:
    """Deliver until stopped. Outages are waited out; an error that needs an operator is raised."""
    is_first = True

    def deliver() -> None:
        nonlocal is_first
        usage = open_ledger(cluster).usage
        ensure_topics(cluster, sink.topics(cluster.topics, usage.partitions))
        reader = UsageReader(cluster, sink.name, usage.id)
        connect = cluster.member if sink.shares_partitions else cluster.consumer
        watch = BrokerWatch()
        options = {"enable.partition.eof": True, **watch.options, **sink.consumer_options}
        consumer = connect(cluster.topics.sink_group(sink.name), options)
        session = Session(cluster, settings, stop, usage, reader, consumer, UsageHistory(cluster), is_first)
        with closing(consumer), closing(session.history), closing(sink.writer(session)) as writer:
            is_first = False
            _Loop(session, writer, watch, shared=sink.shares_partitions).run()

    with sink.running(settings, cluster.topics):
        while not stop.is_set():
            with suppress(StartAgain):
                keep_running(cluster, deliver, stop)


class _Loop:
    def __init__(self, session: Session, writer: Writer, watch: BrokerWatch, *, shared: bool) -> None:
        self._session, self._writer, self._watch, self._shared = session, writer, watch, shared
        self._topic, self._consumer = session.cluster.topics.usage, session.consumer
        self._bookmarks = session.history.bookmarks
        self._written: dict[int, int] = {}  # the offset after the last message, in each partition that is ours
        self._reached: dict[int, int] = {}  # the same, or the partition's end, which may be past transaction markers
        self._shown: dict[int, int] | None = None
        self._show_at = self._look_at = 0.0
        self._ended = False

    def run(self) -> None:
        try:
            self._deliver()
        finally:
            self._ended = True

    def _deliver(self) -> None:
        stop = self._session.stop
        if self._shared:
            subscribe(self._consumer, self._topic, self._on_assign, self._on_revoke)
        else:
            self._assign(range(self._session.usage.partitions))
        while not stop.is_set():
            liveness.beat()
            self._watch.require_a_broker()
            batch, ends, failure = self._fetch()
            if batch or failure or time.monotonic() > self._look_at:
                self._require_same_topic()  # a topic that was made again is no loss of usage
            if batch:
                _require_none(self._bookmarks.lost())
                self._writer.write(batch)
                self._written |= offsets_after(batch)
                self._bookmarks.held |= last_bookmarks(batch)
            self._reached = {n: max(at, self._reached[n], ends.get(n, 0)) for n, at in self._written.items()}
            self._writer.tend(self._reached)
            if not self._shared:
                self._show_positions()
            if failure:
                _require_none(self._bookmarks.prober.lost(self._bookmarks.held))
                raise failure

    def _assign(self, partitions: Sequence[int]) -> None:
        positions = self._writer.positions(partitions)
        self._written = {number: positions.get(number, 0) for number in partitions}
        self._reached = dict(self._written)
        self._consumer.assign([TopicPartition(self._topic, n, positions.get(n, OFFSET_BEGINNING)) for n in partitions])
        log.info("ready", partitions=list(partitions))

    def _on_assign(self, _: Consumer, partitions: list[TopicPartition]) -> None:
        if self._ended:  # closing the consumer serves a pending assignment, after the writer has been closed
            return
        liveness.own((self._topic, at.partition) for at in partitions)
        if partitions:
            self._assign(sorted(at.partition for at in partitions))

    def _on_revoke(self, *_: object) -> None:
        self._written, self._reached = {}, {}
        self._bookmarks.held.clear()
        self._writer.release()

    def _fetch(self) -> tuple[list[Message], dict[int, int], Exception | None]:
        """The next messages, the end of each partition that has been read to its end, and any failure after them."""
        batch, ends, failure = [], {}, None
        for message in _gather(self._consumer, self._writer.batch_messages, self._writer.batch_seconds):
            if (error := message.error()) is None:
                batch.append(message)
            elif error.code() == KafkaError._PARTITION_EOF:
                _, number, end = position_of(message)
                ends[number] = end
            else:
                failure = confirmed_failure_of(self._session.cluster, message, error, self._topic)
                break
        return (self._unwritten(batch) if self._shared else batch), ends, failure

    def _unwritten(self, batch: list[Message]) -> list[Message]:
        """Drop what is another's or is already written, because one fetch can span a rebalance."""
        by_position = {position_of(message)[1:]: message for message in batch}
        ours = ((n, offset) for n, offset in by_position if n in self._written and offset >= self._written[n])
        return [by_position[position] for position in sorted(ours)]

    def _require_same_topic(self) -> None:
        self._session.cluster.require_unchanged(self._topic, self._session.usage)
        self._look_at = time.monotonic() + _LOOK_SECONDS

    def _show_positions(self) -> None:
        """Commit the positions to the sink's group, only so that its lag can be seen."""
        if self._written != self._shown or time.monotonic() > self._show_at:
            self._shown, self._show_at = dict(self._written), time.monotonic() + _SHOW_SECONDS
            self._consumer.commit(offsets=[TopicPartition(self._topic, *at) for at in self._written.items()])


def _require_none(lost: list[Place]) -> None:
    """Raise if `usage` has lost what was delivered last. The next writer says what that means for its sink."""
    for topic, number in lost:
        raise TransientError(f"Kafka has lost the end of {topic} partition {number}")


def _gather(consumer: Consumer, most: int, seconds: float) -> list[Message]:
    """Take messages until there are `most`, the time is up, or they stop coming."""
    messages: list[Message] = []
    deadline = time.monotonic() + seconds
    while (room := most - len(messages)) and (left := deadline - time.monotonic()) > 0:
        more = consumer.consume(room, min(left, _LULL_SECONDS))
        if messages and not more:
            break
        messages += more
    return messages
