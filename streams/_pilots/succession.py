"""What a generation is told of the slices that earlier ones billed. A replay writes these into its table."""

from msgspec import Struct

from coretally.schemas._envelope import Envelope
from coretally.schemas._usage import UsageRecord
from coretally.streams._pilots.meter import Stub

_LASTING = ("resumed", "clock_skew_seconds", "start_assumed", "migrated")  # attributes of all a pilot's later slices


class Former(Struct, frozen=True, array_like=True):
    """A slice that was withdrawn or shortened, and whose time this generation has yet to bill."""

    record_id: str
    start: int
    end: int


FORMER = Envelope("a pilot's former slices", b"F", 1, list[Former])


def former_key(pool: str, slot_name: str) -> bytes:
    return f"/former/{pool}{slot_name}".encode()


def superseded_by(record_id: str, start: int, end: int, stored: bytes) -> tuple[str, ...]:
    overlapping = {old.record_id for old in FORMER.unpack(stored) if old.start < end and start < old.end}
    return tuple(sorted(overlapping - {record_id}))


def pilot_key(record: UsageRecord) -> str:
    return record.record_id.rpartition(":")[0]


def stub_after(record: UsageRecord) -> Stub:
    """From which the pilot goes on as it did after this slice."""
    assert record.end_time
    notes = {name: value for name, value in record.attributes.items() if name in _LASTING}
    return Stub(int(record.end_time.timestamp()), notes if record.partial else notes | {"resumed": "true"})
