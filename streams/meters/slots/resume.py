"""Take a pilot up from one of its slices, when a replay lacks the polls that came before."""

from coretally._schemas.record import UsageRecord
from coretally._streams.meters.slots.pool import Stub

MOVED_START = ("clock_skew_seconds", "start_assumed", "migrated")  # notes of a pilot that is not billed from its start
_LASTING = ("resumed", *MOVED_START)  # attributes of all a pilot's later slices


def pilot_key(record: UsageRecord) -> str:
    return record.record_id.rpartition(":")[0]


def stub_after(record: UsageRecord) -> Stub:
    """Make the stub from which the pilot goes on as it did after this slice."""
    assert record.end_time
    notes = {name: value for name, value in record.attributes.items() if name in _LASTING}
    return Stub(int(record.end_time.timestamp()), notes if record.partial else notes | {"resumed": "true"})
