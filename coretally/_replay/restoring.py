"""Make again, from the live table, the records of runs and tasks that `usage` has lost.

A seed says that its records are billed, so the replay would never give them.
"""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import structlog
from confluent_kafka import murmur2
from msgspec.structs import replace

from coretally._audit.scratch.database import Scratch
from coretally._audit.scratch.records import RANK
from coretally._kafka.accounts import ProgressTracker
from coretally._kafka.cluster import Cluster
from coretally._kafka.generations import Generation
from coretally._kafka.rules import labelled_rules
from coretally._replay.control import Outgoing
from coretally._replay.live_table import ENTRIES
from coretally._replay.losses import TABLE_KEY
from coretally._schemas.avro import encode
from coretally._schemas.control.replay import Replay
from coretally._schemas.record import Origin, UsageRecord
from coretally._streams.base import Recall
from coretally._streams.meters.mapping import LimitedMapper
from coretally._streams.meters.tasks.driver import DUE_PREFIX
from coretally._streams.registry import ACCOUNTING

log = structlog.get_logger()

# The runs and tasks that would be seeded, each with the current version of its records on `usage`, if it has any.
_CANDIDATES = f"""
    WITH heads AS (
        SELECT {TABLE_KEY} AS name, list(struct_pack(record_id, revision, change, source, origin)) AS heads
        FROM live WHERE place IN (SELECT arg_max(place, {RANK}) FROM live WHERE kind != 'pilot' GROUP BY record_id)
        GROUP BY 1
    )
    SELECT decode(key), value, is_task, coalesce(heads, [])
    FROM {ENTRIES} LEFT JOIN billed USING (name) LEFT JOIN heads USING (name)
    WHERE coalesce(tainted, is_task) AND NOT starts_with(decode(key), '{DUE_PREFIX.decode()}')
"""


class _Candidate(NamedTuple):
    key: str
    stored: bytes
    is_task: bool
    heads: list[dict[str, Any]]


class Restorer:
    """Restores records under the rules that the live generation last used for their source."""

    def __init__(self, cluster: Cluster, scratch: Scratch, live: Generation, replay: Replay) -> None:
        self._cluster, self._scratch, self._live, self._replay = cluster, scratch, live, replay
        self._progress = {key: found.furthest for key, found in ProgressTracker(cluster, live).reached().items()}
        self._rules = cache(partial(labelled_rules, cluster))
        self._mapper = cache(lambda label: LimitedMapper(*self._rules(label)))

    def __iter__(self) -> Iterator[list[Outgoing]]:
        """Yield the records for the replay's own `usage`, and put in `afresh` the tasks that are not to be seeded."""
        staged = self._cluster.topics.outputs(self._replay.number).usage
        for rows in self._scratch.batches(_CANDIDATES):
            found = {candidate.key: self._to_restore(candidate) for candidate in map(_Candidate._make, rows)}
            self._scratch.add_rows("afresh", [(key,) for key, records in found.items() if records is None])
            keyed = ((each.record_id.encode(), encode(each)) for records in found.values() for each in records or ())
            yield [Outgoing(staged, value, key, murmur2(key, self._live.partitions)) for key, value in keyed]

    def _to_restore(self, candidate: _Candidate) -> list[UsageRecord] | None:
        """Return the records that `usage` lacks, or None for a task that is better metered afresh.

        That is one with no record left, if all its raw rows remain or its state does not give its records.
        """
        if (recalled := self._recalled(candidate)) is None:
            return [] if candidate.heads else None
        missing = [record for record in recalled if _is_missing(record, candidate)]
        if candidate.heads or not missing or any(self._is_tainted(record.origin) for record in missing):
            return missing
        return None

    def _is_tainted(self, origin: Origin) -> bool:
        offsets = origin.topic_id, origin.first_offset, origin.last_offset
        return any(loss.covers(*offsets) for loss in self._replay.losses)

    def _recalled(self, candidate: _Candidate) -> list[UsageRecord] | None:
        """Return the current records that the entry has billed, or None if its source's rules cannot tell."""
        reporter, kind, source = candidate.key.split(":")[:3]
        if candidate.heads:  # a Slurm run's key has its cluster's own spelling
            source = candidate.heads[0]["source"]
        origin = self._origin_of(candidate, self._cluster.topics.raw(reporter, source))
        progress = self._progress.get(origin.topic_id)
        label = progress.rules_at(progress.applied) if progress else self._live.rules.digest
        accounting, (rules, _) = ACCOUNTING[kind], self._rules(label)
        entry = Recall(candidate.key, candidate.stored, self._replay.number, reporter, source, rules, origin)
        try:
            records = accounting.recall(entry)
        except Exception as error:  # the rules may be a plug-in's
            log.warning("cannot make its records again from the table", key=candidate.key, cause=repr(error))
            return None
        return [self._mapper(label)(_as_restored(record)) for record in records]

    def _origin_of(self, candidate: _Candidate, topic: str) -> Origin:
        """Return an origin that keeps the record tainted in later replays. The table does not have the true one.

        A run takes that of its record on `usage`. A task takes all that was metered, and its rules narrow the start.
        """
        if not candidate.is_task:
            own = next((head for head in candidate.heads if head["record_id"] == candidate.key), candidate.heads[0])
            return Origin(**own["origin"])
        losses = [loss for loss in self._replay.losses if loss.topic == topic]
        topic_id = min(losses, key=lambda loss: loss.before is not None).topic_id  # a deleted one first
        progress = self._progress.get(topic_id)
        return Origin(topic, topic_id, 0, progress.high_water[0] if progress else 0, 0)


def _as_restored(record: UsageRecord) -> UsageRecord:
    """Mark it as corrected, because the comparison takes a created record for one that may lack rows."""
    last_offset = max(record.origin.first_offset, record.origin.last_offset)
    return replace(record, change="corrected", origin=replace(record.origin, last_offset=last_offset))


def _is_missing(record: UsageRecord, candidate: _Candidate) -> bool:
    head = next((head for head in candidate.heads if head["record_id"] == record.record_id), None)
    return head is None or (head["change"] != "retracted" and head["revision"] < record.revision)
