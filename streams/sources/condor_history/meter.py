"""Apply a batch of ads to the table, which has an entry for each attempt and one that lists a job's attempts."""

import dataclasses
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from coretally._schemas.control.accounts import UNRULED, Counts
from coretally._schemas.envelope import Envelope
from coretally._schemas.record import ATTEMPT, UsageRecord
from coretally._streams.base import Recall
from coretally._streams.meters.jobs import running
from coretally._streams.meters.jobs.billing import BilledRun, Verdict, observe, record_of
from coretally._streams.meters.jobs.conflicts import describe
from coretally._streams.meters.jobs.driver import FINISHED
from coretally._streams.meters.jobs.rules import RunRules
from coretally._streams.meters.jobs.run import Observation, Run, job_of
from coretally._streams.meters.mapping import Mapper
from coretally._streams.meters.open_work import entries
from coretally._streams.meters.state import Table
from coretally._streams.meters.succession import former_key, superseded_by
from coretally._streams.meters.work import Work
from coretally._streams.sources.condor_history.ads import DETAILS, NUMBER
from coretally._streams.sources.condor_history.settle import settle


class Attempt(Struct, frozen=True, array_like=True, gc=False):
    """The table's value for an attempt that has a record."""

    revision: int
    seen: BilledRun | None  # what its own ads have said, if any has come
    billed: Run | None  # None if that is just what they said
    cut_from: tuple[int, ...] = ()  # the attempts whose shared records once had its time

    @property
    def run(self) -> Run:
        return self.billed or _as_billed(self.seen.run)  # type: ignore[union-attr]


_ATTEMPT = Envelope("the state of an attempt", b"a", 1, Attempt)
_NUMBERS = Envelope("the numbers of a job's attempts", b"n", 1, list[int])  # absent if there is only the first
_WARNED = Envelope("the hour of a warning", b"w", 1, int)
_DOUBTS = {  # by how a queue's name begins
    "pilot:": "that pilot is metered too",
    "grid:": "that cluster is metered too",
    "routed:": "the job router, and not its user, set its RoutedToJobId",
}
_MAY_BE_METERED = tuple(_DOUBTS)


def drive(rules: RunRules, work: Work[Any]) -> Counts:
    """Follow the running attempts, bill the finished ones, and count the rows."""
    table, batch = work.table, work.batch
    if listing := batch.listing:
        still_open = [run for run in listing.runs if not _is_billed(table, run.seen)]
        work = dataclasses.replace(work, batch=replace(batch, listing=replace(listing, runs=still_open)))
    running.follow(rules, work)
    running.withdraw_billed(work)
    jobs: dict[str, list[Observation]] = {}
    for seen in batch.runs:
        jobs.setdefault(job_of(seen.key), []).append(seen)
    mapper = Mapper(work.rules.map)
    verdicts = [verdict for job, rows in jobs.items() for verdict in _bill(rules, work, mapper, job, rows)]
    duplicates, conflicts = verdicts.count(Verdict.DUPLICATE), verdicts.count(Verdict.CONFLICT)
    changes = len(verdicts) - duplicates - conflicts  # as of tasks, since one row can give several records
    return Counts(changes=changes, duplicates=duplicates, conflicts=conflicts, slices=len(work.out.records))


def recall_attempt(rules: RunRules, entry: Recall) -> list[UsageRecord]:
    """Make an attempt's current record again. The list of a job's attempts has none."""
    if (job := job_of(entry.key)) == entry.key:
        return []
    attempt = _ATTEMPT.unpack(entry.stored)
    billed = BilledRun(attempt.revision, (), attempt.run)
    made = record_of(rules, entry.key, billed, entry.generation, entry.reporter, entry.source, entry.origin)
    return [replace(made, supersedes=tuple(sorted(f"{job}{ATTEMPT}{holder}" for holder in attempt.cut_from)))]


def _as_billed(view: Run) -> Run:
    return replace(view, details=view.details[: len(DETAILS)])


def _numbers(table: Table, job: str) -> list[int]:
    return [0] if (stored := table.get(job.encode())) is None else _NUMBERS.unpack(stored)


def _holders(known: dict[int, Attempt], number: int) -> tuple[int, ...]:
    """Return the attempts whose records have had the time of one that has no record of its own yet."""
    holder = min((other for other in known if other > number), default=None) if known else None
    return () if holder is None else (holder, *known[holder].cut_from)


def _is_billed(table: Table, seen: Observation) -> bool:
    is_earlier = int(seen.run.details[NUMBER]) < _numbers(table, job_of(seen.key))[-1]
    return is_earlier or table.get(seen.key.encode()) is not None


def _bill(rules: RunRules, work: Work[Any], mapper: Mapper, job: str, rows: list[Observation]) -> list[Verdict]:
    """Bill one job anew from all its views. If a rule raises, its rows are set aside and the table stays as it was."""
    table, batch, prefix = work.table, work.batch, job + ATTEMPT
    numbers = _numbers(table, job)  # the table is read outside the `try`: a failing store must stop the worker
    stored = {number: value for number in numbers if (value := table.get(f"{prefix}{number}".encode()))}
    former = table.get(former_key(batch.reporter, batch.source, rows[0].run.job_id)) if work.generation > 1 else None
    try:
        known = {number: _ATTEMPT.unpack(value) for number, value in stored.items()}
        views = {number: attempt.seen for number, attempt in known.items() if attempt.seen}
        verdicts, lines, conflicts = [], {}, []
        for seen in rows:
            number = int(seen.run.details[NUMBER])
            verdict, views[number] = observe(rules, views.get(number), seen.run)
            verdicts.append(verdict)
            lines[number] = seen.line
            if verdict is Verdict.CONFLICT:
                conflicts.append((seen.line, *describe(rules, seen.key, views[number].run, seen.run)))
        if not known and len(rows) == 1 and number == 0:  # as most jobs are
            due = {0: _as_billed(seen.run)}
        else:
            due = settle({number: view.run for number, view in views.items()})
        values, records, snapshots = {}, [], []
        for number, run in due.items():
            key, old, view = f"{prefix}{number}", known.get(number), views.get(number)
            revision, cut_from = (old.revision, old.cut_from) if old else (0, _holders(known, number))
            if not old or old.run != run:
                revision += 1
                origin = work.origin(lines.get(number) or lines.get(number + 1) or seen.line)
                billed = BilledRun(revision, (), run)
                made = record_of(rules, key, billed, work.generation, batch.reporter, batch.source, origin)
                if former and run.end:
                    made = replace(made, supersedes=superseded_by(key, run.end, run.end, former))
                if cut_from:
                    holders = (f"{prefix}{holder}" for holder in cut_from)
                    made = replace(made, supersedes=tuple(sorted({*made.supersedes, *holders})))
                records.append((made, work.finish(made)))
                if work.wants_snapshots:
                    sequence, news = FINISHED + revision, not old or old.run.state != run.state
                    snapshots.append(
                        rules.snapshot_of(key, run, batch.reporter, batch.source, sequence, None, news=news)
                    )
            elif view is old.seen:
                continue
            differing = None if view and run == _as_billed(view.run) else run
            values[key] = _ATTEMPT.pack(Attempt(revision, view, differing, cut_from))
    except Exception as error:
        for seen in rows:
            work.fail(seen.line, seen.key, error)
        return []
    for key, value in values.items():
        table[key.encode()] = value
    if list(due) != numbers:
        table[job.encode()] = _NUMBERS.pack(list(due))
        accruals = entries.running_prefix(batch.reporter, batch.source) + prefix.encode()
        for number in range(numbers[-1], max(due)):  # billed with a later attempt, if not by themselves
            entries.drop(table, b"%b%d" % (accruals, number))
    for line, stage, reason in conflicts:
        work.conflict(stage, line, reason)
    for made, finished in records:
        work.out.records.append(finished)
        if made.wall_seconds and (made.queue or "").startswith(_MAY_BE_METERED) and not mapper.says_where_billed(made):
            _warn_of_no_rule(work, made)
    work.out.snapshots += snapshots
    return verdicts


def _warn_of_no_rule(work: Work[Any], record: UsageRecord) -> None:
    """Say, once an hour, that work which another source may also bill was billed with no rule to say so."""
    batch, place = work.batch, (record.queue or "").partition(":")[0]
    key, hour = f"/unruled/{batch.reporter}/{batch.source}/{place}".encode(), (batch.received or 0) // 3600
    if work.table.get(key) != (value := _WARNED.pack(hour)):
        work.table[key] = value
        reason = (
            f"job {record.job_id} ran in {record.queue!r:.100} and is billed here, like others of its kind. "
            f"If {_DOUBTS[place + ':']}, it is billed twice. Add a [[rules.map]] "
            f'with when = {{ kind = "job", queue = "{place}:*" }} and billed_elsewhere = true, or false'
        )
        work.conflict(UNRULED, record.origin.line, reason)
