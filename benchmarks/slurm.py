"""coretally beside slurm2sql on the same files, in one run: `make bench`.

Each result is checked against the file's own job count before it is shown. Linux only, for /proc.
"""

import argparse
import contextlib
import sqlite3
import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.measure import BIN, Cost, require, through_kafka, timed

FILE_OPTIONS = ("--tz", "UTC", "--cluster", "bench")


def baseline(dump: Path, jobs: int) -> Cost:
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


def compare(title: str, dump: Path, jobs: int, core_seconds: int | None) -> Cost:
    theirs, ours, piped = (
        baseline(dump, jobs),
        meter(dump, jobs),
        through_kafka("sacct", dump, FILE_OPTIONS, jobs, core_seconds),
    )
    print(f"\n{title}: {jobs:,} jobs")
    for what, base, cost, target in (
        ("meter, jobs per CPU-second", theirs.cpu, ours.cpu, 5),
        ("file to store, jobs per second", theirs.wall, piped.wall, 2),
    ):
        print(
            f"  {what:32} {jobs / cost:7,.0f}   slurm2sql {jobs / base:6,.0f}   {base / cost:5.1f}x  target {target}x"
        )
    costs = ", ".join(f"{name} {cpu / jobs * 1e6:.0f}" for name, cpu in piped.stage_cpu.items())
    print(f"  CPU microseconds a job: {costs}", flush=True)
    return piped


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=200_000)
    parser.add_argument("--scale", type=int, default=10, help="the multiple of --jobs for memory; 0 skips that")
    parser.add_argument("--csv", type=Path, help="compare on this dump, in UTC and with --jobs jobs, instead")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="coretally-bench-") as folder:
        dump = Path(folder, "dump.csv")
        if options.csv:
            dump.symlink_to(options.csv.absolute())
            compare(options.csv.name, dump, options.jobs, None)
            return
        compare("With steps", dump, options.jobs, workload.write(dump, options.jobs, steps=True))
        usual = compare("Job rows only (sacct -X)", dump, options.jobs, workload.write(dump, options.jobs, steps=False))
        if many := options.jobs * options.scale:
            large = through_kafka("sacct", dump, FILE_OPTIONS, many, workload.write(dump, many, steps=False))
            print(f"\nPeak resident MiB, job rows   {options.jobs:>12,} {many:>12,} jobs")
            for name, peak in usual.peak_mib.items():
                print(f"  {name:27} {peak:12.0f} {large.peak_mib[name]:12.0f} {large.peak_mib[name] / peak:5.2f}x")
            print(f"  {'jobs per second':27} {options.jobs / usual.wall:12,.0f} {many / large.wall:12,.0f}")


if __name__ == "__main__":
    main()
