"""How far a long command has come: a bar in a terminal, and otherwise a log line now and then."""

import contextlib
import sys
import time
from collections.abc import Callable, Iterator

import structlog

log = structlog.get_logger()

_LOG_SECONDS = 5


@contextlib.contextmanager
def progress(unit: str) -> Iterator[Callable[[int, int], None]]:
    """Call what it yields with how many are done, and how many there are."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    if sys.stderr.isatty():
        columns = *Progress.get_default_columns(), MofNCompleteColumn()
        with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
            task = bar.add_task(unit, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    log_at = 0.0

    def report(done: int, total: int) -> None:
        nonlocal log_at
        if done < total and time.monotonic() >= log_at:
            log.info("working", unit=unit, done=done, total=total, percent=100 * done // total)
            log_at = time.monotonic() + _LOG_SECONDS

    yield report
