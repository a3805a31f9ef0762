"""A locked, versioned SQLite file that belongs to one raw topic."""

import sqlite3
from pathlib import Path
from typing import Self

from coretally._disk import try_lock
from coretally._errors import SetupError


class CursorFile:
    """`schema` makes the tables, `topic (id)` among them, and sets the version. `advice` is for a damaged file."""

    def __init__(self, path: Path, schema: str, newest: int, advice: str) -> None:
        if (lock := try_lock(path.with_suffix(".lock"))) is None:
            raise SetupError(f"another producer is using the cursor {path}")
        self._lock = lock
        try:
            self._db = sqlite3.connect(path, check_same_thread=False)
            if (version := self._db.execute("PRAGMA user_version").fetchone()[0]) == 0:
                self._db.executescript(schema)
        except sqlite3.DatabaseError as error:
            lock.close()
            raise SetupError(f"the cursor {path} cannot be read ({error}). {advice}") from error
        if version > newest:
            self.__exit__()
            raise SetupError(f"the cursor {path} has format {version}; upgrade coretally")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._db.close()
        self._lock.close()

    def _bind(self, topic_id: str, *rewind: str) -> bool:
        """Run `rewind` unless the file is of this topic. True if it was of another."""
        known = self._db.execute("SELECT id FROM topic").fetchone()
        if known != (topic_id,):
            with self._db:
                self._db.execute("DELETE FROM topic")
                self._db.execute("INSERT INTO topic VALUES (?)", (topic_id,))
                for statement in rewind:
                    self._db.execute(statement)
        return known not in (None, (topic_id,))
