"""coretally beside slurm2sql on the same files, and a replay beside the import. Linux only, for /proc."""

import contextlib
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks import workload
from benchmarks.measure import BIN, Cost, Running, command, imported, require, running_up, timed
from benchmarks.table import Figure
from benchmarks.workload import FILE_OPTIONS
from coretally._kafka.reading import read_all


def slurm2sql(dump: Path, jobs: int) -> Cost:
    database = dump.with_suffix(".sqlite")
    cost = timed([BIN / "slurm2sql", "--quiet", "--csv-input", dump, database])
    with contextlib.closing(sqlite3.connect(database)) as db:
        require("slurm2sql's jobs", db.execute("SELECT count(*) FROM allocations").fetchone()[0], jobs)
    database.unlink()
    return cost


def meter(dump: Path, jobs: int) -> Cost:
    with tempfile.TemporaryFile() as out:
        cost = timed([BIN / "coretally", "meter", "sacct", dump, *FILE_OPTIONS, "--format", "jsonl"], out)
        out.seek(0)
        require("meter's records", sum(1 for _ in out), jobs)
    return cost


def _speeds(title: str, jobs: int, theirs: Cost, ours: Cost, piped: Cost) -> Iterator[Figure]:
    size, rival = f"{jobs:,} jobs", "slurm2sql"
    yield Figure(f"meter, {title}: jobs a CPU-second", size, jobs / ours.cpu, rival, jobs / theirs.cpu, "10 times")
    yield Figure(
        f"File to store, {title}: jobs a second", size, jobs / piped.wall, rival, jobs / theirs.wall, "4 times"
    )


def _compared(title: str, dump: Path, jobs: int, core_seconds: int | None) -> Iterator[Figure]:
    theirs, ours = slurm2sql(dump, jobs), meter(dump, jobs)
    with running_up(dump.parent) as up:
        yield from _speeds(title, jobs, theirs, ours, imported(up, "sacct", dump, FILE_OPTIONS, jobs, core_seconds))


def with_steps(folder: Path, jobs: int) -> Iterator[Figure]:
    core_seconds = workload.write(dump := folder / "dump.csv", jobs, steps=True)
    return _compared("with steps", dump, jobs, core_seconds)


def own_dump(folder: Path, file: Path, jobs: int) -> Iterator[Figure]:
    (dump := folder / "dump.csv").symlink_to(file.absolute())
    return _compared(file.name, dump, jobs, None)


def job_rows(folder: Path, jobs: int) -> Iterator[Figure]:
    core_seconds, size = workload.write(dump := folder / "dump.csv", jobs, steps=False), f"{jobs:,} jobs"
    theirs, ours = slurm2sql(dump, jobs), meter(dump, jobs)
    with running_up(folder) as up:
        piped = imported(up, "sacct", dump, FILE_OPTIONS, jobs, core_seconds)
        yield from _speeds("job rows", jobs, theirs, ours, piped)
        yield Figure("Replay: jobs a second", size, jobs / _replay(up, jobs), "file to store", jobs / piped.wall)
    for name, cpu in piped.stage_cpu.items():
        yield Figure(f"CPU microseconds a job: {name}", size, cpu / jobs * 1e6, "slurm2sql", theirs.cpu / jobs * 1e6)
    for name, peak in ({"meter": ours.peak_mib["itself"]} | piped.peak_mib).items():
        yield Figure(f"Peak MiB: {name}", size, peak, "slurm2sql", theirs.peak_mib["itself"])


def _replay(up: Running, jobs: int) -> float:
    cost, _ = command(up, "replay")
    require("the replay's records", sum(map(len, read_all(up.cluster, up.cluster.topics.outputs(2).usage))), jobs)
    return cost.wall
