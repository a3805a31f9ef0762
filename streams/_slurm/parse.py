"""Account for every row of a raw chunk: as part of an observation, as unfinished, or as set aside."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from operator import itemgetter

from coretally._errors import BadDataError
from coretally._sacct.fields import OPEN_STATES, id_column_of, job_of_step
from coretally.schemas._accounts import TEXT_LIMIT_CHARS
from coretally.schemas._raw import SacctBody, SacctJson, SacctRows, Unreadable
from coretally.streams._slurm import from_json, job, steps
from coretally.streams._slurm.run import Observation
from coretally.streams._slurm.steps import Step
from coretally.streams._slurm.times import stamps_in

Row = tuple[str, ...]

# A run cannot enter the ledger without one column from each of these groups.
_NEEDED = (
    ("Submit",),
    ("State",),
    ("Start",),
    ("End",),
    ("ElapsedRaw", "Elapsed", "Suspended"),
    ("AllocCPUS", "NCPUS", "AllocTRES"),
)

_RESAVED = re.compile(r"\d+\.(0|\d+E\+\d+)")


@dataclass(slots=True)
class Parsed:
    observations: list[Observation] = field(default_factory=list)
    unreadable: list[Unreadable] = field(default_factory=list)
    steps: int = 0
    non_final: int = 0


def missing_columns(body: SacctBody) -> list[str]:
    fields = body.fields if isinstance(body, SacctRows) else from_json.FIELDS
    return [group[0] for group in _NEEDED if not any(name in fields for name in group)]


def parse(body: SacctBody, reporter: str, *, ledger: bool = True) -> Parsed:
    """Raises BadDataError if the chunk as a whole cannot be used. For `ledger`, see JobReader."""
    if len(body.lines) != len(body.rows):
        raise BadDataError("the chunk does not give a line for each row")
    if ledger and (missing := missing_columns(body)):
        raise BadDataError(f"the chunk has no {', '.join(missing)}")
    parsed = Parsed(unreadable=list(body.unreadable))
    if isinstance(body, SacctJson):
        table = _Table(body, reporter, from_json.FIELDS, None, ledger, parsed)
        for index, member in enumerate(body.rows):
            try:
                rows = from_json.rows_of(member)
            except BadDataError as error:
                parsed.unreadable.append(Unreadable(body.lines[index], str(error), None))
            else:
                table.read(rows, [index] * len(rows))
    else:
        _Table(body, reporter, body.fields, body.zone, ledger, parsed).read(body.rows, range(len(body.rows)))
    parsed.unreadable.sort(key=lambda row: row.line)
    return parsed


@dataclass(slots=True)
class _Job:
    index: int
    row: Row
    steps: dict[str, Step]  # by id, so that a repeated step counts once


class _Table:
    def __init__(
        self, body: SacctBody, reporter: str, fields: Sequence[str], zone: str | None, ledger: bool, into: Parsed
    ) -> None:
        def cells(*names: str) -> Callable[[Row], Row]:
            """Picks from a row with "" appended, which stands for each column that is absent."""
            return itemgetter(*(fields.index(name) if name in fields else len(fields) for name in names))

        if "JobIDRaw" not in fields and "JobID" not in fields:
            raise BadDataError("the chunk has no JobIDRaw or JobID")
        self._parsed, self._lines, self._width = into, body.lines, len(fields)
        self._id = id_column_of(fields)
        self._job_cells, self._step_cells = cells(*job.FIELDS), cells(*steps.FIELDS)
        self._link_cells, self._status_cells = cells("DBIndex", "Submit", "End"), cells("State", "TotalCPU")
        self._stamps = stamps_in(zone)
        self._reader = job.JobReader(reporter, body.cluster, fields, self._stamps, ledger=ledger)

    def read(self, rows: Sequence[Row], indexes: Sequence[int]) -> None:
        parsed = self._parsed
        jobs: list[_Job] = []
        runs: dict[str, list[_Job]] = {}
        step_rows: list[tuple[int, Row, str]] = []
        for index, row in zip(indexes, rows, strict=True):
            if len(row) != self._width:
                self._set_aside(index, row, f"the row has {len(row)} fields where {self._width} are expected")
            elif "." in (identifier := row[self._id]) and (owner := job_of_step(identifier)) is not None:
                step_rows.append((index, (*row, ""), owner))
            else:
                jobs.append(_Job(index, (*row, ""), {}))
                runs.setdefault(identifier, []).append(jobs[-1])
        for index, row, owner in step_rows:
            try:
                self._add_step(index, row, runs.get(owner))
            except BadDataError as error:
                self._set_aside(index, row[:-1], str(error))
        for found in jobs:
            line = self._lines[found.index]
            try:
                result = self._reader.read_job(self._job_cells(found.row), found.steps.values(), line)
            except BadDataError as error:
                self._set_aside(found.index, found.row[:-1], str(error))
                continue
            if result is None:
                parsed.non_final += 1
            else:
                parsed.observations.append(Observation(result[0], found.index, line, result[1]))

    def _add_step(self, index: int, row: Row, runs: list[_Job] | None) -> None:
        if not runs:
            if self._status_cells(row)[0] not in OPEN_STATES:
                name = row[self._id][:80]
                doubt = "; if it is a job, a spreadsheet has rewritten its id" * bool(_RESAVED.fullmatch(name))
                raise BadDataError(f"step {name} has no row for its job near it{doubt}")
            self._parsed.non_final += 1
            return
        owner = runs[0] if len(runs) == 1 else self._run_of(index, row, runs)
        job_has_cpu = bool(self._status_cells(owner.row)[1].strip("0:.-"))
        owner.steps[row[self._id]] = steps.read_step(row[self._id], *self._step_cells(row), job_has_cpu=job_has_cpu)
        self._parsed.steps += 1

    def _run_of(self, index: int, step: Row, runs: list[_Job]) -> _Job:
        """sacct prints steps after their run, but a sorted file does not: DBIndex or the times decide first."""
        db_index, began, _ = self._link_cells(step)

        def holds_step(run: _Job) -> bool:
            run_index, submit, end = self._link_cells(run.row)
            if db_index:
                return run_index == db_index
            first, moment, last = (self._stamps.read(text, "Submit") for text in (submit, began, end))
            if isinstance(first, int) and isinstance(moment, int) and isinstance(last, int):
                return first <= moment <= last
            return True

        likely = [run for run in runs if holds_step(run)] or runs
        return next((run for run in reversed(likely) if run.index < index), likely[0])

    def _set_aside(self, index: int, row: Row, reason: str) -> None:
        self._parsed.unreadable.append(Unreadable(self._lines[index], reason, "|".join(row)[:TEXT_LIMIT_CHARS]))
