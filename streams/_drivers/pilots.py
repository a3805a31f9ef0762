"""A pool's share of a poll, from its sightings to slices and lifecycle events."""

from typing import Any

from coretally.schemas._accounts import Counts
from coretally.schemas._usage import Origin
from coretally.streams._drivers.work import Work
from coretally.streams._pilots.lifetime import Pilot, record_of, unit_of
from coretally.streams._pilots.meter import PoolMeter, pool_key


def drive(work: Work[Any]) -> Counts:
    batch, out = work.batch, work.out
    assert batch.pool and batch.poll

    def emit(key: str, piece: Pilot, partial: bool) -> None:
        origin = Origin(batch.topic, batch.topic_id, piece.first_offset, piece.last_offset, piece.line)
        try:
            record = record_of(key, piece, work.generation, batch.reporter, batch.source, origin, partial=partial)
            out.records.append(work.finish(record))
        except Exception as error:
            work.fail(piece.line, f"{key}:{piece.start}", error)

    def announce(key: str, pilot: Pilot, opened: bool) -> None:
        if work.wants_units:
            out.units.append(unit_of(key, pilot, batch.reporter, batch.source, opened=opened))

    pool = pool_key(batch.reporter, batch.source)
    meter = PoolMeter(work.table, pool, work.rules.pilots, batch.poll.time, batch.offset, emit, announce)
    meter.apply(batch.pool)
    if batch.pool.polled and work.ends_poll:
        meter.close_unseen(batch.pool, whole=work.poll_is_whole)
    meter.counts.slices = len(out.records)
    return meter.counts
