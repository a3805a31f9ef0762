"""How far a generation has come through each raw topic, and what has become of the rows."""

from dataclasses import dataclass, replace

import msgspec

from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import Generation, history_of
from coretally._kafka.raw import raw_extents
from coretally._kafka.reading import Latest
from coretally._schemas.control.accounts import Counts, Progress
from coretally._schemas.control.replay import Loss
from coretally._schemas.control.trees import TREE_PREFIX
from coretally._schemas.coverage.capacity import CAPACITY_PREFIX
from coretally._schemas.coverage.spans import Span, intersection, union


@dataclass(frozen=True, slots=True)
class TopicProgress:
    """One raw topic, over all of a generation's meter partitions."""

    topic: str
    counts: Counts
    applied: int  # the first offset that some partition has yet to apply
    furthest: Progress
    last_complete_poll: int | None  # that every partition has applied
    gaps: tuple[tuple[int, int], ...] = ()  # raw offsets that some partition never got
    covered: tuple[Span, ...] = ()  # the time that every partition has read
    withholds_open_work: bool = False


class ProgressTracker:
    """Follows a generation's counts topic. Asking again reads only what is new."""

    def __init__(self, cluster: Cluster, generation: Generation) -> None:
        self._cluster, self._partitions = cluster, generation.partitions
        self._latest = Latest(cluster.topics.of_generation(generation.number, "counts"))

    def reached(self) -> dict[str, TopicProgress]:
        """Return the progress by the id of each raw topic. The topic may since have been deleted."""
        progress: dict[str, list[Progress]] = {}
        for key, value in self._latest.read(self._cluster).items():
            if not key.startswith((TREE_PREFIX, CAPACITY_PREFIX)):
                entry = msgspec.json.decode(value, type=Progress)
                progress.setdefault(entry.topic_id, []).append(entry)
        return {topic_id: self._over_all(parts) for topic_id, parts in progress.items()}

    def _over_all(self, parts: list[Progress]) -> TopicProgress:
        whole = len(parts) == self._partitions
        oldest_poll = min(part.last_complete_poll or 0 for part in parts)
        furthest = max(parts, key=lambda part: (len(part.cuts), part.high_water))
        # A partition that has yet to meet a cut has applied nothing after it.
        applied = (part.applied if len(part.cuts) == len(furthest.cuts) else furthest.cuts[-1].first for part in parts)
        return TopicProgress(
            topic=parts[0].topic,
            counts=Counts.total(part.counts for part in parts),
            applied=min(applied) if whole else 0,
            furthest=furthest,
            last_complete_poll=oldest_poll if whole and oldest_poll else None,
            gaps=tuple(sorted({gap for part in parts for gap in part.gaps})),
            covered=tuple(intersection(*(part.coverage.spans for part in parts))) if whole else (),
            withholds_open_work=any(part.withholds_open_work for part in parts),
        )


@dataclass(frozen=True, slots=True)
class SourceAccount:
    """What has become of one raw topic's rows, and its backlog."""

    topic: str
    counts: Counts
    waiting: int  # raw messages that some meter partition has yet to apply
    last_complete_poll: int | None
    warning: str | None = None
    end: int = 0  # the offset after its last message
    covered: tuple[Span, ...] = ()  # the time that has been read of its source
    withholds_open_work: bool = False  # a worker may not write that topic


class Accounts:
    """What the live generation has made of each raw topic's rows so far.

    Asking again reads only what is new. Threads may share it.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._trackers: dict[int, ProgressTracker] = {}

    def reached(self, generation: Generation) -> dict[str, TopicProgress]:
        """Return a generation's progress, by the id of each raw topic."""
        return self._trackers.setdefault(generation.number, ProgressTracker(self._cluster, generation)).reached()

    def read(self, *, with_deleted: bool = False) -> list[SourceAccount]:
        """Return an account for each raw topic, and if asked for each deleted one that had been metered."""
        cluster, reached = self._cluster, {}
        lost: tuple[Loss, ...] = ()
        if history := history_of(cluster):
            reached, lost = self.reached(history.live), history.live_replay.losses if history.live_replay else ()
        extents = raw_extents(cluster)
        covered: dict[str, tuple[Span, ...]] = {loss.topic: () for loss in lost}
        for each in reached.values():  # a topic that was made again keeps the coverage of the old one
            covered[each.topic] = tuple(union(covered.get(each.topic, ()), each.covered))
        accounts = []
        for topic_id, raw in extents.items():
            if found := reached.get(topic_id):
                waiting = max(0, raw.end - found.applied)
                account = SourceAccount(
                    raw.topic, found.counts, waiting, found.last_complete_poll, found.furthest.warning,
                    withholds_open_work=found.withholds_open_work,
                )  # fmt: skip
            else:
                account = SourceAccount(raw.topic, Counts(), raw.end - raw.start, None)
            accounts.append(replace(account, end=raw.end, covered=covered.pop(raw.topic, ())))
        if with_deleted:
            accounts += [SourceAccount(topic, Counts(), 0, None, covered=spans) for topic, spans in covered.items()]
        return accounts


def source_accounts(cluster: Cluster) -> list[SourceAccount]:
    return Accounts(cluster).read()
