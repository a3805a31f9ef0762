"""Keep a view fresh on a thread: for up to a fifth of the time while someone looks at it, and else for a tenth."""

import threading
import time
from collections.abc import Callable
from enum import Enum, auto

import duckdb
import structlog
from confluent_kafka import KafkaException

from coretally import _pulse
from coretally._errors import CoretallyError, TransientError

log = structlog.get_logger()

_LOOKING_SECONDS = 30  # after a request
_LAZY_SECONDS = 5
_FIRST_ANSWER_SECONDS = 0.3


class Outcome(Enum):
    SAME = auto()
    CHANGED = auto()
    UNFINISHED = auto()


class Chore:
    """`version` grows with each change of the view, or of its `trouble`."""

    def __init__(
        self, what: str, work: Callable[[], Outcome], gap: float, end: Callable[[], None] | None = None
    ) -> None:
        self._what, self._work, self._gap, self._end = what, work, gap, end
        self._wake, self._turned, self._looked_at = threading.Event(), threading.Event(), float("-inf")
        self._stopping = False
        self.thread = threading.Thread(target=self._repeat, daemon=True)
        self.version, self.as_of = 0, 0.0
        self.trouble: str | None = f"{what} is still being read"

    def stop(self) -> None:
        self._stopping = True
        self._wake.set()

    def look(self) -> bool:
        """Whether nobody had been looking."""
        idle, self._looked_at = not self._is_watched, time.monotonic()
        if idle:
            self._turned.clear()
            self._wake.set()
        return idle

    def freshen(self) -> None:
        """For a request. The first after a quiet time waits a moment for a new turn."""
        if self.look():
            self._turned.wait(_FIRST_ANSWER_SECONDS)

    def require(self) -> None:
        self.freshen()
        if self.trouble:
            raise TransientError(self.trouble)

    @property
    def _is_watched(self) -> bool:
        return time.monotonic() - self._looked_at < _LOOKING_SECONDS

    def _repeat(self) -> None:
        while not self._stopping:
            self._wake.clear()
            began = time.time()
            outcome = self._turn(began)
            self._turned.set()
            took = max(0, time.time() - began) if self.trouble is None else 0
            rest = max(self._gap, 4 * took) if self._is_watched else max(_LAZY_SECONDS, 9 * took)
            _pulse.met(f"{self._what} is not being refreshed", rest)
            self._wake.wait(took / 4 if outcome is Outcome.UNFINISHED else rest)
        if self._end:
            self._end()

    def _turn(self, began: float) -> Outcome:
        trouble = None
        try:
            outcome, self.as_of = self._work(), began
        except CoretallyError as error:
            outcome, trouble = Outcome.SAME, str(error)
        except (KafkaException, duckdb.Error, OSError) as error:
            outcome, trouble = Outcome.SAME, f"cannot read {self._what}: {error}"
        if trouble and trouble != self.trouble and self.as_of and not self._stopping:
            log.warning("the dashboard is out of date", cause=trouble)
        self.version += outcome is not Outcome.SAME or trouble != self.trouble
        self.trouble = trouble
        return outcome
