"""The centre's half of the source contract: how a source's raw chunks become records."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from typing import Any, ClassVar, Literal, NamedTuple

from coretally._runtime.errors import BadDataError
from coretally._schemas.control.accounts import Counts
from coretally._schemas.control.rules import Rules
from coretally._schemas.raw.chunk import Body
from coretally._schemas.raw.rows import Rows
from coretally._schemas.record import Origin, UsageRecord
from coretally._streams.batch import Batch
from coretally._streams.meters.state import Table
from coretally._streams.meters.work import Work


class Recall(NamedTuple):
    """An entry of the table whose records are to be made again, and what they say that the entry does not."""

    key: str
    stored: bytes
    generation: int
    reporter: str
    source: str
    rules: Rules
    origin: Origin


class Accounting(ABC):
    """A source's parser and accounting rules. They do no I/O and read no clock.

    A source does not subclass this directly. It picks its meter by subclassing `FinishedJobs` (or the simpler
    `BatchSystem`), `TrackedTasks` or `SampledSlots`.
    """

    kind: ClassVar[str]
    # Raise it when the same raw data must give other records. Metering goes on, and notes the offset of the change.
    version: ClassVar[int]
    bodies: ClassVar[tuple[type, ...]] = (Rows,)
    layout: ClassVar[int] = 1  # the latest layout of Rows that it reads
    record_kind: ClassVar[Literal["job", "pilot", "task"]]
    wall_basis: ClassVar[str] = "the time for which it ran"  # what `explain` says that wall_seconds is
    why_no_withdrawal: ClassVar[str] = ""  # set it if one row bears on other work than its own run, task or slot

    def check_body(self, body: Body) -> None:
        """Raise BadDataError if a chunk, which any site may have written, cannot be used as a whole."""
        if not isinstance(body, self.bodies):
            raise BadDataError(f"the chunk is not in the format of {self.kind}")
        if isinstance(body, Rows) and body.layout > self.layout:
            raise BadDataError(
                f"the chunk has layout {body.layout} of {self.kind}, and the centre reads up to {self.layout}; "
                "upgrade it, and then replay"
            )

    @abstractmethod
    def parse(self, empty: Batch, body: Any, *, strict_identity: bool) -> Batch:
        """Return `empty` with every row of the body in it: as an observation, as a count, or set aside.

        With `strict_identity`, a row whose identity is uncertain is set aside, because it could later be billed
        again under another. Raises BadDataError if the chunk as a whole cannot be used.
        """

    @abstractmethod
    def apply(self, work: Work[Any]) -> Counts:
        """Apply a batch to the table, put what it gives in `work.out`, and count its rows."""

    @abstractmethod
    def raw_rows(self, body: Any, record: UsageRecord) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yield the line and the values of each row of the body that the record was made from."""

    @abstractmethod
    def summary(self, counts: Counts) -> str:
        """Say what became of the rows, for `coretally meter`."""

    def may_list(self, body: Any, numbers: Set[str]) -> bool:
        """Whether the body may bear on a job with one of these numbers. It spares a withdrawal from parsing others."""
        return True

    def unbilled(self, table: Table) -> str | None:
        """Say what the table still waits for, if anything, at the end of `coretally meter`."""
        return None

    def seeded_prefixes(self, reporter: str, source: str) -> tuple[bytes, ...]:
        """Return the prefixes of the table keys that a replay copies from the live generation when raw data is lost."""
        return ()

    def recall(self, entry: Recall) -> list[UsageRecord]:
        """Make again the current records that one of those entries has billed, before the map rules."""
        return []


def kind_of(record_id: str) -> str:
    """The kind of source that made a record, which is the second part of its id."""
    return record_id.partition(":")[2].partition(":")[0]
