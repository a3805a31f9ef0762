"""Publish snapshots of one pool. Each says which collectors answered, so silence is never taken for absence."""

import threading
import time

import structlog

from coretally._config.sources import PoolSettings
from coretally._errors import CoretallyError, SetupError, TransientError
from coretally._kafka.cluster import Cluster
from coretally._startd.snapshot import Snapshot
from coretally.producers._htcondor import collectors
from coretally.producers._htcondor.migration import require_migration
from coretally.producers._publisher import Publisher
from coretally.schemas._raw import StartdAds

log = structlog.get_logger()


def run(kafka: Cluster, site: str, pool: str, settings: PoolSettings, stop: threading.Event, *, once: bool) -> None:
    publisher = Publisher(kafka, site)
    if settings.await_migration:
        require_migration(kafka, site, pool, SetupError if once else TransientError)
    log.info("ready", pool=pool)
    while not stop.is_set():
        due = time.monotonic() + settings.interval
        answers = collectors.ask(settings, stop)
        if stop.is_set():
            return
        silent = _publish(publisher, pool, settings, answers)
        del answers
        if once:
            if silent:
                raise CoretallyError(f"the poll was published without {', '.join(silent)}, which gave no answer")
            return
        stop.wait(max(0.0, due - time.monotonic()))


def _publish(publisher: Publisher, pool: str, settings: PoolSettings, answers: list[collectors.Answer]) -> list[str]:
    """Returns the collectors that were silent."""
    given = [answer for answer in answers if answer.failure is None]
    empty = StartdAds(
        source=pool,
        file=None,
        answered=[answer.collector for answer in given],
        silent=[answer.collector for answer in answers if answer.failure is not None],
        since=settings.since_epoch,
    )
    snapshot, ads = Snapshot(empty, settings.selection), 0
    for number, answer in enumerate(given):
        snapshot.add(number, enumerate(answer.ads, ads + 1))
        ads += len(answer.ads)
    for answer in answers:
        if answer.failure is not None:
            log.warning("a collector gave no answer", pool=pool, collector=answer.collector, cause=answer.failure)
    publisher.publish(snapshot.bodies())
    log.info("published", pool=pool, ads=ads, answered=len(given), silent=len(empty.silent))
    return empty.silent
