"""Run one poller for each configured source, each on its own thread so that none waits for another."""

import contextlib
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import structlog
from confluent_kafka import KafkaException

from coretally._config import WATCHED_KINDS, Settings
from coretally._errors import CoretallyError
from coretally._kafka.cluster import Cluster
from coretally._kafka.stage import keep_running
from coretally.producers._changes import Changes
from coretally.producers._cursor import Cursor, Pass
from coretally.producers._htcondor import poller as pools
from coretally.producers._memory import Memory
from coretally.producers._poller import Poller
from coretally.producers._publisher import Publisher
from coretally.producers._queue import QueueWatcher
from coretally.producers._slurm_tools import SlurmTools
from coretally.producers._watchers import watcher_of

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
    """With `once`, read each source up to now and return. A source that fails does not stop the others."""

    def repeat(work: Callable[[], None]) -> None:
        work() if once else keep_running(kafka, work, stop)

    def slurm(cluster: str, cursor: Cursor) -> None:
        source = settings.slurm[cluster]
        tools = SlurmTools(cluster, source, stop)
        publisher = Publisher(kafka, settings.site)
        poller = Poller(cluster, source, tools, cursor, publisher, partial(report, cluster))

        def work() -> None:
            for warning in tools.prepare():
                log.warning(warning, cluster=cluster)
            log.info("ready", cluster=cluster)
            queue = QueueWatcher(cluster, tools, publisher) if source.squeue else None
            _poll(poller, queue, None if once else source.interval, stop)

        if since is not None:
            poller.request_backfill(since)
        repeat(work)

    def follow(name: str, memory: Memory) -> None:
        with contextlib.closing(watcher_of(settings, name, stop)) as watcher:
            changes = Changes(Publisher(kafka, settings.site), watcher.empty, memory)
            while not stop.is_set():
                due = time.monotonic() + watcher.interval
                trouble = changes.poll(watcher)
                if once:
                    if trouble:
                        raise CoretallyError(f"the poll is incomplete: {trouble}")
                    return
                stop.wait(max(0.0, due - time.monotonic()))

    def cursor_path(name: str, suffix: str = "") -> Path:
        return settings.state_dir / "cursors" / f"{settings.kafka.prefix}.{settings.site}.{name}{suffix}.sqlite"

    def outcome(name: str, produce: Callable[[], None]) -> CoretallyError | None:
        try:
            produce()
        except (CoretallyError, KafkaException) as error:
            failure = error if isinstance(error, CoretallyError) else CoretallyError(kafka.explain(error))
            if len(settings.sources) > 1:
                log.error("no longer polling", source=name, cause=str(failure))
            return type(failure)(f"{name}: {failure}")
        except BaseException:
            stop.set()
            raise
        return None

    with contextlib.ExitStack() as stack, ThreadPoolExecutor(len(settings.sources)) as threads:
        sources: dict[str, Callable[[], None]] = {}
        for cluster in settings.slurm:
            sources[cluster] = partial(slurm, cluster, stack.enter_context(Cursor(cursor_path(cluster))))
        for kind in WATCHED_KINDS:
            for name in getattr(settings, kind):
                log.info("polling", source=name)
                memory = stack.enter_context(Memory(cursor_path(name, f"+{kind}")))
                sources[name] = partial(repeat, partial(follow, name, memory))
        for name, pool in settings.htcondor.items():
            sources[name] = partial(repeat, partial(pools.run, kafka, settings.site, name, pool, stop, once=once))
        failures = [failure for failure in threads.map(outcome, sources, sources.values()) if failure]
    if failures:
        raise max(failures, key=lambda failure: failure.exit_status)
    if once and stop.is_set():
        raise CoretallyError("stopped before the end; run it again to go on from there")


def _poll(poller: Poller, queue: QueueWatcher | None, interval: float | None, stop: threading.Event) -> None:
    """Live polls keep their rhythm, and backfills and sweeps use the time between them."""
    while not stop.is_set():
        due = time.monotonic() + (interval or float("inf"))
        if queue:
            queue.poll()
        poller.poll_live(lambda: not stop.is_set())
        while not stop.is_set() and poller.catch_up() and time.monotonic() < due:
            pass
        if interval is None:
            return
        stop.wait(max(0.0, due - time.monotonic()))
