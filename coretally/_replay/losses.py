"""Raw data that Kafka no longer has, and how a replay leaves alone what was billed from it.

A version is *tainted* if it may rest on such data. The replay cannot make it again, so it must neither retract it
nor bill its time a second time.
"""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

from confluent_kafka import OFFSET_BEGINNING
from msgspec.structs import replace

from coretally._audit.scratch.database import Scratch
from coretally._kafka.accounts import ProgressTracker
from coretally._kafka.bookmarks import Prober
from coretally._kafka.cluster import Cluster
from coretally._kafka.cuts import RawCut, raw_cuts
from coretally._kafka.generations import History
from coretally._kafka.positions import lost_since
from coretally._kafka.raw import RawExtent, raw_extents
from coretally._kafka.reading import position_of, read_range
from coretally._replay.polls import polls_in
from coretally._runtime.errors import SetupError
from coretally._schemas.control.replay import Exclusion, Loss, Replay
from coretally._schemas.record import ATTEMPT
from coretally._streams.meters.slots.accounting import SampledSlots
from coretally._streams.meters.slots.pool import OLD_PROBE_PREFIX, OPEN_PREFIX, pool_key
from coretally._streams.registry import ACCOUNTING

NEVER = 1 << 62
# The key of a record's run or task in the meters' table. A pilot's slices are each judged alone.
TABLE_KEY = f"""CASE kind WHEN 'task' THEN concat_ws(':', reporter, split_part(record_id, ':', 2), source, job_id)
    ELSE split_part(record_id, '{ATTEMPT}', 1) END"""
WITH_RAW = "LEFT JOIN raw ON origin.topic_id = raw_id LEFT JOIN lossy ON origin.topic = lossy_topic"
FROM_LOST_OFFSETS = """(
    raw_id IS NULL OR origin.first_offset < raw_start
    OR list_bool_or(list_transform(cuts, lambda cut: origin.first_offset <= cut[2] AND cut[1] <= origin.last_offset))
)"""
TAINTED = f"coalesce({FROM_LOST_OFFSETS} OR (kind = 'pilot' AND epoch(start_time) < whole_from), false)"


def find_losses(cluster: Cluster, history: History, extents: Mapping[str, RawExtent]) -> tuple[Loss, ...]:
    """Find the raw topics that have lost their start or their end, or have been deleted since they were read."""
    by_name = {raw.topic: raw for raw in extents.values()}
    read = {loss.topic_id: loss.topic for replay in history.replays.values() for loss in replay.losses}
    read |= {topic_id: found.topic for topic_id, found in ProgressTracker(cluster, history.live).reached().items()}
    return (
        *(Loss(raw.topic, key, raw.start, _first_poll(cluster, raw)) for key, raw in extents.items() if raw.start),
        *(
            Loss(topic, key, None, _first_poll(cluster, by_name[topic]) if topic in by_name else None)
            for key, topic in read.items()
            if key not in extents
        ),
        *(
            Loss(topic, key, extents[key].start, cut.last.written // 1000 + 1, cut)
            for topic, key, cut in _cuts(cluster, history, ProgressTracker(cluster, history.live))
            if key in extents
        ),
    )


def _cuts(cluster: Cluster, history: History, tracker: ProgressTracker) -> list[RawCut]:
    with Prober(cluster) as prober:
        return raw_cuts(cluster, prober, history, tracker.reached())


def require_no_new_loss(
    cluster: Cluster, history: History, replay: Replay, trackers: Sequence[ProgressTracker] = ()
) -> None:
    """Raise if a raw topic has been deleted or cut since the replay began, or `usage` since it was seeded.

    `trackers`, of the live generation and the replay, spare it from reading their counts from the start.
    """
    known = raw_extents(cluster).keys() | {loss.topic_id for loss in replay.losses if loss.before is None}
    trackers = trackers or [ProgressTracker(cluster, history.generations[n]) for n in (replay.base, replay.number)]
    metered = trackers[0].reached()
    advice = "so the replay may lack some of its usage. Run `coretally replay discard`, and replay again"
    if gone := sorted(found.topic for key, found in metered.items() if key not in known):
        raise SetupError(f"{', '.join(gone)} has been deleted since the replay began, {advice}")
    planned = {(loss.topic_id, loss.cut.last) for loss in replay.losses if loss.cut}
    deleted = {loss.topic_id for loss in replay.losses if loss.before is None}
    for tracker in trackers:
        for topic, key, cut in _cuts(cluster, history, tracker):
            if (key, cut.last) not in planned and key not in deleted:
                raise SetupError(f"Kafka has lost the end of {topic} since the replay began, {advice}")
    if not are_seeds_sound(cluster, replay):
        raise SetupError(f"Kafka has lost the end of {cluster.topics.usage} since the replay began, {advice}")


def are_seeds_sound(cluster: Cluster, replay: Replay) -> bool:
    """Whether `usage` still has all that an open replay's seeds take for billed."""
    with Prober(cluster) as prober:
        return not lost_since(cluster, prober, replay)


def outside_cuts(exclusions: Iterable[Exclusion], cuts: Iterable[Loss]) -> tuple[Exclusion, ...]:
    """Shorten exclusions that were made before these cuts, because the offsets after a cut name other messages."""
    kept = list(exclusions)
    for loss in cuts:
        if loss.cut:
            end = loss.cut.first - 1
            kept = [replace(old, last=min(old.last, end)) if old.topic_id == loss.topic_id else old for old in kept]
    return tuple(exclusion for exclusion in kept if exclusion.first <= exclusion.last)


def _first_poll(cluster: Cluster, raw: RawExtent) -> int | None:
    with contextlib.closing(polls_in(cluster, raw.topic, raw.start, raw.end)) as polls:  # type: ignore[type-var]
        return next((int(poll.polled.timestamp()) for poll in polls if poll.polled), None)


def described(cluster: Cluster, loss: Loss) -> str:
    name = cluster.topics.source_name(loss.topic)
    if loss.cut:
        offsets = f"raw offsets {loss.cut.first:,} to {loss.cut.last.offset:,}"
        return f"{name}: Kafka lost {offsets}, and uses them again. Records from those offsets stay as they are"
    what = "a raw topic has been deleted" if loss.before is None else f"raw offsets 0 to {loss.before - 1:,} are gone"
    return f"{name}: {what}. Records that rest on that data stay as they are"


def put_raw(scratch: Scratch, losses: Sequence[Loss], compared: Mapping[str, int]) -> None:
    """Make the tables of WITH_RAW. `compared` has each raw topic that exists, and the first offset to leave out."""
    starts = {loss.topic_id: loss.before for loss in losses}
    rows = [(key, starts.get(key) or 0, end, _cut_ranges(losses, key)) for key, end in compared.items()]
    scratch.put("raw", "raw_id VARCHAR, raw_start BIGINT, raw_end BIGINT, cuts BIGINT[][]", rows)
    scratch.put("lossy", "lossy_topic VARCHAR, whole_from BIGINT", list(whole_from(losses).items()))


def _cut_ranges(losses: Sequence[Loss], topic_id: str) -> list[list[int]]:
    return [[loss.cut.first, loss.cut.last.offset] for loss in losses if loss.cut and loss.topic_id == topic_id]


def whole_from(losses: Sequence[Loss]) -> dict[str, int]:
    """Return, for each topic with a loss, the time from which its data is whole, or NEVER."""
    times = sorted((NEVER if loss.until is None else loss.until, loss.topic) for loss in losses)
    return {topic: time for time, topic in times}


def pool_keys(cluster: Cluster, topic: str) -> list[bytes]:
    """The keys that a raw topic's pool may have: one for each kind of pool, because lost data cannot say its kind."""
    site, source = cluster.topics.site_and_source(topic)
    kinds = (kind for kind, accounting in ACCOUNTING.items() if isinstance(accounting, SampledSlots))
    return [pool_key(site, kind, source).encode() for kind in kinds]


def open_pilots(cluster: Cluster, generation: int, losses: Sequence[Loss]) -> dict[bytes, tuple[int, bytes]]:
    return OpenPilots(cluster, generation, losses).read()


class OpenPilots:
    """Follows a generation's entries for pools that have lost data: open pilots, and when the old probe last ran."""

    def __init__(self, cluster: Cluster, generation: int, losses: Sequence[Loss]) -> None:
        self._cluster, self._topic = cluster, cluster.topics.of_generation(generation, "changelog")
        pools = {key for loss in losses for key in pool_keys(cluster, loss.topic)}
        self._prefixes = tuple(prefix + pool for prefix in (OPEN_PREFIX, OLD_PROBE_PREFIX) for pool in pools)
        self._positions: dict[int, int] = {}
        self._found: dict[bytes, tuple[int, bytes]] = {}

    def read(self) -> dict[bytes, tuple[int, bytes]]:
        """Read what is new, and return each key's partition and value."""
        if self._prefixes and (info := self._cluster.describe(self._topic)):
            ends = self._cluster.end_offsets(self._topic, range(info.partitions))
            starts = dict.fromkeys(ends, OFFSET_BEGINNING) | self._positions
            for messages in read_range(self._cluster, self._topic, starts, ends):
                for message in messages:
                    if (key := message.key() or b"").startswith(self._prefixes):
                        if (value := message.value()) is not None:
                            self._found[key] = position_of(message)[1], value
                        else:
                            self._found.pop(key, None)
            self._positions = ends
        return self._found
