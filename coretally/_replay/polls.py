"""The polls in a raw topic, and the ranges of them that an operator rules out."""

import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime

from confluent_kafka import OFFSET_BEGINNING
from msgspec import Struct

from coretally._errors import BadDataError, SetupError
from coretally._kafka.accounts import RawExtent, raw_extents
from coretally._kafka.cluster import Cluster
from coretally._kafka.reading import position_of, read_range
from coretally.schemas._raw import decode_chunk
from coretally.schemas._replay import Exclusion

_RANGE = re.compile(r"([a-z0-9-]+/[a-z0-9-]+):([0-9]{1,18})(?:-([0-9]{1,18}))?")


class Poll(Struct):
    """A message that cannot be read is a poll of its own, with no id or time."""

    first: int
    last: int
    received: datetime
    polled: datetime | None = None
    poll_id: str | None = None
    rows: int = 0
    file: str | None = None
    excluded: str | None = None  # the reason, if any part of it is


def find_source(cluster: Cluster, name: str) -> tuple[str, RawExtent]:
    """The id and extent of the raw topic of SITE/SOURCE."""
    known = {cluster.topics.source_name(raw.topic): (topic_id, raw) for topic_id, raw in raw_extents(cluster).items()}
    if name not in known:
        raise SetupError(f"there is no source {name!r}; these have raw topics: {', '.join(known) or 'none'}")
    return known[name]


def range_name(cluster: Cluster, exclusion: Exclusion) -> str:
    return f"{cluster.topics.source_name(exclusion.topic)}:{exclusion.first}-{exclusion.last}"


def polls_in(cluster: Cluster, topic: str, start: int, end: int) -> Iterator[Poll]:
    current = None
    for messages in read_range(cluster, topic, {0: start or OFFSET_BEGINNING}, {0: end}):
        for message in messages:
            offset, appended = position_of(message)[2], message.timestamp()[1] // 1000
            poll = Poll(offset, offset, datetime.fromtimestamp(appended, UTC))
            try:
                chunk = decode_chunk(message.value() or b"")
            except BadDataError:
                pass
            else:
                poll.polled = datetime.fromtimestamp(chunk.time_by(appended), UTC)
                poll.poll_id, poll.rows, poll.file = chunk.poll_id, len(chunk.body.rows), chunk.body.file
            if current and poll.poll_id and poll.poll_id == current.poll_id:
                current.last, current.rows = offset, current.rows + poll.rows
                continue
            if current:
                yield current
            current = poll
    if current:
        yield current


def exclusions_after(
    cluster: Cluster, kept: Sequence[Exclusion], exclude: Sequence[str], include: Sequence[str], reason: str
) -> tuple[Exclusion, ...]:
    """Those that are `kept` from the live generation, less `include`, and then the new ones."""
    left = list(kept)
    for text in include:
        name = "{}:{}-{}".format(*_parsed(text))
        if name not in (names := [range_name(cluster, exclusion) for exclusion in kept]):
            raise SetupError(
                f"--include takes a whole range that is excluded, and these are: {', '.join(names) or 'none'}"
            )
        left = [exclusion for exclusion in left if range_name(cluster, exclusion) != name]
    for text in exclude:
        source, first, last = _parsed(text)
        topic_id, raw = find_source(cluster, source)
        if first < raw.start or last >= raw.end:
            holds = f"offsets {raw.start} to {raw.end - 1}" if raw.end > raw.start else "nothing"
            raise SetupError(f"cannot exclude {text}: the raw topic holds {holds}")
        if not any((old.topic_id, old.first, old.last) == (topic_id, first, last) for old in left):
            left.append(Exclusion(raw.topic, topic_id, first, last, reason, datetime.now(UTC).replace(microsecond=0)))
    return tuple(left)


def _parsed(text: str) -> tuple[str, int, int]:
    if not (match := _RANGE.fullmatch(text)) or int(match[3] or match[2]) < int(match[2]):
        raise SetupError(
            f"{text!r} is not a range such as uni/alpha:120-135; `coretally replay polls SITE/SOURCE` shows the offsets"
        )
    return match[1], int(match[2]), int(match[3] or match[2])
