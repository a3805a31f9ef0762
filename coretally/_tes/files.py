"""Read files of TES tasks as polls: a task, a list reply, or JSON Lines of `{"time": epoch, "tasks": [...]}`."""

import json
import re
import zlib
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, BinaryIO, TextIO

from msgspec.structs import replace

from coretally._errors import BadDataError, InputError
from coretally._tes.fields import FINAL, latest_time, published
from coretally._text import open_text
from coretally.schemas._raw import TesTasks, Unreadable

_CHUNK_ROWS = 1000
_BLANKS = re.compile(r"[\s\ufeff]*")
_TASK_KEYS = {"id", "state", "logs", "tags", "executors"}
_MORE_PAGES = "the last reply has a next_page_token, so the server may have more pages"
_FORMS = 'a TES task, a list reply, or a line of {"time": epoch, "tasks": [...]}'


@dataclass(slots=True)
class Reader:
    """`empty` names the source. With `need_ids` off, a task that has no id is named by its place in the file."""

    empty: TesTasks
    tags: Collection[str]
    now: int
    need_ids: bool = True
    warnings: dict[str, None] = field(default_factory=dict)  # each once, in order
    unfinished: set[str] = field(default_factory=set)

    def polls(self, stream: BinaryIO, name: str) -> Iterator[tuple[int, list[TesTasks]]]:
        """Raises InputError where the file as a whole cannot be read; what was yielded before that is sound."""
        try:
            for line, document in _documents(open_text(stream)[0]):
                yield self._poll(document, line, name)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"the file is damaged or cut short: {error}") from error

    def _poll(self, document: Any, line: int, name: str) -> tuple[int, list[TesTasks]]:
        rows: list[dict[str, Any]] = []
        aside: list[Unreadable] = []
        time = None
        try:
            time, tasks = self._contents(document)
        except BadDataError as error:
            aside, tasks = [Unreadable(line, str(error), None)], []
        for place, task in enumerate(tasks, 1):
            if not self.need_ids and isinstance(task, dict) and not task.get("id"):
                task = task | {"id": f"task-{place}"}
            try:
                rows.append(published(task, self.tags))
            except BadDataError as error:
                aside.append(Unreadable(line, f"task {place}: {error}", None))
                continue
            self._note(task, rows[-1])
        empty = replace(self.empty, file=name, complete=time is not None)
        bodies = [
            replace(empty, rows=part, lines=[line] * len(part), unreadable=[] if start else aside)
            for start in range(0, len(rows) or 1, _CHUNK_ROWS)
            for part in [rows[start : start + _CHUNK_ROWS]]
        ]
        # A reply does not say when it was made. All that is sure is that it is no older than what it shows.
        return time or min(max(filter(None, map(latest_time, rows)), default=self.now), self.now), bodies

    def _note(self, task: dict[str, Any], row: dict[str, Any]) -> None:
        (self.unfinished.discard if row["state"] in FINAL else self.unfinished.add)(row["id"])
        if task.keys() <= {"id", "state"}:
            self.warnings["some tasks have only an id and a state, and so no usage; ask for view=BASIC"] = None
        if task.get("name") and "name" not in row:
            self.warnings["some names could hold a secret and are left out, so no rule can group by them"] = None

    def _contents(self, document: Any) -> tuple[int | None, list[Any]]:
        if isinstance(document, BadDataError):
            raise document
        if isinstance(document, list):
            if any(isinstance(entry, dict) and "tasks" in entry for entry in document):
                raise InputError("it is a list of replies, and each must stand alone; `jq -c '.[]'` makes it so")
            return None, document
        if not isinstance(document, dict):
            raise BadDataError(f"it is not {_FORMS}")
        if document.get("type") == "TASK_CREATED":  # an event of Funnel's
            return None, [document.get("task")]
        if document.keys() & _TASK_KEYS and "tasks" not in document:
            return None, [document]
        time, tasks = document.get("time"), document.get("tasks") or []
        known = document.keys() & {"tasks", "next_page_token", "nextPageToken"}
        if not isinstance(tasks, list) or (document and not known):
            raise BadDataError(f"it is not {_FORMS}")
        if time is not None and not (type(time) in (int, float) and 86400 < time <= self.now + 86400):
            raise BadDataError("its time is not a past moment in epoch seconds")
        self.warnings.pop(_MORE_PAGES, None)
        if document.get("next_page_token") or document.get("nextPageToken"):
            self.warnings[_MORE_PAGES] = None
        return time and int(time), tasks


def _documents(text: TextIO) -> Iterator[tuple[int, Any]]:
    """Each JSON value with its line. In JSON Lines a bad line is one BadDataError, and the rest go on."""
    lines = ((number, line.removeprefix("\ufeff")) for number, line in enumerate(text, 1))
    head: list[tuple[int, str]] = []
    for entry in lines:
        head.append(entry)
        if sum(not line.isspace() for _, line in head) == 2:
            break
    if not any(line.startswith("{") and isinstance(_parsed(line), dict) for _, line in head):
        yield from _one_after_another(line for _, line in chain(head, lines))
    else:
        yield from ((number, _parsed(line)) for number, line in chain(head, lines) if line.strip())


def _parsed(line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        return BadDataError(f"the line is not JSON: {getattr(error, 'msg', 'it is too deep or too large')}")


def _one_after_another(lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    text, position, line = "".join(lines), 0, 1
    while (start := _BLANKS.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line += text.count("\n", position, start)
        try:
            document, position = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise InputError(f"the file is not JSON, or is cut short ({error}); give {_FORMS}") from None
        yield line, document
        line += text.count("\n", start, position)
