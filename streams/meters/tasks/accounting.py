"""The accounting of a source whose tasks are followed from one state to the next."""

import contextlib
from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

import msgspec
from msgspec.structs import replace

from coretally._runtime.errors import BadDataError
from coretally._schemas.control.accounts import Counts
from coretally._schemas.open_work.messages import Accrual
from coretally._schemas.raw.rows import NamedRows, Unreadable
from coretally._schemas.record import UsageRecord
from coretally._schemas.times import SECOND
from coretally._streams.base import Accounting, Recall
from coretally._streams.batch import Batch
from coretally._streams.meters.state import Table
from coretally._streams.meters.tasks.driver import DUE_PREFIX, drive
from coretally._streams.meters.tasks.recall import recall_task
from coretally._streams.meters.tasks.share import TrackedShare
from coretally._streams.meters.tasks.tracking import KeyContext
from coretally._streams.meters.work import Work

_LONGEST_ID = 300
_BAD_ROW = (msgspec.ValidationError, BadDataError, OverflowError)


class TrackedTasks(Accounting):
    """Each row has an `id`, and is read as a view. The views of one id are metered in order, against its state."""

    record_kind = "task"
    view: ClassVar[type[msgspec.Struct]]  # it has the fields `id` and `line`
    awaited: ClassVar[str] = "tasks that still wait for their end"  # those whose `due` time is set

    @abstractmethod
    def read(self, row: dict[str, Any], line: int, body: Any, now: int) -> Any:
        """Make a view of a row. `now` is the poll's time in microseconds. Raising BadDataError sets the row aside."""

    @abstractmethod
    def meter(self, context: KeyContext, view: Any) -> None:
        """Apply a view to one key's state. The view is None when the key's `due` time has passed."""

    def accruing(self, context: KeyContext) -> list[Accrual]:
        """List, by `context.accrual`, the work in the key's stored state that has begun and has not been billed."""
        return []

    def salvage(self, row: dict[str, Any], line: int, body: Any, now: int) -> Any:
        """Make a view, marked `salvaged`, of what can be trusted in a row that was set aside. None if nothing can."""
        return None

    def parse(self, empty: Batch, body: NamedRows, *, strict_identity: bool) -> Batch:
        if len(body.lines) != len(body.rows):
            raise BadDataError("the chunk does not give a line for each row")
        assert empty.poll
        now, views, unreadable = empty.poll.time * SECOND, [], list(body.unreadable)
        refused = []
        for line, row in zip(body.lines, body.rows, strict=True):
            try:
                views.append(self.read(row, line, body, now))
            except _BAD_ROW as error:
                unreadable.append(Unreadable(line, f"{str(row.get('id'))[:200]}: {error}", None))
                refused.append(str(row.get("id"))[:_LONGEST_ID])
                with contextlib.suppress(*_BAD_ROW):
                    if view := self.salvage(row, line, body, now):
                        views.append(view)
        unreadable.sort(key=lambda row: row.line)
        share = TrackedShare(self.kind, views, body.complete, body.close)
        prefix = share.prefix(empty.reporter, empty.source)
        return replace(empty, tracked=share, unreadable=unreadable, refused=[prefix + name for name in refused])

    def views_of(self, batch: Batch) -> list[Any]:
        """The batch's views, as this source's own class."""
        return [msgspec.convert(view, self.view) for view in batch.tracked.views] if batch.tracked else []

    def apply(self, work: Work[Any]) -> Counts:
        return drive(self.meter, self.accruing, self.views_of(work.batch), work)

    def raw_rows(self, body: NamedRows, record: UsageRecord) -> Iterator[tuple[int, dict[str, Any]]]:
        rows = zip(body.lines, body.rows, strict=False)
        return ((line, row) for line, row in rows if row.get("id") == record.job_id)

    def summary(self, counts: Counts) -> str:
        return counts.of_tasks()

    def unbilled(self, table: Table) -> str | None:
        if count := sum(1 for _ in table.under(DUE_PREFIX)):
            return f"{self.awaited}, and so are not billed: {count:,}. --close bills them by estimate"
        return None

    def seeded_prefixes(self, reporter: str, source: str) -> tuple[bytes, ...]:
        prefix = f"{reporter}:{self.kind}:{source}:".encode()
        return prefix, DUE_PREFIX + prefix

    def recall(self, entry: Recall) -> list[UsageRecord]:
        return recall_task(self.meter, entry)
