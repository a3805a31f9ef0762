"""One partition of the meters' table: a RocksDB store that is never ahead of its changelog."""

from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import rocksdict
from msgspec import Struct

from coretally.schemas._envelope import Envelope

RESERVED = b"\0"  # keys that start with this belong to the commit path, and meters do not see them
_CHECKPOINT_KEY = RESERVED + b"checkpoint"


class Checkpoint(Struct, frozen=True):
    """How much of which changelog the store holds, and when it last held all of it."""

    changelog_id: str
    next_offset: int
    written: float


_CHECKPOINT = Envelope("a table's checkpoint", b"C", 1, Checkpoint)


class Store:
    def __init__(self, db: rocksdict.Rdict) -> None:
        self._db = db
        self.get: Any = db.get

    def checkpoint(self) -> Checkpoint | None:
        stored = self.get(_CHECKPOINT_KEY)
        return None if stored is None else _CHECKPOINT.unpack(stored)

    def write(self, changes: Mapping[bytes, bytes | None], checkpoint: Checkpoint) -> None:
        """Apply changes that Kafka has committed. All or nothing."""
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, value in changes.items():
            if value is None:
                batch.delete(key)
            else:
                batch.put(key, value)
        batch.put(_CHECKPOINT_KEY, _CHECKPOINT.pack(checkpoint))
        self._db.write(batch)

    def clear(self) -> None:
        self._db.delete_range(b"", b"\xff")  # keys are UTF-8, which has no byte FF

    def __iter__(self) -> Iterator[bytes]:
        return (key for key in self._db.keys() if isinstance(key, bytes))  # noqa: SIM118


class Overlay(MutableMapping[bytes, bytes]):
    """What meters see: an ordinary table whose writes wait in `changes` for the commit."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.changes: dict[bytes, bytes | None] = {}

    def get(self, key: bytes, default: Any = None) -> Any:
        value = self.changes[key] if key in self.changes else self._store.get(key)
        return default if value is None else value

    def __getitem__(self, key: bytes) -> bytes:
        value: bytes | None = self.get(key)
        if value is None:
            raise KeyError(key)
        return value

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self.changes[key] = value

    def __delitem__(self, key: bytes) -> None:
        if key not in self:
            raise KeyError(key)
        self.changes[key] = None

    def __iter__(self) -> Iterator[bytes]:
        yield from (key for key in self._store if key not in self.changes and not key.startswith(RESERVED))
        yield from (key for key, value in self.changes.items() if value is not None)

    def __len__(self) -> int:
        return sum(1 for _ in self)
