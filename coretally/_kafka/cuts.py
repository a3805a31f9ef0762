"""Raw messages that Kafka has lost from the end of a topic, and which of those losses an operator has accepted."""

from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Literal, NamedTuple

import msgspec

from coretally._kafka.accounts import TopicProgress
from coretally._kafka.bookmarks import Prober, first_lost_offset
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import History
from coretally._kafka.reading import Latest
from coretally._kafka.writing import AckedWriter
from coretally._schemas.control.accounts import Cut

_ACCEPTED = b"accepted/"


class RawCut(NamedTuple):
    topic: str
    topic_id: str
    cut: Cut

    @property
    def key(self) -> bytes:
        """What identifies it. Where it began is only an estimate until the meters have seen what follows."""
        return _ACCEPTED + f"{self.topic_id}/{self.cut.last.offset}/{self.cut.last.written}".encode()


class Acceptance(msgspec.Struct, frozen=True):
    """An operator's word that a loss has been dealt with. It is kept on `generations`."""

    format: Literal[1]
    time: datetime
    reason: str


def raw_cuts(cluster: Cluster, prober: Prober, history: History, reached: Mapping[str, TopicProgress]) -> list[RawCut]:
    """List the cuts that any replay or these meters have noted, and those that the meters have yet to meet."""
    cuts = [
        RawCut(loss.topic, loss.topic_id, loss.cut)
        for replay in history.replays.values()
        for loss in replay.losses
        if loss.cut
    ]
    cuts += [RawCut(found.topic, key, cut) for key, found in reached.items() for cut in found.furthest.cuts]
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


class Acceptances:
    """Follows the accepted losses."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._latest = cluster, Latest(cluster.topics.generations, (_ACCEPTED,))

    def read(self) -> dict[bytes, Acceptance]:
        stored = self._latest.read(self._cluster)
        return {key: msgspec.json.decode(value, type=Acceptance) for key, value in stored.items()}


def key_of_doubt(generation: int, topic: str) -> bytes:
    """Return what identifies the doubt that a replay has left about a raw topic's records."""
    return _ACCEPTED + f"g{generation}/{topic}".encode()


def accept(cluster: Cluster, key: bytes, reason: str) -> None:
    writer = AckedWriter(cluster)
    acceptance = Acceptance(1, datetime.now(UTC).replace(microsecond=0), reason)
    writer.write(cluster.topics.generations, msgspec.json.encode(acceptance), key)
    writer.flush()
