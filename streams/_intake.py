"""Intake: raw topics to `observations`, in consume-transform-produce transactions."""

import threading
import uuid
from collections.abc import Callable
from pathlib import Path

import structlog
from confluent_kafka import OFFSET_BEGINNING, Consumer, Message, TopicPartition

from coretally._disk import claim_folder, write_atomically
from coretally._errors import SetupError, TransientError
from coretally._kafka.cluster import REQUEST_SECONDS, Cluster
from coretally._kafka.ledger import Ledger, live_generation, open_ledger
from coretally._kafka.reading import position_of, take
from coretally._kafka.rules import put_in_force, require_in_force
from coretally._kafka.stage import keep_running
from coretally._kafka.writing import TransactionalWriter, send
from coretally.schemas._rules import Rules
from coretally.streams._routing import RawTopic, route

log = structlog.get_logger()

_CHUNKS_AT_ONCE = 16
_TRANSACTION_BYTES = 8 << 20


def run(cluster: Cluster, state_dir: Path, rules: Callable[[], Rules], stop: threading.Event) -> None:
    """`rules` reads those of the settings. Intake waits until they are in force, and then follows what is stored."""
    keep_running(cluster, lambda: _require_rules(cluster, rules()), stop)

    def session() -> None:
        ledger = open_ledger(cluster)
        group = cluster.topics.of_generation(ledger.generation.number, "intake")
        folder, lock = claim_folder(state_dir / group)
        with lock:
            _Intake(cluster, ledger, group, _instance_name(folder)).run(stop)

    keep_running(cluster, session, stop)


def _require_rules(cluster: Cluster, rules: Rules) -> None:
    ledger = open_ledger(cluster)
    if not require_in_force(cluster, rules):
        put_in_force(cluster, ledger.generation, rules)


def _instance_name(folder: Path) -> str:
    """The same after a restart, so that the new process settles the old one's transaction at once."""
    if not (folder / "instance").exists():
        write_atomically(folder / "instance", uuid.uuid4().hex[:12])
    return (folder / "instance").read_text()


class _Intake:
    def __init__(self, cluster: Cluster, ledger: Ledger, group: str, instance: str) -> None:
        self._cluster, self._ledger = cluster, ledger
        self._writer = TransactionalWriter(cluster, f"{group}.{instance}")
        # New sites appear through the metadata. Compressed chunks are small for the work that they hold.
        options = {"topic.metadata.refresh.interval.ms": 1000, "max.partition.fetch.bytes": 256 << 10}
        self._consumer = cluster.consumer(group, options)
        self._assigned: dict[str, RawTopic] = {}
        self._rules, self._rules_read_to = "", -1

    def run(self, stop: threading.Event) -> None:
        try:
            self._consumer.subscribe(
                [self._cluster.topics.raw_pattern],
                on_assign=self._on_assign,
                on_revoke=lambda *_: self._assigned.clear(),
            )
            log.info("ready", generation=self._ledger.generation.number)
            while not stop.is_set():
                self._forward(take(self._consumer, _CHUNKS_AT_ONCE, 0.1))
        finally:
            self._consumer.close()

    def _on_assign(self, consumer: Consumer, partitions: list[TopicPartition]) -> None:
        starts = []
        for at in consumer.committed(partitions, REQUEST_SECONDS) if partitions else []:
            if (info := self._cluster.describe(at.topic)) is None:
                raise TransientError(f"{at.topic} was assigned but cannot be found")
            if at.partition == 0:
                self._assigned[at.topic] = RawTopic(at.topic, info.id, *self._cluster.topics.site_and_source(at.topic))
                starts.append(TopicPartition(at.topic, 0, at.offset if at.offset >= 0 else OFFSET_BEGINNING))
            else:
                log.error(
                    "a raw topic must have one partition; this one is not read",
                    topic=at.topic,
                    partition=at.partition,
                )
        consumer.assign(starts)

    def _forward(self, messages: list[Message]) -> None:
        outputs: list[tuple[int, bytes]] = []
        positions: dict[str, int] = {}
        rules, partitions = self._rules_in_force() if messages else "", self._ledger.generation.partitions
        for message in messages:
            name, _, offset = position_of(message)
            if topic := self._assigned.get(name):  # else it moved during the fetch, and its new owner reads it
                appended = message.timestamp()[1] // 1000
                outputs += route(topic, offset, appended, message.value() or b"", partitions, rules)
                positions[name] = offset + 1
            if sum(len(value) for _, value in outputs) >= _TRANSACTION_BYTES:
                self._commit(outputs, positions)
                outputs, positions = [], {}
        if positions:
            self._commit(outputs, positions)

    def _rules_in_force(self) -> str:
        """Asked after each fetch, so that what is published after a change is metered by the new rules."""
        if (end := self._cluster.end_offsets(self._cluster.topics.generations, [0])[0]) != self._rules_read_to:
            if (generation := live_generation(self._cluster)) is None:
                raise SetupError(f"{self._cluster.topics.generations} has lost its content")
            self._rules, self._rules_read_to = generation.rules.digest, end
        return self._rules

    def _commit(self, outputs: list[tuple[int, bytes]], positions: dict[str, int]) -> None:
        for name in positions:
            if (info := self._cluster.describe(name)) is None or info.id != self._assigned[name].id:
                raise TransientError(f"{name} was deleted or made again while it was being read")
        offsets = [TopicPartition(name, 0, offset) for name, offset in positions.items()]
        with self._writer.transaction(offsets, self._consumer.consumer_group_metadata()) as producer:
            for partition, value in outputs:
                send(producer, self._ledger.observations, value, partition=partition)
