"""Read files of slot ads as polls: JSON Lines of snapshots, and `condor_status -json` or `-long`."""

import json
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import repeat
from typing import Any, BinaryIO, NamedTuple, TextIO

import msgspec
from msgspec.structs import replace

from coretally._errors import InputError
from coretally._startd import long_form
from coretally._startd.fields import OSG_MARK, Selection
from coretally._startd.snapshot import Snapshot
from coretally._text import open_text
from coretally.schemas._raw import StartdAds, Unreadable

_COLLECTOR = "file"  # stands for whichever collectors the file's maker asked
_BLANKS = re.compile(r"\s*")


class _Line(msgspec.Struct):
    time: float
    ads: list[msgspec.Raw] | None = None
    unreachable: bool = False


_decode_line = msgspec.json.Decoder(_Line).decode


class FilePoll(NamedTuple):
    time: int
    bodies: Iterable[StartdAds]


@dataclass(slots=True)
class Reader:
    """`empty` names the pool. A poll later than `latest` is taken for a mistake."""

    empty: StartdAds
    selection: Selection
    latest: int
    left_out: Counter[str] = field(default_factory=Counter)

    def polls(self, stream: BinaryIO, name: str) -> Iterator[FilePoll]:
        """Raises InputError where the file as a whole cannot be read; what was yielded before that is sound."""
        empty = replace(self.empty, file=name, answered=[_COLLECTOR], silent=[])
        try:
            text, start = open_text(stream)
            if (opening := start.lstrip()[:1]) == "{":
                yield from self._json_lines(text, empty)
            elif opening == "[":
                yield from self._json_lists(text.read(), empty)
            elif long_form.ASSIGNMENT.match(start):
                yield from self._long(text, empty)
            elif opening:
                raise InputError(
                    'it is not JSON Lines of {"time": ..., "ads": [...]}, nor the output of `condor_status -json` '
                    "or `condor_status -long`"
                )
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"the file is damaged or cut short: {error}") from error

    def _json_lines(self, text: TextIO, empty: StartdAds) -> Iterator[FilePoll]:
        failed = replace(empty, answered=[], silent=[_COLLECTOR])
        for number, line in enumerate(text, 1):
            if line.isspace():
                continue
            try:
                poll = _decode_line(line.removeprefix("\ufeff"))
                if not 0 < poll.time <= self.latest:
                    raise ValueError(f"its time, {poll.time:.0f}, is not a past moment in epoch seconds")
                if poll.ads is None and not poll.unreachable:
                    raise ValueError('it has no "ads"')
            except (msgspec.DecodeError, ValueError, RecursionError) as error:
                if number == 1 and line.strip() == "{":
                    raise InputError("each poll must be on one line; `jq -c .` makes it so") from None
                yield _nothing_but(failed, [Unreadable(number, f"the line is not a poll: {error}", None)])
                continue
            partly = replace(empty, silent=["another"]) if poll.ads else failed
            snapshot = Snapshot(partly if poll.unreachable else empty, self.selection, self.left_out)
            snapshot.add(0, zip(repeat(number), poll.ads or ()))
            yield FilePoll(int(poll.time), snapshot.bodies())

    def _json_lists(self, text: str, empty: StartdAds) -> Iterator[FilePoll]:
        """Output that was appended to one file is a list after a list. An ad's line is its place among all."""
        position, count = len(text) - len(text.lstrip()), 0
        while position < len(text):
            try:
                ads, end = json.JSONDecoder().raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                raise InputError(f"the JSON is damaged or cut short: {error}") from None
            if not isinstance(ads, list):
                raise InputError("a list of ads is followed by something else")
            if ads and isinstance(ads[0], dict) and {"time", "ads"} <= set(ads[0]):
                raise InputError(
                    "it is a list of polls, and each must be on a line of its own; `jq -c '.[]'` makes it so"
                )
            yield from self._undated(list(enumerate(ads, count + 1)), empty)
            position, count = _BLANKS.match(text, end).end(), count + len(ads)  # type: ignore[union-attr]

    def _long(self, text: TextIO, empty: StartdAds) -> Iterator[FilePoll]:
        wanted = {name.lower() for name in (*self.selection.fields, OSG_MARK)}
        aside: list[Unreadable] = []
        for ads in long_form.outputs(
            long_form.read_ads(text, wanted, lambda at, why: aside.append(Unreadable(at, why, None)))
        ):
            yield from self._undated(ads, empty)
        if aside:
            yield _nothing_but(replace(empty, answered=[], silent=[_COLLECTOR]), aside)

    def _undated(self, ads: list[tuple[int, Any]], empty: StartdAds) -> Iterator[FilePoll]:
        """condor_status does not say when it ran, so the freshest ad gives the time."""
        if not ads:
            return
        heard = [
            int(value)
            for _, ad in ads
            if isinstance(ad, dict)
            for name, value in ad.items()
            if type(value) in (int, float) and name.lower() == "lastheardfrom" and 0 < value <= self.latest
        ]
        if not heard:
            raise InputError(
                "no ad has a LastHeardFrom that is a past time in epoch seconds, so the time of the poll is unknown. "
                f"Leave out `-attributes`, or give it: {','.join((*self.selection.fields, OSG_MARK))}"
            )
        snapshot = Snapshot(empty, self.selection, self.left_out)
        snapshot.add(0, ads)
        yield FilePoll(max(heard), snapshot.bodies())


def _nothing_but(failed: StartdAds, aside: list[Unreadable]) -> FilePoll:
    """At time 0, so that it ends no pilot."""
    return FilePoll(0, Snapshot(replace(failed, unreadable=aside), Selection()).bodies())
