"""Pilot polls through `coretally meter` and through Kafka, beside osgpilot_meter in one run: `make bench-pilots`.

Each of coretally's results is checked against the pilots' own core-seconds before it is shown.
"""

import argparse
import json
import random
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import BIN, require, through_kafka, timed
from coretally._demo.pool import POLL_SECONDS, SimulatedPilot

START = 1_767_225_600


def write(dump: Path, pilots: int, polls: int) -> int:
    """Every pilot is in every poll, with one dynamic slot, and ads come in no order. Returns the core-seconds."""
    draw, times = random.Random(1), range(START, START + polls * POLL_SECONDS, POLL_SECONDS)
    pool = [
        SimulatedPilot(number, f"SITE_{number % 60}", draw.choice((1, 4, 8)), 0, 1, draw.random(), times, range(0))
        for number in range(pilots)
    ]
    with dump.open("w") as file:
        for time in times:
            ads = [ad for pilot in pool for ad in pilot.ads(time)]
            draw.shuffle(ads)
            print(json.dumps({"time": time, "ads": ads}), file=file)
    return sum(pilot.cores * pilot.wall_seconds for pilot in pool)


def meter(dump: Path, pilots: int, core_seconds: int) -> float:
    with tempfile.TemporaryFile() as out:
        cost = timed([BIN / "coretally", "meter", "startd", dump, "--close", "--format", "jsonl"], out)
        out.seek(0)
        charges = [json.loads(line)["core_seconds"] for line in out]
    require("meter's records and core-seconds", (len(charges), sum(charges)), (pilots, core_seconds))
    return cost.cpu


def old_probe(driver: Path, probe: Path, dump: Path, pilots: int) -> float:
    with tempfile.TemporaryFile() as out:
        cost = timed([sys.executable, driver, probe, dump, "--flush"], out)
        out.seek(0)
        require(
            "the old probe's rows, one for each slot", sum("StartTime" in json.loads(row) for row in out), 2 * pilots
        )
    return cost.cpu


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pilots", type=int, nargs="+", default=[10_000, 30_000, 100_000])
    parser.add_argument("--polls", type=int, default=4)
    parser.add_argument("--baseline", type=Path, help="run_old_probe.py, a driver that feeds JSON Lines to the probe")
    parser.add_argument("--probe", type=Path, help="osgpilot_meter; by default the one beside the driver")
    options = parser.parse_args()
    print(f"CPU seconds for {options.polls} polls and the closing of every pilot (microseconds a pilot and poll)")
    with tempfile.TemporaryDirectory(prefix="coretally-bench-") as folder:
        dump = Path(folder, "polls.jsonl")
        for pilots in options.pilots:
            core_seconds = write(dump, pilots, options.polls)
            stages = through_kafka("startd", dump, ("--close",), pilots, core_seconds)
            costs = {
                "meter": meter(dump, pilots, core_seconds),
                "intake and worker": stages.stage_cpu["intake"] + stages.stage_cpu["stream"],
            }
            theirs = None
            if options.baseline:
                probe = options.probe or options.baseline.with_name("osgpilot_meter")
                theirs = costs["osgpilot_meter"] = old_probe(options.baseline, probe, dump, pilots)
            print(f"\n{pilots:,} pilots")
            for name, cpu in costs.items():
                ratio = f"{cpu / theirs:6.2f} of the old probe's" if theirs else ""
                print(f"  {name:18} {cpu:7.1f} ({cpu / pilots / options.polls * 1e6:4.0f}) {ratio}")
            print("  through Kafka:", ", ".join(f"{name} {cpu:.1f}" for name, cpu in stages.stage_cpu.items()))
            print("  peak MiB:", ", ".join(f"{name} {mib:.0f}" for name, mib in stages.peak_mib.items()), flush=True)


if __name__ == "__main__":
    main()
