"""Read the latest heartbeat of each of a site's sources."""

import contextlib
from typing import NamedTuple

import msgspec

from coretally._kafka.cluster import Cluster
from coretally._kafka.reading import read_last
from coretally.schemas._heartbeat import Heartbeat

_MOST = 2000  # Kafka compacts the topic hourly, so only a site that floods it has more


class Heard(NamedTuple):
    heartbeat: Heartbeat
    time: int  # by the broker's clock


def heartbeats_of(cluster: Cluster, site: str) -> dict[str, Heard]:
    """By source. A site can write anything here, and what is not a heartbeat is passed over."""
    topic, latest = cluster.topics.heartbeats(site), {}
    for message in read_last(cluster, topic, cluster.end_offsets(topic, [0]), _MOST) if cluster.describe(topic) else ():
        with contextlib.suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            heartbeat = msgspec.json.decode(message.value() or b"", type=Heartbeat)
            latest[(message.key() or b"").decode()] = Heard(heartbeat, message.timestamp()[1] // 1000)
    return latest
