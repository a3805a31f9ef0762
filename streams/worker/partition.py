"""The commit path of one meter partition. Safety rests on one order: fence, restore, then process.

Outputs, table changes and the input position are committed in one Kafka transaction, and only then is the
local store written. After any error the partition must be fenced and restored anew, from what Kafka holds.

The transaction runs on another thread, so that the worker can meter another partition meanwhile. Only the worker's own
thread touches the store, and a partition meters nothing more until its store has the last commit.
"""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import structlog
from confluent_kafka import KafkaError, Message, TopicPartition
from msgspec.structs import replace

from coretally._kafka.bookmarks import TRUST_SECONDS, Prober
from coretally._kafka.central import GenerationTopics
from coretally._kafka.cluster import Cluster
from coretally._kafka.positions import REPLAY_MENDS, bookmarks_of, losses_of
from coretally._kafka.reading import bookmark_of
from coretally._kafka.rules import labelled_rules
from coretally._kafka.writing import TransactionalWriter, await_deliveries, send
from coretally._runtime.errors import BadDataError, CoretallyError, DeniedError, SetupError
from coretally._schemas.control.accounts import Reject
from coretally._schemas.control.bookmarks import POSITION, POSITION_KEY, Bookmark, Position, pack_position
from coretally._streams.batch import BATCH
from coretally._streams.meters.meter import Meter
from coretally._streams.worker.archive.blocks import Block
from coretally._streams.worker.archive.lookup import WithArchive
from coretally._streams.worker.archive.sweep import Sweeper, has_blocks
from coretally._streams.worker.archive.topic import ArchiveTopic
from coretally._streams.worker.fetched import FetchedMessage
from coretally._streams.worker.open_work import OpenWorkPublisher
from coretally._streams.worker.outputs import Outputs, keyed
from coretally._streams.worker.restore.store import restore_store
from coretally._streams.worker.table import RETIRED_KEY, Checkpoint, Overlay, Store
from coretally._streams.workflows.rollup import Rollup

log = structlog.get_logger()

_MOST_METERS = 16  # in a limited replay, sources are at different points in the history of the rules


class _Committed(NamedTuple):
    changes: dict[bytes, bytes | None]
    checkpoint: Checkpoint
    position: Position


_commits = ThreadPoolExecutor(2)


class Partition:
    """Restores, meters and commits one partition of `observations`."""

    def __init__(
        self, cluster: Cluster, topics: GenerationTopics, number: int, store: Store, group: object, prober: Prober
    ) -> None:
        """Fence the partition's last owner. `group` is the group's metadata, which only names where offsets go."""
        self._cluster, self._topics, self.number = cluster, topics, number
        self._store, self._group, self._prober = store, group, prober
        self._commit: Future[_Committed] | None = None  # one that the store does not have yet
        self._writer = TransactionalWriter(cluster, f"{topics.group}.{number}")
        self._input_id, self._changelog_id = self._id_of(topics.observations), self._id_of(topics.changelog)
        self._output = topics.outputs.usage, self._id_of(topics.outputs.usage)
        self._may_read_output = self._may_read(topics.outputs.usage)
        self._position = Position(self._input_id, -1)  # until restored
        self._trusted_until = 0.0
        self._meters: dict[str, Meter[tuple[bytes, bytes]]] = {}
        self._open_work = OpenWorkPublisher(cluster, topics, number, lambda label: self._meter(label).mapped)
        self._archive = ArchiveTopic(cluster, topics.archive, number, prober)
        self._sweeper = Sweeper(store, cluster.settings.archive_after, self._archive.is_usable)

    @property
    def position(self) -> Position:
        """What has been committed, and written to the store."""
        return self._position

    def _id_of(self, topic: str) -> str:
        if (info := self._cluster.describe(topic)) is None:
            raise SetupError(f"{topic} has been deleted")
        return info.id

    def _may_read(self, topic: str) -> bool:
        try:
            self._cluster.require_rights(topic, "READ")
        except DeniedError:
            log.warning("lost records would go unnoticed here until `coretally stage add` has been run", topic=topic)
            return False
        return True

    def _checkable(self, position: Position) -> Position:
        """Leave out the bookmarks that an earlier release's login may not read."""
        return position if self._may_read_output else replace(position, last_written={})

    def restore(self) -> Iterator[None]:
        """Bring the store up to the changelog's high watermark, yielding after each batch."""
        place = self._topics.changelog, self.number
        yield from restore_store(self._cluster, self._prober, self._store, place, self._changelog_id)
        self._position, self._trusted_until = self._checked_position(), time.monotonic() + TRUST_SECONDS

    def _checked_position(self) -> Position:
        """Return the restored position. Raises SetupError if this worker must not go on from it."""
        topics, where = self._topics, f"partition {self.number} of {self._topics.observations}"
        # Asked after the fence. A promotion stores its phase and then fences, so one of the two stops this worker.
        if self._store.get(RETIRED_KEY) is not None or not topics.may_write(self._cluster):
            raise SetupError(f"generation {topics.generation.number} has been retired, so this worker stops for good")
        stored = self._store.get(POSITION_KEY)
        position = Position(self._input_id, 0) if stored is None else POSITION.unpack(stored)
        place = topics.observations, self.number
        for _, text in losses_of(self._cluster, self._prober, self._checkable(position), place, self._output[0]):
            raise SetupError(text)
        committed = self._cluster.group_offsets(topics.group, topics.observations, [self.number]).get(self.number, 0)
        if committed > position.next_offset:
            # A successor that fenced this worker meanwhile explains it harmlessly, and then this raises.
            with self._writer.transaction([TopicPartition(topics.observations, self.number, committed)], self._group):
                pass
            raise SetupError(
                f"the group has read {where} up to {committed} but the table only up to {position.next_offset}: "
                f"{topics.changelog} has lost data or the offsets were moved, and going on would miscount. "
                + REPLAY_MENDS
            )
        return position if position.output == self._output else replace(position, output=self._output, last_written={})

    def _require_nothing_lost(self) -> None:
        """Raise if Kafka has lost what the last commit read or wrote. The next restore says what that means."""
        if (now := time.monotonic()) < self._trusted_until:
            return
        bookmarks = bookmarks_of(self._checkable(self._position), (self._topics.observations, self.number))
        if (kept := self._store.checkpoint()) and kept.last:
            bookmarks[self._topics.changelog, self.number] = kept.last
        for topic, number in self._prober.lost(bookmarks):
            raise CoretallyError(f"Kafka has lost the end of {topic} partition {number}")
        self._trusted_until = now + TRUST_SECONDS

    def process(self, messages: Sequence[FetchedMessage]) -> None:
        """Meter the messages, and begin to commit them as one transaction. `finish` gives its outcome."""
        if self._position.next_offset < 0:
            raise AssertionError("restore first")
        self.finish()
        self._require_nothing_lost()
        if not (messages := self._unread(messages)):
            return
        table = WithArchive(self._store, self._archive.read) if has_blocks(self._store) else Overlay(self._store)
        outputs = Outputs(self._topics, self.number)
        rollup = Rollup(table, self._topics.generation.number)
        for message in messages:
            try:
                batch = BATCH.unpack(message.value)
            except BadDataError as error:
                outputs.rejects.append(self._reject(message, str(error)))
                continue
            if isinstance(batch, list):
                for snapshot in batch:
                    try:
                        rollup.apply(snapshot)
                    except (ArithmeticError, ValueError) as error:  # a view must not stop the billing
                        reason = (
                            f"{snapshot.workflow} may now be wrong: {snapshot.id} could not be rolled up: {error!r}"
                        )
                        outputs.rejects.append(self._reject(message, reason[:1000]))
            elif metered := self._meter(batch.rules).apply(table, batch):
                outputs.add(metered)
                self._open_work.note(batch, metered.progress)
                if batch.poll:
                    self._sweeper.note_poll(batch.poll.time)
        outputs.open_work = self._open_work.messages(table, outputs.rejects)
        outputs.workflows, outputs.emptied = rollup.finish(), rollup.emptied
        blocks = self._sweeper.sweep(table)
        self._commit = _commits.submit(self._transact, table.changes, blocks, outputs, messages[-1])

    def finish(self, *, leaving: bool = False) -> None:
        """Wait for the last commit, and write it to the store unless `leaving`: the next restore brings that."""
        if self._commit:
            committed = self._commit.result()
            if not leaving:
                self._store.write(committed.changes, committed.checkpoint)
                self._commit, self._position = None, committed.position

    def _meter(self, label: str) -> Meter[tuple[bytes, bytes]]:
        if label not in self._meters:
            if len(self._meters) >= _MOST_METERS:
                del self._meters[next(iter(self._meters))]
            rules, limited = labelled_rules(self._cluster, label)
            self._meters[label] = Meter(self._topics.generation.number, rules, keyed, limited=limited)
        return self._meters[label]

    def _unread(self, messages: Sequence[FetchedMessage]) -> list[FetchedMessage]:
        """Return the messages not yet metered, after checking that none is missing before or between them."""
        first = position = self._position.next_offset
        unread = []
        for message in messages:
            if message.offset >= position:
                if message.previous >= position:
                    raise CoretallyError(f"Faust dropped offset {message.previous} of partition {self.number}")
                unread.append(message)
                position = message.offset + 1
        topic = self._topics.observations
        if unread and (oldest := self._cluster.start_offsets(topic, [self.number])[self.number]) > first:
            # A successor that fenced this worker while it was paused may have trimmed them, and then this raises.
            with self._writer.transaction([TopicPartition(topic, self.number, first)], self._group):
                pass
            raise SetupError(
                f"offsets {first} to {oldest - 1} of {topic} partition {self.number} were deleted before "
                f"they were metered; going on would lose usage. {REPLAY_MENDS}"
            )
        return unread

    def _reject(self, message: FetchedMessage, reason: str) -> Reject:
        return Reject(
            stage="meter",
            generation=self._topics.generation.number,
            topic=self._topics.observations,
            topic_id=self._input_id,
            partition=self.number,
            offset=message.offset,
            reason=reason,
        )

    def _transact(
        self, changes: dict[bytes, bytes | None], blocks: dict[int, Block], outputs: Outputs, last: FetchedMessage
    ) -> _Committed:
        topics, number, position = self._topics, self.number, self._position
        offsets = [TopicPartition(topics.observations, number, last.offset + 1)]
        written: list[Bookmark] = []

        def note_delivery(error: KafkaError | None, message: Message) -> None:
            if not error:
                written.append(bookmark_of(message))

        with self._writer.transaction(offsets, self._group) as producer:
            outputs.send(producer)
            if blocks:
                pointers, position = self._archive.write(producer, blocks, position)
                changes.update(pointers)
            for key, value in changes.items():
                send(producer, topics.changelog, value, key, number)
            await_deliveries(producer)  # the position says where the records went
            position = replace(
                position,
                next_offset=last.offset + 1,
                last_read=None if last.written is None else Bookmark(last.offset, last.written),
                last_written=position.last_written | outputs.last_written,
            )
            send(producer, topics.changelog, marker := pack_position(position), POSITION_KEY, number, note_delivery)
        changes[POSITION_KEY] = marker
        checkpoint = Checkpoint(self._changelog_id, written[0].offset + 1, time.time(), written[0])
        return _Committed(changes, checkpoint, position)
