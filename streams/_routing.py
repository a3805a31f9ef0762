"""Parse one raw message and share it out among the meter partitions, by record_id."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from confluent_kafka import murmur2
from msgspec.structs import replace

from coretally._errors import BadDataError, CoretallyError
from coretally.schemas._accounts import TEXT_LIMIT_CHARS
from coretally.schemas._envelope import MESSAGE_LIMIT_BYTES
from coretally.schemas._raw import CLUSTER_PATTERN, Unreadable, decode_chunk, source_of
from coretally.streams._batch import BATCH, Batch, Poll
from coretally.streams._slurm.parse import Parsed, parse

_LABEL_CHARS = 500  # of a poll id or file name, which a site chooses and every batch repeats


@dataclass(frozen=True, slots=True)
class RawTopic:
    """The reporter comes from the topic's name, which the broker guards, and never from a message."""

    name: str
    id: str
    reporter: str
    source: str


def route(topic: RawTopic, offset: int, appended: int, message: bytes, partitions: int) -> Iterator[tuple[int, bytes]]:
    """(partition, encoded batch) pairs. No message makes this fail: what cannot be read becomes a reject."""
    empty = Batch(reporter=topic.reporter, source=topic.source, topic=topic.name, topic_id=topic.id, offset=offset)
    try:
        chunk = decode_chunk(message)
        cluster = chunk.body.cluster
        if not re.fullmatch(CLUSTER_PATTERN, cluster) or cluster != cluster.lower():
            raise BadDataError(f"{cluster[:80]!r} is not a cluster's name in lower case")
        if source_of(cluster) != topic.source:
            raise BadDataError(f"the cluster {cluster} belongs in the raw topic of {source_of(cluster)}")
        parsed = parse(chunk.body, topic.reporter)
        poll = Poll(chunk.poll_id[:_LABEL_CHARS], min(chunk.poll_time, appended), chunk.index, chunk.last)
        empty = replace(empty, poll=poll, file=chunk.body.file and chunk.body.file[-_LABEL_CHARS:])
        shares = list(_share(empty, parsed, partitions))
    except MemoryError:
        raise
    except Exception as error:  # one site's message must not stop the others
        reason = str(error) if isinstance(error, CoretallyError) else f"the chunk could not be parsed: {error!r}"
        failed = Parsed(unreadable=[Unreadable(0, reason, None)])
        shares = list(_share(replace(empty, poll=None), failed, partitions))
    return iter(shares)


def _share(empty: Batch, parsed: Parsed, partitions: int) -> Iterator[tuple[int, bytes]]:
    batches = [replace(empty, runs=[]) for _ in range(partitions)]
    for observation in parsed.observations:
        batches[murmur2(observation.key.encode(), partitions)].runs.append(observation)
    keeper = batches[murmur2(empty.topic.encode(), partitions)]  # always the same, so rejects stay in order
    keeper.steps, keeper.non_final = parsed.steps, parsed.non_final
    keeper.unreadable = [
        Unreadable(row.line, row.reason[:1000], row.text and row.text[:TEXT_LIMIT_CHARS]) for row in parsed.unreadable
    ]
    for partition, batch in enumerate(batches):
        for message in _messages(batch):
            yield partition, message


def _messages(batch: Batch) -> list[bytes]:
    messages: list[bytes] = []
    waiting = [batch]
    while waiting:
        piece = replace(waiting.pop(), part=len(messages))
        if len(message := BATCH.pack(piece)) <= MESSAGE_LIMIT_BYTES:
            messages.append(message)
        elif len(piece.runs) == 1 and not piece.unreadable:
            oversized = Unreadable(piece.runs[0].line, "the row is too large for one message", None)
            waiting.append(replace(piece, runs=[], unreadable=[oversized]))
        else:
            runs, aside = (len(piece.runs) + 1) // 2, len(piece.unreadable) // 2
            waiting.append(
                replace(piece, runs=piece.runs[runs:], unreadable=piece.unreadable[aside:], steps=0, non_final=0)
            )
            waiting.append(replace(piece, runs=piece.runs[:runs], unreadable=piece.unreadable[:aside]))
    return messages
