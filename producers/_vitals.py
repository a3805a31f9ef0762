"""How one source is doing, as its heartbeats tell the centre."""

import threading
import time
from collections.abc import Callable
from importlib.metadata import version

from coretally.producers._spool import Spool
from coretally.schemas._heartbeat import ERROR_CHARS, Heartbeat


class Vitals:
    """`news` is set by what is worth a heartbeat before the next is due."""

    def __init__(self, spool: Spool | None, news: threading.Event, clock: Callable[[], float] = time.time) -> None:
        self._spool, self._news, self._clock = spool, news, clock
        self._cursor: int | None = None
        self._failing: set[str] = set()
        self._last_error: tuple[str, int] | tuple[None, None] = None, None

    def polled(self, cursor: int | None, trouble: str | None = None) -> None:
        """`cursor` is the time up to which the source has now been read, if that has moved."""
        first, self._cursor = self._cursor is None, cursor or self._cursor
        self.failed("poll", trouble) if trouble else self.recovered("poll")
        if first and cursor:
            self._news.set()

    def failed(self, work: str, cause: str) -> None:
        self._last_error = cause.encode(errors="replace").decode()[:ERROR_CHARS], int(self._clock())
        if work not in self._failing:
            self._failing.add(work)
            self._news.set()

    def recovered(self, work: str) -> None:
        if work in self._failing:
            self._failing.discard(work)
            self._news.set()

    def heartbeat(self, interval: float | None) -> Heartbeat:
        error, error_time = self._last_error
        return Heartbeat(
            version=version("coretally"), time=int(self._clock()), interval=interval, cursor=self._cursor,
            failing=bool(self._failing),
            last_error=error, last_error_time=error_time, spooled_chunks=len(self._spool or ()),
            spooled_bytes=self._spool.size if self._spool else 0,
        )  # fmt: skip
