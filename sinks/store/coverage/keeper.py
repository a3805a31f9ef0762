"""Keep the note of coverage and the file of open work up to date, but never ahead of the store's records."""

import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import structlog
from confluent_kafka import KafkaException
from msgspec.structs import replace

from coretally._kafka.accounts import Accounts, SourceAccount
from coretally._kafka.capacity import CapacityReader
from coretally._kafka.cluster import Cluster, Place, TopicInfo
from coretally._kafka.credits import credits_of
from coretally._kafka.cuts import topics_with_open_losses
from coretally._kafka.generations import existing_history
from coretally._runtime.errors import CoretallyError, DeniedError, SetupError
from coretally._sinks.store.coverage.note import CoverageNote, note_path, read_note, write_note
from coretally._sinks.store.coverage.open_work import as_parquet, open_work_path, write_open_work
from coretally._sinks.store.coverage.reader import CoverageReader

log = structlog.get_logger()

_REST_SECONDS, _REST_FACTOR, _LONGEST_REST_SECONDS = 1, 10, 30
_CLOSE_SECONDS = 3
_REUSE_SECONDS = 10  # a right can be lost, or a topic made again, with no offset moving
_DENIED = "the login of the store's sink may not read it; run `coretally stage add sink-store` again"


class _Look(NamedTuple):
    """Coverage and open work as Kafka had them, and the offsets in `usage` that a store must first have reached."""

    note: CoverageNote
    open_work: bytes
    ends: dict[int, int]


class _Reading(NamedTuple):
    """A look, which holds for as long as the topics behind it end where they did just before it was taken."""

    look: _Look
    accounts: list[SourceAccount]
    topic_ends: dict[Place, int]
    expires: float


class NoteKeeper:
    """Looks at Kafka on another thread, so that the sink never waits, and writes the note once the store is as far."""

    def __init__(self, cluster: Cluster, usage: TopicInfo, store: Path) -> None:
        self._cluster, self._usage, self._store = cluster, usage, store
        self._accounts, self._coverage = Accounts(cluster), CoverageReader(cluster)
        self._capacity: CapacityReader | None = None
        self._parquet = b""
        self._thread: threading.Thread | None = None
        self._look: _Look | CoverageNote | None = None  # a note if it says only why there is no coverage
        self._last: _Reading | None = None
        self._due = self._rest_seconds = 0.0
        self._as_of: float | None = None
        self._awaited: tuple[float, dict[str, int]] | None = None  # a time, and the ends of the raw topics at it
        self._trouble = ""

    def start(self, positions: Mapping[int, int]) -> None:
        """Go on from the note of an earlier run, or delete it if the store is not the one that it describes."""
        note = read_note(self._store)
        if note.topic_id == self._usage.id and note.holds_for(positions):
            self._as_of = note.as_of
        else:
            note_path(self._store).unlink(missing_ok=True)
            open_work_path(self._store).unlink(missing_ok=True)

    def tend(self, reached: Mapping[int, int], positions: Mapping[int, int]) -> None:
        """Write the note if it is due. The sink has read up to `reached`, and the store says `positions`."""
        if self._thread and self._thread.is_alive():
            return
        if isinstance(look := self._look, CoverageNote):
            self._write(look)
        elif look and all(reached.get(partition, 0) >= end for partition, end in look.ends.items()):
            self._write(replace(look.note, topic_id=self._usage.id, positions=dict(positions)), look.open_work)
        if self._look is None and time.monotonic() >= self._due:
            self._thread = threading.Thread(target=self._take_look, daemon=True)
            self._thread.start()

    def close(self) -> None:
        if self._thread:
            self._thread.join(_CLOSE_SECONDS)  # it may be waiting for a broker that has gone

    def _write(self, note: CoverageNote, open_work: bytes | None = None) -> None:
        self._look = None
        try:
            if open_work:
                write_open_work(self._store, open_work)
            write_note(self._store, note)
        except OSError as error:
            self._warn(f"cannot write beside {self._store}: {error.strerror}")

    def _take_look(self) -> None:
        try:
            self._look = self._read()
        except DeniedError:
            self._look = CoverageNote(unknown=_DENIED)
            self._warn(_DENIED)
        except (CoretallyError, KafkaException) as error:  # the note grows old, which its readers notice
            self._warn(self._cluster.cause_of(error))
        self._due = time.monotonic() + min(max(_REST_SECONDS, self._rest_seconds), _LONGEST_REST_SECONDS)

    def _read(self) -> _Look | None:
        """Read coverage and open work, and then the ends of `usage`, which are past every record that they rest on."""
        cluster, now = self._cluster, time.time()
        history = existing_history(cluster)
        if history.is_paused:  # `usage` is partly of one generation, and partly of the next
            return None
        counts = cluster.topics.of_generation(history.live.number, "counts")
        topic_ends, last = self._topic_ends(counts), self._last
        if last and last.topic_ends == topic_ends and time.monotonic() < last.expires:
            self._follow_backlog(last.accounts, now)
            return last.look._replace(note=replace(last.look.note, as_of=self._as_of))
        cluster.require_rights(counts, "READ")
        accounts = self._accounts.read(with_deleted=True)
        self._follow_backlog(accounts, now)
        note = replace(self._coverage.note(accounts), as_of=self._as_of, credits=credits_of(cluster))
        lossy = topics_with_open_losses(cluster, history, self._accounts.reached(history.live))
        note = replace(note, open_losses=list(map(cluster.topics.site_and_source, lossy)))
        if self._capacity is None or self._capacity.generation != history.live.number:
            self._capacity = CapacityReader(cluster, history.live.number)
        note, parquet = replace(note, capacity=self._capacity.sources()), b""
        self._rest_seconds = _REST_FACTOR * (time.time() - now)  # open work takes long only when it has changed
        if not note.open_work_unknown:
            note, parquet = self._with_open_work(note)
        look = _Look(note, parquet, cluster.end_offsets(cluster.topics.usage, range(self._usage.partitions)))
        reading = _Reading(look, accounts, topic_ends, time.monotonic() + _REUSE_SECONDS)
        self._last = None if note.open_work_unknown else reading
        return look

    def _topic_ends(self, counts: str) -> dict[Place, int]:
        """Fetch the end of each topic that a look rests on. That takes two requests, and a look takes over twenty."""
        names = self._cluster.topics
        central = names.generations, counts, names.open_work()
        places = [(topic, 0) for topic in self._cluster.topic_names() if topic in central or names.is_raw(topic)]
        return self._cluster.ends_of(places + [(names.usage, number) for number in range(self._usage.partitions)])

    def _with_open_work(self, note: CoverageNote) -> tuple[CoverageNote, bytes]:
        try:
            has_changed = self._coverage.follow_open_work()
        except DeniedError:
            return replace(note, open_work_unknown=_DENIED), b""
        except SetupError as error:
            return replace(note, open_work_unknown=str(error)), b""
        if has_changed:
            self._parquet = as_parquet(self._coverage.open_work())
        return replace(note, seen=self._coverage.seen()), self._parquet

    def _follow_backlog(self, accounts: list[SourceAccount], now: float) -> None:
        """Move `as_of` to the latest look whose raw messages have all been metered since."""
        waiting = {account.topic: account for account in accounts if account.waiting}
        if self._awaited:
            then, ends = self._awaited
            if all(each.end - each.waiting >= ends.get(topic, 0) for topic, each in waiting.items()):
                self._as_of, self._awaited = then, None
        if not waiting:
            self._as_of = now
        elif self._awaited is None:
            self._awaited = now, {topic: account.end for topic, account in waiting.items()}

    def _warn(self, trouble: str) -> None:
        if trouble != self._trouble:
            log.warning("the store's coverage is not being kept", cause=trouble)
        self._trouble = trouble
