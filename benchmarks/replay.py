"""A replay beside the live pipeline that first metered the same jobs, in one run: `make bench-replay`.

The replay gives every job a VO, so `diff` and `promote` have the most to do that they can. Linux only, for /proc.
"""

import argparse
import tempfile
from pathlib import Path

from benchmarks import workload
from benchmarks.measure import Cost, command, imported, report, require, running_up
from benchmarks.workload import FILE_OPTIONS


def measure(folder: Path, jobs: int) -> dict[str, Cost]:
    core_seconds, costs = workload.write(dump := folder / "dump.csv", jobs, steps=False), {}
    with running_up(folder) as up:
        costs["live"] = imported(up, "sacct", dump, FILE_OPTIONS, jobs, core_seconds)
        up.config.write_text(up.config.read_text() + '[[rules.map]]\nvo = "cms"\n')
        costs["replay"], _ = command(up, "replay")
        command(up, "replay", "discard")
        costs["replay --workers 2"], _ = command(up, "replay", "--workers", "2")
        costs["replay diff"], rows = command(up, "replay", "diff", "--by", "vo", "--format", "jsonl")
        moved = {row["vo"]: (row["corrected"], round(row["core_hours"] * 3600)) for row in rows}
        require("the diff", moved, {"cms": (jobs, core_seconds), None: (jobs, -core_seconds)})
        costs["replay promote"], _ = command(up, "replay", "promote")
        costs["reconcile"], _ = command(up, "reconcile", "--wait", "1000")
        costs["sink store --rebuild"], _ = command(up, "sink", "store", "--rebuild")
        totals = [(row[0], row[1], round(row[2] * 3600)) for row in report(up.settings, "vo")]
        require("the store", totals, [("cms", jobs, core_seconds)])
        _, [last] = command(up, "tail", "-n", "1", "--format", "jsonl")
        costs["explain"], [explained] = command(up, "explain", last["job_id"], "--format", "jsonl")
        require("the versions explained", len(explained["versions"]), 2)
    return costs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, nargs="+", default=[200_000, 2_000_000])
    for jobs in parser.parse_args().jobs:
        with tempfile.TemporaryDirectory(prefix="coretally-bench-") as folder:
            costs = measure(Path(folder), jobs)
        print(f"\n{jobs:,} jobs{'seconds':>20} {'jobs a second':>14} {'to live':>8}   peak resident MiB")
        for name, cost in costs.items():
            peaks = ", ".join(f"{part} {peak:.0f}" for part, peak in cost.peak_mib.items())
            ratio = costs["live"].wall / cost.wall
            print(f"  {name:22} {cost.wall:8.0f} {jobs / cost.wall:14,.0f} {ratio:7.1f}x   {peaks}", flush=True)


if __name__ == "__main__":
    main()
