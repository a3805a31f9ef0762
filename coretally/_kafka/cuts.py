"""Raw messages that Kafka has lost, the doubts that they leave, and which of those losses an operator has accepted."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from coretally._kafka.accounts import TopicProgress
from coretally._kafka.bookmarks import Prober, first_lost_offset
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import History
from coretally._kafka.raw import RawExtent, raw_extents
from coretally._kafka.reading import Latest
from coretally._kafka.writing import AckedWriter
from coretally._schemas.control.accounts import Cut
from coretally._schemas.control.replay import Phase

_ACCEPTED = b"accepted/"


class RawCut(NamedTuple):
    topic: str
    topic_id: str
    cut: Cut

    @property
    def key(self) -> bytes:
        """What identifies it. Where it began is only an estimate until the meters have seen what follows."""
        return _ACCEPTED + f"{self.topic_id}/{self.cut.last.offset}/{self.cut.last.written}".encode()


class Doubt(NamedTuple):
    """A raw topic whose records may have been short since a generation was replayed."""

    topic: str
    generation: int

    @property
    def key(self) -> bytes:
        return _ACCEPTED + f"g{self.generation}/{self.topic}".encode()


class Acceptance(msgspec.Struct, frozen=True):
    """An operator's word that a loss has been dealt with. It is kept on `generations`."""

    format: Literal[1]
    time: datetime
    reason: str


def raw_cuts(cluster: Cluster, prober: Prober, history: History, reached: Mapping[str, TopicProgress]) -> list[RawCut]:
    """List the cuts that any replay or these meters have noted, and those that the meters have yet to meet."""
    cuts = _noted_cuts(history, reached)
    present = cluster.describe_all({found.topic for found in reached.values()})
    lasts = {
        (info.id, topic): last
        for topic, info in present.items()
        if info.id in reached and (last := reached[info.id].furthest.last)
    }
    lost = prober.lost({(topic, 0): last for (_, topic), last in lasts.items()})
    for (key, topic), last in lasts.items():
        if (topic, 0) in lost:
            cuts.append(RawCut(topic, key, Cut(first_lost_offset(cluster, prober, topic, last), last)))
    firsts = {found.key: found for found in reversed(cuts)}
    return sorted(firsts.values(), key=lambda found: (found.topic, found.cut.last.written))


def _noted_cuts(history: History, reached: Mapping[str, TopicProgress]) -> list[RawCut]:
    losses = (loss for replay in history.replays.values() for loss in replay.losses)
    cuts = [RawCut(loss.topic, loss.topic_id, loss.cut) for loss in losses if loss.cut]
    return cuts + [RawCut(found.topic, key, cut) for key, found in reached.items() for cut in found.furthest.cuts]


def doubts_in(history: History) -> list[Doubt]:
    """List the raw topics whose records a promoted replay may have left short. No later replay can tell."""
    return [
        Doubt(topic, replay.number)
        for replay in history.replays.values()
        if replay.in_doubt and replay.phase is Phase.PROMOTED
        for topic in sorted({loss.topic for loss in replay.losses})
    ]


def unmetered_in(reached: Mapping[str, TopicProgress], extents: Mapping[str, RawExtent]) -> list[tuple[str, int, int]]:
    """List the raw offsets that the meters never got, each as its topic, the first and the last."""
    return [
        (extents[key].topic, first, last)
        for key in reached.keys() & extents.keys()
        for first, last in reached[key].gaps
        if first or last >= extents[key].start  # otherwise the generation began after they had expired
    ]


def topics_with_open_losses(cluster: Cluster, history: History, reached: Mapping[str, TopicProgress]) -> list[str]:
    """List the raw topics with a loss that the meters or a replay have noted. It reads no raw message."""
    noted: list[RawCut | Doubt] = [*_noted_cuts(history, reached), *doubts_in(history)]
    accepted = Acceptances(cluster).read() if noted else {}
    topics = {each.topic for each in noted if each.key not in accepted}
    if any(found.gaps for found in reached.values()):
        topics |= {topic for topic, _, _ in unmetered_in(reached, raw_extents(cluster))}
    return sorted(topics)


class Acceptances:
    """Follows the accepted losses."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._latest = cluster, Latest(cluster.topics.generations, (_ACCEPTED,))

    def read(self) -> dict[bytes, Acceptance]:
        stored = self._latest.read(self._cluster)
        return {key: msgspec.json.decode(value, type=Acceptance) for key, value in stored.items()}


def accept(cluster: Cluster, key: bytes, reason: str) -> None:
    writer = AckedWriter(cluster)
    acceptance = Acceptance(1, datetime.now(UTC).replace(microsecond=0), reason)
    writer.write(cluster.topics.generations, msgspec.json.encode(acceptance), key)
    writer.flush()
