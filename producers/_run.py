"""Run one poller for each configured cluster, each on its own thread so that none waits for another."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import structlog
from confluent_kafka import KafkaException

from coretally._config import Settings
from coretally._errors import CoretallyError
from coretally._kafka.cluster import Cluster
from coretally._kafka.stage import keep_running
from coretally.producers._cursor import Cursor, Pass
from coretally.producers._poller import Poller
from coretally.producers._publisher import Publisher
from coretally.producers._slurm_tools import SlurmTools

log = structlog.get_logger()


def run(
    kafka: Cluster,
    settings: Settings,
    stop: threading.Event,
    *,
    once: bool,
    since: int | None,
    report: Callable[[str, Pass], None],
) -> None:
    """With `once`, read each cluster up to now and return. A cluster that fails does not stop the others."""

    def produce(cluster: str, cursor: Cursor) -> CoretallyError | None:
        source = settings.slurm[cluster]
        tools = SlurmTools(cluster, source, stop)
        poller = Poller(cluster, source, tools, cursor, Publisher(kafka, settings.site), partial(report, cluster))

        def work() -> None:
            for warning in tools.prepare():
                log.warning(warning, cluster=cluster)
            log.info("ready", cluster=cluster)
            _poll(poller, None if once else source.interval, stop)

        try:
            if since is not None:
                poller.request_backfill(since)
            work() if once else keep_running(kafka, work, stop)
        except (CoretallyError, KafkaException) as error:
            failure = error if isinstance(error, CoretallyError) else CoretallyError(kafka.explain(error))
            if len(settings.slurm) > 1:
                log.error("no longer polling", cluster=cluster, cause=str(failure))
            return type(failure)(f"{cluster}: {failure}")
        except BaseException:
            stop.set()
            raise
        return None

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(settings.slurm)) as pool:
        folder = settings.state_dir / "cursors"
        names = (f"{settings.kafka.prefix}.{settings.site}.{cluster}.sqlite" for cluster in settings.slurm)
        cursors = [stack.enter_context(Cursor(folder / name)) for name in names]
        failures = [failure for failure in pool.map(produce, settings.slurm, cursors) if failure]
    if failures:
        raise max(failures, key=lambda failure: failure.exit_status)
    if once and stop.is_set():
        raise CoretallyError("stopped before the end; run it again to go on from there")


def _poll(poller: Poller, interval: float | None, stop: threading.Event) -> None:
    """Live polls keep their rhythm, and backfills and sweeps use the time between them."""
    while not stop.is_set():
        due = time.monotonic() + (interval or float("inf"))
        poller.poll_live(lambda: not stop.is_set())
        while not stop.is_set() and poller.catch_up() and time.monotonic() < due:
            pass
        if interval is None:
            return
        stop.wait(max(0.0, due - time.monotonic()))
