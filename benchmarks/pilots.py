"""Pilot polls through `coretally meter` and through Kafka, beside osgpilot_meter.

Each of coretally's results is checked against the pilots' own core-seconds before it is shown.
"""

import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.measure import BIN, require, through_kafka, timed
from benchmarks.table import Figure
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


def old_probe(driver: Path, dump: Path, pilots: int) -> float:
    with tempfile.TemporaryFile() as out:
        cost = timed([sys.executable, driver, driver.with_name("osgpilot_meter"), dump, "--flush"], out)
        out.seek(0)
        require(
            "the old probe's rows, one for each slot", sum("StartTime" in json.loads(row) for row in out), 2 * pilots
        )
    return cost.cpu


def figures(folder: Path, pilots: int, polls: int, driver: Path | None) -> Iterator[Figure]:
    core_seconds, size = write(dump := folder / "polls.jsonl", pilots, polls), f"{pilots:,} pilots"
    stages = through_kafka("startd", dump, ("--close",), pilots, core_seconds).stage_cpu
    costs = {"meter": meter(dump, pilots, core_seconds), "intake and worker": stages["intake"] + stages["stream"]}
    theirs = old_probe(driver, dump, pilots) if driver else None
    for name, cpu in costs.items():
        yield Figure(f"Pilots, {name}: CPU seconds", size, cpu, "osgpilot_meter", theirs)
