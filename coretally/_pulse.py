"""A file whose time shows that a stage's loop is turning, for the health checks of containers."""

import contextlib
import time
from pathlib import Path

_path: Path | None = None
_next = 0.0


def file_of(state_dir: Path, stage: str) -> Path:
    return state_dir / "pulse" / stage


def start(state_dir: Path, stage: str) -> None:
    global _path
    _path = file_of(state_dir, stage)
    with contextlib.suppress(OSError):  # a stage that needs no folder runs without one, and is then never healthy
        _path.parent.mkdir(parents=True, exist_ok=True)
        _path.unlink(missing_ok=True)


def beat() -> None:
    global _next
    if _path and (now := time.monotonic()) >= _next:
        _next = now + 1
        with contextlib.suppress(OSError):
            _path.touch()
