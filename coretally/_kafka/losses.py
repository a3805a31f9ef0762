"""Look for all that Kafka has lost of a ledger, and say what to do about each loss.

It asks only Kafka and this machine's receipts, so the answer does not depend on which stages are running.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace

from coretally._kafka import cuts
from coretally._kafka.accounts import Accounts, TopicProgress
from coretally._kafka.bookmarks import Prober
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import Generation, History, history_of
from coretally._kafka.open_transactions import hanging
from coretally._kafka.positions import REPLAY_MENDS, describe_loss, losses_of, lost_since
from coretally._kafka.raw import raw_extents
from coretally._kafka.receipts import Receipt, lost_imports
from coretally._runtime.console import TIME
from coretally._runtime.errors import DamagedError, DeniedError
from coretally._schemas.control.bookmarks import POSITION, POSITION_KEY, Bookmark, Position

_CREATE = "Create it again by starting a stage, or with `coretally stage add` if stages have their own logins"
_ACCEPT = "then run `coretally losses --accept REASON`"


@dataclass(frozen=True, slots=True)
class Loss:
    topic: str
    text: str  # what was lost, and the next step
    site: str | None = None
    accept: Callable[[str], None] | None = None  # takes the reason. None if the loss has to be mended instead
    accepted: cuts.Acceptance | None = None


class LossFinder:
    """Finds the losses. Asking again reads only what is new. Not thread-safe."""

    def __init__(self, cluster: Cluster, state_dir: Path, *, central: bool) -> None:
        self._cluster, self._state_dir, self._central = cluster, state_dir, central
        self._prober, self._acceptances = Prober(cluster), cuts.Acceptances(cluster)
        self._reached = Accounts(cluster).reached
        self.close = self._prober.close

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def find(self) -> list[Loss]:
        """List every loss, including those that have been accepted."""
        parts: list[Callable[[], Iterator[Loss]]] = []
        if self._central and (history := history_of(self._cluster)):
            if self._cluster.describe(usage := self._cluster.topics.usage) is None:
                return [Loss(usage, f"{usage} has been deleted. {_CREATE}. Then {REPLAY_MENDS}")]
            if blocked := list(self._of_transactions(history.live)):  # the other parts would wait for them
                return blocked
            parts += [partial(self._of_raw_topics, history), partial(self._of_replays, history)]
            if not history.is_paused:
                parts += [partial(self._of_meters, history), partial(self._of_intake, history.live)]
        found: dict[str, Loss] = {}
        for part in (*parts, self._of_imports):
            try:
                for loss in part():
                    found.setdefault(loss.text, loss)
            except DamagedError as error:
                found[str(error)] = Loss(error.topic, str(error))
        return list(found.values())

    def _of_imports(self) -> Iterator[Loss]:
        for path, receipt in lost_imports(self._cluster, self._prober, self._state_dir).items():
            site, _ = self._cluster.topics.site_and_source(receipt.topic)
            yield Loss(receipt.topic, _describe_import(receipt), site, partial(_forget, path))

    def _of_transactions(self, generation: Generation) -> Iterator[Loss]:
        topics = self._cluster.topics.central(generation.number, generation.partitions)
        places = hanging(self._cluster, self._prober, topics)
        for more in (self._cluster.topics.billing(), self._cluster.topics.archive(generation.number, 1)):
            with contextlib.suppress(DeniedError):  # not every login sees these
                places += hanging(self._cluster, self._prober, more)
        for topic, number in places:
            yield Loss(
                topic,
                f"Kafka has lost the end of a transaction in {topic} partition {number}, so nothing after it can be "
                f"read. {REPLAY_MENDS}",
            )

    def _of_raw_topics(self, history: History) -> Iterator[Loss]:
        cluster, reached = self._cluster, self._reached(history.live)
        accepted, extents = self._acceptances.read(), raw_extents(cluster)
        for found in cuts.raw_cuts(cluster, self._prober, history, reached):
            site, _ = cluster.topics.site_and_source(found.topic)
            accept = partial(cuts.accept, cluster, found.key)
            yield Loss(found.topic, _describe_cut(found), site, accept, accepted.get(found.key))
        yield from (self._unmetered(*span) for span in cuts.unmetered_in(reached, extents))

    def _of_replays(self, history: History) -> Iterator[Loss]:
        topics = self._cluster.topics
        for doubt in cuts.doubts_in(history):
            accept, site = partial(cuts.accept, self._cluster, doubt.key), topics.site_and_source(doubt.topic)[0]
            text = _describe_doubt(topics.source_name(doubt.topic), doubt.generation)
            yield Loss(doubt.topic, text, site, accept, self._acceptances.read().get(doubt.key))

    def _unmetered(self, topic: str, first: int, last: int) -> Loss:
        text = (
            f"offsets {first:,} to {last:,} of {topic} were lost on their way to the meters, so usage is missing. "
            f"{REPLAY_MENDS}"
        )
        return Loss(topic, text, self._cluster.topics.site_and_source(topic)[0])

    def _of_meters(self, history: History) -> Iterator[Loss]:
        """Check what each meter partition, and the promotion before them, has last read and written."""
        cluster, live, usage = self._cluster, history.live, self._cluster.topics.usage
        observations, changelog, group = (
            cluster.topics.of_generation(live.number, name) for name in ("observations", "changelog", "meter")
        )
        committed = cluster.group_offsets(group, observations, range(live.partitions))
        starts = cluster.start_offsets(observations, range(live.partitions))  # first, since a trim follows a position
        for number, position in self._positions(changelog, live.partitions).items():
            if committed.get(number, 0) > (reached := position.next_offset if position else 0):
                yield Loss(changelog, describe_loss((changelog, number)))
            elif starts[number] > reached:
                yield Loss(observations, _describe_deleted(observations, number, reached, starts[number]))
            if position:
                for loss in losses_of(cluster, self._prober, self._seen(position), (observations, number), usage):
                    yield Loss(*loss)
        yield from (Loss(usage, describe_loss(at)) for at in lost_since(cluster, self._prober, history.live_replay))

    def _seen(self, position: Position) -> Position:
        """Leave out an archive that this login may not read. The workers check it too, and stop if it is short."""
        try:
            if position.archive:
                self._cluster.describe(position.archive[0])
        except DeniedError:
            return replace(position, archive=None)
        return position

    def _positions(self, changelog: str, partitions: int) -> dict[int, Position | None]:
        """Read each partition's position, or None if it is empty. One that is being written is left out."""
        ends = self._cluster.end_offsets(changelog, range(partitions))
        settled = self._cluster.end_offsets(changelog, ends, settled=True)
        quiet = {number: end for number, end in ends.items() if settled[number] == end}
        # The position is the last message of its transaction, whose marker follows it.
        lasts = self._prober.from_offsets({(changelog, number): end - 2 for number, end in quiet.items() if end > 1})
        found: dict[int, Position | None] = {number: None for number, end in quiet.items() if not end}
        for (_, number), message in lasts.items():
            if message.key() == POSITION_KEY:
                found[number] = POSITION.unpack(message.value() or b"")
        return found

    def _of_intake(self, live: Generation) -> Iterator[Loss]:
        """Find raw messages that intake has passed on, but that neither wait for the meters nor have been metered."""
        cluster, extents = self._cluster, raw_extents(self._cluster)
        places = [(raw.topic, 0) for raw in extents.values()]
        sent = cluster.committed(cluster.topics.of_generation(live.number, "intake"), places)

        def short(reached: Mapping[str, TopicProgress]) -> list[tuple[str, int, int]]:
            applied = {key: reached[key].applied if key in reached else raw.start for key, raw in extents.items()}
            spans = [(raw.topic, applied[key], sent.get((raw.topic, 0), 0) - 1) for key, raw in extents.items()]
            return [(topic, first, last) for topic, first, last in spans if first <= last]

        if short(self._reached(live)) and self._are_meters_idle(live):
            yield from (self._unmetered(*span) for span in short(self._reached(live)))

    def _are_meters_idle(self, live: Generation) -> bool:
        cluster, numbers = self._cluster, range(live.partitions)
        observations, group = (cluster.topics.of_generation(live.number, name) for name in ("observations", "meter"))
        if cluster.end_offsets(observations, numbers) != cluster.end_offsets(observations, numbers, settled=True):
            return False
        metered = cluster.start_offsets(observations, numbers) | cluster.group_offsets(group, observations, numbers)
        return not self._prober.from_offsets({(observations, number): metered[number] for number in numbers})


def _forget(receipt: Path, _reason: str) -> None:
    receipt.unlink(missing_ok=True)


def _time_of(bookmark: Bookmark) -> str:
    return f"{datetime.fromtimestamp(bookmark.written / 1000, UTC):{TIME}}"


def _describe_cut(found: cuts.RawCut) -> str:
    return (
        f"Kafka has lost offsets {found.cut.first:,} to {found.cut.last.offset:,} of {found.topic}, the last of which "
        f"came at {_time_of(found.cut.last)}, and any later ones that had not been metered. Their records stay, and "
        f"a running producer sends its source again. Repeat the imports of that time, {_ACCEPT}"
    )


def _describe_doubt(source: str, generation: int) -> str:
    return (
        f"records of {source} may be missing or out of date: when generation {generation} was replayed, Kafka had lost "
        "both raw data of that source and some of what had been billed. Compare its totals with the scheduler's, or "
        f"with the store from before the loss, and import what is missing, {_ACCEPT}"
    )


def _describe_deleted(topic: str, partition: int, first: int, end: int) -> str:
    return (
        f"offsets {first:,} to {end - 1:,} of {topic} partition {partition} have been deleted, and the meters' table "
        f"does not have them. {REPLAY_MENDS}"
    )


def _describe_import(receipt: Receipt) -> str:
    return (
        f"Kafka has lost all or part of the import of {', '.join(receipt.files)} to {receipt.topic} at "
        f"{_time_of(receipt.last)}. Repeat it, {_ACCEPT}"
    )
