"""Keep runs in the table: first as the queue shows them, and then, under the same key, as they were billed."""

from typing import Any

from msgspec.structs import replace

from coretally._schemas.control.accounts import Counts
from coretally._schemas.control.trees import KeptTree
from coretally._schemas.envelope import Envelope
from coretally._schemas.record import UsageRecord
from coretally._streams.base import Recall
from coretally._streams.meters.capacity.days import keep_days
from coretally._streams.meters.jobs import running
from coretally._streams.meters.jobs.billing import BILLED_LABEL, BilledRun, Verdict, observe, record_of
from coretally._streams.meters.jobs.conflicts import describe
from coretally._streams.meters.jobs.rules import RunRules
from coretally._streams.meters.jobs.trees import changes_in
from coretally._streams.meters.succession import former_key, superseded_by
from coretally._streams.meters.work import Work

FINISHED = 1_000_000  # a finished run's sequence is this plus its revision, and so above any from before its end

_BILLED = Envelope("the state of a run", BILLED_LABEL, 1, BilledRun)
_QUEUED_LABEL = b"Q"
# How many changes it has had, and its state, id and start after the last.
_QUEUED = Envelope("the state of a queued run", _QUEUED_LABEL, 1, tuple[int, str | None, str, int | None])


def drive(rules: RunRules, work: Work[Any]) -> Counts:
    """Apply a batch's queued, running and finished runs and its accounts to the table, and count the finished runs."""
    if work.batch.tree and (changes := changes_in(work.table, work.batch.tree)):
        work.out.trees.append(KeptTree(topic_id=work.batch.topic_id, offset=work.batch.offset, tree=changes))
    keep_days(work)
    _follow_queue(rules, work)
    running.follow(rules, work)
    running.withdraw_billed(work)
    return _bill(rules, work)


def recall_run(rules: RunRules, entry: Recall) -> list[UsageRecord]:
    """Make a run's current record again. One that is still queued has none."""
    if entry.stored.startswith(_QUEUED_LABEL):
        return []
    billed = _BILLED.unpack(entry.stored)
    return [record_of(rules, entry.key, billed, entry.generation, entry.reporter, entry.source, entry.origin)]


def _bill(rules: RunRules, work: Work[Any]) -> Counts:
    """Bill the finished runs. One on which a rule raises is set aside, and leaves the table as it was."""
    table, out, reporter, source = work.table, work.out, work.batch.reporter, work.batch.source
    verdicts: list[Verdict] = []
    publishing = (Verdict.CREATED, Verdict.CORRECTED)
    for seen in work.batch.runs:
        key = seen.key.encode()
        stored = table.get(key)  # outside the `try`: a failing store must stop the worker
        former = table.get(former_key(reporter, source, seen.run.job_id)) if work.generation > 1 else None
        try:
            before = None if stored is None or stored.startswith(_QUEUED_LABEL) else _BILLED.unpack(stored)
            verdict, after = observe(rules, before, seen.run)
            value = None if after is before else _BILLED.pack(after)
            if verdict in publishing:
                made = record_of(rules, seen.key, after, work.generation, reporter, source, work.origin(seen.line))
                if former and (end := after.run.end):
                    made = replace(made, supersedes=superseded_by(seen.key, end, end, former))
                record = work.finish(made)
                if work.wants_snapshots:
                    sequence = FINISHED + after.revision
                    news = not before or before.run.state != after.run.state
                    out.snapshots.append(
                        rules.snapshot_of(seen.key, after.run, reporter, source, sequence, None, news=news)
                    )
                out.records.append(record)
            elif verdict is Verdict.CONFLICT:
                stage, reason = describe(rules, seen.key, after.run, seen.run)
                work.conflict(stage, seen.line, reason)
        except Exception as error:
            work.fail(seen.line, seen.key, error)
            continue
        verdicts.append(verdict)
        if value is not None:
            table[key] = value
    return Counts(**{verdict.value: verdicts.count(verdict) for verdict in Verdict})


def _follow_queue(rules: RunRules, work: Work[Any]) -> None:
    """Emit a snapshot of each queued run whose state, id or start has changed."""
    table, batch = work.table, work.batch
    for seen in batch.queued:
        assert batch.poll
        key, run = seen.key.encode(), seen.run
        if (stored := table.get(key)) is not None and not stored.startswith(_QUEUED_LABEL):
            continue  # it has ended
        changes, *before = (0,) if stored is None else _QUEUED.unpack(stored)
        if before != [run.state, run.job_id, run.start]:
            changes = min(changes + 1, FINISHED)
            table[key] = _QUEUED.pack((changes, run.state, run.job_id, run.start))
            snapshot = rules.snapshot_of(
                seen.key, run, batch.reporter, batch.source, changes, batch.poll.time, news=True
            )
            work.out.snapshots.append(snapshot)
