"""Stream the jobs of `sacct --json` into chunks, keeping only the members that may be published."""

import json
from collections.abc import Iterator
from typing import Any, TextIO

import ijson
import msgspec

from coretally._errors import BadDataError, InputError
from coretally._sacct.chunks import CHUNK_CHARS, Chunker
from coretally._sacct.lines import FIELD_LIMIT_CHARS
from coretally.schemas._raw import SacctBody, SacctJson, Unreadable

JOB_LIMIT_BYTES = 256 << 20  # about 25,000 steps, as sacct indents them
_KEPT_LIMIT_BYTES = 12 << 20

# The allow-list; None keeps a member whole. `script`, `submit_line` and the like can hold secrets.
_STEP: dict[str, Any] = {
    "step": {"name": None},
    "state": None,
    "time": None,
    "tasks": None,
    "tres": {"requested": {"max": None, "total": None}},
}
_JOB: dict[str, Any] = dict.fromkeys(
    (
        *("account", "allocation_nodes", "array", "cluster", "exit_code", "group", "het", "job_id", "name"),
        *(
            "nodes",
            "partition",
            "qos",
            "reservation",
            "restart_cnt",
            "sluid",
            "state",
            "time",
            "tres",
            "user",
        ),
        "wckey",
    )
) | {"comment": {"job": None, "administrator": None}, "steps": _STEP}


class _Bounded:
    """The text as UTF-8, which refuses to go on when one job has grown past the limit."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.since_job = 0

    def read(self, size: int) -> bytes:
        self.since_job += size
        if self.since_job > JOB_LIMIT_BYTES:
            raise InputError(f"one job takes more than the limit of {JOB_LIMIT_BYTES >> 20} MiB of JSON")
        return self._stream.read(size).encode()


def chunk_json(stream: TextIO, head: str, *, cluster: str, file: str) -> Iterator[SacctBody]:
    """`head` is the start of the same text, used to explain a document that lists no job."""
    chunker = Chunker(lambda name: SacctJson([], cluster=name, file=file, lines=[], unreadable=[]), cluster)
    bounded, number = _Bounded(stream), 0
    path = "item" if head.lstrip().startswith("[") else "jobs.item"
    try:
        for number, job in enumerate(ijson.items(bounded, path, use_float=True, multiple_values=True), 1):
            bounded.since_job = 0
            try:
                kept, size = _kept(job)
                filling = chunker.filling(str(kept.get("cluster") or ""))
            except BadDataError as error:
                yield from chunker.set_aside(Unreadable(number, str(error), None))
                continue
            filling.body.rows.append(kept)
            filling.body.lines.append(number)
            filling.size += size
            if filling.size >= CHUNK_CHARS:
                yield chunker.cut(filling)
    except ijson.JSONError as error:
        yield from chunker.finish()
        cause = str(error).splitlines()[0]
        raise InputError(f"the JSON is damaged or cut short after job {number}: {cause}") from error
    yield from chunker.finish()
    if not number:
        _explain_no_jobs(head)


def _kept(job: object) -> tuple[dict[str, Any], int]:
    if not isinstance(job, dict):
        raise BadDataError("the job is not a JSON object")
    kept = _prune(job, _JOB)
    try:
        size = len(msgspec.msgpack.encode(kept))
    except (OverflowError, UnicodeEncodeError, RecursionError) as error:
        raise BadDataError(f"the job holds an impossible value: {error}") from error
    if size > _KEPT_LIMIT_BYTES:
        raise BadDataError(f"the job's values take more than the limit of {_KEPT_LIMIT_BYTES >> 20} MiB")
    return kept, size


def _prune(value: Any, allowed: dict[str, Any] | None) -> Any:
    if isinstance(value, str) and len(value) > FIELD_LIMIT_CHARS:
        raise BadDataError(f"a value is longer than the limit of {FIELD_LIMIT_CHARS:,} characters")
    if allowed is not None and isinstance(value, list):
        return [_prune(item, allowed) for item in value]
    if allowed is not None and isinstance(value, dict):
        return {key: _prune(value[key], inner) for key, inner in allowed.items() if key in value}
    return value


def _explain_no_jobs(head: str) -> None:
    try:
        document = json.loads(head)
    except ValueError:
        document = None
    if not isinstance(document, dict) or document.get("jobs") != []:
        raise InputError("this JSON has no list of `jobs`, so it is not the output of `sacct --json`")
    if document.get("errors"):
        raise InputError(f"sacct reported errors instead of jobs: {json.dumps(document['errors'])[:500]}")
