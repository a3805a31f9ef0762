"""DIGITS job folders: the samples, and pickles in the same form. Times are seconds after T0."""

import json
import os
import shutil

from tests.support.samples import ROOT, T0

SAMPLES = ROOT / "tests/data/digits"
EXPECTED = json.loads((SAMPLES / "expected.json").read_text())


def sample(name, into):
    """A copy of the jobs directory whose file has the time at which it was saved."""
    shutil.copytree(SAMPLES / name, into / name)
    os.utime(into / name / EXPECTED[name]["id"] / "status.pickle", (EXPECTED[name]["saved_at"],) * 2)
    return into / name


class Pickled(bytes):
    pass


def dumps(value):
    """As Python 2 writes it, without the memo."""
    match value:
        case Pickled():
            return value
        case None:
            return b"N"
        case int() | float():
            return f"{'F' if isinstance(value, float) else 'I'}{value!r}\n".encode()
        case str():
            return b"V" + value.replace("\\", "\\u005c").replace("\n", "\\u000a").encode("raw-unicode-escape") + b"\n"
        case tuple():
            return b"(" + b"".join(map(dumps, value)) + b"t"
        case list():
            return b"(l" + b"".join(dumps(item) + b"a" for item in value)
    return b"(d" + b"".join(f"S'{key}'\n".encode() + dumps(item) + b"s" for key, item in value.items())


def instance(name, history, **state):
    """`history` is like "I0 R10 D110"."""
    statuses = [
        (Pickled(f"(idigits.status\nStatus\nS'{entry[0]}'\nb".encode()), T0 + float(entry[1:]))
        for entry in history.split()
    ]
    made = f"ccopy_reg\n_reconstructor\n(cdigits.model\n{name}\nc__builtin__\nobject\nNtR".encode()
    return Pickled(made + dumps({"status_history": statuses} | state) + b"b")


def train(history, gpus=2, holds=False, **state):
    held = {"gpus": [(str(index), 1) for index in range(gpus)]} if holds else None
    return instance("CaffeTrainTask", history, **{"gpu_count": gpus, "current_resources": held, "progress": 0} | state)


def save(folder, at, history, *tasks, id="20260101-000000-abcd", **state):
    job = instance(
        "ModelJob", history, **{"_id": id, "_name": "lenet", "username": "ada", "tasks": list(tasks)} | state
    )
    path = folder / id / "status.pickle"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.with_suffix(".tmp").write_bytes(job + b".")
    os.utime(path.with_suffix(".tmp"), (T0 + at,) * 2)
    return path.with_suffix(".tmp").replace(path)
