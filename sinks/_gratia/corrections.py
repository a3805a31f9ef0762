"""Where Gratia's figures differ from the ledger's, and only its operators can put them right."""

from collections.abc import Iterator
from datetime import UTC, datetime

from msgspec import Struct

from coretally.sinks._gratia.entries import FROZEN, Charge, Entry, State
from coretally.sinks._gratia.index import Index

_NOTHING = Charge(0.0, 0.0, 0.0)


class Correction(Struct):
    """Over all rows, the current figures less the sent ones are what Gratia lacks."""

    record_id: str
    change: str  # corrected, retracted, billed elsewhere, superseded or supersedes
    site: str
    job_id: str
    end_time: datetime | None
    fields: str  # the elements that differ
    supersedes: tuple[str, ...]
    sent_core_seconds: float | None
    core_seconds: float | None
    sent_gpu_seconds: float | None
    gpu_seconds: float | None
    sent_cpu_seconds: float | None
    cpu_seconds: float | None


def corrections(index: Index) -> Iterator[Correction]:
    held = index.unsettled(State.HELD)
    replaced = {record_id for entry in held for record_id in entry.supersedes}
    for entry in index.amended():
        amendment = index.amendment(entry.record_id)
        if entry.state in FROZEN and amendment and amendment.change:
            replaced.discard(entry.record_id)
            yield _row(entry, amendment.change, entry.charge, amendment.charge, amendment.fields)
    for record_id in sorted(replaced):
        if (old := index.entry(record_id)) and old.state in FROZEN:
            yield _row(old, "superseded", old.charge, _NOTHING)
    replaced = {record_id for entry in held for record_id in entry.supersedes}
    for entry in held:
        amendment = index.amendment(entry.record_id)
        if entry.record_id not in replaced and not (amendment and amendment.change == "retracted"):
            yield _row(entry, "supersedes", _NOTHING, (amendment or entry).charge)


def _row(entry: Entry, change: str, sent: Charge, now: Charge, fields: tuple[str, ...] = ()) -> Correction:
    return Correction(
        entry.record_id, change, entry.site, entry.job_id,
        None if entry.end is None else datetime.fromtimestamp(entry.end, UTC), ",".join(fields), entry.supersedes,
        sent.core_seconds, now.core_seconds, sent.gpu_seconds, now.gpu_seconds, sent.cpu_seconds, now.cpu_seconds,
    )  # fmt: skip
