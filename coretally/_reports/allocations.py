"""What is used and left of each allocation, and when it will run out at its recent pace."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date, timedelta
from typing import Literal

from coretally._config.reports import Allocation, ReportSettings
from coretally._reports.allocation_credits import NetUse, grants_to, net_uses
from coretally._reports.coverage import (
    describe,
    describe_losses,
    describe_unseen,
    sources_of_allocations,
    uncovered_in,
    unseen_in,
)
from coretally._reports.days import DAY, FOREVER, day_of, start_of
from coretally._reports.sql import Statement
from coretally._reports.totals import ReportTables
from coretally._reports.viewer import CENTRE, Viewer
from coretally._schemas.billing.payers import Project
from coretally._schemas.coverage.spans import Span, intersection, seconds_in
from coretally._sinks.store.coverage.note import CoverageNote

PACE_DAYS = 30
NOTICE_DAYS = 30  # an allocation that has no `until` runs out early if it does so within these
_HORIZON_DAYS = 100 * 365
_AT_ONCE = 500  # so that the days of all of them fit in memory
_ROUNDING = 1e-12  # so that 0.1 + 0.7 has reached a threshold of 0.8


@dataclass(frozen=True, slots=True)
class Balance:
    name: str
    state: Literal["upcoming", "active", "exhausted", "ended"]
    unit: str
    since: date | None
    until: date | None
    amount: float
    used: float
    remaining: float
    per_day: float | None  # None unless it is running
    runs_out: date | None  # or ran out. None if it will last
    uncounted_hours: float  # missing from `used`, for lack of a rate, a benchmark or a figure for a quantity
    impossible_records: int  # in `used`, although their times or size cannot be true
    pace_days: float | None = None  # the covered days behind `per_day`. If 0, it counts all days instead
    uncovered: str | None = None  # its sources' gaps in its period, and their open losses: `used` may be short
    accrued: float = 0.0  # by work that is still open
    available: float = 0.0  # `remaining` less that
    unseen: str | None = None  # why `accrued` may be short
    credited: float = 0.0  # the refunds and grants that have been taken off `used` and `accrued`
    spent: float | None = None  # the share of `amount` that is used or accrued. None if `amount` is 0
    threshold: float | None = None  # the highest of `warn_at` that it has reached. None unless it is running
    runs_out_early: bool = False
    warning: Literal["exhausted", "nearly spent", "runs out early"] | None = None  # the first of these that holds

    @property
    def is_running(self) -> bool:
        return self.state in ("active", "exhausted")


def balance_of(
    allocation: Allocation,
    billed: NetUse,
    today: date,
    day_gone: float,
    covered: Sequence[Span],
    held: NetUse | None = None,
    grants: Sequence[tuple[date, float]] = (),
) -> Balance:
    """Work out one balance. Its state and forecast count both what is `billed` and what open work has `held`.

    `day_gone` is the share of today that is past, and `covered` what the pace may use. The `grants` are in order.
    """
    use = billed.plus(held) if held else billed
    amount, since, until = allocation.amounts[allocation.unit], allocation.since, allocation.until
    granted = math.fsum(given for _, given in grants)
    used, accrued = billed.between() - granted, held.between() if held else 0.0
    available, runs_out = amount - used - accrued, _day_of_running_out(amount, use, grants)
    state: Literal["upcoming", "active", "exhausted", "ended"] = "exhausted" if runs_out else "active"
    pace = pace_days = None
    if until and until <= today:
        state = "ended"
    elif since and since > today:
        state = "upcoming"
    else:
        first = max(today - timedelta(PACE_DAYS), since or min([today, *use.days()[:1]]))
        recent, pace_days = _on_covered_days(use, covered, first, today, day_gone)
        if pace_days:
            pace = recent / max(1, pace_days)
        else:
            pace = use.between(first, today + timedelta(1)) / max(1, (today - first).days + day_gone)
        if pace and not runs_out and (left := day_gone + available / pace) < _HORIZON_DAYS:
            runs_out = day if (day := today + timedelta(int(left))) < (until or date.max) else None
    return Balance(
        allocation.name, state, allocation.unit, since, until, amount, used, amount - used, pace, runs_out,
        use.uncounted, use.gross.impossible, pace_days, accrued=accrued, available=available,
        credited=use.refunded.between() + granted, spent=(used + accrued) / amount if amount else None,
    )  # fmt: skip


def with_warning(balance: Balance, warn_at: Sequence[float], today: date) -> Balance:
    """Say whether a running allocation is exhausted, has reached a threshold, or will run out early."""
    if not balance.is_running:
        return balance
    threshold = max((share for share in warn_at if share <= (balance.spent or 0) + _ROUNDING), default=None)
    if balance.state == "exhausted":
        return replace(balance, threshold=threshold, warning="exhausted")
    is_early = balance.runs_out is not None and balance.runs_out < (balance.until or today + timedelta(NOTICE_DAYS + 1))
    if threshold:
        return replace(balance, threshold=threshold, runs_out_early=is_early, warning="nearly spent")
    return replace(balance, runs_out_early=is_early, warning="runs out early" if is_early else None)


def _on_covered_days(
    use: NetUse, covered: Sequence[Span], first: date, today: date, day_gone: float
) -> tuple[float, float]:
    """Add up the use and the covered time, in days, of the days that are at least half covered."""
    used, days, zone = 0.0, 0.0, use.gross.zone
    for day in (first + timedelta(number) for number in range((today - first).days + 1)):
        start, end = start_of(day, zone), start_of(following := day + timedelta(1), zone)
        past = min(end, start + round(day_gone * DAY)) if day == today else end
        seconds = seconds_in(intersection(covered, [(start, past)]))
        if seconds and 2 * seconds >= past - start:
            used, days = used + use.between(day, following), days + seconds / (end - start)
    return used, days


def _day_of_running_out(amount: float, use: NetUse, grants: Sequence[tuple[date, float]]) -> date | None:
    """Find the day since which nothing has been left. A grant that leaves something makes it a later one, or none."""
    ran_out = _day_of_reaching(amount, use)
    for day, given in grants:
        amount += given
        if ran_out and use.between(until=day + timedelta(1)) < amount:
            ran_out = _day_of_reaching(amount, use)
    return ran_out


def _day_of_reaching(amount: float, use: NetUse) -> date | None:
    """Find the first day by whose end the amount is used up."""
    if not (edges := use.days()):
        return None

    def is_reached(ordinal: int) -> bool:
        total = use.between(until=date.fromordinal(ordinal + 1))
        return total >= amount and total > 0

    ordinals = range(edges[0].toordinal(), edges[-1].toordinal() + 1)
    place = bisect_left(ordinals, True, key=is_reached)
    return date.fromordinal(ordinals[place]) if place < len(ordinals) else None


def visible_to(viewer: Viewer, settings: ReportSettings, tables: ReportTables | None) -> list[Allocation]:
    """List the allocations that a viewer may see. Without `tables`, the projects that they have used are not known."""
    used: list[Project] = []
    if tables and viewer.users and settings.allocations:
        statement = Statement(tables.db)
        own = viewer.own().sql(statement)
        parts = (
            f"SELECT DISTINCT reporter, source, project, account FROM {each.labels_sql} WHERE {own}"
            for each in (tables, tables.accrued)
            if each
        )
        used = [Project(*row) for row in statement.run(" UNION ".join(parts)).fetchall()]
    return [allocation for allocation in settings.allocations if viewer.sees_allocation(allocation, used)]


def balances(
    tables: ReportTables,
    settings: ReportSettings,
    allocations: Sequence[Allocation],
    now: float,
    note: CoverageNote,
    viewer: Viewer = CENTRE,
) -> list[Balance]:
    """Work out the balances. Each one's pace uses the time that is covered of all the sources that add to it."""
    if not allocations:
        return []
    if len(allocations) > _AT_ONCE:
        batches = (allocations[first : first + _AT_ONCE] for first in range(0, len(allocations), _AT_ONCE))
        return [each for batch in batches for each in balances(tables, settings, batch, now, note, viewer)]
    today = day_of(now, settings.zone)
    gone = min(1, (now - start_of(today, settings.zone)) / DAY)
    uses = net_uses(tables, settings, allocations, now, note.credits)
    held = net_uses(tables.accrued, settings, allocations, now, note.credits) if tables.accrued else [None] * len(uses)
    grants = grants_to(allocations, note.credits, settings, tables.history)
    found, zone = [], settings.zone
    their_sources = sources_of_allocations(tables, allocations, note)
    for allocation, use, accrued, (possible, adding) in zip(allocations, uses, held, their_sources, strict=True):
        covered = intersection(*(source.spans for source in adding or possible)) if possible else []
        since, until = allocation.since, allocation.until
        start, end = start_of(since, zone) if since else 0, start_of(until, zone) if until else FOREVER
        gaps = describe(uncovered_in(possible, (start, end), now), zone, viewer)
        uncovered = "; ".join(filter(None, (gaps, describe_losses(possible, note, viewer))))
        unseen = describe_unseen(unseen_in(possible, note, end, now), zone, viewer)
        if tables.accrued and tables.accrued.unknown and not note.unknown:
            unseen = f"running work is not known: {tables.accrued.unknown}"
        balance = balance_of(allocation, use, today, gone, covered, accrued, grants.get(allocation.name, ()))
        balance = with_warning(balance, settings.warn_at if allocation.warn_at is None else allocation.warn_at, today)
        found.append(replace(balance, uncovered=uncovered or None, unseen=unseen or None))
    return found
