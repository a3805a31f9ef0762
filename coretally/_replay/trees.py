"""Hand on to a replay the account trees and the capacity whose raw messages Kafka no longer has."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import msgspec

from coretally._kafka.account_trees import TreeReader
from coretally._kafka.capacity import CapacityReader
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import Generation
from coretally._replay.control import Outgoing
from coretally._schemas.control.replay import Loss
from coretally._schemas.control.trees import KeptTree
from coretally._schemas.coverage.capacity import KeptDay
from coretally._streams.intake.routing import partition_of_topic
from coretally._streams.meters.capacity.days import takes
from coretally._streams.meters.jobs.trees import changes_in
from coretally._streams.meters.state import MemoryTable


def tree_seeds(cluster: Cluster, live: Generation, number: int, losses: Sequence[Loss]) -> Iterator[list[Outgoing]]:
    """Yield each source's trees up to its last lost one, and their table entries. The replay finds the later ones."""
    names, trees = cluster.topics, TreeReader(cluster, live.number).read(cluster)
    counts, changelog = (names.of_generation(number, name) for name in ("counts", "changelog"))
    lost_until = {_topic_of(cluster, kept): kept.tree.since for kept in trees if _is_lost(kept, losses)}
    for kept in trees:
        if kept.tree.since <= lost_until.get(topic := _topic_of(cluster, kept), -1):
            changes_in(table := MemoryTable(), kept.tree)
            partition = partition_of_topic(topic, live.partitions)
            entries = [Outgoing(changelog, value, key, partition) for key, value in table.items().items()]
            yield [Outgoing(counts, msgspec.json.encode(kept), kept.key), *entries]


def capacity_seeds(cluster: Cluster, live: Generation, number: int, losses: Sequence[Loss]) -> Iterator[list[Outgoing]]:
    """Yield for each source the days that were last given by a lost message, and their table entries."""
    counts, changelog = (cluster.topics.of_generation(number, name) for name in ("counts", "changelog"))
    lost = (day for day in CapacityReader(cluster, live.number).days() if _is_lost(day, losses))
    for topic, group in groupby(lost, lambda day: cluster.topics.raw(day.reporter, day.source)):
        table, partition = MemoryTable(), partition_of_topic(topic, live.partitions)
        days = [Outgoing(counts, msgspec.json.encode(day), day.key) for day in group if takes(table, day)]
        yield [*days, *(Outgoing(changelog, value, key, partition) for key, value in table.items().items())]


def _topic_of(cluster: Cluster, kept: KeptTree) -> str:
    return cluster.topics.raw(kept.tree.reporter, kept.tree.source)


def _is_lost(kept: KeptTree | KeptDay, losses: Sequence[Loss]) -> bool:
    return any(loss.covers(kept.topic_id, kept.offset, kept.offset) for loss in losses)
