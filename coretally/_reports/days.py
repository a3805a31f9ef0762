"""The days of a time zone as spans of epoch seconds. A day can have 23 or 25 hours, or no midnight."""

from collections.abc import Iterator
from datetime import date, datetime, time, timedelta, tzinfo
from itertools import pairwise
from typing import NamedTuple

from dateutil.tz import resolve_imaginary

DAY = 86400


class Span(NamedTuple):
    """A stretch within one UTC day and one local day. `hi` is left out."""

    utc_day: int
    lo: int
    hi: int
    day: date


def start_of(day: date, zone: tzinfo) -> int:
    return moment_in(datetime.combine(day, time()), zone)


def moment_in(moment: datetime, zone: tzinfo) -> int:
    """In `zone`, unless it states an offset. A time that occurs twice is the first."""
    return int((moment if moment.tzinfo else resolve_imaginary(moment.replace(tzinfo=zone))).timestamp())


def day_of(epoch: float, zone: tzinfo) -> date:
    return datetime.fromtimestamp(epoch, zone).date()


def is_midnight(epoch: int, zone: tzinfo) -> bool:
    return start_of(day_of(epoch, zone), zone) == epoch


def spans(start: int, end: int, zone: tzinfo, cuts: list[int]) -> Iterator[Span]:
    """They cover `start` to `end`, and none reaches across one of the `cuts`."""
    day, lo = day_of(start, zone), start
    while lo < end:
        following = day + timedelta(1)
        if (hi := min(start_of(following, zone), end)) > lo:
            inner = {*range(lo - lo % DAY + DAY, hi, DAY), *(cut for cut in cuts if lo < cut < hi)}
            yield from (Span(a // DAY, a, b, day) for a, b in pairwise([lo, *sorted(inner), hi]))
            lo = hi
        day = following
