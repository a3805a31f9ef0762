"""Apply a batch of observations to a table. The Faust worker and `coretally meter` both drive this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from coretally._errors import BadDataError, SetupError
from coretally.schemas._accounts import Counts, Progress, Reject
from coretally.schemas._envelope import MESSAGE_LIMIT_BYTES, Envelope
from coretally.schemas._rules import Rules
from coretally.schemas._times import SECOND
from coretally.schemas._usage import Origin, UsageRecord
from coretally.streams._batch import Batch
from coretally.streams._mapping import Mapper
from coretally.streams._pilots import lifetime
from coretally.streams._pilots.meter import PoolMeter, pool_key
from coretally.streams._slurm import lifecycle
from coretally.streams._slurm.meter import Billed, Verdict, observe, record_of
from coretally.streams._state import Table
from coretally.streams._tracked import Tracker, View
from coretally.streams._tracking import Turn
from coretally.streams._workflows.unit import Unit

T = TypeVar("T")

BILLED = Envelope("the state of a Slurm run", b"S", 1, Billed)
# Under the same key until the run ends: how many changes it has had, and the last of them.
_QUEUED_LABEL = b"Q"
_QUEUED = Envelope("the state of a queued Slurm run", _QUEUED_LABEL, 1, tuple[int, str | None, str, int | None])
PROGRESS = Envelope("a raw topic's progress", b"P", 1, Progress)
_PROGRESS_KEY = b"/progress/"
_INCOMPLETE_PATIENCE = 86400 * SECOND  # so that one task that can never be read does not hold up the others for ever


@dataclass(slots=True)
class Metered(Generic[T]):
    progress: Progress
    records: list[T] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)
    units: list[Unit] = field(default_factory=list)


class Meter(Generic[T]):
    """`finish` prepares a record for its destination. If it raises, that one record is set aside.

    Without `units`, finished jobs and pilots are billed but not described for the lifecycle.
    """

    def __init__(
        self, generation: int, rules: Rules, finish: Callable[[UsageRecord], T], *, units: bool = True
    ) -> None:
        self._generation, self._rules, self._finish, self._units = generation, rules, finish, units
        self._map = Mapper(rules.map)

    def apply(self, table: Table, batch: Batch) -> Metered[T] | None:
        """Update `table` and return the outputs, or None if this batch has been applied before."""
        progress_key = _PROGRESS_KEY + batch.topic_id.encode()
        if (stored := table.get(progress_key)) is None:
            progress = Progress(topic=batch.topic, topic_id=batch.topic_id, counts=Counts())
        else:
            progress = PROGRESS.unpack(stored)
        if (batch.offset, batch.part) <= progress.high_water:
            return None
        out: Metered[T] = Metered(progress)
        progress.high_water = batch.offset, batch.part
        if batch.rules != (progress.rules[-1][1] if progress.rules else ""):
            progress.rules.append((batch.offset, batch.rules))
        if batch.part == 0:
            _follow_poll(progress, batch)

        for row in batch.unreadable:
            out.rejects.append(self._reject(batch, "intake", row.line, row.reason, row.text))
        counted = (self._pilots if batch.pool else self._tracked if batch.tracked else self._runs)(table, batch, out)
        if batch.queued:
            self._queued(table, batch, out)
        passed_on = Counts(
            steps=batch.steps, non_final=batch.non_final, duplicates=batch.duplicates, rejected=len(out.rejects)
        )
        progress.counts = Counts.total((progress.counts, counted, passed_on))
        table[progress_key] = PROGRESS.pack(progress)
        return out

    def _runs(self, table: Table, batch: Batch, out: Metered[T]) -> Counts:
        """A run on which a rule raises is rejected, and leaves the table as it was."""
        verdicts: list[Verdict] = []
        for seen in batch.runs:
            key = seen.key.encode()
            stored = table.get(key)  # outside the `try`: a failing store must stop the worker
            try:
                before = None if stored is None or stored.startswith(_QUEUED_LABEL) else BILLED.unpack(stored)
                verdict, after = observe(before, seen.run)
                value = None if after is before else BILLED.pack(after)
                if verdict is Verdict.CREATED or verdict is Verdict.CORRECTED:
                    origin = Origin(batch.topic, batch.topic_id, batch.offset, batch.offset, seen.line)
                    record = record_of(seen.key, after, self._generation, batch.reporter, batch.source, origin)
                    finished = self._finish(self._map(record))
                    if self._units:
                        number, news = (
                            lifecycle.FINISHED + after.revision,
                            not before or before.run.state != record.state,
                        )
                        out.units.append(
                            lifecycle.unit_of(
                                seen.key, after.run, batch.reporter, batch.source, number, None, news=news
                            )
                        )
                    out.records.append(finished)
            except (SetupError, MemoryError):
                raise
            except Exception as error:
                out.rejects.append(self._failure(batch, seen.line, seen.key, error))
                continue
            verdicts.append(verdict)
            if value is not None:
                table[key] = value
        return Counts(**{verdict.value: verdicts.count(verdict) for verdict in Verdict})

    def _queued(self, table: Table, batch: Batch, out: Metered[T]) -> None:
        assert batch.poll
        for seen in batch.queued:
            key, run = seen.key.encode(), seen.run
            if (stored := table.get(key)) is not None and not stored.startswith(_QUEUED_LABEL):
                continue  # it has ended
            number, *before = (0,) if stored is None else _QUEUED.unpack(stored)
            if before != [run.state, run.job_id, run.start]:
                number = min(number + 1, lifecycle.FINISHED)
                table[key] = _QUEUED.pack((number, run.state, run.job_id, run.start))
                out.units.append(
                    lifecycle.unit_of(seen.key, run, batch.reporter, batch.source, number, batch.poll.time, news=True)
                )

    def _tracked(self, table: Table, batch: Batch, out: Metered[T]) -> Counts:
        """A view on which a rule raises is rejected, and leaves the table as it was."""
        share, counts = batch.tracked, Counts()
        assert share and batch.poll
        prefix, now = share.prefix(batch.reporter, batch.source), batch.poll.time * SECOND
        tracker = Tracker(table, share.kind, prefix)

        def take(key: str, line: int, view: View | None) -> None:
            origin = Origin(batch.topic, batch.topic_id, batch.offset, batch.offset, line)
            tracker.load(turn := Turn(key, self._generation, batch.reporter, batch.source, self._rules, now, origin))
            try:
                tracker.meter(turn, view)
                if len(turn.stored or b"") > MESSAGE_LIMIT_BYTES:
                    raise BadDataError("what is known of it has grown too large for one message")
                records = [self._finish(self._map(record)) for record in turn.records]
            except (SetupError, MemoryError):
                raise
            except Exception as error:
                out.rejects.append(self._failure(batch, line, key, error))
                return
            tracker.keep(turn)
            out.records += records
            out.units += turn.units
            counts.changes += bool(view and (records or turn.units))
            counts.duplicates += bool(view and not (records or turn.units))

        for view in share.views:
            take(prefix + view.id, view.line, view)
        if batch.poll.last and not batch.more:
            patience = 0 if _is_complete(out.progress, batch) else _INCOMPLETE_PATIENCE
            for key in tracker.overdue(None if share.close else now - patience):
                take(key, 0, None)
        counts.slices = len(out.records)
        return counts

    def _pilots(self, table: Table, batch: Batch, out: Metered[T]) -> Counts:
        assert batch.pool and batch.poll

        def emit(key: str, piece: lifetime.Pilot, partial: bool) -> None:
            origin = Origin(batch.topic, batch.topic_id, piece.first_offset, piece.last_offset, piece.line)
            try:
                record = lifetime.record_of(
                    key, piece, self._generation, batch.reporter, batch.source, origin, partial=partial
                )
                out.records.append(self._finish(self._map(record)))
            except (SetupError, MemoryError):
                raise
            except Exception as error:
                out.rejects.append(self._failure(batch, piece.line, f"{key}:{piece.start}", error))

        def announce(key: str, pilot: lifetime.Pilot, opened: bool) -> None:
            if self._units:
                out.units.append(lifetime.unit_of(key, pilot, batch.reporter, batch.source, opened=opened))

        pool = pool_key(batch.reporter, batch.source)
        meter = PoolMeter(table, pool, self._rules.pilots, batch.poll.time, batch.offset, emit, announce)
        meter.apply(batch.pool)
        if batch.pool.polled and batch.poll.last and not batch.more:
            meter.close_unseen(batch.pool, whole=out.progress.poll_id == batch.poll.id)
        meter.counts.slices = len(out.records)
        return meter.counts

    def _failure(self, batch: Batch, line: int, record_id: str, error: Exception) -> Reject:
        return self._reject(batch, "meter", line, f"{record_id} could not be metered: {error!r}"[:1000], None)

    def _reject(self, batch: Batch, stage: str, line: int, reason: str, text: str | None) -> Reject:
        return Reject(
            stage=stage, generation=self._generation, reporter=batch.reporter, source=batch.source,
            topic=batch.topic, topic_id=batch.topic_id, offset=batch.offset, file=batch.file,
            line=line or None, reason=reason, text=text,
        )  # fmt: skip


def _is_complete(progress: Progress, batch: Batch) -> bool:
    heard_all = batch.pool.all_answered if batch.pool else batch.tracked.complete if batch.tracked else True
    return heard_all and batch.poll is not None and progress.poll_id == batch.poll.id


def _follow_poll(progress: Progress, batch: Batch) -> None:
    """A poll is complete once all its chunks have come in order, each readable, and all who were asked answered."""
    poll = batch.poll
    if poll and (poll.chunk == 0 or (poll.id, poll.chunk) == (progress.poll_id, progress.next_chunk)):
        progress.poll_id, progress.next_chunk = poll.id, poll.chunk + 1
        if poll.last and _is_complete(progress, batch):
            progress.last_complete_poll = max(poll.time, progress.last_complete_poll or 0)
    else:
        progress.poll_id, progress.next_chunk = None, 0
