"""The test kit's meters, with the defaults that most tests share."""

from msgspec.structs import replace

from coretally._schemas.control.rules import Rules
from coretally._schemas.record import Origin
from coretally._streams.base import Recall
from coretally._streams.registry import ACCOUNTING
from coretally.plugins.testing import _meters
from tests.support.chunks import TOPIC
from tests.support.samples import T0


class Meters(_meters.Meters):
    def __init__(self, partitions=3, topic=TOPIC, finish=lambda record: record, rules=None, now=T0 + 1000):
        super().__init__(partitions, topic, now, rules or Rules(), finish)

    @property
    def workflow(self):
        [only] = self.workflows.values()
        return only


def without_origins(records):
    return {record.record_id: replace(record, origin=None) for record in records}


def recalled(meters, kind, rules=Rules()):  # noqa: B008
    """The records that the entries which a replay would seed give again."""
    accounting, topic, origin = ACCOUNTING[kind], meters.topic, Origin("", "", 0, 0, 0)
    prefixes = accounting.seeded_prefixes(topic.reporter, topic.source)[:1]  # any other is that of the time limits
    return without_origins(
        record
        for table in meters.tables
        for key, stored in table.items().items()
        if key.startswith(prefixes)
        for record in accounting.recall(Recall(key.decode(), stored, 1, topic.reporter, topic.source, rules, origin))
    )
