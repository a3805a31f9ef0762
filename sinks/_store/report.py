"""Totals from the store. A run's usage is spread evenly from its start to its end, and days are UTC."""

from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from coretally._errors import SetupError
from coretally.sinks._store import database

LABELS = ("site", "source", "kind", "vo", "project", "group", "user", "queue", "state", "workflow_id", "name")
PERIODS = {"day": "%Y-%m-%d", "month": "%Y-%m"}
GROUPS = (*LABELS, *PERIODS)
TOTALS = ("jobs", "core_hours", "gpu_hours", "cpu_hours", "cpu_efficiency", "cpu_known", "idle_core_hours")

_FOREVER = 1 << 40


def report(path: Path, by: Sequence[str], start: datetime | None, end: datetime | None) -> list[tuple[Any, ...]]:
    """One row of `by` and TOTALS for each group, from `start` up to but not including `end`.

    A job is counted in the period in which it ended, and a pilot that came back only at its first end.
    Efficiency is CPU time over the core time of those runs
    whose CPU time is known, and `cpu_known` is their share of all core time.
    """
    query = f"""
        SELECT {"".join(f"{key}, " for key in keys_sql(by))}
            count(*) FILTER (ends_here AND NOT partial AND NOT resumed),
            fsum(core_seconds * share) / 3600,
            fsum(gpu_seconds * share) / 3600,
            fsum(cpu_seconds * share) / 3600,
            fsum(cpu_seconds * share) / nullif(fsum(measured * share), 0),
            fsum(measured * share) / nullif(fsum(core_seconds * share), 0),
            fsum(idle * share) / 3600
        FROM ({pieces_sql("usage_current", by)})
        GROUP BY ALL HAVING count(*) > 0 ORDER BY ALL
    """
    with database.reading(path) as db:
        return db.execute(query, bounds(start, end)).fetchall()


def keys_sql(by: Sequence[str]) -> list[str]:
    if unknown := [name for name in by if name not in GROUPS]:
        raise SetupError(f"cannot total by {unknown[0]!r}; choose from {', '.join(GROUPS)}")
    return [f"strftime(make_timestamp(day * 86400000000), '{PERIODS[n]}')" if n in PERIODS else f'"{n}"' for n in by]


def pieces_sql(records: str, by: Sequence[str]) -> str:
    """The part of each billed run that lies in the `bounds`, cut at midnights if `by` has a period."""
    if set(by) & set(PERIODS):
        pieces = """
            SELECT *, greatest($start, day * 86400) AS lo, least($end, (day + 1) * 86400) AS hi
            FROM runs, unnest(generate_series(greatest(began, $start) // 86400, least(ended, $end) // 86400)) AS _(day)
        """
    else:
        pieces = "SELECT *, $start AS lo, $end AS hi FROM runs"
    return f"""
        WITH runs AS (
            SELECT *, epoch(end_time)::BIGINT AS ended, least(epoch(start_time)::BIGINT, ended) AS began,
                list_contains(attributes, {{'key': 'resumed', 'value': 'true'}}) AS resumed,
                try_cast([a.value FOR a IN attributes IF a.key = 'idle_core_seconds'][1] AS DOUBLE) AS idle
            FROM {records} WHERE NOT billed_elsewhere AND ended >= $start AND began < $end
        ), pieces AS (
            SELECT *, ended >= lo AND ended < hi AS ends_here,
                CASE WHEN ended > began THEN greatest(0, least(ended, hi) - greatest(began, lo)) / (ended - began)
                     ELSE ends_here::DOUBLE END AS share,
                CASE WHEN cpu_seconds IS NULL THEN 0 ELSE core_seconds END AS measured
            FROM ({pieces})
        )
        SELECT * FROM pieces WHERE share > 0 OR ends_here
    """


def unmetered(path: Path, start: datetime | None, end: datetime | None) -> int:
    """How many runs of the period have no figure for cores or for GPUs, and so add nothing to the totals."""
    query = """
        SELECT count(*) FROM usage_current
        WHERE core_seconds IS NULL AND gpu_seconds IS NULL AND NOT billed_elsewhere
            AND epoch(coalesce(end_time, start_time)) >= $start AND epoch(coalesce(start_time, end_time)) < $end
    """
    with database.reading(path) as db:
        return int(db.execute(query, bounds(start, end)).fetchall()[0][0])


def bounds(start: datetime | None, end: datetime | None) -> dict[str, int]:
    return {"start": int(start.timestamp()) if start else 0, "end": int(end.timestamp()) if end else _FOREVER}
