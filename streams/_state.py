"""What the meters need of a table, and one that lives in memory."""

from collections.abc import Iterator, Mapping
from typing import Protocol


class Table(Protocol):
    """A record's key never starts with a slash. The keys that do are the meters' own."""

    def get(self, key: bytes, /) -> bytes | None: ...

    def __setitem__(self, key: bytes, value: bytes, /) -> None: ...

    def __delitem__(self, key: bytes, /) -> None: ...

    def under(self, prefix: bytes, /) -> Iterator[tuple[bytes, bytes]]:
        """The items whose keys start with `prefix`, which starts with a slash, in any order."""


class MemoryTable:
    def __init__(self, items: Mapping[bytes, bytes] = {}) -> None:
        self._items = dict(items)
        self._own = {key for key in items if key.startswith(b"/")}
        self.get = self._items.get

    def __setitem__(self, key: bytes, value: bytes) -> None:
        self._items[key] = value
        if key.startswith(b"/"):
            self._own.add(key)

    def __delitem__(self, key: bytes) -> None:
        del self._items[key]
        self._own.discard(key)

    def under(self, prefix: bytes) -> Iterator[tuple[bytes, bytes]]:
        return ((key, self._items[key]) for key in self._own if key.startswith(prefix))

    def items(self) -> dict[bytes, bytes]:
        return dict(self._items)
