"""Apply a batch of observations to a table. The Faust worker and `coretally meter` both drive this."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from coretally._errors import SetupError
from coretally.schemas._accounts import Counts, Progress, Reject
from coretally.schemas._envelope import Envelope
from coretally.schemas._rules import Rules
from coretally.schemas._usage import Origin, UsageRecord
from coretally.streams._batch import Batch
from coretally.streams._mapping import Mapper
from coretally.streams._pilots import lifetime
from coretally.streams._pilots.meter import PoolMeter, pool_key
from coretally.streams._slurm.meter import Billed, Verdict, observe, record_of
from coretally.streams._state import Table

T = TypeVar("T")

BILLED = Envelope("the state of a Slurm run", b"S", 1, Billed)
PROGRESS = Envelope("a raw topic's progress", b"P", 1, Progress)
_PROGRESS_KEY = b"/progress/"


@dataclass(slots=True)
class Metered(Generic[T]):
    progress: Progress
    records: list[T] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)


class Meter(Generic[T]):
    """`finish` prepares a record for its destination. If it raises, that one record is set aside."""

    def __init__(self, generation: int, rules: Rules, finish: Callable[[UsageRecord], T]) -> None:
        self._generation, self._rules, self._finish = generation, rules, finish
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
        counted = self._pilots(table, batch, out) if batch.pool else self._runs(table, batch, out)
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
                before = None if stored is None else BILLED.unpack(stored)
                verdict, after = observe(before, seen.run)
                value = None if after is before else BILLED.pack(after)
                if verdict is Verdict.CREATED or verdict is Verdict.CORRECTED:
                    origin = Origin(batch.topic, batch.topic_id, batch.offset, batch.offset, seen.line)
                    record = record_of(seen.key, after, self._generation, batch.reporter, batch.source, origin)
                    out.records.append(self._finish(self._map(record)))
            except (SetupError, MemoryError):
                raise
            except Exception as error:
                out.rejects.append(self._failure(batch, seen.line, seen.key, error))
                continue
            verdicts.append(verdict)
            if value is not None:
                table[key] = value
        return Counts(**{verdict.value: verdicts.count(verdict) for verdict in Verdict})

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

        pool = pool_key(batch.reporter, batch.source)
        meter = PoolMeter(table, pool, self._rules.pilots, batch.poll.time, batch.offset, emit)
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


def _follow_poll(progress: Progress, batch: Batch) -> None:
    """A poll is complete once all its chunks have come in order, each readable, and all who were asked answered."""
    poll = batch.poll
    if poll and (poll.chunk == 0 or (poll.id, poll.chunk) == (progress.poll_id, progress.next_chunk)):
        progress.poll_id, progress.next_chunk = poll.id, poll.chunk + 1
        if poll.last and (batch.pool is None or batch.pool.all_answered):
            progress.last_complete_poll = max(poll.time, progress.last_complete_poll or 0)
    else:
        progress.poll_id, progress.next_chunk = None, 0
