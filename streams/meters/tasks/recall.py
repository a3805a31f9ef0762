"""Make a task's records again from its state, which keeps only their digests."""

from coretally._runtime.errors import BadDataError
from coretally._schemas.record import UsageRecord
from coretally._streams.base import Recall
from coretally._streams.meters.tasks.driver import KeyMeter
from coretally._streams.meters.tasks.tracking import BilledTask, KeyContext, TaskUsage, digest_of


class _Recalling(KeyContext):
    """Makes the records that have been billed, and no others."""

    def bill(self, suffix: object, before: BilledTask | None, usage: TaskUsage) -> BilledTask:
        if before is None:
            return BilledTask(1, b"")
        if before.digest != digest_of(usage):
            raise BadDataError(f"the state of {self.key} no longer gives what was billed")
        self.records.append(self._record(suffix, before.revision, usage))
        return before


def recall_task(meter: KeyMeter, entry: Recall) -> list[UsageRecord]:
    """Meter a copy of the state with no view, at a time before any limit. Raises if a record would differ."""
    context = _Recalling(
        entry.key, entry.generation, entry.reporter, entry.source, entry.rules, 0, entry.origin, entry.stored, None
    )
    meter(context, None)
    return context.records
