"""Check that Kafka still has what a meter partition has read and written, and what a replay rests on."""

from collections.abc import Iterator

from coretally._kafka.bookmarks import Prober
from coretally._kafka.cluster import Cluster, Place
from coretally._kafka.reading import bookmark_of, read_last
from coretally._schemas.control.bookmarks import Bookmark, Position
from coretally._schemas.control.replay import Replay

REPLAY_MENDS = "`coretally replay` and then `coretally replay promote` make it again from the raw topics"


def bookmarks_of(position: Position, observations: Place) -> dict[Place, Bookmark]:
    """Return the last message that the partition has read, and the last that it has written to each other one."""
    found = {observations: position.last_read} if position.last_read else {}
    if position.output:
        found |= {(position.output[0], number): last for number, last in position.last_written.items()}
    if position.archive and position.last_archived:
        found[position.archive[0], observations[1]] = position.last_archived
    return found


def describe_loss(place: Place, what: str = "the end") -> str:
    return f"Kafka has lost {what} of {place[0]} partition {place[1]}. {REPLAY_MENDS}"


def losses_of(
    cluster: Cluster, prober: Prober, position: Position, observations: Place, output: str
) -> Iterator[tuple[str, str]]:
    """Yield each topic that has lost some of it, and what to tell the operator.

    What a replay wrote to another topic than `output` no longer matters.
    """
    source, (archive, archive_id) = observations[0], position.archive or (None, None)
    topics = cluster.describe_all(filter(None, (source, output, archive)))
    checked, deleted = {source, archive}, {}
    if archive and (archive not in topics or topics[archive].id != archive_id):
        deleted[archive] = "was deleted, so the meters no longer know what they have billed"
    if source not in topics or topics[source].id != position.input_id:
        deleted[source] = "was deleted and made again; its unread messages are lost"
    if position.output and position.output[0] == output:
        checked.add(output)
        if position.last_written and (output not in topics or topics[output].id != position.output[1]):
            deleted[output] = "was deleted and made again, so it lacks the earlier records"
    yield from ((topic, f"{topic} {what}. {REPLAY_MENDS}") for topic, what in deleted.items())
    checked -= deleted.keys()
    bookmarks = {place: last for place, last in bookmarks_of(position, observations).items() if place[0] in checked}
    yield from ((place[0], describe_loss(place)) for place in prober.lost(bookmarks))


def last_of_usage(cluster: Cluster) -> dict[int, Bookmark]:
    usage = cluster.topics.usage
    ends = cluster.end_offsets(usage, range(cluster.existing(usage).partitions))
    return {n: bookmark_of(last) for n, end in ends.items() for last in read_last(cluster, usage, {n: end}, 1)}


def lost_since(cluster: Cluster, prober: Prober, replay: Replay | None) -> list[Place]:
    """List the partitions of `usage` that have lost what they had when a replay was seeded or promoted."""
    if not (replay and replay.published):
        return []
    return prober.lost({(cluster.topics.usage, number): last for number, last in replay.published.items()})
