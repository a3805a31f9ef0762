"""Set up the central topics, and learn which generation is live and what it was made with."""

import re
from dataclasses import dataclass

import msgspec

from coretally._errors import SetupError
from coretally._kafka import topics
from coretally._kafka.cluster import Cluster, TopicInfo
from coretally._kafka.reading import read_compacted
from coretally._kafka.writing import AckedWriter
from coretally.schemas._accounts import Counts, Progress
from coretally.schemas._avro import FINGERPRINT
from coretally.schemas._columns import SCHEMA_TEXT

_LIVE = b"live"


class RulesInForce(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A release that knows no rules refuses `digest`, rather than meter without them."""

    version: int = 1
    digest: str = ""


class Generation(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Stored in Kafka, so that every worker meters alike whatever its own settings say."""

    format: int
    number: int
    partitions: int
    rules: RulesInForce


@dataclass(frozen=True, slots=True)
class Ledger:
    generation: Generation
    usage: TopicInfo
    observations: str
    changelog: str
    counts: str
    group: str  # of the meters


def live_generation(cluster: Cluster) -> Generation | None:
    stored = read_compacted(cluster, cluster.topics.generations)
    if _LIVE not in stored:
        return None
    try:
        generation = msgspec.json.decode(stored[b"generation/" + stored[_LIVE]], type=Generation)
        if generation.format != 1:
            raise ValueError(f"format {generation.format}")
    except (KeyError, ValueError, msgspec.DecodeError) as error:
        raise SetupError(
            f"cannot read the live generation in {cluster.topics.generations} ({error}); if a later release "
            "wrote it, upgrade coretally"
        ) from error
    return generation


def store_generation(cluster: Cluster, writer: AckedWriter, generation: Generation) -> None:
    writer.write(cluster.topics.generations, msgspec.json.encode(generation), b"generation/%d" % generation.number)


def open_ledger(cluster: Cluster) -> Ledger:
    """Create whatever central topic is missing. Safe to call from many stages at once."""
    names, settings = cluster.topics, cluster.settings
    if (generation := live_generation(cluster)) is None:
        partitions = cluster.ensure_topic(names.usage, settings.partitions, topics.FOREVER).partitions
        generation = Generation(format=1, number=1, partitions=partitions, rules=RulesInForce())
        cluster.ensure_topic(names.generations, 1, topics.COMPACTED)
        publish_schema(cluster)
        writer = AckedWriter(cluster)
        store_generation(cluster, writer, generation)
        writer.write(names.generations, b"1", _LIVE)
        writer.flush()
    require_same_partitions(cluster, generation)
    shapes = names.central(generation.number, generation.partitions)
    existing = cluster.describe_all(shapes)
    found = {topic: _shaped(cluster, topic, shape, existing.get(topic)) for topic, shape in shapes.items()}
    internal = (names.of_generation(generation.number, n) for n in ("observations", "changelog", "counts", "meter"))
    return Ledger(generation, found[names.usage], *internal)


def open_sink_topic(cluster: Cluster, ledger: Ledger, sink: str) -> None:
    if own := cluster.topics.of_sinks(ledger.generation.partitions).get(sink):
        _shaped(cluster, *own, None)


def require_same_partitions(cluster: Cluster, generation: Generation) -> None:
    settings = cluster.settings
    if "partitions" in settings.model_fields_set and settings.partitions != generation.partitions:
        raise SetupError(
            f"kafka.partitions is {settings.partitions} but the ledger was made with {generation.partitions}. It "
            "cannot change, because that would part records from their state; set it back"
        )


def _shaped(cluster: Cluster, topic: str, shape: topics.Shape, info: TopicInfo | None) -> TopicInfo:
    info = info or cluster.ensure_topic(topic, *shape)
    if info.partitions != shape.partitions:
        raise SetupError(
            f"{topic} has {info.partitions} partitions but the ledger was made with {shape.partitions}; "
            "going on would part records from their state and bill them again"
        )
    return info


def publish_schema(cluster: Cluster) -> None:
    """Before a record is written with it."""
    cluster.ensure_topic(cluster.topics.schemas, 1, topics.COMPACTED)
    if FINGERPRINT not in published_schemas(cluster):
        writer = AckedWriter(cluster)
        writer.write(cluster.topics.schemas, SCHEMA_TEXT.encode(), FINGERPRINT.encode())
        writer.flush()


def published_schemas(cluster: Cluster) -> dict[str, str]:
    """Every writer schema of `usage`, by fingerprint."""
    return {key.decode(): text.decode() for key, text in read_compacted(cluster, cluster.topics.schemas).items()}


@dataclass(frozen=True, slots=True)
class SourceAccount:
    topic: str
    counts: Counts
    waiting: int  # raw messages that some meter partition has yet to apply
    last_complete_poll: int | None  # that every partition has applied


def source_accounts(cluster: Cluster) -> list[SourceAccount]:
    """What has become of each raw topic's rows so far."""
    generation = live_generation(cluster)
    progress: dict[str, list[Progress]] = {}
    if generation:
        for value in read_compacted(cluster, cluster.topics.of_generation(generation.number, "counts")).values():
            entry = msgspec.json.decode(value, type=Progress)
            progress.setdefault(entry.topic_id, []).append(entry)
    accounts = []
    for topic in cluster.topic_names():
        if re.match(cluster.topics.raw_pattern, topic) and (info := cluster.describe(topic)):
            parts = progress.get(info.id, [])
            whole = generation is not None and len(parts) == generation.partitions
            applied = min(part.high_water[0] for part in parts) + 1 if whole else 0
            waiting = cluster.end_offsets(topic, [0])[0] - applied
            polled = min(part.last_complete_poll or 0 for part in parts) if whole else 0
            accounts.append(SourceAccount(topic, Counts.total(part.counts for part in parts), waiting, polled or None))
    return accounts
