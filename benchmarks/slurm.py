"""coretally beside slurm2sql on the same files, in one run: `make bench`.

Each result is checked against the file's own job count before it is shown. Linux only, for /proc.
"""

import argparse
import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from benchmarks import workload
from coretally import _config
from coretally._broker.server import running_address
from coretally._kafka.cluster import Cluster
from coretally._kafka.ledger import source_accounts
from coretally.sinks._store.report import report

BIN = Path(sys.executable).parent
FILE_OPTIONS = ("--tz", "UTC", "--cluster", "bench")


@dataclass(frozen=True)
class Cost:
    wall: float
    cpu: float
    peak_mib: dict[str, float] = field(default_factory=dict)
    stage_cpu: dict[str, float] = field(default_factory=dict)


def timed(command: list, stdout=subprocess.DEVNULL) -> Cost:
    began = time.monotonic()
    child = subprocess.Popen(command, stdout=stdout, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise SystemExit(f"{command} exited with {child.returncode}")
    return Cost(time.monotonic() - began, usage.ru_utime + usage.ru_stime)


def require(what: str, found: object, expected: object) -> None:
    if found != expected:
        raise SystemExit(f"{what}: found {found}, expected {expected}")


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


def peak_mib(process: psutil.Process) -> float:
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def through_kafka(dump: Path, jobs: int, core_seconds: int | None) -> Cost:
    """From the start of `import` until `report` would show every job, with `up` already running."""
    with tempfile.TemporaryDirectory(dir=dump.parent) as folder:
        config = Path(folder, "coretally.toml")
        config.write_text('state_dir = "."\n')
        settings = _config.load(config)
        up = subprocess.Popen([BIN / "coretally", "up", "-c", config], stderr=subprocess.PIPE, text=True)
        try:
            ready = 0
            while ready < 3:
                ready += '"ready"' in (up.stderr.readline() or sys.exit("`up` has stopped"))
            threading.Thread(target=up.stderr.read, daemon=True).start()
            cluster = Cluster(settings.kafka, running_address(settings.state_dir / "broker"))
            stages = {
                "broker" if "kafka.Kafka" in child.cmdline() else " ".join(child.cmdline()[4:]): child
                for child in psutil.Process(up.pid).children()
            }

            def cpu() -> dict[str, float]:
                return {name: sum(stage.cpu_times()[:2]) for name, stage in stages.items()}

            began, cpu_before, peaks = time.monotonic(), cpu(), {}
            importer = psutil.Popen([BIN / "coretally", "import", "sacct", dump, *FILE_OPTIONS, "-c", config])
            while importer.poll() is None:
                with contextlib.suppress(OSError, IndexError, psutil.Error):
                    peaks["import"], import_cpu = peak_mib(importer), sum(importer.cpu_times()[:2])
                time.sleep(0.2)
            require("import's exit status", importer.returncode, 0)
            while any(account.waiting for account in source_accounts(cluster)):
                time.sleep(0.5)
            while (totals := report(settings.store_path, [], None, None)) == [] or totals[0][0] < jobs:
                time.sleep(0.2)
            wall = time.monotonic() - began
            used = {"import": import_cpu} | {name: after - cpu_before[name] for name, after in cpu().items()}
            require("the store's jobs", totals[0][0], jobs)
            if core_seconds is not None:
                require("the store's core-seconds", round(totals[0][1] * 3600), core_seconds)
            peaks |= {name: peak_mib(stage) for name, stage in stages.items()}
            return Cost(wall, sum(used.values()), peaks, used)
        finally:
            up.terminate()
            up.wait()


def compare(title: str, dump: Path, jobs: int, core_seconds: int | None) -> Cost:
    theirs, ours, piped = baseline(dump, jobs), meter(dump, jobs), through_kafka(dump, jobs, core_seconds)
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
            large = through_kafka(dump, many, workload.write(dump, many, steps=False))
            print(f"\nPeak resident MiB, job rows   {options.jobs:>12,} {many:>12,} jobs")
            for name, peak in usual.peak_mib.items():
                print(f"  {name:27} {peak:12.0f} {large.peak_mib[name]:12.0f} {large.peak_mib[name] / peak:5.2f}x")
            print(f"  {'jobs per second':27} {options.jobs / usual.wall:12,.0f} {many / large.wall:12,.0f}")


if __name__ == "__main__":
    main()
