"""What a replay would change. Both generations' records are copied to a scratch database and compared there."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from datetime import UTC
from typing import Any, NamedTuple

from coretally._audit.scratch.database import Scratch
from coretally._audit.scratch.records import (
    CONTENT,
    PILOT_KEY,
    RANK,
    RETRACTED,
    differences,
    follow_records,
    json_sql,
    row_of,
    value_sql,
)
from coretally._config.reports import ReportSettings
from coretally._kafka.account_trees import account_trees_of
from coretally._kafka.accounts import ProgressTracker
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import History
from coretally._kafka.raw import raw_extents
from coretally._replay.losses import NEVER, TABLE_KEY, TAINTED, WITH_RAW, open_pilots, put_raw
from coretally._replay.money import COSTS, UNCOSTED_HOURS, moves_money, price, with_money_sql
from coretally._reports import long_runs, pieces
from coretally._reports.days import FOREVER
from coretally._reports.history import History as TreeHistory
from coretally._reports.periods import PERIODS, are_whole_months
from coretally._reports.pieces import sum_of, without
from coretally._reports.sql import Statement, constant
from coretally._reports.standings import standings_of
from coretally._reports.totals import MOST_MEMBERS, UNPRICED
from coretally._schemas.billing.payers import AccountTree
from coretally._schemas.control.replay import Replay
from coretally._schemas.quantities import CORE, GPU, IN_COLUMNS, MEMBER_PREFIXES, QUANTITIES, Quantity, members_named
from coretally._streams.meters.slots.pool import OPEN, OPEN_PREFIX

CHANGES = ("created", "corrected", "retracted")
# Each side's table, its column of `changes`, its sign, and the change in which it has no record.
_SIDES = (("live", "old_place", -1, "created"), ("staged", "new_place", 1, "retracted"))
_ROWS_PER_JOIN = 100_000
_MOST_PIECES = 3_000_000  # of long runs. Each is held, to net a record's two sides in each day or month


class FieldChange(NamedTuple):
    record_id: str
    change: str
    field: str
    old: object
    new: object


class Extent(NamedTuple):
    """How far the live generation and a replay can be compared, and how far each is behind the other."""

    compared: dict[str, int]  # for each raw topic's id, the first offset that one of the two has yet to meter
    replay_behind: int  # raw messages
    live_behind: int


def total_fields(members: Sequence[Quantity] = (), settings: ReportSettings = UNPRICED) -> list[str]:
    units = [quantity.unit for quantity in QUANTITIES.values()]
    fields = [*CHANGES, "core_hours_gained", "core_hours_lost", *units, "core_hours_without_gpu_hours"]
    money = [*COSTS, *UNCOSTED_HOURS] if settings.rates else []
    return [*fields, *(member.unit for member in members), *money]


def common_extent(cluster: Cluster, history: History, replay: Replay) -> Extent:
    """Find how far both generations have metered. Ask before the records are read, so that none below it is missed."""
    live, new = (ProgressTracker(cluster, history.generations[n]).reached() for n in (replay.base, replay.number))
    compared, replay_behind, live_behind = {}, 0, 0
    for key, raw in raw_extents(cluster).items():
        first = replay.first_offset_of(key)
        of_live, of_new = (min(max(side[key].applied if key in side else 0, first), raw.end) for side in (live, new))
        compared[key] = min(of_live, of_new)
        replay_behind += max(0, of_live - of_new)
        live_behind += max(0, of_new - of_live)
    for loss in replay.losses if replay.in_doubt else ():
        if loss.cut and loss.topic_id in compared:  # a restored record may name these offsets
            compared[loss.topic_id] = max(compared[loss.topic_id], loss.cut.last.offset + 1)
    return Extent(compared, replay_behind, live_behind)


def find_changes(scratch: Scratch, number: int, unread: str = "SELECT ''") -> None:
    """Make the tables `changes` and `kept`. `unread` selects the records of raw data that only the replay has read."""
    within = "(raw_id IS NULL OR origin.last_offset < raw_end)"
    scratch.run(f"""
        CREATE OR REPLACE TABLE changes AS
        WITH old AS (
            SELECT record_id, arg_max(place, {RANK}) AS place, arg_max(digest, {RANK}) AS digest,
                bool_or({TAINTED}) AS tainted, bool_or(kind = 'pilot') AS pilot
            FROM live {WITH_RAW} WHERE generation < {number} AND {within} GROUP BY 1
        ), new AS (
            SELECT record_id, arg_max(place, revision) AS place, arg_max(digest, revision) AS digest
            FROM staged {WITH_RAW} WHERE {within} GROUP BY 1
        )
        SELECT record_id, old.place AS old_place, new.place AS new_place, tainted, pilot,
            CASE WHEN coalesce(new.digest, {RETRACTED}) = {RETRACTED} THEN 'retracted'
                 WHEN coalesce(old.digest, {RETRACTED}) = {RETRACTED} THEN 'created' ELSE 'corrected' END AS what
        FROM old FULL JOIN new USING (record_id)
        WHERE coalesce(old.digest, {RETRACTED}) != coalesce(new.digest, {RETRACTED})
    """)
    _leave_tainted_alone(scratch, unread)


def count_changes(scratch: Scratch) -> dict[str, int]:
    return dict.fromkeys(CHANGES, 0) | dict(scratch.run("SELECT what, count(*) FROM changes GROUP BY 1"))


def in_words(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {change}" for change, count in counts.items())


class Diff:
    """Compares a replay's records with the live ones, up to `compared` or else all of them.

    It leaves the tables `changes` and `kept` in the scratch database.
    """

    def __init__(
        self, scratch: Scratch, cluster: Cluster, replay: Replay, compared: Mapping[str, int] | None = None
    ) -> None:
        self._scratch, self._cluster = scratch, cluster
        follow_records(scratch, cluster, cluster.topics.usage, "live")
        follow_records(scratch, cluster, cluster.topics.outputs(replay.number).usage, "staged")
        put_raw(scratch, replay.losses, dict.fromkeys(raw_extents(cluster), NEVER) if compared is None else compared)
        put_held(scratch, open_pilots(cluster, replay.number, replay.losses))
        find_changes(scratch, replay.number)
        self.counts = count_changes(scratch)
        self.kept: int = scratch.one("SELECT count(*) FROM kept")

    def __str__(self) -> str:
        return in_words(self.counts)

    def members(self) -> list[Quantity]:
        """List the members of families that the changed records have, before or after: the most used, if very many."""
        found = self._scratch.run(f"""
            SELECT name FROM (SELECT unnest(members, recursive := true) FROM {_runs_sql()})
            GROUP BY name ORDER BY sum(amount) DESC, name LIMIT {MOST_MEMBERS}
        """)
        return members_named(name for (name,) in found)

    def totals(
        self, by: Sequence[str], members: Sequence[Quantity] = (), settings: ReportSettings = UNPRICED
    ) -> list[tuple[Any, ...]]:
        """Return a row of `by` and `total_fields` for each group. A record that moves counts in both of its groups.

        A further quantity is None where no record that changes has it, before or after. Both sides have the live
        generation's account trees and QOS factors.
        """
        keys, statement = [pieces.key_sql(name) for name in by], Statement(self._scratch.db)
        runs, trees = _runs_sql(), TreeHistory(self._trees, lambda: settings.project_rows)
        cut = _dated_sql(statement, runs, by) if set(by) & set(PERIODS) else pieces.whole_sql(runs, 0, FOREVER)
        cut = standings_of(statement, trees, runs, by, (0, FOREVER)).cut_sql(cut)
        hours = "".join(
            f", sum({pieces.amount_of(quantity)} * share * weight) / {quantity.divisor:.17e} AS {sum_of(quantity)}"
            for quantity in QUANTITIES.values()
        )
        hours += f", sum(core_seconds * share * weight) FILTER (gpu_seconds IS NULL) / 3600 AS {without(GPU)}"
        columns = [f"greatest({sum_of(CORE)}, 0)", f"greatest(-{sum_of(CORE)}, 0)", *map(sum_of, IN_COLUMNS)]
        amounts = [f"coalesce(fsum({column}), 0)" for column in columns]
        amounts += [f"fsum({sum_of(quantity)})" for quantity in QUANTITIES.further]
        amounts.append(f"coalesce(fsum({without(GPU)}), 0)")
        for number, member in enumerate(members):
            held = f"[q.amount FOR q IN members IF q.name = {constant(member.name)}][1]"
            hours += f", sum({held} * share * weight) / {member.divisor:.17e} AS member_{number}"
            amounts.append(f"fsum(member_{number})")
        named = "".join(f"{key} AS key_{number}, " for number, key in enumerate(keys))
        query = f"""
            SELECT {"".join(f"key_{number}, " for number in range(len(keys)))}
                {"".join(f"count(*) FILTER (counted AND what = '{change}'), " for change in CHANGES)}
                {", ".join(f"round({amount}, 9) + 0" for amount in amounts)}
            FROM (
                SELECT {named} record_id, what, bool_or(ends_here) AS counted {hours}
                FROM {cut} GROUP BY ALL
            )
            GROUP BY ALL
        """
        if settings.rates:
            statement.run(f"CREATE OR REPLACE TABLE totalled_hours AS {query}")
            price(self._scratch, self._batches(), by, settings, trees)
            query = with_money_sql("totalled_hours", by)
        rows, end = statement.run(f"FROM ({query}) ORDER BY ALL").fetchall(), len(keys) + len(total_fields(members))
        return [row for row in rows if any(row[len(keys) : end]) or (row[end:] and moves_money(row[end:]))]

    @property
    def _trees(self) -> list[AccountTree]:
        """Read only for totals, so that a promotion does not depend on the topic that holds them."""
        return account_trees_of(self._cluster)

    def _batches(self) -> Iterator[tuple[int, str]]:
        """Select the billed runs of each side, a range of places at a time, with its sign. There is always one."""
        for side in _SIDES:
            _, place, sign, _ = side
            parts = self._scratch.run(f"SELECT DISTINCT coalesce({place}, 0) // {_ROWS_PER_JOIN} FROM changes")
            for (part,) in parts or [(0,)]:
                places = f"BETWEEN {part * _ROWS_PER_JOIN} AND {(part + 1) * _ROWS_PER_JOIN - 1}"
                runs = _runs_sql([side], f"place {places} AND {place} {places}")
                yield sign, f"(SELECT * FROM {runs} WHERE weight != 0)"

    def fields(self) -> dict[str, int]:
        """Count the corrected records that differ in each field, the commonest first."""
        tests = ", ".join(
            f"count(*) FILTER ({value_sql(column, 'live')} IS DISTINCT FROM {value_sql(column, 'staged')})"
            for column in CONTENT
        )
        found: Counter[str] = Counter()
        query = f"SELECT DISTINCT new_place // {_ROWS_PER_JOIN} FROM changes WHERE what = 'corrected'"
        for (part,) in self._scratch.run(query):
            places = f"BETWEEN {part * _ROWS_PER_JOIN} AND {(part + 1) * _ROWS_PER_JOIN - 1}"
            [counts] = self._scratch.run(f"""
                SELECT {tests} FROM changes JOIN staged ON staged.place = new_place JOIN live ON live.place = old_place
                WHERE what = 'corrected' AND new_place {places} AND staged.place {places}
            """)
            found.update(dict(zip((column.name for column in CONTENT), counts, strict=True)))
        return dict((+found).most_common())

    def records(self) -> Iterator[list[FieldChange]]:
        """Yield each changed field. A record that comes or goes is shown by core-seconds and further quantities."""
        scratch = self._scratch
        scratch.run("""
            CREATE OR REPLACE TABLE listed AS
            SELECT *, (row_number() OVER (ORDER BY new_place, old_place) - 1) // 20000 AS part FROM changes
        """)
        for (part,) in scratch.run("SELECT DISTINCT part FROM listed ORDER BY 1"):
            old, new = (
                dict(
                    scratch.run(f"""
                        SELECT record_id, {json_sql(table, CONTENT)} FROM {table}
                        WHERE place IN (SELECT {place} FROM listed WHERE part = {part} AND what != '{absent}')
                    """)
                )
                for table, place, absent in (("live", "old_place", "created"), ("staged", "new_place", "retracted"))
            )
            yield [change for key in sorted(old | new) for change in _changes(key, old.get(key), new.get(key))]


def _runs_sql(sides: Sequence[tuple[str, str, int, str]] = _SIDES, only: str = "true") -> str:
    """Select each changed record as it was and as it would be. Its `weight` is -1 or 1, or 0 if totals leave it out."""
    records = " UNION ALL ".join(
        f"""SELECT {pieces.quoted(pieces.FIELD_LABELS)} job_id, record_id, what, start_time, core_seconds, gpu_seconds,
                cores, gpus, cpu_seconds, cpu_basis, attributes, quantities, partial, submit_time,
                wall_seconds, memory_requested_bytes, memory_peak_bytes,
                coalesce(end_time, start_time, submit_time, to_timestamp(0)) AS end_time,
                false AS billed_elsewhere, {sign} * (end_time IS NOT NULL AND NOT billed_elsewhere)::INT AS weight
            FROM changes JOIN {table} USING (record_id) WHERE place = {place} AND what != '{absent}' AND {only}"""
        for table, place, sign, absent in sides
    )
    return pieces.runs_sql(f"({records})")


def _dated_sql(statement: Statement, runs: str, by: Sequence[str]) -> str:
    """Cut the runs into days or months. Raises TooLargeError if long runs would make far too many rows."""
    monthly, labels = are_whole_months(by), [name for name in pieces.LABELS if name in by]
    advice = f"Give --by fewer groups, or leave out {' and '.join(name for name in by if name in PERIODS)}."
    long_runs.require_few(
        statement, runs, (0, FOREVER), labels, monthly=monthly, advice=advice, most_pieces=_MOST_PIECES
    )
    return pieces.dated_sql(statement, runs, pieces.occupied(statement, runs), UTC, monthly=monthly)


def put_held(scratch: Scratch, entries: Mapping[bytes, tuple[int, bytes]]) -> set[str]:
    """Make the table `held` from the replay's open pilots, and return their keys."""
    held = {
        key.removeprefix(OPEN_PREFIX).decode(): OPEN.unpack(value).start
        for key, (_, value) in entries.items()
        if key.startswith(OPEN_PREFIX)
    }
    scratch.put("held", "key VARCHAR, began BIGINT", list(held.items()))
    return set(held)


def _leave_tainted_alone(scratch: Scratch, unread: str) -> None:
    """Move the changes that come only from lost raw data to the table `kept`.

    What the replay makes of a seed is whole, and stands. A run or task that it has made afresh may lack rows, but
    stands too if the old generation has not read those that it has.
    A slice that the replay lacks is retracted only if the replay bills its time, or holds it in an open pilot.
    """
    scratch.run(f"""
        CREATE OR REPLACE TABLE kept AS
        SELECT record_id FROM changes WHERE NOT pilot AND record_id IN (
            SELECT record_id FROM live WHERE {TABLE_KEY} IN (SELECT {TABLE_KEY} FROM live {WITH_RAW} WHERE {TAINTED})
        ) AND (what = 'retracted' OR record_id IN (SELECT record_id FROM staged WHERE change = 'created'))
        AND record_id NOT IN ({unread})
        UNION ALL
        SELECT record_id FROM (
            SELECT record_id, {PILOT_KEY} AS key, epoch(start_time) AS began, epoch(end_time) AS ended FROM live
            WHERE place IN (SELECT old_place FROM changes WHERE tainted AND pilot AND what = 'retracted')
        ) AS old ANTI JOIN (
            SELECT {PILOT_KEY} AS key, epoch(start_time) AS began, epoch(end_time) AS ended
            FROM staged WHERE kind = 'pilot'
            UNION ALL SELECT key, began, {NEVER} FROM held
        ) AS new ON old.key = new.key AND old.began < new.ended AND new.began < old.ended;
        DELETE FROM changes WHERE record_id IN (SELECT record_id FROM kept)
    """)


def _changes(record_id: str, old: str | None, new: str | None) -> list[FieldChange]:
    if old and new:
        return [FieldChange(record_id, "corrected", *found) for found in differences(row_of(old), row_of(new), CONTENT)]
    row = row_of(old or new or "")
    amounts = {"core_seconds": row["core_seconds"]}
    for name, amount in row["quantities"].items():
        if name in QUANTITIES or name.startswith(MEMBER_PREFIXES):
            amounts[f"quantities.{name}"] = amount
    if old:
        return [FieldChange(record_id, "retracted", field, amount, None) for field, amount in amounts.items()]
    return [FieldChange(record_id, "created", field, None, amount) for field, amount in amounts.items()]
