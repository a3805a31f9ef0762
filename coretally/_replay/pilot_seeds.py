"""The seeds of tainted pilots: the live entry of one that is open, and a stub after the last slice of any other."""

from collections.abc import Iterator, Mapping, Sequence

from coretally._audit.scratch.database import Scratch
from coretally._audit.scratch.records import PILOT_KEY, RANK, json_sql, record_of
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import Generation
from coretally._replay.losses import FROM_LOST_OFFSETS, NEVER, TAINTED, WITH_RAW, open_pilots, pool_keys, whole_from
from coretally._schemas.control.replay import Loss
from coretally._schemas.record import UsageRecord
from coretally._streams.base import kind_of
from coretally._streams.intake.routing import partition_of_slot
from coretally._streams.meters.slots.pool import OLD_PROBE_PREFIX, OPEN, OPEN_PREFIX, STUB, pool_key
from coretally._streams.meters.slots.resume import MOVED_START, pilot_key, stub_after

Entry = tuple[bytes, bytes, int]  # a value, its key and their partition
AT_ONCE = 5000


class PilotSeeds:
    """Reads the live table's open pilots when it is made. The rest comes from the scratch table `live`."""

    def __init__(self, cluster: Cluster, scratch: Scratch, live: Generation, losses: Sequence[Loss]) -> None:
        self._scratch, self._partitions, self._losses = scratch, live.partitions, losses
        self._topics = {key: loss.topic for loss in losses for key in pool_keys(cluster, loss.topic)}
        self._copied = self._tainted(open_pilots(cluster, live.number, losses))
        scratch.put("gaps", "key VARCHAR, resume_at BIGINT", [])

    def follow_usage(self) -> None:
        """Go by `usage` where the table disagrees with it, because one of the two has lost its end.

        A pilot is billed again from the first gap in its slices whose polls have not expired, and that no slice from
        lost polls follows: the replay could not give that slice again. An open pilot's entry is dropped if it follows
        such a gap, or if `usage` has billed its time.
        """
        scratch = self._scratch
        self._put_open()
        kept_from = whole_from([loss for loss in self._losses if not loss.cut])
        polled = [(topic, kept_from.get(topic, 0)) for topic in set(self._topics.values())]
        scratch.put("polled", "topic VARCHAR, kept_from BIGINT", polled)
        scratch.run(f"""
            CREATE OR REPLACE TABLE slices AS
            SELECT {PILOT_KEY} AS key, origin.topic AS topic, epoch(start_time) AS began, epoch(end_time) AS ended,
                list_has_any([pair.key FOR pair IN attributes], {list(MOVED_START)}) AS moved,
                CASE WHEN {FROM_LOST_OFFSETS} THEN ended END AS lost_until
            FROM live {WITH_RAW} WHERE change != 'retracted'
                AND place IN (SELECT arg_max(place, {RANK}) FROM live WHERE kind = 'pilot' GROUP BY record_id);

            INSERT INTO gaps SELECT key, min(reached) FROM (
                SELECT *, coalesce(
                    lag(ended) OVER (PARTITION BY key ORDER BY began, ended),
                    CASE WHEN NOT moved THEN try_cast(string_split(key, ':')[-1] AS BIGINT) END
                ) AS reached, max(lost_until) OVER (PARTITION BY key) AS stands_until
                FROM (FROM slices UNION ALL BY NAME SELECT *, began AS ended FROM open)
            ) JOIN polled USING (topic)
            WHERE greatest(kept_from, stands_until) <= reached AND reached < began GROUP BY 1
        """)
        for (key,) in scratch.run("""
            SELECT key FROM open SEMI JOIN gaps USING (key)
            UNION SELECT key FROM open JOIN slices USING (key) WHERE ended > open.began
        """):
            del self._copied[OPEN_PREFIX + key.encode()]

    def __iter__(self) -> Iterator[list[Entry]]:
        entries = [(value, key, partition) for key, (partition, value) in self._copied.items()]
        yield from (entries[start : start + AT_ONCE] for start in range(0, len(entries), AT_ONCE))
        yield from self._stubs()

    def _topic_of(self, open_key: bytes) -> str:
        return next(topic for pool, topic in self._topics.items() if open_key.startswith(OPEN_PREFIX + pool))

    def _tainted(self, entries: Mapping[bytes, tuple[int, bytes]]) -> dict[bytes, tuple[int, bytes]]:
        """Keep the entries of the open pilots whose unbilled time is tainted."""
        times, starts = whole_from(self._losses), {loss.topic: loss.before for loss in self._losses if loss.before}

        def is_tainted(key: bytes, value: bytes) -> bool:
            if key.startswith(OLD_PROBE_PREFIX):
                return True
            pilot, topic = OPEN.unpack(value), self._topic_of(key)
            return pilot.start < times[topic] or pilot.first_offset < starts.get(topic, 0)

        return {key: entry for key, entry in entries.items() if is_tainted(key, entry[1])}

    def _put_open(self) -> None:
        pilots = {key: OPEN.unpack(value) for key, (_, value) in self._copied.items() if key.startswith(OPEN_PREFIX)}
        rows = [
            (
                key.removeprefix(OPEN_PREFIX).decode(),
                self._topic_of(key),
                pilot.start,
                bool(pilot.notes.keys() & MOVED_START),
            )
            for key, pilot in pilots.items()
        ]
        self._scratch.put("open", "key VARCHAR, topic VARCHAR, began BIGINT, moved BOOLEAN", rows)

    def _stubs(self) -> Iterator[list[Entry]]:
        """Seed each remaining pilot so that billing resumes after the last slice whose raw data is lost."""
        query = f"""
            WITH heads AS (
                SELECT record_id, arg_max(place, {RANK}) AS place, arg_max(epoch(end_time), {RANK}) AS ended
                FROM live {WITH_RAW} WHERE kind = 'pilot'
                GROUP BY 1 HAVING bool_or({TAINTED}) AND arg_max(change, {RANK}) != 'retracted'
            )
            SELECT {json_sql("live")} FROM live WHERE place IN (
                SELECT arg_max(place, ended) FROM heads LEFT JOIN gaps ON key = {PILOT_KEY}
                WHERE ended <= coalesce(resume_at, {NEVER}) GROUP BY {PILOT_KEY}
            )
        """
        for rows in self._scratch.batches(query, AT_ONCE):
            yield [
                (
                    STUB.pack(stub_after(record)),
                    pilot_key(record).encode(),
                    partition_of_slot(_pool_of(record), record.job_id, self._partitions),
                )
                for record in (record_of(text) for (text,) in rows)
                if OPEN_PREFIX + pilot_key(record).encode() not in self._copied
            ]


def _pool_of(record: UsageRecord) -> str:
    return pool_key(record.reporter, kind_of(record.record_id), record.source)
