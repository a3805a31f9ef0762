"""All that is known of one TES task, and how a new view changes it. Table values hold this; only append to it."""

from msgspec import Struct

from coretally._errors import BadDataError
from coretally.streams._tes.view import AttemptView, TaskView
from coretally.streams._tracking import LOST, Billed

TERMINAL = ("COMPLETE", "CANCELED")
FAILED = ("EXECUTOR_ERROR", "SYSTEM_ERROR", "PREEMPTED", LOST)  # a task can come back from these
FINAL = (*TERMINAL, *FAILED)
_MOST_ATTEMPTS = 200


class Attempt(Struct, array_like=True):
    identity: int  # the start that it had when it was first seen
    start: int
    end: int | None = None  # as the server gave it
    last_executor: int | None = None
    sighted: int | None = None  # when it was last known not to have ended
    executors: int = 0
    exit_code: int | None = None
    metadata: dict[str, str] = {}
    state: str | None = None  # the final state that it brought the task to, if that was seen
    followed: bool = False  # by another attempt
    billed: Billed | None = None
    estimate: int | None = None  # the end that it was billed with, for want of the server's


class Task(Struct, array_like=True):
    created: int | None
    first_offset: int
    state: str = "UNKNOWN"
    since: int = 0  # when that state was first seen
    entered: int = 0  # the same, but for a task that was in it at first sight, the latest time that it showed
    seen: int = 0
    sequence: int = 0
    attempts: list[Attempt] = []
    name: str | None = None
    tags: dict[str, str] = {}
    cores: int | None = None
    memory_bytes: int | None = None
    preemptible: bool | None = None
    slurm_cluster: str | None = None
    workflow: str | None = None  # once set it stays, whatever the rules become
    slot: str | None = None
    announced: bytes = b""  # the digest of its last unit
    announced_state: str = ""


def update(task: Task, view: TaskView, now: int) -> None:
    """A view that is behind what is known can fill gaps, but changes nothing."""
    if task.attempts and task.state not in FINAL and view.unchanged_until:
        last = task.attempts[-1]
        last.sighted = max(last.sighted or 0, view.unchanged_until)
    if view.gone:
        if task.state not in FINAL:
            _enter(task, LOST, now)
            task.seen = max(task.seen, now)
            if task.attempts and not task.attempts[-1].followed and not task.attempts[-1].billed:
                task.attempts[-1].state = LOST
        return

    behind = _is_behind(task, view, now)
    task.created, task.name, task.tags = task.created or view.created, task.name or view.name, view.tags | task.tags
    task.cores, task.memory_bytes = task.cores or view.cores, task.memory_bytes or view.memory_bytes
    task.preemptible = task.preemptible or view.preemptible
    task.slurm_cluster = task.slurm_cluster or view.slurm_cluster
    if not behind:
        shown = [time for seen in view.attempts for time in (seen.start, seen.end, seen.last_executor) if time]
        _enter(task, view.state, now, None if task.since else max(shown, default=view.created))
        task.seen = max(task.seen, now)
    for seen in view.attempts:
        _merge(task, seen, view.state, now, behind=behind)
    for attempt in task.attempts[:-1]:
        attempt.followed = True


def _enter(task: Task, state: str, now: int, shown: int | None = None) -> None:
    if state != task.state or not task.since:
        task.state, task.since, task.entered = state, now, shown or now


def _is_behind(task: Task, view: TaskView, now: int) -> bool:
    """By its content where that tells, because an imported file may be of any age."""
    if task.state in TERMINAL and view.state != task.state:
        return True
    if not task.attempts:
        return now < task.seen and view.state not in TERMINAL and not view.attempts
    if not view.attempts:
        return task.state in FINAL or view.state not in FINAL
    known, seen = task.attempts[-1], view.attempts[-1]
    if not _is_same(known, seen):
        return seen.start < known.start
    if known.end is None and seen.end is not None:
        return False
    return (now < task.seen and view.state not in TERMINAL) or (known.end is not None and seen.end is None)


def _is_same(known: Attempt, seen: AttemptView) -> bool:
    """An attempt may first have been known only by its executors."""
    return seen.start in (known.identity, known.start) or seen.first_executor == known.identity


def _merge(task: Task, seen: AttemptView, state: str, now: int, *, behind: bool) -> None:
    attempt = next((known for known in task.attempts if _is_same(known, seen)), None)
    if attempt is None:
        if len(task.attempts) >= _MOST_ATTEMPTS:
            raise BadDataError(f"the task has more than {_MOST_ATTEMPTS} attempts")
        attempt = Attempt(seen.start, seen.start)
        task.attempts = sorted([*task.attempts, attempt], key=lambda known: known.start)
    elif behind and (attempt.end is not None or seen.end is None):
        return
    if (place := task.attempts.index(attempt)) and seen.earlier_end:
        earlier = task.attempts[place - 1]
        if earlier.end is None and earlier.start <= seen.earlier_end:
            earlier.end = seen.earlier_end

    moved = seen.end is not None and seen.end != attempt.end
    attempt.start, attempt.end = min(attempt.start, seen.start), seen.end or attempt.end
    attempt.followed |= seen.followed
    attempt.metadata = attempt.metadata | seen.metadata
    if seen.executors >= attempt.executors:
        attempt.executors, attempt.last_executor = seen.executors, seen.last_executor
        attempt.exit_code = attempt.exit_code if seen.exit_code is None else seen.exit_code
    if seen.followed:
        return
    if state not in FINAL:
        attempt.sighted = max(attempt.sighted or 0, now)
        attempt.state = attempt.state if attempt.billed else None
    elif moved or attempt.state in (None, LOST) or attempt.billed is None or state == "COMPLETE":
        attempt.state = state  # but not when a revived task is cancelled in the queue, with the old times still shown
