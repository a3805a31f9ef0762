"""What the rules of a tracked source work with: one key's stored state, and the records that they make of it."""

from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Annotated

import msgspec
from msgspec import UNSET, Meta, Struct, UnsetType
from msgspec.structs import replace

from coretally._runtime.errors import BadDataError
from coretally._schemas.control.rules import Rules
from coretally._schemas.open_work.messages import Accrual, Standing, rates_of
from coretally._schemas.record import Origin, UsageRecord
from coretally._schemas.times import CLOCK_SLACK, EARLIEST, SECOND, moment, seconds
from coretally._streams.meters.amounts import CLOCK_STEP_SECONDS, check_amounts, check_times, with_memory
from coretally._streams.workflows.snapshot import TaskSnapshot

LOST = "LOST"  # the native state of something that its source stopped reporting before it ended
Text = Annotated[str, Meta(max_length=200, pattern=r"^[^\x00]*\Z")]
Count = Annotated[int, Meta(ge=0, le=1_000_000)]


class BilledTask(Struct, frozen=True, array_like=True):
    """The revision and digest of a task's last record, by which a correction is detected."""

    revision: int
    digest: bytes


class TaskUsage(Struct, frozen=True, kw_only=True):
    """What a task's record says. Times are microseconds."""

    job_id: str
    name: str | None
    state: str | None
    exit_code: str | None = None
    user: str | None
    group: str | None
    project: str | None = None
    workflow_id: str | None
    submit: int | None
    start: int | None
    end: int | None
    wall: int | None
    cores: int | None = None
    gpus: int | None
    memory_requested_bytes: int | None = None
    memory_peak_bytes: int | None = None
    billed_elsewhere: bool
    attributes: dict[str, str]
    quantities: dict[str, float] | UnsetType = UNSET  # not encoded if unset, so stored digests stay the same
    per_second: dict[str, int] | UnsetType = UNSET  # further quantities, as what it adds to each in a second
    millicores: int | UnsetType = UNSET  # if it can hold part of a core. `cores` is then this, rounded up
    queue: str | UnsetType = UNSET
    partial: bool | UnsetType = UNSET


@dataclass(slots=True)
class KeyContext:
    """What a source's rules may know of one key, and what they give back. If they raise, none of it counts."""

    key: str
    generation: int
    reporter: str
    source: str
    rules: Rules
    time: int  # of the poll, in microseconds
    origin: Origin
    stored: bytes | None
    due: int | None  # when a complete poll is to meter the key again, with no view
    poll_id: str = ""
    from_file: bool = False
    last_poll: int = 0  # the time of the source's last complete poll before this one, if there was one
    records: list[UsageRecord] = field(default_factory=list)
    snapshots: list[TaskSnapshot] = field(default_factory=list)

    def bill(self, suffix: object, before: BilledTask | None, usage: TaskUsage) -> BilledTask:
        """Make a record, or a correction if the usage differs from what was billed `before`."""
        digest = digest_of(usage)
        if before and before.digest == digest:
            return before
        billed = BilledTask(before.revision + 1 if before else 1, digest)
        self.records.append(self._record(suffix, billed.revision, usage))
        return billed

    def accrual(self, suffix: object, standing: Standing, usage: TaskUsage, *, grows: bool = False) -> Accrual:
        """Describe work that will be billed under this suffix. If it `grows`, each complete poll carries it forward."""
        rates = rates_of(self._record(suffix, 1, replace(usage, wall=SECOND, quantities=UNSET))) if grows else None
        return Accrual(standing=standing, record=self._record(suffix, 1, usage), per_second=rates)

    def _record(self, suffix: object, revision: int, usage: TaskUsage) -> UsageRecord:
        wall, core_seconds = seconds(usage.wall), seconds(times(usage.cores, usage.wall))
        quantities = usage.quantities or {}
        if wall is not None and usage.per_second:
            quantities = quantities | {name: held * wall for name, held in usage.per_second.items()}
        if wall is not None and usage.millicores is not UNSET:
            core_seconds = usage.millicores * wall / 1000
        check_amounts(quantities)
        return UsageRecord(
            record_id=f"{self.key}:{suffix}", generation=self.generation, revision=revision,
            change="created" if revision == 1 else "corrected", reporter=self.reporter, site=self.reporter,
            source=self.source, kind="task", job_id=usage.job_id, name=usage.name, queue=usage.queue or None,
            state=usage.state, exit_code=usage.exit_code, user=usage.user, group=usage.group, project=usage.project,
            vo=None, workflow_id=usage.workflow_id, submit_time=moment(usage.submit), start_time=moment(usage.start),
            end_time=moment(usage.end), partial=bool(usage.partial), wall_seconds=wall, cores=usage.cores,
            core_seconds=core_seconds, gpus=usage.gpus,
            gpu_seconds=seconds(times(usage.gpus, usage.wall)), cpu_seconds=None, cpu_basis="unknown",
            memory_requested_bytes=usage.memory_requested_bytes, memory_peak_bytes=usage.memory_peak_bytes,
            billed_elsewhere=usage.billed_elsewhere, supersedes=(),
            attributes={name: value for name, value in usage.attributes.items() if value}, origin=self.origin,
            quantities=with_memory(quantities, usage.memory_requested_bytes, wall),
        )  # fmt: skip


def digest_of(usage: TaskUsage) -> bytes:
    return blake2b(msgspec.msgpack.encode(usage, order="deterministic"), digest_size=8).digest()


def times(held: int | None, wall: int | None) -> int | None:
    """Multiply cores or GPUs by a wall time. None if either is unknown."""
    return None if held is None or wall is None else held * wall


def check_run(submit: int | None, start: int, end: int | None) -> None:
    """Raise BadDataError if a run's times, in microseconds, contradict each other or span too long."""
    check_times(submit and submit // SECOND, start // SECOND, end and end // SECOND, None, None)
    if submit is not None and (early := (submit - start) // SECOND) > CLOCK_STEP_SECONDS:
        raise BadDataError(f"it started {early:,} seconds before it was created")


def plausible(time: int, now: int, what: str) -> int | None:
    """Return the time, or None if it stands for "unset". Raises BadDataError if it is too far after the poll."""
    if time > now + CLOCK_SLACK:
        raise BadDataError(f"{what} is {(time - now) // SECOND // 86400:,} or more days after the poll")
    return time if time >= EARLIEST else None
