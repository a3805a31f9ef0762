"""Drive the meters of TES, DIGITS and Cumulus: read their rows, give each key its turn, and keep their time limits."""

from collections.abc import Iterator
from typing import Literal

import msgspec
from msgspec import Struct

from coretally._errors import BadDataError
from coretally.schemas._envelope import Envelope
from coretally.schemas._raw import DigitsJobs, TesTasks, TrackedBody, Unreadable
from coretally.streams import _cumulus
from coretally.streams._digits import meter as digits_meter
from coretally.streams._digits import view as digits_view
from coretally.streams._state import Table
from coretally.streams._tes import meter as tes_meter
from coretally.streams._tes import view as tes_view
from coretally.streams._tracking import Kind, Turn

View = tes_view.TaskView | digits_view.JobView | _cumulus.FlowView
KindName = Literal["tes", "digits", "cumulus"]

DUE_PREFIX = b"/due/"  # these stand together, so that a poll's end reads nothing else
_DUE = Envelope("a time limit", b"X", 1, int)
_KINDS = {
    "tes": Kind(tes_view.read, tes_meter.meter),
    "digits": Kind(digits_view.read, digits_meter.meter),
    "cumulus": Kind(_cumulus.read, _cumulus.meter),
}


class TrackedShare(Struct, forbid_unknown_fields=True):
    """One meter partition's share of a chunk."""

    kind: KindName
    views: list[View]
    complete: bool
    close: bool

    def prefix(self, reporter: str, source: str) -> str:
        """With a view's id, this is its key."""
        return f"{reporter}:{self.kind}:{source}:"


def parse(body: TrackedBody, now: int) -> tuple[TrackedShare, list[Unreadable]]:
    """`now` is the poll's time in microseconds."""
    if len(body.lines) != len(body.rows):
        raise BadDataError("the chunk does not give a line for each row")
    kind: KindName = "tes" if isinstance(body, TesTasks) else "digits" if isinstance(body, DigitsJobs) else "cumulus"
    share, unreadable = TrackedShare(kind, [], body.complete, body.close), list(body.unreadable)
    for line, row in zip(body.lines, body.rows, strict=True):
        try:
            share.views.append(_KINDS[kind].read(row, line, body, now))
        except (msgspec.ValidationError, BadDataError, OverflowError) as error:
            unreadable.append(Unreadable(line, f"{str(row.get('id'))[:200]}: {error}", None))
    return share, sorted(unreadable, key=lambda row: row.line)


class Tracker:
    """Load a turn, let `meter` take it, and keep it if that went well."""

    def __init__(self, table: Table, kind: KindName, prefix: str) -> None:
        self._table, self._prefix, self.meter = table, prefix, _KINDS[kind].meter

    def load(self, turn: Turn) -> None:
        key = turn.key.encode()
        turn.stored = self._table.get(key)
        turn.due = None if (due := self._table.get(DUE_PREFIX + key)) is None else _DUE.unpack(due)

    def keep(self, turn: Turn) -> None:
        key = turn.key.encode()
        if turn.stored is not None and turn.stored != self._table.get(key):
            self._table[key] = turn.stored
        if turn.due is not None:
            self._table[DUE_PREFIX + key] = _DUE.pack(turn.due)
        elif self._table.get(DUE_PREFIX + key) is not None:
            del self._table[DUE_PREFIX + key]

    def overdue(self, now: int | None) -> Iterator[str]:
        """The keys whose limit has passed; with no time, all that have one."""
        limits = self._table.under(DUE_PREFIX + self._prefix.encode())
        due = sorted(key for key, value in limits if now is None or _DUE.unpack(value) <= now)
        return (key.removeprefix(DUE_PREFIX).decode() for key in due)
