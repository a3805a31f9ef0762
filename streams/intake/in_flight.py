"""How much of one source may wait for the meters. It bounds how long the source can delay the others.

Costs are in rows. They are only estimates, so the limit also follows how long the meters take: it doubles while
they keep up, and halves when they do not. It starts small wherever another site could be kept waiting.
"""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple


class Bounds(NamedTuple):
    """The range of an in-flight limit in rows, and the longest metering time that counts as keeping up."""

    least: int
    most: int
    prompt_seconds: float
    starts_high: bool = False

    @property
    def first(self) -> int:
        return self.most if self.starts_high else self.least


SHARED = Bounds(500, 16_000, 2)
# For an only site, or a replay. With a short backlog the meters run dry before intake has heard that they are done.
ALONE = Bounds(16_000, 64_000, 6, starts_high=True)


class _Sent(NamedTuple):
    rows: int
    marks: Mapping[int, int]  # the last offset that its transaction wrote to each partition of `observations`
    time: float


class InFlightLimit:
    """Limits one source's unmetered rows. The last round of a chunk may exceed the limit."""

    def __init__(self) -> None:
        self._bounds, self._limit = SHARED, SHARED.first
        self._sent: deque[_Sent] = deque()
        self.unmetered = 0

    def keep_within(self, bounds: Bounds) -> None:
        """Use these bounds. If they are new, start again from their first limit."""
        if bounds != self._bounds:
            self._bounds, self._limit = bounds, bounds.first

    def admits(self, taken: int = 0) -> bool:
        """Whether another round may be sent, on top of the `taken` rows that are about to be."""
        return self.unmetered + taken < self._limit

    def sent(self, rows: int, marks: Mapping[int, int], now: float) -> None:
        """Count a committed transaction's rows as unmetered until the meters pass its `marks`."""
        self._sent.append(_Sent(rows, marks, now))
        self.unmetered += rows

    def metered(self, positions: Mapping[int, int], now: float, *, wants_more: bool) -> None:
        """Release the rows that have been metered, and adjust the limit.

        `positions` are the next offsets that the meters will read.
        """
        took = None
        while self._sent and all(positions.get(number, 0) > mark for number, mark in self._sent[0].marks.items()):
            done = self._sent.popleft()
            self.unmetered -= done.rows
            took = took or now - done.time
        if took is None:
            return
        bounds = self._bounds
        if not (wants_more or self._sent):
            self._limit = bounds.first
        elif took > bounds.prompt_seconds:
            self._limit = max(bounds.least, self._limit // 2)
        elif wants_more:
            self._limit = min(bounds.most, self._limit * 2)
