"""Raw data that Kafka no longer has, and how a replay leaves alone what was billed from it.

A version is *tainted* if it may rest on such data. The replay cannot make it again, so it must neither retract it
nor bill its time a second time.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from coretally._kafka.accounts import RawExtent, Tracker
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import Generation, History
from coretally._kafka.reading import position_of, read_all
from coretally._replay.control import Outgoing
from coretally._replay.polls import polls_in, source_name
from coretally._scratch.database import Scratch
from coretally._scratch.records import PILOT_KEY, RANK, follow_records, json_sql, record_of
from coretally.schemas._replay import Loss
from coretally.streams._pilots.meter import OLD_PROBE_PREFIX, OPEN, OPEN_PREFIX, STUB, pool_key
from coretally.streams._pilots.succession import pilot_key, stub_after
from coretally.streams._routing import partition_of_slot

NEVER = 1 << 62
WITH_RAW = "LEFT JOIN raw ON origin.topic_id = raw_id LEFT JOIN lossy ON origin.topic = lossy_topic"
TAINTED = """coalesce(
    raw_id IS NULL OR origin.first_offset < raw_start OR (kind = 'pilot' AND epoch(start_time) < whole_from), false
)"""


def find_losses(cluster: Cluster, history: History, extents: Mapping[str, RawExtent]) -> tuple[Loss, ...]:
    by_name = {raw.topic: raw for raw in extents.values()}
    read = {loss.topic_id: loss.topic for replay in history.replays.values() for loss in replay.losses}
    read |= {topic_id: found.topic for topic_id, found in Tracker(cluster, history.live).reached().items()}
    return (
        *(Loss(raw.topic, key, raw.start, _first_poll(cluster, raw)) for key, raw in extents.items() if raw.start),
        *(
            Loss(topic, key, None, _first_poll(cluster, by_name[topic]) if topic in by_name else None)
            for key, topic in read.items()
            if key not in extents
        ),
    )


def _first_poll(cluster: Cluster, raw: RawExtent) -> int | None:
    with contextlib.closing(polls_in(cluster, raw.topic, raw.start, raw.end)) as polls:  # type: ignore[type-var]
        return next((int(poll.polled.timestamp()) for poll in polls if poll.polled), None)


def described(cluster: Cluster, loss: Loss) -> str:
    name = source_name(cluster, loss.topic)
    what = "a raw topic has been deleted" if loss.before is None else f"raw offsets 0 to {loss.before - 1:,} are gone"
    return f"{name}: {what}. Records that rest on that data stay as they are"


def put_raw(scratch: Scratch, losses: Sequence[Loss], compared: Mapping[str, int]) -> None:
    """The tables of WITH_RAW. `compared` has each raw topic that exists, and the first offset to leave out."""
    starts = {loss.topic_id: loss.before for loss in losses}
    rows = [(key, starts.get(key) or 0, end) for key, end in compared.items()]
    scratch.put("raw", "raw_id VARCHAR, raw_start BIGINT, raw_end BIGINT", rows)
    scratch.put("lossy", "lossy_topic VARCHAR, whole_from BIGINT", list(_whole_from(losses).items()))


def _whole_from(losses: Sequence[Loss]) -> dict[str, int]:
    return {loss.topic: NEVER if loss.until is None else loss.until for loss in losses}


def seeds(
    cluster: Cluster, scratch: Scratch, live: Generation, number: int, losses: Sequence[Loss], ids: Sequence[str]
) -> Iterator[list[Outgoing]]:
    """The first entries of a replay's table: each tainted pilot, as far as the live generation has taken it.

    The table is read before `usage`, so that a slice that ends meanwhile is in one of the two.
    """
    changelog = cluster.topics.of_generation(number, "changelog")
    copied = _tainted_state(cluster, live, losses)
    entries = [Outgoing(changelog, value, key, partition) for key, (partition, value) in copied.items()]
    yield from (entries[start : start + 5000] for start in range(0, len(entries), 5000))
    follow_records(scratch, cluster, cluster.topics.usage, "live")
    put_raw(scratch, losses, dict.fromkeys(ids, NEVER))
    last_slices = f"""
        WITH heads AS (
            SELECT record_id, arg_max(place, {RANK}) AS place, arg_max(end_time, {RANK}) AS ended
            FROM live {WITH_RAW} WHERE kind = 'pilot'
            GROUP BY 1 HAVING bool_or({TAINTED}) AND arg_max(change, {RANK}) != 'retracted'
        )
        SELECT {json_sql("live")} FROM live
        WHERE place IN (SELECT arg_max(place, ended) FROM heads GROUP BY {PILOT_KEY})
    """
    for rows in scratch.batches(last_slices):
        yield [
            Outgoing(
                changelog,
                STUB.pack(stub_after(record)),
                pilot_key(record).encode(),
                partition_of_slot(pool_key(record.reporter, record.source), record.job_id, live.partitions),
            )
            for record in (record_of(text) for (text,) in rows)
            if OPEN_PREFIX + pilot_key(record).encode() not in copied
        ]


def _tainted_state(cluster: Cluster, live: Generation, losses: Sequence[Loss]) -> dict[bytes, tuple[int, bytes]]:
    """Open pilots whose unbilled time is tainted, and when each pool's old probe last ran. With their partitions."""
    whole_from, starts = _whole_from(losses), {loss.topic: loss.before for loss in losses if loss.before}
    topics = {pool_key(*cluster.topics.site_and_source(topic)).encode(): topic for topic in whole_from}
    prefixes = tuple(prefix + pool for prefix in (OPEN_PREFIX, OLD_PROBE_PREFIX) for pool in topics)

    def is_tainted(key: bytes, value: bytes) -> bool:
        if key.startswith(OLD_PROBE_PREFIX):
            return True
        pilot, topic = OPEN.unpack(value), next(t for pool, t in topics.items() if key.startswith(OPEN_PREFIX + pool))
        return pilot.start < whole_from[topic] or pilot.first_offset < starts.get(topic, 0)

    found = {}
    for messages in read_all(cluster, cluster.topics.of_generation(live.number, "changelog"), settled=False):
        for message in messages:
            if (key := message.key() or b"").startswith(prefixes):
                if (value := message.value()) is not None and is_tainted(key, value):
                    found[key] = position_of(message)[1], value
                else:
                    found.pop(key, None)
    return found
