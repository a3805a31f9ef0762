"""The accounting of a source whose rows are finished runs of batch jobs."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from coretally._runtime.errors import BadDataError
from coretally._schemas.control.accounts import TEXT_LIMIT_CHARS, Counts
from coretally._schemas.raw.rows import OpenRows, Rows, Unreadable
from coretally._schemas.record import UsageRecord
from coretally._streams.base import Accounting, Recall
from coretally._streams.batch import Batch
from coretally._streams.meters.amounts import check_amounts, check_size, check_times
from coretally._streams.meters.jobs.driver import drive, recall_run
from coretally._streams.meters.jobs.rules import RunRules
from coretally._streams.meters.jobs.run import Observation, Run
from coretally._streams.meters.open_work.listing import SERIES_CHARS, Listing, OpenRun
from coretally._streams.meters.work import Work

_BAD_ROW = (BadDataError, ValueError, TypeError, LookupError, ArithmeticError, msgspec.MsgspecError)


class FinishedJobs(RunRules, Accounting):
    """One record for each run. `parse` fills a batch's `runs`, under keys that start `REPORTER:KIND:`."""

    record_kind = "job"
    wall_basis = "the job's elapsed time, as the scheduler gave it"

    def apply(self, work: Work[Any]) -> Counts:
        return drive(self, work)

    def summary(self, counts: Counts) -> str:
        return str(counts)

    def seeded_prefixes(self, reporter: str, source: str) -> tuple[bytes, ...]:
        return (f"{reporter}:{self.kind}:".encode(),)

    def recall(self, entry: Recall) -> list[UsageRecord]:
        return recall_run(self, entry)


class BatchSystem(FinishedJobs):
    """A system that publishes `Rows`, one for each run. It needs only `run_of`."""

    @abstractmethod
    def run_of(self, row: dict[str, Any]) -> Run | None:
        """Read one row, or return None if its run has not finished. Raising sets the row aside."""

    def running_of(self, row: dict[str, Any], now: int) -> Run | None:
        """Read a row that `RunningRows` listed as if its run had ended at `now`, or return None if it holds nothing.

        The run must have the identity that it will have when it ends.
        """
        raise BadDataError(f"the centre does not read running jobs of {self.kind}")

    def identity_of(self, run: Run) -> str:
        """Return what tells this run from all others of its source.

        It is part of the record's id, so never change it.
        """
        if run.submit is None:
            raise BadDataError("the row has no time of submission, which is part of a run's identity")
        return f"{run.job_id}:{run.submit}"

    def parse(self, empty: Batch, body: Rows, *, strict_identity: bool) -> Batch:
        if len(body.lines) != len(body.rows):
            raise BadDataError("the chunk does not give a line for each row")
        if isinstance(body, OpenRows):
            return self._listed(empty, body)
        batch = replace(empty, runs=[], unreadable=list(body.unreadable), partial=not body.complete)
        prefix = f"{empty.reporter}:{self.kind}:{body.source}:"
        for index, (line, row) in enumerate(zip(body.lines, body.rows, strict=True)):
            try:
                if run := self.run_of(row):
                    key, run = prefix + self.identity_of(run), _checked(run, empty.received)
                    batch.runs.append(Observation(key, index, line, run))
                else:
                    batch.non_final += 1
            except _BAD_ROW as error:
                batch.unreadable.append(_set_aside(line, row, error))
        batch.unreadable.sort(key=lambda row: row.line)
        return batch

    def _listed(self, empty: Batch, body: OpenRows) -> Batch:
        if empty.poll is None or len(body.series) > SERIES_CHARS:
            raise BadDataError("the listing has no time, or its series has no valid name")
        listing = Listing(body.series, body.number, [], [])
        batch = replace(empty, listing=listing, unreadable=list(body.unreadable), partial=True)
        prefix = f"{empty.reporter}:{self.kind}:{body.source}:"
        for index, (line, row) in enumerate(zip(body.lines, body.rows, strict=True)):
            try:
                if run := self.running_of(row, empty.poll.time):
                    seen = Observation(prefix + self.identity_of(run), index, line, _checked(run, empty.received))
                    if body.gone:
                        listing.gone.append(seen.key)
                    else:
                        listing.runs.append(OpenRun("running", seen, self._per_second(row, run, empty.poll.time)))
            except _BAD_ROW as error:
                if not body.gone:  # that row was set aside when it was listed
                    batch.unreadable.append(_set_aside(line, row, error))
                    continue
            batch.non_final += 1
        return batch

    def _per_second(self, row: dict[str, Any], run: Run, now: int) -> dict[str, float] | None:
        """Find by how much a running job's quantities grow in a second."""
        if not run.quantities:
            return None
        now = max(now, run.start or now)  # the system's clock may be ahead
        before, after = ((each and each.quantities) or {} for each in (self.running_of(row, now + n) for n in (0, 1)))
        rates = {name: float(amount - before.get(name, 0)) for name, amount in after.items()}
        check_amounts(rates)
        return rates

    def raw_rows(self, body: Rows, record: UsageRecord) -> Iterator[tuple[int, dict[str, Any]]]:
        rows = zip(body.lines, body.rows, strict=False)
        return ((line, row) for line, row in rows if line == record.origin.line)


def _set_aside(line: int, row: dict[str, Any], error: Exception) -> Unreadable:
    reason = str(error) if isinstance(error, BadDataError) else f"the row cannot be read: {error!r}"
    return Unreadable(line, reason, str(row)[:TEXT_LIMIT_CHARS])


def _checked(run: Run, now: int | None) -> Run:
    """Return the run as the meters will decode it, if it can be true.

    A wrong type would otherwise cost them its whole batch.
    """
    run = msgspec.msgpack.decode(msgspec.msgpack.encode(run), type=Run)
    amounts = {"wall_seconds": run.wall_seconds, "cores": run.cores, "gpus": run.gpus, "cpu_ms": run.cpu_ms}
    check_amounts(amounts | (run.quantities or {}))
    check_size(run.cores, run.gpus)
    check_times(run.submit, run.start, run.end, run.wall_seconds, now)
    return replace(run, quantities=run.quantities or None)
