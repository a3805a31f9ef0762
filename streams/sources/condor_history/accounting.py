"""The accounting of an HTCondor access point's jobs."""

from typing import Any

from msgspec.structs import astuple, replace

from coretally._schemas.control.accounts import Counts
from coretally._schemas.quantities import GPU_TYPES, MEMORY, NODE
from coretally._schemas.record import ATTEMPT, UsageRecord
from coretally._streams.base import Recall
from coretally._streams.meters.jobs.accounting import BatchSystem
from coretally._streams.meters.jobs.rules import plain_snapshot
from coretally._streams.meters.jobs.run import Run
from coretally._streams.meters.work import Work
from coretally._streams.sources.condor_history import ads, meter
from coretally._streams.sources.condor_history.ads import BASES, BASIS, GLOBAL_ID, GPU_TYPE, NUMBER, SLOTS
from coretally._streams.workflows.snapshot import TaskSnapshot


class CondorAccounting(BatchSystem):
    kind = "condor-history"
    version = 1
    details = ads.DETAILS
    wall_basis = "the attempt's share of the job's RemoteWallClockTime, or the time until its epoch was written"

    run_of = staticmethod(ads.finished)
    running_of = staticmethod(ads.running)

    def identity_of(self, run: Run) -> str:
        return f"{run.job_id}:{run.details[GLOBAL_ID]}{ATTEMPT}{run.details[NUMBER]}"

    def apply(self, work: Work[Any]) -> Counts:
        return meter.drive(self, work)

    def recall(self, entry: Recall) -> list[UsageRecord]:
        return meter.recall_attempt(self, entry)

    def summary(self, counts: Counts) -> str:
        return (
            f"{sum(astuple(counts)) - counts.slices:,} ads: {counts.changes:,} with news of an attempt, "
            f"{counts.duplicates:,} duplicates, {counts.conflicts:,} conflicts, {counts.non_final:,} not finished, "
            f"{counts.rejected:,} set aside; {counts.slices:,} records and corrections"
        )

    def is_billed_elsewhere(self, run: Run) -> bool:
        """Whether the job was routed, so that its copy is billed, or ran on the access point itself."""
        return run.queue in ads.NO_SECOND_CHARGE

    def quantities_of(self, run: Run, attributes: dict[str, str]) -> dict[str, float]:
        if (wall := run.wall_seconds) is None:
            return {}
        quantities = {NODE.name: float(wall * int(run.details[SLOTS] or 1))}
        if run.memory_requested_bytes is not None:
            quantities[MEMORY.name] = float(wall * run.memory_requested_bytes)
        if run.gpus and run.details[GPU_TYPE]:
            quantities[GPU_TYPES.name_of(run.details[GPU_TYPE])] = float(wall * run.gpus)
        return quantities

    def without_guesses(self, view: Run, other: Run) -> Run:
        """Drop from the lesser of two views all that the better one states."""
        if _rank(view) >= _rank(other):
            return view
        pairs = zip(astuple(view), astuple(other), strict=True)
        kept: list[Any] = [own if better is None else None for own, better in pairs]
        details = tuple("" if better else own for own, better in zip(view.details, other.details, strict=True))
        return replace(Run(*kept), job_id=view.job_id, exit_code=None, details=details)

    def is_in_history(self, run: Run) -> bool:
        return run.details[BASIS] == "history"

    def snapshot_of(
        self, key: str, run: Run, reporter: str, source: str, sequence: int, now: int | None, *, news: bool
    ) -> TaskSnapshot:
        if run.state != ads.COMPLETED:
            return plain_snapshot(key, run, reporter, source, sequence, "aborted", news)
        state = "done" if run.exit_code in (None, "0") else "error"
        return plain_snapshot(key, run, reporter, source, sequence, state, news)  # type: ignore[arg-type]


def _rank(view: Run) -> tuple[int, int]:
    """Order an attempt's views. A shadow can write two epochs, and the later stands."""
    basis = view.details[BASIS]
    return BASES.index(basis), (view.end or 0) if basis == "epoch" else 0


ACCOUNTING = CondorAccounting()
