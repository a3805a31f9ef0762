"""Which earlier records each of a replay's records takes the place of. Gratia's sink relies on this."""

from collections.abc import Iterator

from coretally._kafka.generations import Generation
from coretally._replay.control import Outgoing
from coretally._scratch.database import Scratch
from coretally._scratch.records import PILOT_KEY, TIME
from coretally.schemas._envelope import MESSAGE_LIMIT_BYTES
from coretally.streams._pilots.meter import pool_key
from coretally.streams._pilots.succession import FORMER, Former, former_key
from coretally.streams._routing import partition_of_slot

_SAME_RUN_SECONDS = 2 * 86400  # a wrong time zone gives a run another id. Job numbers take longer to come round
_COLUMNS = f"record_id, kind, reporter, source, job_id, start_time, end_time, origin, {TIME} AS time"
_SAME_NAME = "old.reporter = new.reporter AND old.source = new.source AND old.job_id = new.job_id"


def find_succession(scratch: Scratch, number: int) -> None:
    """From `changes`, the tables `former` and `superseded`.

    A former version is any that was ever current and whose time the replay does not bill under the same id. Those
    that an earlier promotion withdrew count too, because Gratia may still hold them.
    """
    scratch.run(f"""
        CREATE OR REPLACE TABLE former AS
        SELECT DISTINCT {_COLUMNS} FROM (
            SELECT * FROM live WHERE generation < {number} AND change != 'retracted'
        ) AS old
        ANTI JOIN kept USING (record_id)
        ANTI JOIN (SELECT record_id AS id, CASE kind WHEN 'pilot' THEN end_time END AS ended FROM staged) AS new
            ON old.record_id = id AND CASE kind WHEN 'pilot' THEN end_time END IS NOT DISTINCT FROM ended;

        CREATE OR REPLACE TABLE superseded AS
        WITH new AS NOT MATERIALIZED (
            SELECT {_COLUMNS}, what FROM staged JOIN changes USING (record_id)
            WHERE place = new_place AND what != 'retracted'
        ), pairs AS (
            SELECT new.record_id, old.record_id AS id FROM new JOIN former AS old ON {_SAME_NAME}
            WHERE new.kind = 'pilot' AND old.start_time < new.end_time AND new.start_time < old.end_time
            UNION
            SELECT new.record_id, old.record_id FROM new JOIN former AS old ON {_SAME_NAME}
            WHERE new.kind != 'pilot' AND what = 'created' AND abs(old.time - new.time) <= {_SAME_RUN_SECONDS}
            UNION
            SELECT new.record_id, old.record_id FROM new JOIN former AS old ON old.origin = new.origin
            WHERE new.kind = 'job' AND what = 'created'
            UNION
            SELECT record_id, unnest(supersedes) FROM live
            WHERE supersedes != [] AND place IN (SELECT old_place FROM changes WHERE what = 'corrected')
        )
        SELECT record_id, list_sort(list(id)) AS ids FROM pairs WHERE id != record_id GROUP BY 1
    """)


def former_notes(scratch: Scratch, generation: Generation, changelog: str) -> Iterator[list[Outgoing]]:
    """For time that was billed, and that the replay still holds in an open pilot: its slices will name these."""
    query = f"""
        SELECT reporter, source, job_id,
            list((record_id, epoch(start_time)::BIGINT, epoch(end_time)::BIGINT) ORDER BY end_time, record_id)
        FROM (SELECT *, {PILOT_KEY} AS key FROM former WHERE kind = 'pilot')
        LEFT JOIN (SELECT {PILOT_KEY} AS key, max(end_time) AS billed FROM staged WHERE kind = 'pilot' GROUP BY 1)
            USING (key)
        WHERE billed IS NULL OR end_time > billed GROUP BY ALL
    """
    for rows in scratch.batches(query):
        notes = []
        for reporter, source, slot, found in rows:
            pool, slices = pool_key(reporter, source), [Former(*piece) for piece in dict.fromkeys(found)]
            while len(value := FORMER.pack(slices)) > MESSAGE_LIMIT_BYTES:
                slices = slices[len(slices) // 2 :]
            partition = partition_of_slot(pool, slot, generation.partitions)
            notes.append(Outgoing(changelog, value, former_key(pool, slot), partition))
        yield notes
