"""Deliver each line of `statements` to BigQuery once, without ever stopping the delivery of usage.

No position is kept: what the table lacks is written. Only the sink that owns partition 0 of `usage` does that, so:
1. it finalizes the stream that the group's offset for `statements` names, and an earlier owner can append no more;
2. only then does it ask the table what is missing;
3. it commits its own stream's name before the first append, which Kafka refuses if it is no longer the owner.
After any failure it waits, and starts again from step 1.
"""

import contextlib
import time
from typing import Literal

import msgspec
import structlog
from confluent_kafka import KafkaException, TopicPartition

from coretally._kafka.cluster import REQUEST_SECONDS
from coretally._kafka.stage import Backoff
from coretally._runtime import troubles
from coretally._runtime.errors import CostlyRetryError, DamagedError, DeniedError, SetupError, TransientError
from coretally._sinks.bigquery.clients import Clients
from coretally._sinks.bigquery.statements.comparison import Comparison, compare
from coretally._sinks.bigquery.statements.rows import DESCRIPTOR, append_lines
from coretally._sinks.bigquery.statements.table import StatementTable
from coretally._sinks.bigquery.write_api.fence import finalize
from coretally._sinks.bigquery.write_api.stream import WriteStream
from coretally._sinks.writer import Session

log = structlog.get_logger()

_PART = "statements"  # of the stage, in its troubles
_NOT_DELIVERED = "statements are not delivered, though usage is"
_LOOK_SECONDS = 5  # between looks at whether the topic or the table has changed
_COMPARE_SECONDS = 3600  # between comparisons, if neither seems to have
_LONGEST_WAIT_SECONDS = 300
_LONGEST_KAFKA_WAIT_SECONDS = 60  # tries that fail there are not billed


class StreamClaim(msgspec.Struct, frozen=True):
    """The metadata of the group's offset for `statements`."""

    format: Literal[1]
    table: str
    stream: str


class StatementWriter:
    """Keeps the table equal to the topic, for as long as `tend` is called."""

    def __init__(self, session: Session, clients: Clients) -> None:
        self._session, self._cluster, self._clients = session, session.cluster, clients
        self._table = StatementTable(clients)
        self._backoff = Backoff(_LONGEST_WAIT_SECONDS, 3 * _LONGEST_WAIT_SECONDS)
        self.start_afresh()

    def start_afresh(self) -> None:
        """Forget what is known, because another sink may have had the statements meanwhile."""
        self._compared: object = None  # the state of the table and the topic at the last comparison
        self._look_at = self._compare_at = 0.0
        self._cause: str | None = None  # for which lines are not delivered

    def stand_by(self) -> None:
        """Leave it to the owner of partition 0 to say what is wrong."""
        troubles.clear(_PART)

    def tend(self) -> None:
        """Write the lines that the table lacks, if it is time to look. A failure is noted, and not raised."""
        if time.monotonic() < self._look_at:
            return
        wait: float = _LOOK_SECONDS
        try:
            self._look()
        except DeniedError as error:  # it is no trouble of the stage, which may have a login of an earlier release
            self._is_news(f"{error}. `coretally stage add sink-bigquery` gives the sink that topic")
            self._compared, wait = None, self._wait_after(error)
        except SetupError as error:  # comparing again can wait until something has changed
            if self._is_news(str(error)):
                troubles.note(f"{_NOT_DELIVERED}: {error}", _PART, lasting=True)
        except (KafkaException, TransientError) as error:
            self._is_news(cause := self._cluster.cause_of(error))
            troubles.note(f"{_NOT_DELIVERED}: {cause}", _PART, lasting=isinstance(error, DamagedError))
            self._compared, wait = None, self._wait_after(error)
        self._look_at = time.monotonic() + wait

    def _wait_after(self, error: Exception) -> float:
        wait = self._backoff.after_failure()
        return wait if isinstance(error, CostlyRetryError) else min(wait, _LONGEST_KAFKA_WAIT_SECONDS)

    def _is_news(self, cause: str) -> bool:
        """Log the cause unless it was the last one, and return whether it is new."""
        is_new, self._cause = cause != self._cause, cause
        if is_new:
            log.warning(_NOT_DELIVERED, cause=cause)
        return is_new

    def _look(self) -> None:
        cluster, topic = self._cluster, self._cluster.topics.statements
        compared, self._compared = self._compared, None
        if table := self._table.look():
            self._table.remove_expiries()
        if (info := cluster.describe(topic)) is None:
            raise DeniedError(f"there is no topic {topic}")
        end = cluster.end_offsets(topic, [0], settled=True)[0]
        self._compared = table, info, end
        if self._compared == compared and time.monotonic() < self._compare_at:
            return
        self._compare_at = time.monotonic() + _LONGEST_WAIT_SECONDS
        if table:
            self._table.prepare()  # which also finishes a rebuild that was killed as it switched over
        if self._compare().missing:
            self._deliver(end)
            if not table:  # there is one now, so to find none again is a change
                self._compared = None
        self._compare_at, self._cause = time.monotonic() + _COMPARE_SECONDS, None
        troubles.clear(_PART)

    def _compare(self) -> Comparison:
        (comparison := compare(self._cluster, self._table)).require_no_conflict()
        return comparison

    def _deliver(self, end: int) -> None:
        """Take the three steps above. `end` is committed only so that tools show no lag."""
        mark, earlier = self._table.prepare(), self._claim()
        if earlier and earlier.table == self._table.name:  # a stream of another table cannot add to this one
            finalize(self._clients, earlier.stream, DESCRIPTOR)
        with contextlib.closing(WriteStream(self._clients, self._table.path, self._session.stop, DESCRIPTOR)) as stream:
            missing = self._compare().missing
            if self._table.find() != mark:  # the stream belongs to another table than the one that was asked
                raise TransientError(f"{self._table.name} was replaced while it was being read")
            self._commit(end, StreamClaim(1, self._table.name, stream.name))
            append_lines(stream, missing)
        finalize(self._clients, stream.name, DESCRIPTOR)
        log.info("delivered statement lines", lines=len(missing), table=self._table.name)

    def _claim(self) -> StreamClaim | None:
        [at] = self._session.consumer.committed([TopicPartition(self._cluster.topics.statements, 0)], REQUEST_SECONDS)
        if at.error:
            raise KafkaException(at.error)
        try:
            return msgspec.json.decode(at.metadata, type=StreamClaim) if at.metadata else None
        except msgspec.DecodeError as error:
            raise SetupError("the offset of statements was committed by a later release or another program") from error

    def _commit(self, offset: int, claim: StreamClaim) -> None:
        wanted = TopicPartition(
            self._cluster.topics.statements, 0, offset, metadata=msgspec.json.encode(claim).decode()
        )
        [at] = self._session.consumer.commit(offsets=[wanted], asynchronous=False)
        if at.error:
            raise KafkaException(at.error)
