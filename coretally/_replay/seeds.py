"""The first entries of a replay's table: what the live one knows of each tainted pilot, run and task.

The replay then takes their remaining raw rows for repeats, and goes on where the live generation was.
"""

from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from coretally._audit.scratch.database import Scratch
from coretally._audit.scratch.records import follow_records
from coretally._kafka.generations import History
from coretally._kafka.positions import last_of_usage
from coretally._replay.control import Control, Outgoing
from coretally._replay.live_table import ENTRIES, LiveTable
from coretally._replay.losses import NEVER, TABLE_KEY, TAINTED, WITH_RAW, put_raw
from coretally._replay.pilot_seeds import AT_ONCE, Entry, PilotSeeds
from coretally._replay.restoring import Restorer
from coretally._schemas.control.replay import Replay


def seed(control: Control, scratch: Scratch, history: History, replay: Replay, raw_ids: Sequence[str]) -> Replay:
    """Write the seeds to the replay's changelog. Returns the replay with what they rest on.

    The live table is read before `usage`, so that what is billed meanwhile is in one of the two.
    """
    cluster, live = control.cluster, history.live
    pilots = PilotSeeds(cluster, scratch, live, replay.losses)
    table = LiveTable(cluster, scratch, history, replay.losses)
    follow_records(scratch, cluster, cluster.topics.usage, "live")
    replay = replace(replay, published=last_of_usage(cluster))
    put_raw(scratch, replay.losses, dict.fromkeys(raw_ids, NEVER))
    scratch.run(f"""
        CREATE OR REPLACE TABLE billed AS
        SELECT {TABLE_KEY} AS name, bool_or({TAINTED}) AS tainted FROM live {WITH_RAW} WHERE kind != 'pilot' GROUP BY 1;
        CREATE OR REPLACE TABLE afresh (name VARCHAR, place BIGINT)
    """)
    if table.may_disagree_with_usage():
        replay = replace(replay, in_doubt=True)
        pilots.follow_usage()
        for records in Restorer(cluster, scratch, live, replay):
            control.commit(records)
    changelog = cluster.topics.of_generation(replay.number, "changelog")
    for batches in (pilots, _runs_and_tasks(scratch)):
        for entries in batches:
            control.commit([Outgoing(changelog, *entry) for entry in entries])
    return replay


def _runs_and_tasks(scratch: Scratch) -> Iterator[list[Entry]]:
    """Seed the tainted runs and tasks.

    A task that has no record yet is seeded too, since its ids come from its first view, which may be lost.
    """
    query = f"""
        SELECT value, key, number FROM {ENTRIES} LEFT JOIN billed USING (name) ANTI JOIN afresh USING (name)
        WHERE coalesce(tainted, is_task)
    """
    return scratch.batches(query, AT_ONCE)
