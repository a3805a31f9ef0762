"""How much of one source may wait for the meters. It bounds how long the source can delay the others.

Costs are in rows. They are only estimates, so the allowance also follows how long the meters take: it starts small,
doubles while they keep up, and halves when they do not.
"""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

LEAST_ROWS, MOST_ROWS = 500, 16_000
_PROMPT_SECONDS = 2


class _Sent(NamedTuple):
    rows: int
    marks: Mapping[int, int]  # the last offset that its transaction wrote to each partition of `observations`
    time: float


class Allowance:
    """A chunk is never split, so one more may follow whatever is below the allowance."""

    def __init__(self) -> None:
        self._allowed = LEAST_ROWS
        self._sent: deque[_Sent] = deque()
        self.unmetered = 0

    def admits(self, taken: int = 0) -> bool:
        """`taken` rows are about to be sent."""
        return self.unmetered + taken < self._allowed

    def sent(self, rows: int, marks: Mapping[int, int], now: float) -> None:
        self._sent.append(_Sent(rows, marks, now))
        self.unmetered += rows

    def metered(self, positions: Mapping[int, int], now: float, *, wants_more: bool) -> None:
        """`positions` are the next offsets that the meters will read."""
        took = None
        while self._sent and all(positions.get(number, 0) > mark for number, mark in self._sent[0].marks.items()):
            done = self._sent.popleft()
            self.unmetered -= done.rows
            took = took or now - done.time
        if took is None:
            return
        if not (wants_more or self._sent):
            self._allowed = LEAST_ROWS
        elif took > _PROMPT_SECONDS:
            self._allowed = max(LEAST_ROWS, self._allowed // 2)
        elif wants_more:
            self._allowed = min(MOST_ROWS, self._allowed * 2)
