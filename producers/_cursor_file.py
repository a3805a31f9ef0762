"""A locked, versioned SQLite file that belongs to one raw topic and the spool that leads to it."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import structlog

from coretally._disk import try_lock
from coretally._errors import SetupError, TransientError
from coretally.producers._outlet import Destination

log = structlog.get_logger()


class CursorFile:
    """`schema` makes the tables, `topic (id)` among them, and sets the version. `advice` is for a damaged file."""

    def __init__(self, path: Path, schema: str, newest: int, advice: str) -> None:
        if (lock := try_lock(path.with_suffix(".lock"))) is None:
            raise SetupError(f"another producer is using the cursor {path}")
        self._lock, self._path = lock, path
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) == 0:
                self._db.executescript(schema)
        except sqlite3.DatabaseError as error:
            lock.close()
            if error.sqlite_errorname.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
                raise TransientError(f"cannot save the cursor {path}: {error}") from error
            raise SetupError(f"the cursor {path} cannot be read ({error}). {advice}") from error
        if version > newest:
            self.__exit__()
            raise SetupError(f"the cursor {path} has format {version}; upgrade coretally")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()
        self._lock.close()

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """All or nothing. What is not saved is only published again."""
        try:
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            log.error("the cursor cannot be saved", file=str(self._path), cause=str(error))
            raise TransientError(f"cannot save the cursor {self._path}: {error}") from error

    def _bind(self, destination: Destination, *rewind: str) -> bool:
        """Run `rewind` and return True if what was published before went to another topic or spool."""
        stored = self._db.execute("SELECT id FROM topic").fetchone()
        known = Destination(*stored[0].split(" ")) if stored else Destination("")
        lost = any(old and new and old != new for old, new in zip(known, destination, strict=True))
        if (merged := Destination(*(new or old for old, new in zip(known, destination, strict=True)))) != known:
            with self._changing():
                self._db.execute("DELETE FROM topic")
                self._db.execute("INSERT INTO topic VALUES (?)", (" ".join(merged).rstrip(),))
                for statement in rewind * lost:
                    self._db.execute(statement)
        return lost
