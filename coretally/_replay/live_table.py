"""A copy of the live table's runs and tasks of the sources that have lost raw data, and whether it can be trusted."""

from collections.abc import Sequence

from confluent_kafka import Message

from coretally._audit.scratch.database import Scratch
from coretally._kafka.bookmarks import Prober
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import History
from coretally._kafka.positions import losses_of, lost_since
from coretally._kafka.reading import position_of
from coretally._schemas.control.bookmarks import POSITION, POSITION_KEY
from coretally._schemas.control.replay import Loss
from coretally._schemas.record import ATTEMPT
from coretally._streams.meters.tasks.driver import DUE_PREFIX
from coretally._streams.registry import ACCOUNTING
from coretally._streams.worker.archive.blocks import BLOCK, GONE

_COLUMNS = "key BLOB, value BLOB, number BIGINT, position BIGINT"
_OF_TASKS = ", ".join(f"'{kind}'" for kind, accounting in ACCOUNTING.items() if accounting.record_kind == "task")
# Each entry's `value`, `key` and partition's `number`. Its `name` is the TABLE_KEY of its records.
ENTRIES = f"""(
    WITH in_table AS (
        FROM state WHERE value IS NOT NULL AND place IN (SELECT arg_max(place, position) FROM state GROUP BY key)
    )
    SELECT value, key, number, split_part(decode(key), ':', 2) IN ({_OF_TASKS}) AS is_task,
        split_part(regexp_replace(decode(key), '^{DUE_PREFIX.decode()}', ''), '{ATTEMPT}', 1) AS name
    FROM (
        FROM in_table
        UNION ALL
        FROM archived ANTI JOIN in_table USING (key)
        WHERE place IN (SELECT arg_max(place, position) FROM archived GROUP BY key)
    ) WHERE value != unhex('{GONE.hex()}')
)"""


class LiveTable:
    """Copies the entries into the scratch database, where ENTRIES selects them."""

    def __init__(self, cluster: Cluster, scratch: Scratch, history: History, losses: Sequence[Loss]) -> None:
        self._cluster, self._history, live = cluster, history, history.live
        changelog, archive, self._observations, group = (
            cluster.topics.of_generation(live.number, name)
            for name in ("changelog", "archive", "observations", "meter")
        )
        # Asked first, so that the table is never behind these unless it has lost its end.
        self._committed = cluster.group_offsets(group, self._observations, range(live.partitions))
        sources = {cluster.topics.site_and_source(loss.topic) for loss in losses}
        prefixes = tuple(
            prefix
            for accounting in ACCOUNTING.values()
            for source in sources
            for prefix in accounting.seeded_prefixes(*source)
        )
        positions: dict[int, bytes | None] = {}

        def take(messages: list[Message], _: str) -> None:
            positions.update((position_of(m)[1], m.value()) for m in messages if m.key() == POSITION_KEY)
            wanted = (m for m in messages if (m.key() or b"").startswith(prefixes))
            scratch.add_rows("state", [(m.key(), m.value(), *position_of(m)[1:]) for m in wanted])

        def take_blocks(messages: list[Message], _: str) -> None:
            for message in messages:
                entries, place = BLOCK.unpack(message.value() or b"").items(), position_of(message)[1:]
                scratch.add_rows("archived", [(k, value, *place) for k, value in entries if k.startswith(prefixes)])

        # The archive comes second, so that an entry which moves there meanwhile is in one of the two.
        scratch.follow(cluster, changelog, "state", _COLUMNS, take)
        if cluster.describe(archive):
            scratch.follow(cluster, archive, "archived", _COLUMNS, take_blocks)
        else:
            scratch.run("CREATE OR REPLACE TABLE archived AS FROM state LIMIT 0")
        self._positions = {number: POSITION.unpack(value) for number, value in positions.items() if value}

    def may_disagree_with_usage(self) -> bool:
        """Whether Kafka has lost any of `usage`, of the table or of its archive."""
        cluster, positions = self._cluster, self._positions
        if any(read > (positions[n].next_offset if n in positions else 0) for n, read in self._committed.items()):
            return True
        with Prober(cluster) as prober:
            return bool(lost_since(cluster, prober, self._history.live_replay)) or any(
                topic != self._observations
                for number, position in positions.items()
                for topic, _ in losses_of(cluster, prober, position, (self._observations, number), cluster.topics.usage)
            )
