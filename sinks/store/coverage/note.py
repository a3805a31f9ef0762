"""The file beside the store that says what its records cover, and how recent they are.

It changes with every poll. In a table it would keep the store open for writing, and shut DuckDB's own tools out.
"""

import hashlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Literal

import msgspec
from msgspec.structs import replace

from coretally._runtime.disk import write_atomically
from coretally._schemas.billing.credits import AnyCredit
from coretally._schemas.billing.payers import AccountTree
from coretally._schemas.coverage.capacity import SourceCapacity
from coretally._schemas.coverage.sources import SourceCoverage


class SeenUntil(msgspec.Struct, frozen=True):
    """The last poll that showed a source's running work. `until` is None if its polls do not show that."""

    reporter: str
    source: str
    until: int | None


class CoverageNote(msgspec.Struct, frozen=True, kw_only=True):
    """Each source's coverage. It holds for a store that has read the `usage` of `topic_id` up to `positions`."""

    format: Literal[1] = 1
    sources: list[SourceCoverage] = []
    as_of: float | None = None  # the store has the records of all that had reached Kafka by then
    topic_id: str = ""
    positions: dict[int, int] = {}
    unknown: str | None = None  # why there is no coverage to give
    open_losses: list[tuple[str, str]] = []  # the reporter and the source of each
    seen: list[SeenUntil] = []
    open_work_unknown: str | None = None  # why the file of open work must not be used
    trees: list[AccountTree] = []  # stored in a file of their own, because they are large and seldom change
    trees_digest: str = ""  # of that file
    credits: list[AnyCredit] = []
    capacity: list[SourceCapacity] = []  # in a file of its own too
    capacity_digest: str = ""

    def holds_for(self, positions: Mapping[int, int]) -> bool:
        return all(positions.get(partition, 0) >= offset for partition, offset in self.positions.items())


def note_path(store: Path) -> Path:
    return store.with_name(store.name + ".coverage")


def trees_path(store: Path) -> Path:
    return store.with_name(store.name + ".trees")


def capacity_path(store: Path) -> Path:
    return store.with_name(store.name + ".capacity")


def read_note(store: Path) -> CoverageNote:
    """Read the note, or return one that says why it cannot be. Read it before the store, which is never behind it."""
    try:
        note = msgspec.json.decode(note_path(store).read_bytes(), type=CoverageNote)
        if note.capacity_digest:
            note = replace(note, capacity=_capacity_in(capacity_path(store), note.capacity_digest))
        return replace(note, trees=_trees_in(trees_path(store), note.trees_digest)) if note.trees_digest else note
    except FileNotFoundError:
        return CoverageNote(unknown="the store's sink has yet to note it; `coretally up` runs that")
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        return CoverageNote(unknown=f"its note beside the store cannot be read ({error}); the sink writes it again")


def write_note(store: Path, note: CoverageNote) -> None:
    if note.trees:
        note = replace(note, trees=[], trees_digest=_written(trees_path(store), note.trees))
    if note.capacity:
        note = replace(note, capacity=[], capacity_digest=_written(capacity_path(store), note.capacity))
    write_atomically(note_path(store), msgspec.json.encode(note))


def _written(path: Path, part: object) -> str:
    """Write a part of the note, unless its file already has it, and return its digest."""
    content = msgspec.json.encode(part)
    if not (path.exists() and path.read_bytes() == content):
        write_atomically(path, content)
    return hashlib.sha256(content).hexdigest()


@lru_cache(maxsize=1)
def _capacity_in(path: Path, digest: str) -> list[SourceCapacity]:
    return msgspec.json.decode(path.read_bytes(), type=list[SourceCapacity])


@lru_cache(maxsize=1)
def _trees_in(path: Path, digest: str) -> list[AccountTree]:
    """Read the file once for each digest. It is written first, so it is never older than the note."""
    return msgspec.json.decode(path.read_bytes(), type=list[AccountTree])
