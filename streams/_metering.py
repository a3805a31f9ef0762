"""Apply a batch of observations to a table. The Faust worker and `coretally meter` both drive this."""

from collections.abc import Callable, MutableMapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from coretally._errors import SetupError
from coretally.schemas._accounts import Counts, Progress, Reject
from coretally.schemas._envelope import Envelope
from coretally.schemas._usage import Origin, UsageRecord
from coretally.streams._batch import Batch, Poll
from coretally.streams._slurm.meter import Billed, Verdict, observe, record_of

T = TypeVar("T")
Table = MutableMapping[bytes, bytes]

BILLED = Envelope("the state of a Slurm run", b"S", 1, Billed)
PROGRESS = Envelope("a raw topic's progress", b"P", 1, Progress)
_PROGRESS_KEY = b"/progress/"  # no record_id starts with a slash


@dataclass(slots=True)
class Metered(Generic[T]):
    progress: Progress
    records: list[T] = field(default_factory=list)
    rejects: list[Reject] = field(default_factory=list)


def apply(table: Table, batch: Batch, generation: int, finish: Callable[[UsageRecord], T]) -> Metered[T] | None:
    """Update `table` and return the outputs, or None if this batch has been applied before.

    `finish` prepares a record for its destination. If it or a rule raises, that one observation is
    rejected and leaves the table as it was.
    """
    progress_key = _PROGRESS_KEY + batch.topic_id.encode()
    if (stored := table.get(progress_key)) is None:
        progress = Progress(topic=batch.topic, topic_id=batch.topic_id, counts=Counts())
    else:
        progress = PROGRESS.unpack(stored)
    if (batch.offset, batch.part) <= progress.high_water:
        return None
    out: Metered[T] = Metered(progress)

    def reject(stage: str, line: int, reason: str, text: str | None) -> None:
        out.rejects.append(
            Reject(
                stage=stage, generation=generation, reporter=batch.reporter, source=batch.source,
                topic=batch.topic, topic_id=batch.topic_id, offset=batch.offset, file=batch.file,
                line=line or None, reason=reason, text=text,
            )
        )  # fmt: skip

    for row in batch.unreadable:
        reject("intake", row.line, row.reason, row.text)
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
                out.records.append(finish(record_of(seen.key, after, generation, batch.reporter, batch.source, origin)))
        except (SetupError, MemoryError):
            raise
        except Exception as error:
            reject("meter", seen.line, f"{seen.key} could not be metered: {error!r}"[:1000], None)
            continue
        verdicts.append(verdict)
        if value is not None:
            table[key] = value

    counted = Counts(steps=batch.steps, non_final=batch.non_final, rejected=len(out.rejects))
    for verdict in Verdict:
        setattr(counted, verdict.value, verdicts.count(verdict))
    progress.counts = Counts.total((progress.counts, counted))
    progress.high_water = batch.offset, batch.part
    if batch.part == 0:
        _follow_poll(progress, batch.poll)
    table[progress_key] = PROGRESS.pack(progress)
    return out


def _follow_poll(progress: Progress, poll: Poll | None) -> None:
    """A poll is complete once all its chunks have come in order, each of them readable."""
    if poll and (poll.chunk == 0 or (poll.id, poll.chunk) == (progress.poll_id, progress.next_chunk)):
        progress.poll_id, progress.next_chunk = poll.id, poll.chunk + 1
        if poll.last:
            progress.last_complete_poll = max(poll.time, progress.last_complete_poll or 0)
    else:
        progress.poll_id, progress.next_chunk = None, 0
