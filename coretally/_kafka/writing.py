"""Write to Kafka and know that it is there: by acknowledgement, or in a transaction."""

import contextlib
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from confluent_kafka import KafkaError, KafkaException, Message, Producer, TopicPartition

from coretally._kafka.cluster import REQUEST_SECONDS, Cluster, Place
from coretally._kafka.hangs import unless_hung
from coretally._runtime.errors import TransientError

_CALL_SECONDS = 5
_STUCK_SECONDS = 8
_FORGOTTEN = (KafkaError.INVALID_PRODUCER_ID_MAPPING, KafkaError.UNKNOWN_PRODUCER_ID)


class WriterExpiredError(TransientError):
    """Kafka has forgotten an idle writer, and its transaction was not committed.

    Kafka has then also forgotten whether the writer was fenced. So another may have done its work meanwhile, and all
    that was read before the next fence is stale.
    """


def send(
    producer: Producer,
    topic: str,
    value: bytes | None,
    key: bytes | None = None,
    partition: int = -1,
    on_delivery: Callable[[KafkaError | None, Message], None] | None = None,
    headers: dict[str, Any] | None = None,
) -> None:
    """Queue a message, waiting while the producer's queue is full. By default the key picks the partition."""
    while True:
        try:
            return producer.produce(topic, value, key, partition, on_delivery, headers=headers)
        except BufferError:
            producer.poll(0.05)


def await_deliveries(producer: Producer) -> None:
    """Wait until each queued message has been delivered or has failed, and its callback has run."""
    try:
        producer.flush()
    except SystemError as error:  # confluent-kafka runs the callbacks although it has raised a fatal error
        raise error.__cause__ or error from None


class AckedWriter:
    """Writes messages in order. `flush` returns only when the broker has acknowledged every one."""

    def __init__(
        self,
        cluster: Cluster,
        options: Mapping[str, Any] | None = None,
        acknowledged: Callable[[Message], None] | None = None,
    ) -> None:
        self._cluster, self._options, self._acknowledged = cluster, options, acknowledged
        self._producer = cluster.producer(options)
        self._failure: KafkaError | None = None
        self._topics: set[str] = set()
        self.last_delivered: dict[str, Message] = {}  # by topic

    def write(self, topic: str, value: bytes, key: bytes | None = None, partition: int = -1) -> None:
        if topic not in self._topics:  # spares the second before librdkafka asks by itself
            with contextlib.suppress(KafkaException):
                self._producer.list_topics(topic, 1)
            self._topics.add(topic)
        send(self._producer, topic, value, key, partition, self._delivered)
        self._producer.poll(0)
        if self._failure:
            self.flush()

    def flush(self, give_up: threading.Event | None = None) -> None:
        while self._producer.flush(0.2):  # short waits let Ctrl-C through; each message has its own time-out
            if give_up and give_up.is_set():
                self._producer.purge()  # which reports the queued messages as failed
        if failure := self._failure:
            self._producer = self._cluster.producer(self._options)  # the old one may be unusable
            self._failure = None
            raise TransientError(self._cluster.explain(f"a message was not acknowledged: {failure.str()}"))

    def _delivered(self, error: KafkaError | None, message: Message) -> None:
        self._failure = self._failure or error
        if not error:
            self.last_delivered[message.topic() or ""] = message
            if self._acknowledged:
                self._acknowledged(message)


class TransactionalWriter:
    """Writes in transactions. Creating one fences the last writer with the same id and settles its transaction."""

    def __init__(self, cluster: Cluster, transactional_id: str) -> None:
        self._id, self._has_failed = transactional_id, False
        # An abandoned transaction holds back every reader until it times out.
        self._timeout_seconds = max(20, 3 * cluster.settings.session_timeout)
        timeout_ms = int(self._timeout_seconds * 1000)
        self.producer = cluster.producer(
            {
                "transactional.id": transactional_id,
                "transaction.timeout.ms": timeout_ms,
                "message.timeout.ms": timeout_ms,
                "reconnect.backoff.ms": 25,  # half of it passes before the second connection is opened
            }
        )
        # With no connection open, librdkafka waits half a second before it looks for the coordinator. It drops its
        # first connection once that has named the brokers, so only the second request leaves one open.
        for _ in range(2):
            self.producer.list_topics(cluster.topics.usage, REQUEST_SECONDS)
        _retrying(lambda: self.producer.init_transactions(_CALL_SECONDS), self._timeout_seconds)

    @contextlib.contextmanager
    def transaction(self, offsets: Sequence[TopicPartition] = (), group: object = None) -> Iterator[Producer]:
        """Commit what the block sends together with the `offsets` of `group`, if one is given.

        After an exception the outcome may be unknown, so drop this writer and all that was derived from
        the input, and start again from what Kafka holds. The writer refuses further use, because librdkafka's abort
        would give an expired one its id back with no fence.
        """
        if self._has_failed:
            raise TransientError(f"an earlier transaction of {self._id} has failed")
        self.producer.begin_transaction()
        try:
            yield self.producer
            if group is not None:
                _retrying(
                    lambda: self.producer.send_offsets_to_transaction(list(offsets), group, _CALL_SECONDS),
                    self._timeout_seconds,
                )
            _retrying(lambda: self.producer.commit_transaction(_CALL_SECONDS), self._timeout_seconds)
        except Exception as error:
            self._has_failed = True
            if isinstance(error, KafkaException) and self._cause_of(error).code() in _FORGOTTEN:
                raise WriterExpiredError(f"Kafka has forgotten the idle transactional id {self._id}") from error
            with contextlib.suppress(KafkaException, TransientError):  # only to free readers sooner
                _retrying(lambda: self.producer.abort_transaction(_CALL_SECONDS), _CALL_SECONDS)
            raise
        self.producer.poll(0)

    def abort_in(self, places: Iterable[Place]) -> None:
        """Write to the partitions and abort. The marker also ends what the same id has left open there."""
        self.producer.begin_transaction()
        for topic, number in places:
            send(self.producer, topic, None, b"abandoned", number)
        await_deliveries(self.producer)
        _retrying(lambda: self.producer.abort_transaction(_CALL_SECONDS), self._timeout_seconds)

    def _cause_of(self, error: KafkaException) -> KafkaError:
        """Return what broke the transaction. `produce` says only that something has; a transaction call says what."""
        cause: KafkaError = error.args[0]
        if cause.code() == KafkaError._STATE:
            try:
                self.producer.begin_transaction()
            except KafkaException as refusal:
                cause = refusal.args[0]
        return cause


def _retrying(call: Callable[[], None], seconds: float) -> None:
    """Repeat a transaction call after retriable errors, for `seconds`.

    After a broker restart, send_offsets_to_transaction can overrun its time-out for ever (librdkafka issue 5511). It is
    then given up, and the next writer fences this one.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return unless_hung(call, _STUCK_SECONDS, "a transaction call")
        except KafkaException as error:
            if not error.args[0].retriable() or time.monotonic() > deadline:
                raise
            time.sleep(0.1)
