"""A simulated site that goes on publishing Slurm jobs, to try a deployment with."""

import io
import threading
import time
from dataclasses import replace

import structlog

from coretally import _pulse
from coretally._demo.sites import HEADER, simulate
from coretally._sacct.files import ReadOptions, read_file
from coretally.producers._publisher import Publisher

log = structlog.get_logger()

CLUSTER = "simulated"
_JOBS = 10  # in each poll


def run(publisher: Publisher, interval: float, stop: threading.Event) -> None:
    """Each poll's jobs have just ended, and are numbered by the time, so that a restart repeats none."""
    while not stop.is_set():
        now = int(time.time())
        runs = [
            replace(
                run,
                job_id=now * 100 + number,
                submit=now - run.wall_seconds - 60,
                start=run.start and now - run.wall_seconds,
            )
            for number, run in enumerate(simulate(CLUSTER, _JOBS, now, 1, seed=now))
        ]
        text = HEADER + "\n" + "".join(run.lines() for run in runs)
        publisher.publish(read_file(io.BytesIO(text.encode()), "simulated", ReadOptions(), lambda *_: None))
        log.info("published", runs=len(runs))
        _pulse.beat()
        stop.wait(interval)
