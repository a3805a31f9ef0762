"""Every repair to Faust, which is pinned because these reach into its internals.

Faust keeps the group, the assignment, the agent and the RocksDB stores. It must not write, commit or
recover: its own `exactly_once` updates the store ahead of the offset, so work is counted twice after a
kill. `partition.py` does those jobs. `tests/streams/test_faust.py` has a test for each repair.
"""

import contextlib
import shutil
from collections.abc import Awaitable, Callable
from typing import Any

import faust
import rocksdict
import structlog
from aiokafka.errors import KafkaTimeoutError
from faust.tables import TableManager
from faust.tables.recovery import RebalanceAgain, Recovery, ServiceStopped
from faust.transport.consumer import TransactionManager
from faust.transport.drivers import aiokafka as driver

from coretally._streams.worker.fetched import FetchedMessage

log = structlog.get_logger()

# A group's leader that could not get a topic's metadata assigns nothing until its next look, by default in 5 minutes.
_METADATA_MS = 5000
# aiokafka keeps one fetch open to each broker, so a partition with a backlog waits while idle ones are being fetched.
# Faust fixes that wait at 1.5 seconds.
_FETCH_WAIT_MS = 200


class _NoTransactions(TransactionManager):
    """Turns Faust's transactions off.

    `exactly_once` is set only because it is the one way to make Faust read committed data.
    """

    async def on_partitions_revoked(self, revoked: Any) -> None:
        pass

    async def on_rebalance(self, assigned: Any, revoked: Any, newly_assigned: Any) -> None:
        pass


class _TaggingThread(driver.AIOKafkaConsumerThread):
    """Tags each message with the offset fetched before it, and with whether it is the last of its fetch."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self._latest: dict[Any, int] = {}

    def _create_worker_consumer(self, *args: Any, **kwargs: Any) -> Any:
        consumer = super()._create_worker_consumer(*args, **kwargs)
        consumer._fetch_max_wait_ms = _FETCH_WAIT_MS
        return consumer

    async def _fetch_records(self, *args: Any, **kwargs: Any) -> Any:
        fetched = await super()._fetch_records(*args, **kwargs)
        for partition, records in fetched.items():
            for record in records:
                previous = self._latest.get(partition, -1)
                self._latest[partition] = record.offset
                record.headers = (("tag", (previous if previous < record.offset else -1, record is records[-1])),)
        return fetched


class _Consumer(driver.Consumer):
    def _new_consumer_thread(self) -> Any:
        return _TaggingThread(self, loop=self.loop, beacon=self.beacon)

    async def highwaters(self, *partitions: Any) -> Any:
        """Leave Faust nothing to recover. It would trust a stale offset, and write to a store unfenced."""
        return {}

    def resume_flow(self) -> None:
        """Wait for the end of a rebalance. Faust resumes, then seeks, then empties its queues."""
        if not self.app.rebalancing:
            super().resume_flow()


class _Transport(driver.Transport):
    Consumer = _Consumer
    TransactionManager = _NoTransactions


class _Table(faust.Table[Any, Any]):
    """Leaves opening and reading its stores to the worker. In a rebalance, a damaged one would end the app."""

    def persisted_offset(self, tp: Any) -> None:
        return None

    async def on_rebalance(self, assigned: Any, revoked: Any, newly_assigned: Any, generation_id: int = 0) -> None:
        await super().on_rebalance(assigned, revoked, set(), generation_id)


class _Recovery(Recovery):
    """Begins the end of a rebalance anew when an outage outlasts one of its steps.

    Faust takes such a time-out for its own stop. It then stays in the group, and never fetches again.
    """

    async def _wait(self, coro: Any, timeout: Any = None) -> None:
        try:
            await super()._wait(coro, timeout)
        except (ServiceStopped, KafkaTimeoutError, TimeoutError):
            if self.should_stop:
                raise ServiceStopped from None
            log.warning("Kafka has not answered during a rebalance; asking again")
            self.signal_recovery_start.set()
            raise RebalanceAgain from None


class _Tables(TableManager):
    @property
    def recovery(self) -> Recovery:
        if self._recovery is None:
            self._recovery = _Recovery(self.app, self, beacon=self.beacon, loop=self.loop)
        return self._recovery


class App(faust.App):
    """A Faust app that reads only committed data, and leaves writing, committing and recovery to its user."""

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(
            name,
            store="rocksdb://",
            Table=_Table,
            TableManager=_Tables,
            processing_guarantee="exactly_once",
            recovery_consistency_check=False,
            table_standby_replicas=0,
            topic_allow_declare=False,
            topic_disable_leader=True,
            stream_wait_empty=False,
            consumer_metadata_max_age_ms=_METADATA_MS,
            web_enabled=False,  # or Faust listens on every interface
            **settings,
        )
        self.in_worker = True  # without this too, Faust reads aborted transactions

    def _new_transport(self) -> Any:
        return _Transport(self.conf.broker_consumer, self)

    def on_rebalance_end(self) -> None:
        super().on_rebalance_end()
        self.consumer.resume_flow()

    def rejoin(self) -> None:
        """Begin a rebalance, after which each partition is fetched again from its committed offset."""
        consumer: Any = self.consumer
        self.add_future(consumer._thread.call_thread(consumer._thread._consumer._coordinator.request_rejoin))

    def consume(
        self, topic: str, handle: Callable[[FetchedMessage], Awaitable[None]], fail: Callable[[Exception], None]
    ) -> None:
        """Pass each message of `topic` to `handle`, except during a rebalance, after which it comes again.

        `fail` must end the process: Faust would restart the agent and go on with the next message.
        """

        async def meter(stream: Any) -> None:
            async for event in stream.events():
                message = event.message
                try:
                    if not self.rebalancing and message.tp in self.assignor.assigned_actives():
                        previous, last = message.headers[0][1]
                        value, written = message.value or b"", round(message.timestamp * 1000)
                        await handle(FetchedMessage(message.partition, message.offset, value, previous, last, written))
                except Exception as error:
                    fail(error)

        self.agent(self.topic(topic, key_serializer="raw", value_serializer="raw", acks=False))(meter)


def store_of(table: Any, partition: int) -> rocksdict.Rdict:
    """Return the table's RocksDB for one partition. `table[key] = value` would write it ahead of Kafka."""
    store: rocksdict.Rdict = table.data._db_for_partition(partition)
    return store


def close_store(table: Any, partition: int) -> None:
    """Close one partition's RocksDB, if it is open."""
    if (store := table.data._dbs.pop(partition, None)) is not None:
        with contextlib.suppress(Exception):  # closing flushes, which a damaged store may refuse
            store.close()


def delete_store(table: Any, partition: int) -> None:
    """Close one partition's RocksDB and delete its files. Faust can only delete those of all partitions."""
    close_store(table, partition)
    with contextlib.suppress(FileNotFoundError):
        shutil.rmtree(table.data.partition_path(partition))
