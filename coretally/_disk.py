"""Locks and atomic writes in the state folder. The kernel releases a lock when its process dies."""

import fcntl
import itertools
import os
from pathlib import Path
from typing import IO

from coretally._errors import SetupError


def open_lock(path: Path) -> IO[bytes]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("ab")
    except OSError as error:
        raise SetupError(f"cannot write to {path.parent}: {error.strerror}") from error


def try_lock(path: Path, *, shared: bool = False) -> IO[bytes] | None:
    """A file that holds the lock until it is closed, or None if another holds it."""
    file = open_lock(path)
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def claim_folder(parent: Path) -> tuple[Path, IO[bytes]]:
    """The first numbered folder under `parent` that no other process is using, and its lock."""
    for number in itertools.count():
        if lock := try_lock(parent / str(number) / "lock"):
            return parent / str(number), lock
    raise AssertionError


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    with draft.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
